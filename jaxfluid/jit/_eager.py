"""The switch that makes every program and training step run eagerly."""

import contextlib
from typing import Any

import jax

_settings = {"compile": True}


def enable_to_static(enable: bool) -> None:
    """With False, every program and training step runs eagerly, for `print` and debuggers."""
    _settings["compile"] = bool(enable)


def is_enabled() -> bool:
    return _settings["compile"]


def compiling() -> contextlib.AbstractContextManager[Any]:
    """The context in which to call a compiled function, so that it obeys `enable_to_static`."""
    return contextlib.nullcontext() if _settings["compile"] else jax.disable_jit()


def is_tracing_for_jit() -> bool:
    """In the body of a jitted function: False if that body is running eagerly, on every call."""
    return not jax.config.values["jax_disable_jit"]
