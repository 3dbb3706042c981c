"""Recall of the recommender on a click log, with each user's last item held out.

python -m benchmarks.recommender LOG [--seeds 0 1 2] [--validation] [--set scorer=tdm ...]

Item ids are replaced by random ones first, since a file's numbering can give answers away.
"""

import argparse
import ast
import contextlib
import time

import jax
import numpy as np

import jaxfluid as jf
from benchmarks.report import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for fit")
    parser.add_argument(
        "--validation",
        action="store_true",
        help="drop the last items and hold out the ones before; for choosing settings",
    )
    args = parser.parse_args()
    settings = {key: value(text) for key, _, text in (pair.partition("=") for pair in args.set)}
    source, runs = jf.tdm.read_log(args.log), []
    for seed in args.seeds:
        names = np.random.default_rng(seed).permutation(len(source.items)).astype(str).tolist()
        renamed = dict(zip(source.items, names, strict=True))
        end = -1 if args.validation else None
        log = jf.tdm.read_log([[renamed[i] for i in items[:end]] for items in source.histories()])
        start = time.perf_counter()
        recommender = jf.tdm.Recommender.fit(log, seed, hold_out_last=True, **settings)
        seconds = time.perf_counter() - start
        result = recommender.evaluate(log)
        print(result, flush=True)
        runs.append(figures(result) | {"Fitting, s": seconds})
    rows = [
        [name, *(f"{x:.4g}" for x in (np.mean(values), np.std(values), *values))]
        for name in runs[0]
        for values in [[run[name] for run in runs]]
    ]
    seeds = [f"Seed {seed}" for seed in args.seeds]
    title = "Second-to-last item" if args.validation else "Last item"
    print_table([title, "Mean", "Std", *seeds], rows, f"JAX {jax.__version__}")


def value(text: str) -> object:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def figures(result: jf.tdm.Evaluation) -> dict[str, float]:
    beam, brute_force = result.beam, result.brute_force
    return {
        "Recall@10": beam.recall,
        "NDCG@10": beam.ndcg,
        "Brute force Recall@10": brute_force.recall,
        "Popularity Recall@10": result.popularity.recall,
        "Share of brute force": beam.recall / brute_force.recall,
        "Nodes scored over items": beam.nodes_scored / result.n_items,
        "Queries/s": beam.queries_per_s,
        "Brute force queries/s": brute_force.queries_per_s,
    }


if __name__ == "__main__":
    main()
