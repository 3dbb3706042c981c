"""Products in 16 bits, for stock linen modules, whose own `dtype` would narrow a softmax too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfluid._jaxprs import bind, interpret


def with_products_in(dtype: np.dtype, function: Callable[[], Any]) -> Any:
    """`function()`, whose float32 products and convolutions are made in `dtype` and cast back."""

    def rule(eqn: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name == "jit":
            return interpret(params["jaxpr"], inputs, rule)
        is_product = name in ("dot_general", "conv_general_dilated")
        if not is_product or any(v.aval.dtype != np.float32 for v in (*eqn.invars, *eqn.outvars)):
            return bind(eqn, inputs)
        params = {**params, "precision": None, "preferred_element_type": dtype}
        narrow = [jax.lax.convert_element_type(x, dtype) for x in inputs]
        return [bind(eqn.replace(params=params), narrow)[0].astype(np.float32)]

    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), interpret(jaxpr, [], rule))
