"""A program written against a release keeps working: the recorded names and arguments stay."""

import dataclasses
import inspect
import json
import typing

import pytest

from tests.public_api import RECORD, public_api, public_objects


def parse(call):
    """The positional arguments, all the arguments, and the default of each that has one."""
    words = [word for word in call.split(", ") if word not in ("", "/")]
    end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    names = [word.partition("=")[0] for word in words]
    defaults = dict(word.split("=", 1) for word in words if "=" in word)
    return names[:end], set(names) - {"*"}, defaults


def still_fits(old, new):
    (old_order, old_names, old_defaults), (order, names, defaults) = parse(old), parse(new)
    return (
        order[: len(old_order)] == old_order
        and old_names <= names
        and old_defaults.items() <= defaults.items()
        and all(name in defaults or name.startswith("*") for name in names - old_names)
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("x, axis=0, *, key=", True),
        ("x=, axis=0, keepdim=, *, key=, mesh=", True),
        ("x, keepdim=, axis=0, *, key=", False),
        ("x, *, axis=0, key=", False),
        ("x, axis=0, *, key", False),
        ("x, axis=0, *, key=, mesh", False),
        ("x, axis=0, *, seed=", False),
        ("x, axis=-1, *, key=", False),
    ],
)
def test_what_counts_as_a_break(new, fits):
    assert still_fits("x, axis=0, *, key=", new) == fits


def test_every_recorded_call_still_works_and_new_ones_are_recorded():
    recorded, now = json.loads(RECORD.read_text()), public_api()
    assert [n for n, call in recorded.items() if n not in now or not still_fits(call, now[n])] == []
    assert now == recorded, "Record the additions: python -m tests.public_api"


def own_docstring(value):
    if not inspect.isclass(value):
        return inspect.getdoc(value)
    text = vars(value).get("__doc__")
    generated = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    return None if generated and text and text.startswith(f"{value.__name__}(") else text


def test_every_public_name_has_a_docstring():
    named = [(n, value) for n, value in public_objects() if not typing.get_origin(value)]
    assert [name for name, value in named if not own_docstring(value)] == []
