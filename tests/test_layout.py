"""A package reaches another through its `__init__`, never through an underscored module."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def trespasses(source, package):
    """The private names that `source` imports from outside its package and those around it."""
    for name in imported_names(source, package):
        owner, private, _ = name.partition("._")
        if private and owner.startswith("jaxfluid") and not f"{package}.".startswith(f"{owner}."):
            yield name


def test_no_package_imports_a_private_module_of_another():
    found = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in sorted(ROOT.glob("jaxfluid/**/*.py*"))
        if path.suffix in (".py", ".pyi")
        for name in trespasses(path.read_text(), ".".join(path.relative_to(ROOT).parent.parts))
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("from jaxfluid.nn._layer import Layer", False),
        ("from jaxfluid.nn import _layer", False),
        ("import jaxfluid.nn._layer", False),
        ("def f():\n    from ...nn._layer import Layer", False),
        ("from jaxfluid.jit.flow_other._a import b", False),
        ("from jaxfluid.nn import Layer", True),
        ("from jaxfluid._files import opened", True),
        ("from jaxfluid.jit._program import PartialProgram", True),
        ("from ._loop import loop", True),
    ],
)
def test_the_rule(source, allowed):
    assert (not list(trespasses(source, "jaxfluid.jit.flow"))) == allowed
