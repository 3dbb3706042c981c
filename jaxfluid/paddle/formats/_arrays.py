"""What all the formats share: reading an array from a file, and checking arrays before a write."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import BinaryIO, TypeGuard

import jax
import numpy as np

from jaxfluid._files import Deferred, bytes_of, check_size
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError
from jaxfluid.sharding import RowSharded
from jaxfluid.sparse import SelectedRows

Tensor = np.ndarray | SelectedRows
AnyArray = np.ndarray | Deferred
AnyTensor = AnyArray | SelectedRows

MAX_AXES = 32


def is_shape(shape: object) -> TypeGuard[tuple[int, ...]]:
    """Whether NumPy can make an array of this shape, given memory. An empty one has limits too."""
    return (
        isinstance(shape, tuple)
        and len(shape) <= MAX_AXES
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 2**56
    )


@dataclasses.dataclass(frozen=True)
class Record:
    """Where an array lies in a file. Its size has been checked against the file's."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def read(self, file: BinaryIO) -> np.ndarray:
        check_size(file.name, math.prod(self.shape) * self.dtype.itemsize)
        array = np.empty(self.shape, self.dtype)
        file.seek(self.offset)
        if file.readinto(bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise FormatError(f"{file.name} became shorter while it was being read.")
        return array


def host_arrays(
    state_dict: Mapping[str, object], dtypes: Collection[np.dtype], place: str
) -> dict[str, AnyArray]:
    """The values as little-endian NumPy arrays. Called first, so that a refusal touches no file.

    A `Deferred` is checked unread, and stays one: take `np.asarray` of one value at a time.

    Args:
        state_dict: Arrays or numbers, by name.
        dtypes: Those that come back from the format unchanged.
        place: The format in words, for messages.
    """
    _check_keys(state_dict)
    return {key: _array(key, value, dtypes, place) for key, value in state_dict.items()}


def host_tensors(
    state_dict: Mapping[str, object], dtypes: Collection[np.dtype], place: str
) -> dict[str, AnyTensor]:
    """Like `host_arrays`, for a format that holds `SelectedRows` too."""
    _check_keys(state_dict)
    return {key: _tensor(key, value, dtypes, place) for key, value in state_dict.items()}


def _check_keys(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"state_dict is a {type(state_dict).__name__}, not a dict of arrays. Pass "
            "`params | buffers` first and the path second."
        )
    for key in state_dict:
        if not isinstance(key, str):
            raise ArgumentTypeError(f"The key {key!r} is not a string. Rename it.")
        if any("\ud800" <= character <= "\udfff" for character in key):
            raise ArgumentError(f"The key {key!r} is not valid Unicode. Rename it.")


def _tensor(key: str, value: object, dtypes: Collection[np.dtype], place: str) -> AnyTensor:
    if not isinstance(value, SelectedRows):
        return _array(key, value, dtypes, place)
    ids = _array(key, value.rows, dtypes, place)
    values = _array(key, value.values, dtypes, place)
    if len(ids.shape) != 1 or values.shape[:1] != ids.shape:
        raise ArgumentError(f"{key!r} has rows that do not match its values. Correct it.")
    return SelectedRows(ids, values, value.height)


def _array(key: str, value: object, dtypes: Collection[np.dtype], place: str) -> AnyArray:
    if isinstance(value, SelectedRows):
        raise ArgumentTypeError(
            f"{key!r} is a SelectedRows, which {place} cannot hold. Save its to_dense(), or "
            "write an uncombined folder."
        )
    numbers = np.generic | int | float | complex
    if not isinstance(value, jax.Array | RowSharded | np.ndarray | Deferred | numbers):
        raise ArgumentTypeError(
            f"{key!r} is a {type(value).__name__}, and {place} is written from a flat dict of "
            "arrays. Leave it out, or use a jaxfluid checkpoint, which holds any tree."
        )
    if isinstance(value, Deferred) and not isinstance(value.dtype, np.dtype):
        raise ArgumentTypeError(
            f"{key!r} has no values to write: it is a PRNG key. Leave it out, or use a jaxfluid "
            "checkpoint."
        )
    try:
        array = value if isinstance(value, Deferred) else np.asarray(value)
    except (TypeError, RuntimeError) as error:  # a PRNG key, a tracer or a donated array
        raise ArgumentTypeError(
            f"{key!r} has no values to write: {str(error).splitlines()[0].rstrip('.')}. "
            "Pass a live array of numbers, outside jit."
        ) from None
    if not is_shape(array.shape):
        raise ArgumentError(
            f"{key!r} has the shape {list(array.shape)}, over the limit of {MAX_AXES} axes or "
            f"2**56 elements, so {place} with it would not open. Reshape it."
        )
    if isinstance(array, Deferred) or not array.flags.c_contiguous:  # It will be read or copied.
        check_size(repr(key), array.nbytes)
    if array.dtype.byteorder == ">":
        convert = functools.partial(np.asarray, array, dtype := array.dtype.newbyteorder("<"))
        array = Deferred(array.shape, dtype, convert) if isinstance(array, Deferred) else convert()
    if array.dtype not in dtypes:
        raise ArgumentTypeError(
            f"{key!r} has the dtype {array.dtype}, which {place} cannot hold. Cast it, or use a "
            "jaxfluid checkpoint."
        )
    return array
