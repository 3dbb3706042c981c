"""int64 and float64 values inside a program, while `jax_enable_x64` is off.

JAX can trace 64-bit arithmetic under `jax.enable_x64()`, but what differentiates, batches or lowers
that trace runs later, and narrows parts of it. So the trace is sealed in a primitive whose every
rule turns 64 bits on again. Nothing else may compute with the `exact` part of a `Wide`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfluid import _compat, _faults
from jaxfluid.functional import with_gradient_of

_INT32 = np.iinfo(np.int32)
_WIDE = np.int64, np.float64, np.complex128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide:
    """A traced 64-bit array.

    Attributes:
        narrow: the nearest 32-bit values, which carry the gradient.
        exact: the values themselves.
    """

    narrow: jax.Array
    exact: jax.Array

    @property
    def dtype(self) -> np.dtype:
        return self.exact.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.exact.shape

    @property
    def ndim(self) -> int:
        return self.exact.ndim

    def reshape(self, *shape: Any) -> "Wide":
        return Wide(self.narrow.reshape(*shape), self.exact.reshape(*shape))


def is_wide(value: Any) -> bool:
    return isinstance(value, Wide)


def is_narrowed(dtype: np.dtype | None) -> bool:
    """Whether `dtype` is int64, float64 or complex128, and JAX would make it half as wide."""
    return dtype in _WIDE and jax.dtypes.canonicalize_dtype(dtype) != dtype


def needs_64_bits(value: Any) -> bool:
    """Whether narrowing could change `value`, a `Wide` or any other array."""
    if not (isinstance(value, np.ndarray | np.generic) and is_narrowed(value.dtype)):
        return is_wide(value)
    if value.dtype == np.int64:
        return bool(value.min(initial=0) < _INT32.min or value.max(initial=0) > _INT32.max)
    return not np.array_equal(_nearest(value, np), value, equal_nan=True)


def narrow(tree: Any) -> Any:
    """`tree` with the narrow part of each `Wide`. An index out of range stays out of range."""
    return jax.tree.map(lambda leaf: leaf.narrow if is_wide(leaf) else leaf, tree, is_leaf=is_wide)


def from_host(array: np.ndarray) -> Wide:
    with jax.enable_x64():
        return Wide(jnp.asarray(_nearest(array, np)), jnp.asarray(array))


def exactly(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` with 64 bits on, and without a gradient.

    It gets the exact part of each `Wide`, and each 64-bit JAX array that it returns becomes one.
    """
    found: dict[str, Any] = {}

    def traced() -> tuple[list[Any], _faults.Fault | None]:
        given = jax.tree.map(lambda x: x.exact if is_wide(x) else x, args, is_leaf=is_wide)
        results, fault = _faults.collect(lambda: function(*given))
        found["leaves"], found["structure"] = jax.tree.flatten(results)
        arrays = [leaf for leaf in found["leaves"] if isinstance(leaf, jax.Array)]
        return [Wide(_nearest(x, jnp), x) if x.dtype in _WIDE else x for x in arrays], fault

    arrays, fault = sealed(traced)
    _faults.report(fault, None)
    rest = iter(arrays)
    leaves = [next(rest) if isinstance(leaf, jax.Array) else leaf for leaf in found["leaves"]]
    return found["structure"].unflatten(leaves)


def with_gradient(value: Any, rough: Any) -> Any:
    """`value`, a result of `exactly`, with the gradient of `rough`, the same result in 32 bits."""
    if is_wide(value):
        return Wide(with_gradient(value.narrow, rough), value.exact)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact):
        return with_gradient_of(value, jnp.asarray(rough, value.dtype))
    return value


def without_gradient(value: Any) -> Any:
    """Any value of a program, as a constant to what differentiates it."""
    if is_wide(value):
        return Wide(without_gradient(value.narrow), value.exact)
    if isinstance(value, list):
        return list(map(without_gradient, value))
    return jax.lax.stop_gradient(value) if isinstance(value, jax.core.Tracer) else value


def widened(x: jax.Array, dtype: np.dtype) -> Wide:
    return with_gradient(exactly(lambda x: x.astype(dtype), x), x)


def checked(value: Wide, what: str) -> jax.Array:
    """The narrow part of `value`. It is a fault if that is more than a rounding."""

    def check(exact: jax.Array, narrow: jax.Array) -> None:
        _faults.check(
            exact != narrow if exact.dtype == np.int64 else jnp.isinf(narrow) & jnp.isfinite(exact),
            f"{what} holds a value that does not fit in {narrow.dtype}. Turn on jax_enable_x64.",
        )

    exactly(check, value, value.narrow)
    return value.narrow


def to_words(value: Wide) -> list[jax.Array]:
    """Three 32-bit arrays of its shape, which a branch or a loop can carry."""
    return [value.narrow, *exactly(_halves, value)]


def host_words(array: np.ndarray) -> list[np.ndarray]:
    """`to_words` on the host."""
    return [_nearest(array, np), *_halves(array)]


def host_from_words(narrow: np.ndarray, high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return np.asarray(_joined(narrow.dtype, high, low))


def from_words(narrow: jax.Array, high: jax.Array, low: jax.Array) -> Wide:
    return Wide(narrow, exactly(functools.partial(_joined, narrow.dtype), high, low).exact)


def _joined(narrow: np.dtype, high: Any, low: Any) -> Any:
    if narrow.kind == "c":
        return high.astype(np.complex128) + low.astype(np.complex128)
    bits = high.astype(np.int64) << 32 | low.astype(np.int64)
    return bits if narrow == np.int32 else bits.view(np.float64)


def _halves(exact: Any) -> list[Any]:
    if exact.dtype.kind == "c":  # a rounded value and the rest, which keep 48 bits of each part
        xp, high = exact.__array_namespace__(), exact.astype(np.complex64)
        return [high, xp.where(xp.isfinite(high), exact - high, 0).astype(np.complex64)]
    bits = exact if exact.dtype == np.int64 else exact.view(np.int64)
    return [(bits >> 32).astype(np.int32), bits.astype(np.uint32)]


def _nearest(x: Any, xp: Any) -> Any:
    if x.dtype == np.int64:
        return xp.clip(x, _INT32.min, _INT32.max).astype(np.int32)
    with np.errstate(over="ignore"):
        return x.astype(np.complex64 if x.dtype.kind == "c" else np.float32)


def sealed(function: Callable[[], Any]) -> Any:
    """Traces `function` with 64 bits on. The arrays that it closes over become operands."""
    with jax.enable_x64():
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
        operands = list(map(jnp.asarray, traced.consts))

        def run(*operands: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(traced.jaxpr, operands)

        body = jax.make_jaxpr(run)(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), _wide_p.bind(*operands, body=body))


def _run(*operands: Any, body: Any) -> list[jax.Array]:
    with jax.enable_x64():
        return core.jaxpr_as_fun(body)(*operands)


def _lower(context: Any, *operands: Any, body: Any) -> Any:
    with jax.enable_x64():
        lower = mlir.lower_fun(_run, multiple_results=True)
        return lower(_compat.with_64_bit_sizes(context), *operands, body=body)


def _jvp(primals: Sequence[Any], _: Any, *, body: Any) -> tuple[list[Any], list[ad.Zero]]:
    results = _wide_p.bind(*primals, body=body)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, body: Any) -> tuple[Any, list[int]]:
    mapped = jax.vmap(functools.partial(_run, body=body), tuple(axes))
    results = sealed(lambda: mapped(*operands))
    return results, [0] * len(results)


_wide_p = core.Primitive("with_64_bits")
_wide_p.multiple_results = True
_wide_p.def_impl(_run)
_wide_p.def_abstract_eval(lambda *operands, body: body.out_avals)
mlir.register_lowering(_wide_p, _lower)
ad.primitive_jvps[_wide_p] = _jvp
batching.primitive_batchers[_wide_p] = _batch
