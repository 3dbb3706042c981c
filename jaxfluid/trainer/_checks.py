"""Argument checks that the trainer's classes share."""

from numbers import Integral
from typing import Any

from jaxfluid.errors import ArgumentError


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int, refused unless it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def optional_number(name: str, value: Any) -> int | None:
    """Like `whole_number`, for a setting that None switches off."""
    return None if value is None else whole_number(name, value)
