"""A depthwise convolution for XLA:CPU, whose own runs one channel at a time.

With the channels last, it is a sum of shifted slices times rows of weights, which XLA vectorises.
The gradients that JAX would derive from that are ten times slower than it, so they are written
out. The output and both gradients are each a product of two of the input, the weight and the
output, and so they make one primitive whose transposes are itself, to any order.
"""

import dataclasses
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfluid.functional._fusion import stored, weighted_sum
from jaxfluid.functional._precision import widened
from jaxfluid.functional._spatial import Steps, is_static

_ROLES = ("x", "weight", "y")


@dataclasses.dataclass(frozen=True)
class _Geometry:
    """That of an `x` of `[N, *sizes, C]` and a `weight` of `[*kernel, C]`."""

    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    steps: Steps


def depthwise(x: jax.Array, weight: jax.Array, steps: Steps) -> jax.Array:
    """Convolve each channel of `[N, C, *spatial]` with its rows of `[m * C, 1, *kernel]`."""
    if is_static(x.shape[2:]):
        weight, steps = _without_idle_taps(x.shape[2:], weight, steps)
    geometry = _Geometry(x.shape[2:], weight.shape[2:], steps)
    if len(weight) != x.shape[1]:
        x = jnp.repeat(x, len(weight) // x.shape[1], 1)
    operands = widened(jnp.moveaxis(x, 1, -1)), widened(jnp.moveaxis(weight[:, 0], 0, -1))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or mesh.explicit_axes:  # types then say more than the primitive tracks
        y = _output(*operands, geometry)
    else:
        y = _product.bind(*operands, wanted="y", geometry=geometry)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


def _without_idle_taps(
    sizes: Sequence[int], weight: jax.Array, steps: Steps
) -> tuple[jax.Array, Steps]:
    """Drops the rim of the kernel where it only ever covers padding, as on a very flat image."""
    pairs, counts = list(steps.pairs), steps.output_sizes(sizes, weight.shape[2:])
    for axis, (before, after) in enumerate(steps.pairs):
        size, gap = weight.shape[axis + 2], steps.dilation[axis]
        first = max(0, (before - (counts[axis] - 1) * steps.stride[axis]) // gap)
        last = min(size - 1, (before + sizes[axis] - 1) // gap)
        if first <= last:
            weight = lax.slice_in_dim(weight, first, last + 1, axis=axis + 2)
            pairs[axis] = before - first * gap, after - (size - 1 - last) * gap
    return weight, dataclasses.replace(steps, pairs=tuple(pairs))


def _output(x: jax.Array, weight: jax.Array, geometry: _Geometry) -> jax.Array:
    return weighted_sum(_padded_taps(x, geometry.kernel, geometry.steps), weight)


def _input_gradient(weight: jax.Array, y: jax.Array, geometry: _Geometry) -> jax.Array:
    """The convolution of `y`, spread out by the stride, with the mirrored weight."""
    steps, reaches = geometry.steps, geometry.steps.reach(geometry.kernel)
    axes = zip(geometry.sizes, y.shape[1:-1], steps.pairs, reaches, steps.stride, strict=True)
    pairs = [(r - before, n + before - (m - 1) * s - 1) for n, m, (before, _), r, s in axes]
    back = Steps((1,) * len(pairs), tuple(pairs), steps.dilation)
    return weighted_sum(_padded_taps(y, geometry.kernel, back, spread=steps.stride)[::-1], weight)


def _weight_gradient(x: jax.Array, y: jax.Array, geometry: _Geometry) -> jax.Array:
    y = stored(y)
    products = [tap * y for tap in _padded_taps(x, geometry.kernel, geometry.steps)]
    # One reduction of many operands, because separate ones would each store their product first.
    sums = lax.reduce(
        products,
        [np.zeros((), y.dtype)] * len(products),
        lambda left, right: list(map(operator.add, left, right)),
        tuple(range(y.ndim - 1)),
    )
    return jnp.stack(sums).reshape(*geometry.kernel, y.shape[-1])


def _padded_taps(
    x: jax.Array, kernel: Sequence[int], steps: Steps, spread: Sequence[int] | None = None
) -> list[jax.Array]:
    """The taps of `x` once it is padded, and its elements are set `spread` apart."""
    edges = [(*pair, spread[axis] - 1 if spread else 0) for axis, pair in enumerate(steps.pairs)]
    x = stored(lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)]))
    return steps.taps(x, 1, kernel)


def _compute(a: jax.Array, b: jax.Array, *, wanted: str, geometry: _Geometry) -> jax.Array:
    """The role `wanted`, from the other two in the order of `_ROLES`."""
    formulas = {"x": _input_gradient, "weight": _weight_gradient, "y": _output}
    return formulas[wanted](a, b, geometry)


def _result_type(a: Any, b: Any, *, wanted: str, geometry: _Geometry) -> Any:
    if wanted == "weight":
        shape = geometry.kernel
    elif wanted == "x":
        shape = (b.shape[0], *geometry.sizes)
    else:
        shape = (a.shape[0], *geometry.steps.output_sizes(geometry.sizes, geometry.kernel))
    return jax.core.ShapedArray((*shape, b.shape[-1]), b.dtype)


def _transpose(cotangent: Any, a: Any, b: Any, *, wanted: str, geometry: _Geometry) -> list[Any]:
    given = [role for role in _ROLES if role != wanted]
    values = dict(zip(given, (a, b), strict=True)) | {wanted: ad.instantiate_zeros(cotangent)}
    return [
        _product.bind(*(values[r] for r in _ROLES if r != role), wanted=role, geometry=geometry)
        if ad.is_undefined_primal(values[role])
        else None
        for role in given
    ]


def _batch(operands: Any, axes: Any, **settings: Any) -> tuple[jax.Array, int]:
    return jax.vmap(partial(_compute, **settings), tuple(axes))(*operands), 0


_product = Primitive("depthwise_product")
_product.def_impl(_compute)
_product.def_abstract_eval(_result_type)
ad.defjvp(
    _product,
    lambda tangent, _, b, **settings: _product.bind(tangent, b, **settings),
    lambda tangent, a, _, **settings: _product.bind(a, tangent, **settings),
)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
mlir.register_lowering(_product, mlir.lower_fun(_compute, multiple_results=False))
