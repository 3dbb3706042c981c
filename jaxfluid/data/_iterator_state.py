"""The state of an iterator with `get_state` and `set_state`, as text that a checkpoint can hold."""

import base64
import json
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError, JaxfluidWarning


def has_state(iterator: object) -> bool:
    return all(callable(getattr(iterator, name, None)) for name in ("get_state", "set_state"))


def saved_state(name: str, iterator: Any) -> str | None:
    """Where `iterator` stands, or None with a warning if that cannot be stored."""
    try:
        return json.dumps(_encoded(iterator.get_state()))
    except (TypeError, NotImplementedError) as error:
        warnings.warn(
            f"The state of {name}'s iterator cannot be saved ({error}), so a resume will draw the "
            "batches already done. Have get_state give numbers, strings, bytes and arrays.",
            JaxfluidWarning,
            stacklevel=2,
        )
        return None


def restore_state(name: str, iterator: Any, text: str) -> None:
    """Puts `iterator` where `saved_state` found one."""
    try:
        iterator.set_state(_decoded(json.loads(text)))
    except Exception as error:
        raise ArgumentError(
            f"Cannot resume: the iterator of {name} refuses its saved state, with "
            f"{type(error).__name__}: {error}. Pass the data that the checkpoint was trained on."
        ) from error


def _encoded(value: object) -> object:
    """Plain values stand for themselves, and others are `[kind, content]`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Mapping):
        return ["dict", [_encoded(item) for item in value.items()]]
    if type(value) in (list, tuple) and isinstance(value, list | tuple):
        return [type(value).__name__, list(map(_encoded, value))]
    if isinstance(value, np.ndarray | jax.Array) and np.asarray(value).dtype.kind in "biuf":
        return ["array", list(map(_encoded, (value.tobytes(), value.dtype.str, value.shape)))]
    raise TypeError(f"it holds a {type(value).__name__}")


def _decoded(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind == "bytes":
        return base64.b64decode(content)
    items = list(map(_decoded, content))
    if kind == "array":
        return np.frombuffer(items[0], items[1]).reshape(items[2]).copy()
    return {"dict": dict, "list": list, "tuple": tuple}[kind](items)
