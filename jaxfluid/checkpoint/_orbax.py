"""Every call into Orbax: saving our arrays, and reading checkpoints that are not ours."""

import contextlib
import json
import logging
import math
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid._compat import quiet
from jaxfluid._files import check_size, watch, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid.checkpoint import _files, _shards, _zarr
from jaxfluid.checkpoint._process_group import ProcessGroup
from jaxfluid.checkpoint._shards import Arrays, Shards
from jaxfluid.checkpoint._writer import Writer
from jaxfluid.errors import FormatError, JaxfluidError

INDEX = "_METADATA"
FILES = (INDEX, "manifest.ocdbt", _zarr.INDEX)

_MARK = {"written_by": "jaxfluid"}
_EXTENDED_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")
# TensorStore takes a backslash for a separator, and refuses its lock suffix and broken UTF-8.
_MISREAD = re.compile(r"\\|\.__lock|[\ud800-\udfff]")
_turn = threading.Lock()


def write(folder: Path, arrays: Arrays, group: ProcessGroup) -> dict[str, _zarr.StoredArray]:
    """Makes `folder` an Orbax checkpoint of the flat dict, and returns where the bytes went."""
    arrays = _shards.hand_over(arrays, folder, group)
    tree = {name: array for name, array in arrays.items() if _supports(array)}
    with _plain_path(folder) as plain, Writer(plain, group) as writer:
        if tree:  # Orbax refuses an empty tree.
            _save(plain, tree, writer, group)
        writer.start({name: array for name, array in arrays.items() if name not in tree})
        return writer.finish()


def index_files(folder: Path) -> list[Path]:
    """The files that `write` made besides the arrays' bytes."""
    paths = [*(folder / name for name in FILES), *folder.glob(f"{_zarr.INDEX}/*")]
    return [path for path in paths if path.is_file()]


def _save(folder: Path, arrays: Arrays, writer: Writer, group: ProcessGroup) -> None:
    # Orbax needs only the shape and dtype of a sharded array, as the handler does the writing.
    tree = {
        name: np.broadcast_to(np.zeros((), a.dtype), a.shape) if isinstance(a, Shards) else a
        for name, a in arrays.items()
    }
    # The class below lives until a garbage collection, and a view that it kept would bar donation.
    waiting = dict(arrays)
    with _orbax() as ocp:

        class HashingHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
            async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
                writer.start({info.name: waiting.pop(info.name) for info in infos})
                return []  # `write` waits for the disk instead, once other threads can use Orbax.

        # A process that saves alone is its own primary. None says so too, but logs a warning.
        primary = 0 if group.size > 1 else ocp.multihost.process_index()
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=True,
            use_zarr3=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=primary),
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (np.ndarray, HashingHandler()),
                (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
            ),
        )
        with contextlib.closing(handler):
            handler.save(folder, args=ocp.args.PyTreeSave(tree, custom_metadata=_MARK))


def has_our_index(folder: Path) -> bool:
    """Tells a checkpoint of ours that lost its manifest from one that stock Orbax wrote."""
    try:
        return json.loads((folder / INDEX).read_bytes())["custom_metadata"] == _MARK
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def find(folder: Path) -> Path | None:
    """The folder of a stock Orbax pytree. Orbax's manager puts it in `default`."""
    return next((at for at in (folder, folder / "default") if (at / INDEX).is_file()), None)


@whole_version
def read(folder: Path) -> PyTree:
    """The tree of a stock Orbax checkpoint, on the host, whatever devices it was saved from."""
    from jaxfluid.checkpoint._store import check_index  # Our own format loads without TensorStore.

    watch(folder / INDEX)
    with _plain_path(folder) as plain, _orbax() as ocp:

        def restore_args(leaf: Any) -> Any:
            is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
            is_scalar = isinstance(leaf, ocp.metadata.ScalarMetadata)
            return ocp.RestoreArgs(restore_type=np.ndarray if is_array and not is_scalar else None)

        try:
            _check_keys(folder)
            # Orbax would fail with a read of each array under way, and each would print an error.
            check_index(plain)
            with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
                tree = handler.metadata(plain).tree
                stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                check_size(folder, sum(map(_claimed_bytes, jax.tree.leaves(tree))), stored)
                args = jax.tree.map(restore_args, tree)
                return handler.restore(plain, args=ocp.args.PyTreeRestore(restore_args=args))
        except JaxfluidError:
            raise
        except RecursionError:
            raise _files.too_deep(folder) from None
        except Exception as error:  # Orbax wraps TensorStore's errors in plain Exception.
            raise FormatError(
                f"Orbax cannot read its checkpoint {folder}: {error}. Use another copy of it."
            ) from error


def _check_keys(folder: Path) -> None:
    """Refuses a stock checkpoint that is too deep, or that gave two arrays one place."""
    names = set()
    for leaf in json.loads((folder / INDEX).read_bytes())["tree_metadata"].values():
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


def _supports(array: np.ndarray | Shards) -> bool:
    """One array that Orbax cannot restore would make it refuse all the others."""
    dtype = array.dtype
    standard = dtype.char in "?bBhHiIlLqQefdFD" and dtype.isbuiltin != 2
    return 0 not in array.shape and (standard or dtype.name in _EXTENDED_DTYPES)


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """`folder`, or a link to it if TensorStore would misread its name."""
    if not _MISREAD.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "checkpoint")
        link.symlink_to(folder)
        yield link


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    # Orbax logs through absl, which calls logging.basicConfig() if the root logger has no handler;
    # the user's own call would then do nothing.
    placeholder = logging.NullHandler()
    with _turn:  # Orbax numbers its operations in a global.
        logging.root.addHandler(placeholder)
        try:
            import orbax.checkpoint

            with quiet("absl"):
                yield orbax.checkpoint
        finally:
            logging.root.removeHandler(placeholder)
