"""A network with its weights, and searching with it."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxfluid import _faults, nn
from jaxfluid.tdm._beam import best_leaves
from jaxfluid.tdm._compiled import compiled, outlined
from jaxfluid.tdm.recommender._events import Histories, queries
from jaxfluid.tdm.recommender._model import NODES_KEY, Network, buffers_of, network_for
from jaxfluid.tdm.recommender._settings import Settings
from jaxfluid.tdm.tree import Tree

_MOST_ELEMENTS = 2**22  # of a block's temporaries, which page-fault on every call above 32 MB


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """What a search needs."""

    network: Network
    params: dict[str, Any]

    @classmethod
    def of(cls, tree: Tree, settings: Settings, params: dict[str, Any]) -> "Fitted":
        return cls(network_for(tree, settings), params)

    @functools.cached_property
    def buffers(self) -> dict[str, jax.Array]:
        return {key: jax.device_put(table) for key, table in buffers_of(self.network.tree).items()}

    @property
    def item_rows(self) -> np.ndarray:
        """The leaves' rows of the table, `[items, dim]`."""
        return np.asarray(self.params[NODES_KEY])[self.network.tree.travel[:, -1]]

    def nodes_scored(self, beam: int) -> int:
        """For each query, counting the empty places among a node's children."""
        counts: list[int] = []

        def count(net: Network, recent: jax.Array) -> None:
            counts.extend(level.scored for level in net(recent, beam))

        recent = jax.ShapeDtypeStruct((2, self.network.settings.history), np.int32)
        apply = functools.partial(nn.apply, self.network, method=count)
        jax.eval_shape(apply, self.params, self.buffers, recent)
        return sum(counts)

    def search(
        self, histories: Histories, k: int, beam: int, exclude_seen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and logits, `[U, k]`. Empty slots, and all those of an empty history, have -1."""
        items = np.full((len(histories), k), -1, np.int32)
        logits = np.full(items.shape, -np.inf, np.float32)
        window, size = self.network.settings.history, block_size(self.network, beam)
        # The best k start any longer list, so one program serves many k.
        program = compiled(
            _search, outlined(self.network), max(16, 1 << (k - 1).bit_length()), beam
        )
        for users, recent, seen in queries(histories, window, size, exclude_seen):
            found = program(self.params, self.buffers, recent, seen)
            items[users], logits[users] = (np.asarray(part)[:, :k] for part in found)
        return items, logits


def block_size(network: Network, beam: int) -> int:
    """How many queries to search for at once."""
    tree, settings = network.tree, network.settings
    is_product = settings.scorer == "dot" and beam >= max(tree.layer_sizes[:-1], default=0)
    each = min(beam * tree.branching, tree.n_items) * (8 if is_product else settings.dim)
    return int(np.clip(_MOST_ELEMENTS // each, 1, 256))


def search(net: Network, recent: jax.Array, seen: jax.Array, k: int, beam: int) -> Any:
    """`best_leaves` for one block of queries, on a bound network."""
    return best_leaves(net(recent, beam), k, seen)


def _search(
    network: Network, k: int, beam: int, params: Any, buffers: Any, recent: Any, seen: Any
) -> Any:
    # The items come from the catalog, so none is out of range, and no search need wait to hear it.
    (found, _), _ = _faults.collect(
        lambda: nn.apply(network, params, buffers, recent, seen, k, beam, method=search)
    )
    return found
