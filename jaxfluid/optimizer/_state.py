"""An optimizer's state: what it belongs to, and handing it to another optimizer."""

import math
from typing import Any, Literal, NamedTuple, TypeGuard

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, PyTreeDef
from jax.typing import ArrayLike
from optax import OptState, Params

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.optimizer._patterns import dotted
from jaxfluid.optimizer._schedule import Constant, LearningRate, as_schedule
from jaxfluid.optimizer._schedule_state import (
    ScheduleState,
    Spec,
    describe,
    from_spec,
    has_function,
    map_schedules,
    only_schedule,
    schedules_in,
    to_spec,
)
from jaxfluid.optimizer._wrappers import AverageState, injections_in, with_average, without_average
from jaxfluid.sharding import is_row_sharded

# For each key that was frozen or unused at first, the steps that its moments have missed.
Thawed = dict[str, jax.Array] | None

# The `learning_rate` of an `Origin` whose optimizer is given its rate as an array, for each step.
INJECTED: Spec = ("Injected", ())

_TAKE_EITHER = (
    "To take the optimizer's, use opt_state = jf.optimizer.with_schedule(opt_state, {given}), "
    "with position= to start further on. To keep the state's, make the optimizer with "
    "learning_rate={saved}, or use jf.optimizer.with_schedule(opt_state, opt_state)."
)


class Origin(flax.struct.PyTreeNode):
    """Which optimizer a state belongs to. All but `thawed` is static, and so known under jit.

    Attributes:
        kind: the optimizer's name, if it is known.
        learning_rate: the optimizer's own rate or schedule. `with_schedule` leaves None, and the
            next training step fills in its optimizer's.
        thawed: for each key that was frozen or unused at first, the steps that it has missed.
    """

    kind: str | None = flax.struct.field(pytree_node=False)
    learning_rate: Spec | None = flax.struct.field(pytree_node=False)
    thawed: Thawed = None


class OptimizerState(NamedTuple):
    """The state of an optimizer: its schedule, the optax state of its rule, and whose it is.

    `origin` is None in a state from a file that does not record it.
    """

    schedule: ScheduleState
    moments: OptState
    origin: Origin | None = None


def current_lr(opt_state: OptState) -> jax.Array:
    """The rate of the next step, a scalar, from an optimizer's or a schedule's state alone.

    Under `optax.inject_hyperparams` it is the injected `learning_rate`. If that is a schedule or
    has another name, the state knows only the rate of the latest step.

    Example:
        >>> sgd = jf.optimizer.SGD(jf.optimizer.lr.PiecewiseDecay([1], [0.5, 0.25]))
        >>> opt_state = sgd.init({"w": jnp.ones(2)})
        >>> float(jf.optimizer.current_lr(opt_state))
        0.5
        >>> _, opt_state = sgd.update({"w": jnp.ones(2)}, opt_state)
        >>> float(jf.optimizer.current_lr(opt_state))
        0.25
    """
    rate = only_schedule(opt_state).rate
    if (injection := _injecting_rate(opt_state)) is not None:
        rate = injection.hyperparams.get("learning_rate", rate)
    return jnp.array(rate)  # a copy, since a step donates the state


def _injecting_rate(opt_state: OptState) -> Any:
    """The state of the `optax.inject_hyperparams` that gives an optimizer its rate, or None."""
    found = (n for n in injections_in(opt_state) if any(map(is_injected, _states_in(n).values())))
    return next(found, None)


def is_injected(state: OptimizerState) -> bool:
    return state.origin is not None and state.origin.learning_rate == INJECTED


def with_schedule(
    opt_state: OptState, schedule: LearningRate | OptState, *, position: int | None = None
) -> OptState:
    """`opt_state` with another schedule, which overrides the optimizer's, and the same moments.

    Args:
        opt_state: the state of one optimizer of `jf.optimizer`, alone or in an optax chain.
        schedule: a number or a schedule; or a saved optimizer or schedule state, which brings its
            own position.
        position: the step at which a new schedule starts; by default 0.

    Example:
        >>> opt_state = jf.optimizer.Adam(0.5).init({"w": jnp.ones(2)})
        >>> steps = jf.optimizer.lr.PiecewiseDecay([100], [0.25, 0.125])
        >>> opt_state = jf.optimizer.with_schedule(opt_state, steps, position=100)
        >>> float(jf.optimizer.current_lr(opt_state))
        0.125
    """
    only_schedule(opt_state)
    if _injecting_rate(opt_state) is not None:
        raise ArgumentError(
            "optax.inject_hyperparams gives this optimizer its rate. Set that instead: "
            "opt_state.hyperparams['learning_rate'] = rate."
        )
    if not schedules_in(schedule):
        new = ScheduleState.create(schedule, position or 0)
    elif position is None:
        new = jax.tree.map(jnp.array, only_schedule(schedule))  # a step will donate it
    else:
        raise ArgumentError("A saved state has its own position. Leave position out.")

    def overridden(node: object) -> object:
        if not _is_state(node):
            return node
        return node._replace(origin=(node.origin or Origin(None, None)).replace(learning_rate=None))

    return jax.tree.map(overridden, map_schedules(lambda _: new, opt_state), is_leaf=_is_state)


def adopt_state(
    optimizer: optax.GradientTransformation,
    opt_state: OptState,
    params: Params,
    *,
    steps: ArrayLike | None = None,
    schedule: Literal["state", "optimizer"] | None = None,
    advice: str = _TAKE_EITHER,
) -> OptState:
    """`opt_state` as `optimizer` will step it, with the moments that its `frozen=` calls for.

    The state of another kind of optimizer is refused. `jf.minimize` and `jf.Trainer` call this, and
    an optimizer's `update` does the same on its own. Stock optax states pass through.

    Args:
        optimizer: an optimizer, or an optax transform that holds some.
        opt_state: the state to go on from.
        params: the parameters, whose shapes and shardings new moments get.
        steps: the steps taken, which tell whether `with_schedule` changed a state without `origin`.
        schedule: whose rate or schedule to take if they differ; by default that is an error.
            The optimizer's goes on from the state's position.
        advice: how that error ends; it may hold `{saved}` and `{given}`.
    """
    if (inner := getattr(optimizer, "averages", None)) is not None:
        moments = adopt_state(
            inner, without_average(opt_state), params, steps=steps, schedule=schedule, advice=advice
        )
        is_kept = isinstance(opt_state, AverageState)
        opt_state = opt_state._replace(inner=moments) if is_kept else moments
        return with_average(opt_state, params, optimizer.frozen)
    nodes, structure = jax.tree.flatten_with_path(opt_state, is_leaf=_is_state)
    states = {path: node for path, node in nodes if _is_state(node)}
    if not states:
        return opt_state
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), params
    )
    templates = _states_in(jax.eval_shape(optimizer.init, shapes))
    if templates.keys() != states.keys():
        raise another_optimizer("this one, which chains or wraps other transforms")
    # Only an optimizer that stands alone shows its schedule's functions, and steps every time.
    own = getattr(optimizer, "arguments", {}).get("learning_rate")
    steps = steps if own is not None else None
    fresh: dict[KeyPath, OptimizerState] = {}

    def adopt(path: KeyPath, state: OptimizerState) -> OptimizerState:
        template = templates[path]
        assert template.origin is not None and template.origin.learning_rate is not None
        kind, given = template.origin.kind, template.origin.learning_rate
        check_kind(state, kind, str(kind))
        if given == INJECTED and own is not None and state.origin and state.origin.learning_rate:
            given = given if is_injected(state) else to_spec(as_schedule(own))
        if schedule is None and given != INJECTED:
            check_schedule(state, given, steps, advice)
        if _structure(state) != _structure(template):
            fresh.update(fresh or _states_in(optimizer.init(params)))
            state = refit(state, fresh[path], str(kind))
        # An enclosing loop may need to keep the structure, and an injected rate is not compared.
        if is_traced(state) or given == INJECTED:
            return state
        if schedule == "optimizer" and (
            _saved_rate(state, given) or _has_other_function(state.schedule, own)
        ):
            rate = from_spec(given, None if own is None else as_schedule(own))
            restarted = ScheduleState.create(rate, int(state.schedule.count), own=True)
            state = state._replace(schedule=restarted)
        elif _has_other_function(state.schedule, own):
            raise ArgumentError(
                f"The optimizer's schedule, {own!r}, does not give the state's rate of "
                f"{float(state.schedule.rate):g} at step {int(state.schedule.count)}, so it holds "
                "another function. "
                + advice.format(saved="<the function it was saved with>", given="<the function>")
            )
        thawed = state.origin.thawed if state.origin else None
        for key in (template.origin.thawed or {}).keys() - (thawed or {}).keys():  # `skip_unused`
            thawed = {**(thawed or {}), key: jnp.zeros((), jnp.int32)}
        return state._replace(origin=Origin(kind, given, thawed))

    return jax.tree.unflatten(structure, [adopt(at, n) if _is_state(n) else n for at, n in nodes])


def another_optimizer(name: str, kind: str | None = None) -> ArgumentError:
    whose = f"It belongs to {kind}: go on with that, or" if kind else "Go on with that one, or"
    return ArgumentError(
        f"This state is from another optimizer than {name}. {whose} make a new state with "
        "jf.TrainState.create, or with this optimizer's init."
    )


def check_kind(state: OptimizerState, kind: str | None, name: str) -> None:
    if state.origin is not None and state.origin.kind not in (None, kind):
        raise another_optimizer(name, state.origin.kind)


def check_schedule(
    state: OptimizerState, given: Spec, steps: ArrayLike | None = None, advice: str = _TAKE_EITHER
) -> None:
    """Refuses a state whose schedule is not the optimizer's, unless `with_schedule` set it."""
    if state.origin is not None and state.origin.learning_rate in (None, given):
        return
    saved = _saved_rate(state, given)
    if saved is None or (state.origin is None and _looks_overridden(state, steps)):
        return
    names = {"saved": describe(saved), "given": describe(given)}
    raise ArgumentError(
        f"The optimizer's learning_rate is {names['given']}, but the state's is {names['saved']}. "
        + advice.format(**names)
    )


def refit(state: OptimizerState, fresh: OptimizerState, name: str) -> OptimizerState:
    """`state` with moments for the parameters that `fresh` has them for; its own where it can."""
    missed = dict((state.origin and state.origin.thawed) or {})
    count = _count(state)

    def choose(path: KeyPath, new: PyTree, old: PyTree) -> PyTree:
        if new is None:
            missed.pop(dotted(path[2:]), None)
        elif old is None and count is not None:
            missed[dotted(path[2:])] = jnp.array(count)  # below the chain's index and the field
        return old if old is not None and new is not None else new

    try:
        moments = jax.tree.map_with_path(
            choose, fresh.moments, state.moments, is_leaf=lambda n: n is None or is_row_sharded(n)
        )
    except ValueError as error:
        raise another_optimizer(f"{name}, or for other parameters") from error
    origin = state.origin or Origin(None, None)
    return OptimizerState(state.schedule, moments, origin.replace(thawed=missed or None))


def _saved_rate(state: OptimizerState, given: Spec) -> Spec | None:
    """The state's rate or schedule if it is known not to be `given`."""
    saved = state.schedule.spec
    if saved is None and not is_traced(state):
        saved = to_spec(Constant(float(f"{float(state.schedule.rate):.7g}")))
    elif saved is None and state.origin is not None:
        saved = state.origin.learning_rate
    return None if saved is None or _alike(saved, given) else saved


def _alike(one: object, other: object) -> bool:
    """Whether two specs are equal, but for the rounding of float32 and which function they hold."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        functions = one[:1] == other[:1] == ("function",)
        return functions or (len(one) == len(other) and all(map(_alike, one, other)))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)


def _has_other_function(state: ScheduleState, own: LearningRate | None) -> bool:
    """Whether the function that the optimizer supplies to `state` gives another rate than it."""
    if own is None or state.spec is None or not has_function(state.spec):
        return False
    schedule = from_spec(state.spec, as_schedule(own))
    return not math.isclose(schedule(state.count), state.rate, rel_tol=1e-4, abs_tol=1e-12)


def _looks_overridden(state: OptimizerState, steps: ArrayLike | None) -> bool:
    """Whether `with_schedule`, which restarts the position, may have set a state without origin."""
    if is_traced(state):
        return True
    steps = _count(state) if steps is None else steps
    position = int(state.schedule.count)
    return position == 0 or (steps is not None and bool(position != steps))


def _count(state: OptimizerState) -> jax.Array | None:
    """The steps by which the moments' bias is corrected, if it is."""
    first = state.moments[0]
    is_adam = isinstance(first, optax.ScaleByAdamState | optax.ScaleByAmsgradState)
    return first.count if is_adam else None


def _structure(state: OptimizerState) -> PyTreeDef:
    return jax.tree.structure(state.moments, is_row_sharded)


def _states_in(tree: OptState) -> dict[KeyPath, OptimizerState]:
    return {path: n for path, n in jax.tree.leaves_with_path(tree, _is_state) if _is_state(n)}


def is_traced(state: OptimizerState) -> bool:
    return isinstance(state.schedule.rate, jax.core.Tracer | jax.ShapeDtypeStruct)


def _is_state(node: object) -> TypeGuard[OptimizerState]:
    return isinstance(node, OptimizerState)
