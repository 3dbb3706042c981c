"""Traces a program into an export: both modes and their gradients, with free sizes."""

import contextlib
import functools
import itertools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import export

from jaxfluid import _faults, _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError, JaxfluidWarning
from jaxfluid.export import _stablehlo
from jaxfluid.export._layers import KEY, KEY_IMPL, ExportedLayer, Mode, Record
from jaxfluid.export._signature import (
    InputSpec,
    Nesting,
    nesting_of,
    order_sensitive,
    top_level,
    unflatten,
)
from jaxfluid.jit import PartialProgram, argument_names, inlined, signature_of, to_static
from jaxfluid.nn import StateDict, model_of

_FOLDER = re.compile(r"(?<![\w:/])(?:/[^/\n\"',:]+)+/(?=[^/\s]+\.py)")
_PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")
# A program that traces the same with its dicts reversed and rotated does not use their order.
_Reordering = Callable[[list[str]], list[str]]
_REORDERINGS: tuple[_Reordering, ...] = (lambda keys: keys[::-1], lambda keys: keys[1:] + keys[:1])


def export_program(
    program: object,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    input_spec: Sequence[PyTree] | None,
    fetch_names: Sequence[str] | None = None,
    gradient: bool = True,
    precision: str | None = None,
) -> Record:
    """The record of `program`, for any weights with the shapes of `params` and `buffers`."""
    program = checked_program(program, params, buffers)
    model = program.model
    if precision not in (None, *_PRECISIONS):
        raise ArgumentError(f"precision is {precision!r}. Use one of {', '.join(_PRECISIONS)}.")
    if precision is not None and isinstance(model, ExportedLayer):
        raise ArgumentError(
            "The precision of a loaded export is fixed. Leave precision out, or export its source."
        )
    if (signature := signature_of(program)) is not None:
        is_unchanged = input_spec is None and fetch_names is None and gradient
        if isinstance(model, ExportedLayer) and is_unchanged:
            return model.export.record
        input_spec = signature.input_spec if input_spec is None else input_spec
        fetch_names = signature.fetch_names if fetch_names is None else fetch_names
    arguments = Arguments(program, params, buffers, input_spec)
    with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
        evaluate, train = _trace_modes(program, arguments)
        names = name_fetches(evaluate.mode["outputs"], fetch_names)
        same = not isinstance(train, str) and _equal(evaluate.mode, train.mode)
        kept = [evaluate] if same or isinstance(train, str) else [evaluate, train]
        feeds = {name: order_sensitive(nesting) for name, nesting in arguments.feeds.items()}
        if feeds != arguments.feeds and all(trace.ignores_order() for trace in kept):
            feeds = arguments.feeds
        for trace in kept if gradient else ():
            trace.mode["backward"] = trace.gradient()
    return Record(
        jax_version=jax.__version__,
        params=list(params),
        buffers=list(buffers),
        feeds=feeds,
        fetch_names=names,
        eval=evaluate.mode,
        train=None if same else train if isinstance(train, str) else train.mode,
    )


def checked_program(
    program: object, params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]
) -> PartialProgram:
    """`program` as a `PartialProgram`, if these are its weights."""
    program = program if isinstance(program, PartialProgram) else to_static(program)
    if program.model is not None:
        model_of(program).variables.check(params, buffers)
    elif params or buffers:
        raise ArgumentError("A plain function has no weights. Pass {} as params and as buffers.")
    return program


class Arguments:
    """What an export takes: its weights' shapes, and its inputs' nestings and specs.

    Attributes:
        examples: For each spec the array that it was made from, or None.
    """

    def __init__(
        self,
        program: PartialProgram,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        input_spec: Sequence[PyTree] | None,
    ) -> None:
        if not isinstance(input_spec, list | tuple | None):
            raise ArgumentTypeError(
                f"input_spec is {input_spec!r}. Pass a list with a jf.InputSpec for each input."
            )
        self.params, self.buffers = list(params), list(buffers)
        self.weights = [_weight(key, value) for key, value in (*params.items(), *buffers.items())]
        self.nestings: list[Nesting] = []
        self.feeds: dict[str, Nesting] = {}
        self.specs: list[InputSpec] = []
        self.examples: list[PyTree] = []
        defaults = argument_names(program)
        for i, item in enumerate(input_spec or ()):
            leaves: list[PyTree] = []
            self.nestings.append(nesting_of(item, f"input_spec[{i}]", leaves))
            self.specs += [
                x if isinstance(x, InputSpec) else InputSpec(x.shape, x.dtype) for x in leaves
            ]
            self.examples += [x if hasattr(x, "__array__") else None for x in leaves]
            if not leaves:  # a static argument, which becomes part of the program
                continue
            name = item.name if isinstance(item, InputSpec) else None
            name = name or (defaults[i] if i < len(defaults) else f"x{i}")
            if name in self.feeds:
                raise ArgumentError(f"Two inputs are named {name!r}. Rename one in input_spec.")
            self.feeds[name] = self.nestings[-1]

    def unflatten(self, arrays: Sequence[PyTree]) -> tuple[StateDict, StateDict, list[PyTree]]:
        """`(params, buffers, inputs)`, from the arrays of all three in that order."""
        rest = iter(arrays)
        params = {name: next(rest) for name in self.params}
        buffers = {name: next(rest) for name in self.buffers}
        return params, buffers, [unflatten(nesting, rest) for nesting in self.nestings]


def _trace_modes(program: PartialProgram, arguments: Arguments) -> tuple["_Trace", "_Trace | str"]:
    """Eval, and train or why it failed, under the loosest naming of sizes that works."""
    eval_only, failure = None, None
    for inputs in symbolic_inputs(arguments.specs):
        evaluate = None
        try:
            evaluate = _Trace(program.eval(), arguments, inputs)
            return evaluate, _Trace(program.train(), arguments, inputs)
        except Exception as error:  # the user's code may raise anything
            failure = error
            if evaluate is not None and eval_only is None:
                eval_only = evaluate, reason(error)
    if eval_only is not None:
        message = f"Only eval mode is exported, because train mode failed: {eval_only[1]}."
        warnings.warn(message, JaxfluidWarning, stacklevel=4)
        return eval_only
    assert failure is not None
    raise untraceable(arguments.specs, failure) from failure


def untraceable(specs: Sequence[InputSpec], failure: Exception) -> CaptureError:
    """The error for a program that raised `failure` when it was traced for `specs`."""
    advice = "Check that input_spec has an entry of the right shape for each input."
    if any(not isinstance(size, int) for spec in specs for size in spec.shape):
        advice += (
            " A None size is symbolic: write x.shape[0], not len(x), and do not loop "
            "over it. Sizes that must agree or be multiples take names, such as 'n' and '32*n'."
        )
    return CaptureError(
        f"Cannot export the program for [{', '.join(map(str, specs))}]: {reason(failure)}. {advice}"
    )


class _Trace:
    """One mode of a program, traced for `inputs`. Its `mode` has no gradient yet."""

    def __init__(
        self,
        program: PartialProgram,
        arguments: Arguments,
        inputs: list[jax.ShapeDtypeStruct],
        reorder: _Reordering = list,
    ) -> None:
        self._program, self._arguments, self._inputs = program, arguments, inputs
        self._reorder, self._shapes = reorder, [KEY, *arguments.weights, *inputs]
        exported, reads = _stablehlo.lower(self._forward, self._shapes)
        self._results = exported.out_avals
        self.mode = Mode(
            forward=_stablehlo.serialize(exported),
            backward="it was exported without one",
            outputs=self._outputs,
            changed=self._changed,
            draws=reads[0],
            faults=self._faults,
        )

    def _forward(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        """The function that `Mode` describes."""
        results, fault = _faults.collect(lambda: self._call(*arrays))
        sites = fault.sites if fault else ()
        self._faults = [(site.error.__name__, site.message) for site in sites]
        return (*results, fault.code, fault.value) if fault else results

    def _call(self, key: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        params, buffers, args = self._arguments.unflatten(arrays)
        args = _reordered(args, self._reorder)
        if self._program.model is None:
            output, after = self._program(*args), {}
        else:
            key = jax.random.wrap_key_data(key, impl=KEY_IMPL)
            output, after = self._program(params, buffers, *args, key=key)
        results: list[jax.Array] = []
        output = tuple(output) if isinstance(output, list) else output
        self._outputs = nesting_of(output, "The output", results)
        self._changed = [name for name in buffers if after[name] is not buffers[name]]
        return (*results, *(after[name] for name in self._changed))

    def gradient(self) -> np.ndarray | str:
        """The serialised gradient, in the form that `Opaque` takes, or why there is none."""
        count, results = len(self._shapes), self._results
        sources, targets = _stablehlo.floating(self._shapes), _stablehlo.floating(results)
        if not (sources and targets):
            return "no floating-point output depends on a floating-point input"

        def backward(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            def of_floats(*floats: jax.Array) -> list[jax.Array]:
                given = dict(zip(sources, floats, strict=True))
                outputs = self._forward(*(given.get(i, arrays[i]) for i in range(count)))
                return [outputs[i] for i in targets]

            _, pullback = jax.vjp(of_floats, *(arrays[i] for i in sources))
            return pullback(list(arrays[count:]))

        cotangents = [jax.ShapeDtypeStruct(results[i].shape, results[i].dtype) for i in targets]
        try:
            return _stablehlo.serialize(_stablehlo.lower(backward, [*self._shapes, *cotangents])[0])
        except Exception as error:  # reported if the loaded program is ever differentiated
            return reason(error)

    def ignores_order(self) -> bool:
        """Whether the program traces the same with the keys of its dicts in other orders."""
        trace = functools.partial(_Trace, inlined(self._program), self._arguments, self._inputs)
        try:
            first = trace().mode
            return all(_equal(first, trace(reorder).mode) for reorder in _REORDERINGS)
        except Exception:  # the user's code may raise anything
            return False


def _reordered(tree: PyTree, reorder: _Reordering) -> PyTree:
    def visit(node: PyTree) -> PyTree:
        if not _pytrees.is_reordered(node):
            return node
        return {key: _reordered(node[key], reorder) for key in reorder(list(node))}

    return jax.tree.map(visit, tree, is_leaf=_pytrees.is_reordered)


def _equal(a: Mode, b: Mode) -> bool:
    # By repr, since the static outputs 1, 1.0 and True are equal.
    first, second = (repr((mode["outputs"], mode["changed"], mode["faults"])) for mode in (a, b))
    return first == second and np.array_equal(a["forward"], b["forward"])


def _weight(key: str, value: PyTree) -> jax.ShapeDtypeStruct:
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        raise ArgumentTypeError(
            f"{key!r} is a {type(value).__name__}, which an export cannot take as a weight. Keep "
            "plain arrays of numbers in params and buffers."
        )
    check_integers(value, repr(key))
    return jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(value.dtype))


def name_fetches(outputs: Nesting, given: Sequence[str] | None) -> list[str]:
    keys = list(top_level(outputs))
    if given is None:
        return [key if isinstance(key, str) else f"output{key}" for key in keys]
    names = [given] if isinstance(given, str) else list(map(str, given))
    if not len(keys) == len(names) == len(set(names)):
        raise ArgumentError(
            f"fetch_names is {names}, but the program has {len(keys)} outputs. Give each one name."
        )
    return names


def reason(error: Exception) -> str:
    """The gist of `error`, with any file's folder left out, since it may be stored."""
    text = _FOLDER.sub("", str(error).strip().partition("\n\n")[0]) or type(error).__name__
    return textwrap.shorten(text, 600).rstrip(".")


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


def _symbolic(
    spec: InputSpec, names: Iterator[str], scope: export.SymbolicScope
) -> jax.ShapeDtypeStruct:
    text = ", ".join(next(names) if size is None else str(size) for size in spec.shape)
    try:
        shape = export.symbolic_shape(text, scope=scope)
    except ValueError:
        shape = None
    if shape is None or len(shape) != len(spec.shape):
        raise ArgumentError(f"Cannot read the sizes of {spec!r}. Write them like 'n' or '2*n + 1'.")
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))
