"""Whatever a file holds, the result is a clean load or one of our errors."""

import contextlib
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import FormatError
from jaxfluid.paddle._proto import TensorDesc

FIXTURES = Path(__file__).parent / "fixtures"
FILES = sorted(str(p.relative_to(FIXTURES)) for p in FIXTURES.glob("v*/**/*") if p.is_file())
FILES.append("distributed/v33_ranks/0.metadata")
MUTATIONS = int(os.environ.get("JAXFLUID_MUTATIONS", "100"))


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        size = rng.choice([1, 1, 2, 4, 8])
        match rng.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[other : other + 4 * size]
            case 3:
                data[at : at + size] = rng.choice([b"\0", b"\x7f", b"\xff"]) * size
            case 4 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case _:
                data[at : at + size] = rng.randbytes(size)
    return data


@pytest.mark.filterwarnings("ignore:.*invalid.*escape:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.*jaxfluid does not rebuild")
@pytest.mark.parametrize("name", FILES)
def test_mutations(name, tmp_path):
    release, first, *inside = Path(name).parts
    shutil.copytree(FIXTURES / release, tmp_path / release)
    load = jf.load_persistables if "optimizers" in inside else jf.load
    data, rng = (FIXTURES / name).read_bytes(), random.Random(name)
    for _ in range(MUTATIONS):  # After a failure, the file at fault is still in tmp_path.
        (tmp_path / name).unlink()  # ext4 flushes a file that is overwritten, which is slow.
        (tmp_path / name).write_bytes(mutate(data, rng))
        with contextlib.suppress(jf.JaxfluidError):
            load(tmp_path / release / first)


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "file").write_bytes(data)
        return jf.load(tmp_path / "file")

    return load


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_is_called(load, tmp_path, protocol):
    made = str(tmp_path / "made")
    for call in (Calls(os.mkdir, made), Calls(eval, f"__import__('os').mkdir({made!r})", {})):
        with pytest.raises(FormatError, match="runs no code|in a way that Paddle does not"):
            load(pickle.dumps({"w": call}, protocol))
    assert not Path(made).exists()


def test_nothing_is_imported(load, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("x = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(FormatError, match="planted.x"):
        load(b"\x80\2cplanted\nx\n.")
    assert "planted" not in sys.modules


def test_a_raw_tensor_is_looked_up_without_eval(load):
    assert load(pickle.dumps([Calls(eval, "data", {"data": np.ones(1)})], 4)) == [1.0]


def test_only_arrays_of_numbers(load):
    with pytest.raises(FormatError, match="not of numbers"):
        load(pickle.dumps(np.array([None]), 4))


def test_python_2_strings(load):
    data = (
        b"\x80\2}U\1wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\1\x85cnumpy\ndtype\nU\2f4K\0K\1\x87R(K\3U\1<NNNtb\x89U\4\0\0\x80?tbs."
    )
    assert load(data) == {"w": 1.0}


def test_split_arrays(load):
    entry = {"OriginShape": (2, 2), "slices": ["w@@.0", "w@@.1"]}
    state = {"w@@.0": np.arange(3), "w@@.1": np.array([3]), "UnpackBigParamInfor@@": {"w": entry}}
    assert {k: v.tolist() for k, v in load(pickle.dumps(state, 2)).items()} == {
        "w": [[0, 1], [2, 3]]
    }
    for shape in ((5,), np.empty((2**40, 0))):
        entry["OriginShape"] = shape
        with pytest.raises(FormatError, match="slices"):
            load(pickle.dumps(state, 2))


def test_nesting_of_a_pickle(load):
    assert load(b"\x80\2N" + b"\x85" * 64 + b".")
    for depth in (65, 20_000):
        with pytest.raises(FormatError, match="64 deep"):
            load(b"\x80\2N" + b"\x85" * depth + b".")


def test_sharing_in_a_pickle(load):
    cycle, doubled, array = [], [], np.zeros(1000)
    cycle.append(cycle)
    for _ in range(50):
        doubled = [doubled, doubled]
    assert len(load(pickle.dumps([array] * 16, 4))) == 16
    for value in (cycle, doubled, [array] * 17):
        with pytest.raises(FormatError, match="repeats"):
            load(pickle.dumps(value, 4))


def dense(*shape):
    description = TensorDesc(dtype=5, dims=shape).SerializeToString()
    return bytes(16) + len(description).to_bytes(4, "little") + description + bytes(4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dense(2**50), "cut short"),
        (dense(-1), "claims the shape"),
        (dense(0, 2**62), "claims the shape"),
        (dense(*[1] * 33), "claims the shape"),
        (bytes(4) + (33).to_bytes(8, "little"), "33 LoD levels"),
        (bytes(16) + b"\xff" * 4, "claims a description"),
        (b"\x80\4\x8e" + (2**50).to_bytes(8, "little") + b".", "pickle"),
        (b"\xff\xff\xff\x7f\0\0\0\0{}", "safetensors"),
    ],
    ids=range(8),
)
def test_claimed_sizes(load, data, message):
    with pytest.raises(FormatError, match=message):
        load(data)


def test_nesting_of_folders(tmp_path):
    deep = tmp_path.joinpath(*"d" * 64)
    deep.mkdir(parents=True)
    (deep / "w").write_bytes(dense(*[1] * 32))
    assert len(jf.load(tmp_path)) == 1
    (deep / "d").mkdir()
    with pytest.raises(FormatError, match="64 folders deep"):
        jf.load(tmp_path)


def test_links_that_fan_out(tmp_path):
    for level in range(21):
        (tmp_path / str(level)).mkdir()
        for name in "ab" if level else "":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level - 1))
    with pytest.raises(FormatError, match="Over 16 paths"):
        jf.load(tmp_path / "20")
