"""One step of an optimizer: clip, penalise and apply the rule, as each parameter's settings say."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation, OptState, Params, Updates

from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.optimizer._checks import checked
from jaxfluid.optimizer._lazy import UpdateResult, update_rows
from jaxfluid.optimizer._moments import Outline, with_master_weights
from jaxfluid.optimizer._options import Clipper, as_penalty
from jaxfluid.optimizer._patterns import Picker, Table, keys_of, map_keys, only
from jaxfluid.optimizer._state import (
    Thawed,
)
from jaxfluid.sparse import densify, is_selected_rows

# The optax transform for one learning rate, a scalar array or a float.
Rule = Callable[[Any], GradientTransformation]

# The arguments that decide what a state holds or starts from, and so hold for all parameters.
_NOT_IN_GROUPS = {"amsgrad", "centered", "initial_accumulator_value"}
# The optimizers that Paddle steps by row, if the gradient has no penalty.
_BY_ROWS_IN_PADDLE = {"SGD", "Adagrad", "Adam", "AdamW"}

_Reached = Mapping[str, bool | jax.Array]


class _Group(NamedTuple):
    rule: Rule
    arguments: Mapping[str, Any]


class Stepper:
    """One step of the parameters that are not frozen, each with its own settings."""

    def __init__(
        self,
        maker: Callable[..., Any],
        rule: Rule,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        why_dense: str,
        own_decay: Table | None,
    ) -> None:
        self._maker, self._kind, self._own = maker, maker.__name__, _Group(rule, arguments)
        self._why_dense, self._warned = why_dense, False
        self._has_masters = bool(options.get("multi_precision"))
        self._device = options.get("paddle_sparse")
        if self._device not in (None, "cpu", "gpu"):
            raise ArgumentError(f'paddle_sparse must be "cpu" or "gpu", got {self._device!r}.')
        self._clipper = Clipper(options.get("grad_clip"))
        name = "regularizer" if own_decay else "weight_decay"
        self._penalties = Table(name, options.get(name), None, functools.partial(as_penalty, name))
        self._ratios = Table("lr_ratio", options.get("lr_ratio"), None, self._as_ratio)
        self.groups = Table("groups", options.get("groups") or {}, {}, self._as_group)
        self.all_wait = options.get("skip_unused") is True
        self.waits = Picker("skip_unused", "*" if self.all_wait else options.get("skip_unused"))
        self.patterns: list[Table | Picker] = [self._clipper, self._penalties, self._ratios]
        self.patterns += [self.groups, self.waits, *([own_decay] if own_decay else [])]
        self.reads_params = bool(own_decay or self._has_masters or any(self._penalties.values))

    def _as_ratio(self, ratio: Any) -> Callable[[str], float]:
        if callable(ratio):
            return lambda key: checked(f"{self._kind}, for {key!r}", "lr_ratio", ratio(key))
        number = 1 if ratio is None else checked(self._kind, "lr_ratio", ratio)
        return lambda _: number

    def _as_group(self, changes: object) -> _Group:
        if not isinstance(changes, Mapping):
            raise ArgumentTypeError(
                f"groups must be like {{'head': {{'epsilon': 1e-6}}}}, but it holds {changes!r}."
            )
        if not changes:
            return self._own
        known = [k for k in self._own.arguments if k not in _NOT_IN_GROUPS and "_decay" not in k]
        if unknown := changes.keys() - set(known):
            raise ArgumentError(
                f"{self._kind} cannot set {min(unknown)!r} for a group, only "
                f"{', '.join(known) or 'nothing'}. lr_ratio, grad_clip and the weight decay take a "
                "dict by pattern themselves."
            )
        arguments = {**self._own.arguments, **changes}
        rule = self._maker(0.0, **arguments)._rule
        if Outline(rule(0.0)).structure != Outline(self._own.rule(0.0)).structure:
            raise ArgumentError(f"{self._kind}'s momentum must be 0 in all groups or in none.")
        return _Group(rule, arguments)

    def rule(self, rate: Any, group: _Group | None = None) -> GradientTransformation:
        rule = (group or self._own).rule(rate)
        return with_master_weights(rule) if self._has_masters else rule

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.rule(0.0))

    def step(
        self,
        grads: Updates,
        moments: OptState,
        params: Params,
        rate: jax.Array,
        thawed: Thawed,
        reached: _Reached | None,
    ) -> tuple[Updates, OptState, Thawed]:
        """`reached` says whether each gradient is a real one, even if it is 0."""
        missed = dict(thawed or {})
        if self._device == "cpu" and self._kind == "Adam":
            # That kernel advances the powers of beta before it reads them.
            for key, grad in _items(grads).items():
                if is_selected_rows(grad) and not self._penalties(key):
                    missed[key] = missed.get(key, jnp.int32(0)) - 1
        grads = map_keys(self._in_needed_form, grads)
        update = functools.partial(self._update, rate, missed)
        transform = GradientTransformation(self.rule(rate).init, update)
        updates, new = update_rows(transform, grads, moments, params)
        reached = reached if self.all_wait else None
        if not (idle := self._idle(grads, moments, reached, thawed)):
            return updates, new, thawed

        def hold(key: str, after: Any, before: Any = -0.0) -> Any:
            if isinstance(idle.get(key, False), bool):  # a sparse gradient moves only its rows
                return after
            return jnp.where(idle[key], before, after)

        new = self.outline.map(functools.partial(map_keys, hold), [new, moments])
        if thawed and not self.outline.trees(moments):  # SGD keeps a 1 for what has been reached
            thawed = {key: 1 - jnp.int32(idle.get(key, False)) for key in thawed}
        elif reached is not None or not self.all_wait:  # or else a 0 may be a step that counts
            thawed = thawed and {key: count + idle.get(key, 0) for key, count in thawed.items()}
        return map_keys(hold, updates), new, thawed

    def _in_needed_form(self, key: str, grad: Updates) -> Updates:
        if not is_selected_rows(grad):
            return grad
        if self._device and (self._kind not in _BY_ROWS_IN_PADDLE or self._penalties(key)):
            return densify(grad)
        if self._why_dense and not self._warned:
            message = f"{self._kind} makes sparse gradients dense, because {self._why_dense}."
            warnings.warn(message, JaxfluidWarning, stacklevel=2)
            self._warned = True
        by_rows = self.groups(key).arguments.get("lazy_mode", True) and not self._why_dense
        return grad if by_rows else densify(grad)

    def _update(
        self, rate: jax.Array, missed: Thawed, grads: Updates, moments: OptState, params: Params
    ) -> UpdateResult:
        grads = self._clipper.apply(grads)
        if any(self._penalties.values):
            grads = map_keys(self._penalised, grads, params)
        settings = {key: (self._ratios(key)(key), self.groups.entry(key)) for key in keys_of(grads)}
        distinct = list(dict.fromkeys(settings.values())) or [(1, -1)]

        def update_part(setting: tuple[float, int]) -> UpdateResult:
            part = functools.partial(only, lambda key: settings[key] == setting)
            ratio, group = setting
            rule = self.rule(rate if ratio == 1 else rate * ratio, self.groups.values[group])
            own = self.outline.map(part, [moments])
            return optax.with_extra_args_support(rule).update(
                part(grads), own, part(params), thawed=missed
            )

        def merge(*parts: Updates) -> Updates:
            return map_keys(lambda key, _, *own: own[distinct.index(settings[key])], grads, *parts)

        updates, states = zip(*map(update_part, distinct), strict=True)
        return merge(*updates), self.outline.map(merge, states)

    def _penalised(self, key: str, grad: Updates, param: Params) -> Updates:
        penalty = self._penalties(key)
        return jax.tree.map(lambda g, p: g + penalty(p), grad, param) if penalty else grad

    def _idle(
        self, grads: Updates, moments: OptState, reached: _Reached | None, thawed: Thawed
    ) -> dict[str, Any]:
        """For each key of `skip_unused`, whether no gradient has reached it, this one included."""
        start = self._own.arguments.get("initial_accumulator_value", 0)
        trees, idle = list(map(_items, self.outline.trees(moments))), dict[str, Any]()
        for key, grad in _items(only(self.waits, grads)).items():
            if is_selected_rows(grad):
                idle[key] = grad.values.size == 0
            elif (flag := jnp.any(grad != 0) if reached is None else reached[key]) is not True:
                tests = [jnp.logical_not(flag), *(jnp.all(tree[key] == start) for tree in trees)]
                tests += [thawed[key] == 0] if thawed and key in thawed and not trees else []
                idle[key] = jnp.all(jnp.stack(tests))
        return idle


def _items(tree: Updates) -> dict[str, Any]:
    """What `tree` has for each key."""
    found: dict[str, Any] = {}
    map_keys(found.__setitem__, tree)
    return found
