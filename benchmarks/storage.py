"""Saving and loading: jaxfluid against Orbax's defaults, paddle.save and raw bytes.

python -m benchmarks.storage PYTHON_WITH_PADDLE_3

Every save is to a new path in TMPDIR, which must be on a disk. jaxfluid and raw flush what they
write; Paddle does not. Before a load, all its files are dropped from the page cache, or with
--cached all are read into it. It needs Linux and 8 GiB of memory.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Mapping

from benchmarks.harness import Worker, report

NAMES = {"jaxfluid": "jaxfluid", "orbax": "Orbax", "paddle": "Paddle", "raw": "Raw"}
LARGE_ARRAYS, SMALL_SIZE = 32, 256


def measure(
    workers: Mapping[str, Worker], title: str, count: int, size: int, rounds: int, *, cold: bool
) -> list[list[str]]:
    (expected,) = {worker("create", count=count, size=size) for worker in workers.values()}
    samples: dict[str, list[tuple[float, float, int]]] = {name: [] for name in workers}
    for turn in range(rounds):
        for name, worker in workers.items():
            saving, extra = worker("save")
            loading, digest = worker("load", cold=cold, check=turn == 0)
            worker("remove")
            assert turn > 0 or digest == expected, f"{name} loaded other values"
            samples[name].append((saving, loading, extra))

    rows = []
    for column, action in enumerate(["Save", "Load"]):
        ours, *others = (statistics.median(s[column] for s in samples[name]) for name in NAMES)
        cells = [f"{seconds:.3f} ({seconds / ours:.2f}x)" for seconds in others]
        rows.append([f"{action} {title}, s", f"{ours:.3f}", *cells])
    peaks = [max(extra for _, _, extra in samples[name]) for name in NAMES]
    share = 4 * count * size
    cells = [f"{peak / 2**20:,.0f} ({peak / share:.0%})" for peak in peaks]
    return [*rows, ["Extra MiB to save", *cells]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paddle_python", help="a Python that has paddlepaddle 3")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large tree")
    parser.add_argument("--small", type=int, default=2000, help="the number of 1 KiB arrays")
    parser.add_argument("--cached", action="store_true", help="load from the page cache")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers = {}
        for name in NAMES:
            python = args.paddle_python if name == "paddle" else sys.executable
            workers[name] = stack.enter_context(Worker(python, "storage.py", name, folder))
        cold, size = not args.cached, args.mib * 2**18 // LARGE_ARRAYS
        measure(workers, "warm-up", 2, SMALL_SIZE, 1, cold=cold)  # Pays for the imports.
        rows = measure(workers, f"{args.mib:,} MiB", LARGE_ARRAYS, size, args.rounds, cold=cold)
        title = f"{args.small:,} arrays"
        rows += measure(workers, title, args.small, SMALL_SIZE, args.rounds, cold=cold)[:2]
        versions = ", ".join(worker("version") for worker in workers.values())
    print("All loaded the same values. A ratio is their seconds over jaxfluid's.")
    report(["Measure", *NAMES.values()], rows, f"{versions}; {'cold' if cold else 'cached'} loads")


if __name__ == "__main__":
    main()
