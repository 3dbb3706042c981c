"""Inputs for the rows of detection."""

import numpy as np
from row import Input, given


def boxes(*shape):
    """Boxes in an image of about 24 pixels, which overlap, and some of which stick out of it."""

    def draw(random, shape):
        centre, half = (random.uniform(*span, [*shape[:-1], 2]) for span in [(0, 24), (1, 11)])
        return np.concatenate([centre - half, centre + half], -1).astype("float32")

    return Input((*shape, 4), draw)


def quadrangles(*shape):
    """They need not be convex, and go round either way."""

    def draw(random, shape):
        points = [*shape[:-1], 4]
        angle = random.uniform(0, 1.4, points) + np.arange(4) * np.pi / 2
        angle *= random.choice([-1, 1], [*shape[:-1], 1])
        spokes = np.stack([np.cos(angle), np.sin(angle)], -1) * random.uniform(3, 9, [*points, 1])
        return (random.uniform(0, 9, [*shape[:-1], 1, 2]) + spokes).reshape(shape).astype("float32")

    return Input((*shape, 8), draw)


def true_boxes():
    """For YOLO: one is padding, and one is nearest to the anchor of another head."""
    first = [[0.2, 0.5, 0.3, 0.45], [0.7, 0.8, 0.7, 0.5], [0.0, 0.0, 0.0, 0.0]]
    second = [[0.5, 0.1, 0.1, 0.1], [0.4, 0.6, 0.35, 0.3], [0.9, 0.3, 0.8, 0.6]]
    return given([first, second], "float32")
