"""A `PyLayer`'s own backward, traced beside its forward and then cut out as a block."""

import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from jaxfluid.paddle._graph import Block, Op
from jaxfluid.paddle.live import _paddle

MARK = "@pylayer "


class _Context(SimpleNamespace):
    """What a `PyLayer` gets as `ctx`."""

    def save_for_backward(self, *tensors: Any) -> None:
        self._saved = tensors

    def saved_tensor(self) -> tuple[Any, ...]:
        return getattr(self, "_saved", ())

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._fixed = tensors

    def mark_not_inplace(self, *tensors: Any) -> None:
        """Nothing is in place here."""

    def set_materialize_grads(self, value: bool) -> None:
        """A gradient that nothing gives is always zeros."""


def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for `kind.apply`. The marks give each value's role, and where the backward lies."""
    paddle, context = _paddle.module(), _Context()
    leaves = paddle.utils.flatten([args, list(kwargs.values())])
    inputs = [x for x in leaves if _paddle.is_value(x) or _paddle.is_tensor(x)]
    with paddle.no_grad():
        result = kind.forward(context, *args, **kwargs)
    if all(x.stop_gradient for x in inputs) or not paddle.is_grad_enabled():
        return result
    outputs = [y for y in paddle.utils.flatten(result) if _paddle.is_value(y)]
    cotangents = list(map(paddle.zeros_like, outputs))
    _mark("Cotangent", cotangents)
    with paddle.no_grad():
        gradients = kind.backward(context, *cotangents)
    gradients = paddle.utils.flatten([gradients])
    pairs = [(x, g) for x, g in zip(inputs, gradients, strict=True) if g is not None]
    _mark("Gradient", [gradient for _, gradient in pairs])
    _mark("X", [paddle.assign(x) if _paddle.is_tensor(x) else x for x, _ in pairs])
    _mark("Y", outputs)
    copies = {id(y): paddle.assign(y) for y in outputs}
    for y in outputs:
        copies[id(y)].stop_gradient = any(y is x for x in getattr(context, "_fixed", ()))
    _mark("Out", list(copies.values()))
    return paddle.utils.map_structure(lambda y: copies.get(id(y), y), result)


def _mark(role: str, values: list[Any]) -> None:
    for value in values:
        _paddle.mark(value, MARK + role)


def with_custom_gradients(block: Block) -> Block:
    """`block`, with one op "custom_gradient" for each marked backward."""
    return Block(tuple(_folded(block)))


def _folded(block: Block) -> Iterator[Op]:
    roles: dict[str, tuple[str, ...]] = {}
    backward: list[Op] = []
    for op in block.ops:
        op = dataclasses.replace(op, blocks=tuple(map(with_custom_gradients, op.blocks)))
        if op.type == "builtin.mark":
            role = op.attributes["name"].removeprefix(MARK)
            roles[role] = (*roles.get(role, ()), *op.inputs["0"])
            if len(roles.get("Out", ())) == len(roles["Cotangent"]):
                own = {role: roles.pop(role, ()) for role in ("Cotangent", "Gradient")}
                outputs = {"Out": roles.pop("Out")}
                yield Op("custom_gradient", roles, outputs, own, (Block(tuple(backward)),))
                roles, backward = {}, []
        elif roles and roles.keys() <= {"Cotangent"}:
            backward.append(op)
        else:
            yield op
