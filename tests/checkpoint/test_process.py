"""What only a process of its own can show: memory, logging, devices and exit."""

import sys

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import jaxfluid as jf
from jaxfluid import checkpoint


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_a_save_makes_no_copy_and_a_load_copies_one_array_at_a_time(run_python, tmp_path):
    script = """
        import ctypes
        import jax, jax.numpy as jnp
        from jaxfluid import checkpoint

        # M_MMAP_THRESHOLD. Otherwise each thread keeps freed chunks, a different number each run.
        ctypes.CDLL(None).mallopt(-3, 1 << 20)

        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024

        step = jax.jit(lambda xs: [x.at[0].add(1) for x in xs], donate_argnums=0)
        for rows in (1000, 120_001):  # The first round pays for imports and compilers.
            tables = jax.block_until_ready(step([jnp.ones((rows, 64)) for _ in range(8)]))
            before = peak_mib()
            checkpoint.save(tables, "c")
            tables = jax.block_until_ready(step(tables))
            saved = peak_mib()
            del tables
            tables = jax.block_until_ready(step(checkpoint.load("c")))
            assert tables[0][0, 0] == 3 and tables[-1][-1, -1] == 1
            del tables
        print(saved - before, peak_mib() - before)
    """
    saving, loading = map(float, run_python(script, tmp_path).stdout.split())
    assert saving < 40 and loading < 160  # The tables have 234.


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_inspect_and_convert_start_no_backend_and_hold_little(run_python, tmp_path):
    jf.save({f"w{i}": jnp.full(2**20, i) for i in range(64)}, tmp_path / "large")
    jf.save({"key": jax.random.key(0), "w": jnp.ones(2)}, tmp_path / "small")
    ocp.PyTreeCheckpointer().save(tmp_path / "stock", {"w": jnp.ones(2)})
    script = """
        import ctypes
        import jaxfluid as jf
        from jaxfluid import _compat

        ctypes.CDLL(None).mallopt(-3, 1 << 20)
        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        assert jf.io.inspect("small", verify=True).entries[0].dtype == "key<fry>"
        jf.io.convert("small", "small-copy")
        jf.io.convert("stock", "stock.npz")
        before = peak_mib()
        assert jf.io.inspect("large", verify=True).total_bytes == 2**28
        jf.io.convert("large", "a.safetensors")
        jf.io.convert("a.safetensors", "copy")
        print(peak_mib() - before, _compat.has_computed())
    """
    extra, has_computed = run_python(script, tmp_path).stdout.split()
    assert float(extra) < 128 and has_computed == "False"  # The arrays have 256.
    assert jf.load(tmp_path / "copy", keys=["w63"])["w63"][-1] == 63
    assert jf.load(tmp_path / "small-copy")["key"] == jax.random.key(0)


def test_quiet_use_on_several_devices_and_saves_that_outlive_the_program(run_python, tmp_path):
    checkpoint.save({"w": jnp.arange(8.0), "key": jax.random.key(1)}, tmp_path / "one")
    (tmp_path / "blocked").touch()
    result = run_python(
        """
        import asyncio, logging, sys
        import jax, jax.numpy as jnp, numpy as np
        from jaxfluid import checkpoint

        mesh = jax.sharding.Mesh(jax.devices(), "x")
        split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
        like = {
            "w": jax.ShapeDtypeStruct((8,), "float32", sharding=split),
            "key": jax.device_put(jax.random.key(0), whole),
        }
        tree = checkpoint.load("one", like=like)
        assert (tree["w"].sharding, tree["key"].sharding) == (split, whole)

        async def in_a_notebook():
            checkpoint.save(tree, "four")
            checkpoint.load("four")
        asyncio.run(in_a_notebook())
        assert not logging.root.handlers

        checkpoint.CheckpointManager("blocked", background=True).save(0, tree)
        checkpoint.CheckpointManager("late", background=True).save(0, np.ones(2_000_000))
        """,
        tmp_path,
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
    )
    assert checkpoint.load(tmp_path / "four")["w"].tolist() == list(range(8))
    lines = [line for line in result.stderr.splitlines() if "warnings.warn(" not in line]
    assert "blocked/0 was not saved" in lines.pop(0)
    if (3, 12) <= sys.version_info < (3, 12, 3) and lines:  # These start no thread while exiting.
        assert "late/0 was not saved. can't create new thread" in lines.pop()
    else:
        assert checkpoint.load(tmp_path / "late" / "0").sum() == 2_000_000
    assert not lines
