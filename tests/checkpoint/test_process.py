"""What only a process of its own can show: memory, logging, devices and exit."""

import sys

import jax
import jax.numpy as jnp
import pytest

from jaxfluid import checkpoint


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_second_copy_is_made_to_save_load_or_donate(run_python, tmp_path):
    script = """
        import ctypes
        import jax, jax.numpy as jnp
        from jaxfluid import checkpoint

        # M_MMAP_THRESHOLD. Otherwise each thread keeps freed chunks, a different number each run.
        ctypes.CDLL(None).mallopt(-3, 1 << 20)

        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024

        step = jax.jit(lambda x: x.at[0].add(1), donate_argnums=0)
        for rows in (40_000, 500_001):  # The first round pays for imports and compilers.
            table = step(jnp.ones((rows, 64))).block_until_ready()
            before = peak_mib()
            checkpoint.save(table, "c")
            table = step(table).block_until_ready()
            del table
            table = step(checkpoint.load("c")).block_until_ready()
            assert table[0, 0] == 3 and table[-1, -1] == 1
            del table
        print(peak_mib() - before)
    """
    assert float(run_python(script, tmp_path).stdout) < 40  # The table has 122.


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
        assert "orbax.checkpoint" not in sys.modules

        async def in_a_notebook():
            checkpoint.save(tree, "four")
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
