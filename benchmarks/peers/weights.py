"""One contender of benchmarks/weights.py: `weights.py CONTENDER FOLDER`. Linux only."""

import importlib.metadata
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measures import descriptors, digest, memory, reset_peak, set_page_cache
from worker import serve

contender, folder = sys.argv[1], Path(sys.argv[2])

if contender == "paddle":
    import paddle

    def tensor(path):
        """Paddle's C++ reader alone, with no copy into a Tensor or NumPy."""
        result = paddle.base.core.DenseTensor()
        paddle.base.core.load_dense_tensor(result, str(path))
        return result

    def threaded():
        paths = list(folder.iterdir())
        with ThreadPoolExecutor(4) as pool:
            return dict(zip((path.name for path in paths), pool.map(tensor, paths), strict=True))

    package = "paddlepaddle"
    ways = {
        "load(folder)": lambda: paddle.load(str(folder)),
        "load_dense_tensor": lambda: {path.name: tensor(path) for path in folder.iterdir()},
        "load_dense_tensor, 4 threads": threaded,
    }
else:
    import jaxfluid as jf

    package, read = "jax", jf.load  # Looking the name up imports its modules.
    ways = {"load(folder)": lambda: read(folder)}


def create(count, size):
    """Has Paddle write the files, and returns the digest of their values."""
    base = np.random.default_rng(0).random(size, np.float32)
    arrays = {f"w{i}": base + np.float32(i) for i in range(count)}
    for name, array in arrays.items():
        paddle.save(paddle.to_tensor(array), str(folder / name), use_binary_format=True)
    for descriptor in descriptors(folder):  # Unwritten pages cannot be dropped from the cache.
        os.fsync(descriptor)
    return digest(arrays)


def load(way, cold, check):
    """Seconds and peak bytes for a load, and the digest of the result."""
    set_page_cache(folder, cold)
    before, start = reset_peak(), time.perf_counter()
    loaded = ways[way]()
    return time.perf_counter() - start, memory("VmHWM") - before, digest(loaded) if check else None


def list_ways():
    return list(ways)


def version():
    return f"{package} {importlib.metadata.version(package)}"


serve(create, load, list_ways, version)
