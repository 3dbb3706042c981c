"""Recall@10 of the recommender, with its default settings, beside tuned baselines and FAISS.

python -m benchmarks.recommender {movielens,groceries,beauty,journey} FILE [--seeds 0 1 2]
"""

import argparse
import collections
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxfluid as jf
from benchmarks.recommender import baselines
from benchmarks.recommender.splits import (
    DAY,
    Events,
    Split,
    all_later,
    each_event,
    last_item,
    recalls,
)
from benchmarks.report import print_table
from jaxfluid.tdm import Recommender

Figures = Iterator[tuple[str, float]]
_TUNED: dict[str, dict[str, str]] = {}


def timed(
    work: Callable[[], Any], clock: Callable[[], float] = time.perf_counter
) -> tuple[Any, float]:
    start = clock()
    return work(), clock() - start


def fit(train: Events, seed: int, has_times: bool = True) -> tuple[Recommender, float]:
    log = train.log(has_times)
    return timed(lambda: Recommender.fit(log, seed, quiet=True))


def found(model: Recommender, histories: list[np.ndarray], **options: Any) -> list[list[int]]:
    return [[*map(int, items)] for items in model.recommend(histories, **options)]


def overlap(lists: list[list[int]], exact: list[list[int]]) -> float:
    return float(np.mean([len({*a} & {*b}) / 10 for a, b in zip(lists, exact, strict=True)]))


def compared(name: str, model: Recommender, split: Split, earlier: Split) -> Figures:
    """The baselines are tuned once, on the first seed's `earlier` split."""
    if name not in _TUNED:
        _TUNED[name] = baselines.tune(earlier)
        print(name, f"({len(split.histories):,} histories):", _TUNED[name], flush=True)
    ours = recalls(found(model, split.histories), split)
    theirs = {
        peer: baselines.measure(split, peer, setting) for peer, setting in _TUNED[name].items()
    }
    yield from ((f"{name}: {peer}", each.mean()) for peer, each in theirs.items())
    best = max(theirs.values(), key=np.mean)
    yield f"{name}: jaxfluid", ours.mean()
    yield f"{name}: ratio to the best", ours.mean() / best.mean()
    yield f"{name}: its standard error", (ours - best).std() / len(ours) ** 0.5 / best.mean()


def kept(model: Recommender, histories: list[np.ndarray]) -> Figures:
    exact = found(model, histories[:1000], beam=len(model.items))
    yield "Share of the exact top 10", overlap(found(model, histories[:1000]), exact)


def updated(whole: Recommender, seconds: float, split: Split, seed: int) -> Figures:
    """`whole` was fitted to all of `split.train`, in `seconds`."""
    is_old = split.train.times < np.quantile(split.train.times, 0.9)
    old, newest = fit(split.train.where(is_old), seed)[0], split.train.where(~is_old).log()
    new, cost = timed(lambda: old.update(newest, seed, quiet=True))
    stale, fresh, best = (
        recalls(found(m, split.histories), split).mean() for m in (old, new, whole)
    )
    yield "Fit, s", seconds
    yield "Update: recall before, over a refit's", stale / best
    yield "Update: recall after, over a refit's", fresh / best
    yield "Update: time, over a refit's", cost / seconds


def movielens(events: Events, seed: int) -> Figures:
    train = events.without_last()
    model, _ = fit(train, seed)
    yield from compared(
        "Last item", model, last_item(events, train), last_item(train, train.without_last())
    )
    early, late = np.quantile(events.times, [0.65, 0.8])
    split = each_event(events, late)
    model, seconds = fit(split.train, seed)
    yield from compared("After a date", model, split, each_event(split.train, early))
    later = all_later(events, late, True), all_later(split.train, early, True)
    yield from compared("All items after it", model, *later)
    yield from updated(model, seconds, split, seed)


def groceries(events: Events, seed: int) -> Figures:
    """400 households, drawn for each seed, for 20 weeks, and then what they buy in 14 days."""
    chosen = np.random.default_rng(seed).choice(events.users.max() + 1, 400, replace=False)
    end = events.times.min() + 140 * DAY
    events = events.where(np.isin(events.users, chosen) & (events.times < end + 14 * DAY))
    events = events._replace(items=np.unique(events.items, return_inverse=True)[1])
    split = all_later(events, end, False)
    model, seconds = fit(split.train, seed)
    yield from compared("Next 14 days", model, split, all_later(split.train, end - 14 * DAY, False))
    yield from kept(model, split.histories)
    yield from updated(model, seconds, split, seed)


def beauty(events: Events, seed: int) -> Figures:
    """Trained without the last two items, as the papers are."""
    split = last_item(events, events.without_last().without_last())
    model, seconds = fit(split.train, seed, has_times=False)
    hits = np.array(found(model, split.histories)) == np.array(split.targets)
    yield "Recall@10", hits.sum(1).mean()
    yield "NDCG@10", (hits / np.log2(np.arange(2, 12))).sum(1).mean()
    yield "Fit, s", seconds
    yield from kept(model, split.histories)


def journey(events: Events, seed: int) -> Figures:
    """The last 14 days of the whole log. FAISS gets our embeddings, and its queries for free."""
    import faiss

    split = all_later(events, events.times.max() - 14 * DAY, False)
    model, seconds = fit(split.train, seed)
    print(model, model.settings, f"{len(split.histories):,} histories", flush=True)
    yield "Fit, s", seconds
    histories = [[*map(str, items[-model.settings.memory :])] for items in split.histories]
    model.recommend(histories[:500])
    ours, cost = timed(lambda: found(model, histories), time.process_time)
    yield "jaxfluid: Recall@10", recalls(ours, split).mean()
    yield "jaxfluid: share of its exact top 10", dict(kept(model, split.histories)).popitem()[1]
    yield "jaxfluid: CPU µs a query", cost / len(ours) * 1e6
    rows, queries = model.item_embeddings, model.query_vectors(histories)
    ids = np.array([*map(int, model.items)])
    exact = ids[np.argpartition(-queries @ rows.T, 10)[:, :10]].tolist()
    yield "Exact dot product: Recall@10", recalls(exact, split).mean()
    index = faiss.IndexHNSWFlat(rows.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
    index.add(rows)
    faiss.omp_set_num_threads(1)
    for index.hnsw.efSearch in (16, 64, 256):
        (_, places), cost = timed(lambda: index.search(queries, 10), time.process_time)
        name, theirs = f"HNSW, efSearch {index.hnsw.efSearch}", ids[places].tolist()
        yield f"{name}: Recall@10", recalls(theirs, split).mean()
        yield f"{name}: share of its exact top 10", overlap(theirs, exact)
        yield f"{name}: CPU µs a query", cost / len(theirs) * 1e6


def main() -> None:
    benchmarks = {each.__name__: each for each in (movielens, groceries, beauty, journey)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("log")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Skipped .* unknown item")
    log, figures = jf.tdm.read_log(args.log), collections.defaultdict(list)
    for seed in args.seeds:
        for name, value in benchmarks[args.name](Events.of(log, seed), seed):
            print(f"Seed {seed}. {name}: {value:.4g}", flush=True)
            figures[name].append(value)
    rows = [[name, *(f"{x:.4g}" for x in (np.mean(each), *each))] for name, each in figures.items()]
    columns = [args.name, "Mean", *(f"Seed {seed}" for seed in args.seeds)]
    print_table(columns, rows, f"JAX {jax.__version__}")


if __name__ == "__main__":
    main()
