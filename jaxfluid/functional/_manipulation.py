"""Reshaping, splitting, joining and padding."""

import itertools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array, axis_of, namespace
from jaxfluid.functional._spatial import is_channels_last, is_static, is_undecided, per_axis

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(
    x: ArrayLike,
    pad: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """Extend the axes of `x` by `(before, after)` amounts, listed flat in `pad`.

    Amounts for the spatial axes of `[N, C, *spatial]` start at the last one:
    `[left, right, top, bottom]`. Amounts for all the axes start at the first.
    `mode` is "constant" (filled with `value`), "reflect", "replicate" or "circular".
    A negative amount cuts that side off, after the others have been added.
    """
    x = jnp.asarray(x)
    if mode not in _MODES:
        raise ArgumentError(f"Unknown padding mode {mode!r}. Choose from {', '.join(_MODES)}.")
    if len(pad) not in (2 * x.ndim, 2 * x.ndim - 4):
        raise ArgumentError(
            f"pad has {len(pad)} amounts for an input of shape {x.shape}. Give two for each "
            "spatial axis, or two for every axis."
        )
    amounts = per_axis(pad, len(pad), "pad", least=None)
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    if len(pairs) < x.ndim:
        pairs = [(0, 0), *reversed(pairs)]
        pairs.insert(len(pairs) if is_channels_last(data_format) else 1, (0, 0))
    sizes = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    if any(is_static([size]) and size < 0 for size in sizes):
        raise ArgumentError(f"pad {list(amounts)} cuts off more than there is of shape {x.shape}.")
    if mode == "constant":
        return jax.lax.pad(x, jnp.asarray(value).astype(x.dtype), [(*pair, 0) for pair in pairs])
    cuts = [(jax.core.min_dim(a, 0), jax.core.min_dim(b, 0), 0) for a, b in pairs]
    pairs = [(jax.core.max_dim(a, 0), jax.core.max_dim(b, 0)) for a, b in pairs]
    for size, pair in zip(x.shape, pairs, strict=True):
        if mode == "reflect" and is_static([size, *pair]) and max(pair) >= max(size, 1):
            raise ArgumentError(
                f"Cannot reflect {max(pair)} elements of an axis of {size}. Pad by less than the "
                "size, or use mode='replicate'."
            )
    y = jnp.pad(x, pairs, _MODES[mode])
    return y if y.shape == tuple(sizes) else jax.lax.pad(y, jnp.zeros((), y.dtype), cuts)


def _sizes(shape: int | Sequence[int]) -> list[int]:
    """From a number, a sequence or an array."""
    items = shape if isinstance(shape, Sequence) else np.ravel(shape)
    return [operator.index(n) if is_static([n]) else n for n in items]


def reshape(x: ArrayLike, shape: int | Sequence[int], *, name: str | None = None) -> jax.Array:
    """`x` in `shape`, where -1 takes what is left, and 0 keeps the size of that axis.

    If `x` is empty, a 0 is a size like any other, and -1 takes what is left of the other sizes.
    """
    x, sizes = array(x), _sizes(shape)
    if 0 not in x.shape:
        sizes = [x.shape[a] if n == 0 and a < x.ndim else n for a, n in enumerate(sizes)]
    elif -1 in sizes and sizes.count(0) == x.shape.count(0):
        old, new = (math.prod(n for n in s if n not in (0, -1)) for s in (x.shape, sizes))
        sizes[sizes.index(-1)] = old // new
    elif -1 in sizes:
        sizes[sizes.index(-1)] = 0
    if is_static([*sizes, *x.shape]):
        known = math.prod(n for n in sizes if n != -1)
        fits = known and not x.size % known if -1 in sizes else known == x.size
        if not fits or sizes.count(-1) > 1 or min(sizes, default=0) < -1:
            raise ArgumentError(f"Cannot reshape an array of shape {x.shape} to {_sizes(shape)}.")
    elif is_static(sizes) and sizes.count(-1) == 1 and 0 not in sizes:
        row = -math.prod(sizes)
        if not is_static([rest := x.size % row]):  # as after masked_select: only the run can tell
            message = f"Cannot reshape {{}} elements to {sizes}."
            fault = _faults.check(jnp.asarray(rest) != 0, message, jnp.asarray(x.size))
            x = _faults.spoiled(x.ravel()[jnp.arange(x.size // row * row)], fault)
    return x.reshape(sizes)


def squeeze(
    x: ArrayLike, axis: int | Sequence[int] | None = None, *, name: str | None = None
) -> jax.Array:
    """Drop the axes of size 1, or those among `axis`. A longer one stays, without an error.

    In an export, a free size must be 1 if `axis` names it, and must not be 1 if there is no `axis`.
    """
    x = array(x)
    named = [axis_of(x, a) for a in np.ravel(() if axis is None else axis)]
    axes = named or range(x.ndim)
    for a in (a for a, n in enumerate(x.shape) if a in axes and is_undecided(n, 1)):
        size = jnp.asarray(x.shape[a])
        message = f"The free size of axis {a} is {{}}, so squeeze would give another rank."
        x = _faults.spoiled(x, _faults.check((size == 1) != bool(named), message, size))
        x = jax.lax.slice_in_dim(x, 0, 1, axis=a) if named else x
    return x.reshape([n for a, n in enumerate(x.shape) if n != 1 or a not in axes])


def unsqueeze(x: ArrayLike, axis: int | Sequence[int], *, name: str | None = None) -> jax.Array:
    """Add an axis of size 1 at each of `axis`, which counts those added before it."""
    x = array(x)
    for place in np.ravel(axis).tolist():
        x = namespace().expand_dims(x, place)
    return x


def expand(x: ArrayLike, shape: Sequence[int], *, name: str | None = None) -> jax.Array:
    """Broadcast `x` to `shape`, where -1 keeps the size of that axis."""
    x, shape = array(x), _sizes(shape)
    sizes = [x.shape[axis_of(x, a)] if n == -1 else n for a, n in enumerate(shape, -len(shape))]
    return namespace().broadcast_to(x, sizes)


def split(
    x: ArrayLike, num_or_sections: int | Sequence[int], axis: int = 0, *, name: str | None = None
) -> list[jax.Array]:
    """Cut `x` into that many equal parts, or into parts of those sizes, one of which may be -1.

    NumPy takes the places of the cuts instead.

    Example:
        >>> [part.tolist() for part in F.split(np.arange(6), [1, -1, 2])]
        [[0], [1, 2, 3], [4, 5]]
    """
    size = (x := array(x)).shape[axis := axis_of(x, axis)]
    if isinstance(num_or_sections, int | np.integer):
        sizes = [size // int(num_or_sections) for _ in range(num_or_sections)]
    else:
        sizes = [size - sum(num_or_sections) - 1 if n == -1 else n for n in num_or_sections]
    if is_static([size, *sizes]) and (sum(sizes) != size or min(sizes, default=-1) < 0):
        raise ArgumentError(
            f"Cannot split an axis of {size} into {num_or_sections}. Give a number of parts that "
            "divides it, or sizes that add up to it."
        )
    return namespace().split(x, list(itertools.accumulate(sizes[:-1])), axis)


def unbind(input: ArrayLike, axis: int = 0) -> list[jax.Array]:
    """The slices of `input` along `axis`, each without that axis."""
    count = (x := array(input)).shape[axis := axis_of(x, axis)]
    return [part.squeeze(axis) for part in split(x, count, axis)] if count else []


def flatten(
    x: ArrayLike, start_axis: int = 0, stop_axis: int = -1, *, name: str | None = None
) -> jax.Array:
    """Merge the axes from `start_axis` to `stop_axis`, both included, into one.

    `[2, 3, 4, 5]` with 1 and 2 gives `[2, 12, 5]`.
    """
    x = namespace().atleast_1d(array(x))
    start, stop = (axis + x.ndim if axis < 0 else axis for axis in (start_axis, stop_axis))
    if not 0 <= start <= stop < x.ndim:
        raise ArgumentError(
            f"Cannot flatten axes {start_axis} to {stop_axis} of shape {x.shape}. "
            "Both must exist, in that order."
        )
    return x.reshape(*x.shape[:start], math.prod(x.shape[start : stop + 1]), *x.shape[stop + 1 :])


def concat(x: Sequence[ArrayLike], axis: int = 0, *, name: str | None = None) -> jax.Array:
    """Join arrays whose shapes differ only on `axis`.

    On CPU this beats `jnp.concatenate` on the channels of `[N, C, H, W]` between convolutions,
    because it keeps the order of axes that they compute in.
    """
    arrays = list(map(array, x))
    if namespace() is jnp and axis in (1, -3) and {part.ndim for part in arrays} == {4}:
        return _join_channels(*arrays)
    return namespace().concatenate(arrays, axis)


@jax.jit
def _join_channels(*images: jax.Array) -> jax.Array:
    def channels_last(*images: jax.Array) -> jax.Array:
        return jnp.moveaxis(jnp.concatenate([jnp.moveaxis(x, 1, -1) for x in images], -1), -1, 1)

    return jax.lax.platform_dependent(
        *images, cpu=channels_last, default=lambda *images: jnp.concatenate(images, 1)
    )
