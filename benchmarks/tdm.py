"""TDM training and search, against Paddle 1.8.5."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.agreement import check_close, check_overlap
from benchmarks.harness import Worker, interleave, start_worker
from benchmarks.paddles import THREADS, Paddle
from benchmarks.results import OURS, Contender, Detail, Row

PADDLES, ROUNDS = (1,), 5
DEPTH, SAMPLES = 20, 16384
JOB = {
    "layer_sizes": [2**depth for depth in range(1, DEPTH + 1)],
    "negatives": [min(6, 2**depth - 1) for depth in range(1, DEPTH + 1)],
    "query_width": 128,
    "node_width": 64,
    "batch_size": 256,
    "learning_rate": 0.001,
    "k": 50,
    "watch_every": 127,  # of the table's rows, to see how many a pass changes
}
SEARCHES = {"one at a time": (1, 256), "batches of 64": (64, 1024)}  # batch, queries in a round


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if not (paddle := paddles.get(1)):
        return
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        with start_worker("jaxfluid_tdm.py", folder) as ours:
            ours("export_state")
            with paddle.start("paddle18_tdm.py", folder) as theirs:
                for title in SEARCHES:  # first, while both have the same weights
                    yield search(ours, theirs, paddle, title, rounds)
                yield train(ours, theirs, paddle, rounds)
            yield memory(ours)
            yield train_from_text(ours, rounds)


def write_data(folder: Path) -> None:
    """The same samples as arrays, as TDM text lines, and in Paddle's slot format."""
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((SAMPLES, JOB["query_width"]), np.float32)
    items = rng.integers(0, 2**DEPTH, SAMPLES)
    (folder / "job.json").write_text(json.dumps(JOB))
    np.save(folder / "queries.npy", queries)
    np.save(folder / "items.npy", items)
    rows = [(" ".join(map(str, query)), item) for query, item in zip(queries, items, strict=True)]
    for name, line in (("text", "{}\t{}\n"), ("slots", f"{JOB['query_width']} {{}} 1 {{}}\n")):
        (folder / name).mkdir()
        for part in range(2):  # a file for each of Paddle's threads
            text = "".join(line.format(*row) for row in rows[part::2])
            (folder / name / f"part-{part}").write_text(text)


def search(ours: Worker, theirs: Worker, paddle: Paddle, title: str, rounds: int) -> Row:
    work, (batch, count) = f"TDM search, {title}", SEARCHES[title]
    nodes, scores = ours("search", batch=batch, count=64)
    contenders = {OURS: partial(ours, "time_search", batch=batch, count=count)}
    for engine, threads in product(("executor", "predictor"), THREADS):
        peer = paddle.at(engine, threads)
        call = partial(theirs, batch=batch, engine=engine, threads=threads)
        their_nodes, their_scores = call("search", count=64)
        # Near-ties can fall either way at the edge of the beam, which moves single scores.
        check_overlap(f"{work}, items of {peer}", nodes, their_nodes, 0.97)
        by_rank = np.median(scores, axis=0), np.median(their_scores, axis=0)
        check_close(f"{work}, scores of {peer}", *by_rank, 1e-4)
        contenders[peer] = partial(call, "time_search", count=count)
    return per_one(work, interleave(contenders, rounds), count, "queries")


def train(ours: Worker, theirs: Worker, paddle: Paddle, rounds: int) -> Row:
    # Each draws its own negatives, so the two agree only on average.
    check_close("TDM loss at first", ours("mean_loss"), theirs("mean_loss"), 0.01)
    ours("train")
    theirs("train", threads=2)
    check_close("TDM loss after a pass", ours("mean_loss"), theirs("mean_loss"), 0.05)
    # The dense layers alone could bring the loss down, but most of the work is in the table.
    check_close("TDM rows changed by a pass", ours("rows_changed"), theirs("rows_changed"), 0.1)

    contenders = {OURS: partial(ours, "train")} | {
        paddle.at("train_from_dataset", threads): partial(theirs, "train", threads=threads)
        for threads in THREADS
    }
    return per_one("TDM training", interleave(contenders, rounds), SAMPLES, "samples")


def per_one(work: str, seconds: Mapping[Contender, float], count: int, unit: str) -> Row:
    return Row.of(work, {name: total / count for name, total in seconds.items()}, unit)


def memory(ours: Worker) -> Detail:
    peak, needed = ours("memory")
    phrases = (
        f"{peak / 2**20:,.0f} MiB above the interpreter with JAX loaded",
        f"{peak / needed:.2f} times the table, its moments and the tree",
    )
    return Detail("Peak memory, compilation included", phrases)


def train_from_text(ours: Worker, rounds: int) -> Detail:
    contenders = {name: partial(ours, name) for name in ("train", "train_from_text", "scan_text")}
    bare, text, scan = interleave(contenders, rounds).values()
    phrases = (
        f"{bare / text:.0%} of the bare step's on arrays",
        f"{bare / (text + scan):.0%} for one epoch with the check of every line that precedes it",
    )
    return Detail("The trainer's rate on text files", phrases)
