"""Losses and metrics, for Paddle 2.6 and 3.3."""

import paddle as P
import paddle.nn.functional as F
from paddle import _C_ops
from raw_ops import MAJOR, exported_as
from row import Row, given, positive, real, whole

LOGITS, SHARES = real(-3, 4), real(-3, 4, low=0.05, high=0.95)


def over_classes(x, soft, ids, weight):
    soft, column = F.softmax(soft), ids.unsqueeze(-1)
    return [
        F.softmax_with_cross_entropy(x, column, ignore_index=1, return_softmax=True),
        F.softmax_with_cross_entropy(x, soft, soft_label=True),
        F.cross_entropy(F.softmax(x), ids, reduction="none", use_softmax=False),
        F.nll_loss(x, ids, weight, ignore_index=1),
        F.nll_loss(x, ids, reduction="none"),
        F.kl_div(x, soft - 0.1, "none"),
        F.label_smooth(x, epsilon=0.2),
        F.label_smooth(x, weight.unsqueeze(0)),
        P.metric.accuracy(x, column, k=2),
    ]


def binary(x, p, label, weight):
    return [
        F.binary_cross_entropy(p, label, reduction="none"),
        F.binary_cross_entropy_with_logits(x, label, reduction="none"),
        F.binary_cross_entropy_with_logits(x, label, reduction="none", pos_weight=weight),
        F.log_loss(p[:, :1], label[:, :1], 0.01),
        F.smooth_l1_loss(x, p, "none", 0.7),
        _C_ops.hinge_loss(x[:, :1], label[:, :1].round().detach()) if MAJOR > 2 else [],
    ]


def margins(x, ids):
    own = F.one_hot(ids, 4)
    logits = 8 * (own * (P.cos(1.1 * P.acos(x) + 0.3) - 0.1) + (1 - own) * x)
    return F.cross_entropy(logits, ids.unsqueeze(-1), reduction="none"), F.softmax(logits.detach())


def distances(x, y, x_lengths, y_lengths):
    if MAJOR > 2 or P.in_dynamic_mode():
        found = [_C_ops.edit_distance(x, y, x_lengths, y_lengths, flag) for flag in (False, True)]
        return [sorted(pair, key=lambda y: y.ndim) for pair in found]
    return [
        F.loss.edit_distance(x, y, flag, None, x_lengths, y_lengths)[::-1] for flag in (False, True)
    ]


def of_selected(x, ids):
    """Of rows whose number depends on the data."""
    rows = P.nonzero(ids > 0).flatten()
    x, ids = P.gather(x, rows), P.gather(ids, rows)
    return [
        F.softmax_with_cross_entropy(x, ids.unsqueeze(1)).mean(),
        P.metric.accuracy(x, ids.unsqueeze(1), 2),
    ]


ROWS = {
    "losses_of_selected_rows": Row(
        of_selected, real(5, 4), given([2, 0, 3, 0, 1]), since=3, dynamic=True
    ),
    "class_losses": Row(over_classes, LOGITS, LOGITS, given([2, 1, 3]), positive(4)),
    "class_losses_by_pixel": Row(
        lambda x, ids: [
            F.softmax_with_cross_entropy(x, ids.unsqueeze(1), axis=1),
            F.nll_loss(x, ids, reduction="sum"),
            F.kl_div(x, x.detach() / 2, "none", log_target=True) if MAJOR > 2 else [],
        ],
        real(2, 3, 2, 2),
        whole(2, 2, 2),
    ),
    "binary_losses": Row(binary, LOGITS, SHARES, SHARES, positive(4)),
    "hsigmoid_loss": Row(
        lambda x, w, b, ids, path, code: [
            F.hsigmoid_loss(x, ids, 6, w, b),
            F.hsigmoid_loss(x, ids, 5, w, None, path, code),
        ],
        real(3, 4),
        real(5, 4),
        real(5, 1),
        given([[0], [5], [2]]),
        given([[0, 2, -1], [0, 1, 4], [3, -1, -1]]),
        given([[1, 0, 0], [0, 1, 1], [1, 0, 0]]),
    ),
    "margin_cross_entropy": Row(
        exported_as(
            lambda x, ids: F.margin_cross_entropy(x, ids, 1.1, 0.3, 0.1, 8.0, False, True, None),
            margins,
        ),
        real(3, 4, low=-0.9, high=0.9),
        given([2, 0, 3]),
    ),
    # The last two have no labels, and too few steps for theirs.
    "ctc_loss": Row(
        lambda x, *rest: F.ctc_loss(x, *rest, blank=3, reduction="none", norm_by_times=True),
        real(5, -4, 4),
        given([[0, 0, 2], [1, 2, 0], [0, 0, 0], [1, 1, 2]], "int32"),
        given([5, 3, 2, 3]),
        given([3, 2, 0, 3]),
    ),
    "rnnt_loss": Row(
        lambda x, *rest: F.rnnt_loss(x, *rest, blank=1, fastemit_lambda=0.25, reduction="none"),
        real(3, 4, 3, 3),
        given([[0, 2], [2, 0], [0, 0]], "int32"),
        given([4, 2, 3], "int32"),
        given([2, 1, 0], "int32"),
    ),
    "edit_distance": Row(
        distances, whole(4, 6), whole(4, 5), given([6, 3, 0, 5]), given([5, 5, 2, 1]), grad=False
    ),
}
