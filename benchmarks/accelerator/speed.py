"""TDM and Adam steps on the default backend, against stock flax and optax with dense gradients.

Both sides share one process, since JAX takes most of a GPU's memory for itself.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

import jaxfluid as jf
from benchmarks.accelerator import flax_tdm
from benchmarks.agreement import check_close, check_overlap
from benchmarks.checks import classifiers
from benchmarks.harness import interleave
from benchmarks.peers import flax_models
from benchmarks.peers.training_models import LEARNING_RATE
from benchmarks.results import OURS, Contender, Row
from benchmarks.tdm import JOB, per_one

FLAX = Contender("flax", version("flax"), "with optax, jitted")
TURN_SECONDS = 0.2
TRAINING_BATCHES, SEARCH_BATCHES = (256, 4096), (1, 64, 10_000)
BATCHES = 16  # of TDM, in rotation, so that their rows do not stay in a cache


def mean_seconds(call: Callable[[], Any]) -> float:
    """Of the calls that fit in one turn, up to the end of the last one's work."""
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < TURN_SECONDS:
        result, count = call(), count + 1
    jax.block_until_ready(result)
    return (time.perf_counter() - began) / count


def race(ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> dict[Contender, float]:
    turns = {OURS: partial(mean_seconds, ours), FLAX: partial(mean_seconds, theirs)}
    return interleave(turns, rounds, settle=0)


class Training:
    """Each call takes one step, and returns its loss. The batches are on the device already."""

    def __init__(self, step: Callable[..., Any], state: Any, batches: Sequence[Any]) -> None:
        self.step, self.state, self.batches, self.count = step, state, jax.device_put(batches), 0

    def __call__(self) -> jax.Array:
        self.state, loss = self.step(self.state, *self.batches[self.count % len(self.batches)])
        self.count += 1
        return loss


def in_jaxfluid(model: Any, loss_fn: Any, weights: Any, batches: Sequence[Any]) -> Training:
    optimizer = jf.optimizer.Adam(LEARNING_RATE)
    state = jf.TrainState.create(*weights, optimizer, jax.random.key(1))
    return Training(jf.minimize(model, loss_fn, optimizer), state, batches)


def in_flax(loss_fn: Any, params: Any, batches: Sequence[Any]) -> Training:
    return Training(*flax_models.adam_step(loss_fn, params, LEARNING_RATE), batches)


def train(work: str, ours: Training, theirs: Training, rounds: int) -> dict[Contender, float]:
    losses = np.array([[ours(), theirs()] for _ in range(4)]).T
    check_close(f"{work}, first loss", *losses[:, 0], 0.01)
    check_close(f"{work}, fall in loss", *(losses[:, 0] - losses[:, -1]), 0.1)
    return race(ours, theirs, rounds)


def tdm(depth: int, rounds: int) -> Iterator[Row]:
    rng, k = np.random.default_rng(0), JOB["k"]
    widths = JOB["query_width"], JOB["node_width"]
    model = jf.tdm.TDM(jf.tdm.Tree.balanced(2**depth), *widths, share_negatives=1)  # as flax's
    peer, weights = flax_tdm.TDM(depth, JOB["node_width"]), jf.init(model, jax.random.key(0))
    # A new table is so near zero that every search would be a tie.
    table = weights[0]["TDM_Tree_Emb"]
    weights[0]["TDM_Tree_Emb"] = 0.1 * jax.random.normal(jax.random.key(2), table.shape)

    def queries(count: int) -> np.ndarray:
        return rng.standard_normal((count, JOB["query_width"]), np.float32)

    def apply(method: str, params: Any, *inputs: Any) -> Any:
        return peer.apply({"params": params}, *inputs, method=method)

    search, params = jax.jit(partial(apply, "search"), static_argnums=2), peer.convert(weights[0])
    for size in SEARCH_BATCHES:
        work, batch = f"TDM search, {size:,} at a time", queries(size)

        def ours(batch: np.ndarray = batch) -> Any:
            return jax.device_get(jf.tdm.search(model, *weights, batch, k=k))

        def theirs(batch: np.ndarray = batch) -> Any:
            return jax.device_get(search(params, batch, k))

        # At the default precision each side rounds in its own way, and near-ties fall either way.
        check_overlap(f"{work}, items", ours()[0], theirs()[0], 0.8)
        yield per_one(work, race(ours, theirs, rounds), size, "queries")

    for size in TRAINING_BATCHES:
        work = f"TDM training, batches of {size:,}"
        batches = [(queries(size), rng.integers(0, 2**depth, size)) for _ in range(BATCHES)]
        keyed = [(*batch, jax.random.key(i)) for i, batch in enumerate(batches)]
        sides = (
            in_jaxfluid(model, lambda net, *batch: net.loss(*batch), weights, batches),
            in_flax(partial(apply, "loss"), peer.convert(weights[0]), keyed),
        )
        yield per_one(work, train(work, *sides, rounds), size, "samples")


def adam_steps(rounds: int) -> Iterator[Row]:
    for name, model, loss_fn, (x, labels), _ in classifiers():
        weights, work = jf.init(model, jax.random.key(0)), f"Adam step, {name}"
        module, params = flax_models.build(name, jax.device_get(weights[0]))
        sides = (
            in_jaxfluid(model, loss_fn, weights, [(x, labels)]),
            in_flax(partial(flax_models.loss, module), params, [(flax_models.arranged(x), labels)]),
        )
        yield Row.of(work, train(work, *sides, rounds))
