"""Optimizers that scale each step by past squared gradients. See `Optimizer` for the keywords."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

from jaxfluid.optimizer._optimizer import Optimizer, Options, optimizer
from jaxfluid.optimizer._schedule import LearningRate


def Adagrad(
    learning_rate: LearningRate,
    epsilon: float = 1e-6,
    *,
    initial_accumulator_value: float = 0.0,
    **options: Unpack[Options],
) -> Optimizer:
    """`a += g^2; p -= lr * g / (sqrt(a) + epsilon)`. optax's has epsilon inside the root."""

    def rule(rate: Any) -> optax.GradientTransformation:
        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            sums = jax.tree.map(lambda g, a: a + g * g, grads, state.sum_of_squares)
            updates = jax.tree.map(lambda g, a: -rate * g / (jnp.sqrt(a) + epsilon), grads, sums)
            return updates, optax.ScaleByRssState(sums)

        init = optax.scale_by_rss(initial_accumulator_value).init
        return optax.GradientTransformation(init, update)

    arguments = {"epsilon": epsilon, "initial_accumulator_value": initial_accumulator_value}
    return optimizer(Adagrad, rule, learning_rate, arguments, options)


def DecayedAdagrad(
    learning_rate: LearningRate,
    decay: float = 0.95,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> Optimizer:
    """Adagrad whose `a` is a moving average of `g^2`."""

    def rule(rate: Any) -> optax.GradientTransformation:
        return optax.rmsprop(rate, decay, epsilon, eps_in_sqrt=False)

    arguments = {"decay": decay, "epsilon": epsilon}
    return optimizer(DecayedAdagrad, rule, learning_rate, arguments, options)


def RMSProp(
    learning_rate: LearningRate,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    momentum: float = 0.0,
    centered: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`u = momentum * u + lr * g / sqrt(a + epsilon); p -= u`, where `a` averages `g^2`.

    `centered` takes the square of the average gradient off `a`.
    """

    def rule(rate: Any) -> optax.GradientTransformation:
        return optax.rmsprop(rate, rho, epsilon, centered=centered, momentum=momentum or None)

    arguments = {"rho": rho, "epsilon": epsilon, "momentum": momentum, "centered": centered}
    return optimizer(RMSProp, rule, learning_rate, arguments, options)


def Adadelta(
    learning_rate: LearningRate = 0.001,
    epsilon: float = 1e-6,
    rho: float = 0.95,
    **options: Unpack[Options],
) -> Optimizer:
    """`d = g * sqrt((s + epsilon) / (a + epsilon)); p -= lr * d`; `a`, `s` average `g^2`, `d^2`."""

    def rule(rate: Any) -> optax.GradientTransformation:
        return optax.chain(optax.scale_by_adadelta(rho, epsilon), optax.scale(-rate))

    return optimizer(Adadelta, rule, learning_rate, {"epsilon": epsilon, "rho": rho}, options)


class FtrlState(NamedTuple):
    """The sums of squared gradients, and of gradients less proximal terms; shaped as params."""

    squared: Any
    linear: Any


def Ftrl(
    learning_rate: LearningRate,
    l1: float = 0.0,
    l2: float = 0.0,
    lr_power: float = -0.5,
    **options: Unpack[Options],
) -> Optimizer:
    """Follow the regularised leader. `l1` drives weights to exactly 0."""

    def init(params: Any) -> FtrlState:
        return FtrlState(optax.tree.zeros_like(params), optax.tree.zeros_like(params))

    def rule(rate: Any) -> optax.GradientTransformation:
        def accumulate(z: Any, g: Any, p: Any, old: Any, new: Any) -> Any:
            return z + g - p * (new**-lr_power - old**-lr_power) / rate

        def move(z: Any, n: Any, p: Any) -> Any:
            solution = (l1 * jnp.sign(z) - z) / (n**-lr_power / rate + 2 * l2)
            return jnp.where(jnp.abs(z) > l1, solution, 0) - p

        def update(grads: Any, state: FtrlState, params: Any = None) -> tuple[Any, FtrlState]:
            squared = jax.tree.map(lambda n, g: n + g * g, state.squared, grads)
            linear = jax.tree.map(accumulate, state.linear, grads, params, state.squared, squared)
            updates = jax.tree.map(move, linear, squared, params)
            # The formula divides by the rate, with which a warm-up starts at 0.
            return optax.tree.where(
                rate > 0,
                (updates, FtrlState(squared, linear)),
                (optax.tree.zeros_like(grads), state),
            )

        return optax.GradientTransformation(init, update)

    arguments = {"l1": l1, "l2": l2, "lr_power": lr_power}
    return optimizer(Ftrl, rule, learning_rate, arguments, options, reads_params=True)
