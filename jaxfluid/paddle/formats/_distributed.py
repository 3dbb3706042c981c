"""The checkpoints of `paddle.distributed.save_state_dict`.

The save with the id N is `N.metadata` and, for each rank R, `R_N.distcp` or `R_N.safetensors`. A
part holds that rank's shard of each array, under the array's keys joined by dots. The metadata is a
pickled object with three tables: `state_dict_metadata` lists the shards of each array,
`storage_metadata` gives the file of each shard and its replicas, and `flat_mapping` the nesting.
Paddle 2.6 records neither dtypes nor whole shapes.
"""

import functools
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid._files import Deferred, watch
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import FormatError
from jaxfluid.paddle._proto import DTYPES
from jaxfluid.paddle.formats import _pickle
from jaxfluid.paddle.formats._arrays import is_shape
from jaxfluid.paddle.formats._loaded import Loaded
from jaxfluid.paddle.formats._one_file import part_path, read_part
from jaxfluid.paddle.formats._pickle_values import MAX_DEPTH
from jaxfluid.paddle.formats._shards import Shard, joined

SUFFIX = ".metadata"
_METADATA = re.compile(r"([0-9]+)\.metadata")
_PART = re.compile(r"[0-9]+_([0-9]+)\.(?:distcp|safetensors)")
_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}
# Paddle hands NumPy these dtypes as integers with the same bits.
_STORED_AS: dict[np.dtype, np.dtype] = {
    np.dtype(jnp.bfloat16): np.dtype(np.uint16),
    np.dtype(jnp.float8_e4m3fn): np.dtype(np.int8),
    np.dtype(jnp.float8_e5m2): np.dtype(np.int8),
}
Fields = dict[str, Any]


def is_part(path: Path) -> bool:
    return bool(_PART.fullmatch(path.name))


def latest(paths: list[Path]) -> Path | None:
    """Among a folder's files, the metadata of the save with the highest id."""
    saves = {int(found[1]): path for path in paths if (found := _METADATA.fullmatch(path.name))}
    for path in paths:
        if (found := _PART.fullmatch(path.name)) and int(found[1]) > max(saves, default=math.inf):
            raise FormatError(
                f"{path} is part of a save whose {found[1]}{SUFFIX} is missing. Copy that too, or "
                f"name an earlier save, such as {saves[max(saves)].name}."
            )
    return saves[max(saves)] if saves else None


def read(path: Path) -> Loaded:
    """The nested state dict of the metadata file `path`, with each array whole and deferred."""
    try:
        tables = _pickle.read_object(path)["state"]
        listed = {
            key: [entry["state"] for entry in entries]
            for key, entries in tables["state_dict_metadata"].items()
        }
        parts = _Parts(path, tables["storage_metadata"])
        flat = {key: parts.array(key, entries) for key, entries in listed.items()}
        state = _nested(flat, tables.get("flat_mapping") or {})
    except FormatError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise FormatError(
            f"{path} is not the metadata of one of Paddle's distributed checkpoints, or it is "
            "damaged. Copy it again."
        ) from None
    names: dict[str, str] = {}
    for file, part in parts.opened.items():
        # Paddle keeps the old metadata when a save goes into the folder of another.
        if strays := [key for key in part.value if key not in flat]:
            raise FormatError(
                f"{file} holds {strays[0]!r}, which {path.name} does not list. They were not "
                "saved together: save again, into an empty folder."
            )
        names |= {key: name for key, name in part.automatic_names.items() if key in state}
    return Loaded("Paddle distributed checkpoint", state, names)


class _Parts:
    def __init__(self, metadata: Path, storage: Fields) -> None:
        self.opened: dict[Path, Loaded] = {}
        self._metadata = metadata
        self._files: dict[tuple[object, ...], list[Path]] = defaultdict(list)
        pairs = [(index["state"], name) for index, name in storage.get("items", ())]
        for index, name in sorted(pairs, key=lambda pair: pair[0].get("replica_id") or 0):
            place = map(index.get, ("global_offset", "flattened_range", "local_shape"))
            key = (index["tensor_key"], *(None if x is None else tuple(x) for x in place))
            self._files[key].append(part_path(metadata, name))

    def array(self, key: str, entries: list[Fields]) -> Deferred:
        shards = {_shard(entry): entry for entry in entries}  # Replicas are listed alike.
        shapes = {tuple(e["global_shape"]) for e in entries if e.get("global_shape") is not None}
        files = {shard: self._file(key, shard) for shard in shards}
        arrays = {s: self._stored(key, s, e.get("dtype"), files[s]) for s, e in shards.items()}
        try:
            if len(shapes) > 1:
                raise ValueError("its shards disagree on its shape")
            if len(set(files.values())) != len(files):
                raise ValueError("two of its shards are said to be in one file")
            return joined(key, arrays, shapes.pop() if shapes else None)
        except ValueError as error:
            raise FormatError(
                f"Cannot put {key!r} of {self._metadata} together: {error}. Save it again, from "
                "all the ranks and into an empty folder."
            ) from None

    def _file(self, key: str, shard: Shard) -> Path:
        place = key, shard.offset, shard.span
        files = self._files.get((*place, shard.shape)) or self._files.get((*place, None), [])
        for file in files:
            watch(file)
            if file in self.opened or file.is_file():
                return file
        cause = f"{files[0].name}, which is missing" if files else "no file"
        raise FormatError(
            f"{self._metadata} puts the shard of {key!r} at {list(shard.offset)} in {cause}. "
            "Gather the files of all the ranks in one folder."
        )

    def _stored(self, key: str, shard: Shard, dtype_name: str | None, file: Path) -> Deferred:
        if file not in self.opened:
            self.opened[file] = read_part(file)
        array = self.opened[file].value.get(key)
        if isinstance(array, Deferred) and array.shape == shard.stored_shape:
            dtype = _DTYPES.get(dtype_name or "", array.dtype)
            if array.dtype == dtype:
                return array
            if dtype in _STORED_AS and array.dtype == _STORED_AS[dtype]:
                return Deferred(array.shape, dtype, functools.partial(_viewed, array, dtype))
        raise FormatError(
            f"{file} lacks {key!r} as {dtype_name or ''}{list(shard.stored_shape)}, which "
            f"{self._metadata.name} lists. They were not saved together: save again, into an "
            "empty folder."
        )


def _viewed(array: Deferred, dtype: np.dtype) -> np.ndarray:
    return array.read().view(dtype)


def _shard(entry: Fields) -> Shard:
    offset, shape = tuple(entry["global_offset"]), tuple(entry["local_shape"])
    if not all(is_shape((size,)) for size in offset) or not is_shape(shape):
        raise ValueError
    if entry.get("flattened_range") is None:
        return Shard(offset, shape)
    start, stop = entry["flattened_range"]
    if not (type(start) is type(stop) is int and 0 <= start <= stop <= math.prod(shape)):
        raise ValueError
    return Shard(offset, shape, (start, stop))


def _nested(flat: dict[str, Deferred], mapping: dict[str, tuple[str, ...]]) -> dict[str, PyTree]:
    state: dict[str, PyTree] = {}
    for key, array in flat.items():
        *parents, last = mapping.get(key, (key,))
        node = state
        for parent in parents:
            node = node.setdefault(parent, {})
        if last in node or len(parents) > MAX_DEPTH:
            raise ValueError
        node[last] = array
    return state
