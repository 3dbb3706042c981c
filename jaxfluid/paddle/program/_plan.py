"""From a graph to the steps that its outputs need, and to a report of all that cannot run.

One pass from the last op to the first follows two things: which variables are read later, and which
must be known while tracing because they decide a shape. Where such a value comes from the data, the
run finds it, with a symbol or by a cut.
"""

import collections
import dataclasses
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from jaxfluid.errors import ArgumentError, FormatError
from jaxfluid.paddle._graph import Block, Declared, Graph, Op, names
from jaxfluid.paddle.ops import EXCEPTIONS
from jaxfluid.paddle.program._bind import Call, bind, problems
from jaxfluid.paddle.program._fusion import with_fused_layers
from jaxfluid.paddle.program._read import read_graph

# Their results are known while tracing, whatever their inputs are.
_MEASURES = ("shape", "shape64", "size", "numel", "lod_array_length", "array_length")
# They put shapes together, which they can also do from the symbols for sizes in the data.
_SIZE_ARITHMETIC = re.compile(
    r"builtin\.combine|stack|concat|cast|assign|scale|add|subtract|multiply|floor_divide"
    r"|(reshape|squeeze|unsqueeze)2?|elementwise_(add|sub|mul|floordiv)"
)
_MOST_ADVISED = 4
_TRAINING = "it belongs to a training program"
# Why an op has no entry, where that is more than an omission.
_REASONS = {
    r".*_grad|(sgd|momentum|adam|adamw|adamax|adagrad|adadelta|rmsprop|lamb|ftrl)_?": _TRAINING,
    r"conditional_block.*": "its condition is not one boolean",
}


@dataclasses.dataclass(frozen=True)
class Apply:
    """Runs an op.

    Attributes:
        on_host: whether its result decides a shape.
        must_know: the variables that it reads as sizes, axes and the like.
        frees: what nothing reads afterwards.
        live: what this step or a later one reads, other than the stored variables.
        in_eval: whether it runs in eval mode, whatever the program's mode is.
    """

    call: Call
    on_host: bool
    must_know: tuple[str, ...]
    frees: tuple[str, ...]
    live: frozenset[str]
    in_eval: bool = False

    @property
    def joins_sizes(self) -> bool:
        return self.on_host and bool(_SIZE_ARITHMETIC.fullmatch(self.call.op.type))

    @property
    def keeps_lod(self) -> bool:
        """Whether it leaves its inputs' sequences to the run."""
        return self.call.entry.padded is None and self.call.op.type not in _MEASURES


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
    live: frozenset[str]
    fresh: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Scan:
    """Fluid's `recurrent`. In `body`, `inputs` and `outputs` stand for one row of themselves.

    Attributes:
        initial: what `previous` holds in the first step. After that it has the last `states`.
        reads: all the variables that it takes from outside.
    """

    body: tuple["Step", ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initial: tuple[str, ...]
    previous: tuple[str, ...]
    states: tuple[str, ...]
    reverse: bool
    reads: tuple[str, ...]
    live: frozenset[str]


@dataclasses.dataclass(frozen=True)
class CustomGradient:
    """Copies `values` to `outputs`. `body` makes `gradients` of `inputs` from `cotangents`."""

    body: tuple["Step", ...]
    inputs: tuple[str, ...]
    values: tuple[str, ...]
    outputs: tuple[str, ...]
    cotangents: tuple[str, ...]
    gradients: tuple[str, ...]
    reads: tuple[str, ...]
    live: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Steps whose inner values the gradient computes again, so that they need not be kept."""

    body: tuple["Step", ...]


Step = Apply | Move | Control | Scan | CustomGradient | Stage


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What to run. `feeds` and `stored` are all of the graph's, unless it is cut.

    Attributes:
        constants: the stored variables that decide shapes, and so keep the file's values.
        written: the stored variables that ops change.
        scratch: those of them that are set before they are read, and so may take any shape.
        varies: whether the data may decide a size, or ops read packed sequences.
        is_partial: whether it may have to be cut into pieces.
        advice: the way round its `problems`.
    """

    graph: Graph
    steps: tuple[Step, ...]
    feeds: tuple[str, ...]
    fetches: tuple[tuple[str, str], ...]
    stored: tuple[str, ...]
    constants: frozenset[str]
    written: frozenset[str]
    scratch: frozenset[str]
    varies: bool
    is_partial: bool
    problems: tuple[str, ...]
    advice: str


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
    whole, graph = graph, dataclasses.replace(graph, block=with_fused_layers(graph))
    demand, planner = _Demand({variable for _, variable in fetches}, set()), _Planner(graph)
    if fetch is None and graph.fetches:
        demand.live |= planner.stored
    steps = planner.block(graph.block, demand)
    feeds = tuple(name for name in graph.feeds if fetch is None or name in demand.live)
    written = _writes(steps) & planner.stored
    found, advice = planner.report(), "Add an op with jf.paddle.register_op."
    if planner.problems and (before := _last_values(graph, planner.unsupported())):
        advice = f"{advice[:-1]}, or end the program before it with fetch={before}."
    if not fetches:
        found = ["The program names no outputs, as a training program does not"]
        last = _last_values(graph, {id(op) for op in graph.block.ops if not _is_forward(op)})
        advice = f"Name the values that you want, such as fetch={last}."
    for name in feeds:
        if graph.variables.get(name, Declared()).dtype is None:
            found.append(f"The input {name}: it is not a dense tensor of a known dtype")
    arrays = {name for name, declared in graph.variables.items() if declared.kind == "array"}
    unset = demand.live - {*feeds, *planner.stored, *arrays, *planner.conditional}
    if unset and not found:
        raise FormatError(f"{path} reads {min(unset)}, which nothing sets. Export it again.")
    stored = tuple(name for name in graph.stored if name in demand.live or name in written)
    is_packed = any(graph.variables.get(name, Declared()).packed for name in feeds)
    return Plan(
        graph=whole,
        steps=steps,
        feeds=feeds,
        fetches=fetches,
        stored=graph.stored if fetch is None else stored,
        constants=frozenset(demand.known & planner.stored - written),
        written=frozenset(written),
        scratch=frozenset(written - demand.live),
        varies=planner.varies,
        is_partial=planner.varies or planner.branches or is_packed,
        problems=tuple(found),
        advice=advice,
    )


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
    blocks = [
        s.blocks if isinstance(s, Control) else [s.body]
        for s in steps
        if isinstance(s, Control | Scan)
    ]
    own = sum(isinstance(step, Apply) and "." not in step.call.op.type for step in steps)
    return own + sum(1 + sum(map(count_ops, inner)) for inner in blocks)


@dataclasses.dataclass
class _Demand:
    """What the rest of the program asks of the variables: which it reads, and which as sizes."""

    live: set[str]
    known: set[str]

    def copy(self) -> "_Demand":
        return _Demand(set(self.live), set(self.known))

    def join(self, other: "_Demand") -> None:
        self.live |= other.live
        self.known |= other.known


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.stored = graph, frozenset(graph.stored)
        self.conditional: set[str] = set()  # variables that only some paths set
        self.problems: dict[tuple[str, str], dict[int, Op]] = collections.defaultdict(dict)
        self.varies = self.branches = False
        self.data: dict[int, set[str]] = collections.defaultdict(set)
        written = {name for op in graph.block.walk() for name in names(op.outputs)}
        self._follow_data(graph.block, {*graph.feeds, *graph.changing, *written & self.stored})

    def _follow_data(self, block: Block, data: set[str]) -> None:
        """Notes for each op which of its inputs depend on the values of the feeds."""
        for op in block.ops:
            self.data[id(op)] |= (read := data.intersection(names(op.inputs)))
            if op.type == "move" and self.graph.pir:
                data |= {
                    t for t, s in zip(op.outputs["Out"], op.inputs["X"], strict=True) if s in read
                }
            elif op.blocks:
                data.update(op.attributes.get("ex_states", ()))
                count = -1
                while count < (count := len(data)):
                    for inner in op.blocks:
                        self._follow_data(inner, own := set(data))
                        data |= own
                self.data[id(op)] |= data.intersection(names(op.inputs))
                data.update(names(op.outputs))
            elif read and op.type not in _MEASURES:
                data.update(names(op.outputs))
            else:
                data.difference_update(names(op.outputs))

    def block(self, block: Block, demand: _Demand) -> tuple[Step, ...]:
        """The steps of `block`. `demand` changes from that after it to that before it."""
        plans = {
            "if": self._branch,
            "while": self._loop,
            "recurrent": self._scan,
            "custom_gradient": self._custom_gradient,
        }
        steps = []
        for op in reversed(block.ops):
            plan = self._move if op.type == "move" and self.graph.pir else self._apply
            steps.append((plans[op.type] if op.blocks else plan)(op, demand))
        return tuple(step for step in reversed(steps) if step is not None)

    def unsupported(self) -> set[int]:
        return {identity for found in self.problems.values() for identity in found}

    def report(self) -> list[str]:
        """A line for each cause, however many ops have it."""
        return [
            f"{kind}: {problem}" + f" ({len(found)} ops)" * (len(found) > 1)
            for (kind, problem), found in sorted(self.problems.items())
        ]

    def _live(self, demand: _Demand) -> frozenset[str]:
        return frozenset(demand.live - self.stored)

    def _apply(self, op: Op, demand: _Demand) -> Step | None:
        call, outputs = bind(op, self.graph.pir), names(op.outputs)
        if call is not None:  # what an op stores for itself alone, such as an RNN's dropout state
            own = {
                n for slot in op.outputs if slot not in call.entry.outputs for n in op.outputs[slot]
            }
            outputs = [name for name in outputs if name not in own & self.stored]
        # A live layer's batch norm updates its statistics even if nothing reads its output.
        updated = call.buffers() if call and not op.attributes.get("is_test") else ()
        if demand.live.isdisjoint(outputs) and self.graph.changing.isdisjoint(updated):
            return None
        used = demand.live.intersection(outputs)
        for problem in problems(call, used) if call else [_why_unsupported(op.type)]:
            self.problems[op.type, problem][id(op)] = op
        reads = call.reads() if call else names(op.inputs)
        frees = {*reads, *outputs} - demand.live - self.stored
        on_host = not demand.known.isdisjoint(outputs)
        demand.known.difference_update(outputs)
        demand.live.difference_update(outputs)
        demand.live.update(reads)
        if call is None:
            return None
        declared = self.graph.variables.get(outputs[0], Declared())
        must_know = tuple(name for _, name in call.must_know(declared))
        step = Apply(call, on_host, must_know, tuple(frees), self._live(demand))
        data = self.data[id(op)]
        is_whole = all(self._is_whole(name) for name in reads)
        if on_host and op.type not in _MEASURES and (not data or (step.joins_sizes and is_whole)):
            demand.known.update(reads)
        demand.known.update(must_know)
        self.varies |= call.entry.padded is not None or not data.isdisjoint(must_know)
        return step

    def _is_whole(self, name: str) -> bool:
        """Whether a variable may hold sizes. A stored float that meets the data is a weight."""
        dtype = self.graph.variables.get(name, Declared()).dtype
        return dtype is None or dtype.kind in "iu"

    def _move(self, op: Op, demand: _Demand) -> Step | None:
        pairs = zip(op.outputs["Out"], op.inputs["X"], strict=True)
        sources = {target: source for target, source in pairs if target in demand.live}
        known = {source for target, source in sources.items() if target in demand.known}
        demand.known.difference_update(sources)
        demand.live.difference_update(sources)
        demand.join(_Demand(set(sources.values()), known))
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
            if demand == after:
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
        kinds = {self.graph.variables.get(name, Declared()).kind for name in carried}
        decides_sizes = "array" in kinds or not after.known.isdisjoint(carried)
        if decides_sizes:
            demand.known.add(condition)
        if self.data[id(op)]:
            self.branches, self.varies = True, self.varies or decides_sizes
        return Control(condition, blocks, tuple(carried), self._live(demand))

    def _scan(self, op: Op, demand: _Demand) -> Step | None:
        if not (outputs := tuple(n for n in op.outputs.get("outputs", ()) if n in demand.live)):
            return None
        inputs, initial = (op.inputs.get(slot, ()) for slot in ("inputs", "initial_states"))
        previous, states = (tuple(op.attributes.get(name, ())) for name in ("ex_states", "states"))
        inner = _Demand({*outputs, *states}, set())
        body = self.block(op.blocks[0], inner)
        reads = tuple(sorted({*inner.live - {*previous}, *inputs, *initial}))
        demand.live.difference_update(outputs)
        demand.join(_Demand(set(reads), inner.known - {*previous}))
        reverse = bool(op.attributes.get("reverse"))
        live = self._live(demand)
        return Scan(body, inputs, outputs, initial, previous, states, reverse, reads, live)

    def _custom_gradient(self, op: Op, demand: _Demand) -> Step | None:
        if demand.live.isdisjoint(outputs := op.outputs["Out"]):
            return None
        cotangents, gradients = op.attributes["Cotangent"], op.attributes["Gradient"]
        inputs, values, inner = op.inputs.get("X", ()), op.inputs["Y"], _Demand({*gradients}, set())
        body = self.block(op.blocks[0], inner)
        reads = tuple(sorted({*inner.live - {*cotangents}, *inputs, *values}))
        demand.live.difference_update(outputs)
        demand.join(_Demand(set(reads), inner.known))
        live = self._live(demand)
        return CustomGradient(body, inputs, values, outputs, cotangents, gradients, reads, live)


def _writes(steps: Sequence[Step]) -> set[str]:
    found: set[str] = set()
    for step in steps:
        if isinstance(step, Apply):
            slots = filter(None, step.call.entry.outputs)
            found.update(step.call.buffers(), *(step.call.op.outputs.get(s, ()) for s in slots))
        elif isinstance(step, Scan | CustomGradient):
            found.update(step.outputs)
        elif isinstance(step, Stage):
            found.update(_writes(step.body))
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
    return next(found, EXCEPTIONS.get(op_type.removesuffix("_"), "this op is not implemented"))


def _is_forward(op: Op) -> bool:
    """Whether an op of a training program is neither the gradient's nor the optimizer's."""
    return op.attributes.get("op_role", 0) in (0, 256)


def _last_values(graph: Graph, cut: set[int]) -> list[str]:
    """The last values that `fetch=` can take from the data without the ops whose ids are `cut`."""
    fetchable, data, lost = inner_values(graph), set(graph.feeds), set[str]()
    last: dict[str, None] = {}
    for op in graph.block.ops:
        inner = [op, *(each for block in op.blocks for each in block.walk())]
        reads = {name for each in inner for name in names(each.inputs)}
        writes = [name for each in inner for name in names(each.outputs)]
        if reads & lost or not cut.isdisjoint(map(id, inner)):
            lost.update(writes)
        elif reads & data:
            data.update(writes)
            if found := [name for name in writes if name in fetchable][:1]:
                last = {
                    name: None for name in (*last, *found) if name in found or name not in reads
                }
    return [name for name in last if name not in lost][-_MOST_ADVISED:]
