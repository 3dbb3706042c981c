"""Compares the default backend's answers with the CPU's, and then times it against stock flax.

`make check-accelerator` calls this. It needs no Paddle and no network.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import chain
from pathlib import Path

import jax
import numpy as np

from benchmarks.accelerator import answers, speed
from benchmarks.agreement import Disagreement
from benchmarks.report import print_results
from benchmarks.results import Result
from benchmarks.tdm import DEPTH

TOLERANCE = 1e-4  # of an array's largest value; TF32 alone would be off by about 1e-3
LEAST_IN_COMMON = 0.99  # of a search's items


def difference(name: str, found: np.ndarray, expected: np.ndarray) -> float:
    """As a share of the largest expected value. It raises if that is more than rounding."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise Disagreement(f"{name} is {found.dtype}{found.shape}, which is not as on the CPU")
    if "ranking" in name:
        share = (found[:, :, None] == expected[:, None]).any(axis=1).mean()
        if share < LEAST_IN_COMMON:
            raise Disagreement(f"{name} has only {share:.1%} of the CPU's items")
    elif found.dtype.kind == "f":
        error = np.abs(found - expected).max() / (np.abs(expected).max() or 1)
        if not error <= TOLERANCE:
            raise Disagreement(f"{name} is off by {error:.1e}, where {TOLERANCE:.0e} is allowed")
        return float(error)
    elif not np.array_equal(found, expected):
        raise Disagreement(f"{name} differs in {np.sum(found != expected):,} places")
    return 0.0


def compare(found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> str:
    if odd := found.keys() ^ expected.keys():
        raise Disagreement(f"only one side has {min(odd)}")
    worst = max(difference(name, found[name], expected[name]) for name in expected)
    return f"{len(expected)} arrays agree, " + (f"to {worst:.0e}" if worst else "exactly")


def failures(topics: Sequence[str]) -> Iterator[str]:
    """Prints how each topic compares, and yields those that fail."""
    with tempfile.TemporaryDirectory() as name:
        print("Computing the CPU's answers", file=sys.stderr)
        command = [sys.executable, "-m", answers.__name__, name, *topics]
        subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
        for topic in topics:
            try:
                with np.load(Path(name, f"{topic}.npz")) as expected:
                    print(f"{topic}: {compare(answers.arrays(topic, Path(name)), expected)}.")
            except Exception:
                traceback.print_exc()
                yield topic


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--only", choices=["answers", "speed"], help="by default both")
    parser.add_argument("--depth", type=int, default=DEPTH, choices=range(8, 27), metavar="8..26",
                        help="TDM is timed on 2**DEPTH items")  # fmt: skip
    parser.add_argument("--rounds", type=int, default=7)
    args, began, device = parser.parse_args(argv), time.perf_counter(), jax.devices()[0]
    failed = [] if args.only == "speed" else list(failures(list(answers.TOPICS)))
    if args.only != "answers":
        rows = tuple(chain(speed.tdm(args.depth, args.rounds), speed.adam_steps(args.rounds)))
        software = f"JAX {jax.__version__} and Python {platform.python_version()}"
        setup = f"{software} on {device.device_kind}, {date.today()}"
        print_results({"accelerator": Result(setup, args.rounds, rows)})
    print(f"The check took {time.perf_counter() - began:.0f} s.")
    if device.platform == "cpu":
        print("JAX found no accelerator, so this checked only the CPU against itself.")
    for topic in failed:
        print(f"FAILED: {topic}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
