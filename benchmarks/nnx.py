"""An NNX model's step through `jf.minimize` against `nnx.jit`, and the cost of a call."""

from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version

from benchmarks.agreement import check_close
from benchmarks.harness import interleave, start_worker
from benchmarks.paddles import Paddle
from benchmarks.results import OURS, Contender, Row

PADDLES, ROUNDS = (), 7
WORKS = {"step": ("Adam step, NNX convnet", 10), "call": ("Calling an NNX model of 60 arrays", 200)}


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row]:
    flax = partial(Contender, "flax", version("flax"))
    names = {
        "jaxfluid": OURS,
        "nnx": flax("nnx.jit"),
        "cached": flax("nnx.jit with cached_partial"),
        "jit": Contender("JAX", version("jax"), "bare jax.jit"),
    }
    with start_worker("nnx_models.py") as worker:
        for work, (title, count) in WORKS.items():
            results = worker("prepare", work=work)
            for mode in results.keys() - {"jaxfluid"}:
                check_close(f"{title}, {names[mode]}", results["jaxfluid"], results[mode], 1e-3)
            timed = {
                names[mode]: partial(worker, "call", mode=mode, count=count) for mode in results
            }
            yield Row.of(title, interleave(timed, rounds))
