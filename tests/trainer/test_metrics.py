import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.trainer import AucCounts, auc
from jaxfluid.trainer._metrics import Accumulator

pytestmark = pytest.mark.usefixtures("compile_quickly")

ONE = jnp.float32(1)


def auc_by_pairs(scores, labels):
    positives, negatives = scores[labels == 1][:, None], scores[labels == 0]
    return np.mean((positives > negatives) + 0.5 * (positives == negatives))


@pytest.mark.parametrize(("decimals", "tolerance"), [(1, 1e-12), (7, 1e-4)])
def test_auc_matches_pair_counting(decimals, tolerance):
    rng = np.random.default_rng(0)
    scores = rng.random((3, 20, 30)).round(decimals).astype(np.float32)
    labels = (rng.random(scores.shape) < scores).astype(np.int32)
    mask = rng.random(scores.shape) < 0.8
    totals = Accumulator()
    for batch in zip(np.where(mask, scores, np.nan), labels, mask, strict=True):
        totals.add(ONE, {"auc": jax.jit(auc)(*batch)}, 20)
    values = totals.read(period=True)
    assert values["auc"] == pytest.approx(auc_by_pairs(scores[mask], labels[mask]), abs=tolerance)
    last = auc_by_pairs(scores[2][mask[2]], labels[2][mask[2]])
    assert values["batch_auc"] == pytest.approx(last, abs=tolerance)


def test_auc_of_one_class_is_nan():
    totals = Accumulator()
    totals.add(ONE, {"auc": auc(np.array([0.2, 0.7]), np.array([1, 1]))}, 2)
    assert math.isnan(totals.read(period=False)["auc"])


@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint8])
def test_auc_refuses_swapped_arguments_as_it_is_traced(dtype):
    scores, labels = np.array([0.2, 0.7], jnp.bfloat16), np.array([0, 1], dtype)
    with pytest.raises(ArgumentTypeError, match="swapped"):
        jax.eval_shape(auc, labels, scores)
    for valid in ((scores, labels), (labels, labels), (scores, scores)):
        jax.eval_shape(auc, *valid)


def test_auc_refuses_logits_and_unequal_shapes():
    totals = Accumulator()
    totals.add(ONE, {"auc": auc(np.array([-2.0, 0.5]), np.array([0, 1]))}, 2)
    with pytest.raises(ArgumentError, match="sigmoid"):
        totals.read(period=False)
    with pytest.raises(ArgumentError, match=r"\(4, 2\) and labels of shape \(4,\)"):
        auc(np.zeros((4, 2)), np.zeros(4))


def test_counts_pass_32_bits():
    totals = Accumulator()
    for score, label in [(0.2, 0), (0.2, 0), (0.2, 0), (0.9, 0), (0.5, 1)]:
        counts = auc(np.array([score]), np.array([label])).counts * np.uint32(3_000_000_000)
        totals.add(ONE, {"auc": AucCounts(counts)}, 1)
    assert totals.read(period=False)["auc"] == pytest.approx(0.75)


def test_small_terms_still_count_after_a_long_run():
    totals = Accumulator()
    totals.add(jnp.float32(0), None, 2**26)  # float32 cannot add 1 to this
    for _ in range(100):
        totals.add(ONE, None, 1)
        totals = Accumulator(json.loads(json.dumps(totals.to_json())))
    assert totals.read(period=False)["loss"] == 100 / (2**26 + 100)
