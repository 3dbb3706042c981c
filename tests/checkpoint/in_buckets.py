"""Checkpoints in an emulated bucket. test_buckets.py runs these where there is only loopback."""

import fcntl
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import _buckets, checkpoint
from jaxfluid.checkpoint import _orbax
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning, NotFoundError, StorageError
from tests.checkpoint.emulator import BUCKET, Emulator
from tests.checkpoint.sharded_trees import check_whole

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through test_buckets.py."
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
SERVER = Emulator()
os.environ.update(SERVER.environment())
pytestmark = pytest.mark.usefixtures("compile_quickly")
once = pytest.mark.parametrize("root", ["gs"], indirect=True)


@pytest.fixture(params=["gs", "s3"])
def root(request, tmp_path, monkeypatch):
    SERVER.objects, SERVER.states, SERVER.refuses = {}, [], lambda method, key: False
    monkeypatch.chdir(tmp_path)
    yield f"{request.param}://{BUCKET}"
    assert not list(tmp_path.glob("*:"))  # No URL was taken for a folder on the disk.


def save(path, value):
    jf.save({"w": np.full(3, value), "v": jnp.full(2, value), "value": value}, path)


def whole(path):
    tree = jf.load(path)
    assert {*tree["w"].tolist(), *tree["v"].tolist()} == {tree["value"]}
    return tree["value"]


def test_a_crash_after_any_request_leaves_the_old_or_the_new(root):
    path, seen = f"{root}/c", []
    save(path, 1)
    save(path, 2)
    count = len(SERVER.objects)
    for number, state in enumerate(list(SERVER.states)):
        SERVER.objects = state
        if checkpoint.is_checkpoint(path):
            seen.append(whole(path))
        else:
            assert not seen
            with pytest.raises(NotFoundError):
                jf.load(path)
        if number % 4 == 1:  # The next save clears the leftovers.
            save(path, 3)
            assert (whole(path), len(SERVER.objects)) == (3, count)
    assert seen == sorted(seen) and seen.count(1) > 5 and seen.count(2) > 5


def test_damage_is_reported_with_its_object(root):
    save(path := f"{root}/c", 1)
    sound = SERVER.objects
    read = [key for key in sound if not key.endswith(("success.txt", "-generation"))]
    assert len(read) == 7
    for key in read:
        data = sound[key][1]
        flipped = data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]
        for changed in [flipped, data[:-1], None]:
            SERVER.put(key, changed)
            for action in (jf.load, checkpoint.verify):
                with pytest.raises(FormatError, match=re.escape(f"{root}/{key}")):
                    action(path)
            SERVER.objects = sound
    SERVER.put("c/jaxfluid.json", b"")
    save(path, 2)
    SERVER.put("c/default/w/0", b"of a first save that was overtaken, and then killed")
    save(path, 2)
    SERVER.downloads.clear()
    assert jf.load(path, keys=["v"])["v"].tolist() == [2, 2]
    assert [key[-3:] for key in SERVER.downloads if key.endswith("/0")] == ["v/0"]


def test_a_save_that_fails_or_is_overtaken_loses_nothing(root, monkeypatch):
    save(path := f"{root}/c", 1)
    before = SERVER.objects.keys()
    for suffix in ("w/0", "_METADATA", "jaxfluid.json"):
        SERVER.refuses = lambda method, key, end=suffix: method[0] == "P" and key.endswith(end)
        if suffix != "_METADATA" or root[0] == "s":  # Google's client sends that name in a body.
            with pytest.raises(StorageError, match=re.escape(path)):
                save(path, 2)
        assert whole(path) == 1 and (SERVER.objects.keys() == before or suffix == "jaxfluid.json")
    SERVER.refuses, write_if = lambda method, key: False, _buckets.BucketPath.write_if

    def after_another(*args):
        monkeypatch.undo()
        save(path, 3)
        return write_if(*args)

    monkeypatch.setattr(_buckets.BucketPath, "write_if", after_another)
    save(path, 4)
    assert (whole(path), len(SERVER.objects)) == (4, len(before) - 1)


@once
def test_a_load_that_is_overtaken_starts_again(root, monkeypatch):
    save(path := f"{root}/c", 1)
    deserialize = _orbax.deserialize

    def after_a_save(*args, **layout):
        monkeypatch.setattr(_orbax, "deserialize", deserialize)
        save(path, 2)
        return deserialize(*args, **layout)

    monkeypatch.setattr(_orbax, "deserialize", after_a_save)
    assert whole(path) == 2


def test_other_peoples_objects_and_odd_names_are_refused(root):
    save(f"{root}/c", 1)
    for key in ("c/notes.txt", "c/default/w/notes.txt", "d/default/w/0", "e"):
        SERVER.put(key, b"mine")
        with pytest.raises(StorageError, match="not part of|not a jaxfluid|is a file"):
            save(f"{root}/{key[0]}", 2)
        assert SERVER.objects[key][1] == b"mine"
        SERVER.put(key, None)
    for name in ("a#b", "a/../c", "a//b", "a*"):
        with pytest.raises(ArgumentError, match="cannot be named in a bucket"):
            save(f"{root}/{name}", 2)
    with pytest.raises(ArgumentError, match="Only checkpoints"):
        jf.paddle.save({}, f"{root}/a.pdparams")
    assert whole(Path(f"{root}/c/")) == 1
    save(f"{root}/é +", 2)
    assert whole(f"{root}/é +") == 2


def test_the_manager_prunes_and_goes_back_for_damage_but_not_for_an_outage(root):
    with checkpoint.CheckpointManager(f"{root}/run", keep_last=2, background=True) as manager:
        for step in (1, 10, 100):
            path = manager.save(step, {"w": np.array([step])})
    assert str(path) == f"{root}/run/100"
    assert {key.split("/")[1] for key in SERVER.objects} == {"10", "100"}
    for suffix in ("100/default/w/0", "100/jaxfluid.json"):
        SERVER.refuses = lambda method, key, end=suffix: key.endswith(end)
        with pytest.raises(StorageError, match="Cannot reach"):
            checkpoint.CheckpointManager(f"{root}/run").restore_latest()
    SERVER.refuses = lambda method, key: False
    SERVER.put("run/100/default/w/0", bytes(8))
    with pytest.warns(JaxfluidWarning, match="w/0"):
        assert manager.restore_latest()[1] == {"w": 10}


@once
def test_stock_orbax_and_jaxfluid_read_each_other(root):
    import orbax.checkpoint as ocp

    checkpoint.CheckpointManager(f"{root}/run").save(3, {"a": {"w": np.array([5])}})
    assert ocp.StandardCheckpointer().restore(f"{root}/run/3/default") == {"a.w": 5}
    options = ocp.CheckpointManagerOptions(read_only=True)
    assert ocp.CheckpointManager(f"{root}/run", options=options).restore(3) == {"a.w": 5}


def test_an_export_an_orbax_checkpoint_and_format_1_open_there(root, tmp_path):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().save(tmp_path / "stock", {"w": np.array([5]), "name": "run"})
    for name, folder in [
        ("stock", tmp_path / "stock"),
        ("old", Path(__file__).with_name("fixtures") / "version-1"),
    ]:
        for file in filter(Path.is_file, folder.rglob("*")):
            SERVER.put(f"{name}/{file.relative_to(folder)}", file.read_bytes())
    assert jf.load(f"{root}/stock") == {"w": 5, "name": "run"}
    assert jf.load(f"{root}/old")["state"].buffers == {"n": 7}
    jf.save_program(lambda x: 2 * x, {}, {}, f"{root}/double", [jf.InputSpec([1])], gradient=False)
    jf.io.convert(f"{root}/double", f"{root}/copy")
    assert jf.io.inspect(f"{root}/copy", verify=True).format == "jaxfluid program"
    assert jf.load_program(f"{root}/copy")[0]({}, {}, jnp.ones(1))[0] == 2
    with pytest.raises(StorageError, match="holds a program"):
        save(f"{root}/double", 1)


@once
def test_the_trainer_resumes_keeps_another_run_and_refuses_a_second(root, monkeypatch):
    x = np.arange(8, dtype="float32").reshape(8, 1)
    model, sgd = jf.nn.Linear(1, 1), jf.optimizer.SGD(0.01)

    def trainer(epochs, **options):
        loss = lambda net, x: ((net(x) - 1) ** 2).mean()  # noqa: E731
        options |= {"print_interval": 1, "quiet": True, "batch_size": 1}
        return jf.Trainer(model, loss, sgd, x, epochs=epochs, **options)

    run = {"save_dir": f"{root}/run", "keep_last": 1, "init_model_dir": f"{root}/start"}
    exports = {"save_inference_path": f"{root}/out", "save_inference_input_spec": [x]}
    trainer(2, **run).run()
    resumed, straight = trainer(3, **run, **exports), trainer(3)
    assert jax.tree.all(
        jax.tree.map(np.array_equal, resumed.run(resume=True).params, straight.run().params)
    )
    assert [r["loss"] for r in resumed.history] == [r["loss"] for r in straight.history]
    assert jf.load(f"{root}/out/2")["bias"] == straight.context["state"].params["bias"]
    with pytest.warns(JaxfluidWarning, match="earlier_1"):
        trainer(1, **run, warm_start=f"{root}/out/2").run()
    assert (jf.load(f"{root}/run/earlier_1/2").step, jf.load(f"{root}/run/0").step) == (24, 8)
    assert checkpoint.is_checkpoint(f"{root}/start.1")
    monkeypatch.setattr(_buckets, "LEASE_SECONDS", 0.6)
    lease = _buckets.BucketPath.parse(f"{root}/other/.jaxfluid-lease")
    with _buckets.lease(lease), pytest.raises(StorageError, match="Another trainer"):
        trainer(0, save_dir=f"{root}/other").run()
    lease.write_bytes(b"of a trainer that was killed")
    trainer(0, save_dir=f"{root}/other").run()
    assert not lease.exists()
    with _buckets.lease(lease), pytest.raises(StorageError, match="has taken over"):
        SERVER.put("other/.jaxfluid-lease", b"of another trainer")
        for _ in range(200):
            save(f"{root}/other/0", 1)


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_two_processes_need_no_shared_disk(root, tmp_path):
    script = """if True:
        import sys, jax
        from jaxfluid import checkpoint, distributed
        from tests.checkpoint.sharded_trees import check_placed, placed
        distributed.initialize("127.0.0.1:7000", 2, int(sys.argv[1]))
        with checkpoint.CheckpointManager(sys.argv[2], background=True) as manager:
            manager.save(1, placed(jax.devices(), 1))
        check_placed(manager.restore_latest(like=placed(jax.devices()))[1], jax.devices(), 1)
    """
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "JAX_PLATFORMS": "cpu",
    }
    workers = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        command = [sys.executable, "-c", script, rank, f"{root}/run"]
        workers.append(subprocess.Popen(command, cwd=tmp_path / rank, env=environment))
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    check_whole(f"{root}/run/1", 1)
