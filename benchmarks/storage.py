"""Saving and loading, against Orbax's defaults and paddle.save, with raw bytes for scale.

Every save is to a new path in TMPDIR, which must be on a disk. Before a load, all its files are
dropped from the page cache. It needs Linux and 8 GiB of memory.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from statistics import median

from benchmarks.agreement import check_digest
from benchmarks.harness import Worker, start_worker, take_turns
from benchmarks.paddles import Paddle
from benchmarks.report import amount
from benchmarks.results import OURS, Contender, Detail, Row

PADDLES, ROUNDS = (3,), 3
LARGE = "1 GiB"
TREES = {LARGE: (32, 2**23), "2,000 small arrays": (2000, 256)}  # arrays, and floats in each
RAW = Contender("raw bytes")


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        orbax = Contender("Orbax", version("orbax-checkpoint"), "defaults")
        starts = {
            name: start_worker("storage.py", side, folder)
            for name, side in ((OURS, "jaxfluid"), (orbax, "orbax"), (RAW, "raw"))
        }
        if paddle := paddles.get(3):
            starts[paddle.at("save and load")] = paddle.start("storage.py", "paddle", folder)
        workers = {name: stack.enter_context(start) for name, start in starts.items()}
        round_trips(workers, 2, 256, 1)  # Pays for the imports.
        raw = []
        for title, (count, size) in TREES.items():
            trips = round_trips(workers, count, size, rounds)
            for action in ("save", "load"):
                seconds = {name: median(trip[action] for trip in trips[name]) for name in trips}
                raw.append(f"{amount(seconds.pop(RAW))} to {action} {title}")
                yield Row.of(f"{action.title()} {title}", seconds)
            if title == LARGE:
                extra = {name.library: max(trip["extra"] for trip in trips[name]) for name in trips}
                shares = (f"{name} {peak / (4 * count * size):.0%}" for name, peak in extra.items())
                yield Detail(f"Extra memory to save {title}", tuple(shares))
        yield Detail("Raw bytes in one flushed file", tuple(raw))


def round_trips(
    workers: Mapping[Contender, Worker], count: int, size: int, rounds: int
) -> dict[Contender, list[dict[str, float]]]:
    """For each round, the seconds to `save` and `load`, and the `extra` bytes of the save."""
    digests = {name: worker("create", count=count, size=size) for name, worker in workers.items()}
    checked = set()

    def round_trip(name: Contender) -> dict[str, float]:
        saving, extra = workers[name]("save")
        loading, digest = workers[name]("load", check=name not in checked)
        workers[name]("remove")
        if name not in checked:
            check_digest(f"{count:,} arrays loaded by {name}", digest, digests[OURS])
            checked.add(name)
        return {"save": saving, "load": loading, "extra": extra}

    return take_turns({name: partial(round_trip, name) for name in workers}, rounds)
