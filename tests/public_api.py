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
                    if isinstance(value, kinds) and not (member[0] == "_" or member == "setup"):
                        found[f"{name}.{member}"] = getattr(cls, member)
    return sorted(found.items())


def _listed(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from _listed(value)


def arguments(value):
    """How a call is written: `"x, axis=, *, key="`, in which `=` marks a default."""
    if not callable(value) or typing.get_origin(value):
        return ""
    try:
        signature = inspect.signature(value)
    except ValueError:  # exceptions
        return ""
    is_module = inspect.isclass(value) and issubclass(value, flax.linen.Module)
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in signature.parameters.values()
        if not (is_module and p.name in ("parent", "name"))  # linen's keywords
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "")


def commands(command, name="jaxfluid"):
    """Each command, with its arguments in order and then its flags, in the same notation."""
    ordered, flags = [], []
    for parameter in command.params:
        default = "" if parameter.required else "="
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
