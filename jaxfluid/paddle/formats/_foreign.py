"""Naming the files that people take for weights of Paddle's: PyTorch's, and archives."""

from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from jaxfluid._files import opened
from jaxfluid.errors import FormatError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # pickled first, before version 1.6
# By the offset and the bytes that mark each.
_ARCHIVES = {
    (257, b"ustar"): "a tar",
    (0, b"\x1f\x8b"): "a gzip",
    (0, b"BZh"): "a bzip2",
    (0, b"\xfd7zXZ\0"): "an xz",
    (0, b"\x28\xb5\x2f\xfd"): "a Zstandard",
    (0, b"7z\xbc\xaf\x27\x1c"): "a 7z",
    (0, b"Rar!\x1a\7"): "a RAR",
}


def refuse_torch(path: Path) -> NoReturn:
    raise FormatError(
        f"{path} is a PyTorch file, which jaxfluid does not read. In PyTorch, save its state dict "
        "with safetensors.torch.save_file, and open that. A Linear's weight then needs transposing."
    )


def refuse_torch_pickle(path: Path, start: bytes) -> None:
    if _TORCH_MAGIC in start[:32]:
        refuse_torch(path)


def refuse_other_zip(path: Path, entries: Collection[str]) -> None:
    """Refuses a zip with these entries, unless it is an .npz."""
    if any(entry.partition("/")[2] == "data.pkl" for entry in entries):
        refuse_torch(path)
    if others := [entry for entry in entries if not entry.endswith(".npy")]:
        _refuse_archive(path, f"a zip archive, with entries such as {others[0]!r}")


def refuse_archive(path: Path) -> None:
    with opened(path) as (file, _):
        start = file.read(512)
    for (offset, magic), kind in _ARCHIVES.items():
        if start.startswith(magic, offset):
            _refuse_archive(path, f"{kind} archive")


def _refuse_archive(path: Path, kind: str) -> NoReturn:
    raise FormatError(f"{path} is {kind}. Unpack it, and open the file or folder that it holds.")
