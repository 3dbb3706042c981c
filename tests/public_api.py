"""Lists the public names. `python -m tests.public_api` records them in public_api.json."""

import functools
import inspect
import json
import types
import typing
from pathlib import Path

import flax.linen
import typer.main

import jaxfluid
from jaxfluid.cli._commands import app

RECORD = Path(__file__).with_suffix(".json")
# Only the library calls these constructors and passes these arguments, so they may change.
RETURNED_ONLY = {"ImportedLayer", "Recommender", "TrainStep", "Tuned"}
INTERNAL_ARGUMENTS = {"_sources", "children", "own"}


def public_objects():
    """Each name in an `__all__`, and the members of classes, each where it is first public."""
    found = dict(_listed(jaxfluid))
    classes = {value: name for name, value in reversed(found.items()) if inspect.isclass(value)}
    kinds = (property, functools.cached_property, classmethod, staticmethod, types.FunctionType)
    for cls, name in classes.items():
        inherited = {
            base for other in cls.__mro__[1:] if other in classes for base in other.__mro__
        }
        for base in cls.__mro__:
            if base.__module__.startswith("jaxfluid") and base not in inherited:
                for member, value in vars(base).items():
                    if member[0] == "_" or member == "setup":
                        continue
                    if hasattr(value, "wrapped"):  # linen wraps a module's properties
                        found[f"{name}.{member}"] = value.wrapped
                    elif isinstance(value, kinds):
                        found[f"{name}.{member}"] = getattr(cls, member)
    return sorted(found.items())


def _listed(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from _listed(value)


def arguments(value):
    """How a call is written: `"x, axis=-1, *, init="`. Only literal defaults are spelt out."""
    if not callable(value) or typing.get_origin(value):
        return ""
    if inspect.isclass(value) and value.__name__ in RETURNED_ONLY:
        return ""
    try:
        signature = inspect.signature(value)
    except ValueError:  # exceptions
        return ""
    is_module = inspect.isclass(value) and issubclass(value, flax.linen.Module)
    hidden = INTERNAL_ARGUMENTS | ({"parent", "name"} if is_module else set())  # linen's keywords
    bare = [
        p.replace(annotation=p.empty, default=_literal(p.default))
        for p in signature.parameters.values()
        if p.name not in hidden
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "")


def _literal(default):
    is_plain = default is None or type(default) in (bool, int, float, str)
    return default if is_plain or default is inspect.Parameter.empty else ...


def commands(command, name="jaxfluid"):
    """Each command, with its arguments in order and then its flags, in the same notation."""
    ordered, flags = [], []
    for parameter in command.params:
        shown = repr(_literal(parameter.default)).replace("Ellipsis", "")
        default = "" if parameter.required else f"={shown}"
        if parameter.param_type_name == "argument":
            ordered.append(parameter.name + default)
        else:
            flags += [flag + default for flag in parameter.opts + parameter.secondary_opts]
    yield name, ", ".join([*ordered, "*", *flags])
    for child, found in sorted(getattr(command, "commands", {}).items()):
        yield from commands(found, f"{name} {child}")


def public_api():
    calls = {name: arguments(value) for name, value in public_objects()}
    return calls | dict(commands(typer.main.get_command(app)))


if __name__ == "__main__":
    RECORD.write_text(json.dumps(public_api(), indent=1) + "\n")
