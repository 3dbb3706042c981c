"""One op whose inputs or results have sizes that depend on the data, or are packed sequences.

An entry with `padded=` gets and gives padded arrays. Any other is traced with symbolic sizes, and
`_masking` runs that trace.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _compat
from jaxfluid.jit import flow
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle._padded import Padded, resized
from jaxfluid.paddle._values import host_sizes, is_host, is_symbolic, on_device
from jaxfluid.paddle.ops import OpContext
from jaxfluid.paddle.program._bind import Call
from jaxfluid.paddle.program._evaluate import in_trace, read_keywords
from jaxfluid.paddle.program._frozen import describe_host
from jaxfluid.paddle.program._masking import Masker, Unmaskable
from jaxfluid.paddle.program._sizes import (
    Bounded,
    Sizes,
    Stuck,
    assume,
    is_free,
    mapped_sizes,
    sizes_in,
    substituted,
    symbols_in,
    variable,
)

Values = dict[str, Any]
_LOOSE = 1024  # a larger bound is worth a cut, to find a nearer one
GUESS = ", as is usual"  # ends the assumptions that a run with `may_guess` makes
_MOST_GUESSES = 6
_MOST_SIZES = 32
_unused_names = (f"t{k}" for k in itertools.count())


def is_traced(value: Any) -> bool:
    arrays = (x.words[0] if isinstance(x, Bounded) else x for x in jax.tree.leaves(value))
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def are_sizes(value: Any) -> bool:
    """Whether `value` is a few traced integers, or a list that holds such."""
    if isinstance(value, list):
        return any(map(are_sizes, value))
    array: Any = None if symbols_in(value) else _wide.narrow(plain(value))
    is_whole = isinstance(array, jax.core.Tracer) and array.dtype.kind in "iu"
    return (
        is_whole and all(isinstance(n, int) for n in array.shape) and 0 < array.size <= _MOST_SIZES
    )


def as_sizes(value: Any, sizes: Sizes, bound: int | None = None) -> Any:
    """`value`, with symbols on the host for what `are_sizes`. They are assumed to keep `bound`."""
    if isinstance(value, list):
        return [as_sizes(item, sizes, bound) for item in value]
    if not are_sizes(value):
        return value
    array = on_device(plain(value), "A size")
    assume((array >= 0).all(), "the sizes and positions in the data are not negative")
    if bound is not None:
        assume((array <= bound).all(), f"a size is no larger than those before it{GUESS}")
    return host_sizes([sizes.new(item, bound) for item in array.ravel()]).reshape(array.shape)


def plain(value: Any) -> Any:
    """A value without symbolic sizes, as an ordinary array or a list of them."""
    if isinstance(value, list):
        return list(map(plain, value))
    return value.data if isinstance(value, Bounded) else value


def traced(function: Callable[[Values], list[Any]], inputs: Values, sizes: Sizes) -> list[Any]:
    """`function(inputs)`, which sees symbolic shapes in place of padded arrays."""
    why = ""
    for same, may_decide in _guesses(list(inputs.values()), sizes):
        try:
            return _attempt(function, inputs, sizes, same, may_decide)
        except Unmaskable as error:
            why = str(error)
            break
        except Exception as error:  # an entry meets sizes that it cannot take with any error
            why = why or str(error).strip().partition("\n")[0]
    exact = symbols_in(list(inputs.values()))
    raise Stuck(f"it needs sizes that the data decides ({why.rstrip('.')})", exact=exact)


def _guesses(inputs: list[Any], sizes: Sizes) -> Iterator[tuple[dict[Any, Any], bool]]:
    """Which sizes to take for others, and whether to decide comparisons; the fewest first.

    Two ops that find the same number make two symbols, which only a run can show to be equal.
    """
    yield {}, False
    yield {}, True

    def bound(size: Any) -> float:
        try:
            return sizes.bound(size)
        except Stuck:
            return np.inf

    # The first of two stands for both. The rows of sequences must stay what they are.
    rows = [x.shape[0] for x in jax.tree.leaves(inputs) if isinstance(x, Bounded) and x.lod][:1]
    found = sorted(dict.fromkeys(sizes_in(inputs)), key=lambda n: (n not in rows, bound(n)))
    shapes = [x.shape for x in jax.tree.leaves(inputs) if isinstance(x, Bounded)]
    columns = list(itertools.zip_longest(*map(reversed, shapes)))[::-1]
    groups = [[size for size in found if size in column] for column in columns]
    # One pair makes the trace work only if the op needs it. Those on one axis are the likeliest.
    pairs = (pair for group in (*groups, found) for pair in itertools.combinations(group, 2))
    guesses = [{second: first} for first, second in dict.fromkeys(pairs)][:_MOST_GUESSES]
    aligned: dict[Any, Any] = {}
    for group in groups:
        aligned |= {size: aligned.get(group[0], group[0]) for size in group[1:]}
    yield from itertools.product(
        [*guesses, aligned][: len(guesses) + (len(aligned) > 1)], (False, True)
    )


def _attempt(
    function: Callable[[Values], list[Any]],
    inputs: Values,
    sizes: Sizes,
    same: Mapping[Any, Any],
    may_decide: bool,
) -> list[Any]:
    """With `may_decide`, an open comparison goes as it would for large sizes, and is checked."""
    given = {same.get(size, size) for size in sizes_in(list(inputs.values()))}
    # JAX caches traces by their shapes, and would then not ask again. So these get new variables.
    names = {name: next(_unused_names) for name in symbols_in(list(given))} if may_decide else {}
    meaning = functools.partial(substituted, sizes={new: variable(n) for n, new in names.items()})
    decided: dict[Any, bool] = {}
    bounds = Sizes(sizes)

    def renamed(size: Any) -> Any:
        return substituted(same.get(size, size), {n: variable(new) for n, new in names.items()})

    def decide(size: Any, is_check: bool, is_late: bool = False) -> bool:
        value = bounds.at_bounds(size := meaning(size))
        if abs(value) > 2**30:  # it is compared with the limit of an integer type
            return value > 0
        if is_late and not is_check and size not in decided:
            raise Unmaskable("A gradient needs a size that the data decides. Use jf.apply.")
        return is_check or decided.setdefault(size, value >= 0)

    leaves, structure = jax.tree.flatten(inputs, _wide.is_wide)
    padded = {
        i: sizes.fitted(x, tuple(same.get(size, size) for size in x.shape))
        for i, x in enumerate(leaves)
        if isinstance(x, Bounded)
    }
    types = {
        i: [jax.ShapeDtypeStruct(tuple(map(renamed, leaves[i].shape)), w.dtype) for w in x.words]
        for i, x in padded.items()
    }
    found: dict[str, Any] = {}

    def symbolic(words: dict[int, list[jax.Array]]) -> list[tuple[jax.Array, ...]]:
        arrays = [mapped_sizes(renamed, x) if is_symbolic(x) else x for x in leaves]
        for i, own in words.items():
            arrays[i] = Bounded(tuple(own), own[0].shape).data
        results = function(jax.tree.unflatten(structure, arrays))
        outputs, found["structure"] = jax.tree.flatten(results, _wide.is_wide)
        found["outputs"] = [y if is_host(y) else Bounded.of(y) for y in outputs]
        return [y.words for y in found["outputs"] if isinstance(y, Bounded)]

    deciding = _compat.deciding_sizes(decide) if may_decide else contextlib.nullcontext()
    with flow.attempting(), deciding:
        jaxpr = jax.make_jaxpr(symbolic)(types)
    masker = Masker(sizes, meaning, functools.partial(decide, is_late=True))
    words = iter(masker.run(jaxpr, [w for x in padded.values() for w in x.words]))

    def result(y: Any) -> Any:
        if is_host(y):
            return mapped_sizes(meaning, y) if is_symbolic(y) else y
        own = tuple(map(jnp.asarray, itertools.islice(words, len(y.words))))
        return Bounded(own, tuple(map(meaning, y.shape))).simplest()

    results = list(map(result, found["outputs"]))
    for size, holds in decided.items():
        assume((sizes.value(size) >= 0) == holds, "a size from the data is large enough")
    for size, other in same.items():
        assume(sizes.value(size) == sizes.value(other), "two sizes from the data are equal")
    for size in {*sizes_in([y for y in results if isinstance(y, Bounded)])} - given:
        value = sizes.value(size)
        assume((value >= 0) & (value <= sizes.bound(size)), "a size is within its bound")
    return found["structure"].unflatten(results)


def squeezed(x: Bounded, axes: Sequence[Any], sizes: Sizes, is_one: bool) -> Any:
    """A squeeze drops an axis only if its size is 1. `is_one` is the guess for a named axis."""
    if symbols := symbols_in(list(axes)):
        raise Stuck("the data decides an axis", exact=symbols)
    shape = list(x.shape)
    for axis in (axis for axis in axes or range(x.ndim) if is_free(shape[axis])):
        if axes and is_one:
            assume(sizes.value(shape[axis]) == 1, f"a squeezed axis has the size 1{GUESS}")
            shape[axis] = 1
        else:
            assume(sizes.value(shape[axis]) != 1, "a size from the data is not 1")
    dropped = [a for a in {a % x.ndim for a in axes or range(x.ndim)} if shape[a] == 1]
    words = tuple(word.squeeze(dropped) for word in sizes.fitted(x, tuple(shape)).words)
    return Bounded(words, tuple(n for a, n in enumerate(shape) if a not in dropped)).simplest()


def with_lod(result: Any, inputs: Sequence[Any], declared: Declared) -> Any:
    """`result` with the sequences of the first input whose rows it has kept, as in Paddle."""
    if not getattr(result, "ndim", 0) or is_symbolic(result):
        return result
    if not (declared.packed or (declared.shape or (-1,))[0] < 0 or is_free(result.shape[0])):
        return result
    for x in jax.tree.leaves(list(inputs)):
        if isinstance(x, Bounded) and x.lod and x.shape[0] == result.shape[0]:
            return dataclasses.replace(Bounded.of(result), lod=x.lod)
    return result


def joined_lod(parts: Sequence[Any], sizes: Sizes) -> tuple[Bounded, ...]:
    """The sequences of `parts` one after another, if all have as many levels."""
    if len({len(getattr(part, "lod", ())) for part in parts}) > 1:
        return ()
    return tuple(
        Bounded.of(*traced(lambda given: [jnp.concatenate(given["all"])], {"all": [*level]}, sizes))
        for level in zip(*(getattr(part, "lod", ()) for part in parts), strict=True)
    )


def as_padded(value: Bounded, sizes: Sizes, known: dict[Any, Any] | None = None) -> Padded:
    """`known` collects the value of each symbolic size, so that equal sizes are one object."""
    known = {} if known is None else known
    value = sizes.fitted(value)
    for size in filter(is_free, value.shape):
        if size not in known:
            known[size] = sizes.value(size)
    words = tuple(sizes.masked(x, value.shape) for x in value.words)
    return Padded(
        Bounded(words, value.shape).data,
        tuple(known.get(size, size) for size in value.shape),
        tuple(as_padded(level, sizes, known) for level in value.lod),
    )


def evaluate_padded(
    call: Call, values: Values, context: OpContext, sizes: Sizes, bound: int | None
) -> list[Any]:
    """The results of an entry that has `padded=`."""
    entry, known = call.entry, dict[Any, Any]()
    assert entry.padded is not None
    given = {name: [plain(values[v]) for v in group] for name, group in call.keywords.items()}
    given |= {name: list(map(sizes.lowered, given[name])) for name in entry.traced & given.keys()}
    tensors = {name: jax.tree.map(values.get, source) for name, source in call.tensors.items()}
    tensors = jax.tree.map(sizes.lowered, tensors, is_leaf=_wide.is_wide)
    fixed = [*given.values(), *(x for name, x in tensors.items() if name not in entry.padded)]
    if exact := symbols_in(fixed):
        raise Stuck("it needs sizes that the data decides", exact=exact)
    for name, tensor in tensors.items():
        if name in entry.padded:
            tensors[name] = jax.tree.map(
                lambda x: as_padded(Bounded.of(x), sizes, known), tensor, is_leaf=_wide.is_wide
            )
        else:
            tensors[name] = plain(tensor)
    keywords = read_keywords(call, _wide.narrow(given), context)
    keywords |= {} if bound is None else {"bound": bound}
    rough = results = in_trace(call, _wide.narrow(tensors), keywords)
    if any(map(_wide.is_wide, jax.tree.leaves(tensors, _wide.is_wide))):
        results = _wide.exactly(lambda tensors: in_trace(call, tensors, keywords), tensors)
    symbols = {id(value): size for size, value in known.items()}

    def is_loose(most: Any) -> bool:
        return bound is None and isinstance(most, int) and most > _LOOSE

    def result(y: Any, rough: Any) -> Any:
        if isinstance(y, list | tuple):
            return list(map(result, y, rough))
        if not isinstance(y, Padded):
            return y if y is rough else _wide.with_gradient(y, rough)
        data = y.data if y is rough else _wide.with_gradient(y.data, rough.data)
        for size, name, most in zip(_wide.narrow(y.sizes), rough.sizes, data.shape, strict=True):
            if id(name) not in symbols:
                symbols[id(name)] = sizes.new(size, most, is_loose(most))
        shape = tuple(symbols[id(name)] for name in rough.sizes)
        lod = tuple(map(Bounded.of, map(result, y.lod, rough.lod)))
        words = sizes.fitted(Bounded.of(data), shape).words
        return Bounded(tuple(sizes.masked(x, shape) for x in words), shape, lod).simplest()

    results = result(results, rough)
    if not (made := {*sizes_in(results)} - known.keys()):
        return results
    # As symbols on the host, the counts for each image keep the bound of the rows that they count.
    most = max(map(sizes.bound, made))
    return [
        as_sizes(y, sizes, most) if slot in entry.counts else y
        for y, slot in zip(results, entry.outputs, strict=True)
    ]


def stacked(array: list[Any]) -> Any:
    """A tensor array as one tensor, if it has several items and all are alike."""
    if len(array) < 2 or any(x is None or isinstance(x, Bounded) or is_symbolic(x) for x in array):
        return array
    parts = list(map(Bounded.of, array))
    if len({(len(x.words), x.dtype, x.shape) for x in parts}) > 1:
        return array
    words = tuple(map(jnp.stack, zip(*(x.words for x in parts), strict=True)))
    return Bounded(words, words[0].shape)


def unstacked(array: Any) -> Any:
    """A tensor array as a list, unless its length is symbolic."""
    if isinstance(array, list) or symbols_in(array):
        return array
    rows = zip(*map(jnp.unstack, Bounded.of(array).words), strict=True)
    return [Bounded(words, array.shape[1:]).data for words in rows]


def selected(index: jax.Array, options: Sequence[Any], sizes: Sizes) -> Any:
    """The option at the traced `index`, whatever their shapes. None is one that is never chosen."""
    some = [x for x in options if x is not None]
    if all(x is some[0] for x in some):
        return some[0] if some else None
    options = [some[0] if x is None else x for x in options]
    if all(isinstance(x, list) and len(x) == len(some[0]) for x in options):
        return [selected(index, items, sizes) for items in zip(*options, strict=True)]
    if any(isinstance(x, list) for x in options):
        raise Stuck("the data decides the length of a tensor array")
    if all(map(is_host, options)) and len({describe_host(np.asarray(x)) for x in options}) == 1:
        return some[0]
    if all(map(is_host, options)) and symbols_in(options) and len({x.shape for x in options}) == 1:
        columns = zip(*(x.ravel().tolist() for x in options), strict=True)
        return host_sizes([_size_at(index, c, sizes) for c in columns]).reshape(options[0].shape)
    parts = [Bounded.of(sizes.lowered(x)) for x in options]
    if any(len(x.words) > 1 for x in parts):
        parts = [x if len(x.words) > 1 else _widened(x) for x in parts]
    if {x.shape for x in parts} == {(), (1,)}:
        last = parts[-1].shape
        parts = [Bounded(tuple(word.reshape(last) for word in x.words), last) for x in parts]
    if len({(x.ndim, x.dtype) for x in parts}) > 1:
        raise Stuck("the data decides the rank or the dtype of a variable")
    shape = [
        _size_at(index, column, sizes) for column in zip(*(x.shape for x in parts), strict=True)
    ]
    bounds = sizes.bounds(tuple(shape))
    words = tuple(
        jax.lax.select_n(index, *(jnp.asarray(resized(w, bounds)) for w in column))
        for column in zip(*(x.words for x in parts), strict=True)
    )
    levels = zip(*(x.lod for x in parts), strict=False)
    lod = tuple(Bounded.of(selected(index, level, sizes)) for level in levels)
    return Bounded(words, tuple(shape), lod).simplest()


def _size_at(index: jax.Array, options: Sequence[Any], sizes: Sizes) -> Any:
    if len(set(options)) == 1:
        return options[0]
    value = jax.lax.select_n(index, *(jnp.asarray(sizes.value(n), np.int32) for n in options))
    assume(value >= 0, "the sizes and positions in the data are not negative")
    return sizes.new(value, functools.reduce(jax.core.max_dim, map(sizes.bound, options)))


def _widened(value: Bounded) -> Bounded:
    wide = _wide.widened(value.data, np.dtype(f"{value.dtype.kind}8"))
    return dataclasses.replace(value, words=tuple(_wide.to_words(wide)))
