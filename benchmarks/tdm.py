"""TDM training and search: jaxfluid against Paddle 1.8.5 at its best setting.

python -m benchmarks.tdm PYTHON_WITH_PADDLE_1_8
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Worker, best_of, hardware, interleave, report

DEPTH, SAMPLES = 20, 16384
JOB = {
    "layer_sizes": [2**depth for depth in range(1, DEPTH + 1)],
    "negatives": [min(6, 2**depth - 1) for depth in range(1, DEPTH + 1)],
    "query_width": 128,
    "node_width": 64,
    "batch_size": 256,
    "learning_rate": 0.001,
    "k": 50,
}
SEARCHES = {1: 256, 64: 1024}  # batch size: queries in a round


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


def check_same_search(ours: Worker, paddle: Worker) -> None:
    _, nodes, scores = ours("search", batch=64, count=64)
    _, their_nodes, their_scores = paddle(
        "search", batch=64, count=64, engine="executor", threads=1
    )
    shared = np.mean([len(set(a) & set(b)) for a, b in zip(nodes, their_nodes, strict=True)])
    # Near-ties can fall either way at the edge of the beam.
    assert shared > 0.97 * JOB["k"], f"the searches share only {shared} results"
    assert np.median(np.abs(np.subtract(scores, their_scores))) < 1e-5
    print(f"From the same weights, the searches share {shared:.1f} of {JOB['k']} results.")


def timed_search(worker: Worker, **arguments: object) -> float:
    return worker("search", **arguments)[0]


def compare(name: str, count: int, seconds: dict[str, float]) -> list[str]:
    setting, theirs = best_of(seconds, "Paddle")
    ours = seconds["ours"]
    return [
        name,
        f"{count / ours:,.0f}",
        f"{count / theirs:,.0f} ({setting})",
        f"{theirs / ours:.2f}",
    ]


def measure(ours: Worker, paddle: Worker, rounds: int) -> list[list[str]]:
    check_same_search(ours, paddle)
    rows = []
    for batch, count in SEARCHES.items():
        size = {"batch": batch, "count": count}
        contenders = {"ours": partial(timed_search, ours, **size)} | {
            f"Paddle {engine}, {threads} threads": partial(
                timed_search, paddle, engine=engine, threads=threads, **size
            )
            for engine in ("executor", "predictor")
            for threads in (1, 2)
        }
        rows.append(compare(f"Queries/s, batch {batch}", count, interleave(contenders, rounds)))

    before = ours("mean_loss"), paddle("mean_loss")
    ours("train"), paddle("train", threads=2)
    after = ours("mean_loss"), paddle("mean_loss")
    print(
        "Loss, ours and Paddle's: {:.4f}, {:.4f} at first; {:.4f}, {:.4f} after a pass.".format(
            *before, *after
        )
    )
    np.testing.assert_allclose(*before, rtol=0.01)
    np.testing.assert_allclose(*after, rtol=0.05)

    contenders = {"ours": partial(ours, "train")} | {
        f"Paddle, {threads} threads": partial(paddle, "train", threads=threads)
        for threads in (1, 2)
    }
    rows.append(compare("Training samples/s", SAMPLES, interleave(contenders, rounds)))

    peak, interpreter, needed = ours("memory")
    rows.append(
        [
            "Peak MiB above the interpreter",
            f"{(peak - interpreter) / 2**20:,.0f}",
            f"{needed / 2**20:,.0f} (table, moments, tree)",
            f"{(peak - interpreter) / needed:.2f}",
        ]
    )

    seconds = interleave(
        {
            "memory": partial(ours, "train"),
            "text": partial(ours, "train_from_text"),
            "scan": partial(ours, "scan_text"),
        },
        rounds,
    )
    for name, taken in (
        ("", seconds["text"]),
        (" with the scan", seconds["text"] + seconds["scan"]),
    ):
        rates = f"{SAMPLES / taken:,.0f}", f"{SAMPLES / seconds['memory']:,.0f} (from memory)"
        rows.append(
            [f"Trainer on text{name}, samples/s", *rates, f"{seconds['memory'] / taken:.2f}"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paddle_python", help="a Python that has paddlepaddle 1.8.5")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        with Worker(sys.executable, "jaxfluid_tdm.py", folder) as ours:
            ours("export_state")
            # MKL takes its slow path on AMD processors unless it is told otherwise.
            env = {"MKL_DEBUG_CPU_TYPE": "5"} if "AMD" in hardware() else {}
            with Worker(args.paddle_python, "paddle18_tdm.py", folder, **env) as paddle:
                rows = measure(ours, paddle, args.rounds)
                versions = f"JAX {ours('version')}, Paddle {paddle('version')}"
    report(["Measure", "jaxfluid", "Against", "Ratio"], rows, versions)


if __name__ == "__main__":
    main()
