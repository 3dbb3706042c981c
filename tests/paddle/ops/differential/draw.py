"""What a case is made of: a function that draws arguments and calls Paddle with them.

A case may draw what Paddle refuses, as that draw is then made again. It leaves out only what Paddle
accepts and gets wrong, and says so.
"""

import functools
import math

import numpy as np
import paddle

RELEASE = tuple(map(int, paddle.__version__.split(".")[:2]))
FLOATS = "float32 float32 float32 float64"
WHOLE = "int32 int64"
NUMBERS = f"{FLOATS} {WHOLE}"
REAL = f"{NUMBERS} float16 bool uint8 int8 int16"
ANY = f"{REAL} complex64"
INEXACT = f"{FLOATS} complex64"
CASES = {}


def case(module, names, *, grad=True, since=(2, 0)):
    """Makes `function(d, f)` a case for each function `f` of `module` that `names` lists."""

    def register(function):
        for name in names.split():
            if since <= RELEASE and (RELEASE >= (3, 3) or hasattr(module, name)):
                key = name if function.__name__ in (name, "_") else f"{name}_{function.__name__}"
                assert key not in CASES, key
                CASES[key] = functools.partial(_call, function, getattr(module, name)), grad
        return function

    return register


def _call(function, f, d):
    def logged(*args, **kwargs):
        words = [*map(d.describe, args), *(f"{k}={d.describe(v)}" for k, v in kwargs.items())]
        d.calls.append(f"({', '.join(words)})")
        return f(*args, **kwargs)

    return function(d, logged)


class Draw:
    """A source of arguments. The same seed gives the same ones, eagerly and in a program.

    `make(name, array, declared_shape)` gives the tensor for an input.
    """

    def __init__(self, seed, make):
        self.random, self.make = np.random.RandomState(seed), make
        self.inputs, self.calls = [], []
        # Paddle 2 reads outside empty tensors.
        self.may_be_empty = self.flag(0.2) and RELEASE >= (3, 0)
        self.has_ties, self.is_dynamic = self.flag(0.2), self.flag(0.4)

    def flag(self, chance=0.5):
        return bool(self.random.rand() < chance)

    def int(self, low, high):
        """From `low` to `high`, both included."""
        return int(self.random.randint(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def float(self, low=-2.0, high=2.0):
        return round(float(self.random.uniform(low, high)), 2)

    def choice(self, *options):
        """One of the options, or one word of a single string."""
        options = options[0].split() if len(options) == 1 else options
        return options[self.random.randint(len(options))]

    def size(self, least=0):
        return 0 if self.may_be_empty and not least and self.flag(0.4) else self.int(least or 1, 5)

    def shape(self, lowest=0, highest=4, least=0):
        """Of a rank from `lowest` to `highest`, with no size below `least`."""
        return [self.size(least) for _ in range(self.int(lowest, highest))]

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        first = self.int(0, len(shape)) if self.flag(0.4) else 0
        return [1 if self.flag(0.2) else size for size in shape[first:]]

    def axis(self, x):
        return self.int(-max(x.ndim, 1), max(x.ndim, 1) - 1)

    def axes(self, x, count=None):
        """Distinct axes, of either sign."""
        rank = max(x.ndim, 1)
        chosen = self.random.permutation(rank)[: self.int(1, rank) if count is None else count]
        return [int(axis) - rank * self.flag() for axis in chosen]

    def reduced(self, x):
        """What a reduction takes for `axis`."""
        return self.choice(None, self.axis(x), self.axis(x), self.axes(x))

    def values(self, shape, dtype="float32", low=-3, high=3):
        """An array. Unless the draw `has_ties`, its floats are distinct and lie on no corner."""
        dtype = np.dtype(self.choice(dtype))
        if dtype.kind == "c":
            real, imaginary = (self.values(shape, "float32", low, high) for _ in range(2))
            return np.array(real + 1j * imaginary, dtype)
        if dtype.kind == "b":
            return np.array(self.random.rand(*shape) < 0.5)
        if dtype.kind in "iu":
            low = max(math.ceil(low), 0 if dtype.kind == "u" else -math.inf)
            return np.array(self.random.randint(low, max(int(high), low) + 1, shape), dtype)
        count = math.prod(shape)
        steps = (self.random.permutation(count) + self.random.uniform(0.1, 0.4, count)) / count
        values = low + (high - low) * steps.reshape(shape)
        return np.array(
            np.clip(np.round(values * 2) / 2, low, high) if self.has_ties else values, dtype
        )

    def given(self, array, dtype=None, *, fixed=False):
        """An input with these values. Its sizes may be exported as dynamic, unless `fixed`."""
        array = np.array(array, dtype and self.choice(dtype))
        dynamic = self.is_dynamic and not fixed
        declared = [-1 if self.flag() and dynamic else size for size in array.shape]
        tensor = self.make(f"x{len(self.inputs)}", array, declared)
        self.inputs.append((tensor, array))
        return tensor

    def tensor(self, shape=None, dtype=FLOATS, low=-3, high=3, *, fixed=False):
        shape = self.shape() if shape is None else shape
        return self.given(self.values(shape, dtype, low, high), fixed=fixed)

    def like(self, x, shape=None, low=-3, high=3, *, fixed=False):
        """A tensor with the dtype of the input `x`, and by default its shape."""
        shape = self.shape_of(x) if shape is None else shape
        return self.tensor(shape, self.array_of(x).dtype.name, low, high, fixed=fixed)

    def pair(self, dtype=FLOATS, low=-3, high=3):
        """Two tensors of one dtype that broadcast together."""
        shape = self.shape()
        x = self.tensor(self.broadcastable(shape), dtype, low, high)
        return x, self.like(x, self.broadcastable(shape), low, high)

    def index(self, shape, size, *, negative=False, dtype=WHOLE):
        """Positions on an axis of `size`. Before 3.0, Paddle does not count them from the end."""
        if size == 0 and math.prod(shape):
            raise ValueError("An empty axis has no positions.")
        return self.tensor(shape, dtype, -size * (negative and RELEASE >= (3, 0)), size - 1)

    def defined(self, y):
        """`y`, unless it is empty or has a NaN, which is how Paddle answers a meaningless call."""
        if paddle.in_dynamic_mode() and (not y.numpy().size or np.isnan(y.numpy()).any()):
            raise ValueError("The result is not defined.")
        return y

    def array_of(self, x):
        return next(array for tensor, array in self.inputs if tensor is x)

    def shape_of(self, x):
        """The true shape of an input, of which a program may know less."""
        return list(self.array_of(x).shape)

    def describe(self, value):
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self.describe, value))}]"
        for tensor, array in self.inputs:
            if tensor is value:
                return f"{array.dtype}{list(array.shape)}"
        return "tensor" if hasattr(value, "shape") else repr(value)
