"""Fitting in passes: tune, train the ranker, fit to everything, and size the search."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jaxfluid import _atomic, nn, optimizer
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.recommender import _ranker
from jaxfluid.tdm.recommender._histories import Histories, training_rows
from jaxfluid.tdm.recommender._network import (
    NODES_KEY,
    Network,
    Settings,
    layer_losses,
    network_for,
    tree_in,
)
from jaxfluid.tdm.recommender._ranker import Scope
from jaxfluid.tdm.recommender._retriever import Retriever
from jaxfluid.tdm.recommender._search import Plan, Searcher, block_size, features
from jaxfluid.tdm.recommender._signals import Signals
from jaxfluid.tdm.recommender._sizing import SMALL, K, sized
from jaxfluid.tdm.recommender._validation import ValidationSplit
from jaxfluid.tdm.tree import Tree, build_tree, item_vectors
from jaxfluid.trainer import Trainer

_LEAST_ANSWERS = 50  # to validate on; fewer would stop a fit by chance
_CHECKED = 10_000  # answers; recall then has a standard error of 0.005 at most
_PATIENCE = 3
_ROUTING_EPOCHS = 2
_UPDATE_PASSES, _MOST_PASSES = 2, 1.5  # over the rows with new events, and over all rows


@dataclasses.dataclass(frozen=True)
class RebuildReport:
    """What `Recommender.rebuild` found.

    Attributes:
        before: Recall@10 of the log's latest events with the old tree, be they trained on or not.
        after: The same with the new one.
        kept: Whether the new tree was kept.
    """

    before: float
    after: float
    kept: bool


@dataclasses.dataclass(frozen=True)
class Fitter:
    """Runs the passes of one fit. Each keeps its checkpoints in `<prefix>-<its name>`."""

    settings: Settings
    seed: int
    prefix: Path | None = None
    resume: bool = False
    quiet: bool = False

    def say(self, text: str) -> None:
        if not self.quiet:
            print(text, flush=True)

    def fit(
        self, likes: Histories, n_items: int, rebuild: bool, fixed: Collection[str]
    ) -> Searcher:
        """`fixed` names the settings that the user gave."""
        split, epochs, ranker = ValidationSplit.of(likes, self.seed), self.settings.epochs, None
        vectors = item_vectors(split.train.offsets, split.train.items, n_items, seed=self.seed)
        tree = build_tree(vectors, self.settings.branching, seed=self.seed)
        counts = np.bincount(likes.items, minlength=n_items)
        is_small = self.settings.scorer == "dot" and n_items <= SMALL and "beam" not in fixed
        if is_small:
            widest = max(tree.layer_sizes[:-1], default=1)
            self = dataclasses.replace(
                self, settings=dataclasses.replace(self.settings, beam=widest)
            )
        if len(split.held) >= _LEAST_ANSWERS:
            self.say(f"Tuning, with {len(split.held):,} of the users' latest events held out.")
            retriever, epochs = self.tune(tree, split)
            if rebuild and tree.n_layers > 1 and not is_small:
                retriever = self.rebuild(retriever, split)[0]
            if self.settings.candidates:
                ranker = self._train_ranker(Searcher(retriever, counts), split, "beam" in fixed)
            tree = retriever.network.tree
            del retriever
        else:
            self.say("The log has too few events to validate on, so the fit does not stop early.")
        # A decaying rate averages away the noise of single steps, and takes longer to overfit.
        epochs = min(epochs + (epochs + 1) // 2, self.settings.epochs)
        self.say(f"Fitting to all events for {epochs} epochs.")
        network = network_for(tree, self.settings)
        retriever, _ = self.train("final", network, _loss, self.rows(likes), epochs, decays=True)
        if ranker is None:
            searcher = Searcher(retriever, counts).with_settings(candidates=0)
        else:
            searcher = Searcher(retriever, counts, Signals.of(likes, n_items), ranker)
        if "beam" not in fixed:
            searcher, share = sized(searcher, likes, self.seed, "candidates" in fixed)
            beam = searcher.settings.beam
            how = f"A beam of {beam}" if beam < retriever.widest else "Scoring every leaf"
            self.say(f"{how} keeps {share:.1%} of the exact top {K}.")
        return searcher

    def update(self, retriever: Retriever, likes: Histories, is_new: np.ndarray) -> Retriever:
        """Trains on the new events, among as many old ones, so that those are not forgotten."""
        events = Histories(likes.offsets, is_new.astype(np.int32))
        rows, (marks, *_) = self.rows(likes), self.rows(events)
        random = np.random.default_rng(self.seed)
        news = marks[:, self.settings.history :].sum(1)
        if not news.any():
            return retriever
        # Each row as often as it has new events for, but never far more than one pass over all.
        count = int(min(2 * _UPDATE_PASSES * int(np.count_nonzero(news)), _MOST_PASSES * len(news)))
        shares = news / news.sum() + 1 / len(news)
        marks = (np.arange(count) + random.random()) / count * shares.sum()
        chosen = np.searchsorted(shares.cumsum(), marks).clip(max=len(news) - 1)
        self.say("Training on the new events, among old ones.")
        data = tuple(part[chosen] for part in rows)
        start: dict[str, Any] = {"params": retriever.params, "buffers": retriever.buffers}
        return self.train("update", retriever.network, _loss, data, 1, decays=True, **start)[0]

    def rebuild(
        self, retriever: Retriever, split: ValidationSplit
    ) -> tuple[Retriever, RebuildReport]:
        """Clusters the leaves' learnt rows, trains the new inner nodes, and keeps the better."""
        new = retriever.reclustered(self.seed)
        if new.network.tree.n_layers > 1:
            self.say("Training the inner nodes of a tree built from the learnt embeddings.")
            new, _ = self.train(
                "rebuild",
                new.network,
                _routing_loss,
                self.rows(split.train),
                min(_epochs_for(split.train, _ROUTING_EPOCHS), self.settings.epochs),
                decays=True,
                frozen=[key for key in new.params if key != NODES_KEY],
                params=new.params,
                buffers=new.buffers,
            )
        histories, answers = split.events(_CHECKED, self.settings.events_read)

        def recall(each: Retriever) -> float:
            counts = np.bincount(split.train.items, minlength=each.network.tree.n_items)
            searcher = Searcher(each, counts).with_settings(candidates=0)
            found, _ = searcher.search(histories, K, self.settings.beam, self.settings.exclude_seen)
            return float((found == answers[:, None]).any(1).mean())

        before, after = recall(retriever), recall(new)
        self.say(
            f"Recall@{K} of the users' latest events is {before:.4f} with the old tree and "
            f"{after:.4f} with the new one. Keeping the {'new' if after > before else 'old'}."
        )
        return new if after > before else retriever, RebuildReport(before, after, after > before)

    def _train_ranker(
        self, searcher: Searcher, split: ValidationSplit, has_beam: bool
    ) -> nn.StateDict | None:
        """On events that the network and the signals have not seen. None if too few are found."""
        self.say("Training the ranker on the held-out events.")
        settings, n_items = self.settings, len(searcher.counts)
        searcher = dataclasses.replace(searcher, signals=Signals.of(split.train, n_items))
        histories, answers = split.baskets(settings.events_read)
        is_cheap = settings.scorer == "dot" and n_items <= 4 * SMALL and not has_beam
        beam = searcher.retriever.widest if is_cheap else settings.beam
        plan, parts = Plan(beam, settings.candidates, K), []
        scope = searcher.scope(None, settings.exclude_seen)
        for users, (items, inputs) in searcher.blocks(features, histories, scope, plan):
            wanted, targets = answers.select(users), np.zeros(items.shape, np.float32)
            events, places = np.nonzero(items[wanted.owners] == wanted.items[:, None])
            np.maximum.at(targets, (wanted.owners[events], places), wanted.every_weight[events])
            parts.append([part[targets.any(1)] for part in (inputs, items >= 0, targets)])
        inputs, there, targets = map(np.concatenate, zip(*parts, strict=True))
        if np.count_nonzero(targets) < _LEAST_ANSWERS // 2:
            return None
        return _ranker.train(inputs, there, targets, self.seed)

    def tune(self, tree: Tree, split: ValidationSplit) -> tuple[Retriever, int]:
        """Trains until validation stops improving. Also gives the number of epochs to its best."""
        network = network_for(tree, self.settings)
        before, answers = split.events(_CHECKED, self.settings.events_read)
        history = before.latest(self.settings.events_read)
        size = block_size(network, Plan(self.settings.beam, 0, K))
        starts = range(0, len(answers), size)
        retriever, records = self.train(
            "tune",
            network,
            _loss_or_recall,
            self.rows(split.train),
            self.settings.epochs,
            eval_data=[(history[i : i + size], answers[i : i + size]) for i in starts],
            monitor=f"ndcg@{K}",
            mode="max",
            patience=_epochs_for(split.train, _PATIENCE),
        )
        checks = [record for record in records if record["kind"] == "eval"]
        return retriever, 1 + max(checks, key=lambda record: record[f"ndcg@{K}"])["epoch"]

    def rows(self, likes: Histories) -> tuple[np.ndarray, ...]:
        return training_rows(likes, self.settings.history, self.settings.targets_per_row, self.seed)

    def train(
        self,
        name: str,
        network: Network,
        loss: Callable[..., object],
        data: tuple[np.ndarray, ...],
        epochs: int,
        *,
        decays: bool = False,
        frozen: Sequence[str] = (),
        **options: Any,
    ) -> tuple[Retriever, list[dict[str, Any]]]:
        settings = self.settings
        rows = min(settings.batch_size // settings.targets_per_row, len(data[0]))
        # Whole batches only, since a short one is compiled apart. Rows of weight 0 count for nil.
        spare = ((0, -len(data[0]) % rows), (0, 0))
        data = tuple(np.pad(array, spare) for array in data)
        rate, steps = settings.learning_rate, epochs * len(data[0]) // rows
        folder = self.prefix and self.prefix.with_name(f"{self.prefix.name}-{name}")
        trainer = Trainer(
            network,
            loss,
            optimizer.Adam(_linear_decay(rate, steps) if decays else rate, frozen=frozen),
            data,
            epochs=epochs,
            batch_size=rows,
            save_dir=folder,
            seed=self.seed,
            print_interval=1000,
            keep_last=2 if folder else None,
            quiet=self.quiet,
            **options,
        )
        trainer.register("terminal_pass", lambda context: context.update(is_exit=True))
        resume = self.resume and folder is not None and folder.exists()
        # The prefix vouches for the log and settings. Another machine's clustering may come out
        # differently, so the checkpoint's own tree is taken.
        state = trainer.run(resume=resume, allow_changes=resume)
        tree = tree_in(state.buffers) if resume else network.tree
        return Retriever.of(tree, settings, state.params), trainer.history


def progress_prefix(save_dir: _atomic.PathLike | None, recipe: str, resume: bool) -> Path | None:
    """The start of the passes' folder names. It is a digest, so that two fits never mix."""
    if save_dir is None:
        if resume:
            raise ArgumentError("There is nowhere to resume from: save_dir is None. Give it.")
        return None
    prefix = _atomic.local_path(save_dir) / xxhash.xxh32_hexdigest(recipe.encode())
    earlier = list(prefix.parent.glob("????????-*")) if resume else []
    if earlier and not any(path.name.startswith(prefix.name) for path in earlier):
        raise ArgumentError(
            f"Cannot resume from {save_dir}: it is from another log, seed or settings. Repeat "
            "those, or delete the folder to start again."
        )
    return prefix


def _epochs_for(likes: Histories, most: int) -> int:
    """One epoch of a large log tells as much as several of a small one."""
    return int(np.clip(round(2**20 / len(likes.items)), 1, most))


def _linear_decay(rate: float, steps: int) -> Callable[[jax.Array], jax.Array]:
    """`rate` for the first third of `steps`, and then a straight line down to 0."""
    # Written out, since optax.linear_schedule can round to just below 0 at its end.
    return lambda step: rate * jnp.clip((steps - step) / (steps - steps // 3), 0, 1)


def _loss(net: Network, *rows: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, layer_losses(net, *rows))


def _routing_loss(net: Network, *rows: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, layer_losses(net, *rows)[:-1])


def _loss_or_recall(
    net: Network, *batch: jax.Array
) -> jax.Array | tuple[jax.Array, dict[str, jax.Array]]:
    if net.training:
        return _loss(net, *batch)
    (history, answers), settings = batch, net.settings
    scope = Scope(jnp.ones(net.tree.n_nodes, bool), None, settings.exclude_seen)
    found, _ = _ranker.retrieve(net, net.queries(history), history, scope, settings.beam, K)
    hits = found == answers[:, None]
    recall, ndcg = hits.sum(1).mean(), (hits / np.log2(2 + np.indices(hits.shape)[1])).sum(1).mean()
    return 1 - recall, {f"recall@{K}": recall, f"ndcg@{K}": ndcg}
