import contextlib
import os
import signal
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# Many tests compile with less optimisation, to save time. This has them compile as users do.
OPTIMISED = os.environ.get("JAXFLUID_TEST_OPTIMISED") == "1"
os.environ["JAXFLUID_CACHE"] = ""  # Commands that tests start leave the user's cache alone.
# A shell starts background jobs with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The package must work for users who forbid implicit broadcasts between ranks.
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session")
def shared_data():
    """Real files from other projects, which are not part of this one."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data is not in ../shared/data")
    return SHARED_DATA


@contextlib.contextmanager
def configured(**options):
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(scope="module")
def compile_once(tmp_path_factory):
    """For a module whose tests build the same programs again and again."""
    folder = str(tmp_path_factory.getbasetemp() / "programs")
    with configured(
        jax_compilation_cache_dir=folder, jax_persistent_cache_min_compile_time_secs=0.03
    ):
        compilation_cache.reset_cache()
        yield
    compilation_cache.reset_cache()


@pytest.fixture(scope="module")
def compile_quickly():
    """For a module whose arrays are so small that optimising the machine code is wasted."""
    with configured(jax_disable_most_optimizations=not OPTIMISED):
        yield
