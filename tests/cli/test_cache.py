"""The commands' use of JAX's compilation cache."""

import os
import subprocess
import sys

import pytest

from jaxfluid.cli import _cache
from jaxfluid.cli._cache import mends_cache, use_compilation_cache


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(_cache, "_in_use", [])
    monkeypatch.delitem(sys.modules, "jax")
    monkeypatch.setattr(os, "environ", {"JAXFLUID_CACHE": str(tmp_path / "cache")})
    return os.environ


@pytest.mark.slow
def test_the_cache_is_private_serves_a_second_process_and_mends_itself(environment, tmp_path):
    use_compilation_cache()
    assert (tmp_path / "cache" / "compiled").stat().st_mode & 0o777 == 0o700
    script = "import jax; print(jax.jit(lambda x: x * 3)(2))"
    verbose = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_LOG_COMPILES": "1"}

    def run():
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=environment | verbose, capture_output=True, text=True)
        assert done.stdout == "6\n"
        return done.stderr

    assert not mends_cache(first := run())
    assert "cache hit" not in first and "cache hit" in run()
    (entry,) = tmp_path.glob("cache/compiled/*-cache")
    entry.write_bytes(entry.read_bytes()[:50])
    assert mends_cache(run()) and not entry.exists()


@pytest.mark.parametrize("case", ["off", "the user's own", "open to others", "a file"])
def test_no_cache_is_set_up(environment, tmp_path, case):
    if case == "off":
        environment["JAXFLUID_CACHE"] = ""
    elif case == "the user's own":
        environment["JAX_COMPILATION_CACHE_DIR"] = "mine"
    elif case == "a file":
        (tmp_path / "cache").touch()
    else:
        (tmp_path / "cache" / "compiled").mkdir(parents=True)
        (tmp_path / "cache" / "compiled").chmod(0o777)
    before = dict(environment)
    use_compilation_cache()
    assert environment == before
