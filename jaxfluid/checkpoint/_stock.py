"""Checkpoints that stock Orbax wrote: a tree, a step with named items, or a manager's folder."""

import json
import math
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxfluid import _storage
from jaxfluid._files import Deferred, check_size
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _files, _manifest, _orbax
from jaxfluid.checkpoint._arrays import Target
from jaxfluid.checkpoint._orbax import FINISHED, INDEX, ITEM, STEP_INDEX
from jaxfluid.errors import FormatError, JaxfluidError, JaxfluidWarning

_STEP = re.compile(r"(?:\w*_)?(\d+)")
_V1_MARK, _V1_TREES = "orbax.checkpoint", ("state", "pytree")
_JSON_FILES = ("metadata", "data.json", "metrics")


def find(folder: Location) -> Location | None:
    """The folder of the tree or of the named items. Of a manager's steps, it takes the highest."""
    if found := _in_step(folder):
        return found
    if not folder.is_dir():
        return None
    named = ((_STEP.fullmatch(child.name), child) for child in _storage.children(folder))
    steps = sorted(((int(match[1]), child) for match, child in named if match), reverse=True)
    for _, step in steps:
        if _manifest.is_in(step):  # a run of ours
            return None
        is_finished = not str(step).startswith("gs://") or (step / FINISHED).is_file()
        if is_finished and (found := _in_step(step)):
            return found
    return None


def _in_step(folder: Location) -> Location | None:
    if (folder / INDEX).is_file():
        return None if _orbax.is_marked(folder / INDEX) else folder
    if not (folder / STEP_INDEX).is_file() or _orbax.is_marked(folder / STEP_INDEX):
        is_old_step = (index := folder / ITEM / INDEX).is_file() and not _orbax.is_marked(index)
        return folder / ITEM if is_old_step else None
    names = {child.name for child in _storage.children(folder) if child.is_dir()} - {"metrics"}
    unnamed = (ITEM, *_V1_TREES) if (folder / _V1_MARK).is_file() else (ITEM,)
    is_one_tree = (
        len(names) == 1 and min(names) in unnamed and (folder / min(names) / INDEX).is_file()
    )
    return folder / min(names) if is_one_tree else folder


class Reader:
    """An `_arrays.Reader`, with the `tree`, whose arrays are `Deferred`. It has no checksums."""

    def __init__(self, folder: Location) -> None:
        self._places: dict[int, tuple[Location, str]] = {}
        self._layouts: dict[Location, dict[str, Any]] = {}
        self.arrays: Mapping[str, Deferred] = {}  # for the caller to fill in, as it names them
        if (folder / INDEX).is_file():
            self.tree = self._open(folder)
            return
        if (folder / "manifest.ocdbt").is_file():
            raise _files.damaged(folder / INDEX, "is missing")
        self.tree = {}
        for item in (child for child in _storage.children(folder) if child.is_dir()):
            if (item / INDEX).is_file():
                self.tree[item.name] = self._open(item)
            elif file := next((item / n for n in _JSON_FILES if (item / n).is_file()), None):
                with _explaining(item):
                    self.tree[item.name] = json.loads(file.read_bytes())
            elif any((item / name).is_file() for name in ("manifest.ocdbt", "_sharding")):
                raise _files.damaged(item / INDEX, "is missing")
            else:
                message = f"{item} is neither a tree nor JSON, so it is left out."
                warnings.warn(message, JaxfluidWarning, stacklevel=2)

    def check_files(self, name: str) -> None:
        """The sizes of all were checked on opening."""

    def read(self, targets: Mapping[str, Target]) -> list[Any]:
        places = {name: self._places[id(self.arrays[name])] for name in targets}
        found: dict[str, Any] = {}
        for folder in {folder for folder, _ in places.values()}:
            names = [name for name in targets if places[name][0] == folder]
            own = self._read(folder, {places[name][1]: targets[name] for name in names})
            found.update(zip(names, own, strict=True))
        return [found[name] for name in targets]

    def _read(self, folder: Location, targets: Mapping[str, Any]) -> list[Any]:
        with _explaining(folder):
            return _orbax.deserialize(folder, targets, **self._layouts[folder])

    def _open(self, folder: Location) -> PyTree:
        with _explaining(folder), _orbax.opening(folder) as (ocp, path):
            index = json.loads((folder / INDEX).read_bytes())
            _check_keys(folder, index)
            self._layouts[folder] = layout = {
                "is_ocdbt_checkpoint": ocp.type_handlers.is_ocdbt_checkpoint(path),
                "use_zarr3": bool(index.get("use_zarr3")),
                "raise_array_data_missing_error": index.get(
                    "store_array_data_equal_to_fill_value", False
                ),
            }
            if layout["is_ocdbt_checkpoint"]:
                _check_database(folder)
            tree = (
                ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False).metadata(path).tree
            )
            leaves, kinds = jax.tree.leaves(tree), ocp.metadata
        claimed, stored = sum(map(_claimed_bytes, leaves)), sum(_storage.sizes(folder).values())
        check_size(folder, claimed, stored, at_once=False)
        types = {kinds.ScalarMetadata: float, kinds.StringMetadata: str}
        plain = {leaf.name: types[type(leaf)] for leaf in leaves if type(leaf) in types}
        values = dict(zip(plain, self._read(folder, plain), strict=True))

        def opened(leaf: Any) -> Any:
            if leaf.name in values:
                return values[leaf.name]
            array = Deferred(
                leaf.shape, leaf.dtype, lambda: self._read(folder, {leaf.name: None})[0]
            )
            self._places[id(array)] = folder, leaf.name
            return array

        return jax.tree.map(opened, tree)


@contextmanager
def _explaining(folder: Location) -> Iterator[None]:
    try:
        yield
    except JaxfluidError:
        raise
    except RecursionError:
        raise _files.too_deep(folder) from None
    except Exception as error:  # Orbax wraps TensorStore's errors in plain Exception.
        raise FormatError(
            f"Orbax cannot read its checkpoint {folder}: {error}. Use another copy of it."
        ) from error


def _check_database(folder: Location) -> None:
    """Orbax would fail with a read of each array under way, and each would print an error."""
    import tensorstore

    with _orbax.opening(folder) as (ocp, path):
        info = ocp.type_handlers.ParamInfo(
            name="", parent_dir=path, ts_context=tensorstore.Context()
        )
        spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)["kvstore"]
        context = ocp.type_handlers.get_ts_context()
        tensorstore.KvStore.open(spec, context=context).result().list().result()


def _check_keys(folder: Location, index: Mapping[str, Any]) -> None:
    """Refuses a tree that is too deep, or that gave two arrays one place."""
    names = set()
    for leaf in index["tree_metadata"].values():
        if len(keys := leaf["key_metadata"]) > sys.getrecursionlimit():
            raise _files.too_deep(folder)
        if leaf["value_metadata"].get("skip_deserialize"):  # None, or an empty container
            continue
        if (name := ".".join(str(key["key"]) for key in keys)) in names:
            raise FormatError(
                f"Orbax stored two leaves of {folder} under the one name {name!r}, so one of them "
                "is lost. Save the tree again with jf.save, or without dots in its keys."
            )
        names.add(name)


def _claimed_bytes(leaf: Any) -> int:
    """The memory that Orbax needs for one leaf of its metadata: the array, or a larger chunk."""
    if getattr(leaf, "dtype", None) is None:
        return 0
    chunk = getattr(leaf.storage, "chunk_shape", None) if 0 not in leaf.shape else None
    return max(math.prod(leaf.shape), math.prod(chunk or ())) * np.dtype(leaf.dtype).itemsize
