"""A program written against a release keeps working: the recorded names and arguments stay."""

import dataclasses
import inspect
import json
import typing

import pytest

from tests.public_api import RECORD, public_api, public_objects


def parse(call):
    """The positional arguments, all the arguments, and those that have no default."""
    words = [word for word in call.split(", ") if word not in ("", "/")]
    end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    names = [word.rstrip("=") for word in words]
    required = {word for word in words if not (word.endswith("=") or word.startswith("*"))}
    return names[:end], set(names) - {"*"}, required


def still_fits(old, new):
    (old_order, old_names, old_required), (order, names, required) = parse(old), parse(new)
    return order[: len(old_order)] == old_order and old_names <= names and required <= old_required


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("x, axis=, *, key=", True),
        ("x=, axis=, keepdim=, *, key=, mesh=", True),
        ("x, keepdim=, axis=, *, key=", False),
        ("x, *, axis=, key=", False),
        ("x, axis=, *, key", False),
        ("x, axis=, *, seed=", False),
    ],
)
def test_what_counts_as_a_break(new, fits):
    assert still_fits("x, axis=, *, key=", new) == fits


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
