"""What a path is, and opening the tree that it holds.

`classify` is the one place that decides. `load`, `load_persistables`, `load_program`, `inspect` and
`convert` each ask it once for a path, and hand that on to `checkpoint` or to `paddle.formats`.
"""

import dataclasses
import enum
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import checkpoint
from jaxfluid._atomic import PathLike
from jaxfluid._buckets import BucketPath
from jaxfluid._files import watched_files, whole_version
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError
from jaxfluid.paddle import formats
from jaxfluid.sparse import SelectedRows

PROGRAM_VERSION_KEY = "program_version"  # in the metadata of a checkpoint that has a program


class Kind(enum.Enum):
    """Whose reader a path goes to."""

    CHECKPOINT = "ours, sound or not: a tree, persistables, a program or a recommender"
    ORBAX = "a checkpoint of stock Orbax"
    RUN = "a folder with only checkpoints in it, which `checkpoint` refuses by naming them"
    WEIGHTS = "all else, even a missing path: `paddle.formats` tells files apart by their content"


def classify(path: PathLike) -> Kind:
    if checkpoint.is_checkpoint(path):
        return Kind.CHECKPOINT
    if checkpoint.can_load(path):
        return Kind.ORBAX
    if BucketPath.parse(path):  # where only checkpoints are read, and all else is refused as none
        return Kind.RUN
    if checkpoint.holds_checkpoints(path) and not formats.holds_weights(path):
        return Kind.RUN
    return Kind.WEIGHTS


def load(
    path: PathLike,
    *,
    like: PyTree = None,
    keys: Iterable[Hashable] | None = None,
    names: Collection[str] | None = None,
) -> PyTree:
    """Opens a checkpoint of jaxfluid's or stock Orbax's, or a file or folder of weights.

    Args:
        path: A checkpoint's folder; a Paddle file, folder or prefix; safetensors or .npz.
            A checkpoint may be in a bucket, as `gs://` or `s3://`.
        like: For a checkpoint, a tree with the same keys, shapes and dtypes, which gives the result
            its classes and shardings.
        keys: For a checkpoint, reads only these parts, and returns them in nested dicts. Each is a
            top-level key or a tuple of keys: `["step", ("params", "fc.weight")]`.
        names: For a combined Paddle file with no program beside it, its variables' names, or
            the dict of `jf.nn.automatic_names(model)`, which gives the model's keys.

    Returns:
        The tree, with the shapes and dtypes that were saved. An exported program gives its state
        dict.

    Example:
        >>> jf.save({"step": 7, "params": {"w": jnp.ones(2), "b": jnp.zeros(2)}}, "run")
        >>> jf.load("run")["step"]
        7
        >>> jf.load("run", keys=[("params", "w")])
        {'params': {'w': Array([1., 1.], dtype=float32)}}
    """
    if classify(path) is Kind.WEIGHTS:
        return load_weights(path, like, keys, names)
    _refuse_names(path, names)
    return checkpoint.load(path, like=like, keys=keys)


def load_weights(
    path: PathLike,
    like: PyTree = None,
    keys: Iterable[Hashable] | None = None,
    names: Collection[str] | None = None,
) -> PyTree:
    """`load`, for a path of the kind `WEIGHTS`."""
    tree = formats.load(path, names=names)  # First, so that a missing path is called that.
    if like is not None or keys is not None:
        raise ArgumentError(
            f"like= and keys= are for checkpoints, and {path} is not one. Load it whole, and fit "
            "it to a model with jf.from_state_dict."
        )
    return tree


def _refuse_names(path: PathLike, names: Collection[str] | None) -> None:
    if names is not None:
        raise ArgumentError(f"names= is for Paddle's combined files, and {path} is not one.")


# A tree with all that lies around it, for `inspect` and `convert`


@dataclasses.dataclass(frozen=True)
class Contents(formats.Loaded):
    """All that a path holds: what a file of weights has, and what a checkpoint adds to that."""

    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    attachment: PyTree = None  # such as an exported program
    files: Sequence[Path] = ()  # the files of weights that were read


@whole_version
def read_contents(
    path: PathLike, names: Collection[str] | None, *, verify: bool = False
) -> Contents:
    """Its arrays are `Deferred`, where the format allows."""
    if (kind := classify(path)) is Kind.WEIGHTS:
        loaded = formats.read(path, names=names, deferred=True)
        for _, leaf in named_leaves(loaded.value, "/") if verify and loaded.has_checksums else ():
            np.asarray(leaf)
        contents = vars(loaded)
        if loaded.format == "Paddle uncombined folder" and (decays := formats.load_decays(path)):
            contents = contents | {"value": {"state_dict": loaded.value, "optimizers": decays}}
        return Contents(**contents, files=watched_files())
    _refuse_names(path, names)
    if verify and kind is Kind.CHECKPOINT:
        checkpoint.verify(path)
    tree, attachment, metadata = checkpoint.load_deferred(path)
    if kind is Kind.ORBAX:
        return Contents("Orbax checkpoint", tree)
    name = "jaxfluid program" if PROGRAM_VERSION_KEY in metadata else "jaxfluid checkpoint"
    return Contents(name, tree, has_checksums=True, metadata=metadata, attachment=attachment)


def named_leaves(tree: PyTree, separator: str) -> Iterator[tuple[str, object]]:
    """Each leaf in its stored order, with its keys joined. A lone leaf is named "value"."""
    for keys, leaf in _walk(tree, ()):
        yield separator.join(keys) if keys else "value", leaf


def _walk(node: PyTree, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(node, Mapping):  # JAX would sort the keys, and fail on mixed ones.
        for key, child in node.items():
            yield from _walk(child, (*keys, str(key)))
    elif isinstance(node, SelectedRows) or node is None or jax.tree_util.all_leaves([node]):
        yield keys, node
    else:
        for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            yield from _walk(child, (*keys, jax.tree_util.keystr(path, simple=True)))
