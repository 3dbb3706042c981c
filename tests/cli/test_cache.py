"""The commands' use of JAX's compilation cache."""

import os
import subprocess
import sys

import pytest

from jaxfluid.cli._cache import use_compilation_cache


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "jax")
    monkeypatch.setattr(os, "environ", {"JAXFLUID_CACHE": str(tmp_path / "cache")})
    return os.environ


def test_a_second_process_compiles_nothing_and_the_folder_is_private(environment, tmp_path):
    use_compilation_cache()
    assert (tmp_path / "cache" / "compiled").stat().st_mode & 0o777 == 0o700
    script = "import jax; print(jax.jit(lambda x: x * 3)(2))"
    verbose = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_LOG_COMPILES": "1"}
    for is_second in (False, True):
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=environment | verbose,
            capture_output=True,
            text=True,
        )
        assert (done.stdout, "cache hit" in done.stderr) == ("6\n", is_second)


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
