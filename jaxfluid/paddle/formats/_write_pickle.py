"""Pickling a state dict, spelt so that every Paddle and NumPy release reads it.

`pickle` itself would name `numpy._core`, which NumPy 1 lacks, and would copy every array.
"""

import pickle
import struct
from collections.abc import Mapping
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import bytes_of
from jaxfluid.paddle._proto import DTYPES

# Paddle pickles float8 as int8, and it stays int8.
PICKLED_DTYPES = [dtype for dtype in DTYPES.values() if not dtype.name.startswith("float8")]
# Above this, Paddle 2+ splits an array in a way that 1.8 cannot undo. All read protocol 4.
MAX_PROTOCOL_2_BYTES = 2**30 - 1


def write_pickle(arrays: Mapping[str, np.ndarray], file: BinaryIO) -> None:
    """Writes protocol 2, which Python 2 reads too, or 4 if an array is too large for that."""
    large = any(array.nbytes > MAX_PROTOCOL_2_BYTES for array in arrays.values())
    file.write(pickle.PROTO + bytes([4 if large else 2]) + pickle.EMPTY_DICT)
    for key, array in arrays.items():
        file.write(_text(key) + _empty_array() + pickle.MARK + _integer(1))
        file.write(_tuple(*map(_integer, array.shape)) + _dtype(array.dtype) + pickle.NEWFALSE)
        if large:
            file.write(pickle.BINBYTES8 + struct.pack("<Q", array.nbytes))
            file.write(bytes_of(array))
        else:
            file.write(_bytes(bytes_of(array)))
        file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
    file.write(pickle.STOP)


def _empty_array() -> bytes:
    arguments = _global("numpy", "ndarray"), _tuple(_integer(0)), _bytes(b"b")
    return _call("numpy.core.multiarray", "_reconstruct", *arguments)


def _dtype(dtype: np.dtype) -> bytes:
    spelt = "<u2" if dtype == jnp.bfloat16 else dtype.str  # Paddle's spelling of bfloat16
    made = _call("numpy", "dtype", _text(spelt[1:]), pickle.NEWFALSE, pickle.NEWTRUE)
    state = _tuple(_integer(3), _text(spelt[0]), pickle.NONE * 3, *map(_integer, (-1, -1, 0)))
    return made + state + pickle.BUILD


def _bytes(data: bytes | memoryview) -> bytes:
    return _call("_codecs", "encode", _text(str(data, "latin1")), _text("latin1"))


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(*arguments) + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, pickle.TUPLE))


def _text(text: str) -> bytes:
    data = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(number: int) -> bytes:
    if number < 2**31:
        return pickle.BININT + struct.pack("<i", number)
    return pickle.LONG1 + struct.pack("<Bq", 8, number)
