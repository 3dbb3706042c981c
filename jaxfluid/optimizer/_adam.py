"""Adam and its relatives. See `Optimizer` for the shared keywords."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation

from jaxfluid.errors import ArgumentTypeError
from jaxfluid.optimizer._checks import check_arguments
from jaxfluid.optimizer._frozen import by_key
from jaxfluid.optimizer._optimizer import DecoupledOptions, Optimizer, Options, optimizer
from jaxfluid.optimizer._schedule import LearningRate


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
        amsgrad: use the largest `v` so far.
        fluid_epsilon: add epsilon before the bias correction, as Paddle 1.x does.
        lazy_mode: if False, a sparse gradient updates every row, as in Paddle by default.
    """
    arguments: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    arguments |= {"amsgrad": amsgrad, "fluid_epsilon": fluid_epsilon}

    def rule(rate: Any) -> GradientTransformation:
        return optax.chain(_scale_by_adam(**arguments), optax.scale(-rate))

    shown = arguments | {"lazy_mode": lazy_mode}
    return optimizer(Adam, rule, learning_rate, shown, options, by_rows=lazy_mode)


def AdamW(
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    weight_decay: float = 0.01,
    apply_decay_param_fun: Callable[[str], bool] | None = None,
    amsgrad: bool = False,
    lazy_mode: bool = True,
    **options: Unpack[DecoupledOptions],
) -> Optimizer:
    """Adam, and `p -= lr * weight_decay * p` for the keys that `apply_decay_param_fun` accepts."""
    check_arguments("AdamW's weight_decay", {"coeff": weight_decay})
    arguments: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    arguments["amsgrad"] = amsgrad

    def decay(key: str, update: jax.Array, param: jax.Array) -> jax.Array:
        applies = apply_decay_param_fun is None or apply_decay_param_fun(key)
        return update + weight_decay * param if applies else update

    def rule(rate: Any) -> GradientTransformation:
        return optax.chain(_scale_by_adam(**arguments), _per_key(decay), optax.scale(-rate))

    shown = arguments | {"weight_decay": weight_decay, "lazy_mode": lazy_mode}
    shown["apply_decay_param_fun"] = apply_decay_param_fun
    return optimizer(
        AdamW, rule, learning_rate, shown, options, by_rows=lazy_mode, reads_params=True
    )


def Adamax(
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    **options: Unpack[Options],
) -> Optimizer:
    """`u = max(abs(g), beta2 * u + epsilon); p -= lr * m / u`. optax adds epsilon to `abs(g)`."""

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta1, 1)
        nu = jax.tree.map(
            lambda g, u: jnp.maximum(jnp.abs(g), beta2 * u + epsilon), grads, state.nu
        )
        updates = jax.tree.map(
            lambda m, u, age: optax.tree.bias_correction(m, beta1, age) / u,
            mu,
            nu,
            _ages(mu, count, extra["thawed"]),
        )
        return updates, optax.ScaleByAdamState(count, mu, nu)

    def rule(rate: Any) -> GradientTransformation:
        scale = optax.GradientTransformationExtraArgs(optax.scale_by_adamax().init, update)
        return optax.chain(scale, optax.scale(-rate))

    arguments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    return optimizer(Adamax, rule, learning_rate, arguments, options)


def Lamb(
    learning_rate: LearningRate = 0.001,
    lamb_weight_decay: float = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    *,
    exclude_from_weight_decay_fn: Callable[[str], bool] | None = None,
    always_adapt: bool = False,
    **options: Unpack[DecoupledOptions],
) -> Optimizer:
    """AdamW's step `r`, scaled for each parameter by `norm(p) / norm(r)`.

    A parameter without decay (`exclude_from_weight_decay_fn` gets its key) is scaled only if
    `always_adapt`. The norms span whole tables, so sparse gradients are made dense.
    """
    if "weight_decay" in options:  # it would be a second, coupled decay on top of Lamb's own
        raise ArgumentTypeError("Lamb has no argument 'weight_decay'. Pass lamb_weight_decay.")

    def adapt(key: str, update: jax.Array, param: jax.Array) -> jax.Array:
        excluded = exclude_from_weight_decay_fn is not None and exclude_from_weight_decay_fn(key)
        decay = 0 if excluded else lamb_weight_decay
        if not (decay or always_adapt):
            return update
        trust = optax.scale_by_trust_ratio()
        return trust.update(update + decay * param, trust.init(param), param)[0]

    def rule(rate: Any) -> GradientTransformation:
        adam = _scale_by_adam(beta1, beta2, epsilon, amsgrad=False)
        return optax.chain(adam, _per_key(adapt), optax.scale(-rate))

    arguments: dict[str, Any] = {"lamb_weight_decay": lamb_weight_decay, "beta1": beta1}
    arguments |= {"beta2": beta2, "epsilon": epsilon, "always_adapt": always_adapt}
    arguments["exclude_from_weight_decay_fn"] = exclude_from_weight_decay_fn
    return optimizer(
        Lamb,
        rule,
        learning_rate,
        arguments,
        options,
        by_rows=False,
        why_dense="it needs the norm of a whole table",
        reads_params=True,
    )


def _per_key(function: Callable[[str, jax.Array, jax.Array], jax.Array]) -> GradientTransformation:
    return optax.stateless(
        lambda updates, params: jax.tree.map(function, by_key(str, updates), updates, params)
    )


def _scale_by_adam(
    beta1: float, beta2: float, epsilon: float, amsgrad: bool, fluid_epsilon: bool = False
) -> GradientTransformation:
    stock = optax.scale_by_adam(beta1, beta2, epsilon)

    def step(m: jax.Array, v: jax.Array, age: jax.Array) -> jax.Array:
        floor = epsilon / jnp.sqrt(1 - beta2**age) if fluid_epsilon else epsilon
        unbiased = optax.tree.bias_correction
        return unbiased(m, beta1, age) / (jnp.sqrt(unbiased(v, beta2, age)) + floor)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, new = stock.update(grads, optax.ScaleByAdamState(*state[:3]))
        if not (amsgrad or fluid_epsilon or extra["thawed"]):
            return updates, new
        count, mu, nu = new
        if amsgrad:  # optax takes the maximum after the bias correction, Paddle before it
            nu = jax.tree.map(jnp.maximum, state.nu_max, nu)
            new = optax.ScaleByAmsgradState(*new, nu)
        return jax.tree.map(step, mu, nu, _ages(mu, count, extra["thawed"])), new

    init = (optax.scale_by_amsgrad() if amsgrad else stock).init
    return optax.GradientTransformationExtraArgs(init, update)


def _ages(moments: Any, count: jax.Array, thawed: dict[str, jax.Array] | None) -> Any:
    """For each parameter, how many gradients its moments have seen."""
    return by_key(lambda key: count - thawed[key] if thawed and key in thawed else count, moments)
