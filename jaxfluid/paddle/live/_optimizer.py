"""A live Paddle optimizer as one of `jf.optimizer`, with the state in which that goes on."""

import functools
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import optimizer as opt
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.paddle.formats import as_slot, state_from_slots
from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._scheduler import as_schedule, position_of
from jaxfluid.paddle.live._state import check_layer, dtype_of, tensors_of, to_numpy
from jaxfluid.paddle.live._stock import stock_class

_BETAS = ("beta1", "beta2", "epsilon")
# For each optimizer, the arguments that a group may set, and those that it may not.
_ARGUMENTS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "SGD": ((), ()),
    "Momentum": (("momentum", "use_nesterov"), ()),
    "Adam": ((*_BETAS, "lazy_mode"), ("amsgrad",)),
    "AdamW": ((*_BETAS, "lazy_mode"), ("amsgrad",)),
    "Adamax": (_BETAS, ()),
    "Lamb": (_BETAS, ("always_adapt",)),
    "Adagrad": (("epsilon", "initial_accumulator_value"), ()),
    "RMSProp": (("rho", "epsilon", "momentum", "centered"), ()),
    "Adadelta": (("epsilon", "rho"), ()),
}
_CLIPS = {
    "ClipGradByValue": ("max", "min"),
    "ClipGradByNorm": ("clip_norm",),
    "ClipGradByGlobalNorm": ("clip_norm",),
}
_Group = Mapping[str, Any]


def from_optimizer(
    optimizer: Any, layer: Any, *, steps_per_epoch: int | None = None
) -> tuple[opt.Optimizer, opt.OptimizerState]:
    """The optimizer and the state that take a Paddle 3 optimizer's next steps.

    Paddle's objects are left as they were. What cannot be matched is an error.

    Args:
        optimizer: A `paddle.optimizer.Optimizer`, before its first step or after any.
        layer: The `paddle.nn.Layer` that it trains. Parameters that it does not hold are frozen.
        steps_per_epoch: How many optimizer steps your loop takes for each `scheduler.step()`; by
            default one.

    Returns:
        `(optimizer, opt_state)`, for the `params` that `from_layer` gives.
    """
    check_layer(layer)
    kind = _class_of(optimizer, _paddle.module().optimizer, _ARGUMENTS, "optimizer")
    trained = {id(tensor) for tensor in layer.parameters() if not tensor.stop_gradient}
    tensors = {key: tensor for key, tensor in tensors_of(layer).items() if id(tensor) in trained}
    groups = _paddle.parameter_groups(optimizer)
    held = _group_of_each_key(groups, tensors)
    slots = _slots(optimizer, {key: tensors[key] for key in held})

    arguments = _rule_arguments(kind, optimizer, groups, held)
    arguments |= _own_settings(
        kind, optimizer, {k: (tensors[k], groups[i]) for k, i in held.items()}
    )
    # Paddle clips each group apart from the others.
    clips = {k: i if getattr(tensors[k], "need_clip", True) else None for k, i in held.items()}
    arguments["grad_clip"] = _grad_clip(groups, clips)
    arguments["frozen"] = [key for key in tensors if key not in held] or None
    # Paddle passes over a parameter until it has had a gradient, where JAX has zeros.
    used = {key for key in held if key in slots or _paddle.has_gradient(tensors[key])}
    arguments["skip_unused"] = ([key for key in held if key not in used] or None) if used else True
    is_narrow = any(dtype_of(tensors[key]).itemsize < 4 for key in held)
    if is_narrow and _paddle.setting(optimizer, "multi_precision"):
        arguments["multi_precision"] = True
    if tables := [part.weight for part in layer.sublayers(True) if _paddle.is_sparse_table(part)]:
        arguments["paddle_sparse"] = "cpu" if tables[0].place.is_cpu_place() else "gpu"

    scheduler = _paddle.setting(optimizer, "learning_rate")
    rate = as_schedule(scheduler) if callable(scheduler) else scheduler
    memory = {}
    if isinstance(rate, opt.lr.ReduceOnPlateau):
        memory = {k: None if v is None else float(v) for k, v in scheduler.state_dict().items()}
    if isinstance(rate, opt.Schedule) and steps_per_epoch not in (None, 1):
        rate = rate.per_epoch(steps_per_epoch)
    result = getattr(opt, kind)(rate, **{k: v for k, v in arguments.items() if v is not None})
    # Without master weights too, Paddle keeps Adam's moments in float32 at least.
    widens = "beta1" in arguments and "multi_precision" not in arguments
    params = {key: _like(tensor, widens) for key, tensor in tensors.items()}
    position = functools.partial(_position, scheduler, 1 if memory else steps_per_epoch)
    return result, state_from_slots(result, params, slots, memory, position)


def _like(tensor: Any, widens: bool) -> jax.ShapeDtypeStruct:
    dtype = jnp.promote_types(dtype_of(tensor), jnp.float32) if widens else dtype_of(tensor)
    return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(dtype))


def _class_of(instance: object, package: object, names: Any, role: str) -> str:
    name, replaced = stock_class(instance, package, names)
    if not name:
        raise ArgumentTypeError(
            f"The {role} must be one of Paddle's {', '.join(names)}, not a "
            f"{type(instance).__module__}.{type(instance).__name__}."
        )
    if replaced:
        raise ArgumentError(
            f"The {role} {type(instance).__name__} replaces {name}'s method {replaced}, so its "
            f"steps are unknown. Use Paddle's own {name}, or make the optimizer with jf.optimizer."
        )
    return name


def _group_of_each_key(groups: list[_Group], tensors: Mapping[str, Any]) -> dict[str, int]:
    keys, held = {id(tensor): key for key, tensor in tensors.items()}, {}
    for index, group in enumerate(groups):
        for tensor in (tensor for tensor in group["params"] if not tensor.stop_gradient):
            if id(tensor) not in keys:
                raise ArgumentError(
                    f"The optimizer trains {tensor.name}, of shape {list(tensor.shape)}, which is "
                    "not in the layer. Pass a layer that holds all of its parameters."
                )
            if (key := keys[id(tensor)]) in held:
                raise ArgumentError(
                    f"The optimizer holds {key!r} twice, so Paddle steps it twice. List it once."
                )
            held[key] = index
    if not held:
        raise ArgumentError("The optimizer trains no parameter: all have stop_gradient set.")
    return held


def _number(value: Any, name: str) -> Any:
    if not isinstance(value, Real | np.bool_):
        raise ArgumentError(
            f"{name} is a {type(value).__name__}, which may change from step to step. Give Paddle "
            "a number."
        )
    return value


def _rule_arguments(
    kind: str, optimizer: Any, groups: list[_Group], held: Mapping[str, int]
) -> dict[str, Any]:
    """The arguments of the first group, and as `groups` how the others differ."""
    by_group, shared = _ARGUMENTS[kind]
    if any(group.get("rescale_grad", 1) != 1 for group in groups):
        raise ArgumentError(
            "Momentum's rescale_grad is not supported. Leave it at 1, and scale the loss instead."
        )
    own = [{name: _number(group[name], name) for name in by_group} for group in groups]
    changes = {
        key: tuple((name, value) for name, value in own[index].items() if value != own[0][name])
        for key, index in held.items()
    }
    differing = {keys: dict(items) for items, keys in _keys_by_value(changes).items() if items}
    rest = {name: bool(_paddle.setting(optimizer, name)) for name in shared}
    return own[0] | rest | {"groups": differing or None}


def _own_settings(
    kind: str, optimizer: Any, held: Mapping[str, tuple[Any, _Group]]
) -> dict[str, Any]:
    """Each parameter's rate, its regulariser and the decay that is part of the rule."""
    ratios, penalties, decays = {}, {}, {}
    lr_ratio = _paddle.setting(optimizer, "lr_ratio")
    applies = _paddle.setting(optimizer, "apply_decay_param_fun")
    for key, (tensor, group) in held.items():
        ratios[key] = _number(_paddle.own_rate(tensor), f"The learning_rate of {key!r}")
        ratios[key] *= float(lr_ratio(tensor)) if lr_ratio else 1
        penalties[key] = _penalty(key, _paddle.regularizers(optimizer, group, tensor))
        if kind == "AdamW":
            decay = _number(group["weight_decay"], "weight_decay")
            decays[key] = decay if applies is None or applies(tensor.name) else 0.0
        elif kind == "Lamb":
            excludes = group["exclude_from_weight_decay_fn"]
            decays[key] = 0.0 if excludes and excludes(tensor) else group["lamb_weight_decay"]
    found = {"lr_ratio": _by_pattern(ratios) if set(ratios.values()) != {1} else None}
    if not decays:
        return found | {"weight_decay": _by_pattern(penalties)}
    name = "weight_decay" if kind == "AdamW" else "lamb_weight_decay"
    return found | {name: _by_pattern(decays), "regularizer": _by_pattern(penalties)}


def _penalty(key: str, regularizers: list[Any]) -> opt.L1Decay | opt.L2Decay | None:
    found = []
    for regularizer in regularizers:
        package, role = _paddle.module().regularizer, f"regularizer of {key!r}"
        name = _class_of(regularizer, package, ("L1Decay", "L2Decay"), role)
        found.append(getattr(opt, name)(_paddle.coefficient(regularizer)))
    found = [penalty for penalty in found if penalty.coeff] or found[:1]
    if len(found) > 1:
        raise ArgumentError(
            f"{key!r} gets both the optimizer's weight_decay and its group's. Set only one."
        )
    return found[0] if found else None


def _grad_clip(groups: list[_Group], clips: Mapping[str, int | None]) -> Any:
    """The argument `grad_clip`, given the group with which each key is clipped."""
    entries = {}
    for index, keys in _keys_by_value(clips).items():
        if index is not None and (clip := groups[index]["grad_clip"]) is not None:
            name = _class_of(clip, _paddle.module().nn, _CLIPS, "grad_clip")
            entries[keys] = getattr(opt, name)(*(getattr(clip, field) for field in _CLIPS[name]))
    return entries.get(tuple(clips), entries or None)


def _keys_by_value(values: Mapping[str, Any]) -> dict[Any, tuple[str, ...]]:
    found: dict[Any, list[str]] = {}
    for key, value in values.items():
        found.setdefault(value, []).append(key)
    return {value: tuple(keys) for value, keys in found.items()}


def _by_pattern(values: Mapping[str, Any]) -> Any:
    """The value that all keys share, or else a dict in which the commonest one is for "*"."""
    *rare, (usual, _) = sorted(_keys_by_value(values).items(), key=lambda item: len(item[1]))
    return {keys: value for value, keys in rare} | {"*": usual} if rare else usual


def _slots(optimizer: Any, tensors: Mapping[str, Any]) -> dict[str, dict[str, np.ndarray]]:
    """The slots of each parameter that has any."""

    def host(value: Any) -> np.ndarray:
        return to_numpy(value) if _paddle.is_tensor(value) else np.asarray(value)

    names = {tensor.name for tensor in tensors.values()}
    pending: dict[str, dict[str, Any]] = {}
    for name, value in _paddle.pending_accumulators(optimizer).items():
        if slot := as_slot(name, names):
            pending.setdefault(slot.owner, {})[slot.kind] = value
    slots = {}
    for key, tensor in tensors.items():
        own = _paddle.accumulators(optimizer, tensor) or pending.get(tensor.name, {})
        own = {kind: host(value) for kind, value in own.items()}
        if (master := _paddle.master_weight(optimizer, tensor)) is not None:
            own["remainder"] = host(master) - to_numpy(tensor).astype(np.float32)
        if own:
            slots[key] = own
    if pending and not slots:
        raise ArgumentError(
            f"The optimizer was given the state of other parameters, such as {min(pending)}, so "
            "Paddle's next step would fail. Read that file with jf.paddle.load_optimizer."
        )
    return slots


def _position(scheduler: Any, steps_per_epoch: int | None, steps: int | None) -> int:
    """The schedule's position in optimizer steps, of which `steps` were taken if that is known."""
    if not callable(scheduler):
        return steps or 0
    ticks, period = position_of(scheduler), steps_per_epoch or 1
    if steps_per_epoch is None and steps is not None and steps > ticks + 1:
        warnings.warn(
            f"The optimizer has taken {steps} steps and its scheduler {ticks}, but here the "
            "schedule advances with every step. If yours advances once an epoch, pass "
            "steps_per_epoch; otherwise pass steps_per_epoch=1.",
            JaxfluidWarning,
            stacklevel=4,
        )
    return steps if steps is not None and steps // period == ticks else ticks * period
