"""Padded sequences, with results that are as long as the longest of them."""

import paddle as P
import paddle.nn.functional as F
from row import Row, given, real

ROWS = {
    "viterbi": Row(
        lambda x, moves, n: [P.text.viterbi_decode(x, moves, n, ends) for ends in (True, False)],
        real(-4, 5, 4),
        real(4, 4),
        given([3, 0, 1, 4]),
        grad=False,
        dynamic=True,
    ),
    "longest_mask": Row(
        lambda n: [F.sequence_mask(n), F.sequence_mask(n, dtype="float32")],
        given([[3, 0], [1, 4]]),
        grad=False,
        dynamic=True,
    ),
}
