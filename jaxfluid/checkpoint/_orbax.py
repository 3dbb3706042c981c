"""Every call into Orbax: indexing our arrays, and reading checkpoints that are not ours."""

import contextlib
import json
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid.checkpoint import _ocdbt, _zarr
from jaxfluid.errors import FormatError

INDEX = "_METADATA"
FILES = (INDEX, _ocdbt.MANIFEST, _ocdbt.LEAF)

_MARK = {"written_by": "jaxfluid"}
_EXTENDED_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")
_turn = threading.Lock()


def write_index(folder: Path, arrays: Mapping[str, _zarr.StoredArray]) -> None:
    """Makes `folder`, which has the arrays' bytes, an Orbax checkpoint of a flat dict of them."""
    tree = {name: np.zeros(()) for name, array in arrays.items() if _supports(array)}
    if not tree:  # Orbax refuses an empty tree.
        return
    _ocdbt.write(folder, dict(e for name in tree for e in _zarr.store_entries(name, arrays[name])))
    with _orbax() as ocp:

        class AlreadyWritten(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
            async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
                return []

        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=True,
            use_zarr3=False,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (np.ndarray, AlreadyWritten()),
                (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
            ),
        )
        with contextlib.closing(handler):
            handler.save(folder, args=ocp.args.PyTreeSave(tree, custom_metadata=_MARK))


def has_our_index(folder: Path) -> bool:
    """Tells a checkpoint of ours that lost its manifest from one that stock Orbax wrote."""
    try:
        return json.loads((folder / INDEX).read_bytes())["custom_metadata"] == _MARK
    except (OSError, ValueError, KeyError, TypeError):
        return False


def find(folder: Path) -> Path | None:
    """The folder of a stock Orbax pytree. Orbax's manager puts it in `default`."""
    return next((at for at in (folder, folder / "default") if (at / INDEX).is_file()), None)


def read(folder: Path) -> Any:
    """The tree of a stock Orbax checkpoint, on the host, whatever devices it was saved from."""
    with _orbax() as ocp:

        def restore_args(leaf: Any) -> Any:
            is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
            is_scalar = isinstance(leaf, ocp.metadata.ScalarMetadata)
            return ocp.RestoreArgs(restore_type=np.ndarray if is_array and not is_scalar else None)

        try:
            with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
                args = jax.tree.map(restore_args, handler.metadata(folder).tree)
                return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=args))
        except Exception as error:  # Orbax wraps TensorStore's errors in plain Exception.
            raise FormatError(
                f"Orbax cannot read its checkpoint {folder}: {error}. Use another copy of it."
            ) from error


def _supports(array: _zarr.StoredArray) -> bool:
    """One array that Orbax cannot restore would make it refuse all the others."""
    dtype = array.dtype
    standard = dtype.char in "?bBhHiIlLqQefdFD" and dtype.isbuiltin != 2
    return 0 not in array.shape and (standard or dtype.name in _EXTENDED_DTYPES)


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    # Orbax logs through absl, which calls logging.basicConfig() if the root logger has no handler;
    # the user's own call would then do nothing.
    placeholder = logging.NullHandler()
    with _turn:  # Orbax numbers its operations in a global.
        logging.root.addHandler(placeholder)
        try:
            import orbax.checkpoint

            yield orbax.checkpoint
        finally:
            logging.root.removeHandler(placeholder)
