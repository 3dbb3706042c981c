"""What to write in place of Paddle's calls on a layer that holds its arrays and its mode."""

from jaxfluid.errors import JaxfluidError

HOW_TO_RUN = (
    "Run it with jf.apply(model, params, buffers, x) or jf.to_static(model)(params, buffers, x). "
    "Inside loss_fn(net, *batch), use net, not the model."
)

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

ADVICE = {
    **dict.fromkeys(("train", "eval"), _MODE),
    **dict.fromkeys(("state_dict", "named_parameters", "buffers", "named_buffers"), _READ),
    **dict.fromkeys(("set_state_dict", "load_state_dict", "set_dict", "load_dict"), _LOAD),
    **dict.fromkeys(("parameters", "clear_gradients"), _TRAIN),
    "forward": f"A layer computes in __call__. {HOW_TO_RUN}",
}
UNBOUND = f"If setup() makes it, it exists only while the model runs on its arrays. {HOW_TO_RUN}"


class LayerAttributeError(JaxfluidError, AttributeError):
    """A layer lacks an attribute, or has it only while it runs."""
