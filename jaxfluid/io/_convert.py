"""Converting weights between formats, with every dtype and bit kept, and programs to ONNX."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from jaxfluid import _atomic, _storage, checkpoint, paddle
from jaxfluid._files import watched_files, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, StorageError
from jaxfluid.io._load import (
    PROGRAM_VERSION_KEY,
    Contents,
    Kind,
    classify,
    named_leaves,
    read_contents,
)
from jaxfluid.io._persistables import as_persistables
from jaxfluid.io._programs import load_program, onnx_converter
from jaxfluid.paddle.formats import FILE_FORMATS, find_program, renamed
from jaxfluid.training import TrainState

_WRITERS: dict[str, Callable[[Mapping[str, object], Path], None]] = {
    "uncombined": functools.partial(paddle.save_params, overwrite=True),
    "pdparams": functools.partial(paddle.save, overwrite=True),
    "pdiparams": functools.partial(paddle.save, overwrite=True),
    **{suffix: file_format.write for suffix, file_format in FILE_FORMATS.items()},
}
_FORMATS = ("jaxfluid", *_WRITERS, "onnx")
_SUFFIXES = ("pdparams", "pdiparams", *FILE_FORMATS)
# A name that promises one of these is not given to a checkpoint's folder unasked.
_OTHER_SUFFIXES = ("bin", "h5", "json", "npy", "pdmodel", "pdopt", "pkl", "pt", "pth")


def convert(
    source: _atomic.PathLike,
    destination: _atomic.PathLike,
    *,
    overwrite: bool = False,
    to: str | None = None,
    names: Collection[str] | None = None,
) -> str:
    """Writes what `source` holds to `destination`, atomically, and returns the format written.

    A jaxfluid checkpoint takes the whole tree. The other formats take a flat dict of arrays: the
    weights of a `TrainState` or of persistables, or else all leaves, with their keys joined by
    dots. A `JaxfluidWarning` names what is left out; a value that would change is refused.

    It holds only a few arrays at a time, unless the source is a pickle, and starts no accelerator.

    ONNX is different: it takes a program of Paddle's, which it loads and runs as `jf.save_program`
    does.

    Args:
        source: Anything that `jf.load` opens.
        destination: Its suffix tells the format; with none, it becomes a jaxfluid checkpoint.
        overwrite: Replaces what is at `destination`. Without this, that may only be an
            unchanged earlier conversion of the same source.
        to: The format, whatever the name: `"jaxfluid"`, `"uncombined"`, `"pdparams"`,
            `"pdiparams"`, `"safetensors"`, `"npz"` or `"onnx"`.
        names: For a combined Paddle file with no program beside it, its variables' names.
    """
    to = _format(Path(destination), to)
    target = _storage.location(destination) if to == "jaxfluid" else _atomic.local_path(destination)
    _check_apart(origin := _storage.location(source), target)
    writer = f"a conversion of {origin}"
    if to == "onnx":
        _write_onnx(source, _atomic.local_path(destination), names, writer, overwrite)
        return to
    contents = read_contents(source, names)
    for file in contents.files:  # which a prefix or a folder may have stood for
        _check_apart(file, target)
    if not overwrite:
        if not isinstance(target, Path) and checkpoint.is_checkpoint(target):
            raise StorageError(
                f"{target} would be lost. Use another path, or pass overwrite=True (--force)."
            )
        for file in _files_of(target):
            _atomic.check_own(file, writer)
    left_out = ["Paddle's table of automatic names"] if contents.automatic_names else []
    if to == "jaxfluid" and checkpoint.is_checkpoint(source):
        checkpoint.copy(source, target)
    elif to == "jaxfluid":
        checkpoint.save_with_attachment(contents.value, None, target, metadata=None, any_kind=True)
    else:
        weights, rest = _weights(contents)
        flat = _flat(weights)
        if to == "pdiparams":  # whose order a program takes from the automatic names
            flat = renamed(flat, contents.automatic_names)
        _WRITERS[to](flat, Path(destination))
        left_out += rest + ["the names (a combined file has none)"] * (to == "pdiparams")
    for file in _files_of(target):
        if not file.is_symlink():
            _atomic.sign(file, writer)
    if left_out:
        message = f"{destination} has the weights of {source}, without {', '.join(left_out)}."
        warnings.warn(message, JaxfluidWarning, stacklevel=2)
    return to


def _write_onnx(
    source: _atomic.PathLike,
    target: Path,
    names: Collection[str] | None,
    writer: str,
    overwrite: bool,
) -> None:
    if names is not None:
        raise ArgumentError("A program names its own variables. Leave out names= (--names).")
    advice = (
        "ONNX needs the computation: name a program of Paddle's, or pass the model and its weights "
        "to jf.save_program, with a path that ends in .onnx."
    )
    if classify(source) is not Kind.WEIGHTS:
        is_export = read_contents(source, None).format == "jaxfluid program"
        what = "compiled StableHLO, which cannot become ONNX" if is_export else "only weights"
        raise ArgumentError(f"{source} holds {what}. {advice}")
    try:
        find_program(_atomic.locate(source))
    except FormatError as error:
        raise FormatError(f"{error} {advice}") from None
    loaded, files = whole_version(lambda: (load_program(source), watched_files()))()
    for file in files:
        _check_apart(file, target)
    if not overwrite:
        _atomic.check_own(target, writer)
    data = onnx_converter().to_onnx(*loaded, None)
    with _atomic.replace_file(target, writer=writer, overwrite=overwrite) as staging:
        staging.write_bytes(data)


def _check_apart(source: Location, target: Location) -> None:
    if (real := _storage.location(source)).is_relative_to(target):
        relation = "is the source itself" if real == target else "holds the source"
        raise ArgumentError(f"{target} {relation}. Name another destination.")


def _files_of(target: Location) -> Iterator[Path]:
    if not isinstance(target, Path):  # whose objects cannot be signed
        return
    target = _atomic.locate(target)
    with _atomic.explaining_failure(target):
        paths = target.rglob("*") if target.is_dir() else [target]
        yield from (path for path in paths if not path.is_dir())


def _format(destination: Path, to: str | None) -> str:
    suffix, choices = destination.suffix[1:].lower(), ", ".join(_FORMATS)
    if to is None and suffix in (*_SUFFIXES, "onnx"):
        to = suffix
    if to is None and suffix in _OTHER_SUFFIXES:
        raise ArgumentError(
            f"jaxfluid does not write .{suffix} files. Rename {destination}, or choose its format "
            f"with --to: {choices}."
        )
    if to is None:
        to = "jaxfluid"
    if to not in _FORMATS:
        raise ArgumentError(f"There is no format {to!r}. Choose one of {choices}.")
    if (suffix in _SUFFIXES and suffix != to) or (
        to == "pdiparams" and destination.suffix != ".pdiparams"
    ):
        raise ArgumentError(f"The suffix of {destination} does not fit the format {to}. Rename it.")
    return to


def _weights(contents: Contents) -> tuple[PyTree, list[str]]:
    """The part that a flat format takes, and the other parts in words."""
    tree, rest = contents.value, []
    if (parts := as_persistables(tree)) is not None:
        is_state = isinstance(tree, TrainState)
        left_out = (
            "the optimizer state, step and random key" if is_state else "the optimizer states"
        )
        tree, rest = parts[0], [left_out] * bool(parts[1])
    if contents.attachment is not None:
        rest.append("the program" if contents.format == "jaxfluid program" else "the attachment")
    if contents.metadata.keys() - {PROGRAM_VERSION_KEY}:
        rest.append("the metadata")
    return tree, rest


def _flat(tree: PyTree) -> dict[str, object]:
    flat = {}
    for name, leaf in named_leaves(tree, "."):
        if name in flat:
            raise ArgumentError(
                f"Two entries would both be named {name!r}. Rename one, or convert to a jaxfluid "
                "checkpoint, which keeps the nesting."
            )
        flat[name] = leaf
    return flat
