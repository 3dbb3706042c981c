"""The values at which `fetch=` can cut a program."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from jaxfluid.errors import ArgumentError
from jaxfluid.paddle.program._bind import bind
from jaxfluid.paddle.program._graph import Declared, Graph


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


def chosen(graph: Graph, fetch: str | Sequence[str], path: Path) -> tuple[tuple[str, str], ...]:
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
