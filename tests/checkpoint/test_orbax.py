import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxfluid as jf
from jaxfluid import checkpoint
from jaxfluid.checkpoint import _chunks, _writer
from jaxfluid.errors import FormatError, StorageError


def test_stock_orbax_reads_the_arrays_by_their_dotted_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "CHUNK_BYTES", 64)
    dtypes = ["?", "i1", "u8", "f2", ">f4", "c16", *_chunks._ORBAX_DTYPES]
    params = {f"fc.{i}": np.arange(-3, 4).astype(jnp.dtype(t)) for i, t in enumerate(dtypes)}
    params |= {"权重": np.arange(111.0).reshape(3, 37), "rows": jnp.arange(35).reshape(7, 5)}
    others = [np.ones(0), np.array(["id"]), "text", np.ones(2, jnp.float8_e8m0fnu)]
    checkpoint.save({"params": params, "step": jnp.int32(3), "others": others}, tmp_path / "c")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "c")
    assert restored.pop("step") == 3
    assert restored.pop("others.1").tobytes() == others[1].tobytes()
    assert restored.pop("others.3").tobytes() == others[3].tobytes()
    assert restored.keys() == {f"params.{key}" for key in params}
    for key, array in params.items():
        assert restored[f"params.{key}"].tolist() == array.tolist()


def test_stock_orbax_restores_onto_devices_and_finds_every_one_of_many_arrays(tmp_path):
    tree = {f"w{i}": jnp.full(40, i) for i in range(20)} | {"large": jnp.ones(200_000)}
    checkpoint.save(tree, tmp_path / "c")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "c", tree)
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, tree))


def test_orbaxs_manager_restores_our_steps(tmp_path):
    for step in (1, 2):
        checkpoint.CheckpointManager(tmp_path).save(step, {"a": {"w": jnp.full(1, step)}})
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(manager.latest_step()) == {"a.w": 2}
    with ocp.CheckpointManager(tmp_path) as manager:
        like = ocp.args.StandardRestore({"a.w": jnp.zeros(1, int)})
        assert manager.restore(1, args=like) == {"a.w": 1}
    assert ocp.v1.load(tmp_path / "2") == {"a.w": 2}


def test_orbaxs_first_version_and_its_managers_named_items_open(tmp_path):
    tree = {"w": jnp.arange(2), "inner": [0.5, 3]}
    ocp.v1.save(tmp_path / "one", tree)
    ocp.v1.save_checkpointables(tmp_path / "two", {"default": tree, "config": {"act": "relu"}})
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (9, 10):
            items = {"default": ocp.args.StandardSave(tree), "config": ocp.args.JsonSave(step)}
            manager.save(step, args=ocp.args.Composite(**items))
    (tmp_path / "run/11.orbax-checkpoint-tmp").mkdir()
    np.testing.assert_equal(jf.load(tmp_path / "one"), jax.device_get(tree))
    for name, config in [("two", {"act": "relu"}), ("run/9", 9), ("run", 10)]:
        wanted = {"default": jax.device_get(tree), "config": config}
        np.testing.assert_equal(jf.load(tmp_path / name), wanted)
    assert jf.io.inspect(tmp_path / "one").total_bytes >= 8
    (tmp_path / "run/10/default/_METADATA").unlink()
    with pytest.raises(FormatError, match="10/default/_METADATA is missing"):
        jf.load(tmp_path / "run")


def test_a_save_does_not_wait_for_a_failed_one_of_orbaxs(tmp_path):
    with pytest.raises(Exception, match="not registered"):
        ocp.v1.save(tmp_path / "stock", {"w": np.float32(1)})

    async def in_a_notebook():
        checkpoint.save(np.ones(1), tmp_path / "c")

    asyncio.run(in_a_notebook())
    assert checkpoint.load(tmp_path / "c") == 1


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
