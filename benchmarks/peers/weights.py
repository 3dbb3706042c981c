"""One contender of benchmarks/weights.py: `weights.py CONTENDER FOLDER`. Linux only."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measures import digest, flush, memory, reset_peak, set_page_cache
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

    ways = {
        "paddle.load": lambda: paddle.load(str(folder)),
        "load_dense_tensor": lambda: {path.name: tensor(path) for path in folder.iterdir()},
        "load_dense_tensor in 4 threads": threaded,
    }
else:
    import jaxfluid as jf

    read = jf.load  # Looking the name up imports its modules.
    ways = {"jf.load": lambda: read(folder)}


def create(count, size):
    """Has Paddle write the files, and returns the digest of their values."""
    base = np.random.default_rng(0).random(size, np.float32)
    arrays = {f"w{i}": base + np.float32(i) for i in range(count)}
    for name, array in arrays.items():
        paddle.save(paddle.to_tensor(array), str(folder / name), use_binary_format=True)
    flush(folder)  # so that no write-back runs beside the loads
    return digest(arrays)


def load(way, check):
    """Seconds and peak bytes for a load, and the digest of the result."""
    set_page_cache(folder, cold=False)
    before, start = reset_peak(), time.perf_counter()
    loaded = ways[way]()
    return time.perf_counter() - start, memory("VmHWM") - before, digest(loaded) if check else None


def list_ways():
    return list(ways)


serve(create, load, list_ways)
