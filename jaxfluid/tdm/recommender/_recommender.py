"""The recommender that users hold."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from jaxfluid import atomic
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning
from jaxfluid.tdm._tree import Tree
from jaxfluid.tdm.log import Log, read_log
from jaxfluid.tdm.recommender import _stored
from jaxfluid.tdm.recommender._catalog import Catalog, as_ids, renumbered, some
from jaxfluid.tdm.recommender._digests import digest, log_digest, progress_prefix
from jaxfluid.tdm.recommender._edits import with_items, without_items
from jaxfluid.tdm.recommender._evaluate import Evaluation, measure, warn_of_repeats
from jaxfluid.tdm.recommender._events import Histories
from jaxfluid.tdm.recommender._fit import Job, Rebuild
from jaxfluid.tdm.recommender._model import NODES_KEY
from jaxfluid.tdm.recommender._settings import Settings
from jaxfluid.tdm.recommender._split import Split
from jaxfluid.tdm.recommender._stored import Parts
from jaxfluid.trainer._checks import whole_number

Id = str | int


class Recommender:
    """Recommends the next items for histories. `fit` or `load` makes one, and it never changes.

        recommender = Recommender.fit("clicks.csv")
        recommender.recommend([["a17", "b4"], ["c9"]], k=10)

    Wherever it takes a log, that is anything that `read_log` reads, with the same keywords.
    """

    def __init__(self, parts: Parts) -> None:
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
        return np.asarray(self._fitted.params[NODES_KEY])[self.tree.travel[:, -1]]

    @classmethod
    def fit(
        cls,
        log: Any,
        seed: int = 0,
        *,
        hold_out_last: bool = False,
        rebuild: bool = True,
        save_dir: atomic.PathLike | None = None,
        resume: bool = False,
        quiet: bool = False,
        **options: Any,
    ) -> Self:
        """Finds the best number of epochs on a validation split, then fits to all events.

        Args:
            seed: Fixes the split, the tree, the weights and the order of training.
            hold_out_last: Never look at each user's last item, so that `evaluate` can.
            rebuild: Try a tree built from learnt embeddings, and keep it if it validates better.
            save_dir: Where to keep a checkpoint of each epoch and of an interruption.
            resume: Continue from `save_dir`, given the same log and settings.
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
        catalog, histories = renumbered(log, histories, seed)
        settings = Settings.derived(histories, len(catalog.ids), **given)
        recipe = repr((digest(catalog.ids, histories), settings, seed, bool(rebuild)))
        job = Job(settings, seed, progress_prefix(save_dir, recipe, resume), resume, quiet)
        job.say(f"{log}; {settings}")
        fitted = job.fit(histories, len(catalog.ids), rebuild)
        return cls(Parts(fitted, catalog, None if hold_out_last else log_digest(log)))

    def save(self, path: atomic.PathLike) -> None:
        """Writes one atomic checkpoint. `jf.load` opens it too, as a state dict."""
        _stored.save(self._parts, path)

    @classmethod
    def load(cls, path: atomic.PathLike) -> Self:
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
        **options: Any,
    ) -> Evaluation:
        """Predicts the last item of each user who has two, from the items before it."""
        k, beam = self._checked(k, beam)
        log = read_log(log, **options)
        self._warn_if_trained_on(log)
        histories = self._catalog.of_log(log)
        users = np.flatnonzero(histories.lengths > 1)
        if not len(users):
            raise ArgumentError("No user in the log has two events, so none can be held out.")
        before, answers = histories.select(users).split_last(np.arange(len(users)))
        before = before.where(before.items >= 0)
        if (answers < 0).all():
            raise ArgumentError(
                f"The model knows none of the last items, such as {log.items[log.events[-1]]!r}; "
                f"its own are like {some(self.items)}. Check the log's item column."
            )
        if exclude_seen:
            warn_of_repeats(before, answers)

        def rank(width: int | None, chosen: Histories) -> np.ndarray:
            return self._ranked(chosen, k, width, exclude_seen)[0]

        rows = (
            measure(functools.partial(rank, width), before, answers, scored)
            for width, scored in (
                (beam, self._fitted.nodes_scored(beam)),
                (len(self.items), len(self.items)),
                (None, 0),
            )
        )
        return Evaluation(k, len(users), len(self.items), *rows)

    def rebuild(
        self,
        log: Any,
        seed: int = 0,
        *,
        hold_out_last: bool = False,
        quiet: bool = False,
        **options: Any,
    ) -> tuple[Self, Rebuild]:
        """Builds a tree from the learnt embeddings, and keeps it if it finds more last items.

        Only the new inner nodes are trained, on the log's other events. With `hold_out_last`, each
        user's last item is dropped first, as in `fit`.
        """
        log = read_log(log, **options)
        histories = self._catalog.of_log(log)
        if hold_out_last:
            histories = histories.without_last()
        split = Split.of(histories.where(histories.items >= 0), whole_number("seed", seed, 0))
        if not len(split.answers):
            raise ArgumentError("To compare two trees, the log needs users with three known items.")
        fitted, report = Job(self.settings, seed, quiet=quiet).rebuild(self._fitted, split)
        trained_on = self._parts.trained_on
        if report.kept and not hold_out_last:
            trained_on = trained_on or log_digest(log)
        return type(self)(Parts(fitted, self._catalog, trained_on)), report

    def add_items(self, similar: Mapping[Id, Iterable[Id]]) -> Self:
        """A recommender that also has the keys of `similar`, each placed among its known items.

        No existing embedding changes. A new item scores about as its similar items do.
        """
        if not isinstance(similar, Mapping):
            raise ArgumentTypeError(
                "A new item has no events to learn from, so name known items that are like it: "
                "add_items({'new': ['a17', 'b4']})."
            )
        new = as_ids(list(similar), "similar")
        if known := [item for item in new if item in self._catalog.numbers]:
            raise ArgumentError(f"The model already has {some(known)}. Add only new items.")
        if len(set(new)) < len(new):
            raise ArgumentError("Two of the new ids are the same text. Give each once.")
        lists = [self._numbers(items, f"similar[{key!r}]") for key, items in similar.items()]
        if empty := [item for item, numbers in zip(new, lists, strict=True) if not numbers]:
            raise ArgumentError(f"Name at least one similar item for {some(empty)}.")
        if not new:
            return self
        catalog = Catalog((*self.items, *new), np.pad(self._catalog.counts, (0, len(new))))
        return type(self)(Parts(with_items(self._fitted, lists), catalog, self._parts.trained_on))

    def remove_items(self, items: Iterable[Id]) -> Self:
        """A recommender without `items`, which then count as unknown in a history too."""
        gone = self._numbers(items, "items")
        fitted = without_items(self._fitted, gone)
        stay = np.delete(np.arange(len(self.items)), gone)
        catalog = Catalog(tuple(self.items[i] for i in stay), self._catalog.counts[stay])
        return type(self)(Parts(fitted, catalog, self._parts.trained_on))

    def _scored(
        self, histories: Any, k: int, beam: int | None, exclude_seen: bool
    ) -> list[list[tuple[str, float]]]:
        k, beam = self._checked(k, beam)
        items, scores = self._ranked(self._catalog.of_lists(histories), k, beam, exclude_seen)
        return [
            [(self.items[item], score) for item, score in zip(*row, strict=True) if item >= 0]
            for row in zip(items.tolist(), scores.tolist(), strict=True)
        ]

    def _ranked(
        self, histories: Histories, k: int, beam: int | None, exclude_seen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and scores, `[U, k]`; by popularity alone if there is no `beam`."""
        k = min(k, len(self.items))
        if beam is None:
            items, scores = np.full((len(histories), k), -1), np.zeros((len(histories), k))
        else:
            items, scores = self._fitted.search(histories, k, beam, exclude_seen)
        self._catalog.fill(items, scores, histories, exclude_seen)
        return items, scores

    def _checked(self, k: int, beam: int | None) -> tuple[int, int]:
        k = whole_number("k", k)
        return k, max(self.settings.beam, k) if beam is None else whole_number("beam", beam)

    def _numbers(self, items: Iterable[Id], what: str) -> list[int]:
        ids = as_ids(items, what)
        if unknown := [item for item in ids if item not in self._catalog.numbers]:
            raise ArgumentError(f"{what} names {some(unknown)}, which the model does not have.")
        return [self._catalog.numbers[item] for item in ids]

    def _warn_if_trained_on(self, log: Log) -> None:
        if self._parts.trained_on == log_digest(log):
            warnings.warn(
                "The model was trained on these last items, so its recall here is too high. Fit "
                "with hold_out_last=True (--hold-out-last), or evaluate on later events.",
                JaxfluidWarning,
                stacklevel=3,
            )
