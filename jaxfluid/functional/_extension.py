"""The arithmetic of single families of models: for video, beam search, clicks and YOLOv2."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional import _spatial
from jaxfluid.functional._gradients import scale_gradient
from jaxfluid.functional._indexing import checked_ids, embedding


def bilinear(
    x1: ArrayLike,
    x2: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    name: str | None = None,
) -> jax.Array:
    """`x1[n] @ weight[k] @ x2[n] + bias[0, k]`, as `[N, out]` for a weight `[out, in1, in2]`."""
    y = jnp.einsum("ni,kij,nj->nk", x1, weight, x2)
    return y if bias is None else y + jnp.reshape(bias, (1, y.shape[1]))


def temporal_shift(
    x: ArrayLike,
    seg_num: int,
    shift_ratio: float = 0.25,
    *,
    data_format: str = "NCHW",
    name: str | None = None,
) -> jax.Array:
    """Shift some channels of the frames `[N * seg_num, C, H, W]` in time, within each clip.

    The first `shift_ratio` of the channels come from the frame before, and as many more from the
    frame after. Past a clip's ends are zeros.
    """
    x = _spatial.to_channels_first(x, data_format, 2, "temporal_shift")
    if seg_num < 1 or not 0 <= shift_ratio <= 0.5:
        raise ArgumentError(
            f"seg_num must be from 1 and shift_ratio from 0 to 0.5, not {seg_num}, {shift_ratio}."
        )
    clips = x.reshape(-1, seg_num, *x.shape[1:])
    padded = jnp.pad(clips, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
    one, two = (int(np.float32(x.shape[1] * times) * np.float32(shift_ratio)) for times in (1, 2))
    y = jnp.concatenate([padded[:, :-2, :one], padded[:, 2:, one:two], clips[:, :, two:]], 2)
    return _spatial.from_channels_first(y.reshape(x.shape), data_format)


def gather_tree(ids: ArrayLike, parents: ArrayLike) -> jax.Array:
    """The whole sequences of a beam search, followed back from its last step.

    All are `[time, batch, beams]`. `parents` has the beam of the step before that each continues.
    """
    ids = jnp.asarray(ids)
    if ids.ndim != 3 or jnp.shape(parents) != ids.shape:
        raise ArgumentError(
            f"gather_tree takes two arrays [time, batch, beams], not {ids.shape} and "
            f"{jnp.shape(parents)}."
        )

    def back(beams: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.take_along_axis(step[0], beams, 1), jnp.take_along_axis(step[1], beams, 1)

    parents = jnp.asarray(parents).at[:1].set(0)  # the first step continues nothing
    steps = checked_ids(parents, ids.shape[2], "parent"), ids
    last = jax.lax.broadcasted_iota(jnp.int32, ids.shape[1:], 1)
    return jax.lax.scan(back, last, steps, reverse=True)[1]


def embedding_by_frequency(x: jax.Array, weight: jax.Array, padding_idx: int | None) -> jax.Array:
    """`embedding`, with each row's gradient divided by the number of times that it is read."""
    rows = embedding(x, weight, padding_idx)
    counts = jnp.zeros(weight.shape[0], jnp.float32).at[x].add(1)
    return scale_gradient(rows, 1 / counts[x][..., None])


def continuous_value(x: jax.Array, use_cvm: bool) -> jax.Array:
    """Rows that start with counts of shows and clicks: with their logarithms, or without them.

    The clicks become a rate. The counts get no gradient.
    """
    if not use_cvm:
        return x[:, 2:]
    shows, clicks = jnp.split(jnp.log1p(jax.lax.stop_gradient(x[:, :2])), 2, 1)
    return jnp.concatenate([shows, clicks - shows, x[:, 2:]], 1)


def reorg(x: jax.Array, size: int) -> jax.Array:
    """Darknet's `[N, C * size**2, H / size, W / size]`, which is not `pixel_unshuffle`'s order."""
    n, c, h, w = x.shape
    y = x.reshape(n, size, size, c // size**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    return y.reshape(n, c * size**2, h // size, w // size)
