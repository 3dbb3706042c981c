"""The programs of Paddle 3.x: PIR, as JSON.

PIR numbers its values. They are named here as Paddle's static graphs name theirs, `relu_2.tmp_0`.
"""

import collections
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfluid.paddle._graph import Block, Declared, Graph, Op
from jaxfluid.paddle._proto import DTYPES

_CODES = {"bool": 0, "i16": 1, "i32": 2, "i64": 3, "f16": 4, "f32": 5, "f64": 6, "ui8": 20}
_CODES |= {"i8": 21, "bf16": 22, "c64": 23, "c128": 24, "f8e4m3fn": 32, "f8e5m2": 33}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
_KINDS: dict[str, Any] = {"0.t_vec": "list", "1.t_dense_tensor_array": "array"}
_DIALECTS = {"0": "builtin.", "1": "", "2": "cf."}
_RELEASES = {1: (3, 0), 2: (3, 1), 3: (3, 2), 4: (3, 3)}  # by the version of the format

# An op that ends in "_" overwrites its first operand with its first result, but for these.
_OVERWRITTEN: dict[str, int | None] = {"assign_out_": 1}
_OVERWRITTEN |= dict.fromkeys(["batch_norm_", "sync_batch_norm_", "rnn_", "share_data_"])


def stored(root: Any) -> dict[str, Declared]:
    parameters = (op for op in _top(root)["ops"] if op["#"] == "p" and op.get("OA", [1])[0])
    return {str(op["A"][3]): _declared(op["O"]["TT"]) for op in parameters}


def parse(root: Any, is_traced: bool = False) -> Graph:
    top = _top(root)
    # An export under `no_grad` marks every value, which says nothing about how it is trained.
    fetches = (op for op in top["ops"] if op["#"] == "1.fetch")
    parser = _Parser(is_traced or any(False in _stops(op) for op in fetches))
    block = Block(tuple(parser.ops(top["ops"])))
    flags = {str(op["A"][3]): op.get("OA", [1, 0, 1]) for op in top["ops"] if op["#"] == "p"}
    return Graph(
        pir=True,
        is_traced=is_traced,
        release=_RELEASES.get(root["base_code"]["version"], max(_RELEASES.values())),
        block=block,
        variables=parser.variables,
        feeds=tuple(parser.feeds),
        fetches=tuple((name, value) for _, name, value in sorted(parser.fetches)),
        stored=tuple(sorted(stored(root))),
        op_counts={name: n for name, n in parser.counts.items() if "." not in name},
        frozen=frozenset(name for name, (_, stop, trained) in flags.items() if stop or not trained),
    )


def _top(root: Any) -> Any:
    return root["program"]["regions"][0]["blocks"][0]


def _stops(desc: Any) -> list[bool]:
    """The `stop_gradient` of each of an op's results; empty if the file does not say."""
    flags = (item["AT"] for item in desc.get("OA", ()) if item["N"] == "stop_gradient")
    return next(map(_attribute, flags), [])


class _Parser:
    def __init__(self, has_gradients: bool) -> None:
        self.has_gradients = has_gradients
        self.with_gradient: set[int] = set()  # the values whose `stop_gradient` is false
        self.names: dict[int, str] = {}
        self.variables: dict[str, Declared] = {}
        self.feeds: list[str] = []
        self.fetches: list[tuple[int, str, str]] = []
        self.counts: collections.Counter[str] = collections.Counter()

    def ops(self, descs: Sequence[Any]) -> Iterator[Op]:
        for desc in descs:
            if desc["#"] == "p":
                self._define(desc["O"], str(desc["A"][3]))
                if not desc.get("OA", [1, 0, 1])[1]:
                    self.with_gradient.add(desc["O"]["%"])
                continue
            flagged = zip(desc.get("O", ()), _stops(desc), strict=False)
            self.with_gradient.update(value["%"] for value, stops in flagged if not stops)
            dialect, _, kind = desc["#"].partition(".")
            kind = _DIALECTS.get(dialect, f"{dialect}.") + kind
            attributes = {str(item["N"]): _attribute(item["AT"]) for item in desc.get("A", ())}
            operands = [self.names[item["%"]] if item["%"] else "" for item in desc.get("I", ())]
            if kind in ("data", "feed"):
                self.feeds.append(self._define(desc["O"][0], str(attributes["name"])))
            elif kind == "fetch":
                column = operator.index(attributes["col"])
                self.fetches.append((column, str(attributes["name"]), operands[0]))
            else:
                yield from self._op(kind, operands, attributes, desc)

    def _op(self, kind: str, operands: list[str], attributes: Any, desc: Any) -> Iterator[Op]:
        stem = f"{kind.rstrip('_')}_{self.counts[kind] + self.counts.get(_twin(kind), 0)}"
        self.counts[kind] += 1
        results = [self._define(v, f"{stem}.tmp_{i}") for i, v in enumerate(desc.get("O", ()))]
        if kind == "generate_proposals":  # whose counts Paddle declares as one float
            self.variables[results[2]] = Declared(np.dtype(np.int32), (-1,))
        blocks = [region["blocks"][0] for region in desc.get("regions", ()) if region["blocks"]]
        if kind == "if":
            yes, no = [*(self._block(block, results) for block in blocks), Block(())][:2]
            yield Op("if", {"Condition": (operands[0],)}, {}, {}, (yes, no))
        elif kind == "while":
            arguments = enumerate(blocks[0]["args"])
            carried = [f"{stem}.condition", *(self._define(a, f"{stem}.{i}") for i, a in arguments)]
            yield _move(operands, carried)
            yield Op(
                "while", {"Condition": (carried[0],)}, {}, {}, (self._block(blocks[0], carried),)
            )
            yield _move(carried[1:], results)
        elif kind in ("builtin.combine", "builtin.split", "builtin.slice"):
            yield Op(kind, {"X": tuple(operands)}, {"Out": tuple(results)}, attributes)
        else:
            place = _OVERWRITTEN.get(kind, 0) if kind.endswith("_") and results else None
            if place is not None and self._are_alike(operands[place], results[0]):
                del self.variables[results[0]]
                results[0] = self.names[desc["O"][0]["%"]] = operands[place]
            stopped = self._stopped(desc, results)
            yield Op(kind, _positions(operands), _positions(results), attributes, stopped=stopped)

    def _stopped(self, desc: Any, results: list[str]) -> tuple[str, ...]:
        """The results that cut off an operand's gradient. Other marks come from the inputs."""
        operands = (value["%"] for value in desc.get("I", ()))
        if not self.has_gradients or self.with_gradient.isdisjoint(operands):
            return ()
        return tuple(name for name, stops in zip(results, _stops(desc), strict=False) if stops)

    def _block(self, block: Any, targets: list[str]) -> Block:
        descs = block["ops"]
        if not descs or descs[-1]["#"] != "2.yield":
            return Block((*self.ops(descs), _move([], targets)))
        ops = tuple(self.ops(descs[:-1]))
        return Block((*ops, _move([self.names[v["%"]] for v in descs[-1].get("I", ())], targets)))

    def _define(self, value: Any, name: str) -> str:
        while name in self.variables:
            name += "'"
        self.names[value["%"] if "%" in value else value["#"]] = name
        self.variables[name] = _declared(value["TT"])
        return name

    def _are_alike(self, first: str, second: str) -> bool:
        return self.variables.get(first) == self.variables[second]


def _twin(kind: str) -> str:
    """The in-place form of an op, or the reverse."""
    return kind[:-1] if kind.endswith("_") else f"{kind}_"


def _move(sources: Sequence[str], targets: Sequence[str]) -> Op:
    pairs = [pair for pair in zip(sources, targets, strict=True) if pair[0] != pair[1]]
    return Op("move", {"X": tuple(s for s, _ in pairs)}, {"Out": tuple(t for _, t in pairs)}, {})


def _positions(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return {str(index): (name,) for index, name in enumerate(names) if name}


def _declared(kind: Any) -> Declared:
    if kind["#"] != "0.t_dtensor":
        return Declared(kind=_KINDS.get(kind["#"], "other"))
    dtype, shape, *_ = kind["D"]
    code = _CODES.get(dtype["#"].removeprefix("0.t_"), -1)
    return Declared(DTYPES.get(code), tuple(map(operator.index, shape)))


def _attribute(tagged: Any) -> Any:
    tag, data = tagged["#"], tagged.get("D")
    if "VD" in tagged:  # not finite
        return float(tagged["VD"])
    if tag == "0.a_array":
        return [_attribute(item) for item in data]
    if tag == "1.a_dtype":
        return _DTYPES_BY_NAME.get(data)
    if tag == "1.a_scalar":  # the name of a dtype, then the value
        return data[1] if len(data) == 2 else complex(*data[1:])
    return data
