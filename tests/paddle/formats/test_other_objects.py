"""What is not Paddle's: extras in a pickle, PyTorch's files and archives."""

import argparse
import collections
import datetime
import os
import pathlib
import pickle
import shutil
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError, FormatError
from tests.paddle.formats.kinds import assert_same
from tests.paddle.formats.test_damaged_files import Calls
from tests.paddle.formats.test_read import STRUCTURED, WEIGHT


@pytest.fixture(params=[2, 4, 5])
def beside_weights(request, tmp_path):
    def load(extra):
        (tmp_path / "a").write_bytes(pickle.dumps({"model": STRUCTURED, "x": extra}, request.param))
        tree = jf.load(tmp_path / "a")
        assert_same(tree["model"], STRUCTURED)
        return tree["x"]

    return load


def test_extras_do_not_block_the_weights(beside_weights):
    cycle = argparse.Namespace()
    cycle.children = [cycle]
    extras = [pathlib.Path("out"), datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC), {1, 2}]
    extras += [frozenset("a"), collections.deque([1]), collections.defaultdict(list, a=[1]), 1j]
    extras += [np.array([None, "a"]), np.datetime64("2024"), np.float32, {(1, 2): 3}, cycle]
    assert all("__pickled__" in record for record in beside_weights(extras))


def test_an_extra_keeps_its_data(beside_weights):
    record = {"__pickled__": "argparse.Namespace", "state": {"lr": 0.5}}
    assert beside_weights(argparse.Namespace(lr=np.float64(0.5))) == record
    assert beside_weights(np.array(["cat", "é"])).tolist() == ["cat", "é"]


def test_an_extra_is_neither_called_nor_imported(beside_weights, tmp_path, monkeypatch):
    made = str(tmp_path / "made")
    assert beside_weights(Calls(os.mkdir, made))["args"] == (made,)
    assert not pathlib.Path(made).exists()
    (tmp_path / "planted.py").write_text("x = 1")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "b").write_bytes(pickle.dumps([WEIGHT], 2)[:-1] + b"cplanted\nx\na.")
    assert jf.load(tmp_path / "b")[1] == {"__pickled__": "planted.x"}
    assert "planted" not in sys.modules


def test_arrays_in_an_unknown_object_are_kept_and_never_taken_for_a_weight(beside_weights):
    with pytest.warns(jf.JaxfluidWarning, match="argparse.Namespace"):
        record = beside_weights(argparse.Namespace(weight=WEIGHT))
    assert_same(record["state"], {"weight": WEIGHT})
    with pytest.raises(ArgumentError, match="not an array"):
        jf.from_state_dict(jf.nn.Linear(2, 3), STRUCTURED | {"weight": record})


def test_another_librarys_array_is_not_passed_over(beside_weights):
    with pytest.warns(jf.JaxfluidWarning, match="jax"):
        beside_weights(jnp.asarray(WEIGHT))
    with pytest.raises(FormatError, match="not of numbers that Paddle has"):
        beside_weights(WEIGHT.astype(jnp.bfloat16))


def test_weights_that_are_all_inside_an_object_are_refused(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps({"model": argparse.Namespace(w=WEIGHT)}, 4))
    with pytest.raises(FormatError, match="argparse.Namespace.*plain dict"):
        jf.load(tmp_path / "a")


def test_pytorchs_files_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    (tmp_path / "legacy").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001))
    (tmp_path / "plain").write_bytes(b"\x80\2ctorch._utils\n_rebuild_tensor_v2\n)R.")
    for path in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(FormatError, match="is a PyTorch file.*safetensors"):
            jf.load(path)


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_archives_are_named(tmp_path, kind):
    jf.paddle.save(STRUCTURED, tmp_path / "model/a.pdparams")
    with pytest.raises(FormatError, match="archive.*Unpack it"):
        jf.load(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "model"))
