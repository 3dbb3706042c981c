import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "--map-root-user", "--net"]


def test_in_an_emulator_with_no_other_network():
    """Runs in_buckets.py. Cloud clients look for credentials on whatever network they have."""
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system makes no network namespace")
    file = Path(__file__).with_name("in_buckets.py")
    command = [*ISOLATED, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    kept = {k: v for k, v in os.environ.items() if "proxy" not in k.lower() and k[:4] != "AWS_"}
    result = subprocess.run(command, env=kept, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
