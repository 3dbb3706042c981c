import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from jaxfluid import checkpoint
from jaxfluid.checkpoint import _orbax, _writer, _zarr
from jaxfluid.errors import FormatError, StorageError


def test_stock_orbax_reads_the_arrays_by_their_dotted_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(_zarr, "CHUNK_BYTES", 64)
    monkeypatch.setattr(_zarr, "SMALL_BYTES", 64)
    dtypes = ["?", "i1", "u8", "f2", ">f4", "c16", *_orbax._EXTENDED_DTYPES]
    params = {f"fc.{i}": np.arange(-3, 4).astype(jnp.dtype(t)) for i, t in enumerate(dtypes)}
    params |= {"权重": np.arange(111.0).reshape(3, 37), "rows": jnp.arange(35).reshape(7, 5)}
    others = [np.ones(0), np.array(["id"]), "text", np.ones(2, jnp.float8_e8m0fnu)]
    checkpoint.save({"params": params, "step": jnp.int32(3), "others": others}, tmp_path / "c")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "c")
    assert restored.pop("step") == 3
    assert restored.keys() == {f"params.{key}" for key in params}
    for key, array in params.items():
        assert restored[f"params.{key}"].tolist() == array.tolist()


def test_stock_orbax_restores_onto_devices_and_finds_every_one_of_many_arrays(tmp_path):
    tree = {f"w{i}": jnp.full(40, i) for i in range(150)}
    tree |= {"checkpoint": jnp.ones(1), "_METADATA": jnp.ones(200_000)}
    checkpoint.save(tree, tmp_path / "c")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "c", tree)
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, tree))


def test_stock_orbax_reads_small_arrays_from_several_files_that_are_written_once(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(_writer, "_SHARED_FILE_BYTES", 16)
    tree = {f"w{i}": np.full(1, i) for i in range(5)}
    checkpoint.save(tree, tmp_path / "c")
    assert sorted(file.stat().st_size for file in tmp_path.glob("c/small_arrays/*")) == [8, 16, 16]
    assert len(list(tmp_path.glob("c/index/*"))) == 1
    assert ocp.StandardCheckpointer().restore(tmp_path / "c") == tree
    assert checkpoint.load(tmp_path / "c") == tree


def test_a_save_logs_no_warning(tmp_path, caplog):
    checkpoint.save(np.ones(1), tmp_path)
    assert not caplog.records


def test_a_stock_orbax_checkpoint_opens_under_a_name_that_tensorstore_misreads(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"w": np.ones(1)})
    assert checkpoint.load((tmp_path / "c").rename(tmp_path / "a\\b")) == {"w": 1}


def test_a_stock_orbax_checkpoint_opens_and_is_never_replaced(tmp_path):
    params = {"w": jnp.arange(3, dtype=jnp.bfloat16)}
    tree = {"params": params, "opt": optax.adam(1.0).init(params), "step": 7, "name": "run"}
    ocp.PyTreeCheckpointer().save(tmp_path / "c", tree)
    with pytest.raises(StorageError, match="not a jaxfluid checkpoint"):
        checkpoint.save(1, tmp_path / "c")
    loaded = checkpoint.load(tmp_path / "c")
    assert (loaded["step"], loaded["name"], loaded["params"]["w"].tolist()) == (7, "run", [0, 1, 2])
    assert checkpoint.load(tmp_path / "c", keys=["step"]) == {"step": 7}
    typed = checkpoint.load(tmp_path / "c", like=tree)
    assert jax.tree.structure(typed) == jax.tree.structure(tree)
    assert isinstance(typed["params"]["w"], jax.Array)


@pytest.mark.parametrize("index", ["manifest.ocdbt", "d/*"])
def test_a_damaged_index_is_refused_before_orbax_starts_reading(index, tmp_path, monkeypatch):
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"w": np.ones(1)})
    for file in (tmp_path / "c").glob(index):
        file.write_bytes(b"")
    monkeypatch.delattr(ocp.PyTreeCheckpointHandler, "metadata")
    with pytest.raises(FormatError, match="Orbax cannot read .*(DATA_LOSS|OUT_OF_RANGE)"):
        checkpoint.load(tmp_path / "c")


def test_a_stock_orbax_checkpoint_without_ocdbt_opens(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(tmp_path / "c", {"w": np.ones(1)})
    assert checkpoint.load(tmp_path / "c") == {"w": 1}


def test_a_step_of_orbaxs_manager_opens_with_its_keys(tmp_path):
    tree = {"key": jax.random.key(5), "layers": {0: jnp.ones(2)}}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=ocp.args.StandardSave(tree))
    loaded = checkpoint.load(tmp_path / "3", like={**tree, "key": jax.random.key(0)})
    assert loaded["key"] == tree["key"]
    assert loaded["layers"][0].tolist() == [1, 1]


def test_two_arrays_that_stock_orbax_stored_as_one_are_refused(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"a.b": np.ones(1), "a": {"b": np.zeros(1)}})
    with pytest.raises(FormatError, match="one name 'a.b'"):
        checkpoint.load(tmp_path / "c")
