"""Metrics of arrays, against counting in NumPy."""

import json

import jax
import numpy as np
import pytest

from jaxfluid.errors import ArgumentError
from jaxfluid.trainer import Metric, accuracy, f1, mean_iou
from jaxfluid.trainer._metrics import Accumulator

pytestmark = pytest.mark.usefixtures("compile_quickly")

ONE = np.float32(1)


def reloaded(totals):
    return Accumulator(json.loads(json.dumps(totals.to_json())))


def test_the_metrics_of_batches_and_a_resume_are_those_of_all_samples():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 5, 4, 6)).astype("float32")  # batches of [N, C, W]
    scores[:, :, 3] = -9  # a class that never occurs
    labels = rng.choice([0, 1, 2, 255], (3, 5, 6), p=[0.5, 0.2, 0.1, 0.2])

    @jax.jit
    def metrics(scores, labels):
        mask, guess = labels != 255, scores.argmax(1)
        return {
            "top1": accuracy(scores, labels[:, None], mask[:, None], axis=1),
            "top2": accuracy(scores, labels, mask, k=2, axis=1),
            "macro": f1(scores, labels, mask, axis=1),
            "weighted": f1(guess, labels, mask, average="weighted", num_classes=4),
            "binary": f1(guess == 1, (labels == 1) * 1.0, mask, average="binary"),
            "iou": mean_iou(scores, labels, mask, axis=1),
        }

    totals = Accumulator()
    for batch in zip(scores, labels, strict=True):
        totals.add(ONE, metrics(*batch), 5)
        totals = reloaded(totals)
    truth, ranked = labels[labels != 255], np.moveaxis(-scores, 2, -1)[labels != 255].argsort(1)
    pairs = [(ranked[:, 0] == c, truth == c) for c in range(3)]
    f = [2 / (1 / t[p].mean() + 1 / p[t].mean()) for p, t in pairs]
    assert totals.read(period=False) == pytest.approx(
        {
            "loss": 1,
            "top1": np.mean(ranked[:, 0] == truth),
            "top2": (ranked[:, :2] == truth[:, None]).any(1).mean(),
            "macro": np.mean(f),
            "weighted": np.average(f, weights=np.bincount(truth)),
            "binary": f[1],
            "iou": np.mean([(p & t).sum() / (p | t).sum() for p, t in pairs]),
        },
        abs=1e-12,
    )


def test_sums_of_ones_own_keep_large_negative_and_small_terms():
    class Sums(Metric):
        whole: jax.Array
        real: jax.Array

        def result(self):
            return {"up": self.whole[0], "down": self.whole[1], "real": self.real}

    totals = Accumulator()
    for real in (2.0**26, 1, 1, 1):
        totals.add(ONE, {"s": Sums(np.int32([2**31 - 1, -(2**31)]), np.float32(real))}, 1)
        totals = reloaded(totals)
    expected = {"loss": 1, "s_up": 2**33 - 4, "s_down": -(2**33), "s_real": 2**26 + 3}
    assert totals.read(period=False) == expected
    with pytest.raises(ArgumentError, match="Sum them over the batch"):
        totals.add(ONE, {"s": Sums(np.int32([1, 2, 3]), ONE)}, 1)


@pytest.mark.parametrize(
    ("metric", "predictions", "labels", "words"),
    [
        (accuracy, [0.2, 0.9], [0, 1], "p > 0.5"),
        (accuracy, [[0.2], [0.9]], [0, 1], "p > 0.5"),
        (accuracy, [[0.2, 0.8]], [0, 1], "one label for each"),
        (accuracy, [[0.2, 0.8]], [2], "mask="),
        (mean_iou, [[0.2, 0.8]], [-1], "mask="),
        (f1, [0, 1], [0, 1], "num_classes"),
        (accuracy, [[np.nan, np.nan]], [0], "NaN"),
        (f1, [[np.nan, 0.5]], [0], "NaN"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(metric, predictions, labels, words):
    with pytest.raises(ArgumentError, match=words):
        jax.jit(metric)(np.array(predictions), np.array(labels)).result()
