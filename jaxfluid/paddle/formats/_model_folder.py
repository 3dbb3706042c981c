"""Choosing the file that stands for a model's folder: a pickle, safetensors, an index, metadata."""

import re
from pathlib import Path

from jaxfluid.errors import FormatError
from jaxfluid.paddle.formats import _distributed, _foreign, _index

_NUMBERED_PART = re.compile(r".+-\d+-of-0*([2-9]|[1-9]\d+)\.(pdparams|safetensors)")
_TRAINING_STATE = ("optimizer", "master_weights")  # which PaddleNLP saves beside the model
_TORCH_NAMES = re.compile(r"pytorch_model.*\.bin(\.index\.json)?|.+\.pth?")


def candidates(folder: Path) -> list[Path]:
    """One file for each set of weights. Safetensors come second, being often a converted copy."""
    paths = sorted(folder.glob("[!.]*"))
    indexes = [p for p in paths if p.name.endswith(_index.SUFFIX) and not _is_torch(p)]
    listed = {file for index in indexes for file in _index.files_by_key(index).values()}
    whole = [path for path in paths if path not in listed and not _is_part(path)]
    found = [path for path in whole if path.suffix == ".pdparams"]
    found += [index for index in indexes if not index.name.startswith(_TRAINING_STATE)]
    if metadata := _distributed.latest(paths):
        found.append(metadata)
    others = [p for p in whole if p.suffix == ".safetensors"]
    others = [path for path in others if not path.name.startswith(_TRAINING_STATE)]
    # A later save in one file leaves the index of an earlier one in place, and the reverse.
    found += [path for path in others if Path(f"{path}{_index.SUFFIX}") in indexes]
    if not found:
        for path in paths:
            if _is_part(path) and path not in listed:
                listing = _distributed.SUFFIX if _distributed.is_part(path) else _index.SUFFIX
                raise FormatError(
                    f"{path} is only a part of the weights, and the {listing} file that lists "
                    "them all is missing. Copy that too."
                )
    return found or others


def has_listing(folder: Path) -> bool:
    """Whether a file in `folder` lists the parts of some weights."""
    patterns = f"[!.]*{_index.SUFFIX}", f"[0-9]*{_distributed.SUFFIX}"
    return any(not _is_torch(path) for pattern in patterns for path in folder.glob(pattern))


def refuse_torch(folder: Path) -> None:
    for path in filter(_is_torch, sorted(folder.glob("[!.]*"))):
        _foreign.refuse_torch(path)


def _is_torch(path: Path) -> bool:
    return bool(_TORCH_NAMES.fullmatch(path.name)) and path.is_file()


def _is_part(path: Path) -> bool:
    return _distributed.is_part(path) or bool(_NUMBERED_PART.fullmatch(path.name))
