"""What the detection functions promise beyond Paddle's numbers, which the op rows check."""

import jax
import numpy as np
import pytest

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("compile_quickly")


def random_boxes(*shape):
    random = np.random.default_rng(0)
    corner = random.uniform(0, 20, (*shape, 2))
    return np.concatenate([corner, corner + random.uniform(2, 8, (*shape, 2))], -1, dtype="float32")


def plain_nms(boxes, scores, labels, threshold):
    def overlap(a, b):
        both = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return both / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - both)

    kept = []
    for i in np.argsort(-scores):
        if all(labels[i] != labels[k] or overlap(boxes[i], boxes[k]) <= threshold for k in kept):
            kept.append(i)
    return kept


def test_nms_can_be_mapped_and_keeps_the_listed_categories_apart():
    boxes, random = random_boxes(2, 140), np.random.default_rng(1)
    scores, labels = random.random((2, 140), "float32"), random.integers(0, 3, (2, 140))
    index, count = jax.jit(jax.vmap(lambda *xs: F.nms(xs[0], 0.2, *xs[1:], [0, 2])))(
        boxes, scores, labels
    )
    for i, ours in enumerate(np.asarray(index)):
        kept = [k for k in plain_nms(boxes[i], scores[i], labels[i], 0.2) if labels[i, k] != 1]
        assert (count[i], ours.tolist()) == (len(kept), kept + [0] * (140 - len(kept)))


def test_the_kept_boxes_and_scores_get_a_gradient_and_the_padding_gives_none():
    boxes = np.array([[[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]]], "float32")
    scores = np.array([[[0.5, 0.75, 0.25]]], "float32")

    def total(boxes, scores):
        return F.multiclass_nms(boxes, scores, 0.1, -1, 3, background_label=-1)[0].sum()

    by_box, by_score = jax.jit(jax.grad(total, (0, 1)))(boxes, scores)
    assert (by_box.tolist(), by_score.tolist()) == ([[[0] * 4, [1] * 4, [1] * 4]], [[[0, 1, 1]]])


def test_roi_align_reads_only_its_boxes_and_gives_zeros_for_spare_and_empty_ones():
    x = np.broadcast_to(np.arange(40, dtype="float32"), (1, 1, 30, 40)).copy()
    x[..., 26:, :] = np.nan
    boxes = np.array([[2, 1, 38, 22], [5, 5, 5, 5], [np.nan] * 4], "float32")
    counts = jax.numpy.array([2], "int32")
    pooled = jax.jit(lambda *xs: F.roi_align(*xs, counts, (1, 2)))(x, boxes)
    np.testing.assert_allclose(np.reshape(pooled, (3, 2)), [[10.5, 28.5], [0, 0], [0, 0]], 1e-5)


def test_no_boxes_give_no_rows():
    x, none, counts = np.ones((1, 4, 3, 3), "float32"), np.zeros((0, 4), "float32"), np.array([0])

    def run():
        return [
            *(pool(x, none, counts, 2) for pool in (F.roi_align, F.roi_pool, F.psroi_pool)),
            F.nms(none)[0],
            F.multiclass_nms(none[None], np.zeros((1, 2, 0)), 0.1, 5, 5)[0],
            F.matrix_nms(none[None], np.zeros((1, 2, 0)), 0.1, 0.1, 5, 5)[0],
            F.distribute_fpn_proposals(none, 2, 3, 2, 56)[1],
            F.collect_fpn_proposals([none], [none[:, :1]], 2, 2, 5)[0],
        ]

    assert [y.shape[0] for y in jax.eval_shape(run)] == [0] * 8


def test_a_detector_exports_for_every_platform_with_a_symbolic_batch():
    def detect(x, scores, deltas, sizes):
        anchors = F.anchor_generator(scores, 8, 1, stride=(4, 4))
        rois, _, counts = F.generate_proposals(scores, deltas, sizes, *anchors, 6, 3)
        chances = F.roi_align(x, rois, counts, 1)[:, :, 0, 0]
        return F.multiclass_nms(rois.reshape(-1, 3, 4), chances.reshape(-1, 2, 3), 0.1, 2, 2)

    (n,) = jax.export.symbolic_shape("n")
    shapes = (n, 2, 3, 3), (n, 1, 3, 3), (n, 4, 3, 3), (n, 2)
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    exported = jax.export.export(jax.jit(detect), platforms=("cpu", "cuda", "tpu"))(*specs)
    assert [y.shape for y in exported.out_avals] == [(2 * n, 6), (n,), (2 * n, 1)]


MAP, BOXES = np.ones((2, 3, 4, 4), "float32"), random_boxes(3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.roi_align(MAP, BOXES, [3], 2), "each of 2 images, but it has 1"),
        (lambda: F.roi_pool(MAP, BOXES, [3, 1], 2), r"is \[3, 1\], but there are 3 boxes"),
        (lambda: F.psroi_pool(MAP, BOXES, [2, 1], 2), "3 channels cannot be shared"),
        (lambda: F.nms(BOXES[:, :3]), "with 4 in the last"),
        (lambda: F.multiclass_nms(BOXES[None], np.ones((1, 3, 2)), 0, 1, 1), "classes, boxes"),
        (lambda: F.box_coder(BOXES, None, BOXES, "decode"), "'decode_center_size'"),
        (lambda: F.prior_box(MAP, MAP, [2, 3], [4]), "max_sizes must match min_sizes"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call, words):
    with pytest.raises(ArgumentError, match=words):
        call()
