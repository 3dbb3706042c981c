"""The commit protocol in a bucket, which has no rename and no lock.

A save writes its arrays to a new subfolder, its generation, and then replaces one object: the
manifest, which names that generation. It does so only if the manifest is still the one that it
found before it wrote anything. So a commit bars every save that is under way, and whatever was in
the folder before the commit can safely be deleted after it.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from jaxfluid._buckets import BucketPath
from jaxfluid._storage import Location
from jaxfluid.checkpoint import _files, _manifest
from jaxfluid.checkpoint._orbax import FINISHED, ITEM, STEP_INDEX
from jaxfluid.errors import JaxfluidError, StorageError

CLAIM = "jaxfluid-generation"
NAME = re.compile(rf"{ITEM}|generation-[0-9a-f]{{16}}")
SHARED = (STEP_INDEX, FINISHED)  # Every generation writes the same bytes to these.
_LAST = (_manifest.NAME, FINISHED)  # The second shows that a missing manifest was lost.


class Draft(NamedTuple):
    """A checkpoint that is being written: its arrays go to `root / subfolder`."""

    root: Location
    subfolder: str
    commit: Callable[[bytes, Collection[str]], object]  # takes the manifest, and the other files


class Overtaken(StorageError):
    """Another save to the same path has committed first."""


@contextlib.contextmanager
def drafting(path: BucketPath, check: Callable[[Location], None]) -> Iterator[Draft]:
    """`check` raises if the folder holds something that must not be destroyed."""
    manifest = path / _manifest.NAME
    before, may_be_committed = manifest.version(), False
    if path.is_file():
        raise StorageError(f"Cannot replace {path}: it is a file, not a folder. Use another path.")
    if is_used := path.is_dir():
        check(path)
    # The first generation has the name that Orbax's manager looks for.
    is_first = not is_used and (path / ITEM / CLAIM).write_if(secrets.token_bytes())
    name = ITEM if is_first else f"generation-{secrets.token_hex(8)}"

    def commit(data: bytes, files: Collection[str]) -> None:
        nonlocal may_be_committed
        (path / name / FINISHED).touch()
        check(path)
        found = path.sizes()
        if lost := set(files) - found.keys():
            raise StorageError(f"Cannot write {path}: {min(lost)} was deleted meanwhile.")
        may_be_committed = True
        if not (may_be_committed := bool(manifest.write_if(data, before))):
            raise StorageError
        spared = (_manifest.NAME, *SHARED)
        with contextlib.suppress(StorageError):  # The next save tries again.
            (path / FINISHED).touch()
            _delete(path, (n for n in found if n not in spared and not n.startswith(f"{name}/")))

    try:
        yield Draft(path, name, commit)
    except BaseException as error:
        if may_be_committed:
            raise
        with contextlib.suppress(JaxfluidError):
            _delete(path / name, (path / name).sizes())
        if isinstance(error, JaxfluidError | OSError) and manifest.version() != before:
            raise Overtaken(
                f"Another job saved to {path} during this save, and its checkpoint stays. Give "
                "each job a path of its own."
            ) from error
        raise


def remove(path: BucketPath) -> None:
    """A crash leaves the checkpoint whole, or only objects that a save there clears."""
    files = path.sizes()
    for name in reversed(_LAST):
        (path / name).unlink()
    _delete(path, files.keys() - _LAST)


def move(path: BucketPath, target: BucketPath) -> None:
    """Copies an object or a checkpoint, with the manifest last, and then deletes it."""
    if path.is_file():
        target.write_bytes(path.read_bytes())
        return path.unlink()
    names = path.sizes().keys()
    for some in (_claims(names), names - _LAST, *(names & {name} for name in _LAST)):
        _files.in_threads(lambda name: (target / name).write_bytes(_files.read(path / name)), some)
    remove(path)


def _claims(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.endswith(CLAIM)}


def _delete(folder: BucketPath, names: Iterable[str]) -> None:
    names = set(names)
    for some in (names - _claims(names), _claims(names)):  # A claim shows whose the rest is.
        _files.in_threads(lambda name: (folder / name).unlink(), some)
