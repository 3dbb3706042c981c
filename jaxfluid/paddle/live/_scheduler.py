"""A live `LRScheduler` as a schedule: ours of the same name, or else a copy that is stepped."""

import contextlib
import copy
import dataclasses
import operator
import threading
from typing import Any

import jax
import numpy as np

from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer import Schedule, lr
from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._stock import stock_class

_STEPS_COMPARED = 8


class _Copy:
    """The rates of a copy of a scheduler, as a function of the step.

    Before the step at which it was copied, it gives that step's rate.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = inner = copy.deepcopy(scheduler)
        while hasattr(inner, "verbose"):
            inner.verbose, inner = False, getattr(inner, "learning_rate", None)
        self._start, self._rates = position_of(scheduler), [float(self._scheduler())]
        self._lock = threading.Lock()  # each device may call back

    def __call__(self, step: Any) -> float:
        index = max(operator.index(step) - self._start, 0)  # a TypeError has it run on the host
        with self._lock:
            while len(self._rates) <= index:
                self._scheduler.step()
                self._rates.append(float(self._scheduler()))
        return self._rates[index]

    def __repr__(self) -> str:
        return type(self._scheduler).__name__


def position_of(scheduler: Any) -> int:
    return max(int(scheduler.last_epoch), 0)


def as_schedule(scheduler: Any) -> Schedule:
    """The schedule that gives the scheduler's present rate at its position, and then its next."""
    known = None
    with contextlib.suppress(ArgumentError, ZeroDivisionError):  # Paddle takes more arguments
        known = _same_class(scheduler)
    if isinstance(known, lr.ReduceOnPlateau):
        return known
    rates, start = _next_rates(scheduler), position_of(scheduler)
    if known is not None:
        # Some of Paddle's go on from `last_lr`, which may have been set or loaded from another run.
        ours = jax.jit(known.__call__)(start + np.arange(len(rates)))
        if np.allclose(ours, rates, rtol=2e-5, atol=1e-6 * max(rates)):
            return known
    return lr.LambdaDecay(1.0, _Copy(scheduler))


def _same_class(scheduler: Any) -> Schedule | None:
    name, replaced = stock_class(scheduler, _paddle.module().optimizer.lr, lr.__all__)
    if not name or replaced:
        return None
    found = {"learning_rate": scheduler.base_lr, **vars(scheduler)}
    if name == "OneCycleLR":
        found |= _paddle.one_cycle_arguments(scheduler)
    elif name == "CyclicLR":
        found |= _paddle.cyclic_arguments(scheduler)
    elif name == "LinearWarmup" and callable(scheduler.learning_rate):
        later = _same_class(scheduler.learning_rate)
        if later is None or isinstance(later, lr.ReduceOnPlateau):
            return None
        found["learning_rate"] = later
    kind = getattr(lr, name)
    return kind(**{f.name: found[f.name] for f in dataclasses.fields(kind) if not f.kw_only})


def _next_rates(scheduler: Any) -> list[float]:
    """The present rate and a few more, if stepping alone decides them."""
    name, start = type(scheduler).__name__, position_of(scheduler)
    advice = "Give the optimizer a number or another scheduler, and use jf.optimizer.with_schedule."
    runs: list[list[float]] = [[], []]
    for rates in runs:
        try:
            rate_at = _Copy(scheduler)
            for step in range(start, start + _STEPS_COMPARED):
                rates.append(rate_at(step))
        except Exception as error:  # the user's code may raise anything
            if len(rates) > 1 or (rates and isinstance(error, ValueError | IndexError)):
                continue  # it ends there
            raise ArgumentError(
                f"The scheduler {name} cannot be followed, since a copy of it cannot be stepped "
                f"without arguments: {error!r}. {advice}"
            ) from error
    if runs[0] != runs[1]:
        raise ArgumentError(
            f"The scheduler {name} cannot be followed, since two copies of it give different "
            f"rates. {advice}"
        )
    return runs[0]
