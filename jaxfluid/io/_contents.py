"""Opening any file of weights together with what lies around them, and naming its leaves."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxfluid import checkpoint
from jaxfluid._atomic import PathLike, local_path
from jaxfluid._files import watch, watched_files, whole_version
from jaxfluid.checkpoint import MANIFEST_NAME, load_with_attachment
from jaxfluid.errors import ArgumentError
from jaxfluid.io import _npz
from jaxfluid.io._trees import is_paddles
from jaxfluid.paddle.formats import load_decays
from jaxfluid.paddle.formats import read as read_paddle
from jaxfluid.sparse import SelectedRows


@dataclasses.dataclass(frozen=True)
class Contents:
    """All that a file or folder holds.

    `attachment` is an exported program, and `files` are those of Paddle's that were read.
    """

    format: str
    tree: Any
    has_checksums: bool = False
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    attachment: Any = None
    automatic_names: dict[str, str] = dataclasses.field(default_factory=dict)
    files: Sequence[Path] = ()
    paddle_program: Path | None = None


@whole_version
def read(path: PathLike, names: Collection[str] | None) -> Contents:
    if is_paddles(path):
        loaded = read_paddle(path, names=names)
        tree = loaded.value
        if loaded.format == "Paddle uncombined folder" and (decays := load_decays(path)):
            tree = {"state_dict": tree, "optimizers": decays}
        return Contents(
            loaded.format,
            tree,
            automatic_names=loaded.automatic_names,
            files=watched_files(),
            paddle_program=loaded.program,
        )
    if names is not None:
        raise ArgumentError(f"Names are for Paddle's combined files, and {path} is not one.")
    if _npz.is_npz(path):
        return Contents("NumPy .npz", _npz.read(path), has_checksums=True)
    if not checkpoint.is_checkpoint(path):
        return Contents("Orbax checkpoint", checkpoint.load(path))
    watch(local_path(path) / MANIFEST_NAME)
    tree, attachment = load_with_attachment(path)
    metadata = checkpoint.read_metadata(path)
    kind = "jaxfluid program" if "program_version" in metadata else "jaxfluid checkpoint"
    return Contents(kind, tree, True, metadata, attachment)


def leaves(tree: Any, separator: str) -> Iterator[tuple[str, Any]]:
    """Each leaf in its stored order, with its keys joined. A lone leaf is named "value"."""
    for keys, leaf in _walk(tree, ()):
        yield separator.join(keys) if keys else "value", leaf


def _walk(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, Mapping):  # JAX would sort the keys, and fail on mixed ones.
        for key, child in node.items():
            yield from _walk(child, (*keys, str(key)))
    elif isinstance(node, SelectedRows) or node is None or jax.tree_util.all_leaves([node]):
        yield keys, node
    else:
        for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            yield from _walk(child, (*keys, jax.tree_util.keystr(path, simple=True)))
