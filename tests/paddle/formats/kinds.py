"""An array of each kind that every format holds."""

import jax.numpy as jnp
import numpy as np

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "float16", "float32")
KINDS = {
    **{name: np.arange(6).reshape(2, 3).astype(name) for name in _DTYPES},
    "bfloat16": np.array([1.5, -3e30], jnp.bfloat16),
    "int64": np.array([2**40 + 1]),
    "float64": np.array([1 + 1e-12]),
    "scalar": np.array(2.5, "float32"),
    "empty": np.zeros((0, 3), "float32"),
    "transposed": np.arange(6, dtype="float32").reshape(2, 3).T,
    "strided": np.arange(6, dtype="float32")[::2],
}


def assert_same(found, expected):
    def bits(state):
        return {key: (a.dtype, a.shape, a.tobytes()) for key, a in state.items()}

    assert bits(found) == bits(expected)
