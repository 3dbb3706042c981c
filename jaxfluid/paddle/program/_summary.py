"""What a program takes, gives and is made of, whether or not it can run."""

import dataclasses
from pathlib import Path

from jaxfluid.paddle.program._graph import Declared
from jaxfluid.paddle.program._planner import make_plan
from jaxfluid.paddle.program._read import read_graph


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


def summarize(path: Path) -> ProgramSummary:
    graph = read_graph(path)
    return ProgramSummary(
        feeds={name: str(graph.variables.get(name, Declared())) for name in graph.feeds},
        fetches={name: str(graph.variables.get(v, Declared())) for name, v in graph.fetches},
        ops=dict(sorted(graph.op_counts.items(), key=lambda item: (-item[1], item[0]))),
        unsupported=list(make_plan(graph, None, path).problems),
    )
