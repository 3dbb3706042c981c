"""What tells one experiment from another: its data, starting weights, model, loss and optimizer."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, TypedDict

import flax.linen as linen
import jax
import jax.numpy as jnp
import optax

from jaxfluid import _pytrees
from jaxfluid.checkpoint import holds_checkpoints
from jaxfluid.data import (
    abstract,
    combined,
    computation_digest,
    tracer_version,
    tree_digest,
    weights_digest,
)
from jaxfluid.errors import JaxfluidError
from jaxfluid.jit import PartialProgram
from jaxfluid.optimizer import Optimizer, schedules_in
from jaxfluid.trainer._settings import Settings
from jaxfluid.trainer._sources import Batch, Loader, Source
from jaxfluid.trainer._start import Starter
from jaxfluid.training import TrainState

_LONGEST_SETTING = 400  # characters


class Fingerprint(TypedDict, total=False):
    """A run's digests, as its checkpoints hold them. What could not be known is None or absent."""

    train_data: str | None
    batches: list[str]  # a loader's first ones
    whole_epoch: list[int] | None  # and all of its epoch 0
    eval_data: str | None  # only if it steers the run, as with `monitor`
    monitor: str | None
    start: str  # a key of _STARTS
    weights: str | None
    tracer: str  # the traced digests below hold only for this one
    loss: str | None
    optimizer: str | None
    optimizer_text: str | None
    frozen: list[str]


_STARTS = {"warm": "a warm start", "given": "params=", "cold": "the model's initializers"}


def model_settings(model: linen.Module) -> dict[str, Any]:
    """The model's own fields that are words, numbers or short lists of them, such as `act`."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_plain, value))
        return isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())

    fields = {
        f.name: vars(model).get(f.name) for f in dataclasses.fields(model) if f.name != "name"
    }
    texts = {name: json.dumps(value) for name, value in fields.items() if is_plain(value)}
    return {name: json.loads(text) for name, text in texts.items() if len(text) <= _LONGEST_SETTING}


@dataclasses.dataclass
class Experiment:
    """One run's inputs. `loss` makes a program `(params, buffers, *batch)` of the step's loss."""

    settings: Settings
    starter: Starter
    loss: Callable[[], PartialProgram]
    eval_data: Source | None
    _taken: Fingerprint | None = dataclasses.field(default=None, init=False)
    _inherited: Fingerprint = dataclasses.field(default_factory=Fingerprint, init=False)

    @functools.cached_property
    def model_settings(self) -> dict[str, Any]:
        return model_settings(self.starter.model)

    def fingerprint(self, state: TrainState) -> Fingerprint:
        """The digests. The first call takes them, before the run can change what they stand for."""
        data = self.starter.data
        if self._taken is None:
            self._taken = self._take(state)
        if isinstance(data, Loader):
            self._taken["batches"] = list(data.opening)
            self._taken["whole_epoch"] = data.whole
        return {**self._taken, **self._inherited}

    def continue_from(self, saved: Fingerprint) -> None:
        """Keeps the record of how the resumed run began."""
        if "start" not in saved:
            self._inherited = {"start": "", "weights": None}
        elif saved["start"] != "cold" or saved["tracer"] == (self._taken or {}).get("tracer"):
            self._inherited = {"start": saved["start"], "weights": saved["weights"]}
        else:
            self._inherited = {"start": "cold", "weights": None}

    def difference(
        self, saved: Fingerprint, settings: dict[str, Any], template: TrainState, *, strict: bool
    ) -> str | None:
        """How this run differs from the one with the fingerprint `saved` and the model `settings`.

        Unless `strict`, it need not repeat how that one began, and may freeze other parameters.
        """
        if not saved:
            return None
        data = self.starter.data
        if isinstance(data, Loader) and data.has_changed(saved.get("batches", [])):
            return "the first batches of train_data have changed"
        if isinstance(data, Loader) and data.has_other_samples(saved.get("whole_epoch")):
            return "the content of train_data has changed"
        own = self.fingerprint(template)

        def differs(key: str) -> bool:
            values = saved.get(key), own.get(key)
            return None not in values and values[0] != values[1]

        for key in ("train_data", "eval_data"):
            if differs(key):
                return f"the content of {key} has changed"
        if differs("monitor"):
            return f"monitor and mode were {saved['monitor']} and are now {own['monitor']}"
        traced = not differs("tracer")
        if not traced or not own["loss"] or differs("loss"):
            for name, value in self.model_settings.items():
                if json.dumps(settings.get(name, value)) != json.dumps(value):
                    return f"the model's {name} was {settings[name]!r} and is now {value!r}"
        if traced and differs("loss"):
            return "the model or loss_fn computes something else"
        if (strict or not differs("frozen")) and traced and differs("optimizer"):
            if differs("optimizer_text"):
                before, now = saved["optimizer_text"], own["optimizer_text"]
                return f"the optimizer was {before} and is now {now}"
            return "the optimizer, its settings or its schedule have changed"
        if saved["start"] and (strict or (own["start"] != "cold" and own["weights"])):
            if differs("start") and own["weights"]:
                return f"it began from {_STARTS[saved['start']]}, not {_STARTS[own['start']]}"
            if differs("weights") and (traced or own["start"] != "cold"):
                return f"it began with other weights than those from {_STARTS[own['start']]}"
        return None

    def can_compare(self, saved: Fingerprint) -> bool:
        """After `difference`: whether it could tell another loss or optimizer."""
        return self._taken is not None and saved.get("tracer") == self._taken["tracer"]

    def _take(self, state: TrainState) -> Fingerprint:
        settings, data, optimizer = self.settings, self.starter.data, self.starter.optimizer
        params, buffers, batch = abstract((state.params, state.buffers, self._example()))
        plateau = any(schedule.plateau is not None for schedule in schedules_in(state.opt_state))
        steers = bool(plateau or settings.keep_best or settings.patience)
        inputs = sorted(map(str, _pytrees.leaves_with_path(batch)))
        is_ours = isinstance(optimizer, Optimizer)
        start, weights = self._start(batch)
        return {
            "train_data": data.digest(),
            "eval_data": self.eval_data.digest() if steers and self.eval_data else None,
            "monitor": f"{settings.monitor!r}, {settings.mode or 'min'!r}" if steers else None,
            "start": start,
            "weights": weights,
            "tracer": combined(tracer_version(), inputs),
            "loss": computation_digest(self._loss, params, buffers, batch),
            "optimizer": computation_digest(self._update, params, params),
            "optimizer_text": repr(optimizer) if is_ours else None,
            "frozen": sorted(filter(optimizer.frozen, params)) if is_ours else [],
        }

    def _example(self) -> Batch:
        data = self.starter.data
        if not isinstance(data, Loader):
            return data.first()
        return data.example or ()

    def _start(self, batch: Batch) -> tuple[str, str | None]:
        if (source := self.settings.warm_start) is not None:
            with contextlib.suppress(JaxfluidError):  # A resume does not need it to be there.
                if not holds_checkpoints(source):
                    return "warm", weights_digest(source)
            return "warm", None
        if self.starter.given is not None:
            return "given", tree_digest(self.starter.given)
        return "cold", computation_digest(self.starter.weights, batch)

    def _loss(self, params: Any, buffers: Any, batch: Batch) -> Any:
        out, buffers = self.loss()(params, buffers, *batch, key=jax.random.key(0))
        return out[0] if isinstance(out, tuple | list) else out, buffers

    def _update(self, grads: Any, params: Any) -> Any:
        optimizer = optax.with_extra_args_support(self.starter.optimizer)
        return optimizer.update(grads, optimizer.init(params), params, value=jnp.zeros(()))
