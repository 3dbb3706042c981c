"""The recommender that users hold."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from jaxfluid import _atomic
from jaxfluid._checks import whole_number
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.tdm.log import read_log
from jaxfluid.tdm.recommender import _stored
from jaxfluid.tdm.recommender._catalog import renumbered, some
from jaxfluid.tdm.recommender._digests import digest, progress_prefix
from jaxfluid.tdm.recommender._edits import with_items, without_items
from jaxfluid.tdm.recommender._evaluate import Evaluation, evaluate
from jaxfluid.tdm.recommender._events import Histories
from jaxfluid.tdm.recommender._fit import Job, RebuildReport
from jaxfluid.tdm.recommender._parts import Parts
from jaxfluid.tdm.recommender._settings import Settings
from jaxfluid.tdm.recommender._split import Split
from jaxfluid.tdm.recommender._trained import TrainedLog
from jaxfluid.tdm.tree import Tree

Id = str | int


class Recommender:
    """Recommends the next items for histories. `fit` or `load` makes one, and it never changes.

        recommender = Recommender.fit("clicks.csv")
        recommender.recommend([["a17", "b4"], ["c9"]], k=10)

    Wherever it takes a log, that is anything that `read_log` reads, with the same keywords.
    """

    def __init__(self, parts: Parts | None = None, *args: Any, **options: Any) -> None:
        if not isinstance(parts, Parts) or args or options:
            raise ArgumentTypeError(
                "A Recommender is not made by calling the class. Open a saved one with "
                "Recommender.load(path), or fit one with Recommender.fit(log, **settings)."
            )
        self._parts = parts
        self._fitted, self._catalog = parts.fitted, parts.catalog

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
        return self._fitted.network.tree

    @property
    def settings(self) -> Settings:
        """What `fit` was given or derived."""
        return self._fitted.network.settings

    @property
    def item_embeddings(self) -> np.ndarray:
        """The leaves' learnt rows, `[N, dim]`, in the order of `items`."""
        return self._fitted.item_rows

    @classmethod
    def fit(
        cls,
        log: Any,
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
            options: The keywords of `read_log`, and these settings, whose defaults follow from the
                log's size: `scorer` ("dot" or "tdm"), `dim`, `history` (items read), `dropout`,
                `branching`, `beam`, `negatives`, `beam_negatives`, `batch_size`, `learning_rate`
                and `epochs` (the most in one pass).
        """
        seed = whole_number("seed", seed, 0)
        given = {f.name: options.pop(f.name, None) for f in dataclasses.fields(Settings)}
        if unknown := options.keys() - inspect.signature(read_log).parameters.keys():
            raise ArgumentTypeError(
                f"fit has no keyword {some(unknown)}. Its settings are {', '.join(given)}."
            )
        log = read_log(log, **options)
        histories = Histories(log.offsets, log.events)
        if hold_out_last:
            histories = histories.without_last()
        trained_on = TrainedLog.of(log, histories)
        catalog, histories = renumbered(log, histories, seed)
        settings = Settings.derived(histories, len(catalog.ids), **given)
        recipe = repr((digest(catalog.ids, histories), settings, seed, bool(rebuild)))
        job = Job(settings, seed, progress_prefix(save_dir, recipe, resume), resume, quiet)
        job.say(f"{log}; {settings}")
        fitted = job.fit(histories, len(catalog.ids), rebuild)
        return cls(Parts(fitted, catalog, (trained_on,)))

    def save(self, path: _atomic.PathLike) -> None:
        """Writes one atomic checkpoint. `jf.load` opens it too, as a state dict."""
        _stored.save(self._parts, path)

    @classmethod
    def load(cls, path: _atomic.PathLike) -> Self:
        """Opens what `save` wrote."""
        return cls(_stored.load(path))

    def recommend(
        self,
        histories: Iterable[Iterable[Id]],
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool = True,
    ) -> list[list[str]]:
        """For each history (item ids, oldest first), the best `k` items, best first.

        Unknown items are skipped with a warning. Popular items answer an empty history, and fill
        up where the beam holds too few. A list is short only when no item is left.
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
        log: Any,
        k: int = 10,
        *,
        beam: int | None = None,
        exclude_seen: bool = True,
        fitted_to: Any = None,
        **options: Any,
    ) -> Evaluation:
        """Predicts the last item of each user who has two, from the items before it.

        Users whose last event the model was trained on are left out, and a log of only such users
        is refused. A model saved in format 1 may need `fitted_to`, the log of its fit, to tell.
        `options` are the keywords of `read_log`.
        """
        k, beam = self._checked(k, beam)
        earlier = None if fitted_to is None else read_log(fitted_to, **options)
        return evaluate(self._parts, read_log(log, **options), k, beam, exclude_seen, earlier)

    def rebuild(
        self,
        log: Any,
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
        split = Split.of(histories.where(histories.items >= 0), whole_number("seed", seed, 0))
        if not len(split.answers):
            raise ArgumentError("To compare two trees, the log needs users with three known items.")
        fitted, report = Job(self.settings, seed, quiet=quiet).rebuild(self._fitted, split)
        trained_on = self._parts.trained_on
        if report.kept:
            new = TrainedLog.of(log, events)
            trained_on = (*(old for old in trained_on if not old.is_within(new)), new)
        return type(self)(self._parts._replace(fitted=fitted, trained_on=trained_on)), report

    def add_items(self, similar: Mapping[Id, Iterable[Id]]) -> Self:
        """A recommender that also has the keys of `similar`, each placed among its known items.

        No existing embedding changes. A new item scores about as its similar items do.
        """
        catalog, lists = self._catalog.with_items(similar)
        if not lists:
            return self
        fitted = with_items(self._fitted, lists)
        return type(self)(self._parts._replace(fitted=fitted, catalog=catalog))

    def remove_items(self, items: Iterable[Id]) -> Self:
        """A recommender without `items`, which then count as unknown in a history too."""
        gone = self._catalog.numbers_of(items, "items")
        fitted, catalog = without_items(self._fitted, gone), self._catalog.without_items(gone)
        return type(self)(self._parts._replace(fitted=fitted, catalog=catalog))

    def _scored(
        self, histories: Any, k: int, beam: int | None, exclude_seen: bool
    ) -> list[list[tuple[str, float]]]:
        k, beam = self._checked(k, beam)
        known = self._catalog.of_lists(histories)
        items, scores = self._parts.ranked(known, k, beam, exclude_seen)
        return [
            [(self.items[item], score) for item, score in zip(*row, strict=True) if item >= 0]
            for row in zip(items.tolist(), scores.tolist(), strict=True)
        ]

    def _checked(self, k: int, beam: int | None) -> tuple[int, int]:
        k = whole_number("k", k)
        return k, max(self.settings.beam, k) if beam is None else whole_number("beam", beam)
