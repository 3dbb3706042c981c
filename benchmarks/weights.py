"""Loading a folder of uncombined weights: jaxfluid against each of Paddle's ways.

python -m benchmarks.weights PYTHON_WITH_PADDLE_3

Paddle writes the files in TMPDIR, and every contender reads the same ones. Before a load they are
all read into the page cache, or with --cold dropped from it. It needs Linux and 4 GiB of memory.
"""

import argparse
import functools
import sys
import tempfile

from benchmarks.harness import Worker, best_of, interleave, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paddle_python", help="a Python that has paddlepaddle 3")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the weights")
    parser.add_argument("--files", type=int, default=128)
    parser.add_argument("--cold", action="store_true", help="load from the disk")
    args = parser.parse_args()
    size = args.mib * 2**18 // args.files
    peaks: dict[str, int] = {}

    def load(name: str, worker: Worker, way: str) -> float:
        seconds, peak, digest = worker("load", way=way, cold=args.cold, check=name not in peaks)
        assert name in peaks or digest == expected, f"{name} loaded other values"
        peaks[name] = max(peak, peaks.get(name, 0))
        return seconds

    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(sys.executable, "weights.py", "jaxfluid", folder) as ours,
        Worker(args.paddle_python, "weights.py", "paddle", folder) as paddle,
    ):
        expected = paddle("create", count=args.files, size=size)
        contenders = {
            f"{title} {way}": functools.partial(load, f"{title} {way}", worker, way)
            for title, worker in (("jaxfluid", ours), ("Paddle", paddle))
            for way in worker("list_ways")
        }
        seconds = interleave(contenders, args.rounds)
        versions = f"{ours('version')}, {paddle('version')}"

    (_, own), (fastest, theirs) = best_of(seconds, "jaxfluid"), best_of(seconds, "Paddle")
    data = 4 * size * args.files
    rows = [
        [name, f"{value:.3f}", f"{value / own:.2f}x", f"{peaks[name] / data:.3f}x"]
        for name, value in seconds.items()
    ]
    print(f"All loaded the same values. {fastest} takes {theirs / own:.2f}x jaxfluid's time.")
    title = f"{args.mib:,} MiB in {args.files:,} files, {'cold' if args.cold else 'cached'}"
    report([title, "Seconds", "Over jaxfluid's", "Peak memory over data"], rows, versions)


if __name__ == "__main__":
    main()
