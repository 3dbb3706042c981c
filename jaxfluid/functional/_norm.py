"""Normalisation: of batches, layers, groups and instances, and of weights and features.

Statistics are biased, and are taken in at least float32. The result has the input's dtype.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import axis_of, operands, widened
from jaxfluid.functional._reduction import norm
from jaxfluid.functional._spatial import (
    from_channels_first,
    per_channel,
    shifted,
    to_channels_first,
)


def batch_norm(
    x: ArrayLike,
    running_mean: jax.Array,
    running_var: jax.Array,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str | None = None,
    use_global_stats: bool | None = None,
    *,
    name: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalise each channel of `[N, C, ...]`; return `(y, running_mean, running_var)`.

    Training uses the batch's statistics and returns `momentum * running + (1 - momentum) * batch`.
    Otherwise the running ones, each `[C]`, are used and returned as they are. `use_global_stats`
    picks the running statistics (True) or the batch's (False) whatever the mode.
    """
    if not 0 <= momentum <= 1:
        raise ArgumentError(f"momentum must be from 0 to 1, not {momentum}.")
    x = to_channels_first(x, data_format, None, "batch_norm")
    mean = per_channel(running_mean, x, "The running mean")
    variance = per_channel(running_var, x, "The running variance")
    if training if use_global_stats is None else not use_global_stats:
        before = running_mean, running_var
        # Around a constant centre, the backward pass needs two sums and keeps one array.
        axes = (0, *range(2, x.ndim))
        mean = widened(x).mean(axes, keepdims=True)
        centre = lax.stop_gradient(mean)
        centred, drift = widened(x) - centre, mean - centre
        variance = jnp.square(centred).mean(axes, keepdims=True) - jnp.square(drift)
        if not isinstance(x.size, int) or not x.size:  # an empty batch has no statistics
            olds = (per_channel(old, x, "A running statistic") for old in before)
            mean, variance, drift = (
                jnp.where(jnp.asarray(x.size) > 0, new, old)
                for new, old in zip(
                    (mean, variance, drift), (*olds, jnp.zeros_like(drift)), strict=True
                )
            )
        if training:
            running_mean, running_var = (
                momentum * old + (1 - momentum) * lax.stop_gradient(new).ravel().astype(old.dtype)
                for old, new in zip(before, (mean, variance), strict=True)
            )
        scale = _scale_channels(_inverse_deviation(variance, epsilon), weight, None)
        y = centred * scale + shifted(-drift * scale, bias)
    else:
        y = _scale_channels(_standardise(x, mean, variance, epsilon), weight, bias)
    return from_channels_first(y.astype(x.dtype), data_format), running_mean, running_var


def layer_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    *,
    name: str | None = None,
) -> jax.Array:
    """Normalise `[..., *normalized_shape]` over those last axes.

    `weight` and `bias` have that shape or, as Paddle stores them, are flat.
    """
    x = jnp.asarray(x, jnp.result_type(x, float))
    shape = tuple(
        normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"layer_norm over {shape} needs an input that ends in that shape, not {x.shape}."
        )

    def shaped(values: ArrayLike) -> jax.Array:
        if jnp.shape(values) not in (shape, (math.prod(shape),)):
            raise ArgumentError(
                f"layer_norm over {shape} got a weight or bias of shape {jnp.shape(values)}."
            )
        return jnp.reshape(values, (1,) * (jnp.ndim(x) - len(shape)) + shape)

    y = _standardise(x, *_moments(x, range(-len(shape), 0)), epsilon)
    y = y if weight is None else y * shaped(weight)
    return (y if bias is None else y + shaped(bias)).astype(x.dtype)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """Normalise each sample of `[N, C, ...]` within `num_groups` runs of channels.

    `weight` and `bias` are `[C]`, and the result has the shape of `x`.
    """
    x = to_channels_first(x, data_format, None, "group_norm")
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ArgumentError(
            f"{x.shape[1]} channels do not split into {num_groups} groups. Choose a divisor."
        )
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    y = _standardise(groups, *_moments(groups, [2]), epsilon).reshape(x.shape)
    return from_channels_first(_scale_channels(y, weight, bias).astype(x.dtype), data_format)


def instance_norm(
    x: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    data_format: str | None = None,
    name: str | None = None,
) -> jax.Array:
    """Normalise each channel of each sample of `[N, C, *spatial]`; `weight`, `bias` are `[C]`."""
    x = to_channels_first(x, data_format, None, "instance_norm")
    if x.ndim < 3:
        raise ArgumentError(f"instance_norm needs a spatial axis: [N, C, L], not {x.shape}.")
    y = _standardise(x, *_moments(x, range(2, x.ndim)), eps)
    return from_channels_first(_scale_channels(y, weight, bias).astype(x.dtype), data_format)


def local_response_norm(
    x: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean square of `size` channels around."""
    x = to_channels_first(x, data_format, None, "local_response_norm")
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[1], padding[1] = size, (size // 2, (size - 1) // 2)
    sums = lax.reduce_window(x * x, 0.0, lax.add, window, [1] * x.ndim, padding)
    return from_channels_first(x / (k + alpha / size * sums) ** beta, data_format)


def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> jax.Array:
    """Divide `[..., *normalized_shape]` by its root mean square over those last axes.

    `weight` has that shape.
    """
    x = jnp.asarray(input, jnp.result_type(input, float))
    shape = tuple(
        normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"rms_norm over {shape} needs an input that ends in that shape, not {x.shape}."
        )
    y = widened(x) * inverse_rms(x, len(shape), eps)
    if weight is not None:
        y *= jnp.reshape(weight, (1,) * (x.ndim - len(shape)) + shape)
    return y.astype(x.dtype)


def inverse_rms(x: jax.Array, rank: int, eps: float) -> jax.Array:
    """What `rms_norm` over the last `rank` axes multiplies by."""
    return lax.rsqrt(jnp.square(widened(x)).mean(tuple(range(-rank, 0)), keepdims=True) + eps)


def spectral_norm(
    weight: ArrayLike,
    u: ArrayLike,
    v: ArrayLike,
    dim: int = 0,
    power_iters: int = 1,
    eps: float = 1e-12,
) -> jax.Array:
    """`weight` over its largest singular value, as a matrix whose rows are the axis `dim`.

    The power iteration starts from the vectors `u` and `v`, of a column's and a row's length. No
    gradient goes through it.
    """
    weight, u, v = jnp.asarray(weight), jnp.ravel(u), jnp.ravel(v)
    matrix = widened(jnp.moveaxis(weight, dim, 0)).reshape(u.size, v.size)

    def unit(x: jax.Array) -> jax.Array:
        return x / (jnp.linalg.norm(x) + eps)

    for _ in range(power_iters):
        v = unit((matrix * u[:, None]).sum(0))
        u = unit((matrix * v[None]).sum(1))
    return (weight / (matrix * lax.stop_gradient(jnp.outer(u, v))).sum()).astype(weight.dtype)


def data_norm(
    x: jax.Array,
    count: jax.Array,
    total: jax.Array,
    squares: jax.Array,
    weight: jax.Array | None = None,
    bias: jax.Array | None = None,
    slot_dim: int = -1,
) -> jax.Array:
    """Standardise `[N, C]` by each column's running count, sum and sum of squared deviations.

    With `slot_dim`, a run of that many columns whose first is 0 was never shown, and gives zeros.
    """
    y = _scale_channels((x - (total / count)[None]) * jnp.sqrt(count / squares)[None], weight, bias)
    if slot_dim <= 0:
        return y
    return jnp.where(jnp.repeat(jnp.abs(x[:, ::slot_dim]) >= 1e-7, slot_dim, 1), y, 0)


def cosine_similarity(x1: ArrayLike, x2: ArrayLike, axis: int = 1, eps: float = 1e-8) -> jax.Array:
    """The cosines of the angles between vectors along `axis`, in float32; the arrays broadcast.

    The product of two lengths counts as at least `eps`.
    """
    x, y = map(widened, jnp.broadcast_arrays(*operands(x1, x2)))
    squares = jnp.square(x).sum(axis) * jnp.square(y).sum(axis)
    return (x * y).sum(axis) * lax.rsqrt(jnp.maximum(squares, eps**2))


def normalize(
    x: ArrayLike, p: float = 2, axis: int = 1, epsilon: float = 1e-12, *, name: str | None = None
) -> jax.Array:
    """`x` over its `p`-norm along `axis`, which counts as at least `epsilon`. Keeps the shape."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    lengths = norm(widened(x), p, axis_of(x, axis), keepdim=True)
    return (widened(x) / jnp.where(lengths < epsilon, epsilon, lengths)).astype(x.dtype)


def _moments(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    # Two passes: mean(x^2) - mean(x)^2 loses every digit when the mean is large.
    mean = widened(x).mean(tuple(axes), keepdims=True)
    return mean, jnp.square(widened(x) - mean).mean(tuple(axes), keepdims=True)


def _standardise(x: jax.Array, mean: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return (widened(x) - mean) * _inverse_deviation(variance, epsilon)


def _inverse_deviation(variance: jax.Array, epsilon: float) -> jax.Array:
    if isinstance(epsilon, bool) or epsilon < 0:
        raise ArgumentError(
            f"epsilon must be a number from 0, not {epsilon}. Pass the arguments by keyword."
        )
    return lax.rsqrt(widened(variance) + epsilon)


def _scale_channels(y: jax.Array, weight: ArrayLike | None, bias: ArrayLike | None) -> jax.Array:
    return shifted(y if weight is None else y * per_channel(weight, y, "weight"), bias)
