"""Run a backward pass while keeping the gradients of sparse lookups as rows.

The transpose of a lookup is a scatter-add into a table of zeros. This interpreter evaluates the
backward jaxpr but holds those scatters, and sums of them, symbolically. The table is built only
if something other than such a sum needs it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfluid._jaxprs import SPARSE_LOOKUP_SCOPE, bind, interpret
from jaxfluid.sparse._selected_rows import SelectedRows

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


@dataclasses.dataclass(frozen=True)
class RowSum:
    """A sum of rows scattered into zeros; with no parts it is plain zeros."""

    shape: tuple[int, ...]
    dtype: Any
    parts: tuple[tuple[jax.Array, jax.Array], ...] = ()

    def selected_rows(self) -> SelectedRows:
        empty = (jnp.zeros(0, jnp.int32), jnp.zeros((0, *self.shape[1:]), self.dtype))
        rows, values = zip(*(self.parts or [empty]), strict=True)
        return SelectedRows(jnp.concatenate(rows), jnp.concatenate(values), self.shape[0])


@dataclasses.dataclass(frozen=True)
class Densified:
    """A dense value into which the rows of a sparse lookup had to be added."""

    value: jax.Array
    reason: str


def replay(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    """Evaluate `jaxpr`; each result is an array, a `RowSum` or a `Densified`."""
    return interpret(jaxpr, args, _evaluate)


def to_array(value: Any) -> Any:
    """The dense form of a result of `replay`."""
    if isinstance(value, RowSum):
        if value.parts:
            return value.selected_rows().to_dense()
        return jnp.zeros(value.shape, value.dtype)
    return value.value if isinstance(value, Densified) else value


def _evaluate(eqn: Any, inputs: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "broadcast_in_dim" and _is_zero(eqn.invars[0]) and len(inputs) == 1:
        aval = eqn.outvars[0].aval
        if jnp.issubdtype(aval.dtype, jnp.floating) and not aval.weak_type:
            return [RowSum(aval.shape, aval.dtype)]
    if name == "add_any" and all(isinstance(value, RowSum) for value in inputs):
        return [dataclasses.replace(inputs[0], parts=inputs[0].parts + inputs[1].parts)]
    if _is_lookup_gradient(eqn) and isinstance(inputs[0], RowSum) and _adds_whole_rows(eqn):
        part = _scattered_rows(eqn, to_array(inputs[1]), to_array(inputs[2]))
        return [dataclasses.replace(inputs[0], parts=(*inputs[0].parts, part))]

    tables = set(_looked_up_tables(eqn))
    if name in _CALLS and (tables or any(map(_holds_rows, inputs))):
        return replay(eqn.params[_CALLS[name]], inputs)

    results = bind(eqn, list(map(to_array, inputs)))
    reasons = dict.fromkeys(tables, _inner_reason(name))
    for atom, value in zip(eqn.invars, inputs, strict=True):
        if isinstance(value, Densified):
            reasons[atom.aval.shape] = value.reason
        elif _holds_rows(value):
            reasons[value.shape] = _outer_reason(name)
    return [
        Densified(result, reasons[result.shape]) if jnp.shape(result) in reasons else result
        for result in results
    ]


def _outer_reason(primitive: str) -> str:
    if primitive == "add_any":
        return "the table is also used densely (tied weights, or a penalty on the whole table)"
    return f"the table is transformed ({primitive}) before the lookup"


def _inner_reason(primitive: str) -> str:
    if primitive == "scatter-add":
        return "the lookup is mapped over several tables"
    return f"the lookup is inside a {primitive}; look the rows up outside it"


def _holds_rows(value: Any) -> bool:
    return isinstance(value, Densified) or (isinstance(value, RowSum) and bool(value.parts))


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and np.ndim(atom.val) == 0 and atom.val == 0


def _is_lookup_gradient(eqn: Any) -> bool:
    return eqn.primitive.name == "scatter-add" and SPARSE_LOOKUP_SCOPE in str(
        eqn.source_info.name_stack
    )


def _looked_up_tables(eqn: Any) -> Iterator[tuple[int, ...]]:
    """The shapes of the tables whose sparse lookups `eqn` differentiates, at any depth."""
    if _is_lookup_gradient(eqn):
        yield eqn.outvars[0].aval.shape
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _looked_up_tables(inner)


def _adds_whole_rows(eqn: Any) -> bool:
    numbers = eqn.params["dimension_numbers"]
    table, _, updates = (atom.aval.shape for atom in eqn.invars)
    return (
        tuple(numbers.scatter_dims_to_operand_dims) == (0,)
        and tuple(numbers.inserted_window_dims) == (0,)
        and not numbers.operand_batching_dims
        and tuple(updates[axis] for axis in numbers.update_window_dims) == table[1:]
    )


def _scattered_rows(eqn: Any, indices: Any, updates: Any) -> tuple[jax.Array, jax.Array]:
    window = eqn.params["dimension_numbers"].update_window_dims
    updates = jnp.moveaxis(updates, window, range(-len(window), 0))
    rows = jnp.ravel(indices)
    return rows, updates.reshape(rows.size, *eqn.outvars[0].aval.shape[1:])
