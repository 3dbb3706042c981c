"""Objects in Google Cloud Storage and S3, behind as much of `pathlib.Path` as checkpoints use.

Orbax's own paths would do, but they cache listings, and so miss what TensorStore or another
process has written since. Writes that depend on an object's version go through TensorStore.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxfluid.errors import ArgumentError, JaxfluidError, StorageError

LEASE_SECONDS = 30.0
_RENEWALS = 6  # in that time
_URL = re.compile(r"(gs|s3)://?(.*)", re.DOTALL)  # Path() leaves only one of the slashes
# The clients take other characters for a query, a fragment or a pattern.
_PART = re.compile(r"(?!\.\.?$)(?!.*\.__lock)[\w.,@+=~ -]+")
_ABSENT = b"\x02"  # TensorStore's version of an object that does not exist
_lost: set["BucketPath"] = set()  # folders whose lease another process has taken


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """An object, or a prefix that stands for a folder. `str` gives its URL.

    A missing object is a `FileNotFoundError`, and any other failure a `StorageError`.
    """

    scheme: str
    parts: tuple[str, ...]  # the bucket, and then the key

    @staticmethod
    def parse(path: object) -> "BucketPath | None":
        """The place that a `gs://` or `s3://` URL names. None for anything else."""
        match = isinstance(path, str | os.PathLike) and _URL.fullmatch(os.fsdecode(path))
        return BucketPath(match[1], ()).joined(match[2].removesuffix("/")) if match else None

    def joined(self, names: str) -> "BucketPath":
        """As `/`, for names that a user gave."""
        if not all(map(_PART.fullmatch, names.split("/"))):
            raise ArgumentError(
                f"{names!r} cannot be named in a bucket. Between single slashes, use only letters, "
                "digits, spaces and the signs . , @ + = ~ _ -"
            )
        return self / names

    def __truediv__(self, names: str) -> "BucketPath":
        return BucketPath(self.scheme, (*self.parts, *filter(None, names.split("/"))))

    def __fspath__(self) -> str:
        return f"{self.scheme}://{'/'.join(self.parts)}"

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.scheme, self.parts[:-1] or self.parts)

    def resolve(self) -> "BucketPath":
        return self

    def is_relative_to(self, other: object) -> bool:
        return f"{self}/".startswith(f"{other}/")

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        return self.version() != _ABSENT

    def is_dir(self) -> bool:
        return bool(self.iterdir())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> list["BucketPath"]:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            names = client.ls(f"{self}/", detail=False)
            return [self / name for name in dict.fromkeys(map(self._below, names)) if name]
        return []

    def sizes(self) -> dict[str, int]:
        """The size of each object below, by the rest of its key."""
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            found = client.find(f"{self}/", detail=True).items()
            sizes = {self._below(key): info["size"] for key, info in found if key[-1] != "/"}
            return {name: size for name, size in sizes.items() if name}
        return {}

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        with self._client() as client, client.open(str(self), mode) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self._client() as client:
            return client.cat_file(str(self))

    def write_bytes(self, data: bytes) -> None:
        with self._store() as store:
            store.write(self.name, data).result()

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self, missing_ok: bool = True) -> None:
        with self._store() as store:
            store.write(self.name, None).result()

    def version(self) -> bytes:
        """What changes whenever the object is written or deleted."""
        if len(self.parts) == 1:
            return _ABSENT
        with self._store() as store:
            return store.read(self.name).result().stamp.generation

    def write_if(self, data: bytes, version: bytes = _ABSENT) -> bytes:
        """Writes only over `version`, in one step. Gives the new version, which is empty if not."""
        with self._store() as store:
            if new := store.write(self.name, data, if_equal=version).result().generation:
                return new
            found = store.read(self.name).result()  # A write that is sent twice refuses itself.
            return found.stamp.generation if found.value == data else b""

    def spec(self) -> dict[str, Any]:
        """TensorStore's name for this folder. For S3 it takes the settings that AWS's tools do."""
        spec = {"bucket": self.parts[0], "path": "".join(f"{part}/" for part in self.parts[1:])}
        if self.scheme == "gs":
            return spec | {"driver": os.environ.get("TENSORSTORE_GCS_BACKEND", "gcs")}
        get = os.environ.get
        settings = {
            "endpoint": get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL"),
            "aws_region": get("AWS_REGION") or get("AWS_DEFAULT_REGION"),
            # Or TensorStore logs an error for each other place that it tries.
            "aws_credentials": get("AWS_ACCESS_KEY_ID") and {"type": "environment"},
        }
        given = {key: value for key, value in settings.items() if value}
        return {**spec, **given, "driver": "s3", "use_conditional_write": True}

    def _below(self, key: str) -> str:
        start = f"{'/'.join(self.parts)}/"
        return key.removeprefix(start).rstrip("/") if key.startswith(start) else ""

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        with self._explaining():
            import fsspec

            yield fsspec.filesystem(self.scheme, use_listings_cache=False)

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        if any(map(self.is_relative_to, tuple(_lost))):
            raise StorageError(
                f"Another trainer has taken over {self.parent}, as this one did not renew its "
                f"lease for {LEASE_SECONDS:g} seconds. Let that one go on."
            )
        with self._explaining():
            bucket = _open(json.dumps(BucketPath(self.scheme, self.parts[:1]).spec()))
            yield bucket + self.parent.spec()["path"]

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, JaxfluidError):
            raise
        except ImportError as error:
            raise StorageError(
                f'{self} is in a bucket. Run pip install "jaxfluid[cloud]", or in a checkout '
                'pip install ".[cloud]".'
            ) from error
        except Exception as error:  # Each client has kinds of its own.
            raise StorageError(
                f"Cannot reach {self}: {str(error).partition(' [source locations')[0]}. Check the "
                "bucket's name, your credentials and the network."
            ) from error


@functools.cache
def _root_context() -> Any:
    import tensorstore

    return tensorstore.Context()


@functools.cache
def _open(spec: str) -> Any:
    """While a bucket stays open, TensorStore does not look for its credentials again."""
    import tensorstore

    return tensorstore.KvStore.open(json.loads(spec), context=_root_context()).result()


def tensorstore_context(settings: Any) -> Any:
    """A new context that shares the credentials, which take requests to find, with all others."""
    import tensorstore

    return tensorstore.Context(settings, _root_context())


@contextlib.contextmanager
def lease(path: BucketPath) -> Iterator[None]:
    """Holds the object `path` as a lock, or raises `BlockingIOError` if a live holder has it.

    The holder keeps rewriting it. One that has not changed in `LEASE_SECONDS` is a dead process's.
    """
    pause, done = LEASE_SECONDS / _RENEWALS, threading.Event()
    version = path.version()
    for _ in range(0 if version == _ABSENT else _RENEWALS):
        time.sleep(pause)
        if path.version() != version:
            version = _ABSENT  # which still holds if the holder has left
            break
    if not (version := path.write_if(secrets.token_bytes(), version)):
        raise BlockingIOError

    def renew() -> None:
        nonlocal version
        while version and not done.wait(pause):
            with contextlib.suppress(StorageError):
                version = path.write_if(secrets.token_bytes(), version)
        if not version:
            _lost.add(path.parent)

    (thread := threading.Thread(target=renew, name="jaxfluid-lease", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _lost.discard(path.parent)
        with contextlib.suppress(StorageError):  # It will expire.
            if version:
                path.unlink()
