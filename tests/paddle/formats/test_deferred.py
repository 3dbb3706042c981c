"""Reading and writing one array at a time."""

import json
import pickle
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxfluid as jf
from jaxfluid._files import Deferred
from jaxfluid.errors import ArgumentTypeError, FormatError
from jaxfluid.paddle.formats import FILE_FORMATS, read
from tests.paddle.formats.kinds import KINDS, assert_same
from tests.paddle.formats.test_read import FIXTURES, WEIGHT


def save_in_parts(state, path):
    """Two pickles, of two protocols, whose keys take turns."""
    files = {key: f"{i % 2}.pdparams" for i, key in enumerate(state)}
    for name, protocol in (("0.pdparams", 2), ("1.pdparams", 4)):
        part = {key: np.asarray(state[key]) for key in state if files[key] == name}
        path.with_name(name).write_bytes(pickle.dumps(part, protocol))
    path.write_text(json.dumps({"weight_map": files}))


WRITERS = {
    "a.safetensors": FILE_FORMATS["safetensors"].write,
    "a.npz": FILE_FORMATS["npz"].write,
    "a.pdparams": jf.paddle.save,
    "a.pdiparams": jf.paddle.save,
    "folder": jf.paddle.save_params,
}
SOURCES = WRITERS | {"a.index.json": save_in_parts}


def deferred(path, state):
    return read(
        path, names=list(state) if path.suffix == ".pdiparams" else None, deferred=True
    ).value


@pytest.mark.parametrize("name", WRITERS)
def test_deferred_arrays_are_read_and_written_exactly(tmp_path, name):
    state = KINDS | {"long": np.arange(1000.0)}
    WRITERS[name](state, tmp_path / name)
    found = deferred(tmp_path / name, state)
    assert {k: (type(a), a.shape, a.dtype) for k, a in found.items()} == {
        k: (Deferred, a.shape, a.dtype) for k, a in state.items()
    }
    found["long"] = Deferred((1000,), np.dtype(">f8"), lambda: np.arange(1000, dtype=">f8"))
    WRITERS[name](found, copy := tmp_path / f"copy_{name}")
    assert_same({key: array.read() for key, array in deferred(copy, state).items()}, state)


@pytest.mark.parametrize("name", SOURCES)
def test_a_copy_holds_few_arrays_at_once(tmp_path, name):
    state = {f"w{i}": np.full(2**14, i, "float32") for i in range(48)}
    SOURCES[name](state, tmp_path / name)
    target = name if name in WRITERS else "a.safetensors"
    write, copy = WRITERS[target], tmp_path / f"copy_{target}"
    tracemalloc.start()
    try:
        write(deferred(tmp_path / name, state), copy)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * state["w0"].nbytes
    assert_same({key: array.read() for key, array in deferred(copy, state).items()}, state)


@pytest.mark.parametrize("name", SOURCES)
def test_a_file_that_changed_is_not_read(tmp_path, name):
    state = dict.fromkeys("ab", np.ones(1000))
    SOURCES[name](state, tmp_path / name)
    found = deferred(tmp_path / name, state)
    SOURCES[name](dict.fromkeys("ab", np.zeros(1001)), tmp_path / name)
    with pytest.raises(FormatError, match="changed while it was being read"):
        found["b"].read()


@pytest.mark.parametrize("name", WRITERS)
def test_a_refusal_reads_nothing(tmp_path, name):
    unread = Deferred((2,), np.dtype("float32"), pytest.fail)
    for dtype, words in ((jax.random.key(0).dtype, "PRNG key"), (np.dtype("U1"), "has the dtype")):
        with pytest.raises(ArgumentTypeError, match=words):
            WRITERS[name]({"a": unread, "b": Deferred((), dtype, pytest.fail)}, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_selected_rows_with_unused_slots(tmp_path):
    table = read(FIXTURES / "v18/rows", deferred=True).value
    assert isinstance(table.rows, Deferred) and isinstance(table.values, Deferred)
    jf.paddle.save_params({"t": jf.SelectedRows(table.rows, table.values, 5)}, tmp_path)
    table = jf.load(tmp_path)["t"]
    assert (table.rows.tolist(), table.values.tolist()) == ([2], WEIGHT[1:].tolist())


def test_a_split_array_is_joined_when_it_is_read(tmp_path):
    table = {"w": {"OriginShape": (2, 300), "slices": ["a", "b"]}}
    state = {"a": np.arange(400), "b": np.arange(400, 600), "UnpackBigParamInfor@@": table}
    (tmp_path / "a").write_bytes(pickle.dumps(state, 2))
    (array,) = read(tmp_path / "a", deferred=True).value.values()
    np.testing.assert_array_equal(array.read(), np.arange(600).reshape(2, 300), strict=True)


def test_the_safetensors_library_reads_ours_and_finds_them_aligned(tmp_path):
    state = {key: array for key, array in KINDS.items() if key != "bfloat16"} | {'é"': WEIGHT}
    FILE_FORMATS["safetensors"].write(state, tmp_path / "a")
    assert_same(safetensors.numpy.load_file(tmp_path / "a"), state)
    data = (tmp_path / "a").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for key, entry in json.loads(data[8:start]).items():
        assert (start + entry["data_offsets"][0]) % state[key].itemsize == 0
