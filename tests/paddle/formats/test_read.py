"""Opening Paddle's files as a user would. `fixtures/generate.py` wrote them with real Paddle."""

import json
import logging
import os
import shutil
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError, FormatError, NotFoundError
from jaxfluid.paddle.formats import read

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHT = np.arange(6, dtype="float32").reshape(2, 3) / 4
BIAS = np.array([-1, 0, 1], "float32")
IDS = np.array([2**40 + 1, -3], "int64")
AUTOMATIC = {"linear_0.b_0": BIAS, "linear_0.w_0": WEIGHT}
STRUCTURED = {"weight": WEIGHT, "bias": BIAS}
FOLDER_READERS = pytest.mark.parametrize("load", [jf.load, jf.uncombined_weight_to_state_dict])


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(state[key], array, strict=True)


def write_safetensors(path, entries, data):
    text = json.dumps(entries).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.fixture
def weights(tmp_path):
    return shutil.copytree(FIXTURES / "v18/uncombined", tmp_path / "weights")


@pytest.fixture
def combined(tmp_path):
    return shutil.copytree(FIXTURES / "v18/combined", tmp_path / "combined")


def test_no_fixture_holds_a_path():
    for path in FIXTURES.glob("[dv]*/**/*"):
        assert path.is_dir() or b".py" not in path.read_bytes(), path


@pytest.mark.parametrize(
    "path",
    [
        *(f"v18/uncombined/{name}" for name in ("", "__model__")),
        *(f"v18/combined/{name}" for name in ("", "__model__", "params")),
        *(f"v26/export/{name}" for name in ("", "model", "model.pdmodel", "model.pdiparams")),
        *(f"v33/export/{name}" for name in ("", "model", "model.json", "model.pdiparams")),
    ],
)
def test_an_export_opens_from_any_of_its_paths(path):
    assert_same(jf.load(f"{FIXTURES}/{path}"), AUTOMATIC)


@pytest.mark.parametrize("path", ["v18/state", "v26/state.pdparams", "v33/state.pdparams"])
def test_a_state_dict_comes_without_its_name_table(path):
    loaded = read(FIXTURES / path)
    assert_same(loaded.value, STRUCTURED)
    assert loaded.automatic_names.keys() == STRUCTURED.keys()


@pytest.mark.parametrize("release", ["v26", "v33"])
def test_other_objects(release):
    nested = jf.load(FIXTURES / release / "nested")
    assert_same(nested.pop("model"), STRUCTURED)
    assert nested == {"epoch": 3}
    np.testing.assert_array_equal(jf.load(FIXTURES / release / "tensor"), IDS, strict=True)
    slots = jf.load(FIXTURES / release / "state.pdopt")
    assert slots.pop("LR_Scheduler") == {"last_epoch": 0, "last_lr": 0.5}
    assert_same(slots, {f"{k}_velocity_0": np.ones_like(v) for k, v in AUTOMATIC.items()})


@pytest.mark.parametrize(
    "path", ["v26/dtypes.pdparams", "v33/dtypes.pdparams", "v33/dtypes.safetensors"]
)
def test_dtypes_are_kept(path):
    floats = {"float64": WEIGHT.astype("float64"), "bfloat16": WEIGHT.astype(jnp.bfloat16)}
    assert_same(jf.load(FIXTURES / path), floats | {"int64": IDS})


def test_float8_in_safetensors_keeps_its_bits(tmp_path):
    # Bytes and values from the formats' definitions, in a file that is spelt out here.
    stored = {
        "e4m3": ("F8_E4M3", b"\x38\xc0\x7e", jnp.float8_e4m3fn, [1, -2, 448]),
        "e5m2": ("F8_E5M2", b"\x3c\xc0\x7b", jnp.float8_e5m2, [1, -2, 57344]),
        "e8m0": ("F8_E8M0", b"\x7f\x80\x7e", jnp.float8_e8m0fnu, [1, 2, 0.5]),
    }
    entries = {
        key: {"dtype": name, "shape": [3], "data_offsets": [3 * i, 3 * i + 3]}
        for i, (key, (name, *_)) in enumerate(stored.items())
    }
    write_safetensors(tmp_path / "a", entries, b"".join(data for _, data, *_ in stored.values()))
    expected = {key: np.array(values, dtype) for key, (*_, dtype, values) in stored.items()}
    assert_same(jf.load(tmp_path / "a"), expected)
    jf.io.convert(tmp_path / "a", tmp_path / "b.safetensors")
    assert_same(jf.load(tmp_path / "b.safetensors"), expected)


@pytest.mark.parametrize(
    ("dtype", "shape", "offsets", "message"),
    [
        ("F4", [4], [0, 2], "'w' as F4"),
        ("U8", [1] * 99 + [2], [0, 2], "'w' as U8"),
        ("U8", [1], [1, 2], "Cannot read the safetensors"),  # A gap would shift what is read.
        ("U8", [1], [0, 1], "Cannot read the safetensors"),
        ("U8", [2**40], [0, 2], "Cannot read the safetensors"),
    ],
)
def test_safetensors_that_cannot_be_read_exactly(dtype, shape, offsets, message, tmp_path):
    entries = {"w": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}
    write_safetensors(tmp_path / "a", entries, b"ab")
    with pytest.raises(FormatError, match=message):
        jf.load(tmp_path / "a")


def test_selected_rows():
    table = jf.load(FIXTURES / "v18/rows")
    assert (table.rows.tolist(), table.height) == ([7, 2], 10)
    np.testing.assert_array_equal(table.values, WEIGHT, strict=True)


def test_a_pickled_decay_goes_on_where_it_stopped(weights):
    (weights / "optimizers/notes.txt").write_text("stray")
    state_dict, decays = jf.load_persistables(weights)
    assert_same(state_dict, AUTOMATIC)
    assert list(decays) == ["sgd"]
    assert jf.optimizer.current_lr(decays["sgd"]) == 0.125


@FOLDER_READERS
def test_home_slash_links_and_nesting(load, weights, monkeypatch):
    monkeypatch.setenv("HOME", str(weights.parent))
    (weights.parent / "link").symlink_to(weights)
    (weights / "linear_0.w_0").rename(weights.parent / "blob")
    (weights / "linear_0.w_0").symlink_to("../blob")
    (weights / "a/b").mkdir(parents=True)
    (weights / "a/b/c").symlink_to(weights / "linear_0.b_0")
    (weights / "a/loop").symlink_to(weights)
    (weights / "up").symlink_to("..")
    assert_same(load("~/link/"), AUTOMATIC | {"a/b/c": BIAS})


@FOLDER_READERS
def test_strays_are_skipped_and_logged(load, weights, caplog):
    (weights / "README").write_text("notes")
    (weights / "_SUCCESS").touch()
    (weights / ".hidden").write_bytes(bytes(9))
    os.mkfifo(weights / "pipe")
    with caplog.at_level(logging.INFO, "jaxfluid.paddle"):
        assert_same(load(weights), AUTOMATIC)
    for name in ("README", "_SUCCESS", ".hidden", "pipe", "__model__"):
        assert name in caplog.text


@FOLDER_READERS
def test_a_tensor_of_the_wrong_length_is_an_error(load, weights):
    path = weights / "linear_0.w_0"
    data = path.read_bytes()
    for damaged in (*(data[:size] for size in range(1, len(data))), data + b"x"):
        path.unlink()  # ext4 flushes a file that is overwritten, which is slow.
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match="linear_0.w_0 starts as a Paddle tensor"):
            load(weights)


@FOLDER_READERS
def test_a_broken_link_is_an_error(load, weights):
    (weights / "lost").symlink_to("nowhere")
    with pytest.raises(NotFoundError, match="lost is a link to nothing"):
        load(weights)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("linear_1.w_0", b"", "is empty"),
        ("sub/TDM_Tree_Emb", b"", "is empty"),
        ("fc.weight", b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("linear_1.w_0_moment1_0", b"<html>Not found", "is not a tensor"),
    ],
)
def test_a_lost_tensor_is_an_error(weights, name, content, words):
    (weights / name).parent.mkdir(exist_ok=True)
    (weights / name).write_bytes(content)
    for load in (jf.load, jf.uncombined_weight_to_state_dict, jf.load_persistables):
        with pytest.raises(FormatError, match=f"{name} {words}"):
            load(weights)


def test_empty_notes_and_markers_are_no_tensors(weights):
    for name in ("_SUCCESS", "train.log", "__init__.py", "workerlog.0", ".gitkeep"):
        (weights / name).touch()
    np.testing.assert_array_equal(jf.load(weights)["linear_0.w_0"], WEIGHT)


def test_a_declared_weight_must_be_there(weights):
    (weights / "linear_0.w_0").unlink()
    with pytest.raises(FormatError, match="declares linear_0.w_0"):
        jf.load(weights)
    assert list(jf.uncombined_weight_to_state_dict(weights)) == ["linear_0.b_0"]


def test_one_weight_opens_beside_its_program(weights):
    np.testing.assert_array_equal(jf.load(weights / "linear_0.w_0"), WEIGHT)


def test_a_combined_file_is_never_its_first_tensor(combined, weights):
    with pytest.raises(FormatError, match="is a combined file"):
        jf.uncombined_weight_to_state_dict(combined)
    shutil.copy(combined / "params", weights)
    with pytest.raises(FormatError, match="several sets of weights"):
        jf.load(weights)
    shutil.copy(weights / "linear_0.b_0", combined / "params")  # as if cut after it
    for path in (combined, combined / "params"):
        with pytest.raises(FormatError, match="declares 2"):
            jf.load(path)


def test_names_stand_in_for_a_program(combined):
    (combined / "__model__").unlink()
    for path in (combined, combined / "params"):
        assert_same(jf.load(path, names=["linear_0.w_0", "linear_0.b_0"]), AUTOMATIC)
        with pytest.raises(FormatError, match="names="):
            jf.load(path)
    for names in (["a"], ["a", "a"], "ab", 2):
        with pytest.raises(ArgumentError, match="names"):
            jf.load(combined, names=names)


def test_weights_beside_a_checkpoint(weights):
    jf.save({"zeros": np.zeros(5000)}, weights / "run")
    assert_same(jf.load(weights), AUTOMATIC)
    assert_same(jf.uncombined_weight_to_state_dict(weights), AUTOMATIC)
    for name in AUTOMATIC:
        (weights / name).unlink()
    with pytest.raises(FormatError, match="Name one of those in it"):
        jf.load(weights)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b"hello", "neither"), (b"version https://git-lfs.github", "git lfs pull")],
)
def test_what_is_not_weights(tmp_path, data, message):
    (tmp_path / "model.pdparams").write_bytes(data)
    with pytest.raises(FormatError, match=message):
        jf.load(tmp_path / "model.pdparams")


@FOLDER_READERS
def test_wrong_paths(load, tmp_path):
    with pytest.raises(NotFoundError):
        load(tmp_path / "absent")
    for path in (tmp_path, tmp_path / ("x" * 300), "", None):
        with pytest.raises(jf.JaxfluidError):
            load(path)


def test_peak_memory_is_the_data(tmp_path):
    array = np.ones(2**20, "float32")
    jf.paddle.save_params(dict.fromkeys("ab", array), tmp_path)
    tracemalloc.start()
    try:
        jf.uncombined_weight_to_state_dict(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * 2 * array.nbytes


def test_safetensors_are_read_straight_into_their_arrays(tmp_path):
    size = 1 << 22
    entries = {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    write_safetensors(tmp_path / "a", entries, b"\1" * size)
    jf.load(tmp_path / "a")  # Imports are not counted.
    tracemalloc.start()
    array = jf.load(tmp_path / "a")["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert array.all() and size < peak < 1.1 * size
