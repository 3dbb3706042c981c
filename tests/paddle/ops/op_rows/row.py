"""What a row is made of. Python 3.7 runs this too, for Paddle 1.8."""

import numpy as np


class Row:
    """A Paddle function of `inputs` that returns one tensor or nested lists of them.

    `layers` makes the layers that the function takes before its inputs. `grad=False` is for ops
    whose gradient Paddle lacks or gets wrong; `train` also records a call in train mode;
    `since` and `until` are the first and last major releases that export the row; `changed` marks
    the rows that 3.0 exports too, because its answers are not those of 3.3; `dynamic` those with
    an output whose shape depends on the data.
    """

    def __init__(
        self,
        function,
        *inputs,
        layers=list,
        grad=True,
        train=False,
        since=1,
        until=3,
        changed=False,
        dynamic=False,
    ):
        self.function, self.inputs, self.layers = function, inputs, layers
        self.grad, self.train, self.changed, self.dynamic = grad, train, changed, dynamic
        self.since, self.until = since, until


class Input:
    """A negative size is exported as dynamic."""

    def __init__(self, shape, draw):
        self.declared = [None if size < 0 else size for size in shape]
        self.draw = lambda random: draw(random, [abs(size) for size in shape])


def real(*shape, low=-2.0, high=2.0):
    """Distinct floats, so that no maximum is tied and none lies on an activation's corner."""

    def draw(random, shape):
        count = int(np.prod(shape))
        steps = (random.permutation(count) + random.uniform(0.2, 0.8)) / count
        return np.array(low + (high - low) * steps, "float32").reshape(shape)

    return Input(shape, draw)


def positive(*shape):
    return real(*shape, low=0.2, high=2.0)


def complex_(*shape):
    part = real(*shape).draw
    return Input(shape, lambda random, _: np.array(part(random) + 1j * part(random), "complex64"))


def whole(*shape, low=0, high=3, dtype="int64"):
    return Input(shape, lambda random, shape: random.randint(low, high, shape).astype(dtype))


def flags(*shape):
    return whole(*shape, high=2, dtype="bool")


def given(values, dtype="int64"):
    return Input(np.shape(values), lambda random, shape: np.array(values, dtype))


def each(module, names, *args, **kwargs):
    """The results of the functions of `module` that `names` lists, for the same arguments."""
    return [getattr(module, name)(*args, **kwargs) for name in names.split()]
