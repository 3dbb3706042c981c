"""`load_config`: picks the dialect, checks the file against it, and names each key at fault."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from jaxfluid._atomic import PathLike
from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.tdm.config._fleetrec import FleetRec
from jaxfluid.tdm.config._paddlerec import PaddleRec
from jaxfluid.tdm.config._schema import UNUSED, Section, nearest, suggest
from jaxfluid.tdm.config._types import Task, TdmConfig
from jaxfluid.tdm.config._yaml import Document, entry_name, read_yaml, with_override

_MOST_FAULTS = 20
_EXPECTED = {
    "model_type": "should be a section of keys",
    "tuple_type": "should be a list",
    "int_parsing": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
}


def load_config(
    path: PathLike, overrides: Sequence[str] = (), *, task: Task = "train"
) -> TdmConfig:
    """Reads a PaddleRec or FleetRec config. No file that it names is opened, let alone run.

    Args:
        path: The YAML file.
        overrides: `"dotted.key=value"` strings, as the command's `--set` takes them.
        task: `"train"` selects the runners in `mode`, or FleetRec's training and evaluation.
            `"infer"` selects the first infer runner, from `mode` if it has one, or FleetRec's
            evaluation.
    """
    path = Path(path)
    document = read_yaml(path)
    _check_version(path, document)
    is_fleetrec = not document.keys().isdisjoint(FleetRec.model_fields)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        document = with_override(document, override)
    try:
        dialect = _validate(FleetRec if is_fleetrec else PaddleRec, document)
        config = dialect.to_config(path, task)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if unused := [*_unused_keys(dialect), *dialect.overruled_keys()]:
        note = f"these keys are not used, and no Python file is run: {', '.join(unused)}."
        warnings.warn(f"{path}: {note}", JaxfluidWarning, stacklevel=2)
    return config


def _check_version(path: Path, document: Document) -> None:
    runner = document.get("runner")
    # With a `class`, it is an entry of 1.8.5's list that lacks its dash.
    if (isinstance(runner, dict) and "class" not in runner) or "dygraph" in document:
        raise ArgumentError(
            f"{path} has the layout of PaddleRec 2.x, whose TDM is another model with other tree "
            "files. jaxfluid reads the configs of PaddleRec 1.8.5, where runner is a list, and of "
            "FleetRec. For one to start from, run `jaxfluid demo --keep myjob`."
        )


def _validate(schema: type[FleetRec | PaddleRec], document: Document) -> FleetRec | PaddleRec:
    """Validates `document`, and reports what is wrong with it at once."""
    try:
        return schema.model_validate(document)
    except pydantic.ValidationError as error:
        # A misspelt key comes first, because it is the cause of the "missing" key.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        lines = [_describe(fault, schema, document) for fault in faults[:_MOST_FAULTS]]
        if more := len(faults) - len(lines):
            lines.append(f"There are {more:,} more mistakes.")
        raise ArgumentError("\n  ".join(lines)) from None


def _describe(fault: Mapping[str, Any], schema: type[Section], document: Document) -> str:
    location, kind = fault["loc"], fault["type"]
    key = _spell(location, document)
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        return _describe_unknown(location, key, fault["input"], schema)
    expected = _EXPECTED.get(kind, fault["msg"].removeprefix("Input "))
    return f"{key} is {fault['input']!r:.200}, but {expected}."


def _describe_unknown(
    location: Sequence[str | int], key: str, value: object, schema: type[Section]
) -> str:
    section, word = schema, str(location[-1])
    for part in location[:-1]:
        if isinstance(part, str):
            section = section.known_keys()[part] or section
    # `--set a.b=1` with a misspelt `a` arrives as a section; the user knows it as `a.b`.
    while isinstance(value, dict) and len(value) == 1:
        ((inner, value),) = value.items()
        key += f".{inner}"
    homes = [path for path in _all_keys(schema) if path.rpartition(".")[2] == word]
    if homes and not nearest(word, section.known_keys()):
        return f"{key} is not a known key. Did you mean {' or '.join(homes)}?"
    return f"{key} is not a known key. {suggest(word, section.known_keys())}"


def _spell(location: Sequence[str | int], node: object) -> str:
    """The dotted key, as `--set` takes it."""
    parts = []
    for part in location:
        if isinstance(node, list) and isinstance(part, int):
            node = node[part]
            parts.append(entry_name(node, part))
        else:
            node = node.get(part) if isinstance(node, dict) else None
            parts.append(str(part))
    return ".".join(parts)


def _unused_keys(section: Section, prefix: str = "") -> Iterator[str]:
    """The dotted keys that are set in `section` and have no meaning outside Paddle."""
    for name, field in type(section).model_fields.items():
        if name not in section.model_fields_set:
            continue
        key, value = prefix + (field.alias or name), getattr(section, name)
        if UNUSED in field.metadata:
            yield key
        elif isinstance(value, Section):
            yield from _unused_keys(value, f"{key}.")
        elif isinstance(value, tuple):
            for entry in value:
                if isinstance(entry, Section):
                    yield from _unused_keys(entry, f"{key}.{dict(entry)['name']}.")


def _all_keys(section: type[Section]) -> Iterator[str]:
    """Every dotted key that `section` accepts. NAME stands for the entry of a list."""
    for key, inner in section.known_keys().items():
        yield key
        if inner is not None:
            is_list = "name" in inner.model_fields
            yield from (f"{key}{'.NAME' * is_list}.{below}" for below in _all_keys(inner))
