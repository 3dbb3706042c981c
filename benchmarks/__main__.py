"""Runs jaxfluid against its peers, and prints one table of ratios. `make bench` calls this.

JAXFLUID_PADDLE_PYTHONS lists the Pythons that have Paddle 1, 2 or 3, with colons between them.
"""

import argparse
import os
import platform
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from benchmarks import detector, lac, nnx, programs, recall, storage, tdm, training, weights, zoo
from benchmarks.harness import hardware, keep_to_cores
from benchmarks.paddles import RELEASES, THREADS, Paddle, find_paddles
from benchmarks.page import rewritten
from benchmarks.report import print_results, shortfalls
from benchmarks.results import Detail, Result, Row, keep_result, read_results

# Each has PADDLES (major versions), ROUNDS, and `run(paddles, rounds)`, which yields its figures.
BENCHMARKS = {
    "tdm": tdm,
    "recall": recall,
    "training": training,
    "nnx": nnx,
    "zoo": zoo,
    "programs": programs,
    "detector": detector,
    "lac": lac,
    "storage": storage,
    "weights": weights,
}
HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, help="by default, each benchmark's own number")
    parser.add_argument("--record", action="store_true", help="rewrite the page and its chart")
    parser.add_argument("--kept", action="store_true", help="run nothing; use the kept results")
    parser.add_argument(
        "--results", type=Path, default=HERE / "results.json", help="where results are kept"
    )
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.results.parent.is_dir():
        parser.error(f"the folder of {args.results} does not exist")
    args.names = [name for name in BENCHMARKS if name in args.names or not args.names]
    return args


def measure(benchmark: ModuleType, paddles: Mapping[int, Paddle], rounds: int | None) -> Result:
    """Run one benchmark. If it fails, the result says why and has the rows from before that."""
    rounds, found, failure = rounds or benchmark.ROUNDS, [], ""
    try:
        for item in benchmark.run(paddles, rounds):
            found.append(item)
    except Exception as error:
        traceback.print_exc()
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
    software = f"jaxfluid {version('jaxfluid')}, JAX {version('jax')}"
    return Result(
        f"{software} and Python {platform.python_version()} on {hardware()}, {date.today()}",
        rounds,
        tuple(item for item in found if isinstance(item, Row)),
        tuple(item for item in found if isinstance(item, Detail)),
        tuple(RELEASES[major] for major in benchmark.PADDLES if major not in paddles),
        failure,
    )


def record(kept: Mapping[str, Result]) -> None:
    """Rewrite the page and its chart, unless that would take figures away."""
    gaps = [f"Run {name} first." for name in BENCHMARKS if name not in kept] + shortfalls(kept)
    if gaps:
        raise SystemExit("\n".join([f"{PAGE.name} is unchanged, as it needs every figure.", *gaps]))
    from benchmarks.chart import save_chart  # Only this needs matplotlib.

    results = {name: kept[name] for name in BENCHMARKS}
    text = rewritten(PAGE.read_text(encoding="utf-8"), results)
    save_chart(results, PAGE.with_suffix(".svg"))
    PAGE.write_text(text, encoding="utf-8")
    print(f"Rewrote {PAGE.name} and its chart.")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        kept = read_results(args.results)
    except ValueError:
        raise SystemExit(f"{args.results} does not hold results. Move it away.") from None
    if args.kept:
        results = {name: kept[name] for name in args.names if name in kept}
        if not results:
            raise SystemExit(f"{args.results} has no such results. Run the benchmarks first.")
    else:
        results = {}
        paddles = find_paddles(os.environ.get("JAXFLUID_PADDLE_PYTHONS", "").split(":"))
        for name in args.names:
            print(f"Running {name}", file=sys.stderr)
            began = time.perf_counter()
            results[name] = result = measure(BENCHMARKS[name], paddles, args.rounds)
            print(f"  {name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
            if result.rows and not result.failure:
                keep_result(args.results, name, result)
    print_results(results)
    if args.record:
        record(kept | results)
    return int(any(result.failure for result in results.values()))


if __name__ == "__main__":
    keep_to_cores(max(THREADS))  # XLA would use them all, and Paddle is tuned for these.
    sys.exit(main())
