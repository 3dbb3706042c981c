"""Running a jaxpr with symbolic sizes on padded arrays.

The padding may hold anything, NaN too. So it is masked where it could reach a real element: before
a sum, a product, a sort or a window. It is also masked after each step that makes it, so that its
cotangent is dropped there. Element-wise steps leave it alone.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxfluid import _compat, _faults
from jaxfluid._jaxprs import bind, interpret
from jaxfluid.errors import CaptureError
from jaxfluid.paddle import _wide
from jaxfluid.paddle._padded import resized
from jaxfluid.paddle.program._sizes import Sizes, assume, is_free

Shape = tuple[Any, ...]
_Rule = Callable[..., Any]

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p logistic
    lt lt_to max min mul ne neg nextafter not or polygamma population_count pow real rem round
    reduce_precision rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square sub tan tanh xor zeta
"""
_MOVES = """
    bitcast_convert_type copy device_put optimization_barrier squeeze stack stop_gradient transpose
    unbounded_loop unstack
"""
_RULES: dict[str, _Rule] = {}
_LEAVE_PADDING = {*_ELEMENTWISE.split(), *_MOVES.split(), "jit", "closed_call", "remat2"}


class Unmaskable(CaptureError):
    """A primitive has no rule for these symbolic sizes."""


@dataclasses.dataclass(frozen=True)
class Masker:
    """Runs jaxprs whose sizes `meaning` turns into expressions of `sizes`.

    `decide` repeats the answers that tracing gave to open comparisons, for a derivative's trace.
    """

    sizes: Sizes
    meaning: Callable[[Any], Any]
    decide: Callable[[Any, bool], bool]

    def run(self, jaxpr: Any, args: Sequence[jax.Array]) -> list[jax.Array]:
        """The results, padded to their bounds, as `args` are."""
        return interpret(jaxpr, args, self._equation)

    def size(self, size: Any) -> Any:
        return self.sizes.value(self.meaning(size))

    def bound(self, size: Any) -> int:
        return self.sizes.bound(self.meaning(size))

    def bounds(self, shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(self.bound, shape))

    def positions(self, size: Any) -> jax.Array:
        return lax.iota(np.int32, self.bound(size))

    def masked(
        self, x: jax.Array, shape: Shape, fill: Any = 0, axes: Sequence[int] | None = None
    ) -> jax.Array:
        chosen = [self.meaning(n) if axes is None or a in axes else 0 for a, n in enumerate(shape)]
        return self.sizes.masked(x, tuple(chosen), fill)

    def require(self, part: Any, whole: Any) -> None:
        """Checks at run time what tracing may have taken for granted."""
        part, whole = self.meaning(part), self.meaning(whole)
        if jax.core.min_dim(part, whole) != part:
            assume(self.sizes.value(part) <= self.sizes.value(whole), "a slice fits in its array")

    def _equation(self, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if not _has_symbols(eqn):
            return bind(eqn, inputs)
        avals = [v.aval for v in (*eqn.invars, *eqn.outvars)]
        if not any(_wide.is_narrowed(getattr(aval, "dtype", None)) for aval in avals):
            return self._by_rule(eqn, inputs)
        results, fault = _wide.sealed(lambda: _faults.collect(lambda: self._by_rule(eqn, inputs)))
        _faults.report(fault, None)
        return results

    def _by_rule(self, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name not in _RULES:
            raise Unmaskable(f"{name} cannot run on padded arrays")
        found = _RULES[name](self, eqn, *inputs)
        results = []
        for y, variable in zip(found if isinstance(found, list) else [found], eqn.outvars):  # noqa: B905
            shape = _shape(variable)
            y = _fitted(y, self.bounds(shape))
            has_slope = jnp.issubdtype(y.dtype, jnp.inexact) and name not in _LEAVE_PADDING
            results.append(self.masked(y, shape) if has_slope else y)
        return results


def _shape(variable: Any) -> Shape:
    return getattr(variable.aval, "shape", ())


def _fitted(x: Any, shape: tuple[int, ...]) -> jax.Array:
    return x if np.shape(x) == shape else jnp.asarray(resized(x, shape))


def _along(x: jax.Array, axis: int, size: int) -> jax.Array:
    return _fitted(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _take(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x if x.shape[axis] else _along(x, axis, 1), index, axis, mode="clip")


def _is_free(*trees: Any) -> bool:
    return any(map(is_free, jax.tree.leaves(trees)))


def _has_symbols(eqn: core.JaxprEqn) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    shapes = list(map(_shape, (*eqn.invars, *eqn.outvars)))
    return _is_free(shapes, list(eqn.params.values())) or any(map(_has_symbols, inner))


def _bind(eqn: core.JaxprEqn, *inputs: Any, **changed: Any) -> list[jax.Array]:
    return bind(eqn.replace(params=eqn.params | changed), inputs)


def _needs_fixed(eqn: core.JaxprEqn, *trees: Any) -> None:
    if _is_free(trees):
        raise Unmaskable(f"{eqn.primitive.name} needs fixed sizes")


def _neutral(kind: str, dtype: np.dtype) -> Any:
    """The element that leaves a reduction as it is. `kind` ends in its name."""
    if kind.endswith(("prod", "and")):
        return ~np.zeros((), dtype) if kind.endswith("and") else 1
    if not kind.endswith(("max", "min", "logsumexp")):
        return 0
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(high if kind.endswith("min") else low, dtype)
    low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)  # type: ignore[assignment]
    return high if kind.endswith("min") else low


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule(_MOVES)
def _move(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    return _bind(eqn, *inputs)


@_rule(_ELEMENTWISE)
def _elementwise(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    shape = _shape(eqn.outvars[0])

    def spread(x: Any, own: Shape) -> Any:
        """The gradient of an operand that broadcasts is a sum, which must skip the padding."""
        if own != shape and isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact):
            return m.masked(jnp.broadcast_to(x, m.bounds(shape)), shape)
        return x

    return _bind(eqn, *map(spread, inputs, map(_shape, eqn.invars)))


@_rule("dim_as_value")
def _size(m: Masker, eqn: core.JaxprEqn) -> Any:
    return jnp.asarray(m.size(eqn.params["dim"]), _types(eqn.outvars)[0].dtype)


@_rule("broadcast_in_dim iota random_bits empty")
def _fill(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    return _bind(eqn, *inputs, shape=m.bounds(eqn.params["shape"]))


# Reductions, products and orders.


@_rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
@_rule("cumsum cumprod cummax cummin cumlogsumexp")
def _reduce(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    axes = eqn.params["axes"] if "axes" in eqn.params else [eqn.params["axis"]]
    fill = _neutral(eqn.primitive.name, x.dtype)
    return _bind(eqn, m.masked(x, _shape(eqn.invars[0]), fill, axes))


@_rule("reduce_window_sum reduce_window_max reduce_window_min")
def _window(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    _needs_fixed(eqn, list(eqn.params.values()))
    return _bind(eqn, m.masked(x, _shape(eqn.invars[0]), _neutral(eqn.primitive.name, x.dtype)))


@_rule("dot_general conv_general_dilated")
def _product(m: Masker, eqn: core.JaxprEqn, x: jax.Array, y: jax.Array) -> Any:
    first, second = map(_shape, eqn.invars)
    if eqn.primitive.name != "dot_general":
        _needs_fixed(eqn, second, list(eqn.params.values()))
    return _bind(eqn, m.masked(x, first), m.masked(y, second))


@_rule("fft")
def _fft(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    _needs_fixed(eqn, eqn.params["fft_lengths"])
    return _bind(eqn, x)


@_rule("sort")
def _sort(m: Masker, eqn: core.JaxprEqn, *inputs: jax.Array) -> Any:
    axis = eqn.params["dimension"]
    if not is_free(size := _shape(eqn.invars[0])[axis]):
        return _bind(eqn, *inputs)
    is_spare = lax.broadcasted_iota(np.int32, inputs[0].shape, axis) >= m.size(size)
    return _bind(eqn, is_spare, *inputs, num_keys=eqn.params["num_keys"] + 1)[1:]


@_rule("top_k")
def _top_k(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    shape, k = _shape(eqn.invars[0]), eqn.params["k"]
    axis = eqn.params.get("axis", -1) % x.ndim
    m.require(k, shape[axis])
    x = _along(x, axis, max(x.shape[axis], m.bound(k)))
    return _bind(eqn, m.masked(x, shape, _neutral("max", x.dtype), [axis]), k=m.bound(k))


# Moving elements.


@_rule("reshape")
def _reshape(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    shape, wanted = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    if (order := eqn.params["dimensions"]) is not None:
        x, shape = x.transpose(order), tuple(shape[axis] for axis in order)
    if (before := m.meaning(math.prod(shape))) != (after := m.meaning(math.prod(wanted))):
        assume(m.sizes.value(before) == m.sizes.value(after), "a reshape keeps the elements")
    old, new = ([size for size in sizes if size != 1] for sizes in (shape, wanted))
    x, outer = jnp.asarray(x), 1
    if not x.size or 0 in m.bounds(new):
        return jnp.zeros(m.bounds(wanted), x.dtype)
    while old and new and old[0] == new[0]:
        outer, old, new = outer * m.bound(old[0]), old[1:], new[1:]
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    x, count = x.reshape(outer, math.prod(m.bounds(old)), -1), math.prod(m.bounds(new))
    if not _is_free(old[1:], new[1:]):  # the real elements stay together, before the padding
        return _along(x, 1, count).reshape(m.bounds(wanted))
    rank = functools.reduce(
        lambda rank, size: (
            rank[..., None] * m.size(size) + m.positions(size).reshape(*[1] * rank.ndim, -1)
        ),
        new,
        jnp.zeros((), np.int32),
    ).ravel()
    place, stride = jnp.zeros_like(rank), 1
    for size in reversed(old):
        rank, position = jnp.divmod(rank, jnp.maximum(m.size(size), 1))
        place, stride = place + position * stride, stride * m.bound(size)
    return _take(x, place, 1).reshape(m.bounds(wanted))


@_rule("concatenate")
def _concatenate(m: Masker, eqn: core.JaxprEqn, *parts: jax.Array) -> Any:
    axis = eqn.params["dimension"]
    sizes = [_shape(v)[axis] for v in eqn.invars]
    (whole,) = _bind(eqn, *parts)
    for index, part in enumerate(parts):  # each covers the padding of the one before
        if _is_free(sizes[:index]):
            whole = lax.dynamic_update_slice_in_dim(whole, part, m.size(sum(sizes[:index])), axis)
    return whole


def _part(m: Masker, x: jax.Array, axis: int, start: Any, size: Any, stride: int = 1) -> jax.Array:
    if isinstance(start, jax.Array):
        return _take(x, start + stride * m.positions(size), axis)
    end = start + stride * m.bound(size)
    return lax.slice_in_dim(_along(x, axis, max(end, x.shape[axis])), start, end, stride, axis)


@_rule("slice")
def _slice(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    strides = eqn.params["strides"] or [1] * x.ndim
    _needs_fixed(eqn, strides)
    for axis, size in enumerate(_shape(eqn.outvars[0])):
        m.require(eqn.params["limit_indices"][axis], _shape(eqn.invars[0])[axis])
        x = _part(m, x, axis, m.size(eqn.params["start_indices"][axis]), size, strides[axis])
    return x


@_rule("split")
def _split(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    axis, sizes = eqn.params["axis"], eqn.params["sizes"]
    return [_part(m, x, axis, m.size(sum(sizes[:i])), size) for i, size in enumerate(sizes)]


def _start(m: Masker, start: Any, part: Any, whole: Any) -> jax.Array:
    """Where XLA would start a dynamic slice of the true shapes."""
    m.require(part, whole)
    return jnp.clip(jnp.asarray(start, np.int32), 0, m.size(whole) - m.size(part))


@_rule("dynamic_slice")
def _dynamic_slice(m: Masker, eqn: core.JaxprEqn, x: jax.Array, *starts: Any) -> Any:
    shapes = zip(starts, _shape(eqn.outvars[0]), _shape(eqn.invars[0]), strict=True)
    for axis, (start, part, whole) in enumerate(shapes):
        if part != whole:
            x = _part(m, x, axis, _start(m, start, part, whole), part)
    return x


def _placed(m: Masker, x: jax.Array, axis: int, index: jax.Array, size: Any) -> tuple[Any, Any]:
    """`x` at each `index` along `axis`, and where that is one of its `size` real elements."""
    inside = (index >= 0) & (index < m.size(size))
    return _take(x, index, axis), jnp.expand_dims(inside, [a for a in range(x.ndim) if a != axis])


@_rule("dynamic_update_slice")
def _update(m: Masker, eqn: core.JaxprEqn, x: jax.Array, new: jax.Array, *starts: Any) -> Any:
    shapes, chosen = zip(starts, _shape(eqn.invars[1]), _shape(eqn.invars[0]), strict=True), True
    for axis, (start, part, whole) in enumerate(shapes):
        if part != whole:
            index = m.positions(whole) - _start(m, start, part, whole)
            new, inside = _placed(m, new, axis, index, part)
            chosen &= inside
    return jnp.where(chosen, new, x)


@_rule("pad")
def _pad(m: Masker, eqn: core.JaxprEqn, x: jax.Array, fill: Any) -> Any:
    shape, wanted = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    x, edges = m.masked(x, shape, fill), []
    for axis, (low, _, gap) in enumerate(eqn.params["padding_config"]):
        _needs_fixed(eqn, gap)
        if is_free(low):
            index, rest = jnp.divmod(m.positions(wanted[axis]) - m.size(low), gap + 1)
            x, inside = _placed(m, x, axis, jnp.where(rest == 0, index, -1), shape[axis])
            x, low, gap = jnp.where(inside, x, fill), 0, 0
        filled = low + max(x.shape[axis] * (gap + 1) - gap, 0)
        edges.append((low, m.bound(wanted[axis]) - filled, gap))
    return lax.pad(x, fill, edges)


@_rule("rev")
def _reverse(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    for axis in eqn.params["dimensions"]:
        size = _shape(eqn.invars[0])[axis]
        x = _take(x, m.size(size) - 1 - m.positions(size), axis)
    return x


@_rule("tile")
def _tile(m: Masker, eqn: core.JaxprEqn, x: jax.Array) -> Any:
    for axis, (old, new) in enumerate(zip(_shape(eqn.invars[0]), _shape(eqn.outvars[0]))):  # noqa: B905
        if old != new:
            x = _take(x, m.positions(new) % jnp.maximum(m.size(old), 1), axis)
    return x


def _starts(
    m: Masker, eqn: core.JaxprEqn, index: jax.Array, axes: Sequence[int], window: Sequence[Any]
) -> jax.Array:
    """The indices of a gather or scatter, clipped to the true shape, or else -1 outside it."""
    shape = _shape(eqn.invars[0])
    if not _is_free([(shape[axis], window[axis]) for axis in axes]):
        return index
    last = jnp.stack([jnp.asarray(m.size(shape[a]) - m.size(window[a]), np.int32) for a in axes])
    last = jnp.broadcast_to(last, index.shape)
    index = index.astype(np.int32) if index.dtype.itemsize < 4 or index.dtype.kind == "u" else index
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(index > last, -1, index)
    return jnp.maximum(jnp.minimum(index, last), 0)


_UNORDERED = {"unique_indices": False, "indices_are_sorted": False}


@_rule("gather")
def _gather(m: Masker, eqn: core.JaxprEqn, x: jax.Array, index: jax.Array) -> Any:
    window, numbers = eqn.params["slice_sizes"], eqn.params["dimension_numbers"]
    axes, picked = (
        numbers.start_index_map,
        numbers.collapsed_slice_dims + numbers.operand_batching_dims,
    )
    for axis, (part, whole) in enumerate(zip(window, _shape(eqn.invars[0]), strict=True)):
        if axis not in picked:  # an empty array may be indexed by no ids
            m.require(part, whole)
        room = m.bound(part) if is_free(part) and part != whole and axis in axes else 0
        x = _along(x, axis, max(x.shape[axis] + room, m.bound(part)))
    index = _starts(m, eqn, index, axes, window)
    return _bind(eqn, x, index, slice_sizes=m.bounds(window), **_UNORDERED)


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
@_rule("scatter_add scatter_sub scatter_mul scatter_min scatter_max")
def _scatter(m: Masker, eqn: core.JaxprEqn, x: jax.Array, index: jax.Array, new: jax.Array) -> Any:
    numbers, (shape, index_shape, new_shape) = (
        eqn.params["dimension_numbers"],
        map(_shape, eqn.invars),
    )
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(x.ndim) if axis not in dropped)
    in_new = dict(zip(kept, numbers.update_window_dims, strict=True))
    window = [new_shape[in_new[axis]] if axis in in_new else 1 for axis in range(x.ndim)]
    axes = numbers.scatter_dims_to_operand_dims
    index = _starts(m, eqn, index.astype(jnp.promote_types(index.dtype, np.int32)), axes, window)
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        index = jnp.clip(
            index,
            0,
            jnp.broadcast_to(
                np.array(
                    [x.shape[a] - (1 if is_free(window[a]) else window[a]) for a in axes], np.int32
                ),
                index.shape,
            ),
        )
    # JAX has no gradient for some scatters whose indices may repeat, and dropped ones never meet.
    options = {"indices_are_sorted": False, "mode": lax.GatherScatterMode.FILL_OR_DROP}
    if axes and all(
        n == whole or not _is_free(n, whole) or n == 1
        for n, whole in zip(window, shape, strict=True)
    ):
        return _bind(eqn, x, m.masked(index, index_shape, -1), new, **options)
    # A window may end in padding, which must not be written. So each element gets its own index.
    batch = [axis for axis in range(new.ndim) if axis not in numbers.update_window_dims]
    batched = (batch[axis] for axis in numbers.scatter_indices_batching_dims)
    in_new |= zip(numbers.operand_batching_dims, batched, strict=True)
    places = []
    for axis in range(x.ndim):
        place = jnp.zeros(new.shape, index.dtype)
        if axis in in_new:
            place = lax.broadcasted_iota(index.dtype, new.shape, in_new[axis])
        if axis in axes:
            start = lax.broadcast_in_dim(index[..., axes.index(axis)], new.shape, batch)
            place = jnp.where(start < 0, -1, place + start)
        places.append(m.masked(place, new_shape, -1))
    every = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers((), every, every)
    return _bind(eqn, x, jnp.stack(places, -1), new, dimension_numbers=numbers, **options)


# Primitives that hold jaxprs.


@_rule("jit closed_call remat2")
def _call(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    return m.run(
        next(iter(core.jaxprs_in_params(eqn.params)))
        if eqn.primitive.name == "remat2"
        else eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"],
        inputs,
    )


@_rule("with_64_bits")
def _sealed(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    body = eqn.params["body"]
    results, fault = _wide.sealed(lambda: _faults.collect(lambda: m.run(body, inputs)))
    _faults.report(fault, None)
    return list(results)


def _types(variables: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]


@_rule("depthwise_product")
def _composite(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    function = functools.partial(eqn.primitive.impl, **eqn.params)
    return m.run(jax.make_jaxpr(function)(*_types(eqn.invars)), inputs)


@_rule("cond")
def _cond(m: Masker, eqn: core.JaxprEqn, index: jax.Array, *inputs: Any) -> Any:
    branches = [functools.partial(m.run, branch) for branch in eqn.params["branches"]]
    if (platforms := eqn.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, inputs)
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return lax.platform_dependent(inputs, **by_name)


@_rule("while")
def _while(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    tested = eqn.params["cond_nconsts"]
    fixed = tested + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda state: m.run(eqn.params["cond_jaxpr"], [*inputs[:tested], *state])[0],
        lambda state: m.run(eqn.params["body_jaxpr"], [*inputs[tested:fixed], *state]),
        list(inputs[fixed:]),
    )


@_rule("scan")
def _scan(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    (fixed, carried), length = _compat.scan_counts(eqn.params), eqn.params["length"]

    def step(state: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        results = m.run(eqn.params["jaxpr"], [*inputs[:fixed], *state, *sliced])
        return results[:carried], results[carried:]

    def skip(state: list[Any], _: list[Any]) -> tuple[list[Any], list[Any]]:
        types = _types(eqn.outvars[carried:])
        return state, [jnp.zeros(m.bounds(y.shape[1:]), y.dtype) for y in types]

    def if_real(state: list[Any], item: tuple[jax.Array, list[Any]]) -> Any:
        if not is_free(length):
            return step(state, item[1])
        return lax.cond(item[0] < m.size(length), step, skip, state, item[1])

    items = m.positions(length), list(inputs[fixed + carried :])
    start = list(inputs[fixed : fixed + carried])
    last, stacked = lax.scan(if_real, start, items, reverse=eqn.params["reverse"])
    return [*last, *stacked]


@_rule("custom_jvp_call")
def _custom_derivative(m: Masker, eqn: core.JaxprEqn, *inputs: Any) -> Any:
    # The derivative is traced later, when only the arguments of `call` can still be read.
    symbols, types = dict(m.sizes), _types(eqn.invars)

    def given(values: dict[str, jax.Array]) -> Masker:
        sizes = {n: dataclasses.replace(symbols[n], value=x) for n, x in values.items()}
        return dataclasses.replace(m, sizes=Sizes(sizes))

    @jax.custom_jvp
    def call(values: dict[str, jax.Array], primals: Sequence[jax.Array]) -> list[jax.Array]:
        return given(values).run(eqn.params["call_jaxpr"], primals)

    def derivative(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}

        def both(primals: list[Any], moving: dict[int, Any]) -> Any:
            def original(moved: dict[int, Any]) -> list[Any]:
                return bind(eqn, [moved.get(i, primal) for i, primal in enumerate(primals)])

            return jax.jvp(original, ({i: primals[i] for i in moving},), (moving,))

        with _compat.deciding_sizes(m.decide):
            jaxpr = jax.make_jaxpr(both)(types, {i: types[i] for i in moving})
        results = given(primals[0]).run(jaxpr, [*primals[1], *moving.values()])
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    call.defjvp(derivative, symbolic_zeros=True)
    return call({name: symbol.value for name, symbol in symbols.items()}, list(inputs))
