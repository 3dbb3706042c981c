"""One architecture through `from_layer`, against eager Paddle."""

import contextlib
import dataclasses
import re
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import paddle

import jaxfluid as jf
from tests.zoo.models import DETECTION, MODELS

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 2e-2


@dataclasses.dataclass
class Outcome:
    """For each check its relative error, or "runs", or "fails", with the reason in `causes`."""

    outputs: str = "fails"
    gradients: str = "fails"
    training: str = "fails"
    causes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def noting(self, part):
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            text = re.sub(r"/\S*/(?=(ppdet|paddle[a-z]*|jaxfluid)/)", "", str(error))
            self.causes.append(f"{part}: {type(error).__name__}: {' '.join(text.split())[:400]}")


class Mismatch(Exception):
    pass


def call(function, inputs, *first, **more):
    args, named = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    return function(*first, *args, **named, **more)


def tensors(inputs):
    return jax.tree.map(lambda x: paddle.to_tensor(x) if isinstance(x, np.ndarray) else x, inputs)


def build(name):
    """The layer in train mode, with weights that keep its signal alive, and its inputs."""
    paddle.seed(0)
    np.random.seed(0)
    layer, inputs = MODELS[name][1]()
    random = np.random.default_rng(0)
    for weight in layer.parameters():
        # A weight that starts as a constant ties scores, and one of zeros hides what precedes it.
        if not weight.stop_gradient and np.ptp(array := weight.numpy()) == 0:
            weight.set_value(array + random.normal(0, 0.05, array.shape).astype(array.dtype))

    def set_statistics(norm, args):
        if name in DETECTION:  # Fewer values near a ReLU's kink, since its top maps have so few.
            norm.bias.set_value(random.uniform(1, 2, norm.bias.shape).astype("float32"))
        x = args[0].numpy()
        axes = (0, *range(2, x.ndim))
        norm._mean.set_value(x.mean(axes))
        norm._variance.set_value(x.var(axes) + 0.3 * x.var() + np.float32(1e-6))

    norms = [part for part in layer.sublayers() if hasattr(part, "_variance")]
    hooks = [norm.register_forward_pre_hook(set_statistics) for norm in norms]
    if norms:
        layer.eval()
        # A detector that fails in Paddle's own NMS has its statistics by then.
        with paddle.no_grad(), contextlib.suppress(Exception):
            call(layer, tensors(inputs))
    for hook in hooks:
        hook.remove()
    layer.train()
    return layer, inputs


def direction(shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def in_paddle(layer, inputs, training, differentiate):
    """The outputs, and the gradients of a random projection of them. The layer keeps its state."""
    state = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    layer.train() if training else layer.eval()
    layer.clear_gradients(set_to_zero=False)
    try:
        outputs = jax.tree.leaves(call(layer, tensors(inputs)))
        if differentiate:
            floats = [y for y in outputs if paddle.is_tensor(y) and y.is_floating_point()]
            sum((y * paddle.to_tensor(direction(y.shape))).sum() for y in floats).backward()
    except Exception as error:
        raise RuntimeError(f"Eager Paddle itself fails. {error}") from error
    finally:
        layer.train()
        layer.set_state_dict(state)
    gradients = {k: w.grad.numpy() for k, w in layer.state_dict().items() if w.grad is not None}
    return [np.asarray(y) for y in outputs], gradients


def in_jaxfluid(model, inputs, training, differentiate):
    program, params, buffers = model
    program = program.train() if training else program.eval()

    def run(params):
        return jax.tree.leaves(call(program, inputs, params, buffers, key=jax.random.key(0))[0])

    def projection(params):
        outputs = run(params)
        floats = [y for y in outputs if jnp.issubdtype(jnp.result_type(y), jnp.floating)]
        return sum((y * direction(jnp.shape(y))).sum() for y in floats), outputs

    if not differentiate:
        return run(params), {}
    return jax.jit(jax.grad(projection, has_aux=True))(params)[::-1]


def output_error(ours, paddles):
    """The largest difference in any output, as a share of that output's largest value."""
    if (shapes := [np.shape(y) for y in ours]) != (wanted := [y.shape for y in paddles]):
        raise Mismatch(f"the shapes are {shapes}, and Paddle's {wanted}")
    if not any(y.any() for y in paddles):
        raise Mismatch("Paddle's outputs are all zero, which shows nothing")
    errors = [
        np.abs(np.asarray(own) - y).max(initial=0) / (np.abs(y).max(initial=0) or 1)
        for own, y in zip(ours, paddles, strict=True)
    ]
    if not np.max(errors) <= OUTPUT_TOLERANCE:
        raise Mismatch(f"output {np.argmax(errors)} is off by {np.max(errors):.0e}")
    return f"{max(errors):.0e}"


def gradient_error(ours, paddles):
    """The largest error in any weight's gradient, by norm.

    A gradient that should be zero, as of a bias before a norm, is rounding noise on both sides. So
    none is measured against less than a thousandth of the largest.
    """
    floor = 1e-3 * max(map(np.linalg.norm, paddles.values()))
    if not floor > 0:
        raise Mismatch("Paddle's gradients are zero or NaN, which shows nothing")
    errors = {}
    for key, own in ours.items():
        wanted = paddles.get(key, np.zeros(own.shape))
        errors[key] = np.linalg.norm(np.asarray(own) - wanted) / max(np.linalg.norm(wanted), floor)
    worst = list(errors)[np.argmax(list(errors.values()))]
    if not errors[worst] <= GRADIENT_TOLERANCE:
        raise Mismatch(f"the gradient of {worst} is off by {errors[worst]:.0e}")
    return f"{errors[worst]:.0e}"


def check_gradients(ours, paddles, layer, inputs, training):
    """Rounding can move a value across a kink, so Paddle's may be from images a millionth off."""
    for factor in np.float32([1 + 1e-6, 1 - 1e-6]):
        with contextlib.suppress(Mismatch):
            return gradient_error(ours, paddles)
        near = jax.tree.map(lambda x, k=factor: x * k if is_image(x) else x, inputs)
        paddles = in_paddle(layer, near, training, True)[1]
    return gradient_error(ours, paddles)


def is_image(x):
    return np.ndim(x) == 4 and x.dtype == np.float32


def compare(name):
    """A detector's gradients are of its losses, in train mode. The others' are in eval mode."""
    outcome, is_detector = Outcome(), name in DETECTION
    with outcome.noting("Building"):
        layer, inputs = build(name)
    if outcome.causes:
        return outcome
    with outcome.noting("from_layer"):
        model = call(jf.paddle.from_layer, inputs, layer)
    if outcome.causes:
        return outcome
    with outcome.noting("Eval mode"):
        wanted, wanted_gradients = in_paddle(layer, inputs, False, not is_detector)
        outputs, gradients = in_jaxfluid(model, inputs, False, not is_detector)
        outcome.outputs = output_error(outputs, wanted)
        if not is_detector:
            outcome.gradients = check_gradients(gradients, wanted_gradients, layer, inputs, False)
    with outcome.noting("Train mode"):
        generator = paddle.get_rng_state()[0].__getstate__()
        wanted, wanted_gradients = in_paddle(layer, inputs, True, is_detector)
        draws = generator != paddle.get_rng_state()[0].__getstate__()
        outputs, gradients = in_jaxfluid(model, inputs, True, is_detector)
        if not draws:
            outcome.training = output_error(outputs, wanted)
        elif [np.shape(y) for y in outputs if np.isfinite(y).all()] == [y.shape for y in wanted]:
            outcome.training = "runs"
        else:
            raise Mismatch("the outputs are not finite, or not of Paddle's shapes")
        if is_detector:
            outcome.gradients = check_gradients(gradients, wanted_gradients, layer, inputs, True)
    return outcome
