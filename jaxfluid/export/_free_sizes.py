"""The free sizes of an export's inputs, as JAX's symbols."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import export

from jaxfluid.errors import ArgumentError
from jaxfluid.jit import InputSpec

# Ways to name the None at (input, axis), from the loosest. The first that traces is kept.
_NAMINGS: tuple[Callable[[int, int], str], ...] = (
    lambda i, axis: f"size{i}_{axis}",
    lambda i, axis: f"size{i}_{axis}" if axis else "batch_size",
    lambda i, axis: f"axis{axis}_size" if axis else "batch_size",
)


def symbolic_inputs(specs: Sequence[InputSpec]) -> Iterator[list[jax.ShapeDtypeStruct]]:
    """The inputs under each distinct way of tying their `None` sizes, from the loosest."""
    tried: list[list[int]] = []
    free = [(i, a) for i, spec in enumerate(specs) for a, d in enumerate(spec.shape) if d is None]
    for naming in _NAMINGS:
        names = list(itertools.starmap(naming, free))
        if (ties := list(map(names.index, names))) in tried:
            continue
        tried.append(ties)
        if [axis for _, axis in free].count(0) == 1:
            names = [n if a else "batch_size" for n, (_, a) in zip(names, free, strict=True)]
        scope, rest = export.SymbolicScope(), iter(names)
        yield [_symbolic(spec, rest, scope) for spec in specs]


def _symbolic(spec: InputSpec, names: Iterator[str], scope: Any) -> jax.ShapeDtypeStruct:
    text = ", ".join(next(names) if size is None else str(size) for size in spec.shape)
    try:
        shape = export.symbolic_shape(text, scope=scope)
    except ValueError:
        shape = None
    if shape is None or len(shape) != len(spec.shape):
        raise ArgumentError(f"Cannot read the sizes of {spec!r}. Write them like 'n' or '2*n + 1'.")
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))
