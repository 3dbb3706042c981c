"""Answering histories: one compiled program of fixed shapes, and what the host does around it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults, nn
from jaxfluid.tdm._search import ACCELERATOR_ELEMENTS, Ranking
from jaxfluid.tdm.recommender import _ranker
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._network import Network, Settings
from jaxfluid.tdm.recommender._ranker import POPULAR, Scope
from jaxfluid.tdm.recommender._retriever import Retriever
from jaxfluid.tdm.recommender._signals import Signals

RANKER, SIGNALS = "ranker.", "signals."  # start their keys in a state dict
_CPU_ELEMENTS = 2**22  # of a block's temporaries, which page-fault on every call above 32 MB
_MOST_PROGRAMS = 16
_LIST = 256  # items that the program returns. A list up to four times as long takes several calls.


class Plan(NamedTuple):
    """The sizes of a search: its beam, the tree's candidates for the ranker, and the list."""

    beam: int
    candidates: int
    length: int


@dataclasses.dataclass(frozen=True, eq=False)
class Searcher:
    """All the stages. It knows items by their numbers, and never changes.

    Attributes:
        counts: Each item's number of likes.
        signals: None, as is `ranker`, where the learnt score alone decides.
    """

    retriever: Retriever
    counts: np.ndarray
    signals: Signals | None = None
    ranker: nn.StateDict | None = None

    @property
    def settings(self) -> Settings:
        return self.retriever.network.settings

    def with_settings(self, **changes: Any) -> "Searcher":
        old, settings = self.retriever, dataclasses.replace(self.settings, **changes)
        return dataclasses.replace(
            self, retriever=Retriever.of(old.network.tree, settings, old.params)
        )

    @functools.cached_property
    def params(self) -> nn.StateDict:
        ranker = {RANKER + key: value for key, value in (self.ranker or {}).items()}
        return self.retriever.params | jax.device_put(ranker)

    @functools.cached_property
    def buffers(self) -> nn.StateDict:
        tables = {} if self.signals is None else self.signals._asdict()
        return self.retriever.buffers | {SIGNALS + k: jax.device_put(x) for k, x in tables.items()}

    @functools.cached_property
    def by_popularity(self) -> np.ndarray:
        return np.argsort(-self.counts, kind="stable").astype(np.int32)

    @functools.cached_property
    def log_shares(self) -> np.ndarray:
        return np.log((self.counts + 1) / (self.counts.sum() + len(self.counts)))

    def with_items(self, similar: Sequence[Sequence[int]]) -> "Searcher":
        signals, counts = (
            self.signals and self.signals.with_items(similar),
            np.pad(self.counts, (0, len(similar))),
        )
        return Searcher(self.retriever.with_items(similar), counts, signals, self.ranker)

    def without_items(self, items: Sequence[int]) -> "Searcher":
        retriever = self.retriever.without_items(items)
        signals = self.signals and self.signals.without_items(items)
        return Searcher(retriever, np.delete(self.counts, items), signals, self.ranker)

    def plan(self, k: int, beam: int | None, at_once: bool = False) -> Plan:
        """One plan serves every usual `k`, if need be in several calls, unless `at_once`."""
        settings, n_items = self.settings, len(self.counts)
        length = _LIST if k <= (_LIST // 2 if at_once else 4 * _LIST) else 2 << (k - 1).bit_length()
        if beam is None:
            beam = settings.beam if settings.candidates else max(settings.beam, k)
        count = max(settings.candidates, length * (length > _LIST))
        if beam >= n_items or (beam >= self.retriever.widest and 8 * count >= n_items):
            count = n_items
        count = min(count, n_items) if settings.candidates else 0
        return Plan(min(beam, max(self.retriever.widest, 1)), count, min(length, n_items))

    def scope(self, allowed: np.ndarray | None, exclude_seen: bool) -> Scope:
        """`allowed` has a flag for each item, or is None for all."""
        if allowed is None:
            return self._everything._replace(exclude_seen=np.bool_(exclude_seen))
        tree = self.retriever.network.tree
        is_open = np.zeros(tree.n_nodes, bool)
        is_open[tree.travel[allowed]] = True
        return Scope(is_open, self.popular(allowed), np.bool_(exclude_seen))

    @functools.cached_property
    def _everything(self) -> Scope:
        return jax.device_put(self.scope(np.ones(len(self.counts), bool), True))

    def popular(self, allowed: np.ndarray | None, count: int = POPULAR) -> np.ndarray:
        """The `count` most popular of the `allowed` items, padded with -1."""
        best = (
            self.by_popularity
            if allowed is None
            else self.by_popularity[allowed[self.by_popularity]]
        )
        return np.pad(best[:count], (0, max(count - len(best), 0)), constant_values=-1)

    def blocks(
        self, method: Callable[..., Any], likes: Histories, scope: Scope, plan: Plan
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """The users who have a history, in blocks of two sizes, with what `method` gives them."""
        program = _compiled(method, self.retriever.abstract, plan)
        members = np.flatnonzero(likes.lengths)
        size = 1 if len(members) <= 4 else block_size(self.retriever.network, plan)
        for start in range(0, len(members), size):
            users = members[start : start + size]
            history = likes.select(np.resize(users, size)).latest(self.settings.events_read)
            found = program(self.params, self.buffers, history, scope)
            yield users, [np.asarray(part)[: len(users)] for part in found]

    def queries(self, histories: Histories) -> np.ndarray:
        vectors = np.zeros((len(histories), self.settings.dim), np.float32)
        for users, (found,) in self.blocks(_queries, histories, self._everything, Plan(1, 0, 1)):
            vectors[users] = found
        return vectors

    def search(
        self,
        histories: Histories,
        k: int,
        beam: int | None,
        exclude_seen: bool,
        allowed: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and scores, `[U, k]`, padded with item -1 where no more are allowed."""
        k, likes = min(k, len(self.counts)), histories.likes()
        plan, scope = self.plan(k, beam), self.scope(allowed, exclude_seen)
        items = np.full((len(histories), k), -1, np.int32)
        scores = np.full(items.shape, -np.inf, np.float32)
        unread = histories.lengths > np.minimum(likes.lengths, self.settings.events_read)
        for users, (found, values) in self.blocks(rank, likes, scope, plan):
            if exclude_seen and unread[users].any():
                found, values = without(found, values, histories.select(users))
            width = min(k, found.shape[1])
            items[users, :width], scores[users, :width] = found[:, :k], values[:, :k]
        is_empty = histories.lengths == 0
        if is_empty.any():
            items[is_empty] = popular = self.popular(allowed, k)
            scores[is_empty] = self.log_shares[popular]
        for user in np.flatnonzero((items[:, -1] < 0) & ~is_empty).tolist():
            left = np.ones(len(self.counts), bool) if allowed is None else allowed.copy()
            if exclude_seen:
                left[histories.select(np.array([user])).items] = False
            self._complete(
                items[user], scores[user], likes.select(np.array([user])), left, scope, plan
            )
        return items, scores

    def _complete(
        self,
        items: np.ndarray,
        scores: np.ndarray,
        likes: Histories,
        left: np.ndarray,
        scope: Scope,
        plan: Plan,
    ) -> None:
        """Fills a short list from the items that are `left`: by asking again, then popularity."""
        count = np.count_nonzero(items >= 0)
        left[items[:count]] = False
        is_open, leaves = np.array(scope.open), self.retriever.network.tree.travel[:, -1]
        while len(likes.items) and count < len(items) and left.any():
            is_open[leaves] = left
            narrower = scope._replace(open=is_open, popular=self.popular(left))
            ((_, (found, values)),) = self.blocks(rank, likes, narrower, plan)
            if not (more := min(np.count_nonzero(found >= 0), len(items) - count)):
                break
            items[count : count + more], scores[count : count + more] = (
                found[0, :more],
                values[0, :more],
            )
            left[found[0, :more]], count = False, count + more
        order = np.argsort(-scores[:count], kind="stable")
        items[:count], scores[:count] = items[order], scores[order]
        extra = self.by_popularity[left[self.by_popularity]][: len(items) - count]
        lowest, slots = scores[count - 1] if count else 0, slice(count, count + len(extra))
        items[slots], scores[slots] = extra, lowest + self.log_shares[extra]


def without(items: np.ndarray, scores: np.ndarray, seen: Histories) -> tuple[np.ndarray, ...]:
    """Rankings `[U, n]` without each user's `seen` items, closed up and padded with item -1."""
    gone = np.isin((np.arange(len(items))[:, None] << 32) + items, seen.user_items) | (items < 0)
    order = np.argsort(gone, 1, kind="stable")
    parts = np.where(gone, -1, items), np.where(gone, -np.inf, scores)
    return tuple(np.take_along_axis(part, order, 1) for part in parts)


def block_size(network: Network, plan: Plan) -> int:
    """How many queries to search for at once."""
    tree, settings = network.tree, network.settings
    is_product = settings.scorer == "dot" and plan.beam >= max(tree.layer_sizes[:-1], default=0)
    each = min(plan.beam * tree.branching, tree.n_items) * (1 if is_product else settings.dim)
    each += tree.n_items + (
        tree.n_items * 32 if plan.candidates >= tree.n_items else plan.candidates * 256
    )
    most = _CPU_ELEMENTS if jax.default_backend() == "cpu" else ACCELERATOR_ELEMENTS
    return int(np.clip(most // each, 1, 256))


def _part(state: nn.StateDict, prefix: str) -> nn.StateDict:
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}


def split_state(state: nn.StateDict) -> tuple[nn.StateDict, Signals | None, nn.StateDict | None]:
    """The network's part of a state dict, the signals in it and the ranker's weights."""
    own = {key: x for key, x in state.items() if not key.startswith((RANKER, SIGNALS))}
    tables = _part(state, SIGNALS)
    return own, Signals(**tables) if tables else None, _part(state, RANKER) or None


def features(
    net: Network, signals: Signals, _: object, history: jax.Array, scope: Scope, plan: Plan
) -> tuple[jax.Array, jax.Array]:
    return _ranker.candidates(net, signals, history, scope, plan.beam, plan.candidates)


def _queries(
    net: Network, _signals: object, _ranker: object, history: jax.Array, *_: object
) -> tuple[jax.Array]:
    return (net.queries(history),)


def rank(
    net: Network,
    signals: Signals | None,
    ranker: nn.StateDict | None,
    history: jax.Array,
    scope: Scope,
    plan: Plan,
) -> Ranking:
    """The best items for histories `[B, events_read]`, which start with -1 if they are short."""
    if signals is None or ranker is None:
        return _ranker.retrieve(net, net.queries(history), history, scope, plan.beam, plan.length)
    items, inputs = features(net, signals, ranker, history, scope, plan)
    scores = jnp.where(items >= 0, _ranker.scores(ranker, inputs), -jnp.inf)
    scores, best = jax.lax.top_k(scores, min(plan.length, scores.shape[1]))
    return jnp.take_along_axis(items, best, 1), scores


def run(
    method: Callable[..., Any],
    network: Network,
    plan: Plan,
    params: nn.StateDict,
    buffers: nn.StateDict,
    history: jax.Array,
    scope: Scope,
) -> Any:
    """`method` on the state dicts of a `Searcher`."""
    (params, _, ranker), (buffers, signals, _) = split_state(params), split_state(buffers)
    inputs = signals, ranker, history, scope, plan
    # The items come from the catalog, so none is out of range, and no search need wait for the
    # check's result.
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        (found, _), _ = _faults.collect(
            lambda: nn.apply(network, params, buffers, *inputs, method=method)
        )
    return found


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(method: Callable[..., Any], network: Network, plan: Plan) -> Callable[..., Any]:
    """Under `jax.jit`, whose own cache would keep every network for good."""
    return jax.jit(functools.partial(run, method, network, plan))
