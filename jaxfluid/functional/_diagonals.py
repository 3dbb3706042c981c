"""Writing diagonals, and other ways to place and pick elements."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array
from jaxfluid.functional._indexing import checked_ids
from jaxfluid.functional._spatial import is_static


def _with_diagonal(x: jax.Array, values: jax.Array, offset: int) -> jax.Array:
    place = jnp.arange(values.shape[-1])
    return x.at[..., place + max(-offset, 0), place + max(offset, 0)].set(
        values, unique_indices=True
    )


def diag_embed(input: ArrayLike, offset: int = 0, dim1: int = -2, dim2: int = -1) -> jax.Array:
    """Matrices on the axes `dim1` and `dim2`, with the rows of `input` on diagonal `offset`."""
    side = (input := array(input)).shape[-1] + abs(offset)
    zeros = jnp.zeros((*input.shape[:-1], side, side), input.dtype)
    return jnp.moveaxis(_with_diagonal(zeros, input, offset), (-2, -1), (dim1, dim2))


def fill_diagonal_tensor(
    x: ArrayLike, y: ArrayLike, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> jax.Array:
    """`x`, with `y` in place of `jnp.diagonal(x, offset, dim1, dim2)`."""
    x = jnp.moveaxis(array(x), (dim1, dim2), (-2, -1))
    y = array(y).reshape(jnp.diagonal(x, offset, -2, -1).shape).astype(x.dtype)
    return jnp.moveaxis(_with_diagonal(x, y, offset), (-2, -1), (dim1, dim2))


def fill_diagonal(x: ArrayLike, value: float, offset: int = 0, wrap: bool = False) -> jax.Array:
    """`x` with `value` on a diagonal. With `wrap`, it starts again further down a tall matrix."""
    x = array(x)
    rows, *others, columns = (jax.lax.broadcasted_iota(np.int32, x.shape, a) for a in range(x.ndim))
    rows = rows % (x.shape[-1] + 1) if wrap else rows
    chosen = (columns - offset == rows) & (rows < x.shape[-1])
    for places in others:
        chosen &= places == rows
    return jnp.where(chosen, jnp.asarray(value).astype(x.dtype), x)


def crop(
    x: ArrayLike,
    shape: Sequence[int] | None = None,
    offsets: Sequence[Any] | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """The block of `shape` that starts at `offsets`. A size of -1 runs to the end of its axis."""
    x = array(x)
    offsets = [0] * x.ndim if offsets is None or len(offsets) == 0 else offsets
    sizes = list(x.shape if shape is None or len(shape) == 0 else shape)
    if not len(sizes) == len(offsets) == x.ndim:
        raise ArgumentError(f"crop needs a size and an offset for each axis of {x.shape}.")
    for axis, (start, extent) in enumerate(zip(offsets, x.shape, strict=True)):
        if sizes[axis] == -1 and isinstance(start, jax.core.Tracer):
            raise ArgumentError(f"Axis {axis} has an offset that is traced, so give it a size.")
        if sizes[axis] == -1:
            sizes[axis] = extent - (int(start) if isinstance(start, jax.Array) else start)
        room: Any = extent - sizes[axis]
        start = jnp.asarray(start) if jax.export.is_symbolic_dim(start) else start
        room = room if is_static([room]) else jnp.asarray(room)
        message = f"A crop of {sizes[axis]} from {{}} does not fit in an axis of {extent}."
        _faults.check((start < 0) | (start > room), message, start)
    return jax.lax.dynamic_slice(x, [jnp.asarray(start, np.int32) for start in offsets], sizes)


def multiplex(
    inputs: Sequence[ArrayLike], index: ArrayLike, *, name: str | None = None
) -> jax.Array:
    """Row `i` of the input `index[i]`, for each `i`."""
    stacked = jnp.stack(list(map(array, inputs)))
    ids = checked_ids(array(index).ravel(), len(inputs), "index")
    if is_static([ids.size, stacked.shape[1]]) and ids.size != stacked.shape[1]:
        raise ArgumentError(f"There are {ids.size} indices for {stacked.shape[1]} rows.")
    return stacked.at[ids, jnp.arange(ids.size)].get(mode="fill")


def shard_index(
    input: ArrayLike, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> jax.Array:
    """Each id's place in one of `nshards` equal ranges of ids, or `ignore_value` if outside it."""
    if not 0 <= shard_id < nshards:
        raise ArgumentError(f"There is no shard {shard_id} among {nshards}.")
    ids, width = array(input), -(-index_num // nshards)
    message = f"The id {{}} is outside the range 0 to {index_num - 1}."
    _faults.check((ids < 0) | (ids >= index_num), message, ids)
    return jnp.where(ids // width == shard_id, ids % width, ignore_value)


def reduce_as(x: ArrayLike, target: ArrayLike) -> jax.Array:
    """`x`, summed over the axes along which `target` would broadcast to it."""
    x, shape = array(x), np.shape(target)
    wanted = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(wanted) if size == 1)
    total = x.sum(axes, keepdims=True)
    if total.shape != wanted:
        raise ArgumentError(f"The shape {shape} does not broadcast to {x.shape}.")
    return total.reshape(shape)
