"""Paddle's optimizer slots as the optax state of the matching optimizer."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfluid._atomic import PathLike
from jaxfluid._files import as_path, head, watch, whole_version
from jaxfluid.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    JaxfluidError,
    JaxfluidWarning,
    NotFoundError,
)
from jaxfluid.nn import as_model, model_of
from jaxfluid.optimizer import Optimizer, OptimizerState, ScheduleState
from jaxfluid.paddle.formats._load import read
from jaxfluid.paddle.formats._matching import MASTER, Rename, as_slot, match, weights_in
from jaxfluid.paddle.formats._progress import COUNTER, SCHEDULER, progress, schedule_state

Slots = dict[str, dict[str, Any]]  # by parameter, then by Paddle's name for the slot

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


def load_optimizer(
    path: PathLike, optimizer: Any, model: Any, *, rename: Rename = None, warm_start: bool = False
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
    """
    model = model_of(model).module
    params = as_model(model).variables.params
    path, state, weights, table, is_fluid = _read(as_path(path))
    slots = _slots(path, state, {*weights, *table.values(), *params})
    if not slots and getattr(optimizer, "kind", None) != "SGD":
        raise NotFoundError(
            f"{path} holds no optimizer slots. It has only weights, is SGD's, or was saved before "
            "the first step. Start from optimizer.init(params)."
        )
    fields = _fields(path, optimizer, slots)
    if as_model(model).variables.open_prefixes:
        raise ArgumentError(
            f"{type(model).__name__} has stock linen modules, whose parameters are unknown until "
            "it is called. Build it from jaxfluid.nn's layers to load Paddle's slots."
        )
    slots = _by_key(path, model, slots, weights, table, rename)
    try:
        powers = {
            beta: min(np.asarray(own[slot]).item() for own in slots.values() if slot in own)
            for beta, slot in _POWERS.items()
            if beta in optimizer.arguments and any(slot in own for own in slots.values())
        }
        steps, position = progress(state, powers, optimizer.arguments, warm_start)
        rate = optimizer.arguments["learning_rate"]
        if warm_start:
            schedule = ScheduleState.create(rate, own=True)
        else:
            schedule = schedule_state(state, rate, position)
    except JaxfluidError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} has a damaged step count or schedule: {error}.") from None
    modern_adam = optimizer.kind == "Adam" and not optimizer.arguments["fluid_epsilon"]
    if modern_adam and not warm_start and is_fluid:
        warnings.warn(
            f"{path} looks like Paddle 1.x's, whose Adam adds epsilon before the bias correction. "
            "To continue with the same steps, pass Adam(..., fluid_epsilon=True).",
            JaxfluidWarning,
            stacklevel=2,
        )
    moments, fresh = _moments(path, optimizer, params, fields, slots, steps)
    origin = jax.eval_shape(optimizer.init, params).origin
    if fresh and "beta1" in optimizer.arguments:  # whose bias correction starts afresh too
        origin = origin.replace(thawed={key: jnp.array(moments[0].count) for key in fresh})
    return OptimizerState(schedule, moments, origin)


class _Saved(NamedTuple):
    """An optimizer's file, its state dict, and the weights and automatic names saved with it."""

    path: Path
    state: dict[str, Any]
    weights: dict[str, Any]
    table: dict[str, str]
    is_fluid: bool


@whole_version
def _read(path: Path) -> _Saved:
    path = _locate(path)
    state = read(path).value
    if isinstance(state, dict) and (nested := [k for k, v in state.items() if _is_nested(k, v)]):
        if len(nested) > 1:
            raise ArgumentError(
                f"{path} holds several optimizers, under {nested}. Save each optimizer's state "
                "dict to a file of its own."
            )
        state = state[nested[0]]
    if not isinstance(state, dict) or not isinstance(state.get(SCHEDULER, {}), dict):
        raise FormatError(f"{path} is not the state dict of an optimizer. Pass a .pdopt file.")
    return _Saved(path, state, *_weights_beside(path, state), _is_fluid(path, state))


def _locate(path: Path) -> Path:
    if path.is_dir():
        choices = sorted(path.glob("[!.]*.pdopt"))
    elif path.suffix == ".pdparams":
        choices = [path.with_suffix(".pdopt")]
    else:
        choices = [] if path.exists() else [Path(f"{path}.pdopt")]
    return choices[0] if len(choices) == 1 and choices[0].is_file() else path


def _is_nested(key: Any, value: Any) -> bool:
    """Whether `value` is an optimizer's state dict, as in `{"model": ..., "optimizer": ...}`."""
    if key == "master_weights" or not isinstance(value, dict):
        return False
    return SCHEDULER in value or any(as_slot(name, ()) for name in value)


def _weights_beside(path: Path, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The weights that were saved with the slots, if any, and their automatic names."""
    if path.suffix == ".pdopt":
        watch(sibling := path.with_suffix(".pdparams"))
        if sibling.is_file():
            loaded = read(sibling)
            if isinstance(loaded.value, dict):
                return weights_in(loaded.value), loaded.automatic_names
        return {}, {}
    return weights_in(state), {}


def _slots(path: Path, state: Mapping[str, Any], weights: set[str]) -> Slots:
    slots: Slots = {}
    for name, value in state.items():
        if (slot := as_slot(name, weights)) and slot.kind != MASTER:
            if slot.kind in slots.setdefault(slot.owner, {}):
                raise ArgumentError(
                    f"{path} holds the slots of several optimizers for {slot.owner!r}, such as "
                    f"{name!r}. Save each optimizer's state dict to a file of its own."
                )
            slots[slot.owner][slot.kind] = value
    return slots


def _fields(path: Path, optimizer: Any, slots: Slots) -> dict[str, str]:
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


def _by_key(
    path: Path,
    model: Any,
    slots: Slots,
    weights: dict[str, Any],
    table: dict[str, str],
    rename: Rename,
) -> Slots:
    """`slots` under the model's keys. Weights without slots keep the layers' order whole."""
    if not slots.keys() <= {table.get(name, name) for name in weights}:
        table = {}
        weights = {owner: max(own.values(), key=np.size) for owner, own in slots.items()}
    found = match(model, weights, rename)
    owners = {key: table.get(names[0], names[0]) for key, names in found.names.items()}
    strays = {table.get(name, name) for name in found.unexpected} & slots.keys()
    problems = [f"unexpected {name!r}" for name in sorted(strays - {*owners.values()})]
    if problems:
        raise ArgumentError(
            f"The slots in {path} do not fit {type(model).__name__}:\n  "
            + "\n  ".join([*found.ambiguities, *problems])
            + "\nKeep the .pdparams beside a .pdopt, or pass rename={saved name: key}."
        )
    return {key: slots[owner] for key, owner in owners.items() if owner in slots}


def _moments(
    path: Path, optimizer: Optimizer, params: Any, fields: dict[str, str], slots: Slots, steps: int
) -> tuple[optax.OptState, set[str]]:
    """The moments, and the keys for which the file has none."""
    fresh: set[str] = set()

    def fill(place: Any, like: Any) -> jax.Array:
        if getattr(place[-1], "name", None) == "count":
            return jnp.asarray(min(steps, np.iinfo(np.int32).max), like.dtype)
        slot, key = fields[place[-2].name], place[-1].key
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
    if fresh:
        warnings.warn(
            f"{path} has no slots for {sorted(fresh)}, so their moments start afresh. If they "
            "were frozen in Paddle, name them in the optimizer's frozen=.",
            JaxfluidWarning,
            stacklevel=3,
        )
    return moments, fresh


def _is_fluid(path: Path, state: Mapping[str, Any]) -> bool:
    """No file names its release, but Fluid saved folders, and pickles of protocol 2."""
    if "last_epoch" in state.get(SCHEDULER, {}) or "master_weights" in state:
        return False
    return SCHEDULER in state or COUNTER in state or path.is_dir() or head(path)[:2] == b"\x80\2"
