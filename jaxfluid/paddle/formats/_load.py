"""Reading weights: telling the formats apart by content, and finding the files that go together."""

import dataclasses
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from jaxfluid._atomic import PathLike
from jaxfluid._files import head, reading, watch, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidError, NotFoundError
from jaxfluid.paddle.formats import _distributed, _folder, _index, _model_folder, _one_file, _tensor
from jaxfluid.paddle.formats._deferred import in_memory
from jaxfluid.paddle.formats._folder import refuse_lfs_pointer
from jaxfluid.paddle.formats._loaded import Loaded
from jaxfluid.paddle.formats._tensor import TensorFile, scan, starts_as_tensor
from jaxfluid.paddle.program import starts_as_program, stored_variables

_PROGRAM_SUFFIXES = (".json", ".pdmodel")
_WEIGHT_SUFFIXES = (".pdiparams", ".pdparams")


def load(path: PathLike, *, names: Collection[str] | None = None) -> PyTree:
    """The arrays in any of Paddle's weight files or folders, as NumPy, with their exact dtypes.

    The result is a dict of arrays in their saved shapes, or whatever other tree was saved.

    Args:
        path: A file, a folder, or the prefix of an export's files. For weights in several files,
            it is their folder, their `.index.json` or their `.metadata`.
        names: The variables of a combined file that has no program beside it, in any order.
            With a dict from keys to variables, as `jf.nn.automatic_names(model)` gives, the arrays
            come under its keys.
    """
    return read(path, names=names).value


@whole_version
def read(path: PathLike, *, names: Collection[str] | None = None, deferred: bool = False) -> Loaded:
    """Like `load`, with the format and the table of names.

    With `deferred`, each array of numbers is a `Deferred`. Reading it is an error once its file has
    changed, and only that checks its checksum.
    """
    path = _folder.locate(path)
    with reading(path):
        if path.is_dir():
            loaded = _read_folder(path, names, deferred)
        else:
            file = path if path.is_symlink() or path.exists() else _of_prefix(path)
            loaded = _read_file(file, names, deferred)
    return loaded if deferred else _in_memory(loaded, path)


def _in_memory(loaded: Loaded, path: Path) -> Loaded:
    return dataclasses.replace(loaded, value=in_memory(loaded.value, path))


def find_program(path: Path) -> Path:
    """The program file that `path` is, holds, is the prefix of, or has beside it as its weights."""
    with reading(path):
        if _is_program(path):
            return path
        if path.is_dir():
            found = _programs(path)
        elif not path.exists():
            found = [p for s in _PROGRAM_SUFFIXES if _is_program(p := Path(f"{path}{s}"))]
        else:
            found = [p for p in map(path.with_suffix, _PROGRAM_SUFFIXES) if _is_program(p)]
            if path.suffix not in _WEIGHT_SUFFIXES and starts_as_tensor(head(path)):
                found = found or _programs(path.parent)
    if len({program.stem for program in found}) > 1:
        listed = ", ".join(program.name for program in found)
        raise FormatError(f"{found[0].parent} holds several programs: {listed}. Name one file.")
    return found[0] if found else _refuse_as_program(path)


def bare_program(path: PathLike) -> Path | None:
    """The program that `path` leads to, if it has weights and none are beside it."""
    try:
        program = find_program(_folder.locate(path))
        with reading(program):
            is_bare = not any(program.with_suffix(s).exists() for s in _WEIGHT_SUFFIXES)
            others = (p for p in program.parent.iterdir() if p.suffix not in _WEIGHT_SUFFIXES)
            is_bare = is_bare and not any(p.is_file() and starts_as_tensor(head(p)) for p in others)
            return program if is_bare and stored_variables(program) else None
    except JaxfluidError:
        return None


def _refuse_as_program(path: Path) -> NoReturn:
    files = [path, *(Path(f"{path}{suffix}") for suffix in (".json", ".pdmodel"))]
    files += sorted(path.glob("*.pdmodel")) + sorted(path.glob("__model__"))
    for file in filter(Path.is_file, files):
        refuse_lfs_pointer(file)
        if file.suffix in (".json", ".pdmodel") or file.name == "__model__":
            raise FormatError(f"{file} is not a whole Paddle program. Export it again.")
    if not path.exists():
        raise NotFoundError(f"There is no program at {path}. Check the path.")
    raise FormatError(
        f"{path} has no program: neither an export of jaxfluid's nor a __model__, .pdmodel or "
        ".json of Paddle's. Weights alone open with jf.load."
    )


def read_for_program(program: Path, path: Path) -> Loaded:
    """The weights of `program`. `path` is their file or folder, or leads to the program itself."""
    return _in_memory(_read_for_program(program, path), path)


def _read_for_program(program: Path, path: Path) -> Loaded:
    with reading(path):
        if path.is_file() and starts_as_tensor(head(path)):
            tensors = scan(path)
            if tensors.count > 1 or path.name not in stored_variables(program):
                return _read_combined(tensors, program)
        elif path.is_file() and path != program:
            return _read_file(path, None)
        has_namesake = any(program.with_suffix(s).is_file() for s in _WEIGHT_SUFFIXES)
        if path.is_dir() and (
            path != program.parent or not (has_namesake or bare_program(program))
        ):
            return _read_folder(path, None)
        return _read_beside_program(program, None)


def _read_file(path: Path, names: Collection[str] | None, deferred: bool = False) -> Loaded:
    watch(path)
    start = head(path)
    if starts_as_tensor(start):
        return _read_tensor_file(scan(path), names)
    if starts_as_program(start):
        return dataclasses.replace(_read_beside_program(path, names, deferred), program=path)
    if names is not None:
        raise ArgumentError(f"names= is for combined files, and {path} is not one. Leave it out.")
    if path.name.endswith(_index.SUFFIX):
        return _index.read(path)
    if path.suffix == _distributed.SUFFIX:
        return _distributed.read(path)
    return _one_file.read(path, deferred=deferred)


def _read_tensor_file(tensors: TensorFile, names: Collection[str] | None) -> Loaded:
    path = tensors.path
    if names is not None:
        return Loaded("Paddle combined file", _tensor.read_with_names(tensors, names))
    if tensors.count == 1 and not _tensor.is_named_as_combined(path):
        for program in (path.with_name("__model__"), path.with_name("model")):
            if _is_program(program) and _lacks_own_files(program):
                return _read_combined(tensors, program)
        kind = "Paddle tensor" if tensors.height is None else "Paddle SelectedRows"
        return Loaded(kind, tensors.deferred()[0])
    programs = [p for p in map(path.with_suffix, _PROGRAM_SUFFIXES) if _is_program(p)][:1]
    if path.suffix != ".pdiparams":  # whose program always shares its prefix
        programs = programs or _programs(path.parent)
    if len(programs) != 1:
        raise FormatError(
            f"{path} holds {tensors.count} tensors without their names, and "
            f"{len(programs) or 'no'} program files that could name them lie beside it. Keep its "
            "one __model__, .pdmodel or .json there, or pass names=[...]. For a file from "
            "jf.paddle.save, that is names=jf.nn.automatic_names(model) if it was given model=, "
            "or else names=list(state_dict)."
        )
    return _read_combined(tensors, programs[0])


def _read_combined(tensors: TensorFile, program: Path) -> Loaded:
    state = _tensor.read_with_program(tensors, program)
    names, frozen = _tensor.read_info(tensors.path, state)
    return Loaded("Paddle combined file", state, names, program=program, frozen=frozen)


def _read_beside_program(
    program: Path, names: Collection[str] | None, deferred: bool = False
) -> Loaded:
    for weights in map(program.with_suffix, _WEIGHT_SUFFIXES):
        if weights.is_file() and names is None and starts_as_tensor(head(weights)):
            return _read_combined(scan(weights), program)
        if weights.is_file():
            return _read_file(weights, names, deferred)
    if not stored_variables(program):
        return Loaded("Paddle program without weights", OrderedDict())
    if program.suffix in _PROGRAM_SUFFIXES and program.stem != "__model__":
        raise NotFoundError(
            f"{program} is only a program. Put its weights, {program.stem}.pdiparams, beside it."
        )
    return _read_folder(program.parent, names, deferred)


def _read_folder(folder: Path, names: Collection[str] | None, deferred: bool = False) -> Loaded:
    (files, broken), programs = _folder.scan_folder(folder), _programs(folder)
    top = [file for file in files.values() if file.path.parent == folder]
    combined = [f for f in top if f.count > 1 or _tensor.is_named_as_combined(f.path)]
    if len(top) == len(programs) == 1 and not combined and _lacks_own_files(programs[0]):
        # A combined file under any name, which has one tensor or is cut after its first.
        if names is None:
            return _read_combined(top[0], programs[0])
        combined = top
    choices = [file.path for file in combined]
    if not top and _model_folder.has_listing(folder):  # A subfolder may hold an export.
        choices = _model_folder.candidates(folder)
    elif not files and programs:
        choices = sorted(folder.glob("[!.]*.pdparams"))
    elif not files and not (choices := _model_folder.candidates(folder)):
        _model_folder.refuse_torch(folder)
    if len(choices) > 1 or (combined and len(top) > 1):
        listed = ", ".join(path.name for path in choices)
        raise FormatError(
            f"{folder} holds several sets of weights. Name one file, such as {listed}."
        )
    if choices:
        return _read_file(choices[0], names, deferred)
    if names is not None:
        raise ArgumentError(f"names= is for combined files, and {folder} has none. Leave it out.")
    if program := programs[0] if len(programs) == 1 else None:
        declared = stored_variables(program)
        if not declared and not files:
            return Loaded("Paddle program without weights", OrderedDict(), program=program)
        if missing := [name for name in declared if name not in files]:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise FormatError(
                f"{program} declares {', '.join(missing[:5])}{more}, for which {folder} has no "
                "tensor file. Copy the folder again, or take the tensors that it has with "
                "jf.uncombined_weight_to_state_dict."
            )
    tensors = _folder.read_tensors(folder, files, broken, deferred=deferred)
    return Loaded("Paddle uncombined folder", tensors, program=program)


def _is_program(path: Path) -> bool:
    return path.is_file() and starts_as_program(head(path))


def _programs(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.name[0] != "." and _is_program(path)]


def _lacks_own_files(program: Path) -> bool:
    """Whether a program has weights and none has a file of its own, so that they are combined."""
    declared = {name.partition("/")[0] for name in stored_variables(program)}
    return bool(declared) and declared.isdisjoint(path.name for path in program.parent.iterdir())


def _of_prefix(prefix: Path) -> Path:
    for suffix in (*_WEIGHT_SUFFIXES, *_PROGRAM_SUFFIXES, _index.SUFFIX):
        if (path := Path(f"{prefix}{suffix}")).is_file():
            return path
    raise NotFoundError(
        f"There is no checkpoint, Paddle file or Paddle export at {prefix}. Check the path."
    )
