"""Weights in several files: Paddle's distributed checkpoints, and parts with an index."""

import json
import pickle
import shutil
from argparse import Namespace

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxfluid as jf
from jaxfluid.errors import FormatError
from tests.paddle.formats.kinds import assert_same
from tests.paddle.formats.test_read import BIAS, FIXTURES, STRUCTURED, WEIGHT

MIXED = {"weight": WEIGHT, "bias": BIAS.astype(jnp.bfloat16)}
GRID = np.arange(16, dtype="float32").reshape(4, 4)


@pytest.mark.parametrize("path", ["v26", "v33", "v33/0.metadata"])
def test_a_distributed_checkpoint(path):
    assert_same(jf.load(FIXTURES / "distributed" / path), MIXED)


def test_a_nested_state_dict_in_distributed_safetensors():
    assert_same(jf.load(FIXTURES / "distributed/v33_nested")["model"], MIXED)


def test_blocks_flat_ranges_and_replicas_of_two_ranks():
    assert_same(jf.load(FIXTURES / "distributed/v33_ranks"), STRUCTURED | {"moment": WEIGHT})


@pytest.mark.parametrize(
    ("name", "words"),
    [("1_0.distcp", "1_0.distcp, which is missing"), ("0.metadata", "only a part")],
)
def test_a_missing_file_of_a_distributed_checkpoint(tmp_path, name, words):
    shutil.copytree(FIXTURES / "distributed/v33_ranks", tmp_path / "c")
    (tmp_path / "c" / name).unlink()
    with pytest.raises(FormatError, match=words):
        jf.load(tmp_path / "c")


class Fields(Namespace):
    __hash__ = object.__hash__


def save_blocks(folder, blocks, save_id=0, whole=GRID, shape=(4, 4), dtype="float32"):
    """Each block is its rows' start and stop, and then its columns'."""
    listed, stored = [], {}
    for rank, (top, bottom, left, right) in enumerate(blocks):
        block, name = whole[top:bottom, left:right], f"{rank}_{save_id}.distcp"
        (folder / name).write_bytes(pickle.dumps({"w": block}, 4))
        place = {"global_offset": (top, left), "local_shape": block.shape}
        listed.append(Fields(**place, dtype=dtype, global_shape=shape))
        stored[Fields(tensor_key="w", **place)] = name
    tables = Fields(state_dict_metadata={"w": listed}, storage_metadata=stored)
    (folder / f"{save_id}.metadata").write_bytes(pickle.dumps(tables, 4))


@pytest.mark.parametrize("shape", [(4, 4), None])
def test_uneven_blocks_in_any_order(tmp_path, shape):
    save_blocks(tmp_path, [(1, 4, 3, 4), (0, 1, 0, 4), (4, 4, 0, 4), (1, 4, 0, 3)], shape=shape)
    assert_same(jf.load(tmp_path), {"w": GRID})


@pytest.mark.parametrize(
    ("blocks", "options", "words"),
    [
        ([(0, 2, 0, 4)], {}, "shards is missing"),
        ([(0, 1, 0, 4), (2, 4, 0, 4)], {"shape": None}, "shards is missing"),
        ([(0, 2, 0, 4), (1, 3, 0, 4)], {}, "overlap"),  # with the right number of elements
        ([(0, 4, 0, 4)], {"shape": (2, 8)}, "do not fit"),
        ([(0, 4, 0, 4)], {"dtype": "int32"}, "not saved together"),
    ],
)
def test_shards_that_do_not_make_the_array(tmp_path, blocks, options, words):
    save_blocks(tmp_path, blocks, **options)
    with pytest.raises(FormatError, match=words):
        jf.load(tmp_path)


def test_the_metadata_tells_float8_from_int8(tmp_path):
    whole = GRID.astype(jnp.float8_e4m3fn)
    save_blocks(tmp_path, [(0, 4, 0, 4)], whole=whole.view("int8"), dtype="float8_e4m3fn")
    assert_same(jf.load(tmp_path), {"w": whole})


def test_a_folder_gives_its_latest_save_and_never_an_earlier_one(tmp_path):
    for save_id in (2, 10):
        save_blocks(tmp_path, [(0, 4, 0, 4)], save_id, GRID + save_id)
    assert_same(jf.load(tmp_path), {"w": GRID + 10})
    assert_same(jf.load(tmp_path / "2.metadata"), {"w": GRID + 2})
    (tmp_path / "10.metadata").unlink()
    with pytest.raises(FormatError, match="10.metadata is missing"):
        jf.load(tmp_path)


def test_metadata_that_an_earlier_save_left(tmp_path):
    save_blocks(tmp_path, [(0, 4, 0, 4)])
    for part in ({"w": GRID, "new": GRID}, {"w": GRID[:2]}):
        jf.paddle.save(part, tmp_path / "0_0.distcp")
        with pytest.raises(FormatError, match="not saved together"):
            jf.load(tmp_path)


def write_index(path, files):
    path.write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.fixture(params=["pdparams", "safetensors"])
def index(request, tmp_path):
    save = jf.paddle.save if request.param == "pdparams" else safetensors.numpy.save_file
    files = {k: f"model-0000{i}-of-00002.{request.param}" for i, k in enumerate(STRUCTURED, 1)}
    for key, name in files.items():
        save({key: STRUCTURED[key]}, tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    write_index(path := tmp_path / f"model.{request.param}.index.json", files)
    return path


def test_an_index_opens_from_any_of_its_paths(index):
    write_index(index.with_name("optimizer.safetensors.index.json"), {"m": "optimizer.safetensors"})
    for path in (index, index.parent, str(index).removesuffix(".index.json")):
        assert_same(jf.load(path), STRUCTURED)


def test_a_key_that_the_index_leaves_out_is_not_lost(tmp_path):
    jf.paddle.save(STRUCTURED, tmp_path / "a.pdparams")
    write_index(tmp_path / "m.index.json", {"bias": "a.pdparams"})
    assert_same(jf.load(tmp_path), STRUCTURED)


def test_an_index_that_does_not_fit_its_parts(index):
    files = json.loads(index.read_text())["weight_map"]
    for name, words in [
        (files["weight"], "lacks it"),
        ("absent", "absent, which is missing"),
        (f"../{index.parent.name}/{files['bias']}", "not a file within its folder"),
        (str(index.with_name(files["bias"])), "not a file within its folder"),
        (None, "not a file within its folder"),
    ]:
        write_index(index, files | {"bias": name})
        with pytest.raises(FormatError, match=words):
            jf.load(index)


def test_one_part_is_never_taken_for_the_model(index):
    index.unlink()
    next(index.parent.glob("model-00002*")).unlink()
    with pytest.raises(FormatError, match="only a part"):
        jf.load(index.parent)


def test_a_whole_file_beside_an_index_must_be_named(index):
    jf.io.convert(index, str(index).removesuffix(".index.json"))
    with pytest.raises(FormatError, match="several sets"):
        jf.load(index.parent)


def test_a_folder_with_one_safetensors_file(tmp_path):
    safetensors.numpy.save_file(STRUCTURED, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert_same(jf.load(tmp_path), STRUCTURED)


@pytest.mark.parametrize(
    ("metadata", "other", "dtype"),
    [
        ({"format": "np"}, "float32", jnp.bfloat16),
        ({"format": "np"}, "uint32", np.uint16),
        ({"format": "np", "by": "me"}, "float32", np.uint16),
        ({"format": "pt"}, "float32", np.uint16),
        (None, "float32", np.uint16),
    ],
)
def test_uint16_is_bfloat16_only_in_paddlenlps_safetensors(tmp_path, metadata, other, dtype):
    state = {"w": MIXED["bias"].view("uint16"), "other": np.ones(1, other)}
    safetensors.numpy.save_file(state, tmp_path / "a", metadata)
    jf.io.convert(tmp_path / "a", tmp_path / "b.safetensors")
    for name in ("a", "b.safetensors"):
        assert_same(jf.load(tmp_path / name), state | {"w": state["w"].view(dtype)})
