"""Packed sequences: rows end to end, with the length of each sequence (Paddle's LoD)."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid._repr import array_type, counted
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError
from jaxfluid.export import register_value
from jaxfluid.paddle._padded import bucket, resized


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class LoDTensor:
    """Sequences of different lengths, packed end to end. It is a pytree.

    Args:
        data: The rows of all sequences, `[total, ...]`.
        lengths: The number of rows in each. For sequences of sequences, a list of such lists,
            outermost first, as Paddle's `recursive_seq_lens` is.

    Attributes:
        lod: The lengths of each level, outermost first.
        is_bucketed: Whether `data` may end in spare rows.

    Example:
        >>> words = jf.paddle.LoDTensor(np.array([[4], [7], [1]]), [2, 1])
        >>> [sentence.ravel().tolist() for sentence in words]
        [[4, 7], [1]]
    """

    data: Any
    lod: tuple[Any, ...]
    is_bucketed: bool

    def __init__(self, data: ArrayLike, lengths: ArrayLike | Sequence[ArrayLike]) -> None:
        data = data if isinstance(data, jax.Array) else _array(data, "data")
        is_nested = isinstance(lengths, list | tuple) and any(map(np.ndim, lengths))
        lod = tuple(map(_lengths, lengths if is_nested else [lengths]))  # type: ignore[arg-type]
        if data.ndim == 0:
            raise ArgumentError("data is a scalar. Pass the rows of all sequences, [total, ...].")
        for level, total in zip(lod, (*map(len, lod[1:]), len(data)), strict=True):
            if isinstance(level, np.ndarray) and level.sum() != total:
                raise ArgumentError(
                    f"The lengths add up to {level.sum()}, but they divide {total} items. Give "
                    "each sequence's length, not its offset."
                )
        vars(self).update(data=data, lod=lod, is_bucketed=False)

    @classmethod
    def pack(cls, sequences: Sequence[ArrayLike]) -> "LoDTensor":
        """The tensor of a list of arrays, each `[length, ...]`."""
        parts = [x if isinstance(x, jax.Array) else _array(x, "A sequence") for x in sequences]
        filled = [x for x in parts if x.shape[:1] != (0,)] or parts[:1]  # [] has no dtype or width
        if not parts or any(x.ndim == 0 or x.shape[1:] != filled[0].shape[1:] for x in filled):
            raise ArgumentError(
                f"The sequences have the shapes {[x.shape for x in parts[:8]]}. Pass at least one, "
                "and let them differ only in their first size."
            )
        is_traced = any(isinstance(x, jax.core.Tracer) for x in filled)
        return cls((jnp if is_traced else np).concatenate(filled), [len(x) for x in parts])

    @property
    def lengths(self) -> Any:
        """The number of rows in each sequence of the innermost level."""
        return self.lod[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `data`."""
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        """That of `data`."""
        return self.data.dtype

    @property
    def mask(self) -> Any:
        """For each row of `data`, whether it belongs to a sequence."""
        return np.arange(self.shape[0]) < self.lengths.sum()

    def bucketed(self, rows: int | None = None) -> "LoDTensor":
        """The same sequences with spare rows of zeros, up to `rows` or to a power of two.

        A compiled step then sees few shapes. A program skips the spare rows, and gives its packed
        outputs the same ones. Leave them out of a loss with `mask`.
        """
        rows = bucket(self.shape[0]) if rows is None else rows
        if rows < self.shape[0]:
            raise ArgumentError(f"rows is {rows}, but the data has {self.shape[0]}. Raise it.")
        return self.tree_unflatten(True, (resized(self.data, (rows, *self.shape[1:])), self.lod))

    def tolist(self) -> list[Any]:
        """A NumPy array for each sequence, in nested lists if there are several levels."""
        if any(isinstance(x, jax.core.Tracer) for x in (self.data, *self.lod)):
            raise CaptureError("A traced LoDTensor cannot be split. Use its data and lengths.")
        items: Any = np.asarray(self.data)
        for lengths in map(np.asarray, reversed(self.lod)):
            items = [items[end - n : end] for n, end in zip(lengths, lengths.cumsum(), strict=True)]
        return items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = np.asarray(self.lengths).sum()
        return np.array(np.asarray(self.data)[:rows], dtype, copy=copy)

    def __repr__(self) -> str:
        if not all(hasattr(x, "dtype") for x in (self.data, *self.lod)):
            return f"LoDTensor({self.data!r}, {self.lod!r})"
        return f"LoDTensor({array_type(self.data)}, {counted(self.lod[0].shape[0], 'sequence')})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], bool]:
        """Its arrays, and `is_bucketed`."""
        return (self.data, self.lod), self.is_bucketed

    @classmethod
    def tree_unflatten(cls, is_bucketed: bool, children: Sequence[Any]) -> "LoDTensor":
        """The inverse of `tree_flatten`, which checks nothing."""
        tensor = object.__new__(cls)
        vars(tensor).update(data=children[0], lod=tuple(children[1]), is_bucketed=is_bucketed)
        return tensor


register_value(LoDTensor, lambda data, lod, spare: LoDTensor.tree_unflatten(spare, (data, lod)))


def _array(value: object, what: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind in "OSU":
        raise ArgumentTypeError(f"{what} is not an array of numbers with rows of one size.")
    return array


def _lengths(value: Any) -> Any:
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
    array: Any = jnp.asarray(value) if is_traced else _array(value, "lengths")
    is_whole = array.dtype.kind in "iu" or array.size == 0
    if array.ndim != 1 or not is_whole or (not is_traced and (array < 0).any()):
        raise ArgumentError(f"lengths is {value!r}. Pass a list of whole numbers from 0.")
    return array.astype(np.int32)
