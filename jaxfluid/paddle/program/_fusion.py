"""Hands the `fc` before a `gru` or an `lstm` to that op, whose loop then skips the spare rows."""

import collections
import dataclasses

from jaxfluid.paddle._graph import Block, Declared, Graph, Op, names
from jaxfluid.paddle.program._bind import bind, problems


def with_fused_layers(graph: Graph) -> Block:
    """The program's block. The ops of each `fc` stay in it, for whatever else needs them."""
    ops = list(graph.block.walk())
    writes = collections.Counter(name for op in ops for name in names(op.outputs))
    writes.update((*graph.feeds, *graph.stored))
    reads = collections.Counter(name for op in ops for name in names(op.inputs))
    makers = {name: op for op in graph.block.ops for name in names(op.outputs)}

    def operands(name: str, kind: str, ranks: tuple[int, int]) -> tuple[str, str] | None:
        """X and Y of the op that makes `name`, if they still have their values later."""
        op = makers.get(name)
        if op is None or op.type != kind or op.stopped or (writes[name], reads[name]) != (1, 1):
            return None
        if (call := bind(op, False)) is None or any(problems(call, ())):
            return None
        (x,), (y,) = op.inputs["X"], op.inputs["Y"]
        found = tuple(len(graph.variables.get(v, Declared()).shape or ()) for v in (x, y))
        is_plain = op.attributes.get("axis", 1) in (1, -1) and found == ranks
        return (x, y) if is_plain and writes[x] == writes[y] == 1 else None

    def fused(op: Op) -> Op:
        if op.type not in ("gru", "lstm") or len(op.inputs.get("Input", ())) != 1:
            return op
        (x,), slots = op.inputs["Input"], {}
        if added := operands(x, "elementwise_add", (2, 1)):
            x, slots = added[0], {"BiasX": added[1:]}
        if not (product := operands(x, "mul", (2, 2))):
            return op
        slots |= {"Input": product[:1], "WeightX": product[1:]}
        return dataclasses.replace(op, inputs={**op.inputs, **slots})

    return Block(tuple(map(fused, graph.block.ops)))
