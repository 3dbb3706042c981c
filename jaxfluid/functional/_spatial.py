"""The arguments that functions on `[N, C, *spatial]` arrays share: layouts, sizes and padding."""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError, CaptureError

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]
Pairs = tuple[tuple[int, int], ...]
Result = TypeVar("Result")

_AXES = {1: "L", 2: "HW", 3: "DHW"}
_CHANNELS_LAST = ("NLC", "NWC", "NHWC", "NDHWC")
_FORMATS = ("NC", "NCL", "NCW", "NCHW", "NCDHW", *_CHANNELS_LAST)


def for_ranks(function: Callable[..., Result], name: str) -> list[Callable[..., Result]]:
    """`function(rank, ...)` for 1, 2 and 3 spatial axes, each named `name.format(rank)`."""

    def bind(rank: int) -> Callable[..., Result]:
        def bound(*args: Any, **kwargs: Any) -> Result:
            return function(rank, *args, **kwargs)

        bound.__name__ = bound.__qualname__ = name.format(rank)
        bound.__doc__, bound.__module__ = function.__doc__, function.__module__
        vars(bound)["__signature__"] = inspect.signature(functools.partial(function, rank))
        return bound

    return [bind(rank) for rank in _AXES]


def is_channels_last(data_format: str | None) -> bool:
    """Whether `data_format` puts the channels last. None is channels first."""
    if data_format is not None and data_format not in _FORMATS:
        raise ArgumentError(
            f"Unknown data_format {data_format!r}. Choose from {', '.join(_FORMATS)}."
        )
    return data_format in _CHANNELS_LAST


def to_channels_first(
    x: ArrayLike, data_format: str | None, rank: int | None, what: str
) -> jax.Array:
    """`x` as a float `[N, C, *spatial]`, with `rank` spatial axes unless that is None."""
    x, last = jnp.asarray(x), is_channels_last(data_format)
    if x.ndim < 2 or rank not in (None, x.ndim - 2):
        axes = list(_AXES.get(rank or 0, ["..."]))
        expected = ", ".join(["N", *axes, "C"] if last else ["N", "C", *axes])
        raise ArgumentError(
            f"{what} takes an input of shape [{expected}], not {x.shape}. "
            "Add a missing batch or channel axis with x[None] or x[:, None]."
        )
    x = x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)
    return jnp.moveaxis(x, -1, 1) if last else x


def from_channels_first(y: jax.Array, data_format: str | None) -> jax.Array:
    """The inverse of `to_channels_first`."""
    return jnp.moveaxis(y, 1, -1) if is_channels_last(data_format) else y


def per_channel(values: ArrayLike, x: jax.Array, name: str) -> jax.Array:
    """`[C]` reshaped to broadcast against the `[N, C, ...]` array `x`."""
    if jnp.shape(values) != x.shape[1:2]:
        raise ArgumentError(
            f"{name} has shape {jnp.shape(values)}, but the input has {x.shape[1]} channels. "
            "Check the layer's number of channels and its data_format."
        )
    return jnp.reshape(values, (1, -1) + (1,) * (x.ndim - 2))


def per_axis(value: Any, rank: int, name: str, least: int | None = 1) -> tuple[int, ...]:
    """One whole number for each of `rank` axes, from one number or a sequence."""
    values: Any = tuple(value) if np.ndim(value) == 1 else (value,) * rank
    if len(values) != rank or not all(
        _is_whole(v) and (least is None or v >= least) for v in values
    ):
        number = "a whole number" if least is None else f"a whole number from {least}"
        raise ArgumentError(f"{name} must be {number}, or {rank} of them, not {value!r}.")
    return tuple(int(v) if isinstance(v, np.integer) else v for v in values)


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) or jax.export.is_symbolic_dim(value)


def is_same(padding: Padding) -> bool:
    return isinstance(padding, str) and padding.upper() == "SAME"


def padding_pairs(
    padding: Padding,
    sizes: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    data_format: str | None,
) -> Pairs:
    """`(before, after)` for each spatial axis, from any of Paddle's ways to write padding."""
    rank = len(sizes)
    if is_same(padding):
        totals = [
            jax.core.max_dim((n - 1) // s * s + k - n, 0)
            for n, k, s in zip(sizes, window, stride, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    flat: Any = 0 if isinstance(padding, str) and padding.upper() == "VALID" else padding
    flat = list(flat) if isinstance(flat, list | tuple | np.ndarray) else [flat] * rank
    if all(np.shape(pair) == (2,) for pair in flat):
        if len(flat) == rank + 2:
            channel = -1 if is_channels_last(data_format) else 1
            if any((*flat.pop(channel), *flat.pop(0))):
                raise ArgumentError(f"padding must be 0 on the batch and channel axes: {padding}.")
        flat = [side for pair in flat for side in pair] if len(flat) == rank else []
    elif len(flat) == rank:
        flat = [side for side in flat for _ in range(2)]
    if len(flat) != 2 * rank or not all(_is_whole(side) and side >= 0 for side in flat):
        raise ArgumentError(
            f"padding must be 'SAME', 'VALID', a whole number from 0, {rank} of them, or "
            f"{2 * rank} (before and after each axis), not {padding!r}."
        )
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def with_overhang(
    sizes: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    pairs: Pairs,
    what: str,
    *,
    ceil_mode: bool = False,
    least: int = 1,
) -> Pairs:
    """`pairs`, plus how far the last window hangs over the end of each axis.

    Paddle rounds the number of steps towards zero, so a window that is too large by less than a
    stride still gives one result. Fewer than `least` results are refused, and so is such a window
    where the size is symbolic.
    """
    padded, reach = tuple(n + sum(pair) for n, pair in zip(sizes, pairs, strict=True)), []
    for n, k, s, (before, after) in zip(padded, window, stride, pairs, strict=True):
        over, spare = ((k - n) % s, s - 1) if ceil_mode else (0, 0)
        if is_static([n]) and n < k:
            count = 1 - max(k - n - spare, 0) // s
            if count < least:
                raise ArgumentError(
                    f"{what} has a window of {tuple(window)}, but its padded input is only "
                    f"{padded}. Use a larger input, more padding or a smaller kernel."
                )
            over = (k - n) * count
        elif s > 1 and not is_static([n]) and jax.core.max_dim(n, k) != n:
            lack = k - spare - jnp.asarray(n)
            message = f"{what} has a window of {k} for {{}} elements, which needs fixed sizes."
            _faults.check((lack > 0) & (lack < s), message, jnp.asarray(n), CaptureError)
        reach.append((before, after + over))
    return tuple(reach)


def is_static(shape: Sequence[Any]) -> bool:
    """Whether no size is one of `jax.export`'s symbols."""
    return not any(map(jax.export.is_symbolic_dim, shape))


def is_undecided(size: int, other: int) -> bool:
    """Whether `size == other` depends on a symbol's value. JAX calls that False."""
    gap = size - other
    return not is_static([gap]) and all(jax.core.max_dim(n, 1) != n for n in (gap, -gap))


@dataclasses.dataclass(frozen=True)
class Steps:
    """How a window moves over the spatial axes."""

    stride: tuple[int, ...]
    pairs: Pairs
    dilation: tuple[int, ...]

    def reach(self, kernel: Sequence[int]) -> list[int]:
        """The distance from the window's first element to its last."""
        return [gap * (size - 1) for gap, size in zip(self.dilation, kernel, strict=True)]

    def output_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[int]:
        axes = zip(sizes, self.pairs, self.reach(kernel), self.stride, strict=True)
        return [(n + sum(pair) - reach - 1) // step + 1 for n, pair, reach, step in axes]

    def taps(self, x: jax.Array, at: int, kernel: Sequence[int], first: int = 0) -> list[jax.Array]:
        """What each place in a window covers of the padded `x`, in row-major order.

        `kernel` has the sizes on the spatial axes from `first` on, which start at axis `at` of `x`.
        """
        spans, strides = list(x.shape), [1] * x.ndim
        offsets: list[Sequence[int]] = [[0]] * x.ndim
        for i, size in enumerate(kernel):
            gap, strides[at + i] = self.dilation[first + i], self.stride[first + i]
            offsets[at + i] = range(0, size * gap, gap)
            spans[at + i] -= (size - 1) * gap
        return [
            jax.lax.slice(x, start, list(map(operator.add, start, spans)), strides)
            for start in itertools.product(*offsets)
        ]


def shifted(y: jax.Array, bias: ArrayLike | None) -> jax.Array:
    """`[N, C, ...]` plus a `[C]` bias, if there is one."""
    return y if bias is None else y + per_channel(bias, y, "bias")
