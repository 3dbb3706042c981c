"""The fused attention kernels that CUDA builds export, as plain attention with a dense mask."""

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxfluid import _faults
from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor
from jaxfluid.paddle.ops._table import OpContext, op

# The caller's key takes the place of the seeds.
_SEEDS = "fixed_seed_offset rng_name return_softmax"
_SCHEDULING = "num_splits manual_set_pack_gqa pack_gqa pack_gqa_ sm_margin"
_BLOCK = 128  # FlashAttention 2 pads its logsumexp to a multiple of this
# Its releases disagree on whether the first query or the last is matched with its key.
_NOT_SQUARE = "Causal attention with different numbers of queries and keys is not supported."


def _attend(
    ctx: OpContext, scores: Tensor, v: Tensor, masks: list[Tensor], dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    key = ctx.next_key() if ctx.training and dropout else None
    y, totals = F.attend(scores, v, masks, dropout * ctx.training, key)
    return y, stop_gradient(totals)


def _unpacked(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`[..., groups + 2, heads, width]` holds the queries, then the keys and the values."""
    *rows, parts, heads, width = qkv.shape
    q = qkv[..., :-2, :, :].reshape(*rows, (parts - 2) * heads, width)
    return q, qkv[..., -2, :, :], qkv[..., -1, :, :]


def _column_mask(q: Tensor, bounds: Tensor, causal: bool) -> Tensor:
    return jnp.repeat(F.column_mask(q.shape[1], bounds, causal), q.shape[2] // bounds.shape[1], 1)


def _capped(scores: Tensor, softcap: float) -> Tensor:
    return softcap * jnp.tanh(scores / softcap) if softcap else scores


@op(
    "flash_attn(q, k, v, attn_mask) -> out, softmax_lse",
    pir="flash_attn(q, k, v, _, mask) -> out, _, softmax_lse",
    ignore=_SEEDS,
)
def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    *,
    ctx: OpContext,
    dropout: float = 0.0,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    _faults.check(causal and jnp.not_equal(q.shape[1], k.shape[1]), _NOT_SQUARE)
    masks = [stop_gradient(mask), F.band_mask(q.shape[1], k.shape[1], after=0) if causal else None]
    y, totals = _attend(ctx, F.attention_scores(q, k), v, masks, dropout)
    return y, jnp.pad(totals, [(0, 0), (0, 0), (0, -q.shape[1] % _BLOCK)])


@op(pir="flash_attn_qkvpacked(qkv, _, mask)", ignore=_SEEDS)
def flash_attn_qkvpacked(
    qkv: Tensor, mask: Tensor = None, *, ctx: OpContext, dropout: float, causal: bool
) -> Tensor:
    return flash_attn(*_unpacked(qkv), mask, ctx=ctx, dropout=dropout, causal=causal)[0]


@op(pir="flashmask_attention(q, k, v, bounds, _) -> out, _, softmax_lse", ignore=_SEEDS)
def flashmask_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, *, ctx: OpContext, dropout: float, causal: bool
) -> tuple[Tensor, Tensor]:
    mask = _column_mask(q, bounds, causal)
    return flash_attn(q, k, v, mask, ctx=ctx, dropout=dropout, causal=causal)


@op(
    "flash_attn_unpadded(q, k, v, cu_seqlens_q, cu_seqlens_k) -> out",
    ignore=f"{_SEEDS} max_seqlen_q max_seqlen_k",
)
@op(pir="flash_attn_unpadded(q, k, v, q_offsets, k_offsets, _, mask, _, _)", ignore=_SEEDS)
def flash_attn_unpadded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    mask: Tensor = None,
    *,
    ctx: OpContext,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    stride: int | None = None,
) -> Tensor:
    if mask is not None:
        raise ValueError("its attn_mask is not supported")
    _faults.check(causal and q_offsets != k_offsets, _NOT_SQUARE)
    sizes, after = (q.shape[0], k.shape[0]), 0 if causal else -1
    seen = F.packed_mask(*sizes, q_offsets, k_offsets, after=after, stride=stride)
    return _attend(ctx, F.attention_scores(q[None], k[None], scale), v[None], [seen], dropout)[0][0]


@op(pir="flash_attn_varlen_qkvpacked(qkv, q_offsets, k_offsets, _, mask, _, _)", ignore=_SEEDS)
def flash_attn_varlen_qkvpacked(
    qkv: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    mask: Tensor = None,
    *,
    ctx: OpContext,
    scale: float,
    dropout: float,
    causal: bool,
    varlen_padded: bool,
) -> Tensor:
    stride = qkv.shape[0] // (q_offsets.shape[0] - 1) if varlen_padded else None
    tensors = *_unpacked(qkv), q_offsets, k_offsets, mask
    return flash_attn_unpadded(
        *tensors, ctx=ctx, scale=scale, dropout=dropout, causal=causal, stride=stride
    )


@op(pir="flash_attn_v3(q, k, v) -> out, softmax_lse", ignore=_SCHEDULING)
@op(pir="flashmask_attention_v2(q, k, v, bounds) -> out, softmax_lse")
def flash_attn_v3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor = None,
    *,
    ctx: OpContext,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    window = window_size_left, 0 if is_causal else window_size_right
    masks = [F.band_mask(q.shape[1], k.shape[1], *window, shift=k.shape[1] - q.shape[1])]
    masks += [] if bounds is None else [_column_mask(q, bounds, is_causal)]
    return _attend(ctx, _capped(F.attention_scores(q, k, softmax_scale), softcap), v, masks)


@op(
    pir="flash_attn_v3_varlen(q, k, v, q_offsets, k_offsets, q_used, k_used, qv, "
    "q_scale, k_scale, v_scale, _, _)",
    ignore=_SCHEDULING,
)
def flash_attn_v3_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    q_used: Tensor = None,
    k_used: Tensor = None,
    qv: Tensor = None,
    q_scale: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
    *,
    ctx: OpContext,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
) -> Tensor:
    if any(x is not None for x in (q_used, k_used, qv, q_scale, k_scale, v_scale)):
        raise ValueError("its inputs seqused, qv and descale are not supported")
    window = window_size_left, 0 if causal else window_size_right
    seen = F.packed_mask(q.shape[0], k.shape[0], q_offsets, k_offsets, *window, align_ends=True)
    scores = _capped(F.attention_scores(q[None], k[None], softmax_scale), softcap)
    return _attend(ctx, scores, v[None], [seen])[0][0]


@op(pir="calc_reduced_attn_scores(q, k, totals)")
def attention_received(q: Tensor, k: Tensor, totals: Tensor) -> Tensor:
    weights = jnp.exp(F.attention_scores(q, k) - totals[:, :, : q.shape[1], None])
    return stop_gradient(weights.sum(2, keepdims=True))


@op(
    "memory_efficient_attention(query, key, value, bias, cu_seqlens_q, cu_seqlens_k) -> output",
    pir="memory_efficient_attention(q, k, v, bias, q_offsets, k_offsets, diagonal, lengths, _, _)",
    ignore="max_seqlen_q max_seqlen_k MaxSeqlenQTensor MaxSeqlenKTensor",
)
def memory_efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor = None,
    q_offsets: Tensor = None,
    k_offsets: Tensor = None,
    diagonal: Tensor = None,
    lengths: Tensor = None,
    *,
    ctx: OpContext,
    causal: bool,
    dropout_p: float,
    scale: float,
) -> Tensor:
    if diagonal is not None or lengths is not None:
        raise ValueError("its inputs causal_diagonal and seqlen_k are not supported")
    sizes, after = (q.shape[1], k.shape[1]), 0 if causal else -1
    if q_offsets is None:
        seen = F.band_mask(*sizes, after=after)
    else:
        seen = F.packed_mask(*sizes, q_offsets, k_offsets, after=after)
    if bias is not None and bias.ndim not in (2, 4):
        raise ValueError("its bias must have 2 or 4 axes")
    scores = F.attention_scores(q, k, None if scale < 0 else scale)
    return _attend(ctx, scores, v, [bias, seen], dropout_p)[0]


@op(
    pir="sparse_attention(q, k, v, offsets, columns, key_mask, mask)",
)
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    columns: Tensor,
    key_mask: Tensor = None,
    mask: Tensor = None,
) -> Tensor:
    """The heads come before the length here."""
    masks = [F.csr_mask(offsets, columns, k.shape[2]), None if mask is None else mask != 0]
    masks += [] if key_mask is None else [key_mask[:, None, None] != 0]
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return F.attend(F.attention_scores(q, k), v, masks)[0].swapaxes(1, 2)
