"""Checks of the arguments of optimizers and schedules. An argument's name decides its rule."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError

_Test = Callable[[Any], bool]
_Rule = tuple[str, _Test]  # what a value must be, in words and as a test


def _number(test: _Test) -> _Test:
    return lambda value: isinstance(value, Real) and math.isfinite(value) and test(value)


def _whole(least: int) -> _Rule:
    return f"a whole number from {least}", _number(lambda value: value == int(value) >= least)


def _numbers(test: _Test) -> _Test:
    return lambda values: (
        isinstance(values, tuple) and all(map(_number(lambda v: v >= 0), values)) and test(values)
    )


_RULES: dict[str, _Rule] = {
    name: rule
    for names, rule in {
        "learning_rate end_learning_rate end_lr start_lr min_lr eta_min max_learning_rate "
        "base_learning_rate gamma exp_gamma decay_rate power threshold eps epsilon momentum "
        "start_factor end_factor initial_accumulator_value l1 l2 lamb_weight_decay coeff "
        "lr_ratio weight_decay": (
            "a number from 0",
            _number(lambda value: value >= 0),
        ),
        "d_model warmup_steps decay_steps T_max epochs divide_factor clip_norm": (
            "a number above 0",
            _number(lambda value: value > 0),
        ),
        "beta1 beta2 rho decay factor": (
            "a number from 0 to below 1",
            _number(lambda value: 0 <= value < 1),
        ),
        "phase_pct": ("a number from 0 to 1", _number(lambda value: 0 <= value <= 1)),
        "lr_power": ("a number up to 0", _number(lambda value: value <= 0)),
        "step steps step_size step_each_epoch total_steps T_0 T_mult step_size_up "
        "step_size_down": _whole(1),
        "begin patience cooldown position": _whole(0),
        "last_epoch": _whole(-1),
        "boundaries milestones": (
            "a list of steps in increasing order",
            _numbers(lambda values: list(values) == sorted(values)),
        ),
        "values": ("a list of rates", _numbers(bool)),
        "lr_lambda": ("a function of the step", callable),
    }.items()
    for name in names.split()
}


def plain(value: object) -> object:
    """`value` in hashable Python types: lists become tuples, NumPy and JAX scalars numbers."""
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, list | tuple | range):
        return tuple(map(plain, value))
    return plain(np.asarray(value).tolist()) if hasattr(value, "tolist") else value


def check_arguments(owner: str, arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if isinstance(value, jax.core.Tracer) and not value.ndim:  # injected, so not known yet
            continue
        if name in _RULES and not _RULES[name][1](plain(value)):
            raise ArgumentError(f"{owner}: {name} must be {_RULES[name][0]}, got {value!r}.")


def checked(owner: str, name: str, value: Any) -> Any:
    check_arguments(owner, {name: value})
    return plain(value)


def check_choice(owner: object, name: str, *choices: str) -> None:
    if (value := getattr(owner, name)) not in choices:
        raise ArgumentError(
            f"{type(owner).__name__}: {name} must be one of {', '.join(choices)}, got {value!r}."
        )
