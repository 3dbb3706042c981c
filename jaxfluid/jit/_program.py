"""`to_static`: a model or a function as a compiled, pure function."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, overload

import flax.linen as linen
import jax
from jax.extend.core import ClosedJaxpr

from jaxfluid import _compat, _faults, _pytrees
from jaxfluid._checks import optional_number
from jaxfluid._inputs import checked_inputs
from jaxfluid._repr import counted, outline
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError
from jaxfluid.jit import flow
from jaxfluid.jit._eager import compiling, is_enabled, is_tracing_for_jit
from jaxfluid.jit._guards import Guards
from jaxfluid.jit._signature import join, split
from jaxfluid.jit._stored_layer import StoredLayer, describe_stored
from jaxfluid.jit._traces import TraceLog
from jaxfluid.nn import Method, bound_method, layout, run, training_mode
from jaxfluid.sharding import block_on_cpu_devices, constrain_sharding, mesh_of, share_batch, unpad


class PartialProgram:
    """A pure function that XLA compiles once for each signature; made by `to_static`.

        output, buffers = program(params, buffers, *inputs, key=key)  # of a model
        output = program(*inputs)  # of a function

    Arrays are traced, and any other argument is static.

    Attributes:
        model: the module, or None for a plain function.
        method: which of the model's methods runs; None for `__call__`.
        max_loop_steps: the bound on each data-dependent loop, or None.
    """

    def __init__(
        self, target: Any, *, method: Method = None, max_loop_steps: int | None = None
    ) -> None:
        if (
            isinstance(getattr(target, "__self__", None), linen.Module)
            and not target.__self__.scope
        ):
            target, method = target.__self__, target.__name__
        self.model: linen.Module | None = None
        if isinstance(target, linen.Module | type) or method is not None or not callable(target):
            layout(target)
            self.model, name = target, type(target).__name__
            function = (
                method if callable(method) else getattr(type(target), method or "__call__", None)
            )
            if function is None:
                raise ArgumentTypeError(f"{name} has no method {method or '__call__'!r}.")
        else:
            function, name = target, getattr(target, "__name__", type(target).__name__)
            functools.update_wrapper(self, function, updated=())
        self.method, self.max_loop_steps = method, optional_number("max_loop_steps", max_loop_steps)
        self._function, self._name, self._training = function, name, True
        self._mode_is_chosen = False
        self._log = TraceLog(name, argument_names(self))
        self._guards = Guards(target, method)
        stored = stored_layer(self)
        self._paddle_program: Any = stored if hasattr(type(stored), "_keep_64_bits") else None
        self._compiled = jax.jit(self._trace, static_argnums=(0, 1))

    def __repr__(self) -> str:
        name = self._name
        if self.method is not None:
            name += f".{getattr(self.method, '__name__', self.method)}"
        parts = [f"PartialProgram of {name}", f"{'train' if self._training else 'eval'} mode"]
        if self.max_loop_steps is not None:
            parts.append(f"max_loop_steps={self.max_loop_steps}")
        parts.append(f"{counted(self.trace_count, 'signature')} traced")
        stored = stored_layer(self)
        return outline(", ".join(parts), () if stored is None else describe_stored(stored))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None or self.model is not None else MethodType(self, instance)

    @property
    def training(self) -> bool:
        """Whether this is the train-mode program."""
        return self._training

    @property
    def trace_count(self) -> int:
        """How often the program has been traced, in either mode."""
        return self._log.count

    @property
    def retraces(self) -> list[str]:
        """For each trace after the first, which argument or global caused it."""
        return list(self._log.reasons)

    @property
    def code(self) -> str:
        """The Python source of the function or method, with its control flow converted.

        What it calls is converted in turn, but is not shown. Library code is left as it is.
        """
        source = None if stored_layer(self) else flow.converted_source(self._function)
        if source is None:
            raise CaptureError(
                f"The source of {self._name} is not at hand. Print program.jaxpr(...) or "
                "program.stablehlo(...) instead."
            )
        return source

    def train(self) -> "PartialProgram":
        """The program with dropout on and batch norm updating; this one is left as it is."""
        return self._in_mode(True)

    def eval(self) -> "PartialProgram":
        """The program with dropout off and batch norm fixed; this one is left as it is."""
        return self._in_mode(False)

    def jaxpr(self, *args: Any, **kwargs: Any) -> Any:
        """The jaxpr of a call with these arguments, to print."""
        traced = self._compiled.trace(*self._arguments(args, kwargs)).jaxpr
        # Without dead code, such as all that was traced before conversion proved necessary.
        live, _ = _compat.without_dead_code(traced, keep_inputs=True)
        return ClosedJaxpr(live, traced.consts)

    def stablehlo(self, *args: Any, **kwargs: Any) -> str:
        """The StableHLO text of a call with these arguments."""
        return self._compiled.lower(*self._arguments(args, kwargs)).as_text()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the program. Inputs and outputs have the shapes of the model's or the function's."""
        nested = training_mode.value is not None
        if self.model is None and (nested or (args and getattr(args[0], "scope", None))):
            # It may use bound layers, whose buffers a jit of its own would fill with dead tracers.
            return flow.capture_inline(
                lambda convert: convert(self._function)(*args, **kwargs), self.max_loop_steps
            )
        arguments = self._arguments(args, kwargs)
        if nested or not is_enabled():
            with training_mode(None), compiling():
                output, changed, fault = self._compiled(*arguments)
        else:
            output, changed, fault = self._compiled(*arguments)
        block_on_cpu_devices(output)
        if fault is not None:
            output = _faults.report(fault, output, here=nested)
        return join(*output) if self.model is None else (join(*output), {**args[1], **changed})

    def _in_mode(self, training: bool) -> "PartialProgram":
        program = copy.copy(self)
        program._training, program._mode_is_chosen = training, True
        return program

    def _arguments(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        state = None
        if self.model is not None:
            if len(args) < 2 or not (hasattr(args[0], "keys") and hasattr(args[1], "keys")):
                raise ArgumentTypeError(
                    f"Call the program of {self._name} as program(params, buffers, *inputs), with "
                    "the two dicts from jf.init."
                )
            state, args = (*args[:2], kwargs.pop("key", None)), args[2:]
        inputs = args, kwargs
        if self._paddle_program is not None:
            inputs = self._paddle_program._keep_64_bits(inputs, are_feeds=True)
        try:
            arrays = split(inputs)
        except ArgumentError:
            arrays = split(checked_inputs(self.model, inputs))
        return self._training, self._guards.version(), state, arrays

    def _trace(self, training: bool, _version: int, state: Any, inputs: Any) -> Any:
        mesh = mesh_of(state)

        def body(convert: Any) -> Any:
            # A copy of the containers, in case a first attempt changes a list.
            args, kwargs = _pytrees.tree_map(lambda leaf: leaf, share_batch(join(*inputs), mesh))
            if self.model is None:
                with training_mode(training):
                    return convert(self._function)(*args, **kwargs), {}

            def call(net: Any) -> Any:
                return convert(bound_method(net, self.method))(*args, **kwargs)

            params, buffers, key = state
            return constrain_sharding(
                run(self.model, unpad(params), buffers, call, training, key), mesh
            )

        with self._guards.tracing(*(inputs[1].statics if inputs[1] else ())) as read:
            captured, fault = _faults.collect(lambda: flow.capture(body, self.max_loop_steps))
        output, changed = captured
        if is_tracing_for_jit():
            args, kwargs = join(*inputs)
            named = dict(zip(("params", "buffers", "key"), state or (), strict=False))
            self._log.record(args, {"training": training} | kwargs | named, read)
        return split(output, is_result=True), changed, constrain_sharding(fault, mesh)


def loaded_program(layer: StoredLayer, max_loop_steps: int | None) -> PartialProgram:
    """The program of a layer from a file: it is called in eval mode, but trains in train mode."""
    program = PartialProgram(layer, max_loop_steps=max_loop_steps)
    program._training = False
    return program


def inlined(program: PartialProgram) -> PartialProgram:
    """A twin whose operations go straight into its caller's trace, and whose traces are its own."""
    twin = to_static(program)
    twin._training = program._training
    twin._compiled = jax.jit(twin._trace, static_argnums=(0, 1), inline=True)
    return twin


def trains_in_train_mode(model: Any) -> bool:
    """False only for a program on which the user called `.eval()`."""
    return not (isinstance(model, PartialProgram) and model._mode_is_chosen) or model.training


def as_model(model: Any) -> linen.Module:
    """The linen module of a model, or of a program of one."""
    if isinstance(model, PartialProgram):
        if model.model is None:
            raise ArgumentTypeError(f"{model} is a plain function, with no parameters to train.")
        return model.model
    layout(model)
    return model


def stored_layer(program: PartialProgram) -> StoredLayer | None:
    """The layer from a file, if `program` does nothing but run one."""
    model = program.model
    return model if isinstance(model, StoredLayer) and program.method is None else None


def argument_names(program: PartialProgram) -> Sequence[str]:
    """The names of the inputs that `program` takes by position, as far as they are known."""
    if (stored := stored_layer(program)) is not None:
        return stored.feed_names
    try:
        parameters = inspect.signature(program._function).parameters.values()
    except (TypeError, ValueError):
        return ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    is_bound = isinstance(getattr(program._function, "__self__", None), linen.Module)
    return names if program.model is None or is_bound else names[1:]


@overload
def to_static(
    target: Any, *, method: Method = None, max_loop_steps: int | None = None
) -> PartialProgram: ...
@overload
def to_static(
    *, method: Method = None, max_loop_steps: int | None = None
) -> Callable[[Any], PartialProgram]: ...
def to_static(
    target: Any = None, *, method: Method = None, max_loop_steps: int | None = None
) -> Any:
    """Capture a model, a function or a method as a program, which starts in train mode.

        output, buffers = to_static(model)(params, buffers, *inputs, key=key)
        output = to_static(function)(*inputs)

    Python control flow on traced values is converted. It works as a decorator too.

    Args:
        method: for a model, a method's name or a function `(net, *inputs)`.
        max_loop_steps: a bound on each data-dependent loop, which a gradient through it needs.
    """
    if target is None:
        return functools.partial(to_static, method=method, max_loop_steps=max_loop_steps)
    if isinstance(target, PartialProgram):
        method = method or target.method
        max_loop_steps = target.max_loop_steps if max_loop_steps is None else max_loop_steps
        target = target._function if target.model is None else target.model
    return PartialProgram(target, method=method, max_loop_steps=max_loop_steps)


declarative = to_static
