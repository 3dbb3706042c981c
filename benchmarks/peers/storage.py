"""One contender of benchmarks/storage.py: `storage.py CONTENDER FOLDER`. Linux only."""

import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from measures import digest, flush, memory, reset_peak, set_page_cache
from worker import serve

contender, folder = sys.argv[1], Path(sys.argv[2]) / sys.argv[1]
path = folder / "checkpoint"

if contender == "raw":
    convert = np.asarray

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

    convert = paddle.to_tensor

    def write(tree):
        paddle.save(tree, str(path))

    def read():
        return paddle.load(str(path))

elif contender == "orbax":
    import jax
    import orbax.checkpoint as ocp

    convert = jax.numpy.array
    checkpointer = ocp.StandardCheckpointer()

    def write(tree):
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()

    def read():
        return jax.block_until_ready(checkpointer.restore(path, tree))

else:
    import jax

    import jaxfluid as jf

    convert = jax.numpy.array

    def write(tree):
        jf.save(tree, path)

    def read():
        return jax.block_until_ready(jf.load(path))


tree = {}


def create(count, size):
    """Makes the same arrays in every contender, and returns their digest."""
    rng = np.random.default_rng(0)
    tree.clear()
    tree.update({f"w{i}": convert(rng.random(size, np.float32)) for i in range(count)})
    return digest(tree)


def save():
    """Seconds and extra bytes of memory for a save to a new path."""
    folder.mkdir()
    before, start = reset_peak(), time.perf_counter()
    write(tree)
    result = time.perf_counter() - start, max(0, memory("VmHWM") - before)
    flush(folder)  # What a contender leaves unflushed must not slow the next one.
    return result


def load(check):
    """Seconds for a load from the disk, and the digest of the result."""
    set_page_cache(folder, cold=True)
    start = time.perf_counter()
    loaded = read()
    return time.perf_counter() - start, digest(loaded) if check else None


def remove():
    shutil.rmtree(folder)
    descriptor = os.open(folder.parent, os.O_RDONLY)
    os.fsync(descriptor)  # Freeing the blocks is then not charged to the next save.
    os.close(descriptor)


serve(create, save, load, remove)
