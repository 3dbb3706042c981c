"""From the state dict of a model that holds a program, back to that program's variables."""

from collections.abc import Mapping
from typing import Any

import flax.linen as linen
import jax
import numpy as np

from jaxfluid.errors import ArgumentError
from jaxfluid.nn import key_prefix, visit_abstractly, walk
from jaxfluid.paddle.program._layer import Imported, ImportedLayer


def as_in_program(
    state: Mapping[str, Any], model: linen.Module
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Splits a state dict into the variables of the program in `model`, if any, and the rest.

    The variables have the program's names and dtypes. Those that `model` lacks are the file's.
    """
    found: dict[str, Imported] = {}

    def visit(net: linen.Module) -> None:
        for module in walk(net):
            if isinstance(module, ImportedLayer):
                found[key_prefix(module)] = module.imported

    visit_abstractly(model, visit)
    if not found:
        return None
    if len(found) > 1:
        raise ArgumentError(
            f"The model holds several Paddle programs, under {sorted(found)}. Save each with its "
            "own layer as model=, and its keys without that prefix."
        )
    ((prefix, imported),) = found.items()
    rest, variables = dict(state), dict(imported.arrays)
    for name, key in imported.keys.items():
        value, original = rest.pop(prefix + key, None), variables[name]
        if not isinstance(value, np.ndarray) or value.shape != original.shape:
            raise ArgumentError(
                f"The program needs an array {prefix + key!r} of shape {list(original.shape)}. "
                "Pass `params | buffers`, with the model that they belong to."
            )
        # A float64 array that was only narrowed keeps all its digits.
        if not np.array_equal(
            value, original.astype(jax.dtypes.canonicalize_dtype(original.dtype))
        ):
            variables[name] = value.astype(original.dtype)
    if strays := [key for key in rest if key.startswith(prefix) or key in variables]:
        raise ArgumentError(
            f"{strays[0]!r} is not in the program's state dict, or clashes with one of its "
            "variables. Leave out that key."
        )
    return variables, rest
