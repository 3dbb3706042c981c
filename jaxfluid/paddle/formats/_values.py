"""Checking a state dict before it is written, so that a refusal touches no file."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxfluid._files import check_size
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.paddle.formats._tensor import MAX_AXES, is_shape
from jaxfluid.sharding import RowSharded
from jaxfluid.sparse import SelectedRows


def host_arrays(
    state_dict: Mapping[str, Any], dtypes: Collection[np.dtype], place: str, *, rows: bool = False
) -> dict[str, Any]:
    """The values as little-endian NumPy arrays, each of one of `dtypes`.

    Args:
        state_dict: Arrays or numbers, by name.
        dtypes: Those that come back from the format unchanged.
        place: The format in words, for messages.
        rows: Whether the format holds `SelectedRows`.
    """
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"state_dict is a {type(state_dict).__name__}, not a dict of arrays. Pass "
            "`params | buffers` first and the path second."
        )
    arrays: dict[str, Any] = {}
    for key, value in state_dict.items():
        if not isinstance(key, str):
            raise ArgumentTypeError(f"The key {key!r} is not a string. Rename it.")
        if any("\ud800" <= character <= "\udfff" for character in key):
            raise ArgumentError(f"The key {key!r} is not valid Unicode. Rename it.")
        if not isinstance(value, SelectedRows):
            arrays[key] = _array(key, value, dtypes, place)
        elif rows:
            ids = _array(key, value.rows, dtypes, place).astype(np.int64)
            values = _array(key, value.values, dtypes, place)
            if ids.ndim != 1 or values.shape[:1] != ids.shape:
                raise ArgumentError(f"{key!r} has rows that do not match its values. Correct it.")
            used = (ids >= 0) & (ids < value.height)  # Paddle knows no unused slots.
            arrays[key] = SelectedRows(ids[used], values[used], value.height)
        else:
            raise ArgumentTypeError(
                f"{key!r} is a SelectedRows, which {place} cannot hold. Save its to_dense(), or "
                "write an uncombined folder."
            )
    return arrays


def _array(key: str, value: Any, dtypes: Collection[np.dtype], place: str) -> np.ndarray:
    numbers = np.generic | int | float | complex
    if not isinstance(value, jax.Array | RowSharded | np.ndarray | numbers):
        raise ArgumentTypeError(
            f"{key!r} is a {type(value).__name__}, and {place} is written from a flat dict of "
            "arrays. Leave it out, or use a jaxfluid checkpoint, which holds any tree."
        )
    try:
        array = np.asarray(value)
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
    if not array.flags.c_contiguous:  # It will be copied.
        check_size(repr(key), array.nbytes)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    if array.dtype not in dtypes:
        raise ArgumentTypeError(
            f"{key!r} has the dtype {array.dtype}, which {place} cannot hold. Cast it, or use a "
            "jaxfluid checkpoint."
        )
    return array
