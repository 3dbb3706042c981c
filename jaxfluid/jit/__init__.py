"""Capture: a model or a function as a compiled program."""

from jaxfluid.jit._arguments import fingerprint
from jaxfluid.jit._guards import Guards, is_tracing_for_jit
from jaxfluid.jit._program import (
    Convert,
    PartialProgram,
    argument_names,
    compiling,
    declarative,
    enable_to_static,
    inlined,
    loaded_program,
    signature_of,
    to_static,
    trains_in_train_mode,
    with_model,
)
from jaxfluid.jit._transposes import with_fewer_transposes

__all__ = ["PartialProgram", "declarative", "enable_to_static", "to_static"]
