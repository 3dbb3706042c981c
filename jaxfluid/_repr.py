"""The wording that reprs and messages share."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

_MOST_ITEMS = 12


def keywords(arguments: Mapping[str, object], defaults: Mapping[str, object]) -> list[str]:
    """`name=value` for each argument that does not read the same as its default."""
    return [
        f"{name}={brief(value)}"
        for name, value in arguments.items()
        if name not in defaults or brief(value) != brief(defaults[name])
    ]


def field_keywords(instance: Any, *hidden: str) -> list[str]:
    """The `keywords` of a dataclass, in the order of its constructor."""
    fields = sorted(dataclasses.fields(instance), key=lambda field: field.kw_only is True)
    shown = [field for field in fields if field.repr and field.name not in hidden]
    return keywords(
        {field.name: vars(instance).get(field.name, field.default) for field in shown},
        {field.name: field.default for field in shown if field.default is not dataclasses.MISSING},
    )


def brief(value: Any) -> str:
    """`repr(value)`, but an array by its type, a function by its name, and a long list cut."""
    if isinstance(value, np.number | np.bool_):
        return str(value)
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return array_type(value)
    if inspect.isroutine(value) or inspect.isclass(value) or _wraps_function(value):
        return value.__name__
    if type(value) in (list, tuple):
        items = [*map(brief, value[:_MOST_ITEMS]), *["..."] * (len(value) > _MOST_ITEMS)]
        return f"[{', '.join(items)}]"
    return repr(value)


def array_type(array: Any) -> str:
    """Such as "float32[2, 3]", for anything with a dtype and a shape."""
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def counted(number: int, noun: str) -> str:
    """Such as "1 op" or "1,200 ops"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def outline(title: str, rows: Iterable[tuple[str, str]] = ()) -> str:
    """`title` in angle brackets, with an aligned line for each label and its text."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0)
    return "<" + "\n".join([title, *(f"  {label:{width}}  {text}" for label, text in rows)]) + ">"


def is_readable(value: object) -> bool:
    """Whether `value` is an array whose numbers are at hand: not traced, donated or remote."""
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.is_deleted() and (value.is_fully_addressable or value.is_fully_replicated)
    return isinstance(value, np.ndarray)


def _wraps_function(value: object) -> bool:
    """Whether `value` is such as `jax.jit` and `jax.custom_jvp` return."""
    return inspect.isroutine(inspect.getattr_static(value, "__wrapped__", None)) and isinstance(
        inspect.getattr_static(value, "__name__", None), str
    )
