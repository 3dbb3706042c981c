"""A layer's constructor, with Fluid's spellings of its keyword arguments."""

import dataclasses
import difflib
import fnmatch
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError

# From Fluid's keyword to a field, or to the several fields that its items stand for.
Aliases = Mapping[str, str | tuple[str, ...]]


def accepting_aliases(cls: Any) -> Callable[..., None]:
    """The constructor of the dataclass `cls`, also taking the `aliases` of it and of its bases."""
    init = cls.__init__
    # linen would take two surplus positional arguments as its own `parent` and `name`.
    parameters = [
        p.replace(kind=p.KEYWORD_ONLY) if p.name in ("parent", "name") else p
        for p in list(inspect.signature(init).parameters.values())[1:]
    ]
    parameters.sort(key=lambda p: p.kind)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}.union(
        positional, (field.name for field in dataclasses.fields(cls) if field.init)
    )

    def check_binding(args: Sequence[object], kwargs: dict[str, object]) -> None:
        try:
            inspect.Signature(parameters).bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(
                f"Cannot make {cls.__name__}: {error}. By position it takes "
                f"({', '.join(positional)}); pass any other argument, and any in Fluid's form, "
                "by keyword."
            ) from None

    @functools.wraps(init)
    def __init__(self: object, /, *args: object, **kwargs: object) -> None:
        if not known.issuperset(kwargs):
            kwargs = _translated(cls, known, positional[: len(args)], kwargs)
        if len(args) > len(positional):
            check_binding(args, kwargs)
        try:
            init(self, *args, **kwargs)
        except TypeError:
            check_binding(args, kwargs)
            raise

    return __init__


def _translated(
    cls: Any, known: set[str], by_position: Sequence[str], kwargs: dict[str, object]
) -> dict[str, object]:
    aliases: dict[str, str | tuple[str, ...]] = {}
    for base in reversed(cls.__mro__):
        aliases.update(vars(base).get("aliases", {}))
    spelling = {field: field for field in by_position}
    fields = {}
    for keyword, value in kwargs.items():
        if keyword in known:
            given = {keyword: value}
        elif keyword in aliases:
            given = _spread(cls, keyword, aliases[keyword], value)
        elif any(fnmatch.fnmatchcase(keyword, pattern) for pattern in cls._ignored):
            continue
        elif keyword == "dtype" and aliases:
            _check_dtype(cls, value)
            continue
        else:
            choices = sorted(known.union(aliases) - {"parent", "children"})
            near = difflib.get_close_matches(keyword, choices, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(choices)}."
            raise ArgumentTypeError(f"{cls.__name__} has no argument {keyword!r}. {hint}")
        for field in given:
            if field in spelling:
                raise ArgumentTypeError(
                    f"{cls.__name__} got both {spelling[field]} and {keyword}, which are two "
                    "spellings of one argument. Pass only one."
                )
            spelling[field] = keyword
        fields.update(given)
    return fields


def _spread(
    cls: type, keyword: str, target: str | tuple[str, ...], value: Any
) -> dict[str, object]:
    if isinstance(target, str):
        return {target: value}
    if np.shape(value) != (len(target),):
        raise ArgumentError(
            f"The {keyword} of {cls.__name__} must be [{', '.join(target)}], not {value!r}."
        )
    return dict(zip(target, value, strict=True))


def _check_dtype(cls: type, dtype: object) -> None:
    if dtype not in ("float32", np.float32):
        raise ArgumentError(
            f"{cls.__name__} got dtype={dtype!r}, but parameters are float32. To compute in "
            "another type, give the model compute_dtype."
        )
