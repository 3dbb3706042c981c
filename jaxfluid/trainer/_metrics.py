"""Metrics that add up on the device, so that a step never waits for the host."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.trainer._scores import Metric

_BINS = 4096  # Paddle's default
_Array = jax.Array | np.ndarray
_RESERVED = ("kind", "epoch", "step", "loss", "lr", "samples", "samples_per_s")


class AucCounts(NamedTuple):
    """What `auc` returns: `[2 * 4096 + 1]` counts, of negatives, positives and unusable scores."""

    counts: jax.Array


def auc(probabilities: ArrayLike, labels: ArrayLike, mask: ArrayLike | None = None) -> AucCounts:
    """A metric from which the `Trainer` reports the area under the ROC curve.

    Under the key "auc" it gives `auc`, over the epoch so far, and `batch_auc`, over the latest
    batch. Scores fall into 4,096 equal bins, and those that share a bin count as ties.

    Args:
        probabilities: Scores from 0 to 1, of any shape. Beside float labels, they must be floats.
        labels: Of the same shape; above 0 for a positive.
        mask: Of the same shape; 0 or False leaves a score out.

    Returns:
        Counts for the trainer to add up. Return them from `loss_fn`, among its metrics.

    Example:
        >>> from jaxfluid.trainer import auc
        >>> def loss_fn(net, x, y):
        ...     scores = jax.nn.sigmoid(net(x))
        ...     return F.mse_loss(scores, y), {"auc": auc(scores, y)}
        >>> data = np.float32([[-2], [-1], [1], [2]]), np.float32([[0], [1], [0], [1]])
        >>> params = {"weight": jnp.ones((1, 1)), "bias": jnp.zeros(1)}
        >>> sgd = jf.optimizer.SGD(0.1)
        >>> trainer = jf.Trainer(nn.Linear(1, 1), loss_fn, sgd, data, params=params, quiet=True)
        >>> state = trainer.run()
        >>> trainer.history[-1]["auc"]
        0.75
    """
    probabilities, labels = jnp.asarray(probabilities), jnp.asarray(labels)
    if _is_float(labels) and not _is_float(probabilities):
        raise ArgumentTypeError(
            f"auc got {probabilities.dtype} probabilities and {labels.dtype} labels, which look "
            "swapped. Write auc(probabilities, labels), with the probabilities as floats."
        )
    scores = jax.lax.stop_gradient(probabilities.astype(jnp.float32))
    for name, other in (("labels", labels), ("mask", mask)):
        if other is not None and np.shape(other) != scores.shape:
            raise ArgumentError(
                f"auc got probabilities of shape {scores.shape} and {name} of shape "
                f"{np.shape(other)}. Pass the positive class's probability, one per label."
            )
    slots = jnp.minimum((scores * _BINS).astype(jnp.int32), _BINS - 1)
    slots = jnp.where(labels.astype(jnp.float32) > 0, slots + _BINS, slots)
    # The slack is for probabilities that rounding has pushed just above 1.
    slots = jnp.where((scores >= 0) & (scores <= 1.001), slots, 2 * _BINS)
    if mask is not None:
        slots = jnp.where(jnp.asarray(mask).astype(bool), slots, 2 * _BINS + 1)
    return AucCounts(jnp.zeros(2 * _BINS + 1, jnp.uint32).at[slots.ravel()].add(1, mode="drop"))


def _is_float(array: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


class _Totals(NamedTuple):
    """Running totals of one epoch, in pairs of 32-bit words so that long runs lose nothing."""

    steps: jax.Array | np.uint32
    first_bad: jax.Array | np.uint32  # counted like `steps`, from 1; 0 while all losses are finite
    period: Mapping[str, _Array]  # name -> [sum, its rounding error], since the last report
    epoch: Mapping[str, _Array]  # the same, since the epoch began
    counts: Mapping[str, _Array]  # name -> [low words, high words, the latest batch]
    # name -> for each array of a `Metric`, [low words, high words] or the bits of [sum, error]
    arrays: Mapping[str, list[_Array]]


class Accumulator:
    """Adds up the loss and the metrics of an epoch's steps. `saved` comes from `to_json`."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._totals = None if saved is None else _from_json(saved)
        self._names: list[str] = (saved or {}).get("names", [])  # in loss_fn's order
        # A checkpoint cannot hold a `Metric`'s code. Its results serve until a batch brings that.
        self._latest: dict[str, Metric] = {}
        self._results: dict[str, dict[str, float]] = json.loads((saved or {}).get("results", "{}"))

    def add(self, loss: jax.Array, metrics: PyTree, rows: int) -> None:
        """Queues one step's results behind that step, without waiting for it."""
        metrics = {} if metrics is None else metrics
        if self._totals is None:
            self._totals, self._names = _zeros(metrics), list(metrics)
        self._latest = {name: x for name, x in metrics.items() if isinstance(x, Metric)}
        arrays = {name: jax.tree.leaves(metric) for name, metric in self._latest.items()}
        self._totals = _add(self._totals, loss, {**metrics, **arrays}, np.float32(rows))

    def first_bad_step(self) -> int:
        """Which step, counting from 1, first had a non-finite loss. 0 if none did."""
        return 0 if self._totals is None else int(self._totals.first_bad)

    def read(self, *, period: bool) -> dict[str, float]:
        """Means over the epoch, or else over the period since the last such call."""
        if self._totals is None:
            return {}
        totals = jax.device_get(self._totals)
        pairs = totals.period if period else totals.epoch
        sums = {name: float(pair[0]) - float(pair[1]) for name, pair in pairs.items()}
        samples = sums.pop("samples")
        values, results = {}, self._finished()
        for name in dict.fromkeys(["loss", *self._names, *sums, *totals.counts]):
            if name in sums:
                values[name] = sums[name] / samples
                continue
            if name in results:
                if taken := results[name].keys() - {name} & {*self._names, *_RESERVED}:
                    raise ArgumentError(
                        f"The metric {name!r} gives {min(taken)!r}, a name in use. Rename it."
                    )
                values |= results[name]
                continue
            low, high, latest = totals.counts[name]
            values[name] = _area(name, low + high * 2.0**32)
            if period:
                values[f"batch_{name}"] = _area(name, latest.astype(np.float64))
        if period:
            self._totals = totals._replace(period=jax.tree.map(np.zeros_like, pairs))
        return values

    def to_json(self) -> dict[str, Any] | None:
        """The totals, bit for bit."""
        if self._totals is None:
            return None
        words = jax.tree.map(lambda x: np.asarray(x).view(np.uint32).tolist(), self._totals)
        return words._asdict() | {"names": self._names, "results": json.dumps(self._finished())}

    def _finished(self) -> dict[str, dict[str, float]]:
        """What each `Metric` makes of the epoch so far."""
        assert self._totals is not None
        for name, metric in self._latest.items():
            self._results[name] = _result(name, metric, jax.device_get(self._totals.arrays[name]))
        return self._results


def _result(name: str, metric: Metric, words: list[np.ndarray]) -> dict[str, float]:
    def total(leaf: ArrayLike, pair: np.ndarray) -> np.ndarray:
        if _is_float(leaf):
            return np.subtract(*pair.view(np.float32).astype(np.float64))
        return pair[0].astype(np.int64) + (pair.view(np.int32)[1].astype(np.int64) << 32)

    leaves, structure = jax.tree.flatten(metric)
    with np.errstate(divide="ignore", invalid="ignore"):  # NaN says that nothing counted yet
        result = jax.tree.unflatten(structure, map(total, leaves, words)).result()
    named = {name: result}
    if isinstance(result, Mapping):
        named = {f"{name}_{key}": value for key, value in result.items()}
    if any(value is None or np.ndim(value) for value in named.values()):
        raise ArgumentError(
            f"{type(metric).__name__}.result must return a scalar, or a dict of them by name."
        )
    return {key: float(value) for key, value in named.items()}


def _from_json(saved: dict[str, Any]) -> _Totals:
    def arrays(key: str, dtype: type) -> dict[str, np.ndarray]:
        return {name: np.array(words, np.uint32).view(dtype) for name, words in saved[key].items()}

    return _Totals(
        np.uint32(saved["steps"]),
        np.uint32(saved["first_bad"]),
        arrays("period", np.float32),
        arrays("epoch", np.float32),
        arrays("counts", np.uint32),
        {k: [np.array(x, np.uint32) for x in v] for k, v in saved.get("arrays", {}).items()},
    )


def _zeros(metrics: object) -> _Totals:
    if not isinstance(metrics, Mapping):
        raise ArgumentTypeError(
            f"loss_fn returned the loss and a value of type {type(metrics).__name__}. "
            "Return the loss alone, or (loss, {name: metric})."
        )
    scalars, histograms = ["samples", "loss"], []
    arrays: dict[str, list[_Array]] = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise ArgumentError(
                f"loss_fn returned a metric named {name!r}. "
                f"Name it with a string other than {', '.join(_RESERVED)}."
            )
        if isinstance(value, AucCounts):
            if (latest := f"batch_{name}") in metrics:
                raise ArgumentError(
                    f"loss_fn returned a metric named {latest!r}, which is also the name of the "
                    f"latest batch's {name!r}. Rename it."
                )
            histograms.append(name)
        elif isinstance(value, Metric):
            arrays[name] = [np.zeros((2, *np.shape(x)), np.uint32) for x in jax.tree.leaves(value)]
        elif isinstance(value, int | float) or getattr(value, "shape", None) == ():
            scalars.append(name)
        else:
            raise ArgumentError(
                f"The metric {name!r} that loss_fn returned is not a scalar. "
                "Return its mean over the batch, or a jaxfluid.trainer.Metric that holds its sums."
            )
    sums = {name: np.zeros(2, np.float32) for name in scalars}
    counts = {name: np.zeros((3, 2 * _BINS + 1), np.uint32) for name in histograms}
    return _Totals(np.uint32(0), np.uint32(0), sums, sums, counts, arrays)


@jax.jit
def _add(totals: _Totals, loss: jax.Array, metrics: PyTree, rows: jax.Array) -> _Totals:
    values = {**metrics, "loss": loss, "samples": 1}
    if values.keys() != {*totals.epoch, *totals.counts, *totals.arrays}:
        raise ArgumentError(
            f"loss_fn returned the metrics {sorted(metrics)}, but other ones earlier in the "
            "epoch. Return the same metrics for every batch."
        )
    add = functools.partial(_add_scalars, values, rows)
    steps = totals.steps + 1
    return _Totals(
        steps,
        jnp.where((totals.first_bad == 0) & ~jnp.isfinite(loss), steps, totals.first_bad),
        add(totals.period),
        add(totals.epoch),
        {name: _add_counts(words, values[name].counts) for name, words in totals.counts.items()},
        {name: _add_arrays(name, words, values[name]) for name, words in totals.arrays.items()},
    )


def _add_scalars(values: PyTree, rows: jax.Array, sums: Mapping[str, _Array]) -> PyTree:
    return {k: _add_float(x, jnp.asarray(values[k], jnp.float32) * rows) for k, x in sums.items()}


def _add_float(pair: _Array, value: jax.Array) -> jax.Array:
    """Kahan summation: a plain float32 sum stops growing after some millions of steps."""
    total, term = pair[0], value - pair[1]
    return jnp.stack([total + term, (total + term) - total - term])


def _add_arrays(name: str, totals: list[_Array], arrays: list[jax.Array]) -> list[_Array]:
    before, now = [x.shape[1:] for x in totals], [x.shape for x in arrays]
    if before != now:
        raise ArgumentError(
            f"The metric {name!r} has arrays of the shapes {now}, but had {before} earlier in the "
            "epoch. Sum them over the batch, so that their shapes are fixed."
        )

    def add(words: _Array, value: jax.Array) -> jax.Array:
        if _is_float(value):
            pair = _add_float(jnp.asarray(words).view(jnp.float32), value.astype(jnp.float32))
            return pair.view(jnp.uint32)
        value = value if value.dtype.itemsize >= 4 else value.astype(jnp.int32)
        high = (value >> 31 >> 1).astype(jnp.uint32)  # all ones for a negative int32
        return _add_counts(jnp.stack([words[0], words[1] + high]), value.astype(jnp.uint32))[:2]

    return list(map(add, totals, arrays))


def _add_counts(words: _Array, counts: jax.Array) -> jax.Array:
    low = words[0] + counts
    return jnp.stack([low, words[1] + (low < counts).astype(jnp.uint32), counts])


def _area(name: str, counts: np.ndarray) -> float:
    """The chance that a positive outscores a negative; NaN while either class is missing."""
    if counts[-1]:
        raise ArgumentError(
            f"The metric {name!r} got scores that are NaN or outside 0..1. "
            "Pass auc probabilities: apply a sigmoid to logits."
        )
    negatives, positives = counts[:-1].reshape(2, _BINS)
    pairs = negatives.sum() * positives.sum()
    wins = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
    return float(wins / pairs) if pairs else float("nan")
