"""What the peers share: timing, the page cache, peak memory and digests. Linux only."""

import contextlib
import ctypes
import hashlib
import os
import statistics
import time
import timeit
from pathlib import Path

import numpy as np


def digest(arrays):
    total = hashlib.sha256()
    for key in sorted(arrays):
        array = np.asarray(arrays[key])
        total.update(f"{key} {array.dtype} {array.shape}".encode())
        total.update(array)
    return total.hexdigest()


def memory(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def reset_peak():
    """Starts a measurement of peak memory, and returns the bytes now in use."""
    ctypes.CDLL(None).malloc_trim(0)  # Reusing freed memory would hide part of the peak.
    with contextlib.suppress(OSError):  # If the peak cannot be reset, the figure is too high.
        Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def descriptors(folder):
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb") as stream:
                yield stream.fileno()


def flush(folder):
    for descriptor in descriptors(folder):
        os.fsync(descriptor)


def set_page_cache(folder, cold):
    """Drops the folder's files from the page cache, or reads them into it."""
    for descriptor in descriptors(folder):
        if cold:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            while os.read(descriptor, 1 << 20):
                pass


def median_seconds(call, count=5):
    """Of `count` calls, after one that refills the caches that the last contender emptied."""
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=count))


def mean_seconds(call, count):
    """Of `count` calls in a row."""
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def sample(array, count=20_000):
    """Evenly spread elements, few enough to send."""
    flat = np.ravel(array)
    return flat[:: 1 + len(flat) // count].tolist()
