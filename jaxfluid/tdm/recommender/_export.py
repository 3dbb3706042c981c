"""The whole recommender as one program, from item numbers to items and scores."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _atomic, io, nn
from jaxfluid.export import InputSpec
from jaxfluid.tdm._search import Ranking
from jaxfluid.tdm.recommender._ranker import POPULAR, Scope
from jaxfluid.tdm.recommender._search import Plan, Searcher, rank, run

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class _Program(nn.Model):
    searcher: Searcher
    plan: Plan
    k: int
    exclude_seen: bool
    extra: nn.StateDict  # buffers besides the searcher's

    @property
    def variables(self) -> nn.Variables:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.init(None, None)
        )
        return nn.Variables(*shapes)

    def init(self, key: object, example: object) -> tuple[nn.StateDict, nn.StateDict]:
        return self.searcher.params, self.searcher.buffers | self.extra

    def run(
        self,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        function: Callable[[Any], T],
        training: bool,
        key: jax.Array | None,
    ) -> tuple[T, nn.StateDict]:
        return function(functools.partial(self._recommend, dict(params), dict(buffers))), {}

    def _recommend(
        self, params: nn.StateDict, buffers: nn.StateDict, histories: jax.Array
    ) -> Ranking:
        is_open, popular, shares, _ = (
            buffers.pop(key) for key in ("open", "popular", "log_shares", "item_ids")
        )
        size, known = (
            self.searcher.settings.events_read,
            (histories >= 0) & (histories < len(self.searcher.counts)),
        )
        later = jnp.cumsum(known, 1) - known.sum(
            1, keepdims=True
        )  # 0 for the latest, then -1 and so on
        places = jnp.where(known & (later > -size), size - 1 + later, size)
        history = jax.vmap(lambda at, row: jnp.full(size, -1).at[at].set(row, mode="drop"))(
            places, histories
        )
        scope = Scope(is_open, popular[:POPULAR], jnp.bool_(self.exclude_seen))
        items, scores = run(
            rank, self.searcher.retriever.abstract, self.plan, params, buffers, history, scope
        )
        if self.exclude_seen:  # also what is further back than the model reads
            scores = jnp.where((items[..., None] == histories[:, None]).any(-1), -jnp.inf, scores)
        room = (0, 0), (0, self.k)
        scores, best = jax.lax.top_k(jnp.pad(scores, room, constant_values=-jnp.inf), self.k)
        items = jnp.where(scores > -jnp.inf, jnp.take_along_axis(jnp.pad(items, room), best, 1), -1)
        is_empty = ~known.any(1, keepdims=True)
        return jnp.where(is_empty, popular[None, : self.k], items), jnp.where(
            is_empty, shares[None], scores
        )


def export(
    searcher: Searcher,
    ids: Sequence[str],
    path: _atomic.PathLike,
    k: int,
    beam: int | None,
    exclude_seen: bool,
    allowed: np.ndarray | None,
) -> None:
    popular = searcher.popular(allowed, max(k, POPULAR))
    extra = {
        "open": searcher.scope(allowed, exclude_seen).open,
        "popular": popular,
        "log_shares": np.where(popular >= 0, searcher.log_shares[popular], -np.inf)[:k].astype(
            np.float32
        ),
        "item_ids": np.frombuffer(json.dumps(ids).encode(), np.uint8),
    }
    program = _Program(searcher, searcher.plan(k, beam, at_once=True), k, exclude_seen, extra)
    spec = InputSpec(["users", "events"], "int32", name="histories")
    io.save_program(
        program,
        *program.init(None, None),
        path,
        [spec],
        fetch_names=["items", "scores"],
        gradient=False,
    )
