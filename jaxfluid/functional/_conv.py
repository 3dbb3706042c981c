"""Convolutions and their transposes, over one to three spatial axes."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _conv_cpu, _spatial
from jaxfluid.functional._manipulation import pad
from jaxfluid.functional._spatial import Padding, Pairs, Sizes, Steps, per_axis, shifted


def conv(
    rank: int,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str | None = None,
    *,
    padding_mode: str = "zeros",
    name: str | None = None,
) -> jax.Array:
    """Convolve `[N, in, *spatial]` with `[out, in / groups, *kernel]`, and add the `[out]` bias.

    An axis of size `n` becomes `(n + padding - dilation * (kernel - 1) - 1) // stride + 1`.
    `padding` is "SAME", "VALID", a number, one for each axis, or `before, after` for each axis.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """
    what = f"conv{rank}d"
    x, weight = _operands(what, rank, x, weight, groups, data_format)
    _check_channels(what, x, weight.shape[1] * groups, weight)
    stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    window = _window(weight, dilation, padding)
    pairs = _spatial.padding_pairs(padding, x.shape[2:], window, stride, data_format)
    reach = _spatial.with_overhang(x.shape[2:], window, stride, pairs, what)
    if padding_mode != "zeros":
        x = pad(x, [side for pair in reversed(pairs) for side in pair], padding_mode)
        reach = tuple((0, far[1] - near[1]) for far, near in zip(reach, pairs, strict=True))
    y = _convolve(x, weight, _bias(bias, weight.shape[0], x), Steps(stride, reach, dilation))
    return _spatial.from_channels_first(y, data_format)


def conv_transpose(
    rank: int,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
    output_size: Sizes | None = None,
    data_format: str | None = None,
    name: str | None = None,
) -> jax.Array:
    """The transposed convolution of `[N, in, *spatial]` with `[in, out / groups, *kernel]`.

    An axis of size `n` becomes `(n - 1) * stride - padding + dilation * (kernel - 1) + 1`, plus
    `output_padding`, which is less than the stride. `output_size` sets that remainder instead.
    """
    what = f"conv{rank}d_transpose"
    x, weight = _operands(what, rank, x, weight, groups, data_format)
    _check_channels(what, x, weight.shape[0], weight)
    stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    window = _window(weight, dilation, padding)
    pairs = _spatial.padding_pairs(padding, x.shape[2:], window, stride, data_format)
    least = tuple(
        (n - 1) * s + k - sum(pair)
        for n, s, k, pair in zip(x.shape[2:], stride, window, pairs, strict=True)
    )
    extra = per_axis(output_padding, rank, "output_padding", least=0)
    if output_size is not None:
        if any(extra):
            raise ArgumentError(f"{what} takes output_size or output_padding, not both.")
        wanted = per_axis(output_size, rank, "output_size")
        extra = tuple(a - b for a, b in zip(wanted, least, strict=True))
    if _spatial.is_static(least) and min(least) < 1:
        raise ArgumentError(f"{what} would give an output of size {least}. Use less padding.")
    if not all(0 <= e < max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ArgumentError(
            f"{what} gives at least {least} here, and output_size or output_padding can add less "
            f"than the stride {stride} to that, not {extra}."
        )
    edges = [(k - 1 - a, k - 1 - b + e) for k, (a, b), e in zip(window, pairs, extra, strict=True)]
    y = _convolve_transposed(x, weight, stride, tuple(edges), dilation, groups)
    return _spatial.from_channels_first(shifted(y, _bias(bias, y.shape[1], x)), data_format)


conv1d, conv2d, conv3d = _spatial.for_ranks(conv, "conv{}d")
conv1d_transpose, conv2d_transpose, conv3d_transpose = _spatial.for_ranks(
    conv_transpose, "conv{}d_transpose"
)


# Without jit, every eager call would compile the choice of platform anew.
@partial(jax.jit, static_argnums=3)
def _convolve(x: jax.Array, weight: jax.Array, bias: jax.Array | None, steps: Steps) -> jax.Array:
    def native(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        groups = x.shape[1] // weight.shape[1]
        y = lax.conv_general_dilated(
            x, weight, steps.stride, steps.pairs, None, steps.dilation, feature_group_count=groups
        )
        return shifted(y, bias)

    on_cpu = partial(_conv_cpu.convolve, steps=steps)
    return lax.platform_dependent(x, weight, bias, cpu=on_cpu, default=native)


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _convolve_transposed(
    x: jax.Array,
    weight: jax.Array,
    stride: tuple[int, ...],
    edges: Pairs,
    dilation: tuple[int, ...],
    groups: int,
) -> jax.Array:
    def native(x: jax.Array, weight: jax.Array, stride: Sequence[int] = stride) -> jax.Array:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, x.ndim))
        return lax.conv_general_dilated(
            x, kernel, (1,) * len(stride), edges, stride, dilation, feature_group_count=groups
        )

    def spread_first(x: jax.Array, weight: jax.Array) -> jax.Array:
        # Given both groups and a dilated input, XLA:GPU can mistake the weight's gradient for an
        # input's, which cuDNN then refuses. The barrier keeps it from folding the zeros back in.
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, s - 1) for s in (1, 1, *stride)])
        return native(lax.optimization_barrier(x), weight, (1,) * len(stride))

    if groups > 1 and max(stride) > 1:
        return lax.platform_dependent(x, weight, cuda=spread_first, default=native)
    tiles = weight.shape[2:] == stride and edges == tuple((s - 1, s - 1) for s in stride)
    # The two forms agree on the shape only if no axis can be empty, as a symbolic one might.
    if tiles and groups == max(dilation) == 1 and all(max_dim(n, 1) == n for n in x.shape[2:]):
        return lax.platform_dependent(x, weight, cpu=_conv_cpu.by_tiles, default=native)
    return native(x, weight)


def _operands(
    what: str, rank: int, x: ArrayLike, weight: ArrayLike, groups: int, data_format: str | None
) -> tuple[jax.Array, jax.Array]:
    x, weight = _spatial.to_channels_first(x, data_format, rank, what), jnp.asarray(weight)
    per_axis(groups, 1, "groups")
    if weight.ndim != rank + 2 or weight.shape[0] % groups:
        raise ArgumentError(
            f"{what} needs a weight with {rank + 2} axes, the first a multiple of "
            f"groups={groups}, not one of shape {weight.shape}."
        )
    dtype = jnp.result_type(x, weight)
    return jnp.asarray(x, dtype), weight.astype(dtype)


def _check_channels(what: str, x: jax.Array, channels: int, weight: jax.Array) -> None:
    if x.shape[1] != channels:
        raise ArgumentError(
            f"{what} with a weight of shape {weight.shape} takes {channels} input channels, but "
            f"got {x.shape[1]}. Check in_channels, and data_format if the channels come last."
        )


def _window(weight: jax.Array, dilation: tuple[int, ...], padding: Padding) -> tuple[int, ...]:
    if _spatial.is_same(padding) and max(dilation) > 1:
        raise ArgumentError(
            "With padding='SAME', Paddle drops the dilation. Pass dilation=1 for Paddle's result, "
            "or give the padding in numbers for a dilated convolution."
        )
    return tuple(d * (k - 1) + 1 for k, d in zip(weight.shape[2:], dilation, strict=True))


def _bias(bias: ArrayLike | None, channels: int, x: jax.Array) -> jax.Array | None:
    if bias is not None and jnp.shape(bias) != (channels,):
        raise ArgumentError(
            f"A convolution with {channels} output channels needs a bias of shape ({channels},), "
            f"not {jnp.shape(bias)}."
        )
    return None if bias is None else jnp.asarray(bias, x.dtype)
