"""Compares architectures with Paddle, and with --record rewrites the table of docs/zoo.md."""

import argparse
import dataclasses
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.zoo.compare import Outcome, compare
from tests.zoo.models import MODELS, TASKS
from tests.zoo.page import PAGE, rewritten

KEPT = PAGE.parents[1] / "build" / "zoo.json"


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures or tasks; by default all")
    parser.add_argument("--rest", action="store_true", help="leave out those that passed last time")
    parser.add_argument("--record", action="store_true", help="rewrite the page")
    args = parser.parse_args()
    names = [name for given in args.names for name in TASKS.get(given, [given])] or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"no architecture {unknown[0]}; choose from {', '.join([*TASKS, *MODELS])}")
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    KEPT.parent.mkdir(exist_ok=True)
    kept = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    names = [name for name in names if not args.rest or name not in kept or kept[name]["causes"]]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, outcome in zip(names, pool.map(compare, names), strict=True):
            kept[name] = dataclasses.asdict(outcome)
            KEPT.write_text(json.dumps(kept, indent=1))
            print(f"{name}: {kept[name]}", flush=True)
    if args.record:
        if missing := [name for name in MODELS if name not in kept]:
            raise SystemExit(f"{PAGE.name} is unchanged. Run {', '.join(missing)} first.")
        PAGE.write_text(rewritten({name: Outcome(**kept[name]) for name in MODELS}))


main()
