"""Names for the classes in a tree, and finding them again without running a file's code."""

import importlib
import re
import sys
from typing import Any

# The only modules that a file can have imported. Not all of JAX and flax, because some of their
# modules import TensorFlow or parse the command line; nor all of ours, for pyarrow and pydantic.
_IMPORTABLE = re.compile(
    r"jaxfluid\.(nn|optimizer|sparse|training)(\.(?!__)\w+)*|optax(\.contrib)?"
    r"|flax\.(linen|training\.(train_state|dynamic_scale))"
)
# Names in stored checkpoints, and where those classes are now.
_MOVED = {"jaxfluid.jit:TrainState": "jaxfluid.training:TrainState"}


def name_of(cls: type) -> str:
    """`module:QualifiedName`. Our classes and optax's go by their public export, if any."""
    parts = cls.__module__.split(".")
    # jaxfluid's top level re-exports lazily, so its names start at the subpackage.
    first = {"jaxfluid": 2, "optax": 1}.get(parts[0], len(parts))
    for length in range(first, len(parts)):
        module = ".".join(parts[:length])
        if _look_up(module, cls.__qualname__) is cls:
            return f"{module}:{cls.__qualname__}"
    return f"{cls.__module__}:{cls.__qualname__}"


def find(name: str) -> type | None:
    """The class that `name_of` named, if its module is imported or is one of the trusted few."""
    module, _, qualname = _MOVED.get(name, name).partition(":")
    trusted = "optax" if module.startswith("optax.") else module  # It imports all its modules.
    if _IMPORTABLE.fullmatch(trusted):
        try:
            importlib.import_module(trusted)
        except ModuleNotFoundError:
            return None
    found = _look_up(module, qualname)
    return found if issubclass(type(found), type) else None


def _look_up(module: str, qualname: str) -> Any:
    # Not getattr: a module's __getattr__, or a lazy module, could import or run anything.
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        lookup = type.__getattribute__ if issubclass(type(found), type) else object.__getattribute__
        try:
            found = lookup(found, "__dict__")[part]
        except (AttributeError, KeyError):
            return None
    return found
