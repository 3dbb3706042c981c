"""The kernels that the Python API of an installed Paddle calls, read from its source.

python -m tests.paddle.ops.kernels .venv-paddle33/bin/python   # lists those without an entry
"""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxfluid.paddle import supported_ops
from tests.paddle.formats.test_live import PYTHONS

# `paddle.linalg` only re-exports from `tensor`.
API = ["tensor", "nn/functional", "nn/layer", "fft.py", "signal.py", "vision/ops.py", "text"]
# The rest of `nn` is for initialisers, gradient clipping and quantisation.
WITH_ALL_OF_NN = [*API, "nn"]
_LOCATE = "import importlib.util as u; print(u.find_spec('paddle').submodule_search_locations[0])"


def source_folder(python):
    return Path(subprocess.check_output([python, "-c", _LOCATE], text=True).strip())


@functools.cache
def release_of(python):
    """Such as `(3, 3)`, without the seconds that importing Paddle takes."""
    (metadata,) = source_folder(python).parent.glob("paddlepaddle*-*.dist-info")
    return tuple(map(int, metadata.name.split("-")[1].split(".")[:2]))


def python_of(major):
    """The Python with that major release of Paddle. Without one, the test is skipped."""
    found = [python for python in PYTHONS if release_of(python)[0] == major]
    return found[0] if found else pytest.skip(f"needs Paddle {major}: run `make test-paddle`")


def kernels(folder, modules):
    """The names that `modules` call on `_C_ops` or import from it. `add_` counts as `add`."""
    names = set()
    for path in (folder / module for module in modules):
        for file in [path] if path.is_file() else path.rglob("*.py"):
            source = file.read_text(encoding="utf-8")
            names.update(re.findall(r"_C_ops\.(\w+)\(", source))
            for listed in re.findall(r"from paddle\._C_ops import (\([^)]*\)|.*)", source):
                names.update(re.findall(r"\w+", re.sub("#.*", "", listed)))
    return {name.rstrip("_") for name in names}


def with_entries(names):
    return names & {name.rstrip("_") for name in supported_ops("pir")}


if __name__ == "__main__":
    folder = source_folder(sys.argv[1])
    api, wider = kernels(folder, API), kernels(folder, WITH_ALL_OF_NN)
    print(f"{len(with_entries(api))} of {len(api)} have an entry. Without one:")
    print(*sorted(api - with_entries(api)))
    print("Without one in the rest of nn:")
    print(*sorted(wider - api - with_entries(wider)))
