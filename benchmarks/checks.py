"""What the checks of ids and labels cost a training step.

python -m benchmarks.checks [--rounds 41]

Each step is compiled twice, once with the checks taken out, and the two take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import numpy as np

import jaxfluid as jf
from benchmarks.peers.training_models import LAYERS, WORDS, logits
from benchmarks.report import print_table
from jaxfluid import functional as F
from jaxfluid import nn

Work = tuple[str, nn.Layer, Callable[..., jax.Array], Sequence[np.ndarray], int]


class Classifier(nn.Layer):
    kind: str

    def setup(self) -> None:
        self.layers = nn.LayerList(LAYERS[self.kind](nn))

    def __call__(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        return F.cross_entropy(logits(self.layers, x), labels)


def classifiers() -> Iterator[Work]:
    """The name, model, loss, batch and steps in a turn."""
    rng = np.random.default_rng(0)
    images, digits = rng.random((64, 1, 28, 28), np.float32), rng.integers(0, 10, 64)
    words = rng.integers(0, WORDS, (20, 21))
    batches = {
        "MLP": (images.reshape(64, -1), digits),
        "LeNet": (images, digits),
        "LSTM": (words[:, :-1], words[:, 1:].ravel()),
    }
    for (kind, batch), count in zip(batches.items(), (60, 20, 2), strict=True):
        yield kind, Classifier(kind), lambda net, *batch: net(*batch), batch, count


def works() -> Iterator[Work]:
    yield from classifiers()
    rng = np.random.default_rng(0)
    tdm = jf.tdm.TDM(jf.tdm.Tree.balanced(1 << 18), 128, 64, share_negatives=1)
    batch = rng.random((256, 128), np.float32), rng.integers(0, 1 << 18, 256)
    yield "TDM", tdm, lambda net, *batch: net.loss(*batch), batch, 5


def timer(work: Work) -> Callable[[], float]:
    """Compiles the step, and returns a function that gives its seconds."""
    _, model, loss_fn, batch, count = work
    optimizer, key, batch = jf.optimizer.Adam(1e-5), jax.random.key(0), jax.device_put(batch)
    state = jf.TrainState.create(*jf.init(model, key), optimizer, key)
    step = jf.minimize(model, loss_fn, optimizer)

    def seconds() -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(count):
            state, _ = step(state, *batch)
        jax.block_until_ready(state)
        return (time.perf_counter() - began) / count

    seconds()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    rounds, rows = parser.parse_args().rounds, []
    for work in works():
        checked = timer(work)
        with mock.patch("jaxfluid._faults.check", return_value=False):
            unchecked = timer(work)
        pairs = [(checked(), unchecked()) for _ in range(rounds)]
        times = (f"{1e3 * statistics.median(side):.2f}" for side in zip(*pairs, strict=True))
        extra = statistics.median(a / b - 1 for a, b in pairs)
        rows.append([work[0], *times, f"{extra:+.1%}"])
    columns = ["Adam step", "With checks, ms", "Without, ms", "Median difference"]
    print_table(columns, rows, f"JAX {jax.__version__}")


if __name__ == "__main__":
    main()
