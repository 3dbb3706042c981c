import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
}


@pytest.fixture(scope="session")
def run_python():
    """Runs a script in a new process, inside `folder`, and returns the finished process."""

    def run(script, folder, **environment):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            cwd=folder,
            env=os.environ | ENVIRONMENT | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        return result

    return run
