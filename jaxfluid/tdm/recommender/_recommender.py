"""`Recommender`, which users hold, and the checkpoint that it is saved as."""

import dataclasses
import inspect
import json
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxfluid import _atomic, checkpoint
from jaxfluid._checks import whole_number
from jaxfluid.checkpoint import load_with_attachment, save_with_attachment
from jaxfluid.errors import ArgumentError, ArgumentTypeError, FormatError, JaxfluidWarning
from jaxfluid.tdm.log import read_log
from jaxfluid.tdm.recommender._data import Catalog, Histories, Id, first_few, make_catalog
from jaxfluid.tdm.recommender._evaluation import (
    Evaluation,
    Quality,
    ValidationSplit,
    hold_out_last_items,
    recall_and_ndcg,
)
from jaxfluid.tdm.recommender._fit import Fitter, RebuildReport, progress_prefix
from jaxfluid.tdm.recommender._leakage import Format1Fit, TrainedLog, digest
from jaxfluid.tdm.recommender._network import Settings, buffers_of, tree_in
from jaxfluid.tdm.recommender._retriever import Retriever
from jaxfluid.tdm.tree import Tree

_VERSION, _VERSION_KEY = 2, "recommender_version"


class _Parts(NamedTuple):
    """All of a recommender. `trained_on` has the logs of its fit and of its rebuilt trees."""

    retriever: Retriever
    catalog: Catalog
    trained_on: tuple[TrainedLog, ...]
    format_1: Format1Fit | None = None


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

    def __init__(self, parts: _Parts | None = None, *args: object, **options: object) -> None:
        if not isinstance(parts, _Parts) or args or options:
            raise ArgumentTypeError(
                "A Recommender is not made by calling the class. Open a saved one with "
                "Recommender.load(path), or fit one with Recommender.fit(log, **settings)."
            )
        self._parts = parts
        self._retriever, self._catalog = parts.retriever, parts.catalog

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
        return self._retriever.network.tree

    @property
    def settings(self) -> Settings:
        """What `fit` was given or derived."""
        return self._retriever.network.settings

    @property
    def item_embeddings(self) -> np.ndarray:
        """The leaves' learnt rows, `[N, dim]`, in the order of `items`."""
        return self._retriever.item_rows

    @classmethod
    def fit(
        cls,
        log: object,
        seed: int = 0,
        *,
        hold_out_last: bool = False,
        rebuild: bool = True,
        save_dir: _atomic.PathLike | None = None,
        resume: bool = False,
        quiet: bool = False,
        **options: Any,
    ) -> Self:
        """Finds the best number of epochs on a validation split, then fits to all events.

        Args:
            log: A path, a data frame or histories.
            seed: Fixes the split, the tree, the weights and the order of training.
            hold_out_last: Never look at each user's last item, so that `evaluate` can.
            rebuild: Try a tree built from learnt embeddings, and keep it if it validates better.
            save_dir: Where to keep a checkpoint of each epoch and of an interruption.
            resume: Continue from `save_dir`, given the same log and settings.
            quiet: Print no progress.
            **options: The keywords of `read_log`, and these settings, whose defaults follow from
                the log's size: `scorer` ("dot" or "tdm"), `dim`, `history` (items read), `dropout`,
                `branching`, `beam`, `negatives`, `beam_negatives`, `batch_size`, `learning_rate`
                and `epochs` (the most in one pass).
        """
        seed = whole_number("seed", seed, 0)
        given = {f.name: options.pop(f.name, None) for f in dataclasses.fields(Settings)}
        if unknown := options.keys() - inspect.signature(read_log).parameters.keys():
            raise ArgumentTypeError(
                f"fit has no keyword {first_few(unknown)}. Its settings are {', '.join(given)}."
            )
        log = read_log(log, **options)
        histories = Histories(log.offsets, log.events)
        if hold_out_last:
            histories = histories.without_last()
        trained_on = TrainedLog.of(log, histories)
        catalog, histories = make_catalog(log, histories, seed)
        settings = Settings.derived(histories, len(catalog.ids), **given)
        recipe = repr((digest(catalog.ids, histories), settings, seed, bool(rebuild)))
        fitter = Fitter(settings, seed, progress_prefix(save_dir, recipe, resume), resume, quiet)
        fitter.say(f"{log}; {settings}")
        retriever = fitter.fit(histories, len(catalog.ids), rebuild)
        return cls(_Parts(retriever, catalog, (trained_on,)))

    def save(self, path: _atomic.PathLike) -> None:
        """Writes one atomic checkpoint. `jf.load` opens it too, as a state dict."""
        retriever, catalog, trained_on, format_1 = self._parts
        attachment: dict[str, object] = {
            "ids": np.frombuffer(json.dumps(catalog.ids).encode(), np.uint8),
            "counts": catalog.counts,
            "settings": dataclasses.asdict(retriever.network.settings),
            "logs": [
                [t.users, t.items, t.histories.offsets, t.histories.items] for t in trained_on
            ],
        }
        if format_1 is not None:
            attachment["trained_on"] = format_1.digest
        state = retriever.params | retriever.buffers
        save_with_attachment(state, attachment, path, metadata={_VERSION_KEY: _VERSION})

    @classmethod
    def load(cls, path: _atomic.PathLike) -> Self:
        """Opens what `save` wrote."""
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
        state, attached, _ = load_with_attachment(path)
        tree = tree_in(state)
        tables = buffers_of(tree)
        params = {key: jnp.asarray(value) for key, value in state.items() if key not in tables}
        ids = tuple(json.loads(attached["ids"].tobytes()))
        catalog = Catalog(ids, np.asarray(attached["counts"]))
        retriever = Retriever.of(tree, Settings(**attached["settings"]), params)
        logs = tuple(
            TrainedLog(users, items, Histories(offsets, events))
            for users, items, offsets, events in attached.get("logs", ())
        )
        format_1 = Format1Fit(attached["trained_on"]) if "trained_on" in attached else None
        return cls(_Parts(retriever, catalog, logs, format_1))

    def recommend(
        self,
        histories: Iterable[Iterable[Id]],
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool = True,
    ) -> list[list[str]]:
        """Finds the best `k` next items for each history.

        Popular items answer an empty history, and fill up where the beam holds too few.

        Args:
            histories: Lists of item ids, oldest first. Unknown items are skipped with a warning.
            k: How many items to return for each.
            beam: The search's width. The default is the model's own, or `k` if that is larger.
            exclude_seen: Leave out the items that are in the history.

        Returns:
            For each history, item ids with the best first: fewer than `k` only if none is left.
        """
        scored = self._scored(histories, k, beam, exclude_seen)
        return [[item for item, _ in found] for found in scored]

    def scored(
        self,
        histories: Iterable[Iterable[Id]],
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool = True,
    ) -> list[list[tuple[str, float]]]:
        """Like `recommend`, as `(item, score)`. Scores compare only within one list."""
        return self._scored(histories, k, beam, exclude_seen)

    def evaluate(
        self,
        log: object,
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool = True,
        fitted_to: object = None,
        **options: Any,
    ) -> Evaluation:
        """Predicts the last item of each user who has two, from the items before it.

        Users whose last event the model was trained on are left out, and a log of only such users
        is refused.

        Args:
            log: A path, a data frame or histories.
            k: A last item counts as found if it is among the first `k`.
            beam: As for `recommend`.
            exclude_seen: As for `recommend`.
            fitted_to: The log of the fit, which only a model saved in format 1 may need.
            **options: The keywords of `read_log`.
        """
        k, beam = self._checked(k, beam)
        earlier = None if fitted_to is None else read_log(fitted_to, **options)
        log = read_log(log, **options)
        histories, answers = hold_out_last_items(self._catalog, log)
        logs, trained = [*self._parts.trained_on], np.zeros(len(answers), bool)
        if self._parts.format_1 is not None:
            logs += self._parts.format_1.recover(self._catalog, earlier or log)
        for seen in logs:
            trained |= seen.holds_last(log)
        if trained.all():
            raise ArgumentError(
                "The model was trained on these last items, so its recall here would be too high. "
                "Fit with hold_out_last=True (--hold-out-last), or evaluate on later events."
            )
        histories, answers = histories.select(np.flatnonzero(~trained)), answers[~trained]
        if exclude_seen and (share := histories.count_holding(answers) / len(answers)) >= 0.1:
            warnings.warn(
                f"{share:.0%} of the last items are in their user's history too, and count as "
                "misses because seen items are excluded. To allow them, pass exclude_seen=False "
                "(--include-seen).",
                JaxfluidWarning,
                stacklevel=2,
            )

        def measure(width: int | None, nodes_scored: int) -> Quality:
            self._rank(histories.select(_each_length(histories)), k, width, exclude_seen)
            start = time.perf_counter()
            found, _ = self._rank(histories, k, width, exclude_seen)
            speed = len(answers) / (time.perf_counter() - start)
            recall, ndcg = recall_and_ndcg(found, answers)
            return Quality(float(recall), float(ndcg), nodes_scored, speed)

        n_items = len(self.items)
        return Evaluation(
            k,
            len(answers),
            n_items,
            beam=measure(beam, self._retriever.nodes_scored(beam)),
            brute_force=measure(n_items, n_items),
            popularity=measure(None, 0),
            n_left_out=int(trained.sum()),
        )

    def rebuild(
        self,
        log: object,
        *,
        seed: int = 0,
        hold_out_last: bool = False,
        quiet: bool = False,
        **options: Any,
    ) -> tuple[Self, RebuildReport]:
        """Builds a tree from the learnt embeddings, and keeps it if it finds more last items.

        Only the new inner nodes are trained, on the log's other events. With `hold_out_last`, each
        user's last item is dropped first, as in `fit`.
        """
        log = read_log(log, **options)
        histories, events = self._catalog.of_log(log), Histories(log.offsets, log.events)
        if hold_out_last:
            histories, events = histories.without_last(), events.without_last()
        seed = whole_number("seed", seed, 0)
        split = ValidationSplit.of(histories.where(histories.items >= 0), seed)
        if not len(split.answers):
            raise ArgumentError("To compare two trees, the log needs users with three known items.")
        retriever, report = Fitter(self.settings, seed, quiet=quiet).rebuild(self._retriever, split)
        trained_on = self._parts.trained_on
        if report.kept:
            new = TrainedLog.of(log, events)
            trained_on = (*(old for old in trained_on if not old.is_within(new)), new)
        return type(self)(self._parts._replace(retriever=retriever, trained_on=trained_on)), report

    def add_items(self, similar: Mapping[Id, Iterable[Id]]) -> Self:
        """A recommender that also has the keys of `similar`, each placed among its known items.

        No existing embedding changes. A new item scores about as its similar items do.
        """
        catalog, lists = self._catalog.with_items(similar)
        if not lists:
            return self
        retriever = self._retriever.with_items(lists)
        return type(self)(self._parts._replace(retriever=retriever, catalog=catalog))

    def remove_items(self, items: Iterable[Id]) -> Self:
        """A recommender without `items`, which then count as unknown in a history too."""
        gone = self._catalog.numbers_of(items, "items")
        retriever, catalog = self._retriever.without_items(gone), self._catalog.without_items(gone)
        return type(self)(self._parts._replace(retriever=retriever, catalog=catalog))

    def _scored(
        self, histories: Iterable[Iterable[Id]], k: int, beam: int | None, exclude_seen: bool
    ) -> list[list[tuple[str, float]]]:
        k, beam = self._checked(k, beam)
        known = self._catalog.of_lists(histories)
        items, scores = self._rank(known, k, beam, exclude_seen)
        return [
            [(self.items[item], score) for item, score in zip(*row, strict=True) if item >= 0]
            for row in zip(items.tolist(), scores.tolist(), strict=True)
        ]

    def _checked(self, k: int, beam: int | None) -> tuple[int, int]:
        k = whole_number("k", k)
        return k, max(self.settings.beam, k) if beam is None else whole_number("beam", beam)

    def _rank(
        self, histories: Histories, k: int, beam: int | None, exclude_seen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and scores, `[U, k]`; by popularity alone if there is no `beam`."""
        k = min(k, len(self.items))
        if beam is None:
            items, scores = np.full((len(histories), k), -1), np.zeros((len(histories), k))
        else:
            items, scores = self._retriever.search(histories, k, beam, exclude_seen)
        self._catalog.fill(items, scores, histories, exclude_seen)
        return items, scores


def _each_length(histories: Histories) -> np.ndarray:
    """A few users for every power of two in length, enough to compile every shape of block."""
    sizes = np.ceil(np.log2(np.maximum(histories.lengths, 1)))
    return np.concatenate([np.flatnonzero(sizes == size)[:5] for size in np.unique(sizes)])
