"""An Adam step against Paddle 3.3.1 at its best setting and stock flax, and a program call's cost.

python -m benchmarks.training PYTHON_WITH_PADDLE_3
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Worker, best_of, hardware, interleave, report
from benchmarks.peers.training_models import WORDS

STEPS = {"MLP": 40, "LeNet": 10, "LSTM": 3}  # in a round
PADDLE_MODES = "eager", "to_static"
CALLS = 500


def write_batches(folder: Path) -> None:
    rng = np.random.default_rng(0)
    images, digits = rng.random((64, 1, 28, 28), np.float32), rng.integers(0, 10, 64)
    words = rng.integers(0, WORDS, (20, 21))
    np.savez(folder / "MLP.npz", images.reshape(64, -1), digits)
    np.savez(folder / "LeNet.npz", images, digits)
    np.savez(folder / "LSTM.npz", words[:, :-1], words[:, 1:].ravel())


def compare(model: str, ours: Worker, flax: Worker, paddle: Worker, rounds: int) -> list[str]:
    workers = {"jaxfluid": ours, "flax": flax} | dict.fromkeys(PADDLE_MODES, paddle)
    first, losses = {}, {}
    for mode, worker in workers.items():
        first[mode], losses[mode] = worker("start", model=model, mode=mode)
        # Paddle's LSTM trains two biases where flax's trains their sum, so they drift apart.
        tolerance = 1e-3 if (model, mode) == ("LSTM", "flax") else 1e-4
        np.testing.assert_allclose(losses[mode], losses["jaxfluid"], tolerance, err_msg=mode)
    print(f"{model}: from the same weights, all four have losses {np.round(losses['jaxfluid'], 3)}")

    count = STEPS[model]
    contenders = {
        name: partial(workers[name], "train", count=count) for name in ("jaxfluid", "flax")
    }
    contenders |= {
        f"Paddle {mode}, {threads} threads": partial(
            paddle, "train", mode=mode, count=count, threads=threads
        )
        for mode in PADDLE_MODES
        for threads in (1, 2)
    }
    seconds = interleave(contenders, rounds)
    setting, best = best_of(seconds, "Paddle")
    return [
        model,
        f"{seconds['jaxfluid'] * 1e3:.2f}",
        f"{best * 1e3:.2f} ({setting.removeprefix('Paddle ')})",
        f"{best / seconds['jaxfluid']:.2f}",
        f"{seconds['flax'] * 1e3:.2f}",
        f"{seconds['flax'] / seconds['jaxfluid']:.2f}",
        ", ".join(f"{first[mode]:.1f}" for mode in ("jaxfluid", "flax", "to_static")),
    ]


def compare_calls(ours: Worker, rounds: int) -> str:
    contenders = {
        mode: partial(ours, "call", mode=mode, count=CALLS) for mode in ("program", "jit")
    }
    program, jit = interleave(contenders, 3 * rounds).values()
    return (
        f"A call with 60 arrays: {program * 1e6:.0f} us as a program, {jit * 1e6:.0f} us under "
        f"bare jax.jit, a ratio of {program / jit:.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paddle_python", help="a Python that has paddlepaddle 3.3.1")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="*", choices=STEPS, default=list(STEPS))
    args = parser.parse_args()
    # MKL takes its slow path on AMD processors unless it is told otherwise.
    env = {"MKL_DEBUG_CPU_TYPE": "5"} if "AMD" in hardware() else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(sys.executable, "jax_training.py", folder) as ours,
        Worker(sys.executable, "jax_training.py", folder) as flax,
        Worker(args.paddle_python, "paddle_training.py", folder, **env) as paddle,
    ):
        write_batches(Path(folder))
        versions = f"JAX {ours('version')}, Paddle {paddle('version')}"
        flax("version")  # so that nobody is still importing when the clock starts
        rows = [compare(model, ours, flax, paddle, args.rounds) for model in args.models]
        calls = compare_calls(ours, args.rounds)
    first = "First step, s: jaxfluid, flax, to_static"
    columns = ["Model", "jaxfluid, ms", "Paddle, ms", "Ratio", "flax, ms", "Ratio", first]
    report(columns, rows, versions)
    print(calls)


if __name__ == "__main__":
    main()
