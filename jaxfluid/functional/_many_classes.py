"""Training over very many classes: hierarchical sigmoid, ArcFace margins and sampled centres."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import widened
from jaxfluid.functional._indexing import checked_ids, embedding
from jaxfluid.functional._loss import reduced, softmax_with_cross_entropy


def hsigmoid_loss(
    input: ArrayLike,
    label: ArrayLike,
    num_classes: int,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    path_table: ArrayLike | None = None,
    path_code: ArrayLike | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """The loss `[batch, 1]` of the binary choices that lead down a tree to each label.

    As in Paddle, each step by which a path is shorter than the longest adds the constant `log(2)`.

    Args:
        input: `[batch, width]`.
        label: integers `[batch]` or `[batch, 1]`, the leaves of a complete binary tree.
        weight: `[nodes, width]`. That tree has `num_classes - 1` nodes.
        bias: `[nodes, 1]`.
        path_table: for a tree of your own, each sample's nodes `[batch, depth]`, ended by -1.
        path_code: the choice, 0 or 1, at each of those.
    """
    x = widened(input)
    if path_table is not None and path_code is not None:
        nodes, choices = jnp.asarray(path_table), jnp.asarray(path_code) != 0
        on_path = jnp.cumsum(nodes < 0, 1) == 0
    elif path_table is not None or path_code is not None or num_classes < 2:
        raise ArgumentError("Give num_classes from 2, or both path_table and path_code.")
    else:
        leaves = checked_ids(label, num_classes, "label").reshape(x.shape[0], 1) + num_classes
        above = leaves >> jnp.arange((num_classes - 1).bit_length())[None]  # numbered as in a heap
        nodes, choices, on_path = (above >> 1) - 1, above % 2 == 1, above > 1
    nodes = jnp.where(on_path, nodes, 0)
    logits = (embedding(nodes, weight) * x[:, None]).sum(-1)
    if bias is not None:
        logits += embedding(nodes, jnp.reshape(bias, (-1, 1)))[..., 0]
    logits = jnp.where(on_path, logits, 0)
    logits += jax.lax.stop_gradient(jnp.clip(logits, -40, 40) - logits)
    return jax.nn.softplus(jnp.where(choices, -logits, logits)).sum(1, keepdims=True)


def margin_cross_entropy(
    logits: ArrayLike,
    label: ArrayLike,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    *,
    return_softmax: bool = False,
    reduction: str | None = "mean",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The cross entropy of `scale` times the cosines `[batch, classes]`, as in ArcFace.

    The cosine of the label's angle `t` first becomes `cos(margin1 * t + margin2) - margin3`.
    `reduction` is "mean" or "sum", or None for `[batch, 1]`. `return_softmax` gives
    `(loss, probabilities)`.
    """
    x = widened(logits)
    ids = checked_ids(label, x.shape[-1], "label").reshape(*x.shape[:-1], 1)
    own = jnp.take_along_axis(x, ids, -1, mode="fill")
    if (margin1, margin2) != (1, 0):
        own = jnp.cos(margin1 * jnp.arccos(own) + margin2)
    is_own = jax.lax.broadcasted_iota(ids.dtype, x.shape, x.ndim - 1) == ids
    x = scale * jnp.where(is_own, own - margin3, x)
    loss = reduced(softmax_with_cross_entropy(x, ids), reduction or "none")
    return (loss, jax.nn.softmax(x)) if return_softmax else loss


def class_center_sample(
    label: ArrayLike, num_classes: int, num_samples: int, *, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The classes of the labels `[batch]`, in order, then random others up to `num_samples`.

    Returns:
        Each label's place among those classes, the classes, and their count. That is more than
        `num_samples` if the labels have more classes, so the classes are padded with zeros to
        `min(max(num_samples, batch), num_classes)`.
    """
    if not 0 < num_samples <= num_classes:
        raise ArgumentError(f"num_samples must be from 1 to {num_classes}, not {num_samples}.")
    ids = checked_ids(label, num_classes, "label")
    is_present = jnp.zeros(num_classes, bool).at[ids].set(True, mode="drop")
    ranks = jnp.where(
        is_present, jnp.arange(num_classes), num_classes + jax.random.permutation(key, num_classes)
    )
    bound = min(max(num_samples, ids.size), num_classes)
    count = jnp.maximum(is_present.sum(dtype=jnp.int32), num_samples)
    classes = jnp.where(jnp.arange(bound) < count, jnp.argsort(ranks)[:bound], 0)
    return (jnp.cumsum(is_present) - 1)[ids], classes, count
