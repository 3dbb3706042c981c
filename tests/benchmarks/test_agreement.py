import numpy as np
import pytest

from benchmarks import training
from benchmarks.agreement import (
    Disagreement,
    check_close,
    check_detections,
    check_digest,
    check_overlap,
)
from benchmarks.peers.measures import digest


def test_the_tolerance_is_a_share_of_the_largest_value():
    check_close("x", [1000.0, 0.09], [1000.0, 0.0], 1e-4)
    with pytest.raises(Disagreement, match="x: off by 1.1e-04"):
        check_close("x", [1e-3, 1.1e-7], [1e-3, 0.0], 1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs", "why"),
    [
        ([np.nan], [np.nan], "finite"),
        ([1.0], [np.inf], "finite"),
        ([0.0], [0.0], "all zero"),
        ([], [], "all zero"),
        ([1.0], [1.0, 1.0], "shape"),
    ],
)
def test_results_that_show_nothing_do_not_agree(ours, theirs, why):
    with pytest.raises(Disagreement, match=why):
        check_close("x", ours, theirs, 1e-4)


BOXES = [[0, 0.9, 10, 10, 50, 50], [3, 0.8, 20, 20, 90, 70]]


def test_detections_may_come_in_another_order():
    check_detections("x", BOXES[::-1], BOXES, 1.0)
    with pytest.raises(Disagreement, match="detects nothing"):
        check_detections("x", [], [], 1.0)


@pytest.mark.parametrize(
    "second",
    [
        [],
        [BOXES[0]],
        [[2, 0.8, 20, 20, 90, 70]],
        [[3, 0.801, 20, 20, 90, 70]],
        [[3, 0.8, 20, 20, 90, 71]],
        [BOXES[1], [1, 0.5, 0, 0, 9, 9]],
    ],
)
def test_a_lost_changed_or_extra_detection_does_not_agree(second):
    with pytest.raises(Disagreement, match="in common"):
        check_detections("x", [BOXES[0], *second], BOXES, 0.97)


def test_searches_may_differ_in_order_but_not_in_items():
    check_overlap("x", [[1, 2], [3, 4]], [[2, 1], [3, 4]], 1.0)
    with pytest.raises(Disagreement, match="75.0% in common"):
        check_overlap("x", [[1, 2], [3, 4]], [[2, 1], [3, 5]], 0.97)
    with pytest.raises(Disagreement, match="shape"):
        check_overlap("x", [[1]], [[1, 2]], 0.97)


def test_a_digest_covers_names_values_shapes_and_dtypes():
    x = np.arange(4, dtype=np.float32)
    check_digest("x", digest({"a": x, "b": -x}), digest({"b": -x, "a": x.copy()}))
    for other in ({"b": x}, {"a": x + 1}, {"a": x.reshape(2, 2)}, {"a": x.view(np.int32)}):
        with pytest.raises(Disagreement):
            check_digest("x", digest(other), digest({"a": x}))


def test_a_peer_that_hardly_trains_is_caught_though_its_losses_are_close():
    def worker(losses):
        return lambda *_, **__: (1.0, losses)

    ours = worker([9.21, 9.206, 9.202])
    training.first_steps("LSTM", {"jaxfluid": ours, "flax": ours})
    with pytest.raises(Disagreement, match="fall in loss of flax"):
        training.first_steps("LSTM", {"jaxfluid": ours, "flax": worker([9.21, 9.209, 9.208])})
