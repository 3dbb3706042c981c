"""`to_static`: a model or a function as a compiled, pure function."""

import contextlib
import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

import flax.linen as linen
import jax

from jaxfluid.errors import ArgumentError, ArgumentTypeError, LoopBoundError
from jaxfluid.jit import flow
from jaxfluid.jit._signature import join, split
from jaxfluid.jit._traces import TraceLog
from jaxfluid.nn._apply import Method, bound_method, run
from jaxfluid.nn._layer import training_mode
from jaxfluid.nn._variables import layout
from jaxfluid.sharding import unpad
from jaxfluid.sharding._pace import keep_pace
from jaxfluid.sharding._traced import mesh_of, settle, share_batch
from jaxfluid.utils import extract_args

_settings = {"compile": True}


def enable_to_static(enable: bool) -> None:
    """With False, every program and training step runs eagerly, for `print` and debuggers."""
    _settings["compile"] = bool(enable)


def compiling() -> contextlib.AbstractContextManager[Any]:
    """The context in which to call a compiled function, so that it obeys `enable_to_static`."""
    return contextlib.nullcontext() if _settings["compile"] else jax.disable_jit()


class PartialProgram:
    """A pure function that XLA compiles once for each signature; made by `to_static`.

        output, buffers = program(params, buffers, *inputs, key=key)  # of a model
        output = program(*inputs)  # of a function

    Arrays are traced, and any other argument is static.

    Attributes:
        model: the module, or None for a plain function.
        method: which of the model's methods runs; None for `__call__`.
    """

    def __init__(
        self, target: Any, method: Method = None, max_loop_steps: int | None = None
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
        self.method, self.max_loop_steps = method, checked_bound(max_loop_steps)
        self._function, self._name, self._training = function, name, True
        self._log = TraceLog(name, _argument_names(function)[self.model is not None :])
        self._compiled = jax.jit(self._trace, static_argnums=0)

    def __repr__(self) -> str:
        return f"<PartialProgram of {self._name}, in {'train' if self._training else 'eval'} mode>"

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
        """For each trace after the first, which argument caused it."""
        return list(self._log.reasons)

    def train(self) -> "PartialProgram":
        """The program with dropout on and batch norm updating; this one is left as it is."""
        return self._in_mode(True)

    def eval(self) -> "PartialProgram":
        """The program with dropout off and batch norm fixed; this one is left as it is."""
        return self._in_mode(False)

    def jaxpr(self, *args: Any, **kwargs: Any) -> Any:
        """The jaxpr of a call with these arguments, to print."""
        return self._compiled.trace(*self._arguments(args, kwargs)).jaxpr

    def stablehlo(self, *args: Any, **kwargs: Any) -> str:
        """The StableHLO text of a call with these arguments."""
        return self._compiled.lower(*self._arguments(args, kwargs)).as_text()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        nested = training_mode.value is not None
        if self.model is None and (nested or (args and getattr(args[0], "scope", None))):
            # It may use bound layers, whose buffers a jit of its own would fill with dead tracers.
            return flow.capture_inline(
                lambda convert: convert(self._function)(*args, **kwargs), self.max_loop_steps
            )
        arguments = self._arguments(args, kwargs)
        if nested or not _settings["compile"]:
            with training_mode(None), compiling():
                output, changed, overflow = self._compiled(*arguments)
        else:
            output, changed, overflow = self._compiled(*arguments)
        keep_pace(output)
        if overflow is not None:
            check_overflow(overflow, self._name, self.max_loop_steps)
        return join(*output) if self.model is None else (join(*output), {**args[1], **changed})

    def _in_mode(self, training: bool) -> "PartialProgram":
        program = copy.copy(self)
        program._training = training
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
        return self._training, state, split((args, kwargs))

    def _trace(self, training: bool, state: Any, inputs: Any) -> Any:
        mesh = mesh_of(state)

        def body(convert: Any) -> Any:
            # A copy of the containers, in case a first attempt changes a list.
            args, kwargs = jax.tree.map(lambda leaf: leaf, share_batch(join(*inputs), mesh))
            if self.model is None:
                with training_mode(training):
                    return convert(self._function)(*args, **kwargs), {}

            def call(net: Any) -> Any:
                return convert(bound_method(net, self.method))(*args, **kwargs)

            params, buffers, key = state
            return settle(run(self.model, unpad(params), buffers, call, training, key), mesh)

        (output, changed), overflow = flow.capture(body, self.max_loop_steps)
        if not jax.config.values["jax_disable_jit"]:
            args, kwargs = join(*inputs)
            named = dict(zip(("params", "buffers", "key"), state or (), strict=False))
            self._log.record(args, {"training": training} | kwargs | named)
        return split(output, is_result=True), changed, None if overflow is False else overflow


def check_overflow(overflow: Any, name: str, bound: int | None) -> None:
    """Raise if a loop hit its bound. Under an outer trace that is unknown; the result is NaN."""
    if isinstance(overflow, jax.core.Tracer):
        flow.report_overflow(overflow)
    elif overflow:
        raise LoopBoundError(
            f"A loop in {name} was still running after max_loop_steps{f'={bound}' * bool(bound)} "
            "steps. Raise max_loop_steps, or check that the loop ends."
        )


def checked_bound(bound: Any) -> int | None:
    if bound is not None and not (hasattr(bound, "__index__") and bound >= 1):
        raise ArgumentError(f"max_loop_steps must be a whole number from 1, got {bound!r}.")
    return bound


def as_model(model: Any) -> linen.Module:
    """The linen module of a model, or of a program of one."""
    if isinstance(model, PartialProgram):
        if model.model is None:
            raise ArgumentTypeError(f"{model} is a plain function, with no parameters to train.")
        return model.model
    layout(model)
    return model


def _argument_names(function: Any) -> list[str]:
    try:
        return extract_args(function)
    except ArgumentTypeError:
        return []


@overload
def to_static(
    target: Any, *, method: Method = None, max_loop_steps: int | None = None
) -> PartialProgram: ...
@overload
def to_static(*, max_loop_steps: int | None = None) -> Callable[[Any], PartialProgram]: ...
def to_static(
    target: Any = None, *, method: Method = None, max_loop_steps: int | None = None
) -> Any:
    """Capture a model, a function or a method as a program, which starts in train mode.

    Python control flow on traced values is converted. It works as a decorator too.

    Args:
        method: for a model, a method's name or a function `(net, *inputs)`.
        max_loop_steps: a bound on each data-dependent loop, which a gradient through it needs.
    """
    if target is None:
        return functools.partial(PartialProgram, method=method, max_loop_steps=max_loop_steps)
    if isinstance(target, PartialProgram):
        inner = target._function if target.model is None else target.model
        return PartialProgram(
            inner, method or target.method, max_loop_steps or target.max_loop_steps
        )
    return PartialProgram(target, method, max_loop_steps)


declarative = to_static
