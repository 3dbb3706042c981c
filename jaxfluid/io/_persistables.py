"""Fluid's persistables: a state dict and the states of its optimizers, in one checkpoint."""

from collections.abc import Mapping

import jax
import numpy as np
import optax

from jaxfluid import checkpoint
from jaxfluid._atomic import PathLike
from jaxfluid._files import whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentTypeError, FormatError
from jaxfluid.io._load import Kind, classify, load_weights
from jaxfluid.nn import StateDict
from jaxfluid.paddle.formats import load_decays
from jaxfluid.sharding import RowSharded
from jaxfluid.sparse import SelectedRows
from jaxfluid.training import TrainState

_Persistables = tuple[StateDict, dict[str, optax.OptState]]
_TENSORS = (jax.Array, np.ndarray, np.generic, SelectedRows, RowSharded)


def save_persistables(
    state_dict: Mapping[str, PyTree], dirname: PathLike = "save_dir", optimizers: PyTree = None
) -> None:
    """Saves a model's state and its optimizers' states together, so they are never out of step.

    Args:
        state_dict: `params | buffers`: arrays of any shape, by name.
        dirname: A new or empty folder, or a checkpoint to replace.
        optimizers: One optimizer state, named `"optimizer"`; a list of them, named
            `"optimizer_0"`, `"optimizer_1"`, ...; or a dict from name to state.
    """
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"state_dict is a {type(state_dict).__name__}, not a dict of arrays. Pass "
            "`params | buffers`, or use jf.save for any other tree."
        )
    named = _named(optimizers)
    for name, state in named.items():
        if isinstance(state, optax.GradientTransformation):
            raise ArgumentTypeError(
                f"{name!r} is an optimizer, which holds no state. Pass `state.opt_state`, or what "
                "its `init` or `update` returned."
            )
    entries = state_dict if isinstance(state_dict, dict) else dict(state_dict)
    checkpoint.save({"state_dict": entries, "optimizers": named}, dirname)


def load_persistables(
    dirname: PathLike = "save_dir", *, like: PyTree = None
) -> tuple[StateDict, dict[str, optax.OptState]]:
    """Returns `(state_dict, optimizers)`; `optimizers` maps names to states, and may be `{}`.

    Arrays have the shapes that were saved. Besides what `save_persistables` wrote, this opens a
    saved `TrainState`, such as a trainer's checkpoint, a saved state dict, and Paddle's weights.
    The decays that Fluid pickled under `optimizers/` become schedule states.

    Args:
        dirname: A checkpoint's folder, or Paddle's weights.
        like: For a checkpoint, a template of the whole stored tree, which gives the shardings.
            Start from `jf.checkpoint.read_shapes(dirname)`.
    """
    return read_persistables(dirname, classify(dirname), like)


def read_persistables(path: PathLike, kind: Kind, like: PyTree = None) -> _Persistables:
    """`load_persistables`, for a path that is classified already."""
    if kind is Kind.WEIGHTS:
        tree, decays = _with_decays(path, like)
    else:
        tree, decays = checkpoint.load(path, like=like), {}
    if (parts := as_persistables(tree)) is not None:
        return parts
    if isinstance(tree, dict) and all(isinstance(value, _TENSORS) for value in tree.values()):
        return tree, decays
    raise FormatError(
        f"{path} holds a {type(tree).__name__} that is not persistables, a TrainState or a "
        "state dict. Open it with jf.load."
    )


@whole_version
def _with_decays(path: PathLike, like: PyTree) -> tuple[PyTree, dict[str, optax.OptState]]:
    return load_weights(path, like), load_decays(path)


def as_persistables(tree: PyTree) -> _Persistables | None:
    """The state dict and the optimizers' states, if `tree` is a `TrainState` or persistables."""
    if isinstance(tree, TrainState):
        return {**tree.params, **tree.buffers}, {"optimizer": tree.opt_state}
    is_pair = isinstance(tree, Mapping) and tree.keys() == {"state_dict", "optimizers"}
    if is_pair and all(isinstance(part, Mapping) for part in tree.values()):
        return tree["state_dict"], tree["optimizers"]
    return None


def _named(optimizers: PyTree) -> dict[str, optax.OptState]:
    # A tuple is one state, because optax's states are tuples.
    if optimizers is None:
        return {}
    if isinstance(optimizers, Mapping):
        return dict(optimizers)
    if isinstance(optimizers, list):
        return {f"optimizer_{i}": state for i, state in enumerate(optimizers)}
    return {"optimizer": optimizers}
