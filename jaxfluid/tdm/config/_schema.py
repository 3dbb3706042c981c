"""Checks a document against a dialect's sections, in the words of the user's own file."""

import difflib
import typing
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import pydantic

from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.config._yaml import entry_name

_UNUSED = object()
_MOST_FAULTS = 20

# A key that names a Paddle Python file, or a thread or parameter-server setting.
Unused = Annotated[Any, _UNUSED]


class Section(pydantic.BaseModel):
    """A mapping that refuses unknown keys. A key left empty counts as absent."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = _fields(cls)
        return {k: v for k, v in values.items() if k not in known or v not in (None, "")}


S = TypeVar("S", bound=Section)


def parse(schema: type[S], document: dict[str, Any]) -> S:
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


def unused_keys(section: Section, prefix: str = "") -> Iterator[str]:
    """The dotted keys that are set in `section` and have no meaning outside Paddle."""
    for name, field in type(section).model_fields.items():
        if name not in section.model_fields_set:
            continue
        key, value = prefix + (field.alias or name), getattr(section, name)
        if _UNUSED in field.metadata:
            yield key
        elif isinstance(value, Section):
            yield from unused_keys(value, f"{key}.")
        elif isinstance(value, tuple):
            for entry in value:
                if isinstance(entry, Section):
                    yield from unused_keys(entry, f"{key}.{dict(entry)['name']}.")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else all of them."""
    choices = list(choices)
    if near := _nearest(word, choices):
        return f"Did you mean {near}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def _nearest(word: str, choices: Iterable[str]) -> str | None:
    # Only the starts, since the cost of comparing grows with the square of the length.
    lowered = {choice.lower()[:64]: choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:64], lowered, n=1, cutoff=0.7)
    return lowered[near[0]] if near else None


def _describe(fault: Any, schema: type[Section], document: dict[str, Any]) -> str:
    location, kind = fault["loc"], fault["type"]
    key = _spell(location, document)
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        return _describe_unknown(location, key, fault["input"], schema)
    expected = {
        "model_type": "should be a section of keys",
        "tuple_type": "should be a list",
        "int_parsing": "should be a whole number",
        "float_parsing": "should be a number",
        "bool_parsing": "should be true or false",
    }.get(kind, fault["msg"].removeprefix("Input "))
    return f"{key} is {fault['input']!r:.200}, but {expected}."


def _describe_unknown(location: Sequence[Any], key: str, value: Any, schema: type[Section]) -> str:
    section, word = schema, str(location[-1])
    for part in location[:-1]:
        if isinstance(part, str):
            section = _fields(section)[part] or section
    # `--set a.b=1` with a misspelt `a` arrives as a section; the user knows it as `a.b`.
    while isinstance(value, dict) and len(value) == 1:
        ((inner, value),) = value.items()
        key += f".{inner}"
    homes = [path for path in all_keys(schema) if path.rpartition(".")[2] == word]
    if homes and not _nearest(word, _fields(section)):
        return f"{key} is not a known key. Did you mean {' or '.join(homes)}?"
    return f"{key} is not a known key. {suggest(word, _fields(section))}"


def _spell(location: Sequence[Any], node: Any) -> str:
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


def _fields(section: type[Section]) -> dict[str, type[Section] | None]:
    """Each key of `section`, with the section that it (or each entry of it) holds, if any."""
    fields = {}
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = (k for k in kinds if isinstance(k, type) and issubclass(k, Section))
        fields[field.alias or name] = next(inner, None)
    return fields


def all_keys(section: type[Section]) -> Iterator[str]:
    """Every dotted key that `section` accepts. NAME stands for the entry of a list."""
    for key, inner in _fields(section).items():
        yield key
        if inner is not None:
            is_list = "name" in inner.model_fields
            yield from (f"{key}{'.NAME' * is_list}.{below}" for below in all_keys(inner))
