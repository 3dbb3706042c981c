"""The commit protocol for all that jaxfluid saves: after any crash, the old or the new is whole.

New contents are written to a hidden sibling, flushed to the disk, and swapped in. `replace_file`
does that for a file, `replace_directory` for a folder, and `FileSet` for several files among
others. Writers of one path take turns, and each clears what a killed one left behind. Readers need
no lock: `locate` says where the whole version is.

A writer that must spare other people's files signs its own. Paddle's formats have no room for a
mark, and Paddle fails on a stray file in a folder, so the signature is the last six digits of the
modification time in nanoseconds. It moves with the file, and any edit removes it.
"""

import contextlib
import ctypes
import dataclasses
import errno
import fcntl
import filecmp
import os
import re
import secrets
import shutil
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidError, StorageError

PathLike = str | os.PathLike[str]

_LEFTOVER = re.compile(r"\.(.+)\.jaxfluid-(?:lock|previous|[0-9a-f]{8})", re.DOTALL)
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SYNC_THREADS = 16
_NS_PER_MS = 10**6


def local_path(path: PathLike) -> Path:
    """Makes `path` absolute, with `~` expanded and links followed. URLs are refused."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"The path must be a string or a Path, not {type(path).__name__}. "
            "Check the order of the arguments."
        )
    text = os.fsdecode(path)
    # Path() turns "gs://bucket" into "gs:/bucket", so one slash is enough to mean a URL.
    if not text or "\0" in text or re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", text):
        raise ArgumentError(
            f"{text!r} is not a local path. Name a place on a mounted disk. "
            "Only checkpoints and exports can be in a bucket, as gs:// or s3://."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111 (keeps "~unknown")


def locate(path: PathLike) -> Path:
    """Where to read `path`: itself, or its old copy if a writer died between two renames."""
    path = local_path(path)
    previous = _sibling(path, "previous")
    return previous if not os.path.lexists(path) and os.path.lexists(previous) else path


def children(directory: Path) -> list[Path]:
    """The paths in `directory` that `locate` finds, without the hidden files of writers."""
    paths = {directory / _owner(child.name) for child in directory.iterdir()}
    return sorted(path for path in paths if os.path.lexists(locate(path)))


@contextlib.contextmanager
def replace_file(
    path: PathLike, *, writer: str | None = None, overwrite: bool = False
) -> Iterator[Path]:
    """Yields a path to write to, which replaces the file `path` if the block ends normally.

    A `writer` signs the file and, without `overwrite`, replaces only one that passes `check_own`.
    """
    path = local_path(path)
    with _writing_file(path) as staging:
        yield staging
        if writer is not None and not overwrite:
            check_own(path, writer, staging)
        _seal(staging, path, writer)
        _swap(staging, path)


@contextlib.contextmanager
def replace_directory(path: PathLike, *, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `path` if the block ends normally.

    Args:
        path: The folder to create or replace. Missing parents are created.
        check: Called with an existing folder, before the block and again before the swap. It
            raises if the folder holds something that must not be destroyed.
    """
    path = local_path(path)
    with _writing(path) as staging:
        _check_directory(path, check)
        staging.mkdir()
        yield staging
        _sync_tree(staging)
        _check_directory(path, check)
        _keep_mode(path, staging)
        if not path.exists():
            staging.rename(path)
        elif not _exchange(staging, path):
            path.rename(_sibling(path, "previous"))
            staging.rename(path)
        _sync(path.parent)


@dataclasses.dataclass(frozen=True)
class FileSet:
    """Files that are replaced together, in a folder that may hold other people's too.

    Several renames are not one atomic step. So the first file goes before any other changes and
    returns after them, and while it is missing, readers take the whole old set from a copy.

    Attributes:
        kind: What the files make up, such as "tree". It names the hidden copy and the lock.
        names: The files. Every version has the first, and may lack the others.
        writer: Signs them.
    """

    kind: str
    names: tuple[str, ...]
    writer: str

    def locate(self, path: Path) -> Path:
        """Where to read `path`: itself, or its old copy while a save is between its renames."""
        is_aside = path.name in self.names and self._is_torn(path.parent)
        return self._previous(path.parent) / path.name if is_aside else path

    def save_died(self, path: Path) -> bool:
        """Whether a save of `path` stopped between its renames, as opposed to being there now."""
        return self.locate(path) != path and not _is_locked(self._whole(path.parent))

    @contextlib.contextmanager
    def stage(
        self, folder: Path, contents: Mapping[str, Callable[[BinaryIO], object]], *, overwrite: bool
    ) -> Iterator[Callable[[], None]]:
        """Writes a new version aside, and yields the function that swaps it in.

        A refusal or a full disk shows before the block, while the old version is untouched.

        Args:
            folder: Holds the files. Saves to one folder take turns, for the whole block.
            contents: For each file, a function that writes it. Those of `names` that it lacks are
                deleted. Any that are not among `names` are swapped in after the set.
            overwrite: Also replaces and deletes files that fail `check_own`.
        """
        first = self.names[0]
        dropped = [folder / name for name in self.names if name not in contents]
        with _writing(self._whole(folder)), contextlib.ExitStack() as stack:
            staged = {}
            for name, write in contents.items():
                path = local_path(folder / name)
                staging = stack.enter_context(_writing_file(path))
                with staging.open("wb") as file:
                    write(file)
                if not overwrite:
                    check_own(folder / name, self.writer, staging)
                _seal(staging, path, self.writer)
                staged[name] = staging, path
            for path in () if overwrite else dropped:
                check_own(path, self.writer)

            def commit() -> None:
                for path in (staged[first][1], *dropped):
                    path.unlink(missing_ok=True)
                for name in sorted(staged, key=lambda n: (n not in self.names, n == first)):
                    _swap(*staged[name])

            self._keep_previous(folder)
            try:
                yield commit
            finally:
                if not self._is_torn(folder):
                    remove_directory(self._previous(folder), check=self._check_copy)

    def _whole(self, folder: Path) -> Path:
        return folder / f"whole-{self.kind}"

    def _previous(self, folder: Path) -> Path:
        return folder / f".previous-{self.kind}"

    def _is_torn(self, folder: Path) -> bool:
        first, copy = folder / self.names[0], self._previous(folder) / self.names[0]
        return not os.path.exists(first) and os.path.exists(copy)  # noqa: PTH110 (never raises)

    def _keep_previous(self, folder: Path) -> None:
        if not (folder / self.names[0]).exists():  # no version yet, or its copy is there already
            return
        with replace_directory(self._previous(folder), check=self._check_copy) as copy:
            for name in self.names:
                if (old := local_path(folder / name)).exists():
                    try:
                        (copy / name).hardlink_to(old)
                    except OSError:
                        shutil.copyfile(old, copy / name)

    def _check_copy(self, copy: Path) -> None:
        if strays := {path.name for path in copy.iterdir()}.difference(self.names):
            raise StorageError(
                f"{copy} holds {min(strays)}, which is no {self.kind} file. Move it away."
            )


def remove_directory(path: PathLike, *, check: Callable[[Path], None]) -> None:
    """Deletes a folder that passes `check`. A crash leaves it whole or gone, never in part."""
    path = local_path(path)
    with _writing(path) as trash:
        if path.exists():
            _check_directory(path, check)
            path.rename(trash)
            _sync(path.parent)


def move(path: Path, target: Path) -> None:
    """Renames a file or folder within a disk. The parent of `target` is created if need be."""
    with _writing(path):
        _make_directory(target.parent)
        path.rename(target)
        _sync(target.parent)
        _sync(path.parent)


def clean(directory: Path) -> None:
    """Clears what killed writers left in `directory`, and leaves live writers alone."""
    names = {_owner(c.name) for c in directory.iterdir() if _LEFTOVER.fullmatch(c.name)}
    for name in names:
        with contextlib.suppress(BlockingIOError), lock(directory / name, wait=False):
            _tidy(directory / name)


@contextlib.contextmanager
def explaining_failure(path: PathLike) -> Iterator[None]:
    """Turns an `OSError` in the block into a `StorageError` about writing `path`."""
    try:
        yield
    except JaxfluidError:
        raise
    except OSError as error:
        failure = StorageError(
            f"Cannot write {path}: {error.strerror or error}. Nothing saved earlier is damaged. "
            "Check the free space and the permissions, or use another path."
        )
        failure.errno = error.errno
        raise failure from error


# Signatures


def sign(path: Path, writer: str) -> None:
    """Marks a finished file as the work of `writer`."""
    status = path.stat()
    with contextlib.suppress(OSError):  # Unsigned, it is only spared the next time.
        os.utime(path, ns=(status.st_atime_ns, _signed_time(status, writer)))


def is_signed(path: Path, writer: str) -> bool:
    """Whether `path` is a file that `writer` signed and that nobody has changed since."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_mtime_ns == _signed_time(status, writer)


def check_own(path: Path, writer: str, new: Path | None = None) -> None:
    """Refuses the loss of `path`, unless it is absent, empty, signed, or the same as `new`."""
    with explaining_failure(path):
        if not os.path.lexists(path) or is_signed(path, writer):
            return
        if path.is_file() and not path.stat().st_size:
            return
        if new and path.is_file() and new.is_file() and filecmp.cmp(path, new, shallow=False):
            return
    raise StorageError(
        f"{path} would be lost: it was not written by {writer}, or has been edited or copied "
        "since. Move it away, use another path, or pass overwrite=True (--force)."
    )


def _signed_time(status: os.stat_result, writer: str) -> int:
    milliseconds = status.st_mtime_ns // _NS_PER_MS
    digest = zlib.crc32(os.fsencode(f"{writer} {status.st_size} {milliseconds}"))
    # Odd, so that the round times of a coarse clock never pass for a signature.
    return milliseconds * _NS_PER_MS + (digest % _NS_PER_MS | 1)


# Locks


@contextlib.contextmanager
def lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds the lock of `path`, which the kernel drops when its holder dies, so it is never stale.

    Without `wait`, a lock that is held is a `BlockingIOError`. Unlike the `filelock` package, this
    removes its file, which would be a stray one in a folder that Paddle reads.
    """
    name = _sibling(path, "lock")
    while True:
        with name.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                # Some cluster file systems have no locks; one writer is still safe there.
                if error.errno not in {*_UNSUPPORTED, errno.ENOLCK}:
                    raise
            try:
                held = os.path.samestat(os.fstat(file.fileno()), name.stat())
            except FileNotFoundError:
                held = False
            if not held:  # The last holder removed the file while we waited on it.
                continue
            try:
                yield
            finally:
                name.unlink(missing_ok=True)
            return


def _is_locked(path: Path) -> bool:
    """Whether a live writer holds the lock of `path`."""
    try:
        with _sibling(path, "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


# The steps of a commit


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Holds the lock of `path` and yields an unused sibling, which is removed afterwards."""
    with explaining_failure(path):
        _make_directory(path.parent)
        with lock(path):
            _tidy(path)
            staging = _sibling(path, secrets.token_hex(4))
            try:
                yield staging
            finally:
                # The next writer tries again, and an error here would hide the real outcome.
                with contextlib.suppress(OSError):
                    _discard(path, [staging])


@contextlib.contextmanager
def _writing_file(path: Path) -> Iterator[Path]:
    with _writing(path) as staging:
        if path.is_dir():
            raise StorageError(f"Cannot write the file {path}: it is a folder. Use another path.")
        yield staging


def _seal(staging: Path, path: Path, writer: str | None) -> None:
    """Makes a written file ready to take the place of `path`."""
    if writer is not None:
        sign(staging, writer)
    _sync(staging)
    _keep_mode(path, staging)


def _swap(staging: Path, path: Path) -> None:
    staging.replace(path)
    _sync(path.parent)


def _sibling(path: Path, role: str) -> Path:
    return path.parent / f".{path.name}.jaxfluid-{role}"


def _owner(name: str) -> str:
    match = _LEFTOVER.fullmatch(name)
    return match[1] if match else name


def _tidy(path: Path) -> None:
    # Plain strings, since a run's folder may hold thousands of checkpoints.
    start = _sibling(path, "").name
    names = [name for name in os.listdir(path.parent) if name.startswith(start)]  # noqa: PTH208
    leftovers = {path.parent / name for name in names if _owner(name) == path.name}
    _discard(path, leftovers - {_sibling(path, "lock")})


def _discard(path: Path, leftovers: Iterable[Path]) -> None:
    """Deletes `leftovers` and the old copy of `path`, which is put back if `path` is gone."""
    previous = _sibling(path, "previous")
    if previous.exists() and not path.exists():
        previous.rename(path)
    for child in (*leftovers, previous):
        if os.path.lexists(child):
            # Renamed first, so that nobody takes a half-deleted folder for a whole one.
            trash = child.rename(_sibling(path, secrets.token_hex(4)))
            if trash.is_dir():
                shutil.rmtree(trash, ignore_errors=True)
            else:
                trash.unlink()


def _check_directory(path: Path, check: Callable[[Path], None]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise StorageError(f"Cannot replace {path}: it is a file, not a folder. Use another path.")
    if path.samefile(os.curdir):
        raise StorageError(f"Cannot replace {path}: it is the current folder. Use a subfolder.")
    check(path)


def _make_directory(path: Path) -> None:
    if not path.exists():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _keep_mode(path: Path, staging: Path) -> None:
    # Absent, or on a file system without modes: the default will do.
    with contextlib.suppress(OSError):
        staging.chmod(stat.S_IMODE(path.stat().st_mode))


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    # A failure changes nothing, and if its cause is real the plain renames will report it.
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _sync(path: PathLike) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and stat.S_ISDIR(os.fstat(descriptor).st_mode):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's cache.
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _sync_tree(root: Path) -> None:
    paths = [f"{at}/{name}" for at, folders, files in os.walk(root) for name in files + folders]

    def sync_share(start: int) -> None:
        for path in paths[start::_SYNC_THREADS]:
            _sync(path)

    # Flushes that wait together share one journal commit.
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(sync_share, range(min(_SYNC_THREADS, len(paths)))))
    _sync(root)
