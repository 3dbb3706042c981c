import subprocess
import sys

import jaxfluid as jf


def test_importing_and_defining_a_model_load_nothing_heavy():
    script = """
import os, sys
environment = dict(os.environ)
import jaxfluid as jf
assert "jax" not in sys.modules and environment == dict(os.environ)
import jax
settings = dict(jax.config.values)
jf.nn.Linear(2, 3), jf.optimizer.Adam(), jf.minimize, jf.SelectedRows
assert not {"orbax.checkpoint", "typer", "pyarrow", "jaxfluid.trainer"} & set(sys.modules)
assert settings == dict(jax.config.values)
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_listed_name_resolves():
    assert all(getattr(jf, name) is not None for name in jf.__all__)
