"""How far a saved Paddle run had got: its number of steps, and its place in the schedule."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfluid.errors import ArgumentError, JaxfluidWarning
from jaxfluid.optimizer import PerEpoch, ScheduleState

COUNTER, SCHEDULER = "@LR_DECAY_COUNTER@", "LR_Scheduler"

_SMALLEST_POWER = 1e-37  # below this a float32 loses digits, then sticks or becomes 0


def progress(
    state: Mapping[str, Any],
    powers: Mapping[str, float],
    arguments: Mapping[str, Any],
    warm_start: bool,
) -> tuple[int, int]:
    """The steps taken and the schedule's position, given Adam's `powers` by "beta1" and "beta2"."""
    schedule = arguments["learning_rate"]
    period = schedule.steps if isinstance(schedule, PerEpoch) else 1
    ticks = _ticks(state, schedule.schedule if isinstance(schedule, PerEpoch) else schedule)
    position = None if ticks is None else ticks * period
    exact, at_least = [], 0
    for name, power in powers.items():  # each is beta ** (steps + 1)
        if 0 < (beta := float(np.float32(arguments[name]))) < 1:
            count = round(math.log(max(power, _SMALLEST_POWER)) / math.log(beta)) - 1
            if power <= _SMALLEST_POWER:
                at_least = max(at_least, count)
            elif count > 0:  # Fluid's Lamb never advances its powers
                exact.append(count)
    if exact and max(exact) - min(exact) > 1:
        message = (
            "The saved powers of beta1 and beta2 do not fit this optimizer's betas. Pass the "
            "betas that the model was trained with"
        )
        if not warm_start:
            raise ArgumentError(f"{message}, or warm_start=True to take only the moments.")
        warnings.warn(f"{message}.", JaxfluidWarning, stacklevel=3)
        exact = exact if position is None else []
    steps = exact[-1] if exact else max(position or 0, at_least)
    return steps, steps if position is None or steps // period == ticks else position


def schedule_state(state: Mapping[str, Any], schedule: Any, position: int) -> ScheduleState:
    """The state of `schedule` at `position`, with what a saved plateau schedule remembers."""
    result, saved = ScheduleState.create(schedule, position, own=True), state.get(SCHEDULER, {})
    rate = _number(saved, "last_lr", "learning_rate")
    if not saved and COUNTER not in state:
        if not callable(schedule):
            rates = [name for name in state if str(name).startswith("learning_rate_")]
            rate = _number(state, *rates) if len(rates) == 1 else None
        elif position == 0:
            raise ArgumentError(
                "The file has neither a schedule nor a step count, so the schedule's position is "
                "unknown. Pass warm_start=True to start it from step 0; "
                "jf.optimizer.with_schedule(opt_state, schedule, position=n) then moves it."
            )
    if (memory := result.plateau) is not None and "num_bad_epochs" in saved:
        fields = {
            "best": _number(saved, "best", "best_loss"),
            "bad_count": _number(saved, "num_bad_epochs"),
            "cooldown": _number(saved, "cooldown_counter"),
        }
        memory = memory._replace(
            **{
                name: jnp.asarray(value, getattr(memory, name).dtype)
                for name, value in fields.items()
                if value is not None
            }
        )
        rate = float(result.rate) if rate is None else rate
        return result.replace(rate=jnp.asarray(rate, result.rate.dtype), plateau=memory)
    if rate is not None and not math.isclose(rate, result.rate, rel_tol=1e-3, abs_tol=1e-9):
        raise ArgumentError(
            f"The saved learning rate is {rate:g}, but this optimizer's is {float(result.rate):g} "
            f"at step {position}. To go on as saved, give the optimizer the saved run's rate or "
            "schedule, whose arguments Paddle does not save. To take this optimizer's, pass "
            "warm_start=True, which starts it from step 0; jf.optimizer.with_schedule(opt_state, "
            f"schedule, position={position}) then moves it back."
        )
    return result


def _ticks(state: Mapping[str, Any], schedule: Any) -> int | None:
    """How often the saved schedule has advanced, if there is one."""
    saved = state.get(SCHEDULER, {})
    number = _number(saved, "step_num")
    if number is None and (counter := _number(state, COUNTER)) is not None:
        number = counter + 1
    if number is not None:
        begin, step = getattr(schedule, "begin", 0), getattr(schedule, "step", 1)
        return max(int((number - begin) // (step or 1)), 0)
    if (epoch := _number(saved, "last_epoch", "epoch_num")) is not None:
        return max(int(epoch) - getattr(schedule, "last_epoch", -1) - 1, 0)
    return None


def _number(saved: Mapping[str, Any], *names: str) -> Any:
    values = (saved[name] for name in names if saved.get(name) is not None)
    return next((np.asarray(value).item() for value in values), None)
