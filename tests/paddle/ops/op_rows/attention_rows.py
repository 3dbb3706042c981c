"""The attention kernels of CUDA builds. The answers are those of Paddle's plain attention."""

import numpy as np
import paddle as P
import paddle.nn.functional as F
from paddle import _C_ops
from paddle.incubate.nn.attn_bias import LowerTriangularMask
from paddle.incubate.nn.memory_efficient_attention import memory_efficient_attention
from paddle.nn.functional.flash_attention import flash_attn_unpadded
from raw_ops import MAJOR, declare_gpu_kernels, described, exported_as
from row import Row, given, real

declare_gpu_kernels("""
    flash_attn flash_attn_unpadded flash_attn_qkvpacked flash_attn_varlen_qkvpacked flash_attn_v3
    flash_attn_v3_varlen flashmask_attention flashmask_attention_v2 calc_reduced_attn_scores
    memory_efficient_attention sparse_attention
""")
Q, KV, OFFSETS = real(1, 5, 4, 2), real(1, 5, 2, 2), given([0, 2, 5], "int32")
ROW, COLUMN = np.arange(5)[:, None], np.arange(5)[None]
EARLIER, SAME_SEQUENCE = COLUMN <= ROW, (ROW < 2) == (COLUMN < 2)
BOUNDS = [[2, 4, 0, 0], [3, 4, 0, 1], [3, 5, 1, 2], [5, 5, 0, 2], [5, 5, 1, 3]]
PLAIN = 0.0, False, False, True, ""  # dropout, causal, return_softmax, is_test, rng_name
CAUSAL = 0.0, True, False, True, ""


def scores(q, k, scale=None):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    products = q.transpose([0, 2, 1, 3]) @ k.transpose([0, 2, 3, 1])
    return products * (scale or q.shape[3] ** -0.5)


def plain(q, k, v, seen=True, bias=0, scale=None, cap=None):
    logits = scores(q, k, scale)
    logits = cap * P.tanh(logits / cap) if cap else logits
    weights = F.softmax(logits + bias + P.to_tensor(np.where(seen, 0, -1e9), "float32"))
    v = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
    return (weights @ v.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3])


def outside(*runs):
    """Which keys a query sees, if each hides from the rows between two of its `BOUNDS`."""
    seen = np.ones((5, 5), bool)
    for key, bounds in enumerate(BOUNDS):
        for start, end in runs:
            seen[0 if start is None else bounds[start] : 5 if end is None else bounds[end], key] = 0
    return seen


def common(q, k, v, mask, offsets):
    return [
        _C_ops.flash_attn(q, k, v, None, mask, *PLAIN)[0],
        _C_ops.flash_attn(q, k, v, None, None, *CAUSAL)[0],
        flash_attn_unpadded(q[0], k[0], v[0], offsets, offsets, 3, 3, 0.4, causal=True)[0],
        memory_efficient_attention(q[:, :3, :2], k, v, LowerTriangularMask()),
        memory_efficient_attention(q[:, :, :2], k, v, mask.detach(), scale=0.4),
    ]


def common_in_protobuf(q, k, v, mask, offsets):
    def flash(kind, q, k, v, inputs, **attributes):
        inputs = {"q": q, "k": k, "v": v, **inputs}
        return described(kind, inputs, q, "out softmax softmax_lse seed_offset", **attributes)[0]

    def efficient(q, inputs, **attributes):
        inputs = {"query": q, "key": k, "value": v, **inputs}
        outputs = "output logsumexp seed_and_offset"
        attributes.update(max_seqlen_q=-1.0, max_seqlen_k=-1.0, dropout_p=0.0, is_test=True)
        return described("memory_efficient_attention", inputs, q, outputs, **attributes)[0]

    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    options = {"max_seqlen_q": 3, "max_seqlen_k": 3, "scale": 0.4, "causal": True}
    return [
        flash("flash_attn", q, k, v, {"attn_mask": mask}),
        flash("flash_attn", q, k, v, {}, causal=True),
        flash("flash_attn_unpadded", q[0], k[0], v[0], lengths, **options),
        efficient(q[:, :3, :2], {}, causal=True, scale=-1.0),
        efficient(q[:, :, :2], {"bias": mask}, causal=False, scale=0.4),
    ]


def common_plain(q, k, v, mask, offsets):
    return [
        plain(q, k, v, bias=mask.detach()),
        plain(q, k, v, EARLIER),
        plain(q, k, v, EARLIER & SAME_SEQUENCE, scale=0.4)[0],
        plain(q[:, :3, :2], k, v, EARLIER[:3]),
        plain(q[:, :, :2], k, v, bias=mask.detach(), scale=0.4),
    ]


def packed(qkv, offsets):
    lengths = offsets, offsets, None, None, 3, 3, 0.4
    return [
        _C_ops.flash_attn_qkvpacked(qkv, None, None, *CAUSAL)[0],
        _C_ops.flash_attn_varlen_qkvpacked(qkv[0, :5], *lengths, *PLAIN, False)[0],
        _C_ops.flash_attn_varlen_qkvpacked(qkv[0], *lengths, *PLAIN, True)[0],
    ]


def packed_plain(qkv, offsets):
    def run(rows, **options):
        part = qkv[:, rows]
        return plain(part[:, :, :2].flatten(2, 3), part[:, :, 2], part[:, :, 3], **options)

    first, second, third = (run(slice(*ends), scale=0.4)[0] for ends in [(0, 2), (2, 5), (3, 6)])
    return [
        run(slice(None), seen=np.tri(6, dtype=bool)),
        P.concat([first, second]),
        P.concat([first, P.zeros([1, 4, 2]), third]),
    ]


def by_columns(q, k, v, bounds):
    last = P.stack([bounds[..., 0], bounds[..., 3]], -1)
    y, _, totals, _ = _C_ops.flashmask_attention(q, k, v, bounds, None, *PLAIN)
    return [
        y,
        _C_ops.flashmask_attention(q, k, v, bounds[..., :1], None, *CAUSAL)[0],
        _C_ops.flashmask_attention(q, k, v, bounds[..., :2], None, *CAUSAL)[0],
        _C_ops.flashmask_attention_v2(q, k, v, last, None, 0.4, False)[0],
        _C_ops.calc_reduced_attn_scores(q, k, totals),
    ]


def by_columns_plain(q, k, v, bounds):
    seen = outside((0, 1), (2, 3))
    exps = P.exp(scores(q, k)).detach()
    totals = (exps * P.to_tensor(seen, "float32")).sum(-1, keepdim=True)
    return [
        plain(q, k, v, seen),
        plain(q, k, v, outside((0, None)) & EARLIER),
        plain(q, k, v, outside((0, 1)) & EARLIER),
        plain(q, k, v, outside((0, None), (None, 3)), scale=0.4),
        (exps / totals).sum(2, keepdim=True),
    ]


def third(q, k, v, offsets, q_offsets):
    rest = 1, False, False, 0
    tensors = q[0, :3], k[0], v[0], q_offsets, offsets, *[None] * 6
    return [
        _C_ops.flash_attn_v3(q[:, 2:], k, v, *[None] * 4, 0.4, True, 2, -1, 1.5, *rest)[0],
        _C_ops.flash_attn_v3_varlen(*tensors, 2, 3, 0.4, True, -1, -1, 0.0, *rest)[0],
    ]


def third_plain(q, k, v, offsets, q_offsets):
    seen = np.array([[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [0, 0, 1, 1, 1]], bool)
    return [
        plain(q[:, 2:], k, v, (EARLIER & (COLUMN >= ROW - 2))[2:], scale=0.4, cap=1.5),
        plain(q[:, :3], k, v, seen, scale=0.4)[0],
    ]


def sparse_plain(q, k, v, offsets, columns, key_mask, mask):
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    seen = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 1]]) * key_mask.numpy() * mask.numpy()
    return plain(q, k, v, seen).transpose([0, 2, 1, 3])


ROWS = {
    "flash_attn": Row(
        exported_as(common if MAJOR > 2 else common_in_protobuf, common_plain),
        Q,
        KV,
        KV,
        real(1, 1, 5, 5),
        OFFSETS,
    ),
    "flash_attn_qkvpacked": Row(
        exported_as(packed, packed_plain), real(1, 6, 4, 2, 2), OFFSETS, since=3
    ),
    "flashmask_attention": Row(
        exported_as(by_columns, by_columns_plain), Q, KV, KV, given([[BOUNDS]], "int32"), since=3
    ),
    "flash_attn_v3": Row(
        exported_as(third, third_plain), Q, KV, KV, OFFSETS, given([0, 1, 3], "int32"), since=3
    ),
    "sparse_attention": Row(
        exported_as(_C_ops.sparse_attention, sparse_plain),
        *[real(1, 1, 3, 2)] * 3,
        given([[[0, 2, 3, 6]]], "int32"),
        given([[[0, 2, 1, 0, 1, 2]]], "int32"),
        given([[1, 1, 0]], "float32"),
        given([[1, 1, 1], [1, 1, 1], [1, 1, 0]], "float32"),
        since=3,
    ),
}
