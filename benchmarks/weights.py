"""Loading a folder of uncombined weights, against each of Paddle's ways.

Paddle writes the files in TMPDIR, and every contender reads the same ones. Before a load they are
all read into the page cache. It needs Linux and 4 GiB of memory.
"""

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks.agreement import check_digest
from benchmarks.harness import Worker, interleave, start_worker
from benchmarks.paddles import Paddle
from benchmarks.report import amount
from benchmarks.results import OURS, Contender, Detail, Row

PADDLES, ROUNDS = (3,), 3
BYTES, FILES = 2**30, 128


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if not (paddle := paddles.get(3)):
        return
    peaks: dict[Contender, int] = {}

    def load(name: Contender, worker: Worker, way: str) -> float:
        seconds, peak, digest = worker("load", way=way, check=name not in peaks)
        if name not in peaks:
            check_digest(f"Weights loaded by {name}", digest, expected)
        peaks[name] = max(peak, peaks.get(name, 0))
        return seconds

    with (
        tempfile.TemporaryDirectory() as folder,
        start_worker("weights.py", "jaxfluid", folder) as ours,
        paddle.start("weights.py", "paddle", folder) as theirs,
    ):
        expected = theirs("create", count=FILES, size=BYTES // 4 // FILES)
        ways = {OURS: (ours, "jf.load")} | {
            paddle.at(way): (theirs, way) for way in theirs("list_ways")
        }
        seconds = interleave({name: partial(load, name, *ways[name]) for name in ways}, rounds)

    yield Row.of("Load 1 GiB of Paddle's weights", seconds)
    usual = amount(seconds[paddle.at("paddle.load")])
    yield Detail("Paddle's usual way", (f"paddle.load on the folder takes {usual}",))
    shares = tuple(f"{way} {peaks[name] / BYTES:.0%}" for name, (_, way) in ways.items())
    yield Detail("Peak memory, as a share of the data", shares)
