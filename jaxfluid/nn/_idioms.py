"""Paddle's ways of changing a layer: what stands in for them, or what to write instead."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NoReturn

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid import _compat
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidError
from jaxfluid.nn.initializer import Initializer

# What to write in place of Paddle's calls on a layer that holds its arrays and its mode.
HOW_TO_RUN = (
    "Run it with jf.apply(model, params, buffers, x) or jf.to_static(model)(params, buffers, x). "
    "Inside loss_fn(net, *batch), use net, not the model."
)

FROM_LAYER = "To use a Paddle layer as it is, without porting it, call jf.paddle.from_layer."

_MODE = (
    "A layer has no mode of its own. Pass training=True or False to jf.apply, or call the "
    "program that jf.to_static(model).train() or .eval() returns."
)
_READ = (
    "A layer holds no arrays. They are in params, buffers = jf.init(model, key), or in a "
    "TrainState's fields of those names, and params | buffers is the state dict."
)
_LOAD = "A layer holds no arrays. Write params, buffers = jf.from_state_dict(model, state_dict)."
_TRAIN = (
    "A layer holds no arrays, and an optimizer is made without them. They are in params, buffers "
    "= jf.init(model, key); train them with jf.TrainState.create and jf.minimize."
)
_WALK = f"Keep the children in an nn.LayerList, and loop over that. {FROM_LAYER}"
_HOOK = f"Do the hook's work in __call__, or use flax.linen.intercept_methods. {FROM_LAYER}"

HINTS = {
    **dict.fromkeys(("train", "eval"), _MODE),
    **dict.fromkeys(("state_dict", "named_parameters", "buffers", "named_buffers"), _READ),
    **dict.fromkeys(("set_state_dict", "load_state_dict", "set_dict", "load_dict"), _LOAD),
    **dict.fromkeys(("parameters", "clear_gradients"), _TRAIN),
    "forward": f"A layer computes in __call__. {HOW_TO_RUN} {FROM_LAYER}",
    **dict.fromkeys(("sublayers", "named_sublayers", "named_children"), _WALK),
    **dict.fromkeys(("register_forward_pre_hook", "register_forward_post_hook"), _HOOK),
}
UNBOUND_HINT = (
    f"If setup() makes it, it exists only while the model runs on its arrays. {HOW_TO_RUN}"
)
UNOWNED_HINT = (
    "It was made in a setup(), but no layer holds it. Assign it to an attribute, pass it to "
    "self.add_sublayer, or append it to an nn.LayerList instead of a plain list."
)
SET_VALUE = (
    "An array cannot be changed in place. Give a parameter its starting value with "
    "weight_attr=nn.initializer.Assign(value), or replace its item in params. Write a registered "
    f"buffer by assignment in __call__, as in self.count = self.count + 1. {FROM_LAYER}"
)


class LayerAttributeError(JaxfluidError, AttributeError):
    """A layer lacks an attribute, or has it only while it runs."""


@contextlib.contextmanager
def explaining_set_value() -> Iterator[None]:
    """Gives advice if `set_value` is called on an array, which has no such method."""
    try:
        yield
    except AttributeError as error:
        if error.name == "set_value" and isinstance(error.obj, jax.Array | np.ndarray):
            raise LayerAttributeError(SET_VALUE) from error
        raise


def is_paddle_layer(value: object) -> bool:
    """Whether `value` is a `paddle.nn.Layer`, found without importing Paddle."""
    kinds = type(value).__mro__
    return any(kind.__name__ == "Layer" and kind.__module__.startswith("paddle.") for kind in kinds)


def check_not_paddles(child: object, what: str) -> None:
    """Refuse a Paddle layer as a child: it would be called on JAX's arrays, and never trained."""
    if is_paddle_layer(child):
        raise ArgumentTypeError(
            f"{what} is Paddle's {type(child).__name__}. Use a layer of jaxfluid.nn. {FROM_LAYER}"
        )


def running_setup() -> linen.Module | None:
    """The module whose `setup()` is the innermost running method, or None."""
    return _compat.module_in_setup(_compat.running_module())


class Buffer(linen.Variable):
    """A saved but untrained array. Read its `.value`; write that, or call `set_value`."""

    def set_value(self, value: ArrayLike) -> None:
        """Replace the array with one of the same shape, which is cast to its dtype."""
        if running_setup() is not None:
            raise ArgumentError(
                f"setup() runs on every call, so setting {self.name!r} there would undo what was "
                f"loaded or counted. Give the starting value where the buffer is made. {FROM_LAYER}"
            )
        if jnp.shape(value) != self.value.shape:
            raise ArgumentError(
                f"The buffer {self.name!r} has shape {self.value.shape}, and cannot take a value "
                f"of shape {jnp.shape(value)}."
            )
        self.value = jnp.asarray(value, self.value.dtype)


@dataclasses.dataclass(eq=False)
class UnnamedParameter:
    """What Paddle's form of `create_parameter` returns, until an assignment gives it a key."""

    shape: Sequence[int]
    initializer: Initializer | None
    dtype: DTypeLike
    array: jax.Array | None = None

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError(
            "create_parameter(shape) has no name, so it gives no array. Assign it, as in "
            "self.w = self.create_parameter([2]), and use self.w; or name it, as in "
            f'self.create_parameter("w", [2]). {FROM_LAYER}'
        )

    __array__ = __jax_array__ = __getitem__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse

    def set_value(self, value: ArrayLike) -> NoReturn:
        raise LayerAttributeError(SET_VALUE)
