"""An Adam step against Paddle 3 and stock flax, and the cost of calling a program."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.agreement import check_close
from benchmarks.harness import Worker, interleave, start_worker
from benchmarks.paddles import THREADS, Paddle
from benchmarks.peers.training_models import WORDS
from benchmarks.results import OURS, Contender, Detail, Row

PADDLES, ROUNDS = (3,), 7
STEPS = {"MLP": 40, "LeNet": 10, "LSTM": 3}  # in a round
PADDLE_MODES = "eager", "to_static"
CALLS = 500


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        write_batches(Path(folder))
        workers = {
            mode: stack.enter_context(start_worker("jax_training.py", folder))
            for mode in ("jaxfluid", "flax")
        }
        flax = Contender("flax", version("flax"), "with optax, jitted")
        steps = {
            OURS: partial(workers["jaxfluid"], "train"),
            flax: partial(workers["flax"], "train"),
        }
        if paddle := paddles.get(3):
            theirs = stack.enter_context(paddle.start("paddle_training.py", folder))
            workers |= dict.fromkeys(PADDLE_MODES, theirs)
            steps |= {
                paddle.at(mode, threads): partial(theirs, "train", mode=mode, threads=threads)
                for mode, threads in product(PADDLE_MODES, THREADS)
            }
        for model, count in STEPS.items():
            yield first_steps(model, workers)
            contenders = {name: partial(step, count=count) for name, step in steps.items()}
            yield Row.of(f"Adam step, {model}", interleave(contenders, rounds))
        yield calls(workers["jaxfluid"], rounds)
        yield vocabulary(workers["jaxfluid"], min(rounds, 3))


def write_batches(folder: Path) -> None:
    rng = np.random.default_rng(0)
    images, digits = rng.random((64, 1, 28, 28), np.float32), rng.integers(0, 10, 64)
    words = rng.integers(0, WORDS, (20, 21))
    np.savez(folder / "MLP.npz", images.reshape(64, -1), digits)
    np.savez(folder / "LeNet.npz", images, digits)
    np.savez(folder / "LSTM.npz", words[:, :-1], words[:, 1:].ravel())


def first_steps(model: str, workers: Mapping[str, Worker]) -> Detail:
    """Start every mode from jaxfluid's weights, and compare the losses of three steps."""
    started = {mode: worker("start", model=model, mode=mode) for mode, worker in workers.items()}
    ours = started["jaxfluid"][1]
    for mode, (_, theirs) in started.items():
        if mode == "jaxfluid":
            continue
        check_close(f"{model}, first loss of {mode}", ours[0], theirs[0], 1e-5)
        # A step moves the loss so little that only the change shows whether it trained.
        # Paddle's LSTM trains two biases where flax's trains their sum, so they drift apart.
        tolerance = 0.1 if (model, mode) == ("LSTM", "flax") else 0.01
        check_close(f"{model}, fall in loss of {mode}", np.diff(ours), np.diff(theirs), tolerance)
    names = {"jaxfluid": "jaxfluid", "flax": "flax", "to_static": "Paddle's to_static"}
    seconds = tuple(f"{names[mode]} {s:.1f} s" for mode, (s, _) in started.items() if mode in names)
    return Detail(f"{model}'s first step, with compilation", seconds)


def vocabulary(ours: Worker, rounds: int) -> Detail:
    found = {mode: ours("prepare_vocabulary", mode=mode) for mode in ("in chunks", "whole")}
    check_close("The gradient of a loss in chunks", *(rows for _, rows in found.values()), 1e-4)
    seconds = interleave(
        {mode: partial(ours, "call", mode=mode, count=1) for mode in found}, rounds
    )
    phrases = (f"{m} {seconds[m]:.2f} s and {found[m][0] / 2**20:.0f} MiB" for m in found)
    return Detail("Time and temporaries of a large vocabulary's loss", tuple(phrases))


def calls(ours: Worker, rounds: int) -> Row:
    check_close("A program's output and jax.jit's", *ours("prepare_calls"), 1e-6)
    modes = {OURS: "program", Contender("JAX", version("jax"), "bare jax.jit"): "jit"}
    contenders = {
        name: partial(ours, "call", mode=mode, count=CALLS) for name, mode in modes.items()
    }
    return Row.of("Calling a program of 60 arrays", interleave(contenders, 3 * rounds))
