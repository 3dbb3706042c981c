"""From a graph to the steps that its outputs need, and to a report of all that cannot run.

One pass from the last op to the first follows two things: which variables are read later, and which
must be known while tracing because they decide a shape.
"""

import collections
import dataclasses
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle._graph import Block, Declared, Graph, Op, names
from jaxfluid.paddle.program._bind import Call, bind, problems
from jaxfluid.paddle.program._read import read_graph

# Their results are known while tracing, whatever their inputs are.
_MEASURES = ("shape", "shape64", "size", "numel", "lod_array_length", "array_length")
_PACKED = "it works on packed sequences (LoD), and only dense tensors are supported"
_TRAINING = "it belongs to a training program; export the model for inference, and train that here"
# Why an op has no entry, where that is more than an omission.
_REASONS = {
    r".*_grad|(sgd|momentum|adam|adamw|adamax|adagrad|adadelta|rmsprop|lamb|ftrl)_?": _TRAINING,
    r".*quant.*|moving_average_abs_max_scale": (
        "it belongs to a quantised program; export the model without quantisation"
    ),
    r"sequence_.*|.*lod.*|lstmp?|gru|crf_decoding|linear_chain_crf|ctc_align|im2sequence"
    r"|beam_search.*|shrink_rnn_memory|max_sequence_len": _PACKED,
    r"where_index|nonzero|masked_select|unique.*|.*nms\d?|generate_proposals.*"
    r"|(distribute|collect)_fpn_proposals|bincount": (
        "the shape of its result depends on the data, and XLA needs fixed shapes"
    ),
    r"conditional_block.*": "its condition is not one boolean",
}


@dataclasses.dataclass(frozen=True)
class Apply:
    """Runs an op. `on_host`: its result decides a shape. `frees`: what nothing reads afterwards."""

    call: Call
    on_host: bool
    frees: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Move:
    """From each variable to the one whose value it takes."""

    sources: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Control:
    """A branch between two blocks, or a loop over one.

    Attributes:
        carried: what the blocks write that is read later.
        fresh: those of `carried` that a step of a loop writes without reading.
    """

    condition: str
    blocks: tuple[tuple["Step", ...], ...]
    carried: tuple[str, ...]
    fresh: tuple[str, ...] = ()


Step = Apply | Move | Control


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What to run. `feeds` and `stored` are all of the graph's, unless it is cut.

    Attributes:
        constants: the stored variables that decide shapes, and so keep the file's values.
        written: the stored variables that ops change.
    """

    graph: Graph
    steps: tuple[Step, ...]
    feeds: tuple[str, ...]
    fetches: tuple[tuple[str, str], ...]
    stored: tuple[str, ...]
    constants: frozenset[str]
    written: frozenset[str]
    problems: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class ProgramSummary:
    """A stored program. `ops` is empty for jaxfluid's own.

    Attributes:
        feeds, fetches: from each name to its dtype and shape, in order.
        ops: how often each op occurs, the most frequent first.
        unsupported: all that `jf.load_program` would refuse, each with its reason.
    """

    feeds: dict[str, str]
    fetches: dict[str, str]
    ops: dict[str, int]
    unsupported: list[str]


def make_plan(graph: Graph, fetch: str | Sequence[str] | None, path: Path) -> Plan:
    """The plan for the outputs `fetch`, by default those of the file at `path`."""
    fetches = graph.fetches if fetch is None else _named_fetches(graph, fetch, path)
    demand, planner = _Demand({variable for _, variable in fetches}, {}), _Planner(graph)
    if not graph.fetches:  # so that the report covers every op
        demand.live |= {name for op in graph.block.walk() for name in names(op.outputs)}
    if fetch is None:
        demand.live |= planner.stored
    steps = planner.block(graph.block, demand)
    feeds = tuple(name for name in graph.feeds if fetch is None or name in demand.live)
    written = _writes(steps) & planner.stored
    found = planner.report()
    if not graph.fetches:
        found.insert(0, f"The program has no outputs: {_TRAINING}")
    for name in feeds:
        declared = graph.variables.get(name, Declared())
        if declared.dtype is None:
            found.append(f"The input {name}: it is not a dense tensor of a known dtype")
        if declared.packed and any(_PACKED in problem for problem in found):
            found.append(f"The input {name}: it is a packed sequence (LoD)")
    found += sorted(
        f"{user} depends on the values in {name}, and XLA needs fixed shapes"
        for name, user in demand.known.items()
        if name in feeds or name in written
    )
    arrays = {name for name, declared in graph.variables.items() if declared.kind == "array"}
    unset = demand.live - {*feeds, *planner.stored, *arrays, *planner.conditional}
    if unset and not found:
        raise FormatError(f"{path} reads {min(unset)}, which nothing sets. Export it again.")
    stored = tuple(name for name in graph.stored if name in demand.live or name in written)
    stored = graph.stored if fetch is None else stored
    constants = frozenset(demand.known.keys() & planner.stored)
    return Plan(graph, steps, feeds, fetches, stored, constants, frozenset(written), tuple(found))


def summarize(path: Path) -> ProgramSummary:
    graph = read_graph(path)
    return ProgramSummary(
        feeds={name: str(graph.variables.get(name, Declared())) for name in graph.feeds},
        fetches={name: str(graph.variables.get(v, Declared())) for name, v in graph.fetches},
        ops=dict(sorted(graph.op_counts.items(), key=lambda item: (-item[1], item[0]))),
        unsupported=list(make_plan(graph, None, path).problems),
    )


def inner_values(graph: Graph) -> dict[str, str]:
    """From each value that can be fetched to its op and type, in the order of the program."""
    found = {}
    for op in graph.block.ops:
        call = bind(op, graph.pir)
        for slot, variables in op.outputs.items():
            for name in variables if call is None or slot in call.entry.outputs else ():
                declared = graph.variables.get(name, Declared())
                if declared.shape is not None and name not in graph.stored:
                    found[name] = f"{op.type} {declared}"
    return found


def count_ops(steps: Sequence[Step]) -> int:
    """The ops among `steps` and in their blocks, without those that only group tensors."""
    controls = [step for step in steps if isinstance(step, Control)]
    own = sum(isinstance(step, Apply) and "." not in step.call.op.type for step in steps)
    return own + sum(1 + sum(map(count_ops, control.blocks)) for control in controls)


@dataclasses.dataclass
class _Demand:
    """What the rest of the program asks of the variables. `known` says which op needs the value."""

    live: set[str]
    known: dict[str, str]

    def copy(self) -> "_Demand":
        return _Demand(set(self.live), dict(self.known))

    def join(self, other: "_Demand") -> None:
        self.live |= other.live
        self.known = other.known | self.known


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.stored = graph, frozenset(graph.stored)
        self.conditional: set[str] = set()  # variables that only some paths set
        self.problems: dict[tuple[str, str], dict[int, Op]] = collections.defaultdict(dict)

    def block(self, block: Block, demand: _Demand) -> tuple[Step, ...]:
        """The steps of `block`. `demand` changes from that after it to that before it."""
        plans = {"if": self._branch, "while": self._loop, "move": self._move}
        steps = []
        for op in reversed(block.ops):
            is_parsed = bool(op.blocks) or (op.type == "move" and self.graph.pir)
            steps.append((plans[op.type] if is_parsed else self._apply)(op, demand))
        return tuple(step for step in reversed(steps) if step is not None)

    def report(self) -> list[str]:
        lines = []
        for (kind, problem), found in sorted(self.problems.items()):
            first = list(found.values())[-1]
            reads = [name for name in names(first.inputs) if name not in self.stored][:4]
            count = f"{len(found)} ops, of which the first " if len(found) > 1 else "it "
            place = f" ({count}reads {', '.join(reads)})" if reads else ""
            lines.append(f"{kind}: {problem}{place}")
        return lines

    def _apply(self, op: Op, demand: _Demand) -> Step | None:
        call, outputs = bind(op, self.graph.pir), names(op.outputs)
        if demand.live.isdisjoint(outputs):
            return None
        for problem in problems(call, demand.live) if call else [_why_unsupported(op.type)]:
            self.problems[op.type, problem][id(op)] = op
        reads = call.reads() if call else names(op.inputs)
        frees = {*reads, *outputs} - demand.live - self.stored
        users = [demand.known.pop(name) for name in outputs if name in demand.known]
        demand.live.difference_update(outputs)
        demand.live.update(reads)
        if users and op.type not in _MEASURES:
            demand.known.update(dict.fromkeys(reads, users[0]))
        if call is None:
            return None
        for keyword, name in call.must_know(self.graph.variables.get(outputs[0], Declared())):
            demand.known[name] = f"{op.type}: its {keyword}"
        return Apply(call, bool(users), tuple(frees))

    def _move(self, op: Op, demand: _Demand) -> Step | None:
        pairs = zip(op.outputs["Out"], op.inputs["X"], strict=True)
        sources = {target: source for target, source in pairs if target in demand.live}
        users = {s: demand.known.pop(t) for t, s in sources.items() if t in demand.known}
        demand.live.difference_update(sources)
        demand.join(_Demand(set(sources.values()), users))
        return Move(sources) if sources else None

    def _branch(self, op: Op, demand: _Demand) -> Step | None:
        after, other = demand.copy(), demand.copy()
        blocks = self.block(op.blocks[0], demand), self.block(op.blocks[1], other)
        demand.join(other)
        return self._control(op, blocks, after, demand)

    def _loop(self, op: Op, demand: _Demand) -> Step | None:
        if demand.live.isdisjoint(n for inner in op.blocks[0].walk() for n in names(inner.outputs)):
            return None
        demand.live.update(op.inputs["Condition"])
        while True:  # what a step asks of the one before it may grow
            after, before = demand.copy(), demand.copy()
            body = self.block(op.blocks[0], before)
            demand.join(before)
            step = self._control(op, (body,), after, demand)
            if (demand.live, demand.known.keys()) == (after.live, after.known.keys()):
                break
        if step is None:
            return None
        return dataclasses.replace(step, fresh=tuple(sorted({*step.carried} - before.live)))

    def _control(
        self, op: Op, blocks: tuple[tuple[Step, ...], ...], after: _Demand, demand: _Demand
    ) -> Control | None:
        if not any(blocks):
            return None
        (condition,) = op.inputs["Condition"]
        carried = sorted(set().union(*map(_writes, blocks)) & (after.live | self.stored))
        self.conditional.update(carried)
        demand.live.add(condition)
        for name in carried:
            if self.graph.variables.get(name, Declared()).kind == "array":
                demand.known[condition] = f"{op.type}: the length of the tensor array {name}"
            elif name in after.known:
                demand.known.setdefault(condition, after.known[name])
        return Control(condition, blocks, tuple(carried))


def _writes(steps: Sequence[Step]) -> set[str]:
    found: set[str] = set()
    for step in steps:
        if isinstance(step, Apply):
            found.update(names(step.call.op.outputs), step.call.buffers())
        else:
            found.update(step.sources if isinstance(step, Move) else step.carried)
    return found


def _named_fetches(
    graph: Graph, fetch: str | Sequence[str], path: Path
) -> tuple[tuple[str, str], ...]:
    """The name and the variable of each output that `fetch` asks for."""
    wanted = [fetch] if isinstance(fetch, str) else fetch
    if not (isinstance(wanted, list | tuple) and wanted and all(type(n) is str for n in wanted)):
        raise ArgumentError(f"fetch must be a name or a list of names, not {fetch!r}.")
    known = {name: name for name in inner_values(graph)} | dict(graph.fetches)
    for name in wanted:
        if name not in known:
            near = difflib.get_close_matches(name, known, 3, 0)
            raise ArgumentError(
                f"{path} computes no value {name!r}. The nearest are {near}, and "
                "program.model.inner_values lists them all."
            )
    return tuple((name, known[name]) for name in wanted)


def _why_unsupported(op_type: str) -> str:
    found = (why for pattern, why in _REASONS.items() if re.fullmatch(pattern, op_type))
    return next(found, "this op is not implemented")
