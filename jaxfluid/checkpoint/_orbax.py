"""Calling Orbax, and reading arrays through its type handlers, whoever wrote them."""

import asyncio
import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import _compat
from jaxfluid._buckets import BucketPath, tensorstore_context
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _chunks, _files
from jaxfluid.checkpoint._arrays import Target
from jaxfluid.checkpoint._chunks import StoredArray
from jaxfluid.errors import JaxfluidError, StorageError

INDEX = "_METADATA"
STEP_INDEX = "_CHECKPOINT_METADATA"
FINISHED = "commit_success.txt"  # without which Orbax takes a folder in a bucket for unfinished
ITEM = "default"  # the subfolder in which Orbax's manager looks for a step's tree
MARK = {"written_by": "jaxfluid"}

# TensorStore takes a backslash for a separator, and refuses its lock suffix and broken UTF-8.
# Orbax takes some folders on the disk for buckets.
_MISREAD = re.compile(r"\\|\.__lock|[\ud800-\udfff]|gs:/|^/(gs|s3|az|hf)/")


@contextlib.contextmanager
def opening(folder: Location) -> Iterator[tuple[Any, Any]]:
    """The module `orbax.checkpoint`, made to log nothing, and its path for `folder`."""
    with contextlib.ExitStack() as stack:
        # Orbax logs through absl, which calls logging.basicConfig() if the root logger has no
        # handler; the user's own call would then do nothing.
        logging.root.addHandler(placeholder := logging.NullHandler())
        stack.callback(logging.root.removeHandler, placeholder)
        stack.enter_context(_compat.quiet("absl"))
        import orbax.checkpoint
        from etils import epath

        if isinstance(folder, Path) and _MISREAD.search(str(folder)):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
            link.symlink_to(folder)
            folder = link
        stack.enter_context(_compat.adapting_orbax(path := epath.Path(folder), _s3_spec))
        yield orbax.checkpoint, path


def _s3_spec(url: str) -> dict[str, Any]:
    return BucketPath("s3", tuple(url.removeprefix("s3://").split("/"))).spec()


def is_marked(index: Location) -> bool:
    """Tells an `INDEX` or a `STEP_INDEX` of ours from one that stock Orbax wrote."""
    try:
        return json.loads(index.read_bytes())["custom_metadata"] == MARK
    except StorageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def deserialize(folder: Location, targets: Mapping[str, Any], **layout: Any) -> list[Any]:
    """Each named leaf as its `Target` says, or as the Python type that stands in place of one.

    `layout` has arguments of Orbax's `ParamInfo`.
    """
    with opening(folder) as (ocp, path):
        handlers = ocp.type_handlers
        context = tensorstore_context(handlers.get_ts_context().spec)

        async def read(name: str, target: Any) -> Any:
            info = handlers.ParamInfo(
                name=name, parent_dir=path, path=path, ts_context=context, **layout
            )
            if isinstance(target, jax.ShapeDtypeStruct):
                options = {"sharding": target.sharding, "dtype": target.dtype, "strict": False}
                args = ocp.ArrayRestoreArgs(global_shape=target.shape, **options)
                return (await handlers.ArrayHandler().deserialize([info], [args]))[0]
            handler = handlers.get_type_handler(target) if target else handlers.NumpyHandler()
            return (await handler.deserialize([info], [ocp.RestoreArgs()]))[0]

        async def read_all() -> list[Any]:
            with jax.enable_x64():  # The caller has seen to it that JAX takes these dtypes.
                # A read that outlived a failure would print errors of its own.
                reads = (read(*pair) for pair in targets.items())
                return await asyncio.gather(*reads, return_exceptions=True)

        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop already.
            results = thread.submit(asyncio.run, read_all()).result()
    if failure := next((x for x in results if isinstance(x, BaseException)), None):
        raise failure
    return results


class Reader:
    """An `_arrays.Reader` of format 2. `sizes` are those of the files that are there."""

    def __init__(
        self, folder: Location, arrays: Mapping[str, StoredArray], sizes: Mapping[str, int]
    ) -> None:
        self._folder, self._arrays, self._sizes = folder, arrays, sizes

    def check_files(self, name: str) -> None:
        stored = self._arrays[name]
        for file in stored.files(name)[:-1]:
            _files.check_size(self._folder / file, stored.chunk_bytes, self._sizes.get(file))

    def verify(self, name: str) -> None:
        self._check_header(name)
        self._check(name, _chunks.bounds_of((), self._arrays[name].zarr_shape), None)

    def read(self, targets: Mapping[str, Target]) -> list[Any]:
        arrays = {name: self._arrays[name] for name in targets}
        wanted = {n: None if a.is_raw else targets[n] for n, a in arrays.items() if a.nbytes}
        _files.for_files(self._folder, self._check_header, wanted)
        try:
            found = dict(
                zip(
                    wanted,
                    deserialize(self._folder, wanted, is_ocdbt_checkpoint=False),
                    strict=True,
                )
            )
        except JaxfluidError:
            raise
        except Exception as error:  # Orbax wraps TensorStore's errors in plain Exception.
            for name in wanted:
                self.verify(name)
            raise StorageError(f"Cannot read {self._folder}: {error}. Try again.") from error
        for name, array in found.items():
            if isinstance(array, jax.Array):
                for bounds, data in _chunks.distinct_shards(array, written=False):
                    self._check(name, bounds, data)
            else:
                self._check(name, _chunks.bounds_of((), array.shape), array)
                found[name] = arrays[name].from_orbax(array)
        return [found[n] if n in found else np.zeros(a.shape, a.dtype) for n, a in arrays.items()]

    def _check_header(self, name: str) -> None:
        """Orbax allocates what the header says, so that must be what the manifest does."""
        if not (stored := self._arrays[name]).nbytes:
            return
        data = _files.read(path := self._folder / name / _chunks.HEADER)
        _files.check(path, stored.header, _files.checksum(data))
        header = json.loads(data)
        found = header.get("shape"), header.get("chunks"), header.get("compressor")
        if found != ([*stored.zarr_shape], [*stored.chunk_shape], None):
            raise _files.damaged(path, "does not describe the array of the manifest")

    def _check(self, name: str, bounds: _chunks.Bounds, data: Any) -> None:
        stored, folder = self._arrays[name], self._folder / name
        for number, (file, actual) in stored.hash_part(folder, bounds, data).items():
            _files.check(folder / file, stored.checksums[number], actual)
