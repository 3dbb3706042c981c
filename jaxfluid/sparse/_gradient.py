"""`value_and_grad` that keeps the gradients of sparse tables as rows, and scales a float16 loss.

The transpose of a lookup is a scatter-add into a table of zeros. The backward pass is evaluated
from its jaxpr with those scatters, and sums of them, held symbolically. The table is built only if
something other than such a sum needs it.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import JaxprEqn
from jax.tree_util import KeyPath

from jaxfluid._inputs import check_integers
from jaxfluid._jaxprs import SPARSE_LOOKUP_SCOPE, bind, interpret
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.sparse._selected_rows import SelectedRows

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
# The loss scale's exponents of 2, which scale without rounding.
_START, _BACKOFF, _LOWEST, _MOST_EXTRA = 14, 4, -32, 48


def value_and_grad(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    tables: Collection[str] = (),
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `jax.value_and_grad`, but a table read only by sparse lookups gets a `SelectedRows`.

    A sparse table that is used in another way too gets its correct dense gradient, and the
    returned function warns about it once. If the backward pass computes in float16, the loss is
    scaled for it, so that small gradients do not vanish.

    Args:
        fun: returns a scalar, or `(scalar, aux)` if `has_aux`.
        argnums: the positional arguments to differentiate.
        has_aux: whether `fun` returns a pair.
        tables: keys of sparse tables. One that `fun` never reads gets an empty `SelectedRows`
            in place of a table of zeros.

    Returns:
        A function that takes `fun`'s arguments and returns `(fun's result, gradients)`. Each
        gradient has the shape of its array.

    Example:
        >>> def loss(table):
        ...     return F.embedding(jnp.array([7, 2]), table, sparse=True).sum()
        >>> jf.value_and_grad(loss)(jnp.ones((1000, 4)))[1]
        SelectedRows(rows=[7, 2], values=float32[2, 4], height=1000)
    """
    gradient = value_grad_and_reach(fun, argnums, has_aux, tables=tables)
    return functools.wraps(fun)(lambda *args, **kwargs: gradient(*args, **kwargs)[:2])


def value_grad_and_reach(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    tables: Collection[str] = (),
) -> Callable[..., tuple[PyTree, PyTree, Callable[[], PyTree]]]:
    """`value_and_grad`, with a third result that can tell a gradient of 0 from none.

    It is a function that says of each array whether the backward pass reaches it: with a bool, or
    with an array if that depends on the branches that the data takes.
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    warned: set[str] = set()

    def gradient(value: jax.Array, path: KeyPath, result: object) -> jax.Array | SelectedRows:
        key = getattr(path[-1], "key", None) if path else None
        if isinstance(result, _RowSum) and (result.parts or key in tables):
            return _after(value, result.selected_rows())
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "the table"
        if isinstance(result, _Densified) and name not in warned:
            warned.add(name)
            warnings.warn(
                f"The gradient of {name} is dense although its lookup is sparse, because "
                f"{result.reason}. It is correct, but each step now touches every row. "
                "Set sparse=False to accept that.",
                JaxfluidWarning,
                stacklevel=2,
            )
        return jnp.asarray(array) if jnp.isscalar(array := _to_array(result)) else array

    def wrapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree, Callable[[], PyTree]]:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise ArgumentError(f"argnums is {argnums}, but the call has {len(args)} arguments.")
        primals = [args[position] for position in positions]
        check_integers(primals)
        _check_differentiable(primals)

        def of_primals(*values: PyTree) -> tuple[PyTree, PyTree]:
            full = list(args)
            for position, value in zip(positions, values, strict=True):
                full[position] = value
            return _checked_result(fun(*full, **kwargs), has_aux)

        # Only the backward pass is traced, so the forward pass may branch on concrete values.
        value, backward, aux = jax.vjp(of_primals, *primals, has_aux=True)
        one = jnp.ones_like(value)
        jaxpr, shapes = jax.make_jaxpr(backward, return_shape=True)(one)

        def as_arguments(leaves: list[Any]) -> PyTree:
            results = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
            return results[0] if isinstance(argnums, int) else results

        def gradients(seed: jax.Array) -> PyTree:
            results = as_arguments(interpret(jaxpr, [seed], _evaluate))
            return jax.tree.map_with_path(functools.partial(gradient, value), results)

        def reaches() -> PyTree:
            return as_arguments(list(map(_flag, interpret(jaxpr, [_Reached(True)], _follow))))

        grads = (
            _with_scaled_loss(gradients, value) if _computes_in_float16(jaxpr) else gradients(one)
        )
        return ((value, aux) if has_aux else value), grads, reaches

    return wrapped


@dataclasses.dataclass(frozen=True)
class _Reached:
    """Stands for a value that depends on the loss's cotangent, in the steps in which `flag` is."""

    flag: bool | jax.Array


def _flag(value: object) -> bool | jax.Array:
    return value.flag if isinstance(value, _Reached) else False


def _any(flags: Iterable[bool | jax.Array]) -> _Reached:
    flags = [flag for flag in flags if flag is not False]
    is_sure = any(flag is True for flag in flags)
    return _Reached(is_sure or (bool(flags) and functools.reduce(jnp.logical_or, flags)))


def _follow(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A `_Reached` for each result. A branch's index is kept by the forward pass, so is known."""
    if eqn.primitive.name in _CALLS:
        return interpret(eqn.params[_CALLS[eqn.primitive.name]], inputs, _follow)
    if eqn.primitive.name != "cond":
        return [_any(map(_flag, inputs))] * len(eqn.outvars)

    def taken(*results: object) -> _Reached:
        flags = list(map(_flag, results))
        if all(flag is flags[0] for flag in flags) or isinstance(inputs[0], _Reached):
            return _any(flags)
        return _Reached(jnp.array(flags)[inputs[0]])

    branches = (interpret(branch, inputs[1:], _follow) for branch in eqn.params["branches"])
    return list(map(taken, *branches))


def _after(loss: jax.Array, grad: SelectedRows) -> SelectedRows:
    """`grad`, made to wait for `loss`.

    The gradient of a loss that is linear in the rows does not read them. XLA then cannot tell that
    the lookup is over before the update begins, and copies the table to be safe.
    """
    never = (loss < 0) & (loss > 0)
    return SelectedRows(jnp.where(never, grad.height, grad.rows), grad.values, grad.height)


def _check_differentiable(primals: list[PyTree]) -> None:
    for primal in primals:
        for path, leaf in jax.tree.leaves_with_path(primal):
            if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.inexact):
                raise ArgumentTypeError(
                    f"Cannot differentiate the argument{jax.tree_util.keystr(path)} of dtype "
                    f"{dtype}. Make it floating point, or keep it among the buffers."
                )


def _checked_result(result: PyTree, has_aux: bool) -> tuple[PyTree, PyTree]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise ArgumentTypeError("With has_aux=True the function must return (loss, aux).")
    if is_pair and not has_aux:
        raise ArgumentTypeError("The function returned a pair. For (loss, aux) set has_aux=True.")
    value, aux = result if has_aux else (result, None)
    if not jnp.isscalar(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        found = jax.typeof(value).str_short() if hasattr(value, "shape") else type(value).__name__
        raise ArgumentTypeError(
            f"The loss must be a floating-point scalar, not {found}. Reduce it, with .mean() say."
        )
    return value, aux


@dataclasses.dataclass(frozen=True)
class _RowSum:
    """A sum of rows scattered into zeros; with no parts it is plain zeros."""

    shape: tuple[int, ...]
    dtype: np.dtype
    parts: tuple[tuple[jax.Array, jax.Array], ...] = ()

    def selected_rows(self) -> SelectedRows:
        empty = (jnp.zeros(0, jnp.int32), jnp.zeros((0, *self.shape[1:]), self.dtype))
        rows, values = zip(*(self.parts or [empty]), strict=True)
        return SelectedRows(jnp.concatenate(rows), jnp.concatenate(values), self.shape[0])


@dataclasses.dataclass(frozen=True)
class _Densified:
    """A dense value into which the rows of a sparse lookup had to be added."""

    value: jax.Array
    reason: str


def _to_array(value: Any) -> jax.Array:
    """The dense form of a result of `_evaluate`."""
    if isinstance(value, _RowSum):
        if value.parts:
            return value.selected_rows().to_dense()
        return jnp.zeros(value.shape, value.dtype)
    return value.value if isinstance(value, _Densified) else value


def _evaluate(eqn: Any, inputs: list[Any]) -> list[Any]:
    """The results of one equation; each is an array, a `_RowSum` or a `_Densified`."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim" and _is_zero(eqn.invars[0]) and len(inputs) == 1:
        aval = eqn.outvars[0].aval
        if jnp.issubdtype(aval.dtype, jnp.floating) and not aval.weak_type:
            return [_RowSum(aval.shape, aval.dtype)]
    if name == "add_any" and all(isinstance(value, _RowSum) for value in inputs):
        return [dataclasses.replace(inputs[0], parts=inputs[0].parts + inputs[1].parts)]
    if _is_lookup_gradient(eqn) and isinstance(inputs[0], _RowSum) and _adds_whole_rows(eqn):
        part = _scattered_rows(eqn, _to_array(inputs[1]), _to_array(inputs[2]))
        return [dataclasses.replace(inputs[0], parts=(*inputs[0].parts, part))]

    tables = set(_looked_up_tables(eqn))
    if name in _CALLS and (tables or any(map(_holds_rows, inputs))):
        if name == "remat2" and eqn.params["differentiated"] and eqn.params["prevent_cse"]:
            inputs = _behind_barrier(inputs, tables)
        return interpret(eqn.params[_CALLS[name]], inputs, _evaluate)

    results = bind(eqn, list(map(_to_array, inputs)))
    reasons = dict.fromkeys(tables, _inner_reason(name))
    for atom, value in zip(eqn.invars, inputs, strict=True):
        if isinstance(value, _Densified):
            reasons[atom.aval.shape] = value.reason
        elif _holds_rows(value):
            reasons[value.shape] = _outer_reason(name)
    return [
        _Densified(result, reasons[result.shape]) if jnp.shape(result) in reasons else result
        for result in results
    ]


def _behind_barrier(inputs: list[Any], tables: Collection[tuple[int, ...]]) -> list[Any]:
    """Stops XLA from merging a recomputation with the forward pass, as `jax.checkpoint` would."""
    traced = {
        i: x
        for i, x in enumerate(inputs)
        if isinstance(x, jax.core.Tracer) and x.shape not in tables
    }
    traced = jax.lax.optimization_barrier(traced)
    return [traced.get(i, x) for i, x in enumerate(inputs)]


def _outer_reason(primitive: str) -> str:
    if primitive == "add_any":
        return "the table is also used densely (tied weights, or a penalty on the whole table)"
    return f"the table is transformed ({primitive}) before the lookup"


def _inner_reason(primitive: str) -> str:
    if primitive == "scatter-add":
        return "the lookup is mapped over several tables"
    return f"the lookup is inside a {primitive}; look the rows up outside it"


def _holds_rows(value: object) -> bool:
    return isinstance(value, _Densified) or (isinstance(value, _RowSum) and bool(value.parts))


def _is_zero(atom: object) -> bool:
    if not isinstance(atom, core.Literal) or np.ndim(atom.val):
        return False
    return jax.typeof(atom.val).dtype == jax.dtypes.float0 or atom.val == 0


def _is_lookup_gradient(eqn: JaxprEqn) -> bool:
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


def _scattered_rows(
    eqn: Any, indices: jax.Array, updates: jax.Array
) -> tuple[jax.Array, jax.Array]:
    window = eqn.params["dimension_numbers"].update_window_dims
    updates = jnp.moveaxis(updates, window, range(-len(window), 0))
    rows = jnp.ravel(indices)
    return rows, updates.reshape(rows.size, *eqn.outvars[0].aval.shape[1:])


def _computes_in_float16(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> bool:
    """Whether anything in `jaxpr`, at any depth, is float16."""
    return any(
        any(getattr(out.aval, "dtype", None) == jnp.float16 for out in eqn.outvars)
        or getattr(eqn.params.get("function"), "computes_in_float16", False)  # an export
        or any(map(_computes_in_float16, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _with_scaled_loss(gradients: Callable[[jax.Array], PyTree], loss: jax.Array) -> PyTree:
    """`gradients(1)` as `gradients(scale) / scale`, since float16 rounds all below 6e-8 to zero.

    Each backward pass finds its own scale: it starts high, and is repeated with less while it
    overflows. So no step is skipped, and a checkpoint needs no scale to resume exactly.
    """
    loss = jax.lax.stop_gradient(jnp.asarray(loss))
    # A small loss has small gradients: as its square root, near a minimum.
    extra = jnp.clip(-jnp.frexp(loss.astype(jnp.float32))[1] // 2, 0, _MOST_EXTRA)

    def attempt(carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        exponent = carry[0] - _BACKOFF
        grads = gradients(jnp.ldexp(jnp.float32(1), exponent).astype(loss.dtype))
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(grads)]
        return exponent, ~jnp.array(finite, bool).all() & jnp.isfinite(loss), grads

    def unscaled(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):  # the rows of a sparse gradient
            return leaf
        return (leaf * jnp.ldexp(jnp.float32(1), -exponent)).astype(leaf.dtype)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradients, loss))
    exponent, _, grads = jax.lax.while_loop(
        lambda carry: carry[1] & (carry[0] > _LOWEST),
        attempt,
        (_START + _BACKOFF + extra, jnp.array(True), zeros),
    )
    return jax.tree.map(unscaled, grads)
