"""Fitting in passes, each a run of the `Trainer`: tune, rebuild the tree, and fit to everything."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jaxfluid import _atomic, optimizer
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.recommender._data import Histories, training_rows
from jaxfluid.tdm.recommender._evaluation import K, ValidationSplit, recall_and_ndcg
from jaxfluid.tdm.recommender._network import (
    NODES_KEY,
    Network,
    Settings,
    layer_losses,
    network_for,
    tree_in,
)
from jaxfluid.tdm.recommender._retriever import Retriever, search_block
from jaxfluid.tdm.tree import Tree, build_tree, item_vectors
from jaxfluid.trainer import Trainer

_LEAST_ANSWERS = 50  # to validate on; fewer would stop a fit by chance
_PATIENCE = 3
_ROUTING_EPOCHS = 2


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

    def fit(self, histories: Histories, n_items: int, rebuild: bool) -> Retriever:
        split, epochs = ValidationSplit.of(histories, self.seed), self.settings.epochs
        vectors = item_vectors(split.train.offsets, split.train.items, n_items, seed=self.seed)
        tree = build_tree(vectors, self.settings.branching, seed=self.seed)
        if len(split.answers) >= _LEAST_ANSWERS:
            self.say(f"Tuning, with {len(split.answers):,} of the users' latest events held out.")
            retriever, epochs = self._tune(tree, split)
            if rebuild and tree.n_layers > 1:
                tree = self.rebuild(retriever, split)[0].network.tree
            del retriever
        else:
            self.say("The log has too few events to validate on, so the fit does not stop early.")
        # A decaying rate averages away the noise of single steps, and takes longer to overfit.
        epochs = min(epochs + (epochs + 1) // 2, self.settings.epochs)
        self.say(f"Fitting to all events for {epochs} epochs.")
        network = network_for(tree, self.settings)
        return self._train("final", network, _loss, histories, epochs, decays=True)[0]

    def rebuild(
        self, retriever: Retriever, split: ValidationSplit
    ) -> tuple[Retriever, RebuildReport]:
        """Clusters the leaves' learnt rows, trains the new inner nodes, and keeps the better."""
        new = retriever.reclustered(self.seed)
        if new.network.tree.n_layers > 1:
            self.say("Training the inner nodes of a tree built from the learnt embeddings.")
            epochs = min(_ROUTING_EPOCHS, self.settings.epochs)
            new, _ = self._train(
                "rebuild",
                new.network,
                _routing_loss,
                split.train,
                epochs,
                decays=True,
                frozen=[key for key in new.params if key != NODES_KEY],
                params=new.params,
                buffers=new.buffers,
            )
        before, after = split.recall(retriever), split.recall(new)
        self.say(
            f"Recall@{K} of the users' latest events is {before:.4f} with the old tree and "
            f"{after:.4f} with the new one. Keeping the {'new' if after > before else 'old'}."
        )
        return new if after > before else retriever, RebuildReport(before, after, after > before)

    def _tune(self, tree: Tree, split: ValidationSplit) -> tuple[Retriever, int]:
        """Trains until validation stops improving. Also gives the number of epochs to its best."""
        network = network_for(tree, self.settings)
        retriever, history = self._train(
            "tune",
            network,
            _loss_or_recall,
            split.train,
            self.settings.epochs,
            eval_data=split.batches(network),
            monitor=f"ndcg@{K}",
            mode="max",
            patience=_PATIENCE,
        )
        checks = [record for record in history if record["kind"] == "eval"]
        return retriever, 1 + max(checks, key=lambda record: record[f"ndcg@{K}"])["epoch"]

    def _train(
        self,
        name: str,
        network: Network,
        loss: Callable[..., object],
        histories: Histories,
        epochs: int,
        *,
        decays: bool = False,
        frozen: Sequence[str] = (),
        **options: Any,
    ) -> tuple[Retriever, list[dict[str, Any]]]:
        settings = self.settings
        data = training_rows(histories, settings.history, settings.targets_per_row, self.seed)
        rows = min(settings.batch_size // settings.targets_per_row, len(data[0]))
        # Whole batches only, since a short one is compiled apart. Rows of depth 0 count for nil.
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


def _linear_decay(rate: float, steps: int) -> Callable[[jax.Array], jax.Array]:
    """`rate` for the first third of `steps`, and then a straight line down to 0."""
    # Written out, since optax.linear_schedule can round to just below 0 at its end.
    return lambda step: rate * jnp.clip((steps - step) / (steps - steps // 3), 0, 1)


def _loss(net: Network, items: jax.Array, depths: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, layer_losses(net, items, depths))


def _routing_loss(net: Network, items: jax.Array, depths: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, layer_losses(net, items, depths)[:-1])


def _loss_or_recall(
    net: Network, *batch: jax.Array
) -> jax.Array | tuple[jax.Array, dict[str, jax.Array]]:
    if net.training:
        return _loss(net, *batch)
    recent, seen, answers = batch
    found, _ = search_block(net, recent, seen, K, net.settings.beam)
    recall, ndcg = recall_and_ndcg(found, answers)
    return 1 - recall, {f"recall@{K}": recall, f"ndcg@{K}": ndcg}
