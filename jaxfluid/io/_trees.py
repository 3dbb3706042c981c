"""Saving and loading any pytree."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxfluid import checkpoint
from jaxfluid.atomic import PathLike


def save(tree: Any, path: PathLike, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Saves any pytree as the folder `path`. A crash leaves the old or the new checkpoint whole.

    Args:
        tree: Arrays, PRNG keys, numbers, strings, bytes and None, in any pytree.
        path: A new or empty folder, or a checkpoint to replace. Anything else is refused.
        metadata: A small JSON dict for `jaxfluid.checkpoint.read_metadata`.
    """
    checkpoint.save(tree, path, metadata=metadata)


def load(path: PathLike, *, like: Any = None, keys: Iterable[Any] | None = None) -> Any:
    """Returns the tree at `path`: a checkpoint of jaxfluid's, verified, or of stock Orbax.

    An exported program gives its weights, as a state dict.

    Args:
        path: The checkpoint's folder.
        like: A tree with the same keys, shapes and dtypes, which gives the result its classes and
            shardings.
        keys: Reads only these parts, and returns them in nested dicts. Each is a top-level key or
            a tuple of keys: `["step", ("params", "fc.weight")]`.
    """
    return checkpoint.load(path, like=like, keys=keys)
