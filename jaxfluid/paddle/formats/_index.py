"""Weights in several files, with an `.index.json` whose "weight_map" gives each key's file."""

import json
from pathlib import Path

from jaxfluid._files import opened, watch
from jaxfluid.errors import FormatError
from jaxfluid.paddle.formats._folder import refuse_lfs_pointer
from jaxfluid.paddle.formats._loaded import Loaded
from jaxfluid.paddle.formats._one_file import part_path, read_part

SUFFIX = ".index.json"


def files_by_key(index: Path) -> dict[str, Path]:
    refuse_lfs_pointer(index)
    with opened(index) as (file, _):
        try:
            table = json.load(file)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"Cannot read the index {index}: {error}. Copy it again.") from None
    match table:
        case {"weight_map": dict(names)} if names:
            return {key: part_path(index, name) for key, name in names.items()}
    raise FormatError(f'{index} has no "weight_map" from keys to files. Check the path.')


def read(index: Path) -> Loaded:
    """The deferred arrays in the order of the index, and then any that only the parts have."""
    files = files_by_key(index)
    paths = list(dict.fromkeys(files.values()))
    for path in paths:  # before the first is read, which may take long
        watch(path)
        if not path.is_file():
            raise FormatError(f"{index} names the part {path.name}, which is missing. Copy it too.")
    parts = {path: read_part(path) for path in paths}
    for key, path in files.items():
        if key not in parts[path].value:
            raise FormatError(
                f"{index} puts {key!r} in {path.name}, which lacks it. They were not saved "
                "together: copy the folder again."
            )
    unlisted: dict[str, Path] = {}
    for path, part in parts.items():
        for key in part.value:
            if key not in files and unlisted.setdefault(key, path) != path:
                raise FormatError(
                    f"{unlisted[key].name} and {path.name} both hold {key!r}, and {index} does "
                    "not say which counts. Add the key to it."
                )
    state, names = {}, {}
    for key, path in (files | unlisted).items():
        state[key] = parts[path].value[key]
        if key in parts[path].automatic_names:
            names[key] = parts[path].automatic_names[key]
    kinds = " and ".join(dict.fromkeys(part.format for part in parts.values()))
    has_checksums = all(part.has_checksums for part in parts.values())
    return Loaded(f"sharded {kinds}", state, names, has_checksums=has_checksums)
