"""Running an element-wise optax transform on only the rows that a sparse gradient names.

Whether a user's transform allows that is read from its jaxpr, and nothing is compiled: it is traced
with tables of a telltale height, and each value is marked with what it was computed from.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from jax.tree_util import KeyPath
from optax import GradientTransformation, OptState, Params, Updates

from jaxfluid._jaxprs import interpret
from jaxfluid.errors import ArgumentError, JaxfluidError
from jaxfluid.functional import stored, take_rows
from jaxfluid.optimizer._state import adopt_state
from jaxfluid.sparse import SelectedRows, is_selected_rows, set_rows

UpdateResult = tuple[Updates, OptState]

# A moment's own mark is its index in the state, and (_SWITCH, index) once a switch has acted on it.
_Marks = frozenset[str | int | tuple[str, int]]
_GRADIENT, _WEIGHTS = "a gradient", "a table's weights"
_EVERY_ROW = "need not be zero in the rows that a batch lacks"
_COUNTER, _SWITCH = "a scalar of the state", "a test of such a scalar"

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "rem"}
_MOVES_ZERO = {"exp", "exp2", "log", "cos", "cosh", "logistic", "rsqrt"}
_SUMS = {"reduce_sum", "reduce_max", "reduce_min", "dot_general"}
_ROW_WISE = {
    *_COMPARISONS,
    *_MOVES_ZERO,
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "cbrt", "log1p", "expm1", "erf"),
    *("sin", "tan", "sinh", "tanh", "atan", "atan2", "asinh", "floor", "ceil", "round"),
    *("and", "or", "xor", "not", "is_finite", "select_n", "real", "imag", "conj", "complex"),
    *("convert_element_type", "reduce_precision", "copy", "stop_gradient", "sharding_constraint"),
    *("broadcast_in_dim", "reshape", "squeeze", "reduce_and", "reduce_or"),
}


class SparseTransformation(optax.GradientTransformationExtraArgs):
    """An optax transform that accepts `SelectedRows` gradients; `jf.minimize` looks for it."""


def lazy(transform: GradientTransformation) -> SparseTransformation:
    """Make an element-wise optax transform accept `SelectedRows` gradients.

    Repeated rows are summed, and the rows present get the step that a dense gradient would give
    them. The other rows and their moments stay bit-identical. Counters, such as Adam's, are global.
    Dense gradients pass through.

    At the first sparse gradient, `transform` is refused if a row's step depends on absent rows, if
    it accumulates over several steps, or if it keeps a copy or an average of the weights.

    Example:
        >>> import optax
        >>> sgd, table = jf.optimizer.lazy(optax.sgd(0.5, momentum=0.9)), jnp.zeros((3, 1))
        >>> grad = jf.SelectedRows(jnp.array([2]), jnp.ones((1, 1)), height=3)
        >>> update, opt_state = sgd.update(grad, sgd.init(table))
        >>> jf.apply_updates(table, update).tolist()
        [[0.0], [0.0], [-0.5]]
    """
    if isinstance(transform, SparseTransformation):
        return transform
    if hasattr(transform, "averages"):
        raise ArgumentError("The average must be outermost. Write averaged(lazy(transform)).")
    transform = optax.with_extra_args_support(transform)
    checked = set()

    def update(
        grads: Updates, state: OptState, params: Params = None, **extra: object
    ) -> UpdateResult:
        leaves, structure = jax.tree.flatten(grads, is_selected_rows)
        if any(map(is_selected_rows, leaves)):
            signature = structure, *((type(g), jnp.shape(_values(g))[1:]) for g in leaves)
            if signature not in checked:
                _check_row_wise(transform, grads, extra)
                checked.add(signature)
            if params is not None:
                state = adopt_state(transform, state, params)
        return update_rows(transform, grads, state, params, **extra)

    return SparseTransformation(transform.init, update)


def has_selected_rows(grads: Updates) -> bool:
    return any(map(is_selected_rows, jax.tree.leaves(grads, is_selected_rows)))


def update_rows(
    transform: GradientTransformation,
    grads: Updates,
    state: OptState,
    params: Params,
    **extra: object,
) -> UpdateResult:
    """`transform.update` on the rows present, for a transform that is known to be element-wise."""
    if not has_selected_rows(grads):
        return transform.update(grads, state, params, **extra)
    merged = jax.tree.map(_merged, grads, is_leaf=is_selected_rows)
    by_path = _row_owners(transform, merged)
    owners = jax.tree.map_with_path(lambda path, _: by_path.get(path), state)
    updates, rows = transform.update(
        jax.tree.map(_values, merged, is_leaf=is_selected_rows),
        jax.tree.map(_gather, state, owners),
        None if params is None else jax.tree.map(_gather, params, merged),
        **extra,
    )
    # By leaf, since a transform may change what its state holds statically.
    leaves, structure = jax.tree.flatten(rows)
    paths, old = zip(*jax.tree.leaves_with_path(state), strict=True) if leaves else ((), ())
    scattered = map(_scatter, old, map(by_path.get, paths), leaves)
    return jax.tree.map(_like, updates, merged), jax.tree.unflatten(structure, scattered)


def _row_owners(transform: GradientTransformation, grads: Updates) -> dict[KeyPath, SelectedRows]:
    """By its path, for each leaf of the state that has a table's rows, that table's gradient.

    optax does not say, so `init` runs abstractly with a telltale height for each table.
    """
    leaves, structure = jax.tree.flatten(grads, is_selected_rows)
    base = 1 + max(max(jnp.shape(leaf), default=0) for leaf in leaves)

    def state_shapes(offset: int) -> dict[KeyPath, tuple[int, ...]]:
        shapes = [_abstract(leaf, offset + i) for i, leaf in enumerate(leaves)]
        state = jax.eval_shape(transform.init, jax.tree.unflatten(structure, shapes))
        return {path: leaf.shape for path, leaf in jax.tree.leaves_with_path(state)}

    owners, taller = {}, state_shapes(base + len(leaves))
    for path, shape in state_shapes(base).items():
        if shape != taller.get(path):
            owner = dict(enumerate(leaves)).get(shape[0] - base) if shape else None
            if not (is_selected_rows(owner) and owner.shape[1:] == shape[1:]):
                raise _refusal("keeps statistics across a table's rows")
            owners[path] = owner
    return owners


def _abstract(grad: Updates, height: int) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the parameter that `grad` is for; a table is given `height` rows."""
    shape = (height, *grad.shape[1:]) if is_selected_rows(grad) else jnp.shape(grad)
    return jax.ShapeDtypeStruct(shape, jnp.result_type(_values(grad)))


def _merged(grad: Updates) -> Updates:
    return grad.merge() if is_selected_rows(grad) else grad


def _values(grad: Updates) -> Updates:
    return grad.values if is_selected_rows(grad) else grad


def _gather(table: jax.Array, grad: Updates) -> jax.Array:
    if not is_selected_rows(grad):
        return table
    rows = jnp.asarray(grad.rows)

    def take(table: jax.Array) -> jax.Array:
        return take_rows(table, rows, fill=0)

    # Rows with several readers lose the fast loop of take_rows when XLA:CPU fuses them.
    return jax.lax.platform_dependent(
        jnp.asarray(table), cpu=lambda table: stored(take(table)), default=take
    )


def _scatter(table: jax.Array, grad: SelectedRows | None, rows: jax.Array) -> jax.Array:
    return rows if grad is None else set_rows(jnp.asarray(table), _like(rows, grad))


def _like(update: Updates, grad: Updates) -> Updates:
    return dataclasses.replace(grad, values=update) if is_selected_rows(grad) else update


def _refusal(cause: str) -> ArgumentError:
    return ArgumentError(
        f"jf.optimizer.lazy needs an element-wise transform, but this one {cause}. Use it without "
        "lazy: jf.minimize then gives it dense gradients, as does jf.sparse.densify."
    )


def _check_row_wise(
    transform: GradientTransformation, grads: Updates, extra: dict[str, object]
) -> None:
    """Refuses `transform` unless leaving out the rows that `grads` lacks only pauses them."""
    height = 2 + max(map(jnp.size, jax.tree.leaves(grads)))  # so that it divides no other axis
    one, other = (_RowAnalysis(height + more).check(transform, grads, extra) for more in (0, 1))
    if one != other:
        raise _refusal("uses the number of a table's rows, as a mean does")


class _RowAnalysis:
    """Follows the marks through one trace, in which each table has `height` rows."""

    def __init__(self, height: int) -> None:
        self.height = height
        self.constants: list[str] = []

    def check(
        self, transform: GradientTransformation, grads: Updates, extra: dict[str, object]
    ) -> list[str]:
        """The constants that `transform` computes with, unless it is refused."""
        params = jax.tree.map(lambda g: _abstract(g, self.height), grads, is_leaf=is_selected_rows)
        try:
            init, state = jax.make_jaxpr(transform.init, return_shape=True)(params)
            step = jax.make_jaxpr(lambda *xs: transform.update(*xs, **extra))(params, state, params)
        except JaxfluidError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise _refusal(f"fails on a table of another height ({error})") from error

        weights = [
            frozenset({_WEIGHTS, _EVERY_ROW} if self.has_rows(x) else ()) for x in init.in_avals
        ]
        held = [self.held(i, *pair) for i, pair in enumerate(jax.tree.leaves_with_path(state))]
        started = self.follow(init, weights)
        results = self.follow(step, [frozenset({_GRADIENT})] * len(weights) + held + weights)
        updates, stored = _union(results[: -len(held)]), results[-len(held) :]
        for i in (i for i, marks in enumerate(held) if i in marks):
            if (_SWITCH, i) in stored[i]:
                raise _refusal(
                    "clears or holds its state on some steps, as one that accumulates gradients "
                    "does, and would pass over the rows absent just then"
                )
            if _WEIGHTS in started[i] or (_WEIGHTS in stored[i] and i not in updates):
                raise _refusal("keeps a copy or an average of the weights")
        return self.constants

    def held(self, index: int, path: KeyPath, leaf: jax.ShapeDtypeStruct) -> _Marks:
        """The marks of a leaf of the state."""
        if self.has_rows(leaf):
            return frozenset({index, _EVERY_ROW})
        if leaf.shape or path[-1:] == (jax.tree_util.GetAttrKey("rate"),):  # Ftrl tests its rate
            return frozenset()
        return frozenset({_SWITCH if leaf.dtype == bool else _COUNTER})

    def has_rows(self, array: object) -> bool:
        return any(size and size % self.height == 0 for size in getattr(array, "shape", ()))

    def follow(self, jaxpr: Jaxpr | ClosedJaxpr, inputs: Sequence[object]) -> list[_Marks]:
        return [_union([result]) for result in interpret(jaxpr, inputs, self.rule)]

    def rule(self, eqn: JaxprEqn, inputs: list[object]) -> list[_Marks]:
        """The marks of the results of `eqn`. Each input is marks, or a constant."""
        name = eqn.primitive.name
        inner = list(eqn.params.get("branches") or jaxprs_in_params(eqn.params))
        if name == "cond":
            branches = zip(*(self.follow(branch, inputs[1:]) for branch in inner), strict=True)
            return [
                _switched(_union([inputs[0], *marks]), self.has_rows(result.aval))
                for result, marks in zip(eqn.outvars, branches, strict=True)
            ]
        if len(inner) == 1 and name != "scan" and len(inner[0].invars) == len(inputs):
            closed = (value for value in eqn.params.values() if hasattr(value, "consts"))
            return self.follow(next(closed, inner[0]), inputs)

        constants = [x for x in inputs if not isinstance(x, frozenset)]
        self.constants += [str(x) for x in constants if not isinstance(x, jax.core.Tracer)]
        marks = _union(inputs)
        reads = any(self.has_rows(x.aval) for x in eqn.invars)
        writes = any(self.has_rows(x.aval) for x in eqn.outvars)
        if reads and name in _SUMS and not (writes and name == "dot_general"):
            if not writes and _EVERY_ROW in marks:
                raise _refusal("sums over all of a table's weights or moments, as for their norm")
        elif (reads or writes) and name not in _ROW_WISE:
            raise _refusal(f"applies {name} to a whole table")
        shifts = name in ("add", "sub") and not all(self.has_rows(x.aval) for x in eqn.invars)
        if writes and (shifts or name in _MOVES_ZERO):
            marks |= {_EVERY_ROW}
        # optax compares each counter with the largest int32, to keep it from overflowing.
        saturates = any(str(x) == str(2**31 - 1) for x in constants)
        if name in _COMPARISONS and _COUNTER in marks and not (_GRADIENT in marks or saturates):
            marks |= {_SWITCH}
        return [_switched(marks, writes)] * len(eqn.outvars)


def _switched(marks: _Marks, has_rows: bool) -> _Marks:
    """`marks`, where a switch that meets a table's values is spent on the moments among them."""
    if not (has_rows and _SWITCH in marks and marks & {_GRADIENT, _EVERY_ROW}):
        return marks
    return marks - {_SWITCH} | {(_SWITCH, mark) for mark in marks if isinstance(mark, int)}


def _union(values: Sequence[object]) -> _Marks:
    return frozenset().union(*(value for value in values if isinstance(value, frozenset)))
