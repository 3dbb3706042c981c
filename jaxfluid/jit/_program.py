"""`to_static`: a model as a compiled, pure function."""

import copy
from collections.abc import Mapping
from typing import Any

import flax.linen as linen
import jax

from jaxfluid.jit._signature import join, split
from jaxfluid.nn._apply import Method, bound_method, run
from jaxfluid.nn._variables import StateDict, layout
from jaxfluid.utils import check_integers


class PartialProgram:
    """`output, buffers = program(params, buffers, *inputs, key=key)`, compiled by XLA."""

    def __init__(self, model: linen.Module, method: Method = None) -> None:
        layout(model)

        def program(training: bool, params: Any, buffers: Any, key: Any, inputs: Any) -> Any:
            args, kwargs = join(*inputs)

            def call(net: Any) -> Any:
                return bound_method(net, method)(*args, **kwargs)

            output, changed = run(model, params, buffers, call, training, key)
            return split(output), changed

        self._compiled = jax.jit(program, static_argnums=0)
        self._training = True

    @property
    def training(self) -> bool:
        """Whether this is the train-mode program."""
        return self._training

    def train(self) -> "PartialProgram":
        """The program with dropout on and batch norm updating; this one is left as it is."""
        return self._in_mode(True)

    def eval(self) -> "PartialProgram":
        """The program with dropout off and batch norm fixed; this one is left as it is."""
        return self._in_mode(False)

    def _in_mode(self, training: bool) -> "PartialProgram":
        program = copy.copy(self)
        program._training = training
        return program

    def __call__(
        self,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        /,
        *args: Any,
        key: jax.Array | None = None,
        **kwargs: Any,
    ) -> tuple[Any, StateDict]:
        inputs = split((args, kwargs))
        check_integers(inputs[0])
        output, changed = self._compiled(self._training, params, buffers, key, inputs)
        return join(*output), {**buffers, **changed}


def to_static(model: linen.Module, *, method: Method = None) -> PartialProgram:
    """Capture `model`, or its `method`, as a program that starts in train mode."""
    return PartialProgram(model, method)


declarative = to_static
