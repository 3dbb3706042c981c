"""What a row of the parity table is. Paddle imports this too, so it needs only NumPy."""

import zlib

import numpy as np


class Case:
    """One layer or function, built and called the same way in Paddle and here.

    Args:
        name: unique across the tables.
        build: `(nn, F)` to a layer or a function. In Paddle 3.3.1 they are `paddle.nn` and its
            `functional`; in 1.8.5, `fluid.dygraph` and `fluid.layers`.
        inputs: arrays, or tuples that are the shapes of random floats. All floats get gradients.
        call: `(layer, *inputs)` to nested outputs.
        paddle: Paddle's `build`, where it differs.
    """

    def __init__(
        self, name, build, *inputs, call=None, training=False, release="3.3.1", paddle=None
    ):
        self.name, self.build, self.paddle = name, build, paddle or build
        self.call = call or (lambda layer, *arrays: layer(*arrays))
        self.training, self.release = training, release
        self.inputs = [
            values(f"{name} input {position}", item) if isinstance(item, tuple) else item
            for position, item in enumerate(inputs)
        ]

    def state(self, key, shape):
        """The value of a parameter or a buffer before the call."""
        array = values(f"{self.name} {key}", shape) / 2
        return np.abs(array) + 0.5 if key.endswith("variance") else array

    def cotangent(self, position, shape):
        """Gradients are those of the sum of each output times this."""
        return values(f"{self.name} output {position}", shape)


def values(name, shape):
    """Normal numbers that depend only on `name`, in every release of NumPy."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return np.asarray(random.standard_normal(tuple(shape)), np.float32)
