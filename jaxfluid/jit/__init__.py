"""Capture: a model or a function as a compiled program."""

from jaxfluid.jit import _nesting as nesting
from jaxfluid.jit._eager import compiling, enable_to_static, is_tracing_for_jit
from jaxfluid.jit._guards import Guards
from jaxfluid.jit._input_spec import InputSpec, conform
from jaxfluid.jit._nesting import Nesting
from jaxfluid.jit._program import (
    PartialProgram,
    argument_names,
    as_model,
    declarative,
    inlined,
    loaded_program,
    stored_layer,
    to_static,
    trains_in_train_mode,
)
from jaxfluid.jit._stored_layer import StoredLayer, StoredState, describe_stored, order_feeds

__all__ = [
    "InputSpec",
    "PartialProgram",
    "declarative",
    "enable_to_static",
    "to_static",
]
