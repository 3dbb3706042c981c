import contextlib
import io
import json
import pickle
import re
import shutil
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.io._convert import _FORMATS
from tests.paddle.formats.kinds import KINDS, assert_same

ONE = np.ones(2, "float32")


@pytest.mark.parametrize(
    "target", ["b", "b.pdparams", "b.safetensors", "b.npz", "b --to uncombined", "b --to npz"]
)
def test_there_and_back_keeps_every_bit(run, target):
    jf.save(KINDS, "a")
    name, *options = target.split()
    assert run("convert", "a", name, *options)[::2] == (0, "")
    assert run("convert", name, "c")[::2] == (0, "")
    assert_same(jf.load(name), KINDS)
    assert_same(jf.load("c"), KINDS)
    entries = json.loads(run("inspect", name, "--json")[1])["entries"]
    assert {e["name"]: (tuple(e["shape"]), e["dtype"], e["bytes"]) for e in entries} == {
        key: (array.shape, array.dtype.name, array.nbytes) for key, array in KINDS.items()
    }


def test_a_train_state(run):
    jf.save(jf.TrainState.create({"w": ONE}, {}, jf.optimizer.Adam(0.1), jax.random.key(0)), "a")
    assert "params/w" in run("inspect", "a")[1]
    assert "without the optimizer state" in run("convert", "a", "b.npz")[2]
    assert_same(jf.load("b.npz"), {"w": ONE})


def test_a_program(run, monkeypatch):
    jf.save_program(lambda x: x + 1, {}, {}, "a", [ONE], gradient=False)
    assert run("convert", "a", "b")[::2] == (0, "")
    out = run("inspect", "b")[1]
    assert "format: jaxfluid program" in out
    assert re.search(r"^feed: x float32\[2\]\nfetch: \w+ float32\[2\]\nname", out, re.MULTILINE)
    assert jf.load_program("b")[0]({}, {}, ONE)[0].tolist() == [2, 2]
    assert "without the program" in run("convert", "a", "b.pdparams")[2]
    monkeypatch.setattr("jaxfluid.export._stablehlo.deserialize", lambda _: 1 / 0)
    assert "unsupported: JAX" in run("inspect", "b")[1]


def test_the_help_of_convert_lists_every_format(run):
    jf.save({"w": ONE}, "a")
    listed = run("convert", "--help")[1].partition("--to FORMAT")[2]
    assert all(name in listed for name in _FORMATS)
    assert run("convert", "a", "b.pdiparams", "--to", "pdiparams")[0] == 0


def test_names_for_a_combined_file(run):
    jf.paddle.save({"b": ONE, "a": 2 * ONE}, "a.pdiparams")
    assert run("convert", "a.pdiparams", "b.npz")[0] == 1
    assert run("convert", "a.pdiparams", "b.npz", "--names", "b,a")[0] == 0
    assert_same(jf.load("b.npz"), {"b": ONE, "a": 2 * ONE})


def test_keys_stay_text(run):
    jf.paddle.save({"[/bold]\x1b[2J\n" + "x" * 200: ONE}, "a.pdparams")
    out = run("inspect", "a.pdparams", "--verify")[1]
    assert "[/bold]\\x1b[2J\\n" + "x" * 200 in out
    assert "no checksums" in out


def test_names_in_an_ascii_locale(run):
    jf.paddle.save({"é": ONE}, "a.pdiparams")
    out = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with contextlib.redirect_stdout(out):
        status, _, _ = run("inspect", "a.pdiparams", "--names", "\udcc3\udca9")
    assert status == 0 and b"\n\\xe9 " in out.buffer.getvalue()


def test_verify(run):
    jf.save({"w": (array := np.arange(1000.0))}, "a")
    assert "Every checksum matches" in run("inspect", "a", "--verify")[1]
    for file in filter(Path.is_file, Path("a").rglob("*")):
        file.write_bytes(file.read_bytes().replace(array[5:7].tobytes(), bytes(16)))
    status, _, err = run("inspect", "a", "--verify")
    assert status == 1 and "checksum" in err


@pytest.mark.parametrize(
    ("tree", "target", "words"),
    [
        ({"a": {"b": ONE}, "a.b": ONE}, "b.npz", "both be named 'a.b'"),
        ({"note": "text"}, "b.safetensors", "'note' is a str"),
        ({"ids": ONE.astype("uint16")}, "b.pdparams", "'ids' has the dtype uint16"),
        ({"w": ONE}, "b.pt", "--to"),
        ({"w": ONE}, "b.onnx", "holds only weights"),
        ({"w": ONE}, "b.npz --to pdparams", "does not fit"),
        ({"w": ONE}, "a", "the source itself"),
    ],
)
def test_refusals_write_nothing(run, tree, target, words):
    jf.save(tree, "a")
    status, _, err = run("convert", "a", *target.split())
    assert status == 1 and words in err
    assert list(Path().iterdir()) == [Path("a")]


@pytest.mark.parametrize("array", [np.array([{}]), np.zeros(2, "V2")])
def test_npz_with_pickles_or_nameless_bytes(run, array):
    np.savez("a.npz", w=array)
    assert "pickled objects or bytes" in run("inspect", "a.npz")[2]


def test_a_combined_file_takes_the_order_of_the_automatic_names(tmp_path):
    table = {"z": "linear_0.w_0", "a": "linear_1.w_0", "again": "linear_0.w_0"}
    saved = {"z": ONE, "a": 2 * ONE, "again": ONE, "StructuredToParameterName@@": table}
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps(saved, 4))
    with pytest.warns(jf.JaxfluidWarning):
        jf.io.convert(tmp_path / "m.pdparams", tmp_path / "m.pdiparams")
    loaded = jf.load(tmp_path / "m.pdiparams", names=["linear_0.w_0", "linear_1.w_0"])
    np.testing.assert_array_equal(list(loaded.values()), [ONE, 2 * ONE])


def test_converting_never_replaces_the_source(tmp_path):
    jf.paddle.save({"a": ONE}, tmp_path / "m.pdparams")
    for source in (tmp_path / "m", tmp_path):
        with pytest.raises(jf.JaxfluidError, match="the source itself"):
            jf.io.convert(source, tmp_path / "m.pdparams")
    jf.paddle.save_params({"a": ONE, "b": ONE}, tmp_path / "weights")
    with pytest.raises(jf.JaxfluidError, match="holds the source"):
        jf.io.convert(tmp_path / "weights/a", tmp_path / "weights", to="uncombined")


@pytest.mark.parametrize(
    "target", ["b", "b.pdparams", "b.safetensors", "b.npz", "b --to uncombined"]
)
def test_a_conversion_replaces_only_its_own_result(run, target):
    np.savez("other.npz", w=3 * ONE)
    for value in (ONE, 2 * ONE):
        np.savez("a.npz", w=value)
        assert run("convert", "a.npz", *target.split())[0] == 0
    status, _, err = run("convert", "other.npz", *target.split())
    assert status == 1 and "--force" in err
    assert_same(jf.load(target.split()[0]), {"w": 2 * ONE})
    assert run("convert", "other.npz", *target.split(), "--force")[0] == 0
    assert_same(jf.load(target.split()[0]), {"w": 3 * ONE})


def test_swapped_arguments_lose_nothing(run):
    jf.save({"w": ONE}, "final")
    assert run("convert", "final", "old.npz")[0] == 0
    jf.save({"w": 2 * ONE}, "final")
    with pytest.raises(jf.JaxfluidError, match="overwrite=True"):
        jf.io.convert("old.npz", "final")
    assert_same(jf.load("final"), {"w": 2 * ONE})


def test_force_spares_the_source_and_a_folder_of_other_things(run):
    shutil.copytree(Path(__file__).parents[1] / "paddle/program/models/v33/text", "text")
    assert "source itself" in run("convert", "text/model", "text/model.pdiparams", "--force")[2]
    np.savez("a.npz", w=ONE)
    assert "not a jaxfluid checkpoint" in run("convert", "a.npz", "text", "--force")[2]


def test_two_arrays_under_one_automatic_name_are_refused(run):
    saved = {"a": ONE, "b": 2 * ONE, "StructuredToParameterName@@": {"a": "w", "b": "w"}}
    Path("m.pdparams").write_bytes(pickle.dumps(saved, 4))
    assert "they differ" in run("convert", "m.pdparams", "m.pdiparams")[2]


@pytest.mark.parametrize("shape", [f"({2**40},)", f"(0, {2**70})", "(" * 4000])
def test_an_npz_header_with_an_impossible_shape(run, shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode()
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("w.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header)
    assert "Cannot read a.npz" in run("inspect", "a.npz")[2]
