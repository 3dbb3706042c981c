import json
import sys
from typing import NamedTuple

import numpy as np
import optax
import pytest
from flax import struct

from jaxfluid import checkpoint, training
from jaxfluid.checkpoint import _manifest, _nodes
from jaxfluid.errors import ArgumentError, FormatError

constructed = []


@struct.dataclass
class Watched:
    value: int

    def __post_init__(self):
        constructed.append(self)


class WatchedTuple(NamedTuple("Fields", [("value", int)])):
    def __new__(cls, value):
        constructed.append(cls)
        return super().__new__(cls, value)


def rewrite(folder, change):
    """Edits the manifest and gives it a correct checksum, as another program could."""
    record = json.loads((folder / _manifest.NAME).read_bytes())
    del record["checksum"]
    change(record)
    (folder / _manifest.NAME).write_bytes(_manifest._seal(json.dumps(record).encode()[1:]))


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (training.TrainState, "jaxfluid.training:TrainState"),
        (optax.ScaleByAdamState, "optax:ScaleByAdamState"),
        (optax.MaskedNode, "optax:MaskedNode"),
        (optax.contrib.ReduceLROnPlateauState, "optax.contrib:ReduceLROnPlateauState"),
    ],
)
def test_library_classes_go_by_their_public_name(cls, name):
    assert _nodes.class_name(cls) == name
    assert _nodes.find_class(name) is cls


@pytest.mark.parametrize("module", ["jaxfluid.trainer", "jaxfluid.tdm", "jaxfluid.cli"])
def test_our_modules_that_import_other_libraries_are_never_imported(module, monkeypatch):
    monkeypatch.setattr(_nodes.importlib, "import_module", pytest.fail)
    assert _nodes.find_class(f"{module}:X") is None


def test_constructors_do_not_run(tmp_path):
    tree = [Watched(1), WatchedTuple(2)]
    checkpoint.save(tree, tmp_path / "c")
    constructed.clear()
    loaded = checkpoint.load(tmp_path / "c")
    assert loaded == tree
    assert [type(item) for item in loaded] == [Watched, WatchedTuple]
    assert not constructed


def test_a_users_module_is_never_imported(tmp_path, monkeypatch):
    source = "import collections\nState = collections.namedtuple('State', 'value')\n"
    (tmp_path / "users_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint.save(__import__("users_module").State(1), tmp_path / "c")
    del sys.modules["users_module"]
    with pytest.raises(ArgumentError, match=r"users_module.*Import it first, or pass like="):
        checkpoint.load(tmp_path / "c")
    assert "users_module" not in sys.modules
    assert checkpoint.load(tmp_path / "c", like=Watched(0)) == Watched(1)


@pytest.mark.parametrize(
    "name",
    [
        "builtins:print",
        "pathlib:Path",
        "jaxfluid.__main__:X",
        "jaxfluid.absent:X",
        "jaxfluid.nn.absent:X",
        "flax.metrics.tensorboard:X",
        "optax:ScaleByAdamState",
    ],
)
@pytest.mark.parametrize("tree", [Watched(1), WatchedTuple(1)], ids=["dataclass", "tuple"])
def test_only_the_same_kind_of_class_is_rebuilt(name, tree, tmp_path):
    checkpoint.save(tree, tmp_path / "c")
    rewrite(tmp_path / "c", lambda record: record["tree"].update({"class": name}))
    modules = set(sys.modules)
    with pytest.raises(ArgumentError, match="like="):
        checkpoint.load(tmp_path / "c")
    assert set(sys.modules) == modules


def as_format_1(record, file, offset):
    record["version"], record["arrays"]["array"]["chunks"] = 1, [[file, offset, 16, "0"]]


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["arrays"]["array"].update(dtype="|O"),
        lambda record: record["arrays"]["array"].update(shape=[2**50]),
        lambda record: record["arrays"]["array"].update(checksums=[]),
        lambda record: record["arrays"].update({"../other": record["arrays"]["array"]}),
        lambda record: record.update(subfolder="../other"),
        lambda record: as_format_1(record, "file", -1),
        lambda record: as_format_1(record, "a/../../file", 0),
        lambda record: record["tree"].update(name="absent"),
        lambda record: record["tree"].update(type="unknown"),
        lambda record: record.pop("tree"),
    ],
)
def test_an_inconsistent_manifest_is_refused(change, tmp_path):
    checkpoint.save(np.ones(2), tmp_path / "c")
    rewrite(tmp_path / "c", change)
    with pytest.raises(FormatError, match="jaxfluid.json"):
        checkpoint.load(tmp_path / "c")


def test_a_newer_format_is_refused(tmp_path):
    checkpoint.save(1, tmp_path / "c")
    rewrite(tmp_path / "c", lambda record: record.update(version=3))
    with pytest.raises(FormatError, match="version 3, newer .* reads. Upgrade jaxfluid"):
        checkpoint.load(tmp_path / "c")
