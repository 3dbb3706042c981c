"""`to_static`: a model or a function as a compiled, pure function, and the log of its traces."""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, overload

import jax
from jax.extend.core import ClosedJaxpr

from jaxfluid import _compat, _faults, _pytrees, nn
from jaxfluid._checks import optional_number
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import array_type, counted, outline
from jaxfluid.errors import ArgumentError, ArgumentTypeError, CaptureError, JaxfluidWarning
from jaxfluid.jit import flow
from jaxfluid.jit._arguments import Split, join, split
from jaxfluid.jit._guards import Guards, is_tracing_for_jit
from jaxfluid.jit._transposes import with_fewer_transposes
from jaxfluid.sharding import block_on_cpu_devices, constrain_sharding, mesh_of, share_batch, unpad

# Gives a function with its control flow converted, if the capture needs that.
Convert = Callable[[Callable[..., PyTree]], Callable[..., PyTree]]

_settings = {"compile": True}
_WARN_AT_TRACES = 8


class PartialProgram:
    """A pure function that XLA compiles once for each signature; made by `to_static`.

        output, buffers = program(params, buffers, *inputs, key=key)  # of a model
        output = program(*inputs)  # of a function

    Arrays are traced, and any other argument is static.

    Attributes:
        model: The module, or None for a plain function.
        method: Which of the model's methods runs; None for `__call__`.
        max_loop_steps: The bound on each data-dependent loop, or None.
    """

    def __init__(
        self, target: Any, *, method: nn.Method = None, max_loop_steps: int | None = None
    ) -> None:
        if nn.is_model_method(target) and not nn.is_bound(target.__self__):
            target, method = target.__self__, target.__name__
        is_function = callable(target) and not isinstance(target, type) and method is None
        self._model = None if is_function and nn.find_model(target) is None else nn.as_model(target)
        if self._model is None:
            function, name = target, getattr(target, "__name__", type(target).__name__)
            functools.update_wrapper(self, function, updated=())
        else:
            target, name = self._model.module, self._model.name
            kind = type(self._model.unwrapped)
            function = method if callable(method) else getattr(kind, method or "__call__", None)
            if function is None:
                raise ArgumentTypeError(f"{name} has no method {method or '__call__'!r}.")
        self.model = None if self._model is None else self._model.module
        self.method, self.max_loop_steps = method, optional_number("max_loop_steps", max_loop_steps)
        self._function, self._name = function, name
        self._training, self._mode_is_chosen = True, False
        # The model, if it comes from a file and the program does nothing but run it.
        is_stored = self._model is not None and method is None and self._model.signature
        self._stored = self._model if is_stored else None
        self._is_partial = self._stored is not None and self._stored.is_partial
        self._log = _TraceLog(name, argument_names(self), warns=not self._is_partial)
        self._guards = Guards(target, method)
        self._compiled = jax.jit(self._trace, static_argnums=(0, 1))
        self._direct = _for_direct_calls(self._compiled)

    def __repr__(self) -> str:
        name = self._name
        if self.method is not None:
            name += f".{getattr(self.method, '__name__', self.method)}"
        parts = [f"PartialProgram of {name}", f"{'train' if self._training else 'eval'} mode"]
        if self.max_loop_steps is not None:
            parts.append(f"max_loop_steps={self.max_loop_steps}")
        parts.append(f"{counted(self.trace_count, 'signature')} traced")
        return outline(", ".join(parts), self._stored.describe() if self._stored else ())

    def __get__(self, instance: object, owner: type | None = None) -> "PartialProgram | MethodType":
        return self if instance is None or self.model is not None else MethodType(self, instance)

    @property
    def training(self) -> bool:
        """Whether this is the train-mode program."""
        return self._training

    @property
    def trace_count(self) -> int:
        """How often the program has been traced, in either mode. Each piece counts."""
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
        source = None if self._stored else flow.converted_source(self._function)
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

    def jaxpr(self, *args: PyTree, **kwargs: PyTree) -> ClosedJaxpr:
        """The jaxpr of a call with these arguments, to print."""
        traced = self._compiled.trace(*self._arguments(args, kwargs)).jaxpr
        # Without dead code, such as all that was traced before conversion proved necessary.
        live, _ = _compat.without_dead_code(traced, keep_inputs=True)
        return ClosedJaxpr(live, traced.consts)

    def stablehlo(self, *args: PyTree, **kwargs: PyTree) -> str:
        """The StableHLO text of a call with these arguments."""
        return self._compiled.lower(*self._arguments(args, kwargs)).as_text()

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Run the program. Inputs and outputs have the shapes of the model's or the function's."""
        nested = nn.training_mode.value is not None
        if self.model is None and (nested or (args and nn.is_bound(args[0]))):
            # It may use bound layers, whose buffers a jit of its own would fill with dead tracers.
            return flow.capture_inline(
                lambda convert: convert(self._function)(*args, **kwargs), self.max_loop_steps
            )
        if self._is_partial and not nested and _settings["compile"]:
            assert self._stored is not None
            if _compat.is_concrete((args, kwargs)):
                self._check_state(args)
                key = kwargs.pop("key", None)

                def piece(buffers: nn.StateDict, given: PyTree) -> PyTree:
                    return self._run((args[0], buffers, given), {"key": key}, nested)

                return self._stored.run_in_pieces(
                    piece, args[1], args[2:], kwargs, not _compat.is_untraced()
                )
        return self._run(args, kwargs, nested)

    def _run(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], nested: bool) -> PyTree:
        arguments = self._arguments(args, kwargs)
        if nested or not _settings["compile"]:
            with nn.training_mode(None), compiling():
                output, changed, fault = self._compiled(*arguments)
        elif self._stored is not None and _compat.runs_directly_on_cpu():
            output, changed, fault = self._direct(*arguments)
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

    def _check_state(self, args: tuple[PyTree, ...]) -> None:
        if len(args) < 2 or not (hasattr(args[0], "keys") and hasattr(args[1], "keys")):
            raise ArgumentTypeError(
                f"Call the program of {self._name} as program(params, buffers, *inputs), with "
                "the two dicts from jf.init."
            )

    def _arguments(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> tuple[bool, int, PyTree, Split]:
        state = None
        if self.model is not None:
            self._check_state(args)
            state, args = (*args[:2], kwargs.pop("key", None)), args[2:]
        inputs = args, kwargs
        if self._stored is not None:
            inputs = self._stored.keep_64_bits(inputs, are_feeds=True)
        try:
            arrays = split(inputs)
        except ArgumentError:
            if self._model is None:
                check_integers(inputs)  # for a message that says which input it is
                raise
            arrays = split(nn.checked_inputs(self._model, inputs))
        return self._training, self._guards.version(), state, arrays

    def _trace(
        self, training: bool, _version: int, state: PyTree, inputs: Split
    ) -> tuple[Split, nn.StateDict, _faults.Fault | None]:
        mesh = mesh_of(state)

        def body(convert: Convert) -> tuple[PyTree, nn.StateDict]:
            # A copy of the containers, in case a first attempt changes a list.
            args, kwargs = _pytrees.tree_map(lambda leaf: leaf, share_batch(join(*inputs), mesh))
            if self._model is None:
                with nn.training_mode(training):
                    return convert(self._function)(*args, **kwargs), {}

            def call(net: object) -> PyTree:
                return convert(nn.bound_method(net, self.method))(*args, **kwargs)

            params, buffers, key = state
            return constrain_sharding(
                nn.run(self._model, unpad(params), buffers, call, training, key), mesh
            )

        with self._guards.tracing(*(inputs[1].statics if inputs[1] else ())) as read:
            captured, fault = _faults.collect(lambda: flow.capture(body, self.max_loop_steps))
        output, changed = captured
        if is_tracing_for_jit():
            args, kwargs = join(*inputs)
            named = dict(zip(("params", "buffers", "key"), state or (), strict=False))
            self._log.record(args, {"training": training} | kwargs | named, read)
        return split(output, is_result=True), changed, constrain_sharding(fault, mesh)


def _for_direct_calls(compiled: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`compiled`, tuned for a CPU in ways that JAX allows only outside any transformation."""

    def program(training: bool, version: int, state: PyTree, inputs: Split) -> PyTree:
        run = functools.partial(compiled, training, version, state, inputs)
        return with_fewer_transposes(run, is_final=True) if mesh_of(state) is None else run()

    return jax.jit(program, static_argnums=(0, 1), compiler_options=_compat.WIDE_VECTORS)


@overload
def to_static(
    target: object, *, method: nn.Method = None, max_loop_steps: int | None = None
) -> PartialProgram: ...
@overload
def to_static(
    *, method: nn.Method = None, max_loop_steps: int | None = None
) -> Callable[[object], PartialProgram]: ...
def to_static(
    target: object = None, *, method: nn.Method = None, max_loop_steps: int | None = None
) -> PartialProgram | Callable[[object], PartialProgram]:
    """Capture a model, a function or a method as a compiled program, which starts in train mode.

    Python control flow on traced values is converted. It works as a decorator too.

    Args:
        target: A model, a method of one, a plain function, or another program.
        method: For a model, a method's name or a function `(net, *inputs)`.
        max_loop_steps: A bound on each data-dependent loop, which a gradient through it needs.

    Returns:
        The program. That of a model is called as `program(params, buffers, *inputs, key=key)` and
        returns `(output, buffers)`. That of a function is called as the function is.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 2), nn.Dropout(0.5))
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> y, buffers = jf.to_static(model).eval()(params, buffers, jnp.ones((8, 4)))
        >>> y.shape
        (8, 2)
    """
    if target is None:
        return functools.partial(to_static, method=method, max_loop_steps=max_loop_steps)
    if isinstance(target, PartialProgram):
        method = method or target.method
        max_loop_steps = target.max_loop_steps if max_loop_steps is None else max_loop_steps
        target = target._function if target.model is None else target.model
    return PartialProgram(target, method=method, max_loop_steps=max_loop_steps)


declarative = to_static


def enable_to_static(enable: bool) -> None:
    """With False, every program and training step runs eagerly, for `print` and debuggers."""
    _settings["compile"] = bool(enable)


def compiling() -> contextlib.AbstractContextManager[None]:
    """The context in which to call a compiled function, so that it obeys `enable_to_static`."""
    return contextlib.nullcontext() if _settings["compile"] else jax.disable_jit()


# What other packages need of a program.


def loaded_program(layer: object, max_loop_steps: int | None) -> PartialProgram:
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


def with_model(program: PartialProgram, model: object) -> PartialProgram:
    """The program of another model, with the method, the bound and the mode of `program`."""
    twin = PartialProgram(model, method=program.method, max_loop_steps=program.max_loop_steps)
    twin._training, twin._mode_is_chosen = program._training, program._mode_is_chosen
    return twin


def trains_in_train_mode(program: PartialProgram) -> bool:
    """False only for a program on which the user called `.eval()`."""
    return program.training or not program._mode_is_chosen


@nn.model_of.register
def _model_of(program: PartialProgram) -> nn.Model:
    if program._model is None:
        raise ArgumentTypeError(f"{program} is a plain function, with no parameters to train.")
    return program._model


def signature_of(program: PartialProgram) -> nn.Signature | None:
    """The inputs and outputs of `program`, if it does nothing but run a model from a file."""
    return None if program._stored is None else program._stored.signature


def argument_names(program: PartialProgram) -> Sequence[str]:
    """The names of the inputs that `program` takes by position, as far as they are known."""
    if (signature := signature_of(program)) is not None:
        return signature.feed_names
    try:
        parameters = inspect.signature(program._function).parameters.values()
    except (TypeError, ValueError):
        return ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names if program.model is None or nn.is_model_method(program._function) else names[1:]


class _TraceLog:
    """Counts a program's traces. `reasons` says what caused each after the first."""

    def __init__(self, name: str, argument_names: Sequence[str], warns: bool) -> None:
        self.count, self._warns = 0, warns
        self.reasons: list[str] = []
        self._name, self._argument_names = name, argument_names
        self._seen: list[dict[str, str]] = []

    def record(
        self, args: Sequence[PyTree], named: dict[str, PyTree], read: dict[str, str]
    ) -> None:
        """Notes a trace for these arguments; `read` shows the globals and such that it read."""
        names = [*self._argument_names[: len(args)]]
        names += [f"args[{position}]" for position in range(len(names), len(args))]
        signature = {
            name + jax.tree_util.keystr(path): _describe(leaf)
            for name, value in (dict(zip(names, args, strict=True)) | named).items()
            for path, leaf in _pytrees.leaves_with_path(value, lambda node: node is None)
        }
        signature |= {name: text for name, text in read.items() if name not in signature}
        if self._seen:
            # Against the most alike of the recent ones, so that only the cause is named.
            changes = min((_changes(old, signature) for old in reversed(self._seen)), key=len)
            self.reasons.append(
                "; ".join(changes[:3]) or "a container, an object or a JAX setting changed"
            )
        self._seen = [*self._seen[-_WARN_AT_TRACES:], signature]
        self.count += 1
        if self.count == _WARN_AT_TRACES and self._warns:
            warnings.warn(
                f"{self._name} has been traced {self.count} times, last because "
                f"{self.reasons[-1]}. Pad inputs to a few shapes, and pass changing numbers "
                "as arrays.",
                JaxfluidWarning,
                stacklevel=2,
            )


def _changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    if old == new and list(old) != list(new):
        moved = next(a for a, b in zip(new, old, strict=True) if a != b)
        return [f"{moved} changed its place"]
    return [
        f"{name} changed from {old.get(name, 'absent')} to {new.get(name, 'absent')}"
        for name in new | old
        if old.get(name) != new.get(name)
    ]


def _describe(leaf: object) -> str:
    if not isinstance(leaf, jax.Array):
        return repr(leaf)
    return "weak " * jax.typeof(leaf).weak_type + array_type(leaf)
