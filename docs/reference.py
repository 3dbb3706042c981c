"""The pages of the reference: one for each public module, and one for the commands.

The names are those that `tests/public_api.py` finds, so none can be left out. mkdocstrings reads
their source, and `FromRuntime` supplies what only the imported objects know.
"""

import functools
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import griffe

from tests.public_api import INTERNAL_ARGUMENTS, RETURNED_ONLY, public_api, public_objects

OBJECTS = dict(public_objects())
MODULES = ["jaxfluid", *(name for name, value in OBJECTS.items() if inspect.ismodule(value))]


def owner(name):
    return name.rpartition(".")[0]


def home(name):
    """Where a name is described. Of two modules that offer it, that is the higher one."""
    if owner(name) not in MODULES:
        return name
    last = name.rpartition(".")[2]
    spellings = (f"{module}.{last}" for module in sorted(MODULES, key=len))
    return next(other for other in spellings if OBJECTS.get(other) is OBJECTS[name])


HOMES = {name: home(name) for name in OBJECTS}


def members(name):
    """What the entry of a class lists: its public members, and how an instance is called."""
    own = [other.rpartition(".")[2] for other in OBJECTS if owner(other) == name]
    call = OBJECTS[name].__call__ if inspect.isclass(OBJECTS[name]) else None
    # A bare `__call__(self, x)` would tell the reader nothing.
    if inspect.isfunction(call) and (call.__doc__ or len(inspect.signature(call).parameters) > 2):
        return ["__call__", *own]
    return own


def directive(name, **options):
    return f"::: {name}\n    options: {options}\n"


def module_page(module):
    parts = [directive(module, members=False, heading_level=1, show_root_full_path=True)]
    names = [name for name in OBJECTS if owner(name) == module]
    elsewhere = [name for name in names if name in MODULES or HOMES[name] != name]
    if elsewhere:
        links = (f"[`{name.rpartition('.')[2]}`][{HOMES[name]}]" for name in elsewhere)
        parts.append(f"Also here, and described on other pages: {', '.join(links)}.\n")
    for name in names:
        if name not in elsewhere:
            listed = members(name) or False
            parts.append(directive(name, members=listed, inherited_members=listed))
    return f"---\ntitle: {module}\n---\n" + "\n".join(parts)


def commands_page():
    parts = ["# Commands\n\nEach command prints this with `--help`.\n"]
    plain = {"COLUMNS": "88", "TERM": "dumb", "PYTHONUTF8": "1"}
    for command in (name for name in public_api() if name not in OBJECTS):
        text = subprocess.check_output(
            [Path(sys.executable).with_name("jaxfluid"), *command.split()[1:], "--help"],
            encoding="utf-8",
            env=os.environ | plain,
        )
        parts.append(f"## {command}\n\n```text\n{text.strip()}\n```\n")
    return "\n".join(parts)


@functools.cache
def pages():
    """The text of each page, by its place on the site."""
    modules = {f"reference/{module}.md": module_page(module) for module in MODULES}
    return modules | {"reference/commands.md": commands_page()}


def parameters(value, fields=None):
    """The parameters of a callable, with the annotations that its class's source gives them."""
    found = []
    for name, parameter in inspect.signature(value).parameters.items():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        found.append(
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind(parameter.kind.description),
                default=default and re.sub(r"<.*>", "...", default),
                annotation=getattr((fields or {}).get(name), "annotation", None),
            )
        )
    return found


class FromRuntime(griffe.Extension):
    """Fills in the functions that a factory makes, and the constructors that a base class makes."""

    def on_package(self, *, pkg, **kwargs):
        if pkg.name != "jaxfluid":
            return
        for name, value in OBJECTS.items():
            if name in MODULES or HOMES[name] != name:
                continue
            parent, last = pkg.modules_collection[owner(name)], name.rpartition(".")[2]
            found = resolved(parent.all_members.get(last))
            is_function = inspect.isroutine(value) and callable(value)
            if is_function and not isinstance(found, griffe.Function):
                found = griffe.Function(last, parameters=griffe.Parameters(*parameters(value)))
                resolved(parent).set_member(last, found)
            if inspect.isclass(value):
                set_constructor(found, value)
            if not found.docstring and (is_function or isinstance(value, property)):
                found.docstring = griffe.Docstring(inspect.getdoc(value) or "", parent=found)

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:  # griffe takes only the plural for a section of doctests
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def resolved(member):
    try:
        return member.final_target if member is not None and member.is_alias else member
    except griffe.AliasResolutionError:
        return None


def set_constructor(found, cls):
    """Shows the arguments that users pass, which for a dataclass are its fields."""
    if issubclass(cls, BaseException):
        return
    written = resolved(found.members.get("__init__"))
    if cls.__name__ in RETURNED_ONLY:
        shown = []
    elif written is not None and written.lineno:
        shown = list(written.parameters)[1:]
    else:
        shown = parameters(cls, found.all_members)
    hidden = INTERNAL_ARGUMENTS | ({"parent", "name"} if hasattr(cls, "setup") else set())
    this = griffe.Parameter("self", kind=griffe.ParameterKind.positional_only)
    constructor = griffe.Function(
        "__init__",
        parameters=griffe.Parameters(this, *(p for p in shown if p.name not in hidden)),
        docstring=written and written.docstring,
    )
    found.set_member("__init__", constructor)
