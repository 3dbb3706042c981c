"""Every call into TensorStore, for the key-value database (OCDBT) that Orbax reads.

TensorStore holds a transaction in memory, and rewrites a database's index at each commit. So each
few MiB are committed to a throwaway database, and one last transaction refers to all their files,
which is how Orbax itself merges the work of several processes.
"""

import contextlib
import os
import re
import urllib.parse
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorstore as ts

from jaxfluid.checkpoint._zarr import INDEX, SCRATCH


class Part(NamedTuple):
    """Values that are written but not yet indexed, with their file and their offsets in it."""

    database: Any
    file: str
    offsets: dict[str, int]


class Store:
    """A new database in `folder`. Nothing is flushed to the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._context = ts.Context({"file_io_sync": False, "file_io_locking": {"mode": "none"}})
        self._base = {"driver": "file", "path": f"{folder}/"}

    def write(self, prefix: str, values: Iterable[tuple[str, bytes]]) -> Part:
        """Writes the values end to end in a file whose name starts with `prefix`. Thread-safe."""
        with _as_os_errors():
            database, manifest = self._commit(prefix, values, max_inline_value_bytes=0)
            root = ts.ocdbt.dump(self._open(manifest)).result()["versions"][-1]["root"]
            leaf = ts.ocdbt.dump(self._open(self._base), root["location"]).result()
        offsets = {}
        for entry in leaf["entries"]:
            *_, file, offset, _ = entry["indirect_value"].split(":")
            offsets[entry["key"].decode()] = int(offset)
        return Part(database, urllib.parse.unquote(file), offsets)

    def publish(self, parts: Iterable[Part], rank: int) -> None:
        """Indexes the `parts` of process `rank` on the disk, where the one that finishes looks."""
        with _as_os_errors():
            _merge([part.database for part in parts], self._published(rank))

    def finish(
        self, parts: Iterable[Part], headers: Mapping[str, bytes], ranks: Iterable[int]
    ) -> None:
        """Indexes `parts`, what `ranks` published, and the short `headers`, which it holds."""
        with _as_os_errors():
            sources = [self._commit(f"{SCRATCH}/", headers.items())[0]]
            sources += [part.database for part in parts]
            sources += [self._published(rank) for rank in ranks]
            _merge(sources, self._database(f"{INDEX}/", f"{INDEX}/"))

    def _published(self, rank: int) -> Any:
        manifest = {"driver": "file", "path": f"{self._folder}/{SCRATCH}/process-{rank}/"}
        return self._database(f"{SCRATCH}/", f"{SCRATCH}/", manifest=manifest)

    def _commit(
        self, prefix: str, values: Iterable[tuple[str, bytes]], **config: int
    ) -> tuple[Any, dict[str, str]]:
        manifest = {"driver": "memory", "path": f"{uuid.uuid4().hex}/"}
        # With no limit on the size of a node, the root lists every key.
        config = {"max_decoded_node_bytes": 0, "max_inline_value_bytes": 1 << 20, **config}
        database = self._database(prefix, f"{SCRATCH}/", manifest=manifest, config=config)
        with ts.Transaction(atomic=True) as transaction:
            target = database.with_transaction(transaction)
            for key, value in values:
                target[key] = value
                del value  # TensorStore has its own copy.
        return database, manifest

    def _database(self, values: str, nodes: str, **options: Any) -> Any:
        prefixes = {
            "value_data_prefix": values,
            "btree_node_data_prefix": nodes,
            "version_tree_node_data_prefix": nodes,
        }
        return self._open({"driver": "ocdbt", "base": self._base, **prefixes, **options})

    def _open(self, spec: Mapping[str, Any]) -> Any:
        return ts.KvStore.open(spec, context=self._context).result()


def check_index(folder: Path) -> None:
    """Walks the index of the database in `folder`, if any. Damage to it is a `ValueError`."""
    base = {"driver": "file", "path": f"{folder}/"}
    ts.KvStore.open({"driver": "ocdbt", "base": base}).result().list().result()


def _merge(sources: list[Any], database: Any) -> None:
    with ts.Transaction(atomic=True) as transaction:
        target = database.with_transaction(transaction)
        for copied in [source.experimental_copy_range_to(target) for source in sources]:
            copied.result()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """TensorStore reports a full disk as a ValueError, with the number in its text."""
    try:
        yield
    except ValueError as error:
        if match := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise OSError(str(error)) from error
