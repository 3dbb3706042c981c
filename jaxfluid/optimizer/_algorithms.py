"""Paddle's optimizers, each an update rule handed to `make_optimizer`. See `Optimizer`."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import GradientTransformation, OptState, Params, Updates

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentTypeError
from jaxfluid.optimizer._checks import checked
from jaxfluid.optimizer._lazy import UpdateResult
from jaxfluid.optimizer._optimizer import Optimizer, make_optimizer
from jaxfluid.optimizer._options import DecoupledOptions, Options
from jaxfluid.optimizer._patterns import ByPattern, Table, by_key, map_keys
from jaxfluid.optimizer._schedule import LearningRate
from jaxfluid.optimizer._state import Thawed
from jaxfluid.optimizer._step import Rule


def SGD(learning_rate: LearningRate = 0.001, **options: Unpack[Options]) -> Optimizer:
    """Stochastic gradient descent: `p -= lr * g`.

    Example:
        >>> sgd, params = jf.optimizer.SGD(0.5), {"w": jnp.ones(2)}
        >>> updates, opt_state = sgd.update({"w": jnp.array([1.0, 2.0])}, sgd.init(params))
        >>> jf.apply_updates(params, updates)["w"].tolist()
        [0.5, 0.0]
    """
    return make_optimizer(SGD, optax.sgd, learning_rate, {}, options)


def Momentum(
    learning_rate: LearningRate = 0.001,
    momentum: float = 0.9,
    *,
    use_nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`u = momentum * u + g; p -= lr * u`, or `lr * (g + momentum * u)` with `use_nesterov`."""
    rule = functools.partial(optax.sgd, momentum=momentum, nesterov=use_nesterov)
    arguments = {"momentum": momentum, "use_nesterov": use_nesterov}
    return make_optimizer(Momentum, rule, learning_rate, arguments, options)


def Adam(
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    amsgrad: bool = False,
    fluid_epsilon: bool = False,
    lazy_mode: bool = True,
    **options: Unpack[Options],
) -> Optimizer:
    """`p -= lr * m / (sqrt(v) + epsilon)`, with bias-corrected averages of `g` and `g^2`.

    Args:
        learning_rate: a number or a schedule.
        beta1: how much of `m`, the average of `g`, a step keeps.
        beta2: how much of `v`, the average of `g^2`, a step keeps.
        epsilon: keeps the divisor from 0.
        amsgrad: use the largest `v` so far.
        fluid_epsilon: add epsilon before the bias correction, as Paddle 1.x does.
        lazy_mode: if False, a sparse gradient updates every row, as in Paddle by default.
        **options: `grad_clip`, `weight_decay`, `frozen` and more; see `Optimizer`.

    Example:
        >>> adam, params = jf.optimizer.Adam(0.1, frozen="b"), {"w": jnp.ones(1), "b": jnp.ones(1)}
        >>> updates, opt_state = adam.update(params, adam.init(params))
        >>> {key: round(p.item(), 3) for key, p in jf.apply_updates(params, updates).items()}
        {'w': 0.9, 'b': 1.0}
    """
    rule = _descent(_scale_by_adam(beta1, beta2, epsilon, amsgrad, fluid_epsilon))
    arguments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "amsgrad": amsgrad}
    arguments |= {"fluid_epsilon": fluid_epsilon, "lazy_mode": lazy_mode}
    return make_optimizer(Adam, rule, learning_rate, arguments, options)


def AdamW(
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    weight_decay: float | ByPattern = 0.01,
    apply_decay_param_fun: Callable[[str], bool] | None = None,
    amsgrad: bool = False,
    lazy_mode: bool = True,
    **options: Unpack[DecoupledOptions],
) -> Optimizer:
    """Adam, and `p -= lr * weight_decay * p` for the keys that `apply_decay_param_fun` accepts."""
    decays = Table(
        "weight_decay", weight_decay, 0.01, functools.partial(checked, "AdamW", "weight_decay")
    )

    def decay(key: str, update: Array, param: Array) -> Array:
        applies = apply_decay_param_fun is None or apply_decay_param_fun(key)
        return update + decays(key) * param if applies else update

    rule = _descent(_scale_by_adam(beta1, beta2, epsilon, amsgrad), _per_key(decay))
    arguments: dict[str, object] = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    arguments |= {"amsgrad": amsgrad, "weight_decay": weight_decay, "lazy_mode": lazy_mode}
    arguments["apply_decay_param_fun"] = apply_decay_param_fun
    return make_optimizer(AdamW, rule, learning_rate, arguments, options, own_decay=decays)


def Adamax(
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    **options: Unpack[Options],
) -> Optimizer:
    """`u = max(abs(g), beta2 * u + epsilon); p -= lr * m / u`. optax adds epsilon to `abs(g)`."""

    def step(m: Array, u: Array, age: Array) -> Array:
        return optax.tree.bias_correction(m, beta1, age) / u

    def update(grads: Updates, state: OptState, _: Params, *, thawed: Thawed) -> UpdateResult:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta1, 1)
        nu = jax.tree.map(lambda g, u: jnp.maximum(abs(g), beta2 * u + epsilon), grads, state.nu)
        updates = jax.tree.map(step, mu, nu, _ages(mu, count, thawed))
        return updates, optax.ScaleByAdamState(count, mu, nu)

    rule = _descent(optax.GradientTransformationExtraArgs(optax.scale_by_adamax().init, update))
    arguments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    return make_optimizer(Adamax, rule, learning_rate, arguments, options)


def Lamb(
    learning_rate: LearningRate = 0.001,
    lamb_weight_decay: float | ByPattern = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    *,
    exclude_from_weight_decay_fn: Callable[[str], bool] | None = None,
    always_adapt: bool = False,
    **options: Unpack[DecoupledOptions],
) -> Optimizer:
    """`p -= lr * r * norm(p) / norm(r)`, where `r` is AdamW's step before the rate.

    A parameter without decay (`exclude_from_weight_decay_fn` gets its key) is scaled only if
    `always_adapt`. The norms span whole tables, so sparse gradients are made dense.
    """
    if "weight_decay" in options:  # it would be a second, coupled decay on top of Lamb's own
        raise ArgumentTypeError("Lamb has no argument 'weight_decay'. Pass lamb_weight_decay.")
    name = "lamb_weight_decay"
    decays = Table(name, lamb_weight_decay, 0.01, functools.partial(checked, "Lamb", name))

    def adapt(key: str, update: Array, param: Array) -> Array:
        excluded = exclude_from_weight_decay_fn is not None and exclude_from_weight_decay_fn(key)
        decay = 0 if excluded else decays(key)
        is_known = always_adapt or not isinstance(decay, Array)
        if is_known and not (always_adapt or decay):
            return update
        trust = optax.scale_by_trust_ratio()
        adapted = trust.update(update + decay * param, trust.init(param), param)[0]
        return adapted if is_known else jnp.where(decay == 0, update, adapted)

    rule = _descent(_scale_by_adam(beta1, beta2, epsilon, amsgrad=False), _per_key(adapt))
    arguments: dict[str, object] = {"lamb_weight_decay": lamb_weight_decay, "beta1": beta1}
    arguments |= {"beta2": beta2, "epsilon": epsilon, "always_adapt": always_adapt}
    arguments["exclude_from_weight_decay_fn"] = exclude_from_weight_decay_fn
    why_dense = "it needs the norm of a whole table"
    return make_optimizer(
        Lamb, rule, learning_rate, arguments, options, why_dense=why_dense, own_decay=decays
    )


def Adagrad(
    learning_rate: LearningRate,
    epsilon: float = 1e-6,
    *,
    initial_accumulator_value: float = 0.0,
    **options: Unpack[Options],
) -> Optimizer:
    """`a += g^2; p -= lr * g / (sqrt(a) + epsilon)`. optax's has epsilon inside the root."""

    def rule(rate: Array) -> GradientTransformation:
        def update(grads: Updates, state: OptState, _: Params) -> UpdateResult:
            sums = jax.tree.map(lambda g, a: a + g * g, grads, state.sum_of_squares)
            updates = jax.tree.map(lambda g, a: -rate * g / (jnp.sqrt(a) + epsilon), grads, sums)
            return updates, optax.ScaleByRssState(sums)

        init = optax.scale_by_rss(initial_accumulator_value).init
        return GradientTransformation(init, update)

    arguments = {"epsilon": epsilon, "initial_accumulator_value": initial_accumulator_value}
    return make_optimizer(Adagrad, rule, learning_rate, arguments, options)


def DecayedAdagrad(
    learning_rate: LearningRate,
    decay: float = 0.95,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> Optimizer:
    """`a = decay * a + (1 - decay) * g^2; p -= lr * g / (sqrt(a) + epsilon)`."""
    rule = functools.partial(optax.rmsprop, decay=decay, eps=epsilon, eps_in_sqrt=False)
    arguments = {"decay": decay, "epsilon": epsilon}
    return make_optimizer(DecayedAdagrad, rule, learning_rate, arguments, options)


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
    kept = momentum if isinstance(momentum, Array) else momentum or None  # an injected 0 may rise
    rule = functools.partial(
        optax.rmsprop, decay=rho, eps=epsilon, centered=centered, momentum=kept
    )
    arguments = {"rho": rho, "epsilon": epsilon, "momentum": momentum, "centered": centered}
    return make_optimizer(RMSProp, rule, learning_rate, arguments, options)


def Adadelta(
    learning_rate: LearningRate = 0.001,
    epsilon: float = 1e-6,
    rho: float = 0.95,
    **options: Unpack[Options],
) -> Optimizer:
    """`d = g * sqrt((s + epsilon) / (a + epsilon)); p -= lr * d`; `a`, `s` average `g^2`, `d^2`."""
    rule = _descent(optax.scale_by_adadelta(rho, epsilon))
    return make_optimizer(Adadelta, rule, learning_rate, {"epsilon": epsilon, "rho": rho}, options)


class FtrlState(NamedTuple):
    """The sums of squared gradients, and of gradients less proximal terms; shaped as params."""

    squared: Params
    linear: Params


def Ftrl(
    learning_rate: LearningRate,
    l1: float = 0.0,
    l2: float = 0.0,
    lr_power: float = -0.5,
    **options: Unpack[Options],
) -> Optimizer:
    """Follow the regularised leader, whose `l1` drives weights to exactly 0.

    `n += g^2; s = n ** -lr_power / lr; z += g - p * (the growth of s)`. Then `p` is
    `(l1 * sign(z) - z) / (s + 2 * l2)` where `abs(z) > l1`, and 0 elsewhere.
    """

    def init(params: Params) -> FtrlState:
        return FtrlState(optax.tree.zeros_like(params), optax.tree.zeros_like(params))

    def rule(rate: Array) -> GradientTransformation:
        def accumulate(z: Array, g: Array, p: Array, old: Array, new: Array) -> Array:
            return z + g - p * (new**-lr_power - old**-lr_power) / rate

        def move(z: Array, n: Array, p: Array) -> Array:
            solution = (l1 * jnp.sign(z) - z) / (n**-lr_power / rate + 2 * l2)
            return jnp.where(jnp.abs(z) > l1, solution, 0) - p

        def update(grads: Updates, state: FtrlState, params: Params) -> UpdateResult:
            squared = jax.tree.map(lambda n, g: n + g * g, state.squared, grads)
            linear = jax.tree.map(accumulate, state.linear, grads, params, state.squared, squared)
            updates = jax.tree.map(move, linear, squared, params)
            # The formula divides by the rate, with which a warm-up starts at 0.
            return optax.tree.where(
                rate > 0,
                (updates, FtrlState(squared, linear)),
                (optax.tree.zeros_like(grads), state),
            )

        return GradientTransformation(init, update)

    arguments = {"l1": l1, "l2": l2, "lr_power": lr_power}
    return make_optimizer(Ftrl, rule, learning_rate, arguments, options, reads_params=True)


def _descent(*transforms: GradientTransformation) -> Rule:
    """The rule that steps against the direction that `transforms` make of the gradient."""
    return lambda rate: optax.chain(*transforms, optax.scale(-rate))


def _per_key(function: Callable[[str, Array, Array], Array]) -> GradientTransformation:
    return optax.stateless(lambda updates, params: map_keys(function, updates, params))


def _scale_by_adam(
    beta1: float, beta2: float, epsilon: float, amsgrad: bool, fluid_epsilon: bool = False
) -> GradientTransformation:
    stock = optax.scale_by_adam(beta1, beta2, epsilon)

    def step(m: Array, v: Array, age: Array) -> Array:
        floor = epsilon / jnp.sqrt(1 - beta2**age) if fluid_epsilon else epsilon
        unbiased = optax.tree.bias_correction
        return unbiased(m, beta1, age) / (jnp.sqrt(unbiased(v, beta2, age)) + floor)

    def update(grads: Updates, state: OptState, _: Params, *, thawed: Thawed) -> UpdateResult:
        updates, new = stock.update(grads, optax.ScaleByAdamState(*state[:3]))
        if not (amsgrad or fluid_epsilon or thawed):
            return updates, new
        count, mu, nu = new
        if amsgrad:  # optax takes the maximum after the bias correction, Paddle before it
            nu = jax.tree.map(jnp.maximum, state.nu_max, nu)
            new = optax.ScaleByAmsgradState(*new, nu)
        return jax.tree.map(step, mu, nu, _ages(mu, count, thawed)), new

    init = (optax.scale_by_amsgrad() if amsgrad else stock).init
    return optax.GradientTransformationExtraArgs(init, update)


def _ages(moments: Updates, count: Array, thawed: Thawed) -> PyTree:
    """For each parameter, how many gradients its moments have seen."""
    return by_key(lambda key: count - thawed[key] if thawed and key in thawed else count, moments)
