"""The parts of a recommender: changing its items, and the checkpoint that it is saved as."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxfluid import _atomic, checkpoint
from jaxfluid.errors import ArgumentError, FormatError, JaxfluidWarning
from jaxfluid.tdm.log import ItemFeatures, Weights
from jaxfluid.tdm.recommender._catalog import Catalog, first_few
from jaxfluid.tdm.recommender._cold_start import similar_by_features
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._leakage import Format1Fit, TrainedLog
from jaxfluid.tdm.recommender._network import Settings, buffers_of, tree_in
from jaxfluid.tdm.recommender._retriever import Retriever
from jaxfluid.tdm.recommender._search import Searcher, split_state

_VERSION, _VERSION_KEY = 2, "recommender_version"


class Weighting(NamedTuple):
    """The weights of the event types in a log's `column`."""

    column: str | int
    weights: Weights


class Model(NamedTuple):
    """The parts of a `Recommender`.

    Attributes:
        trained_on: The log of its fit and its updates, then those of its rebuilt trees.
        similar: For each item without events, the items that it stands on.
        removed: The ids that an update must not bring back.
    """

    searcher: Searcher
    catalog: Catalog
    trained_on: tuple[TrainedLog, ...]
    weighting: Weighting | None = None
    features: ItemFeatures | None = None
    similar: Mapping[str, Sequence[str]] = {}
    removed: frozenset[str] = frozenset()
    format_1: Format1Fit | None = None

    def with_items(self, similar: Mapping[str, Sequence[int]]) -> "Model":
        """Adds each key as an item that is the mean of the items with those numbers."""
        if not similar:
            return self
        ids = self.catalog.ids
        named = {
            item: [base for n in numbers for base in self.similar.get(ids[n], [ids[n]])]
            for item, numbers in similar.items()
        }
        return self._replace(
            searcher=self.searcher.with_items([*similar.values()]),
            catalog=Catalog((*ids, *similar)),
            similar={**self.similar, **named},
            removed=self.removed - similar.keys(),
        )

    def without_items(self, numbers: Sequence[int]) -> "Model":
        if not len(numbers):
            return self
        gone = {self.catalog.ids[number] for number in numbers}
        return self._replace(
            searcher=self.searcher.without_items(numbers),
            catalog=Catalog(tuple(item for item in self.catalog.ids if item not in gone)),
            similar={item: like for item, like in self.similar.items() if item not in gone},
            removed=self.removed | gone,
        )

    def with_features(self, new: ItemFeatures | None) -> "Model":
        """Keeps the `new` features too, and adds the described items that it lacks."""
        features = (
            self.features if new is None else self.features.merged(new) if self.features else new
        )
        if features is None:
            return self
        numbers = np.array([self.catalog.numbers.get(item, -1) for item in features.items])
        counts = np.where(numbers >= 0, self.searcher.counts[numbers], 0)
        known = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        lacking = np.flatnonzero((numbers < 0) & [i not in self.removed for i in features.items])
        if not len(lacking) or (new is None and len(known) < 2):
            return self._replace(features=features)
        check_described(features, len(known), self.catalog.ids)
        rows = self.searcher.retriever.item_rows[numbers[known]]
        places = similar_by_features(features, known, rows, lacking)
        similar = {
            features.items[row]: numbers[known[at]].tolist()
            for row, at in zip(lacking.tolist(), places, strict=True)
        }
        left_out = [item for item, like in similar.items() if not like]
        if new is not None and (left_out := sorted({*left_out} & {*new.items})):
            warnings.warn(
                f"Left out {len(left_out):,} item(s) that have no events, and no feature that an "
                f"item with events has: {first_few(left_out)}.",
                JaxfluidWarning,
                stacklevel=3,
            )
        return self._replace(features=features).with_items({i: s for i, s in similar.items() if s})

    def save(self, path: _atomic.PathLike) -> None:
        searcher, features = self.searcher, self.features
        about = {
            "weighting": self.weighting,
            "similar": self.similar,
            "removed": sorted(self.removed),
            "features": features and [features.items, features.words, features.measures],
        }
        attachment: dict[str, object] = {
            "ids": _as_bytes(self.catalog.ids),
            "counts": searcher.counts,
            "settings": dataclasses.asdict(searcher.settings),
            "about": _as_bytes(about),
            "logs": [[t.users, t.items, *vars(t.histories).values()] for t in self.trained_on],
        }
        if features is not None:
            has = features.has
            attachment["features"] = [has.data, has.indices, has.indptr, features.values]
        if self.format_1 is not None:
            attachment["trained_on"] = self.format_1.digest
        state, metadata = searcher.params | searcher.buffers, {_VERSION_KEY: _VERSION}
        checkpoint.save_with_attachment(state, attachment, path, metadata=metadata)

    @classmethod
    def load(cls, path: _atomic.PathLike) -> "Model":
        version = checkpoint.read_metadata(path).get(_VERSION_KEY)
        if version is None:
            raise FormatError(
                f"{path} is a checkpoint, but not of a recommender. Open it with jf.load."
            )
        if version not in (1, _VERSION):
            raise FormatError(
                f"{path} has recommender format {version}, and this jaxfluid reads up to "
                f"{_VERSION}. Upgrade jaxfluid."
            )
        state, attached, _ = checkpoint.load_with_attachment(path)
        state, signals, ranker = split_state(state)
        tree = tree_in(state)
        params = jax.device_put({key: state[key] for key in state.keys() - buffers_of(tree).keys()})
        retriever = Retriever.of(tree, Settings(**attached["settings"]), params)
        signals = jax.tree.map(np.asarray, signals)
        logs = attached.get("logs", ())
        model = cls(
            Searcher(retriever, np.asarray(attached["counts"]), signals, ranker),
            Catalog(tuple(_from_bytes(attached["ids"]))),
            tuple(TrainedLog(users, items, Histories(*rest)) for users, items, *rest in logs),
            format_1=Format1Fit(attached["trained_on"]) if "trained_on" in attached else None,
        )
        about, features = _from_bytes(attached["about"]) if "about" in attached else {}, None
        if about.get("features"):
            (items, words, measures), (*parts, values) = about["features"], attached["features"]
            has = scipy.sparse.csr_array(tuple(parts), (len(items), len(words)))
            features = ItemFeatures(items, words, has, measures, values)
        return model._replace(
            weighting=Weighting(*about["weighting"]) if about.get("weighting") else None,
            features=features,
            similar=about.get("similar", {}),
            removed=frozenset(about.get("removed", ())),
        )


def check_described(features: ItemFeatures, known: int, ids: Sequence[str]) -> None:
    """`known` counts the items that have both features and events."""
    if known < 2:
        raise ArgumentError(
            "To place new items by their features, the model needs those of its known items too. "
            f"The features are of {first_few(features.items)}, and its items are like "
            f"{first_few(ids)}."
        )


def _as_bytes(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _from_bytes(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
