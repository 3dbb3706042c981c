"""A saved Paddle optimizer as optax state: its slots, its step count and its schedule.

A slot is one array that an optimizer keeps for a parameter, such as Adam's `moment1`.
"""

import dataclasses
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, head, reading, watch, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    NotFoundError,
)
from jaxfluid.nn import Model, model_of
from jaxfluid.optimizer import Optimizer, OptimizerState, Origin, PerEpoch, ScheduleState, decay
from jaxfluid.paddle.formats import _pickle
from jaxfluid.paddle.formats._load import read
from jaxfluid.paddle.formats._pickle_values import PickledDecay
from jaxfluid.paddle.formats._state_dict import MASTER, Rename, as_slot, match, weights_in

_Slots = dict[str, dict[str, np.ndarray]]  # by parameter, then by Paddle's name for the slot

_ADAM = {"mu": "moment1", "nu": "moment2"}
# For each optimizer, from a field of its optax state to Paddle's slot.
_FIELDS: dict[str, dict[str, str]] = {
    "SGD": {},
    "Momentum": {"trace": "velocity"},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Lamb": _ADAM,
    "Adamax": {"mu": "moment", "nu": "inf_norm"},
    "Adagrad": {"sum_of_squares": "moment"},
    "DecayedAdagrad": {"nu": "moment"},
    "RMSProp": {"trace": "momentum", "nu": "mean_square", "mu": "mean_grad"},
    "Adadelta": {"e_g": "_avg_squared_grad", "e_x": "_avg_squared_update"},
    "Ftrl": {"squared": "squared", "linear": "linear"},
}
_POWERS = {"beta1": "beta1_pow_acc", "beta2": "beta2_pow_acc"}
_SMALLEST_POWER = 1e-37  # below this a float32 loses digits, then sticks or becomes 0
_MOST_STEPS = np.iinfo(np.int32).max
_COUNTER, _SCHEDULER = "@LR_DECAY_COUNTER@", "LR_Scheduler"
_log = logging.getLogger("jaxfluid.paddle")


def load_optimizer(
    path: PathLike,
    optimizer: Optimizer,
    model: object,
    *,
    rename: Rename = None,
    warm_start: bool = False,
    weights: PathLike | None = None,
) -> OptimizerState:
    """The state in which `optimizer` goes on from where Paddle's stopped.

    It is like `optimizer.init(params)`: each moment has the shape of its parameter.

    Args:
        path: A `.pdopt`, the `.pdparams` beside it, their prefix, a folder of persistables,
            or a pickled dict with the optimizer's state dict under one of its keys.
        optimizer: From `jf.optimizer`, with the saved run's arguments, which Paddle does not save.
        model: The model or program that is trained.
        rename: As for `jf.from_state_dict`.
        warm_start: Takes the moments and their step count only. The schedule starts from 0, and
            the learning rate, betas and epsilon may differ from the saved run's.
        weights: The `.pdparams` that was saved with a `.pdopt`, which names the slots' owners. By
            default the one of the same name, or else the one in its folder that has those owners.
    """
    model = model_of(model)
    params = model.variables.params
    saved = _read(as_path(path), None if weights is None else as_path(weights))
    path, state = saved.path, saved.state
    slots = _slots(path, state, {*saved.weights, *saved.table.values(), *params})
    if not slots and getattr(optimizer, "kind", None) != "SGD":
        raise NotFoundError(
            f"{path} holds no optimizer slots. It has only weights, is SGD's, or was saved before "
            "the first step. Start from optimizer.init(params)."
        )
    fields = _fields(path, optimizer, slots)
    if model.variables.open_prefixes:
        raise ArgumentError(
            f"{model.name} has stock linen modules, whose parameters are unknown until "
            "it is called. Build it from jaxfluid.nn's layers to load Paddle's slots."
        )
    slots = _by_key(saved, model, slots, rename)
    try:
        powers = {}
        for beta in filter(optimizer.arguments.__contains__, _POWERS):
            alike = (
                k for k in slots if optimizer.arguments_for(k)[beta] == optimizer.arguments[beta]
            )
            if found := [slots[k][_POWERS[beta]] for k in alike if _POWERS[beta] in slots[k]]:
                powers[beta] = min(np.asarray(power).item() for power in found)
        steps, position = _progress(state, powers, optimizer.arguments, warm_start)
        rate = optimizer.arguments["learning_rate"]
        if warm_start:
            schedule = ScheduleState.create(rate, own=True)
        else:
            schedule = _schedule_state(state, rate, position)
    except JaxfluidError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} has a damaged step count or schedule: {error}.") from None
    modern_adam = optimizer.kind == "Adam" and not optimizer.arguments["fluid_epsilon"]
    if modern_adam and not warm_start and saved.is_fluid:
        warnings.warn(
            f"{path} looks like Paddle 1.x's, whose Adam adds epsilon before the bias correction. "
            "To continue with the same steps, pass Adam(..., fluid_epsilon=True).",
            JaxfluidWarning,
            stacklevel=2,
        )
    moments, fresh = _moments(path, optimizer, params, fields, slots, steps)
    if fresh:
        warnings.warn(
            f"{path} has no slots for {sorted(fresh)}, so their moments start afresh. If they "
            "were frozen in Paddle, name them in the optimizer's frozen=.",
            JaxfluidWarning,
            stacklevel=2,
        )
    origin = _origin(optimizer, params, dict.fromkeys(fresh, steps))
    return OptimizerState(schedule, moments, origin)


def state_from_slots(
    optimizer: Optimizer,
    params: PyTree,
    slots: _Slots,
    scheduler: Mapping[str, PyTree],
    position: Callable[[int | None], int],
) -> OptimizerState:
    """The state of a live optimizer, in which each parameter has a step count of its own.

    Args:
        optimizer: The one that goes on.
        params: The parameters' shapes and dtypes.
        slots: By key. The slot "remainder" is what a 16-bit weight lacks of its master weight.
        scheduler: What a plateau schedule remembers.
        position: Gives the schedule's position from the steps taken, if those are known.
    """
    ages = {}
    for key in (key for key in params if "beta1" in optimizer.arguments):
        own, arguments = slots.get(key, {}), {**optimizer.arguments_for(key), "learning_rate": 0}
        powers = {beta: own[slot].item() for beta, slot in _POWERS.items() if slot in own}
        try:
            ages[key] = _progress({}, powers, arguments, warm_start=False)[0]
        except ArgumentError:
            raise ArgumentError(
                f"The powers of beta1 and beta2 for {key!r} do not fit the optimizer's betas, so "
                "those have changed during the run. That bias correction cannot be continued."
            ) from None
    steps = max(ages.values(), default=0)
    fields = _FIELDS[optimizer.kind] | {"nu_max": "moment2_max"}
    moments, _ = _moments("The optimizer", optimizer, params, fields, slots, steps)
    rate, at = optimizer.arguments["learning_rate"], position(steps if ages else None)
    if scheduler:
        schedule = _schedule_state({_SCHEDULER: scheduler}, rate, at)
    else:
        schedule = ScheduleState.create(rate, at, own=True)
    missed = {k: steps - age for k, age in ages.items() if age < steps and not optimizer.frozen(k)}
    return OptimizerState(schedule, moments, _origin(optimizer, params, missed))


def _origin(optimizer: Optimizer, params: PyTree, missed: Mapping[str, int]) -> Origin:
    """The origin of a state in which the bias correction of some keys has `missed` steps."""
    origin = jax.eval_shape(optimizer.init, params).origin
    counts = dict.fromkeys(origin.thawed or (), 0) | dict(missed)
    thawed = {key: jnp.int32(min(count, _MOST_STEPS)) for key, count in counts.items()}
    return origin.replace(thawed=thawed if thawed and "beta1" in optimizer.arguments else None)


class _Saved(NamedTuple):
    """An optimizer's file, its state dict, and the weights and automatic names saved with it."""

    path: Path
    state: dict[str, PyTree]
    weights: dict[str, PyTree]
    table: dict[str, str]
    is_fluid: bool


@whole_version
def _read(path: Path, weights: Path | None) -> _Saved:
    given, path = path, _locate(path)
    if weights is None and given.suffix == ".pdparams" and given.stem != path.stem:
        weights = given
    state = read(path).value
    if isinstance(state, dict) and (nested := [k for k, v in state.items() if _is_nested(k, v)]):
        if len(nested) > 1:
            raise ArgumentError(
                f"{path} holds several optimizers, under {nested}. Save each optimizer's state "
                "dict to a file of its own."
            )
        state = state[nested[0]]
    if not isinstance(state, dict) or not isinstance(state.get(_SCHEDULER, {}), dict):
        raise FormatError(f"{path} is not the state dict of an optimizer. Pass a .pdopt file.")
    return _Saved(path, state, *_weights_beside(path, state, weights), _is_fluid(path, state))


def _locate(path: Path) -> Path:
    if path.is_dir():
        choices = sorted(path.glob("[!.]*.pdopt"))
    elif path.suffix == ".pdparams":
        choices = [path.with_suffix(".pdopt")]
        if path.is_file() and not choices[0].exists():  # one that is not another model's
            others = path.parent.glob("[!.]*.pdopt")
            choices = [other for other in others if not other.with_suffix(".pdparams").exists()]
    else:
        choices = [] if path.exists() else [Path(f"{path}.pdopt")]
    return choices[0] if len(choices) == 1 and choices[0].is_file() else path


def _is_nested(key: object, value: object) -> bool:
    """Whether `value` is an optimizer's state dict, as in `{"model": ..., "optimizer": ...}`."""
    if key == "master_weights" or not isinstance(value, dict):
        return False
    return _SCHEDULER in value or any(as_slot(name, ()) for name in value)


def _weights_beside(
    path: Path, state: dict[str, PyTree], given: Path | None
) -> tuple[dict[str, PyTree], dict[str, str]]:
    """The weights that were saved with the slots, if any, and their automatic names."""
    if given is not None:
        return _named_weights(given)
    if path.suffix != ".pdopt":
        return weights_in(state), {}
    watch(sibling := path.with_suffix(".pdparams"))
    if sibling.is_file():
        return _named_weights(sibling)
    fitting = {}
    for other in sorted(path.parent.glob("[!.]*.pdparams")):
        if other.is_file() and not other.with_suffix(".pdopt").exists():
            try:
                weights, table = _named_weights(other)
            except FormatError:  # it need have nothing to do with this optimizer
                continue
            names = {table.get(name, name): name for name in weights}
            if (owners := _slots(path, state, set(names)).keys()) and owners <= names.keys():
                fitting[other.name] = weights, table
    if len({(*weights, *table.items()) for weights, table in fitting.values()}) > 1:
        raise ArgumentError(
            f"The slots in {path} fit {' and '.join(fitting)}, which name them differently. Say "
            "which was saved with them, as weights=."
        )
    return next(iter(fitting.values()), ({}, {}))


def _named_weights(path: Path) -> tuple[dict[str, PyTree], dict[str, str]]:
    watch(path)
    loaded = read(path)
    if not isinstance(loaded.value, dict):
        return {}, {}
    return weights_in(loaded.value), loaded.automatic_names


def _slots(path: Path, state: Mapping[str, PyTree], weights: set[str]) -> _Slots:
    slots: _Slots = {}
    for name, value in state.items():
        if (slot := as_slot(name, weights)) and slot.kind != MASTER:
            if slot.kind in slots.setdefault(slot.owner, {}):
                raise ArgumentError(
                    f"{path} holds the slots of several optimizers for {slot.owner!r}, such as "
                    f"{name!r}. Save each optimizer's state dict to a file of its own."
                )
            slots[slot.owner][slot.kind] = value
    return slots


def _fields(path: Path, optimizer: object, slots: _Slots) -> dict[str, str]:
    if not isinstance(optimizer, Optimizer):
        raise ArgumentTypeError(
            f"optimizer must come from jf.optimizer, such as Adam(0.001), not be a "
            f"{type(optimizer).__name__}: only those have Paddle's slots."
        )
    amsgrad = {"nu_max": "moment2_max"} if optimizer.arguments.get("amsgrad") else {}
    fields = _FIELDS[optimizer.kind] | amsgrad
    saved = {kind for own in slots.values() for kind in own} - {*_POWERS.values()}
    if saved != {*fields.values()}:
        plain = saved - {"moment2_max"}
        kinds = " or ".join(kind for kind, own in _FIELDS.items() if {*own.values()} == plain)
        raise ArgumentError(
            f"{path} holds the slots {sorted(saved)}, but {optimizer.kind} has "
            f"{sorted(fields.values())}. Pass the optimizer that wrote it: "
            f"{kinds or 'none of jf.optimizer fits'}{', with amsgrad=True' * (plain != saved)}."
        )
    return fields


def _by_key(saved: _Saved, model: Model, slots: _Slots, rename: Rename) -> _Slots:
    """`slots` under the model's keys. Weights without slots keep the layers' order whole."""
    weights, table = saved.weights, saved.table
    if not slots.keys() <= {table.get(name, name) for name in weights}:
        table = {}
        weights = {owner: max(own.values(), key=np.size) for owner, own in slots.items()}
    found = match(model, weights, rename)
    owners = {key: table.get(names[0], names[0]) for key, names in found.names.items()}
    strays = {table.get(name, name) for name in found.unexpected} & slots.keys()
    if problems := [f"unexpected {name!r}" for name in sorted(strays - {*owners.values()})]:
        raise ArgumentError(
            f"The slots in {saved.path} do not fit {model.name}:\n  "
            + "\n  ".join([*found.ambiguities, *problems])
            + "\nKeep the .pdparams beside a .pdopt, or pass rename={saved name: key}."
        )
    return {key: slots[owner] for key, owner in owners.items() if owner in slots}


def _moments(
    path: Path | str,
    optimizer: Optimizer,
    params: PyTree,
    fields: dict[str, str],
    slots: _Slots,
    steps: int,
) -> tuple[optax.OptState, set[str]]:
    """The moments, and the keys for which the file has none."""
    fresh: set[str] = set()

    def fill(place: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        if getattr(place[-1], "name", None) == "count":
            return jnp.asarray(min(steps, _MOST_STEPS), like.dtype)
        field, key = place[-2].name, place[-1].key
        if field == "remainder":
            return jnp.asarray(slots.get(key, {}).get(field, np.zeros(like.shape)), like.dtype)
        slot = fields[field]
        if (value := slots.get(key, {}).get(slot)) is None:
            fresh.add(key)
            start = optimizer.arguments.get("initial_accumulator_value", 0)
            return jnp.full(like.shape, start, like.dtype)
        if np.shape(value) != like.shape:
            raise ArgumentError(
                f"{path} has a {slot} of shape {np.shape(value)} for {key!r}, whose shape is "
                f"{like.shape}. Pass the model that it was saved from."
            )
        array = jnp.asarray(value, like.dtype)
        return -array if slot == "momentum" else array  # optax keeps RMSProp's step with its sign

    moments = jax.tree.map_with_path(fill, jax.eval_shape(optimizer.init, params).moments)
    return moments, fresh


def _is_fluid(path: Path, state: Mapping[str, PyTree]) -> bool:
    """No file names its release, but Fluid saved folders, and pickles of protocol 2."""
    if "last_epoch" in state.get(_SCHEDULER, {}) or "master_weights" in state:
        return False
    return _SCHEDULER in state or _COUNTER in state or path.is_dir() or head(path)[:2] == b"\x80\2"


# The step count and the schedule


def _progress(
    state: Mapping[str, PyTree],
    powers: Mapping[str, float],
    arguments: Mapping[str, PyTree],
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


def _schedule_state(
    state: Mapping[str, PyTree], schedule: float | optax.Schedule, position: int
) -> ScheduleState:
    """The state of `schedule` at `position`, with what a saved plateau schedule remembers."""
    result, saved = ScheduleState.create(schedule, position, own=True), state.get(_SCHEDULER, {})
    rate = _number(saved, "last_lr", "learning_rate")
    if not saved and _COUNTER not in state:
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


def _ticks(state: Mapping[str, PyTree], schedule: object) -> int | None:
    """How often the saved schedule has advanced, if there is one."""
    saved = state.get(_SCHEDULER, {})
    number = _number(saved, "step_num")
    if number is None and (counter := _number(state, _COUNTER)) is not None:
        number = counter + 1
    if number is not None:
        begin, step = getattr(schedule, "begin", 0), getattr(schedule, "step", 1)
        return max(int((number - begin) // (step or 1)), 0)
    if (epoch := _number(saved, "last_epoch", "epoch_num")) is not None:
        return max(int(epoch) - getattr(schedule, "last_epoch", -1) - 1, 0)
    return None


def _number(saved: Mapping[str, PyTree], *names: str) -> float | None:
    values = (saved[name] for name in names if saved.get(name) is not None)
    return next((np.asarray(value).item() for value in values), None)


# The decays that Fluid's early `save_persistables` pickled under `optimizers/`


def load_decays(dirname: PathLike) -> dict[str, ScheduleState]:
    """Each optimizer's decay, by its name, as a state for `current_lr` and `with_schedule`."""
    folder, states = as_path(dirname) / "optimizers", {}
    with reading(folder):
        files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        name = path.relative_to(folder).as_posix()
        if "/." in f"/{name}" or not head(path).startswith(b"\x80"):
            _log.info("Skipped %s, which is hidden or not a pickle.", path)
            continue
        pickled, _ = _pickle.read(path, decays=True)
        try:
            states[name] = ScheduleState.create(_resumed_decay(pickled))
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise FormatError(f"{path} is not one of Fluid's decays: {error!r}.") from None
    return states


def _resumed_decay(pickled: object) -> optax.Schedule:
    """The schedule that goes on from where the pickled one had got to."""
    if not isinstance(pickled, PickledDecay):
        raise TypeError(f"it holds a {type(pickled).__name__}")
    kind, saved = getattr(decay, pickled.kind), dict(pickled.attributes)
    saved |= {"begin": saved["step_num"], "step": saved["step_size"]}
    if kind is decay.LinearLrWarmup:
        # Fluid kept only the slope, and its warm-up did start from 0.
        saved |= {
            "start_lr": 0.0,
            "end_lr": saved["lr_ratio_before_warmup"] * float(saved["warmup_steps"]),
        }
        if isinstance(saved["learning_rate"], PickledDecay):
            saved["learning_rate"] = _resumed_decay(saved["learning_rate"])
    names = (field.name for field in dataclasses.fields(kind) if field.compare)
    return kind(**{name: saved[name] for name in names if name in saved})
