"""`value_and_grad` that keeps the gradients of sparse tables sparse."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxfluid._inputs import check_integers
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.sparse._loss_scaling import computes_in_float16, with_scaled_loss
from jaxfluid.sparse._replay import Densified, RowSum, replay, to_array
from jaxfluid.sparse._selected_rows import SelectedRows


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    tables: Collection[str] = (),
) -> Callable[..., tuple[Any, Any]]:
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
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    warned: set[str] = set()

    def gradient(value: jax.Array, path: Any, result: Any) -> Any:
        key = getattr(path[-1], "key", None) if path else None
        if isinstance(result, RowSum) and (result.parts or key in tables):
            return _after(value, result.selected_rows())
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "the table"
        if isinstance(result, Densified) and name not in warned:
            warned.add(name)
            warnings.warn(
                f"The gradient of {name} is dense although its lookup is sparse, because "
                f"{result.reason}. It is correct, but each step now touches every row. "
                "Set sparse=False to accept that.",
                JaxfluidWarning,
                stacklevel=2,
            )
        return jnp.asarray(array) if jnp.isscalar(array := to_array(result)) else array

    @functools.wraps(fun)
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise ArgumentError(f"argnums is {argnums}, but the call has {len(args)} arguments.")
        primals = [args[position] for position in positions]
        check_integers(primals)
        _check_differentiable(primals)

        def of_primals(*values: Any) -> tuple[Any, Any]:
            full = list(args)
            for position, value in zip(positions, values, strict=True):
                full[position] = value
            return _checked_result(fun(*full, **kwargs), has_aux)

        # Only the backward pass is traced, so the forward pass may branch on concrete values.
        value, backward, aux = jax.vjp(of_primals, *primals, has_aux=True)
        one = jnp.ones_like(value)
        jaxpr, shapes = jax.make_jaxpr(backward, return_shape=True)(one)

        def gradients(seed: jax.Array) -> Any:
            results = jax.tree.unflatten(jax.tree.structure(shapes), replay(jaxpr, [seed]))
            wanted = results[0] if isinstance(argnums, int) else results
            return jax.tree.map_with_path(functools.partial(gradient, value), wanted)

        grads = with_scaled_loss(gradients, value) if computes_in_float16(jaxpr) else gradients(one)
        return ((value, aux) if has_aux else value), grads

    return wrapped


def _after(loss: jax.Array, grad: SelectedRows) -> SelectedRows:
    """`grad`, made to wait for `loss`.

    The gradient of a loss that is linear in the rows does not read them. XLA then cannot tell that
    the lookup is over before the update begins, and copies the table to be safe.
    """
    never = (loss < 0) & (loss > 0)
    return SelectedRows(jnp.where(never, grad.height, grad.rows), grad.values, grad.height)


def _check_differentiable(primals: list[Any]) -> None:
    for primal in primals:
        for path, leaf in jax.tree.leaves_with_path(primal):
            if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.inexact):
                raise ArgumentTypeError(
                    f"Cannot differentiate the argument{jax.tree_util.keystr(path)} of dtype "
                    f"{dtype}. Make it floating point, or keep it among the buffers."
                )


def _checked_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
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
