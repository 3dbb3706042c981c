"""Opening a stored tree, whatever its format."""

from collections.abc import Collection, Iterable
from typing import Any

from jaxfluid import checkpoint, paddle
from jaxfluid._atomic import PathLike
from jaxfluid.checkpoint import can_load, holds_checkpoints
from jaxfluid.errors import ArgumentError
from jaxfluid.io import _npz
from jaxfluid.paddle.formats import holds_weights


def load(
    path: PathLike,
    *,
    like: Any = None,
    keys: Iterable[Any] | None = None,
    names: Collection[str] | None = None,
) -> Any:
    """Returns the tree at `path`: a checkpoint of jaxfluid's or stock Orbax's, or Paddle's weights.

    Arrays have the shapes and dtypes that were saved. An exported program gives its state dict.

    Args:
        path: A checkpoint's folder; a Paddle file, folder or prefix; safetensors or .npz.
        like: For a checkpoint, a tree with the same keys, shapes and dtypes, which gives the result
            its classes and shardings.
        keys: For a checkpoint, reads only these parts, and returns them in nested dicts. Each is a
            top-level key or a tuple of keys: `["step", ("params", "fc.weight")]`.
        names: For a combined Paddle file with no program beside it, its variables' names, or
            the dict of `jf.nn.automatic_names(model)`, which gives the model's keys.
    """
    if is_for_checkpoint_loader(path):
        if names is not None:
            raise ArgumentError(f"names= is for Paddle's combined files, and {path} is not one.")
        return checkpoint.load(path, like=like, keys=keys)
    is_npz = names is None and _npz.is_npz(path)
    tree = _npz.read(path) if is_npz else paddle.load(path, names=names)
    if like is not None or keys is not None:
        raise ArgumentError(
            f"like= and keys= are for checkpoints, and {path} is not one. Load it whole, and fit "
            "it to a model with jf.from_state_dict."
        )
    return tree


def is_for_checkpoint_loader(path: PathLike) -> bool:
    """True also of a folder with nothing but checkpoints, as that loader's refusal names them."""
    return can_load(path) or (holds_checkpoints(path) and not holds_weights(path))


def is_paddles(path: PathLike) -> bool:
    """Whether `path` is left to Paddle's reader, which takes whatever no other does."""
    return not is_for_checkpoint_loader(path) and not _npz.is_npz(path)
