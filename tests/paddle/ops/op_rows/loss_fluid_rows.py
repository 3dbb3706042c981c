"""Losses and metrics, for Paddle 1.8."""

from paddle.fluid import layers as L
from raw_ops import appended, fixed
from row import Row, given, positive, real, whole

LOGITS, COLUMN, IDS = real(3, 4), real(3, 1), given([[2], [1], [3]])


def over_classes(x, soft, ids):
    p, soft = L.softmax(x), fixed(L.softmax(soft))
    correct, total = (L.create_tensor("int32") for _ in range(2))
    return [
        L.cross_entropy(p, ids, ignore_index=1),
        L.cross_entropy(p, L.squeeze(ids, [1])),
        L.cross_entropy(p, soft, soft_label=True),
        L.softmax_with_cross_entropy(x, ids),
        L.bpr_loss(x, ids),
        L.kldiv_loss(x, soft, "batchmean"),
        [L.cast(y, "float64") for y in (L.accuracy(p, ids, 2, correct, total), correct, total)],
    ]


def of_pairs(x, y, weight, left, right, label):
    weight, label = fixed(weight), fixed(label)
    return [
        L.smooth_l1(x, y, weight, fixed(weight + 1), 1.5),
        L.smooth_l1(x, y),
        L.cos_sim(x, y),
        L.cos_sim(x, y[:1]),
        appended("squared_l2_distance", {"X": x, "Y": y}, "Out sub_result")[0],
        L.huber_loss(left, right, 0.8),
        L.margin_rank_loss(fixed(label * 2 - 1), left, right, 0.3),
        L.rank_loss(fixed(L.abs(label)), left, right),
        appended("hinge_loss", {"Logits": left, "Labels": label}, "Loss"),
        L.log_loss(L.sigmoid(left), label),
        L.sigmoid_cross_entropy_with_logits(left, label, -1, normalize=True),
    ]


def cut(x, place):
    return L.lod_reset(x, target_lod=[0, place, x.shape[0]])


ROWS = {
    "packed_ctc_loss": Row(
        lambda x, ids: L.warpctc(cut(x, 4), cut(ids, 2), norm_by_times=True),
        real(6, 3),
        given([[1], [1], [2]], "int32"),
        dynamic=True,
    ),
    "packed_edit_distance": Row(
        lambda x, y: L.edit_distance(cut(x, 1), cut(y, 3)),
        whole(5, 1),
        whole(5, 1),
        grad=False,
        dynamic=True,
    ),
    "class_losses": Row(over_classes, LOGITS, LOGITS, IDS),
    "hsigmoid_loss": Row(lambda x, ids: L.hsigmoid(x, ids, 5), LOGITS, IDS),
    "pair_losses": Row(
        of_pairs, LOGITS, LOGITS, positive(3, 4), COLUMN, COLUMN, given([[1], [0], [1]], "float32")
    ),
    "ignored_logits": Row(
        lambda x, label: L.sigmoid_cross_entropy_with_logits(x, fixed(label), -1, normalize=True),
        COLUMN,
        given([[1], [-1], [0.3]], "float32"),
    ),
    "ctc_loss": Row(
        lambda x, ids, steps, counts: L.warpctc(x, ids, 0, False, steps, counts),
        real(4, 2, 3),
        given([[1, 1], [2, 0]], "int32"),
        given([4, 2]),
        given([2, 1]),
    ),
    "edit_distance": Row(
        lambda x, y, m, n: L.edit_distance(x, y, input_length=m, label_length=n),
        whole(2, 4),
        whole(2, 3),
        given([4, 2]),
        given([2, 3]),
        grad=False,
    ),
}
