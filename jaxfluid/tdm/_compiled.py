"""Compiled searches, shared by all trees of one shape and kept only while they are in use."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxfluid import nn
from jaxfluid.tdm.tree import INFO_KEY, LAYER_KEY, TRAVEL_KEY, Tree

M = TypeVar("M", bound=nn.Layer)

_MOST_PROGRAMS = 16


class _Outline(Tree):
    """A tree's sizes, and each layer's lowest and highest id. Equal outlines compile alike."""

    _sizes: tuple[int, ...]

    def __init__(self, tree: Tree) -> None:
        vars(self).update(
            travel=np.broadcast_to(np.int32(0), tree.travel.shape),
            info=np.broadcast_to(np.int32(0), tree.info.shape),
            layers=tuple(np.array([ids.min(), ids.max()]) for ids in tree.layers),
            _sizes=tree.layer_sizes,
        )

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        return self._sizes

    def buffers(self) -> dict[str, np.ndarray]:
        nodes = np.broadcast_to(np.int32(0), (self.n_nodes - 1, 1))
        return {TRAVEL_KEY: self.travel, INFO_KEY: self.info, LAYER_KEY: nodes}

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.travel.shape, self.info.shape, self._sizes, np.array(self.layers).tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Outline) and self._key == other._key


_outlines: weakref.WeakKeyDictionary[nn.Layer, Any] = weakref.WeakKeyDictionary()


def outlined(model: M) -> M:
    """`model` without the contents of its `tree`, for a call that reads them from the buffers."""
    if (found := _outlines.get(model)) is None:
        found = _outlines[model] = model.clone(tree=_Outline(vars(model)["tree"]))
    return found


@functools.lru_cache(_MOST_PROGRAMS)
def compiled(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """`function` under `jax.jit`, with `static` as its first arguments.

    jit's own cache would keep every static argument, and its program, for good.
    """

    def search(*arrays: Any) -> Any:
        return function(*static, *arrays)

    return jax.jit(search)
