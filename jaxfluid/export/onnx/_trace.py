"""A program's eval mode as a jaxpr with free sizes, and the names of its inputs and outputs."""

import collections
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxfluid import _compat, _faults
from jaxfluid.errors import ArgumentError, CaptureError, JaxfluidWarning
from jaxfluid.export._export import Arguments, name_fetches, reason, symbolic_inputs, untraceable
from jaxfluid.export._layers import StoredLayer
from jaxfluid.export._signature import InputSpec, Nesting, nesting_of, top_level
from jaxfluid.jit import PartialProgram, signature_of
from jaxfluid.nn import model_of

# The total stride of most networks that join feature maps of several scales.
_STRIDE = 32


@dataclasses.dataclass(frozen=True)
class Traced:
    """A program from `(*weights, *inputs)` to its outputs, and a fault's code if it has sites.

    Attributes:
        feeds: For each input its free sizes, and the dtype of its spec.
        fetches: For each output the dtype that the ONNX model gives.
    """

    jaxpr: core.ClosedJaxpr
    feeds: dict[str, jax.ShapeDtypeStruct]
    fetches: dict[str, np.dtype]
    sites: tuple[_faults.Site, ...]


def run(program: PartialProgram, arguments: Arguments, *arrays: Any) -> tuple[Nesting, list[Any]]:
    """The nesting and the arrays of the output for `(*weights, *inputs)`. It gets no key."""
    params, buffers, args = arguments.unflatten(arrays)
    output = program(*args) if program.model is None else program(params, buffers, *args)[0]
    results: list[Any] = []
    return nesting_of(output, "The output", results), results


def trace(
    program: PartialProgram, arguments: Arguments, fetch_names: Sequence[str] | None
) -> Traced:
    """`program`, under the loosest naming of its free sizes that works."""
    failures = []
    for specs in _readings(arguments.specs):
        for inputs in symbolic_inputs(specs):
            try:
                jaxpr, outputs, sites = _trace(program, arguments, inputs)
            except Exception as error:  # the user's code may raise anything
                failures.append(error)
                continue
            if specs is not arguments.specs:
                warnings.warn(
                    f"The ONNX model takes [{', '.join(map(str, specs))}], and refuses other "
                    "sizes, since the program cannot be traced for all. To choose, give "
                    "jf.save_program an input_spec with such multiples.",
                    JaxfluidWarning,
                    stacklevel=5,
                )
            feeds = [leaf for item in arguments.feeds.items() for leaf in _leaf_names(*item)]
            tops = zip(name_fetches(outputs, fetch_names), top_level(outputs).values(), strict=True)
            fetches = [leaf for item in tops for leaf in _leaf_names(*item)]
            _check_names(feeds, fetches)
            types = [
                jax.ShapeDtypeStruct(x.shape, spec.dtype)
                for x, spec in zip(inputs, specs, strict=True)
            ]
            dtypes = _fetch_types(program, [out.dtype for out in jaxpr.out_avals[: len(fetches)]])
            return Traced(
                jaxpr,
                dict(zip(feeds, types, strict=True)),
                dict(zip(fetches, dtypes, strict=True)),
                sites,
            )
    raise _refusal(program, arguments.specs, failures[0]) from failures[0]


def _refusal(program: PartialProgram, specs: list[InputSpec], failure: Exception) -> CaptureError:
    text = reason(failure)
    if "key=" in text:
        return CaptureError(
            "The program draws random numbers in eval mode, and an ONNX model has no key. Make "
            f"them an input. It said: {text}."
        )
    is_partial = program.model is not None and model_of(program).is_partial
    if is_partial and isinstance(failure, CaptureError):
        return CaptureError(
            f"{text.partition('. ')[0]}. Shapes that depend on the data cannot be converted to "
            "ONNX. Load the program with fetch= a value before that, and compute the rest outside."
        )
    return untraceable(specs, failure)


def _readings(specs: list[InputSpec]) -> Iterator[list[InputSpec]]:
    """`specs`, and then with the free sizes of its images as multiples of a stride."""
    yield specs
    strided = []
    for spec in specs:
        shape = list(spec.shape)
        for axis in range(1, len(shape) if len(shape) >= 4 else 0):
            shape[axis] = f"{_STRIDE}*axis{axis}_steps" if shape[axis] is None else shape[axis]
        strided.append(InputSpec(shape, spec.dtype, spec.name))
    if strided != specs:
        yield strided


def _trace(
    program: PartialProgram, arguments: Arguments, inputs: Sequence[jax.ShapeDtypeStruct]
) -> tuple[core.ClosedJaxpr, Nesting, tuple[_faults.Site, ...]]:
    found: dict[str, Any] = {}

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        def call() -> list[jax.Array]:
            found["outputs"], results = run(program, arguments, *arrays)
            return results

        results, fault = _faults.collect(call)
        found["sites"] = fault.sites if fault else ()
        return [*results, fault.code] if fault else results

    traced = jax.make_jaxpr(forward)(*arguments.weights, *inputs)
    live, _ = _compat.without_dead_code(traced, keep_inputs=True)
    return core.ClosedJaxpr(live, traced.consts), found["outputs"], found["sites"]


def _leaf_names(name: str, nesting: Nesting) -> Iterator[str]:
    if nesting[0] == "array":
        yield name
    elif nesting[0] != "static":
        for key, child in nesting[1].items():
            yield from _leaf_names(f"{name}.{key}", child)


def _check_names(feeds: list[str], fetches: list[str]) -> None:
    if not fetches:
        raise ArgumentError("The program returns no array, so there is nothing to convert.")
    for name, count in collections.Counter(feeds + fetches).items():
        if count > 1 or not name:
            raise ArgumentError(
                f"ONNX needs a name of its own for each input and output, which {name!r} is not. "
                "Rename it in input_spec or fetch_names."
            )


def _fetch_types(program: PartialProgram, dtypes: list[np.dtype]) -> list[np.dtype]:
    """`dtypes`, but 64 bits wide where a Paddle program declares that, and without bfloat16."""
    if signature_of(program) is not None and isinstance(program.model, StoredLayer):
        declared = [str(kind).partition("[")[0] for kind in program.model._output_types()]
        if len(declared) == len(dtypes):
            pairs = zip(declared, dtypes, strict=True)
            dtypes = [np.dtype(a) if a in ("int64", "float64") else b for a, b in pairs]
    return [np.dtype(np.float32) if dtype == jax.dtypes.bfloat16 else dtype for dtype in dtypes]
