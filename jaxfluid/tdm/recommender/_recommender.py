"""`Recommender`, which users hold."""

import dataclasses
import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np

from jaxfluid import _atomic
from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.tdm.log import (
    ItemFeatures,
    Log,
    Weights,
    checked_weights,
    read_item_features,
    read_log,
)
from jaxfluid.tdm.recommender._catalog import (
    Id,
    first_few,
    in_chunks,
    make_catalog,
    warn_of_unknown,
)
from jaxfluid.tdm.recommender._evaluation import Evaluation, evaluate
from jaxfluid.tdm.recommender._export import export
from jaxfluid.tdm.recommender._fit import Fitter, RebuildReport, progress_prefix
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._leakage import TrainedLog, digest
from jaxfluid.tdm.recommender._model import Model, Weighting, check_described
from jaxfluid.tdm.recommender._network import Settings
from jaxfluid.tdm.recommender._update import updated
from jaxfluid.tdm.recommender._validation import ValidationSplit
from jaxfluid.tdm.tree import Tree

_Ids = Iterable[Id] | None
_Scored = list[tuple[str, float]]
_CHUNK = 2**16  # recommendations that a stream holds


class Recommender:
    """Recommends the next items for histories. `fit` or `load` makes one, and it never changes.

    Wherever it takes a log, that is anything that `read_log` reads, with the same keywords: a path
    such as `"clicks.csv"`, a data frame, or a list of histories.

    Example:
        >>> log = [["tea", "milk"], ["bread", "jam"]] * 16
        >>> recommender = jf.tdm.Recommender.fit(log, epochs=10, quiet=True)
        >>> recommender.recommend([["tea"], ["bread"]], k=1)
        [['milk'], ['jam']]
    """

    def __init__(self, model: Model | None = None, *args: object, **options: object) -> None:
        if not isinstance(model, Model) or args or options:
            raise ArgumentTypeError(
                "A Recommender is not made by calling the class. Open a saved one with "
                "Recommender.load(path), or fit one with Recommender.fit(log, **settings)."
            )
        self._model = model
        self._searcher, self._catalog = model.searcher, model.catalog

    def __repr__(self) -> str:
        settings = self.settings
        return (
            f"Recommender({len(self.items):,} items, scorer={settings.scorer!r}, "
            f"dim={settings.dim}, layers={list(self.tree.layer_sizes)}, beam={settings.beam})"
        )

    @property
    def items(self) -> tuple[str, ...]:
        """The N item ids, in the order of the tree's item numbers."""
        return self._catalog.ids

    @property
    def tree(self) -> Tree:
        """The tree that is searched."""
        return self._searcher.retriever.network.tree

    @property
    def settings(self) -> Settings:
        """What `fit` was given or derived."""
        return self._searcher.retriever.network.settings

    @property
    def item_embeddings(self) -> np.ndarray:
        """The leaves' learnt rows, `[N, dim]`, in the order of `items`."""
        return self._searcher.retriever.item_rows

    @classmethod
    def fit(
        cls,
        log: object,
        seed: int = 0,
        *,
        weights: Weights | Literal[False] | None = None,
        item_features: object = None,
        hold_out_last: bool = False,
        hold_out_since: object = None,
        rebuild: bool = True,
        save_dir: _atomic.PathLike | None = None,
        resume: bool = False,
        quiet: bool = False,
        **options: Any,
    ) -> Self:
        """Chooses its epochs and trains its ranker on a validation split, then fits to all events.

        Args:
            log: A path, a data frame or histories.
            seed: Fixes the split, the tree, the weights and the order of training.
            weights: For each event type, as in `{"buy": 3, "view": 1, "refund": -1}` or
                `{"<3": 0, "*": 1}`; or "values" for the column's own numbers. 0 is no like, and a
                negative weight also takes back the user's earlier events with that item.
            item_features: What `read_item_features` reads. With it, items without events can be
                recommended too.
            hold_out_last: Never look at each user's last item, so that `evaluate` can.
            hold_out_since: Never look at the events from this date or time on.
            rebuild: Try a tree built from learnt embeddings, and keep it if it validates better.
            save_dir: Where to keep a checkpoint of each epoch and of an interruption.
            resume: Continue from `save_dir`, given the same log and settings.
            quiet: Print no progress.
            **options: The keywords of `read_log`, and these settings, whose defaults follow from
                the log: `exclude_seen`, `scorer` ("dot" or "tdm"), `dim`, `history` and `memory`
                (items read), `dropout`, `branching`, `beam`, `candidates`, `negatives`,
                `beam_negatives`, `batch_size`, `learning_rate` and `epochs` (the most in one pass).
        """
        seed, weights = whole_number("seed", seed, 0), checked_weights(weights)
        given = {f.name: options.pop(f.name, None) for f in dataclasses.fields(Settings)}
        if unknown := options.keys() - inspect.signature(read_log).parameters.keys():
            raise ArgumentTypeError(
                f"fit has no keyword {first_few(unknown)}. Its settings are {', '.join(given)}."
            )
        log = read_log(log, **options)
        features = _features(item_features, options)
        events = _without_held_out(log, weights, hold_out_last, hold_out_since)
        catalog, likes = make_catalog(log, events.likes(), seed)
        if features is not None:
            check_described(features, len(catalog.numbers.keys() & features.items), catalog.ids)
        returning = events.repeats[events.is_like].mean()
        settings = Settings.derived(likes, len(catalog.ids), returning, **given)
        fixed = sorted(name for name, value in given.items() if value is not None)
        recipe = repr((digest(catalog.ids, likes), settings, seed, bool(rebuild), "beam" in fixed))
        fitter = Fitter(settings, seed, progress_prefix(save_dir, recipe, resume), resume, quiet)
        fitter.say(f"{log}; {settings}")
        if log.types is not None and weights is None and len(log.types.counts()) > 1:
            fitter.say(
                f"Every event counts as a like, but {log.types}. To weigh them, pass weights "
                "(--weight)."
            )
        if given["exclude_seen"] is None and not settings.exclude_seen:
            fitter.say(f"{returning:.0%} of the events are repeats, so seen items are recommended.")
        searcher = fitter.fit(likes, len(catalog.ids), rebuild, fixed)
        model = Model(searcher, catalog, (TrainedLog.of(log, events),), _weighting(log, weights))
        return cls(model.with_features(features))

    def update(
        self,
        log: object,
        seed: int = 0,
        *,
        weights: Weights | Literal[False] | None = None,
        item_features: object = None,
        hold_out_last: bool = False,
        hold_out_since: object = None,
        quiet: bool = False,
        **options: Any,
    ) -> Self:
        """A recommender that has also learnt the events, the users and the items of a newer log.

        The log may hold only the new events, or the old ones too. The keywords are as for `fit`.
        `weights` are the fit's by default; False makes every event a like.
        """
        log = read_log(log, **options)
        features = _features(item_features, options)
        weights = self._weights_for(log, weights)
        events = _without_held_out(log, weights, hold_out_last, hold_out_since)
        fitter = Fitter(self.settings, whole_number("seed", seed, 0), quiet=quiet)
        own = self._model.weighting
        model = updated(
            self._model, log, events, fitter, by_weight=weights == (own and own.weights)
        )
        weighting = _weighting(log, weights) or own
        return type(self)(model._replace(weighting=weighting).with_features(features))

    def save(self, path: _atomic.PathLike) -> None:
        """Writes one atomic checkpoint. `jf.load` opens it too, as a state dict."""
        self._model.save(path)

    @classmethod
    def load(cls, path: _atomic.PathLike) -> Self:
        """Opens what `save` wrote."""
        return cls(Model.load(path))

    def export(
        self,
        path: _atomic.PathLike,
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool | None = None,
        allow: _Ids = None,
        deny: _Ids = None,
    ) -> None:
        """Writes `recommend` as one program, which `jf.load_program` opens.

        It takes int32 histories `[users, events]` of places in `items`, padded with -1, and gives
        the items and the scores, `[users, k]`. It holds no training history.
        """
        options = self._options(k, beam, exclude_seen)
        export(self._searcher, self.items, path, *options, self._catalog.allowed(allow, deny))

    def recommend(
        self,
        histories: Iterable[Iterable[Id]],
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool | None = None,
        allow: _Ids = None,
        deny: _Ids = None,
    ) -> list[list[str]]:
        """Finds the best `k` next items for each history.

        Popular items answer an empty history.

        Args:
            histories: Lists of item ids, oldest first. Unknown items are skipped with a warning.
            k: How many items to return for each.
            beam: The search's width, in place of the model's own. `len(items)` ranks every item.
            exclude_seen: Leave out the items that are in the history. The default follows the log.
            allow: Return only these items.
            deny: Never return these items.

        Returns:
            For each history, item ids with the best first: fewer than `k` only if none is left.
        """
        options = *self._options(k, beam, exclude_seen), self._catalog.allowed(allow, deny)
        scored = self._scored(self._catalog.of_lists(histories), *options)
        return [[item for item, _ in found] for found in scored]

    def scored(
        self,
        histories: Iterable[Iterable[Id]],
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool | None = None,
        allow: _Ids = None,
        deny: _Ids = None,
    ) -> list[_Scored]:
        """Like `recommend`, as `(item, score)`. Scores compare only within one list."""
        options = *self._options(k, beam, exclude_seen), self._catalog.allowed(allow, deny)
        return self._scored(self._catalog.of_lists(histories), *options)

    def stream(
        self,
        histories: Iterable[Iterable[Id]] | Log,
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool | None = None,
        allow: _Ids = None,
        deny: _Ids = None,
        weights: Weights | Literal[False] | None = None,
    ) -> Iterator[_Scored]:
        """Like `scored`, a list at a time, for any number of histories in bounded memory.

        A `Log` gives a list for each of its users, with `weights` as for `update`.
        """
        options = *self._options(k, beam, exclude_seen), self._catalog.allowed(allow, deny)
        chunks = self._chunks(histories, min(max(_CHUNK // options[0], 1), 4096), weights)
        return itertools.chain.from_iterable(self._scored(chunk, *options) for chunk in chunks)

    def similar_items(
        self, items: Iterable[Id], k: int = 10, *, allow: _Ids = None, deny: _Ids = None
    ) -> list[list[str]]:
        """For each of `items`, the `k` others whose embeddings have the highest cosine with its."""
        numbers, allowed = (
            self._catalog.numbers_of(items, "items"),
            self._catalog.allowed(allow, deny),
        )
        found = self._searcher.retriever.nearest(numbers, whole_number("k", k), allowed)
        return [[self.items[item] for item in row] for row in found]

    def query_vectors(
        self,
        histories: Iterable[Iterable[Id]] | Log,
        *,
        weights: Weights | Literal[False] | None = None,
    ) -> np.ndarray:
        """`[users, dim]`, whose products with `item_embeddings` are the learnt scores.

        It takes histories as `stream` does. An empty one gives zeros.
        """
        parts = [
            self._searcher.queries(chunk.likes())
            for chunk in self._chunks(histories, 4096, weights)
        ]
        return np.concatenate([np.zeros((0, self.settings.dim), np.float32), *parts])

    def evaluate(
        self,
        log: object,
        k: int = 10,
        *,
        since: object = None,
        beam: int | None = None,
        exclude_seen: bool | None = None,
        weights: Weights | Literal[False] | None = None,
        fitted_to: object = None,
        **options: Any,
    ) -> Evaluation:
        """Predicts each user's last item, or all their items since a date, from those before.

        Users whose last event the model was trained on are left out, and a log of only such users
        is refused.

        Args:
            log: A path, a data frame or histories.
            k: A target counts as found if it is among the first `k`.
            since: A date, its text, or a number like the log's times.
            beam: As for `recommend`.
            exclude_seen: As for `recommend`.
            weights: As for `update`. Only likes are targets.
            fitted_to: The log of the fit, which only a model saved in format 1 may need.
            **options: The keywords of `read_log`.
        """
        search = self._options(k, beam, exclude_seen)
        earlier = None if fitted_to is None else read_log(fitted_to, **options)
        log = read_log(log, **options)
        events = Histories.of_log(log, self._weights_for(log, weights))
        return evaluate(self._model, log, events, since, *search, earlier)

    def rebuild(
        self,
        log: object,
        *,
        seed: int = 0,
        weights: Weights | Literal[False] | None = None,
        hold_out_last: bool = False,
        hold_out_since: object = None,
        quiet: bool = False,
        **options: Any,
    ) -> tuple[Self, RebuildReport]:
        """Builds a tree from the learnt embeddings, and keeps it if it finds more last items.

        Only the new inner nodes are trained, on the log's other events. The keywords are as for
        `update`.
        """
        log = read_log(log, **options)
        events = _without_held_out(
            log, self._weights_for(log, weights), hold_out_last, hold_out_since
        )
        likes, seed = (
            events.likes().renumbered(self._catalog.numbers_in(log)),
            whole_number("seed", seed, 0),
        )
        split = ValidationSplit.of(likes.where(likes.items >= 0), seed)
        if not len(split.held):
            raise ArgumentError("To compare two trees, the log needs users with three known items.")
        old = self._searcher
        retriever, report = Fitter(self.settings, seed, quiet=quiet).rebuild(old.retriever, split)
        searcher, logs = dataclasses.replace(old, retriever=retriever), self._model.trained_on
        if self.settings.beam >= old.retriever.widest:  # which goes on scoring every leaf
            searcher = searcher.with_settings(beam=max(self.settings.beam, retriever.widest))
        if report.kept:
            new, own = TrainedLog.of(log, events), int(self._model.format_1 is None)
            if not any(map(new.is_within, logs)):
                logs = (*logs[:own], *(each for each in logs[own:] if not each.is_within(new)), new)
        return type(self)(self._model._replace(searcher=searcher, trained_on=logs)), report

    def add_items(
        self, similar: Mapping[Id, Iterable[Id]] | None = None, *, item_features: object = None
    ) -> Self:
        """A recommender that also has some items without events.

        No existing embedding changes. A new item scores about as its similar items do.

        Args:
            similar: For each new id, known items that are like it.
            item_features: As for `fit`, to find such items by.
        """
        model = self._model
        if similar is not None or item_features is None:
            model = model.with_items(self._catalog.new_items(similar))
        if item_features is not None:
            features = read_item_features(item_features)
            model = model._replace(removed=model.removed - {*features.items}).with_features(
                features
            )
        return self if model is self._model else type(self)(model)

    def remove_items(self, items: Iterable[Id]) -> Self:
        """A recommender without `items`, which then count as unknown in a history too."""
        return type(self)(self._model.without_items(self._catalog.numbers_of(items, "items")))

    def _options(
        self, k: int, beam: int | None, exclude_seen: bool | None
    ) -> tuple[int, int | None, bool]:
        beam = None if beam is None else whole_number("beam", beam)
        return (
            whole_number("k", k),
            beam,
            self.settings.exclude_seen if exclude_seen is None else bool(exclude_seen),
        )

    def _chunks(
        self,
        histories: Iterable[Iterable[Id]] | Log,
        size: int,
        weights: Weights | Literal[False] | None,
    ) -> Iterator[Histories]:
        if isinstance(histories, str | os.PathLike) or hasattr(histories, "columns"):
            raise ArgumentTypeError("For the users of a file or a frame, pass read_log(source).")
        if not isinstance(log := histories, Log):
            if weights:
                raise ArgumentError("Lists of ids have no event types to weigh. Pass a Log.")
            return map(self._catalog.of_lists, in_chunks(log, size))
        numbers = self._catalog.numbers_in(log)
        events, users = Histories.of_log(log, self._weights_for(log, weights)), len(log.users)
        unknown = np.unique(events.items[(numbers[events.items] < 0) & events.is_like])
        warn_of_unknown([log.items[i] for i in unknown.tolist()], stacklevel=4)
        parts = (events.select(np.arange(i, min(i + size, users))) for i in range(0, users, size))
        return (part.where(numbers[part.items] >= 0).renumbered(numbers) for part in parts)

    def _scored(
        self,
        histories: Histories,
        k: int,
        beam: int | None,
        exclude_seen: bool,
        allowed: np.ndarray | None,
    ) -> list[_Scored]:
        (items, scores), ids = (
            self._searcher.search(histories, k, beam, exclude_seen, allowed),
            self.items,
        )
        return [
            [(ids[item], score) for item, score in zip(*row, strict=True) if item >= 0]
            for row in zip(items.tolist(), scores.tolist(), strict=True)
        ]

    def _weights_for(self, log: Log, given: Weights | Literal[False] | None) -> Weights | None:
        own = self._model.weighting
        if given is not None or own is None or log.anonymous:
            return checked_weights(given)
        if log.types is None or log.types.column != own.column:
            raise ArgumentError(
                f"The model weighs events by the column {own.column!r}, which was not read from "
                f"this log. Pass event_column={own.column!r} (--event-column), or other weights "
                "(--weight), or weights=False (--no-weights) if every event is a like."
            )
        return own.weights


def _weighting(log: Log, weights: Weights | None) -> Weighting | None:
    return None if weights is None or log.types is None else Weighting(log.types.column, weights)


def _without_held_out(log: Log, weights: Weights | None, last: bool, since: object) -> Histories:
    events = Histories.of_log(log, weights, None if since is None else ~log.since(since))
    return events.without_last() if last else events


def _features(source: object, options: Mapping[str, Any]) -> ItemFeatures | None:
    """A file of features is taken to be in the log's encoding."""
    return None if source is None else read_item_features(source, encoding=options.get("encoding"))
