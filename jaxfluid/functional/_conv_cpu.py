"""Convolutions for XLA:CPU, for the shapes on which its own is slow.

Each takes and returns the channels first, and moves them where it needs them. XLA fuses those moves
with the element-wise work between two layers, where they cancel.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfluid.functional import _winograd
from jaxfluid.functional._arrays import chosen_precision, widened
from jaxfluid.functional._loops_cpu import pairwise_sum, stored
from jaxfluid.functional._spatial import Steps, is_static, shifted

# From `[N, in, *spatial]`, `[out, in / groups, *kernel]` and `[out]` to `[N, out, *spatial]`.
Lowering = Callable[[jax.Array, jax.Array, jax.Array | None, Steps], jax.Array]
_MOST_CHANNELS = 8
_MOST_SLICES = 32  # each is one more to compile
_MOST_DEPTHWISE_SLICES = 81
_LEAST_WEIGHTS = 2**19  # from which XLA's reordering of the weight on each call is what costs
# The gradient needs as much again, and past 32 MB of temporaries every call page-faults.
_MOST_ELEMENTS = 2**21
_LEAST_PIXELS = 48  # or the partial sums are what costs
_ROLES = ("x", "weight", "y")


def convolve(x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps) -> jax.Array:
    """The `Lowering` that picks the fastest of the others for these shapes."""
    channels, kernel = x.shape[1], weight.shape[2:]
    if not is_static([channels, *weight.shape]) or 0 in (*x.shape, *weight.shape):
        return _channels_last(x, weight, bias, steps)
    is_grouped = channels != weight.shape[1]
    if is_grouped and weight.shape[1] == 1 and math.prod(kernel) <= _MOST_DEPTHWISE_SLICES:
        return shifted(_depthwise(x, weight, steps), bias)
    if not is_grouped and math.prod(kernel) == 1:
        return _by_pixel(x, weight, bias, steps)
    lowering: Lowering = _channels_last
    if is_static(x.shape) and sum(kernel) <= _MOST_SLICES:
        patches = math.prod([len(x), channels, *kernel, *steps.output_sizes(x.shape[2:], kernel)])
        if is_grouped or weight.size >= _LEAST_WEIGHTS:
            lowering = _by_wide_patches if patches <= 2 * _MOST_ELEMENTS else lowering
        elif channels <= _MOST_CHANNELS and patches <= _MOST_ELEMENTS:
            lowering = _by_narrow_patches
    if not is_grouped and channels * math.prod(kernel) <= _MOST_SLICES:
        return _by_tap(x, weight, bias, steps, lowering, chosen_precision())
    shapes = (x.shape[0], *x.shape[2:], channels), (*kernel, *weight.shape[1::-1])
    if is_static(x.shape) and x.dtype == np.float32 and _winograd.is_faster(*shapes, steps):
        return _by_winograd(x, weight, bias, steps, lowering, chosen_precision())
    return lowering(x, weight, bias, steps)


def by_tiles(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The transposed convolution with `[in, out, *kernel]` whose stride is the kernel's size."""
    rank, matrix = x.ndim - 2, jnp.moveaxis(weight, 1, -1)
    tiles = jnp.tensordot(jnp.moveaxis(x, 1, -1), matrix, 1)  # [N, *spatial, *kernel, out]
    paired = [axis for first in range(1, rank + 1) for axis in (first, first + rank)]
    sizes = [n * k for n, k in zip(x.shape[2:], weight.shape[2:], strict=True)]
    y = tiles.transpose(0, *paired, -1).reshape(x.shape[0], *sizes, weight.shape[1])
    return jnp.moveaxis(y, -1, 1)


def _channels_last(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps, by_winograd: bool = False
) -> jax.Array:
    """XLA's own convolution, in the order of axes that it runs in."""
    operands = jnp.moveaxis(x, 1, -1), jnp.moveaxis(weight, (0, 1), (-1, -2))
    is_plain = is_static([*x.shape, *weight.shape]) and x.shape[1] == weight.shape[1]
    is_plain = is_plain and x.size > 0 and 0 < math.prod(weight.shape[2:]) <= _MOST_SLICES
    if is_plain and x.dtype == np.float32 and not types_have_axes():
        geometry = _Geometry(x.shape[2:], weight.shape[2:], steps, True, by_winograd)
        y = _product.bind(*operands, wanted="y", geometry=geometry)
    else:
        y = _native(*operands, steps)
    return shifted(jnp.moveaxis(y, -1, 1), bias)


def _native(x: jax.Array, weight: jax.Array, steps: Steps) -> jax.Array:
    """`[N, *spatial, in]` with `[*kernel, in / groups, out]`."""
    spatial = range(x.ndim - 2)
    image = (0, x.ndim - 1, *(axis + 1 for axis in spatial))
    return lax.conv_general_dilated(
        x,
        weight,
        steps.stride,
        steps.pairs,
        rhs_dilation=steps.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (x.ndim - 1, x.ndim - 2, *spatial), image
        ),
        feature_group_count=x.shape[-1] // weight.shape[-2],
    )


def _dense(a: jax.Array, b: jax.Array, wanted: str, geometry: "_Geometry") -> jax.Array:
    """As `_compute`. XLA's own gradient of the weight can run as a plain loop, 30 times slower."""
    steps = geometry.steps
    if wanted == "y":
        if geometry.by_winograd:
            return _winograd.convolve(a, b, steps.pairs)
        return _native(a, b, steps)
    if wanted == "x":
        x = jax.ShapeDtypeStruct((len(b), *geometry.sizes, a.shape[-2]), b.dtype)
        return jax.linear_transpose(lambda x: _native(x, a, steps), x)(b)[0]
    y = b.reshape(-1, b.shape[-1]).T
    taps = _padded_taps(a, geometry.kernel, steps)
    sums = [(y @ tap.reshape(-1, a.shape[-1])).T for tap in taps]
    return jnp.stack(sums).reshape(*geometry.kernel, a.shape[-1], b.shape[-1])


def types_have_axes() -> bool:
    """Whether types say more of a mesh than the primitive tracks."""
    mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh.manual_axes or mesh.explicit_axes)


def _by_pixel(x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps) -> jax.Array:
    """A window of one element, as a matrix product."""
    pixels = jnp.pad(jnp.moveaxis(x, 1, -1), ((0, 0), *steps.pairs, (0, 0)))
    pixels = lax.slice(pixels, (0,) * x.ndim, pixels.shape, (1, *steps.stride, 1))
    return shifted(jnp.moveaxis(pixels @ weight.reshape(weight.shape[:2]).T, -1, 1), bias)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4, 5))
def _by_tap(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    steps: Steps,
    other: Lowering,
    precision: str | None,
) -> jax.Array:
    """A first layer's few taps, in one loop. Gradients go by `other`, which is faster."""
    padded = stored(jnp.pad(widened(x), ((0, 0), (0, 0), *steps.pairs)))
    taps = [padded[:, channel] for channel in range(x.shape[1])]
    for axis, size in enumerate(weight.shape[2:]):
        taps = [part for tap in taps for part in steps.taps(tap, axis + 1, [size], axis)]
    y = _weighted_sum([tap[..., None] for tap in taps], jnp.moveaxis(widened(weight), 0, -1))
    return shifted(jnp.moveaxis(y, -1, 1).astype(x.dtype), bias)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4, 5))
def _by_winograd(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    steps: Steps,
    other: Lowering,
    precision: str | None,
) -> jax.Array:
    """Gradients go by `other`, since a kink or a near tie would magnify this one's rounding."""
    return _channels_last(x, weight, bias, steps, by_winograd=True)


def _jvp_by_other(
    steps: Steps, other: Lowering, precision: str | None, primals: Any, tangents: Any
) -> Any:
    with jax.default_matmul_precision(precision):
        return jax.jvp(lambda x, weight, bias: other(x, weight, bias, steps), primals, tangents)


_by_tap.defjvp(_jvp_by_other)
_by_winograd.defjvp(_jvp_by_other)


def _by_wide_patches(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps
) -> jax.Array:
    """One product for each group, over patches in the weight's own order."""
    patches = jnp.pad(jnp.moveaxis(x, 0, -1), ((0, 0), *steps.pairs, (0, 0)))
    for done, axis in enumerate(reversed(range(x.ndim - 2))):
        taps = steps.taps(patches, done + axis + 1, [weight.shape[axis + 2]], axis)
        patches = jnp.stack(taps, 1)
    groups, depth = x.shape[1] // weight.shape[1], math.prod(weight.shape[1:])
    y = weight.reshape(groups, -1, depth) @ patches.reshape(groups, depth, -1)
    return shifted(jnp.moveaxis(y.reshape(-1, *patches.shape[1 - x.ndim :]), -1, 0), bias)


def _by_narrow_patches(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps
) -> jax.Array:
    """One product over the patches, with the batch innermost so that slices are long runs."""
    patches = jnp.pad(jnp.moveaxis(x, 0, -1), ((0, 0), *steps.pairs, (0, 0)))
    matrix = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
    # One axis at a time takes sum(kernel) slices, where all at once would take prod(kernel).
    for axis in reversed(range(x.ndim - 2)):
        taps = steps.taps(patches, axis + 1, [weight.shape[axis + 2]], axis)
        if axis == 0 and bias is not None:
            # As a row of the product. Added afterwards, its gradient costs a transposed copy of y.
            taps.append(jnp.ones_like(taps[0][:1]))
            matrix = jnp.concatenate([matrix, bias[:, None]], 1)
        patches = jnp.concatenate(taps)
    y = matrix @ patches.reshape(len(patches), -1)
    return jnp.moveaxis(y.reshape(-1, *patches.shape[1:]), -1, 0)


@dataclasses.dataclass(frozen=True)
class _Geometry:
    """For `x` of `[N, *sizes, C]` and `weight` of `[*kernel, C]`, or `[*kernel, C, out]`."""

    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    steps: Steps
    is_dense: bool = False
    by_winograd: bool = False


def _depthwise(x: jax.Array, weight: jax.Array, steps: Steps) -> jax.Array:
    """Convolve each channel of `[N, C, *spatial]` with its rows of `[m * C, 1, *kernel]`.

    XLA:CPU runs one channel at a time. With the channels last, this is a sum of shifted slices
    times rows of weights, which it vectorises. The gradients that JAX would derive are ten times
    slower, so they are written out. The output and both gradients are each a product of two of the
    input, the weight and the output, and so they make one primitive whose transposes are itself.
    """
    if is_static(x.shape[2:]):
        weight, steps = _without_idle_taps(x.shape[2:], weight, steps)
    geometry = _Geometry(x.shape[2:], weight.shape[2:], steps)
    if len(weight) != x.shape[1]:
        x = jnp.repeat(x, len(weight) // x.shape[1], 1)
    operands = widened(jnp.moveaxis(x, 1, -1)), widened(jnp.moveaxis(weight[:, 0], 0, -1))
    if types_have_axes():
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
    return _weighted_sum(_padded_taps(x, geometry.kernel, geometry.steps), weight)


def _input_gradient(weight: jax.Array, y: jax.Array, geometry: _Geometry) -> jax.Array:
    """The convolution of `y`, spread out by the stride, with the mirrored weight."""
    steps, reaches = geometry.steps, geometry.steps.reach(geometry.kernel)
    axes = zip(geometry.sizes, y.shape[1:-1], steps.pairs, reaches, steps.stride, strict=True)
    pairs = [(r - before, n + before - (m - 1) * s - 1) for n, m, (before, _), r, s in axes]
    back = Steps((1,) * len(pairs), tuple(pairs), steps.dilation)
    return _weighted_sum(_padded_taps(y, geometry.kernel, back, spread=steps.stride)[::-1], weight)


def _weight_gradient(x: jax.Array, y: jax.Array, geometry: _Geometry) -> jax.Array:
    y = stored(y)
    products = [tap * y for tap in _padded_taps(x, geometry.kernel, geometry.steps)]
    # The sum runs channel by channel, so it first takes only as many pixels as stay in the cache.
    first = y.ndim - 2 if is_static(y.shape) else 0
    while first and math.prod(y.shape[first:-1]) < _LEAST_PIXELS:
        first -= 1
    # One reduction of many operands, because separate ones would each store their product first.
    sums = lax.reduce(
        products,
        [np.zeros((), y.dtype)] * len(products),
        lambda left, right: list(map(operator.add, left, right)),
        tuple(range(first, y.ndim - 1)),
    )
    return jnp.stack(sums).sum(range(1, first + 1)).reshape(*geometry.kernel, y.shape[-1])


def _padded_taps(
    x: jax.Array, kernel: Sequence[int], steps: Steps, spread: Sequence[int] | None = None
) -> list[jax.Array]:
    """The taps of `x` once it is padded, and its elements are set `spread` apart."""
    edges = [(*pair, spread[axis] - 1 if spread else 0) for axis, pair in enumerate(steps.pairs)]
    x = stored(lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)]))
    return steps.taps(x, 1, kernel)


def _compute(a: jax.Array, b: jax.Array, *, wanted: str, geometry: _Geometry) -> jax.Array:
    """The role `wanted`, from the other two in the order of `_ROLES`."""
    if geometry.is_dense:
        return _dense(a, b, wanted, geometry)
    formulas = {"x": _input_gradient, "weight": _weight_gradient, "y": _output}
    return formulas[wanted](a, b, geometry)


def _result_type(a: Any, b: Any, *, wanted: str, geometry: _Geometry) -> Any:
    if wanted == "weight":
        shape = (*geometry.kernel, a.shape[-1]) if geometry.is_dense else geometry.kernel
    elif wanted == "x":
        shape = (b.shape[0], *geometry.sizes)
    else:
        shape = (a.shape[0], *geometry.steps.output_sizes(geometry.sizes, geometry.kernel))
    channels = a.shape[-2] if geometry.is_dense and wanted == "x" else b.shape[-1]
    return jax.core.ShapedArray((*shape, channels), b.dtype)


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


def _weighted_sum(taps: Sequence[jax.Array], weight: jax.Array) -> jax.Array:
    """The sum of each `[..., C or 1]` tap times its row of `[*taps, C]`, as a loop of its own."""
    rows = stored(weight.reshape(len(taps), *(1,) * (taps[0].ndim - 2), weight.shape[-1]))
    # `lax` traces and lowers in a fraction of the time of `jnp`, and there are hundreds of these.
    products = [lax.mul(tap, lax.slice_in_dim(rows, i, i + 1)) for i, tap in enumerate(taps)]
    return stored(pairwise_sum(products))
