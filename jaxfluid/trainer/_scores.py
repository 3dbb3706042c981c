"""`Metric`, whose arrays add up over an epoch, and the ones for classes: accuracy, F1 and IoU."""

from collections.abc import Mapping
from typing import Any, Literal

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError, ArgumentTypeError

_AVERAGES = ("macro", "weighted", "binary")


class Metric(flax.struct.PyTreeNode):
    """Sums over a batch, which a `Trainer` adds up and then turns into a number.

    Subclass it with the sums as fields, of any fixed shapes, and write `result`. Return an instance
    from `loss_fn`, among its metrics. Integers add up exactly, in 64 bits.

    Example:
        >>> class Rmse(jf.trainer.Metric):
        ...     squares: jax.Array
        ...     count: int
        ...
        ...     def result(self):
        ...         return np.sqrt(self.squares / self.count)
        >>> float(Rmse(squares=18.0, count=2).result())
        3.0
    """

    def result(self) -> ArrayLike | Mapping[str, ArrayLike]:
        """A scalar, or a dict of them. It runs on the host, where each field is a NumPy total."""
        raise ArgumentTypeError(f"{type(self).__name__} needs a method result(self). Write one.")


class _Accuracy(Metric):
    hits: Any
    count: Any
    unusable: Any

    def result(self) -> float:
        _check_usable("accuracy", self.unusable)
        return _ratio(self.hits, self.count)


class _Overlap(Metric):
    """For each class, how often it is the prediction and the label, and how often either is."""

    both: Any
    predicted: Any
    labelled: Any
    unusable: Any
    kind: str = flax.struct.field(pytree_node=False)  # "iou", or an average of F1

    def result(self) -> float:
        _check_usable("mean_iou" if self.kind == "iou" else "f1", self.unusable)
        both, labelled = np.asarray(self.both, float), np.asarray(self.labelled, float)
        either = labelled + np.asarray(self.predicted, float)
        whole = either - both if self.kind == "iou" else either / 2
        weights = labelled if self.kind == "weighted" else either > 0
        if self.kind == "binary":
            return _ratio(both[1], whole[1])
        return _ratio((weights * both / np.where(whole > 0, whole, 1)).sum(), weights.sum())


def accuracy(
    predictions: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    k: int = 1,
    axis: int = -1,
) -> Metric:
    """The share of the labels that are predicted.

    Args:
        predictions: Floats that score each class along `axis`; or classes, as integers or bools.
        labels: Classes, one for each prediction. They may keep `axis`, with a length of 1.
        mask: Of the labels' shape; 0 or False leaves a label out, as for padding.
        k: A label counts if it is among the `k` highest scores.
        axis: That of the classes, such as 1 for the scores `[N, C, H, W]`.

    Example:
        >>> scores = jnp.array([[2.0, 1.0], [0.0, 3.0], [1.0, 0.0], [1.0, 0.0]])
        >>> jf.trainer.accuracy(scores, jnp.array([0, 1, 0, 1])).result()
        0.75
    """
    guesses, labels, kept, classes = _aligned("accuracy", predictions, labels, mask, axis, k)
    usable = _is_class(labels, classes) & (guesses[:, 0] >= 0)
    hits = (guesses == labels[:, None]).any(1)
    return _Accuracy((hits & kept).sum(), kept.sum(), (kept & ~usable).sum())


def f1(
    predictions: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    average: Literal["macro", "weighted", "binary"] = "macro",
    num_classes: int | None = None,
    axis: int = -1,
) -> Metric:
    """The harmonic mean of precision and recall.

    Args:
        predictions: As for `accuracy`.
        labels: As for `accuracy`.
        mask: As for `accuracy`.
        average: "macro" is the mean over the classes that occur as a label or a prediction, and
            "weighted" weighs them by their labels. "binary" is the score of class 1, of two.
        num_classes: Needed if the predictions are integers, unless `average` is "binary".
        axis: As for `accuracy`.

    Example:
        >>> predicted, labels = jnp.array([1, 1, 0, 0]), jnp.array([1, 0, 1, 0])
        >>> jf.trainer.f1(predicted, labels, average="binary").result()
        0.5
    """
    if average not in _AVERAGES:
        raise ArgumentError(f"f1: average must be one of {_AVERAGES}, not {average!r}.")
    if average == "binary":
        if num_classes not in (None, 2):
            raise ArgumentError(f"f1: average='binary' needs 2 classes, not {num_classes}.")
        num_classes = 2
    return _overlap("f1", average, predictions, labels, mask, num_classes, axis)


def mean_iou(
    predictions: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    num_classes: int | None = None,
    axis: int = -1,
) -> Metric:
    """Intersection over union, averaged over the classes that occur as a label or a prediction.

    Args:
        predictions: As for `accuracy`.
        labels: As for `accuracy`.
        mask: As for `accuracy`, such as `labels != 255`.
        num_classes: Needed if the predictions are integers.
        axis: As for `accuracy`.

    Example:
        >>> jf.trainer.mean_iou(jnp.array([0, 0]), jnp.array([0, 1]), num_classes=3).result()
        0.25
    """
    return _overlap("mean_iou", "iou", predictions, labels, mask, num_classes, axis)


def _overlap(
    name: str,
    kind: str,
    predictions: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None,
    num_classes: int | None,
    axis: int,
) -> Metric:
    guesses, labels, kept, classes = _aligned(name, predictions, labels, mask, axis, 1)
    if num_classes is None and classes is None:
        raise ArgumentError(f"{name} got classes, not scores, as predictions. Give num_classes.")
    size = whole_number("num_classes", classes if num_classes is None else num_classes)
    if classes not in (None, size):
        raise ArgumentError(f"{name} is to have {size} classes, but got predictions of {classes}.")
    guess = guesses[:, 0]
    usable = _is_class(labels, size) & _is_class(guess, size)

    def count(ids: jax.Array, where: jax.Array) -> jax.Array:
        slots = jnp.where(where & usable, ids.astype(jnp.int32), size)
        return jnp.zeros(size, jnp.int32).at[slots].add(1, mode="drop")

    both = count(labels, kept & (guess == labels))
    return _Overlap(both, count(guess, kept), count(labels, kept), (kept & ~usable).sum(), kind)


def _aligned(
    name: str, predictions: ArrayLike, labels: ArrayLike, mask: ArrayLike | None, axis: int, k: int
) -> tuple[jax.Array, jax.Array, jax.Array, int | None]:
    """The guesses `[n, k]`, the labels and the mask `[n]`, and the number of classes if known."""
    given, labels = jnp.asarray(predictions), jnp.asarray(labels)
    got = f"{name} got {given.dtype}{list(given.shape)} predictions and labels {list(labels.shape)}"
    if mask is not None and np.shape(mask) != labels.shape:
        raise ArgumentError(f"{got}, but a mask {list(np.shape(mask))}. Shape it as the labels.")
    classes: int | None
    if jnp.issubdtype(given.dtype, jnp.floating):
        classes = given.shape[axis] if -given.ndim <= axis < given.ndim else 0
        if classes < max(2, whole_number("k", k)) or given.shape == labels.shape:
            raise ArgumentError(
                f"{got}. Floats must be a score for each of at least {max(2, k)} classes along "
                f"axis {axis}, and labels a class each. For one probability, pass `p > 0.5`."
            )
        scores = jnp.moveaxis(jax.lax.stop_gradient(given), axis, -1)
        guesses = scores.argmax(-1, keepdims=True) if k == 1 else jax.lax.top_k(scores, k)[1]
        guesses = jnp.where(jnp.isnan(scores).any(-1, keepdims=True), -1, guesses)
    elif k != 1:
        raise ArgumentError(f"{got}. With k={k}, pass a score for each class.")
    else:
        classes, guesses = 2 if given.dtype == bool else None, given.astype(jnp.int32)[..., None]
    if [n for n in guesses.shape[:-1] if n != 1] != [n for n in labels.shape if n != 1]:
        raise ArgumentError(f"{got}. Pass one label for each prediction, and check axis={axis}.")
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        labels = labels.astype(jnp.int32)
    kept = jnp.ones(labels.size, bool) if mask is None else jnp.asarray(mask).astype(bool).ravel()
    return guesses.reshape(-1, k), labels.ravel(), kept, classes


def _is_class(values: jax.Array, classes: int | None) -> jax.Array:
    is_whole = (values >= 0) & (values == values.astype(jnp.int32))
    return is_whole if classes is None else is_whole & (values < classes)


def _check_usable(name: str, unusable: Any) -> None:
    if unusable:
        raise ArgumentError(
            f"{name} got {int(unusable)} labels or predictions that are no class. Classes count "
            "from 0, and scores with a NaN give none. Leave padding and ignored labels out "
            "with mask=."
        )


def _ratio(part: Any, whole: Any) -> float:
    return float(part) / float(whole) if whole else float("nan")
