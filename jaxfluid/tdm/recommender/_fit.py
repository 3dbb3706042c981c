"""Fitting in passes, each a run of the `Trainer`: tune, rebuild the tree, and fit to everything."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import optimizer
from jaxfluid.tdm.recommender._edits import reclustered
from jaxfluid.tdm.recommender._events import Histories, packed
from jaxfluid.tdm.recommender._loss import layer_losses
from jaxfluid.tdm.recommender._model import NODES_KEY, Network, network_for, tree_in
from jaxfluid.tdm.recommender._retrieve import Fitted, search
from jaxfluid.tdm.recommender._settings import Settings
from jaxfluid.tdm.recommender._split import K, Split, recall_and_ndcg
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
        after: the same with the new one.
        kept: whether the new tree was kept.
    """

    before: float
    after: float
    kept: bool


@dataclasses.dataclass(frozen=True)
class Job:
    """What the passes of one fit share. Each keeps its checkpoints in `<prefix>-<its name>`."""

    settings: Settings
    seed: int
    prefix: Path | None = None
    resume: bool = False
    quiet: bool = False

    def say(self, text: str) -> None:
        if not self.quiet:
            print(text, flush=True)

    def fit(self, histories: Histories, n_items: int, rebuild: bool) -> Fitted:
        split, epochs = Split.of(histories, self.seed), self.settings.epochs
        vectors = item_vectors(split.train.offsets, split.train.items, n_items, seed=self.seed)
        tree = build_tree(vectors, self.settings.branching, seed=self.seed)
        if len(split.answers) >= _LEAST_ANSWERS:
            self.say(f"Tuning, with {len(split.answers):,} of the users' latest events held out.")
            fitted, epochs = self._tune(tree, split)
            if rebuild and tree.n_layers > 1:
                tree = self.rebuild(fitted, split)[0].network.tree
            del fitted
        else:
            self.say("The log has too few events to validate on, so the fit does not stop early.")
        # A falling rate averages away the noise of single steps, and takes longer to overfit.
        epochs = min(epochs + (epochs + 1) // 2, self.settings.epochs)
        self.say(f"Fitting to all events for {epochs} epochs.")
        network = network_for(tree, self.settings)
        return self._train("final", network, _loss, histories, epochs, falls=True)[0]

    def rebuild(self, fitted: Fitted, split: Split) -> tuple[Fitted, RebuildReport]:
        """Clusters the leaves' learnt rows, trains the new inner nodes, and keeps the better."""
        new = reclustered(fitted, self.seed)
        if new.network.tree.n_layers > 1:
            self.say("Training the inner nodes of a tree built from the learnt embeddings.")
            epochs = min(_ROUTING_EPOCHS, self.settings.epochs)
            new, _ = self._train(
                "rebuild",
                new.network,
                _routing_loss,
                split.train,
                epochs,
                falls=True,
                frozen=[key for key in new.params if key != NODES_KEY],
                params=new.params,
                buffers=new.buffers,
            )
        before, after = split.recall(fitted), split.recall(new)
        self.say(
            f"Recall@{K} of the users' latest events is {before:.4f} with the old tree and "
            f"{after:.4f} with the new one. Keeping the {'new' if after > before else 'old'}."
        )
        return new if after > before else fitted, RebuildReport(before, after, after > before)

    def _tune(self, tree: Tree, split: Split) -> tuple[Fitted, int]:
        """Trains until validation stops improving. Also gives the number of epochs to its best."""
        network = network_for(tree, self.settings)
        fitted, history = self._train(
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
        return fitted, 1 + max(checks, key=lambda record: record[f"ndcg@{K}"])["epoch"]

    def _train(
        self,
        name: str,
        network: Network,
        loss: Callable[..., Any],
        histories: Histories,
        epochs: int,
        *,
        falls: bool = False,
        frozen: Sequence[str] = (),
        **options: Any,
    ) -> tuple[Fitted, list[dict[str, Any]]]:
        settings = self.settings
        data = packed(histories, settings.history, settings.targets_per_row, self.seed)
        rows = min(settings.batch_size // settings.targets_per_row, len(data[0]))
        # Whole batches only, since a short one is compiled apart. Rows of depth 0 count for nil.
        spare = ((0, -len(data[0]) % rows), (0, 0))
        data = tuple(np.pad(array, spare) for array in data)
        rate: Any = settings.learning_rate
        if falls:
            rate = falling(rate, epochs * len(data[0]) // rows)
        folder = self.prefix and self.prefix.with_name(f"{self.prefix.name}-{name}")
        trainer = Trainer(
            network,
            loss,
            optimizer.Adam(rate, frozen=frozen),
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
        return Fitted.of(tree, settings, state.params), trainer.history


def falling(rate: float, steps: int) -> Callable[[Any], jax.Array]:
    """`rate` for the first third of `steps`, and then a straight line down to 0."""
    # Written out, since optax.linear_schedule can round to just below 0 at its end.
    return lambda step: rate * jnp.clip((steps - step) / (steps - steps // 3), 0, 1)


def _loss(net: Network, items: jax.Array, depths: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, layer_losses(net, items, depths))


def _routing_loss(net: Network, items: jax.Array, depths: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, layer_losses(net, items, depths)[:-1])


def _loss_or_recall(net: Network, *batch: jax.Array) -> Any:
    if net.training:
        return _loss(net, *batch)
    recent, seen, answers = batch
    recall, ndcg = recall_and_ndcg(search(net, recent, seen, K, net.settings.beam)[0], answers)
    return 1 - recall, {f"recall@{K}": recall, f"ndcg@{K}": ndcg}
