"""TDM training and search, against Paddle 1.8.5."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import check_close, check_overlap
from benchmarks.harness import Worker, interleave, start_worker
from benchmarks.paddles import THREADS, Paddle
from benchmarks.report import amount
from benchmarks.results import OURS, Contender, Detail, Row

PADDLES, ROUNDS = (1,), 5
DEPTH, SAMPLES = 20, 16384
SEARCHES = {"one at a time": (1, 256), "batches of 64": (64, 1024)}  # batch, queries in a round


def job(depth: int) -> dict[str, Any]:
    return {
        "layer_sizes": [2**layer for layer in range(1, depth + 1)],
        "negatives": [min(6, 2**layer - 1) for layer in range(1, depth + 1)],
        "query_width": 128,
        "node_width": 64,
        "batch_size": 256,
        "pass_size": SAMPLES,
        "learning_rate": 0.001,
        "k": 50,
        "watch_every": 127,  # of the table's rows, to see how many a pass changes
    }


JOB = job(DEPTH)


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if not (paddle := paddles.get(1)):
        return
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((SAMPLES, JOB["query_width"]), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder), JOB, queries, rng.integers(0, 2**DEPTH, SAMPLES))
        with start_worker("jaxfluid_tdm.py", folder) as ours:
            ours("export_state")
            with paddle.start("paddle18_tdm.py", folder) as theirs:
                yield Detail("Making the index", (f"{ours('make_index'):.1f} s",))
                for title in SEARCHES:  # first, while both have the same weights
                    yield from search(ours, theirs, paddle, title, rounds)
                ours("drop_index")
                yield from train(ours, theirs, paddle, rounds)
            yield memory(ours)
            yield train_from_text(ours, rounds)


def write_data(
    folder: Path, job: Mapping[str, Any], queries: np.ndarray, items: np.ndarray, passes: int = 1
) -> None:
    """The samples as arrays, each pass's in Paddle's slot format, and the first's as TDM text."""
    (folder / "job.json").write_text(json.dumps(job))
    np.save(folder / "queries.npy", queries)
    np.save(folder / "items.npy", items)
    values, table = " ".join(["%.7g"] * job["query_width"]), np.column_stack([queries, items])
    slots = [(f"slots-{i}", i, f"{job['query_width']} {values} 1 %d") for i in range(passes)]
    for name, index, line in [("text", 0, f"{values}\t%d"), *slots]:
        (folder / name).mkdir()
        for half in range(2):  # a file for each of Paddle's threads
            rows = table[index * SAMPLES + half : (index + 1) * SAMPLES : 2]
            np.savetxt(folder / name / f"part-{half}", rows, line)


def search(
    ours: Worker, theirs: Worker, paddle: Paddle, title: str, rounds: int
) -> Iterator[Row | Detail]:
    work, (batch, count) = f"TDM search, {title}", SEARCHES[title]
    nodes, scores = ours("search", batch=batch, count=64)
    contenders = {OURS: partial(ours, "time_search", batch=batch, count=count)}
    plain = Contender("jf.tdm.search")
    contenders[plain] = partial(contenders[OURS], indexed=False)
    for engine, threads in product(("executor", "predictor"), THREADS):
        peer = paddle.at(engine, threads)
        call = partial(theirs, batch=batch, engine=engine, threads=threads)
        their_nodes, their_scores = call("search", count=64)
        # Near-ties can fall either way at the edge of the beam, which moves single scores.
        check_overlap(f"{work}, items of {peer}", nodes, their_nodes, 0.97)
        by_rank = np.median(scores, axis=0), np.median(their_scores, axis=0)
        check_close(f"{work}, scores of {peer}", *by_rank, 1e-4)
        contenders[peer] = partial(call, "time_search", count=count)
    seconds = interleave(contenders, rounds)
    unindexed = seconds.pop(plain) / count
    yield (row := per_one(work, seconds, count, "queries"))
    phrases = (
        amount(unindexed, "queries"),
        f"{row.best_peers()[0][1] / unindexed:.2f} times Paddle's",
    )
    yield Detail(f"Without an index, {title}", phrases)


def train(ours: Worker, theirs: Worker, paddle: Paddle, rounds: int) -> Iterator[Row]:
    # Each draws its own negatives, so the two agree only on average.
    check_close("TDM loss at first", ours("mean_loss"), theirs("mean_loss"), 0.01)
    ours("train", share=1)
    theirs("train", threads=2)
    check_close("TDM loss after a pass", ours("mean_loss"), theirs("mean_loss"), 0.05)
    # The dense layers alone could bring the loss down, but most of the work is in the table.
    check_close("TDM rows changed by a pass", ours("rows_changed"), theirs("rows_changed"), 0.1)

    alone = Contender("independent draws")
    contenders = {OURS: partial(ours, "train"), alone: partial(ours, "train", share=1)} | {
        paddle.at("train_from_dataset", threads): partial(theirs, "train", threads=threads)
        for threads in THREADS
    }
    seconds = interleave(contenders, rounds)
    independent = {OURS: seconds.pop(alone)}
    yield per_one("TDM training, shared draws", seconds, SAMPLES, "samples")
    yield per_one("TDM training, independent draws", seconds | independent, SAMPLES, "samples")


def per_one(work: str, seconds: Mapping[Contender, float], count: int, unit: str) -> Row:
    return Row.of(work, {name: total / count for name, total in seconds.items()}, unit)


def memory(ours: Worker) -> Detail:
    peak, needed = ours("memory")
    phrases = (
        f"{peak / 2**20:,.0f} MiB above the interpreter with JAX loaded",
        f"{peak / needed:.2f} times the table, its moments and the tree",
    )
    return Detail("Peak memory in training, compilation included", phrases)


def train_from_text(ours: Worker, rounds: int) -> Detail:
    contenders = {name: partial(ours, name) for name in ("train", "train_from_text", "scan_text")}
    bare, text, scan = interleave(contenders, rounds).values()
    phrases = (
        f"{bare / text:.0%} of the bare step's on arrays",
        f"{bare / (text + scan):.0%} for one epoch with the check of every line that precedes it",
    )
    return Detail("The trainer's rate on text files", phrases)
