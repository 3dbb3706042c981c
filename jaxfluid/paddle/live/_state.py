"""A live layer's tensors as a state dict of arrays, and the way back."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn import how_to_get_state_dict
from jaxfluid.paddle.live import _paddle
from jaxfluid.sharding import unpad


def check_layer(layer: object) -> None:
    if not any(
        f"{k.__module__}.{k.__name__}".endswith("layers.Layer") for k in type(layer).__mro__
    ):
        raise ArgumentTypeError(f"layer must be a paddle.nn.Layer, not {type(layer).__name__}.")
    _paddle.module()


def tensors_of(layer: Any) -> dict[str, Any]:
    """The state dict, with each tied tensor only under its first key."""
    first = {id(tensor): key for key, tensor in reversed(layer.state_dict().items())}
    return {key: tensor for key, tensor in layer.state_dict().items() if first[id(tensor)] == key}


def dtype_of(tensor: Any) -> np.dtype:
    return jnp.dtype(tensor.dtype.name.lower().replace("fp", "float").replace("bf16", "bfloat16"))


def to_numpy(tensor: Any) -> np.ndarray:
    if not _paddle.has_data(tensor):  # such as the state of an RNN's dropout
        return np.zeros([max(size, 0) for size in tensor.shape], dtype_of(tensor))
    return tensor.numpy().view(dtype_of(tensor))  # Paddle gives bfloat16 as uint16


def to_paddle(array: np.ndarray) -> Any:
    return _paddle.module().to_tensor(
        array.view(np.uint16) if array.dtype == jnp.bfloat16 else array
    )


def update_layer(layer: Any, state_dict: Mapping[str, Any]) -> None:
    """Writes weights into a Paddle layer. Nothing is written unless all of them fit.

    Args:
        layer: The `paddle.nn.Layer` that `from_layer` was given, or another like it.
        state_dict: `params | buffers`. It must have every tensor of the layer.
    """
    check_layer(layer)
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(f"state_dict must be a dict. {how_to_get_state_dict(state_dict)}")
    own, new = layer.state_dict(), dict[int, tuple[Any, np.ndarray]]()
    for key, value in unpad(dict(state_dict)).items():
        if key not in own:
            near = "".join(f" It has {k!r}." for k in difflib.get_close_matches(str(key), own, 1))
            raise ArgumentError(f"The layer has no tensor {key!r}.{near} Leave that key out.")
        array, old = np.asarray(value), to_numpy(own[key])
        if array.shape != old.shape:
            raise ArgumentError(
                f"{key!r} has the shape {array.shape}, not the layer's {old.shape}."
            )
        # A float64 tensor that was only narrowed keeps all its digits.
        is_same = np.array_equal(array, old.astype(jax.dtypes.canonicalize_dtype(old.dtype)))
        array = old if is_same else array.astype(old.dtype)
        if new.setdefault(id(own[key]), (own[key], array))[1].tobytes() != array.tobytes():
            raise ArgumentError(f"{key!r} is tied to an earlier key, which has other values.")
    if missing := [key for key, tensor in own.items() if id(tensor) not in new]:
        raise ArgumentError(f"state_dict lacks {missing[0]!r}. Pass params | buffers.")
    for tensor, array in new.values():
        if _paddle.has_data(tensor):
            tensor.set_value(to_paddle(array))
