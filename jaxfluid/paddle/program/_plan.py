"""A program as the steps that its outputs need; `_planner` makes it and `_run` runs it."""

import dataclasses
from collections.abc import Sequence

from jaxfluid.paddle.program._bind import Call
from jaxfluid.paddle.program._graph import Graph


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


def count_ops(steps: Sequence[Step]) -> int:
    """The ops among `steps` and in their blocks, without those that only group tensors."""
    controls = [step for step in steps if isinstance(step, Control)]
    own = sum(isinstance(step, Apply) and "." not in step.call.op.type for step in steps)
    return own + sum(1 + sum(map(count_ops, control.blocks)) for control in controls)
