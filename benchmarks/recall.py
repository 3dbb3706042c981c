"""The seconds of training that TDM takes to reach a recall, against Paddle 1.8.5."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import tdm
from benchmarks.agreement import Disagreement
from benchmarks.harness import start_worker
from benchmarks.paddles import THREADS, Paddle
from benchmarks.results import OURS, Contender, Detail, Row

PADDLES, ROUNDS = (1,), 1
DEPTH, PASSES, HELD_OUT, RECALL = 17, 12, 2048, 0.6
JOB = tdm.job(DEPTH) | {"query_width": 32, "learning_rate": 0.01}
SHARES = (1, 4, 8, 16)
NEVER = math.inf, math.inf


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if not (paddle := paddles.get(1)):
        return
    with tempfile.TemporaryDirectory() as folder:
        tdm.write_data(Path(folder), JOB, *clicks(), PASSES)
        with start_worker("jaxfluid_tdm.py", folder) as ours:
            ours("export_state")
            default, found = ours("default_share"), {}
            for share in sorted({*SHARES, default}):
                ours("train", share=share)  # compiles
                ours("restart")
                found[share] = reach(partial(ours, "train", share=share), partial(ours, "recall"))
        peers: dict[Contender, tuple[float, float]] = {}
        for threads in THREADS:
            best = min(peers.values(), default=NEVER)[0]
            with paddle.start("paddle18_tdm.py", folder) as theirs:
                train, recall = partial(theirs, "train", threads=threads), partial(theirs, "recall")
                peers[paddle.at("train_from_dataset", threads)] = reach(train, recall, best)
    peer = min(peers, key=peers.__getitem__)
    if NEVER in (peers[peer], *found.values()):
        raise Disagreement(f"Not all reached a recall of {RECALL} in {PASSES} passes")
    seconds = {OURS: found[default][0], peer: peers[peer][0]}
    yield Row.of(f"TDM training to Recall@{JOB['k']} {RECALL}", seconds)
    results = {f"share_negatives={share}": result for share, result in found.items()}
    phrases = (
        f"{name} {s:.1f} s, {n:,.0f}"
        for name, (s, n) in (results | {"Paddle": peers[peer]}).items()
    )
    yield Detail("Seconds and samples to that recall", tuple(phrases))


def clicks() -> tuple[np.ndarray, np.ndarray]:
    """Queries and their items. An item's vector sums random ones along its path, plus noise."""
    rng, count, width = (
        np.random.default_rng(0),
        PASSES * tdm.SAMPLES + HELD_OUT,
        JOB["query_width"],
    )
    popularity = 1 / (rng.permutation(2**DEPTH) + 10)
    items = rng.choice(2**DEPTH, count, p=popularity / popularity.sum())
    queries = 0.25 * rng.standard_normal((count, width), np.float32)
    for layer, size in enumerate(JOB["layer_sizes"], 1):
        queries += rng.standard_normal((size, width))[items >> (DEPTH - layer)] / DEPTH**0.5
    return queries, items


def reach(
    train: Callable[..., float], recall: Callable[..., float], limit: float = math.inf
) -> tuple[float, float]:
    """The seconds and the samples until RECALL, interpolated within the pass that reaches it.

    It gives up after `limit` seconds.
    """
    seconds, before = 0.0, 0.0
    for part in range(PASSES):
        spent, now = train(part=part), recall(count=HELD_OUT)
        if now >= RECALL:
            share = (RECALL - before) / (now - before)
            return seconds + share * spent, round((part + share) * tdm.SAMPLES, -3)
        seconds, before = seconds + spent, now
        if seconds > limit:
            break
    return NEVER
