"""One contender of benchmarks/storage.py: `storage.py CONTENDER FOLDER`. Linux only."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from worker import serve

contender, folder = sys.argv[1], Path(sys.argv[2]) / sys.argv[1]
path = folder / "checkpoint"

if contender == "raw":
    package, convert = "numpy", np.asarray

    def write(tree):
        with path.open("wb") as file:
            for array in tree.values():
                file.write(array)
            file.flush()
            os.fsync(file.fileno())

    def read():
        with path.open("rb") as file:
            return {key: np.fromfile(file, array.dtype, array.size) for key, array in tree.items()}

elif contender == "paddle":
    import paddle

    package, convert = "paddlepaddle", paddle.to_tensor

    def write(tree):
        paddle.save(tree, str(path))

    def read():
        return paddle.load(str(path))

elif contender == "orbax":
    import jax
    import orbax.checkpoint as ocp

    package, convert = "orbax-checkpoint", jax.numpy.array
    checkpointer = ocp.StandardCheckpointer()

    def write(tree):
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()

    def read():
        return jax.block_until_ready(checkpointer.restore(path, tree))

else:
    import jax

    import jaxfluid as jf

    package, convert = "jax", jax.numpy.array

    def write(tree):
        jf.save(tree, path)

    def read():
        return jax.block_until_ready(jf.load(path))


tree = {}


def digest(arrays):
    total = hashlib.sha256()
    for key in sorted(arrays):
        total.update(key.encode())
        total.update(np.asarray(arrays[key]))
    return total.hexdigest()


def create(count, size):
    """Makes the same arrays in every contender, and returns their digest."""
    rng = np.random.default_rng(0)
    tree.clear()
    tree.update({f"w{i}": convert(rng.random(size, np.float32)) for i in range(count)})
    return digest(tree)


def memory(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def files():
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb") as stream:
                yield stream.fileno()


def save():
    """Seconds and extra bytes of memory for a save to a new path."""
    folder.mkdir()
    ctypes.CDLL(None).malloc_trim(0)  # Reusing freed memory would hide part of the peak.
    with contextlib.suppress(OSError):  # If the peak cannot be reset, the figure is too high.
        Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    write(tree)
    result = time.perf_counter() - start, max(0, memory("VmHWM") - before)
    for descriptor in files():  # What a contender leaves unflushed must not slow the next one.
        os.fsync(descriptor)
    return result


def load(cold, check):
    """Seconds for a load, from the disk or from the page cache, and the digest of the result."""
    for descriptor in files():
        if cold:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            while os.read(descriptor, 1 << 20):
                pass
    start = time.perf_counter()
    loaded = read()
    return time.perf_counter() - start, digest(loaded) if check else None


def remove():
    shutil.rmtree(folder)
    descriptor = os.open(folder.parent, os.O_RDONLY)
    os.fsync(descriptor)  # Freeing the blocks is then not charged to the next save.
    os.close(descriptor)


def version():
    return f"{package} {importlib.metadata.version(package)}"


serve(create, save, load, remove, version)
