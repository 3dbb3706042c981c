"""LoRA's arrays: a pair of thin matrices beside each chosen weight, and their sum with it."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxfluid._pytrees import PyTree
from jaxfluid.nn import StateDict, Variables

# The ends of the keys. A dot would make the weight's own key a layer's name too.
DOWN, UP = "_lora_A", "_lora_B"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adapters:
    """What `add_lora` did to a model.

    Attributes:
        keys: those of the weights that have adapters.
        plain: the keys of the parameters before it, in order.
        params, buffers: the starting arrays.
    """

    keys: tuple[str, ...]
    rank: int
    scale: float
    plain: tuple[str, ...]
    params: StateDict
    buffers: StateDict
    variables: Variables

    def __repr__(self) -> str:
        return f"LoRA of rank {self.rank} on {len(self.keys)} of {len(self.plain)} parameters"

    def merged(
        self, params: Mapping[str, PyTree], buffers: Mapping[str, PyTree]
    ) -> tuple[StateDict, StateDict]:
        """The `(params, buffers)` of the model without adapters."""
        plain = {key: buffers[key] if key in buffers else params[key] for key in self.plain}
        for key in self.keys:
            # At full precision, so that merging on any device gives the weights that were trained.
            change = jnp.matmul(params[key + DOWN], params[key + UP], precision="highest")
            (weight,), box = jax.tree.flatten(plain[key])
            change = change.T if _has_outputs_first(key, weight.shape) else change
            total = weight + self.scale * change.reshape(weight.shape)
            plain[key] = jax.tree.unflatten(box, [total.astype(weight.dtype)])
        return plain, {key: x for key, x in buffers.items() if key not in plain}


def new_adapter(name: str, shape: tuple[int, ...], rank: int, key: jax.Array) -> StateDict:
    """The two matrices for the weight `name`. The second is zero, so at first nothing changes."""
    outputs = shape[0] if _has_outputs_first(name, shape) else shape[-1]
    inputs = math.prod(shape) // outputs
    down = jax.random.uniform(key, (inputs, rank), jnp.float32, -1, 1) / math.sqrt(inputs)
    return {name + DOWN: down, name + UP: jnp.zeros((rank, outputs), jnp.float32)}


def _has_outputs_first(name: str, shape: tuple[int, ...]) -> bool:
    """Paddle's filters do. Matrices, and linen's kernels, have them last."""
    return len(shape) > 2 and name.rpartition(".")[2] != "kernel"
