"""What tells one experiment from another: its data, starting weights, model, loss and optimizer.

Each checkpoint holds their digests, the run's `Fingerprint`, and a resume compares its own.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import xxhash
from jax.extend import core

import jaxfluid
from jaxfluid import _pytrees, checkpoint, data
from jaxfluid._files import as_path, opened
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.errors import JaxfluidError
from jaxfluid.nn import StateDict
from jaxfluid.optimizer import Optimizer, schedules_in
from jaxfluid.trainer._settings import Settings
from jaxfluid.trainer._start import StateBuilder
from jaxfluid.training import TrainState

_LONGEST_SETTING = 400  # characters
_STARTS = {"warm": "a warm start", "given": "params=", "cold": "the model's initializers"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_LABELS = {"name", "sites", "debug_info"}  # an operation's parameters that change no result


class Fingerprint(data.Seen, total=False):
    """A run's digests, as its checkpoints hold them. What could not be known is None or absent."""

    train_data: str | None
    eval_data: str | None  # only if it steers the run, as with `monitor`
    monitor: str | None
    start: str  # a key of _STARTS
    weights: str | None
    tracer: str  # the traced digests below hold only for this one
    loss: str | None
    optimizer: str | None
    optimizer_text: str | None
    frozen: list[str]


@dataclasses.dataclass
class Experiment:
    """One run's inputs, of which `builder` has the model, the loss, the optimizer and the data."""

    settings: Settings
    builder: StateBuilder
    eval_loader: data.Loader | None
    _taken: Fingerprint | None = dataclasses.field(default=None, init=False)
    _inherited: Fingerprint = dataclasses.field(default_factory=Fingerprint, init=False)

    @functools.cached_property
    def model_settings(self) -> dict[str, object]:
        """The model's own fields that are words, numbers or short lists of them, such as `act`."""
        fields = self.builder.loss.model.fields
        texts = {name: json.dumps(value) for name, value in fields.items() if _is_plain(value)}
        return {k: json.loads(text) for k, text in texts.items() if len(text) <= _LONGEST_SETTING}

    def fingerprint(self, state: TrainState) -> Fingerprint:
        """The digests. The first call takes them, before the run can change what they stand for."""
        if self._taken is None:
            self._taken = self._take(state)
        return {**self._taken, **self.builder.loader.seen(), **self._inherited}

    def continue_from(self, saved: Fingerprint) -> None:
        """Keeps the record of how the resumed run began."""
        if "start" not in saved:
            self._inherited = {"start": "", "weights": None}
        elif saved["start"] != "cold" or saved["tracer"] == (self._taken or {}).get("tracer"):
            self._inherited = {"start": saved["start"], "weights": saved["weights"]}
        else:
            self._inherited = {"start": "cold", "weights": None}

    def difference(
        self, saved: Fingerprint, settings: dict[str, object], template: TrainState, *, strict: bool
    ) -> str | None:
        """How this run differs from the one with the fingerprint `saved` and the model `settings`.

        Unless `strict`, it need not repeat how that one began, and may freeze other parameters.
        """
        if not saved:
            return None
        if difference := self.builder.loader.difference(saved):
            return difference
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
        settings, loader, optimizer = self.settings, self.builder.loader, self.builder.optimizer
        params, buffers, batch = data.abstract((state.params, state.buffers, loader.example()))
        plateau = any(schedule.plateau is not None for schedule in schedules_in(state.opt_state))
        steers = bool(plateau or settings.keep_best or settings.patience)
        inputs = sorted(map(str, _pytrees.leaves_with_path(batch)))
        is_ours = isinstance(getattr(optimizer, "averages", optimizer), Optimizer)
        start, weights = self._start(batch)
        return {
            "train_data": loader.digest(),
            "eval_data": self.eval_loader.digest() if steers and self.eval_loader else None,
            "monitor": f"{settings.monitor!r}, {settings.mode or 'min'!r}" if steers else None,
            "start": start,
            "weights": weights,
            "tracer": data.combined(_tracer_version(), inputs),
            "loss": _computation_digest(self._loss, params, buffers, batch),
            "optimizer": _computation_digest(self._update, params, params),
            "optimizer_text": repr(optimizer) if is_ours else None,
            "frozen": sorted(filter(optimizer.frozen, params)) if is_ours else [],
        }

    def _start(self, batch: data.Batch) -> tuple[str, str | None]:
        if (source := self.settings.warm_start) is not None:
            with contextlib.suppress(JaxfluidError):  # A resume does not need it to be there.
                if not checkpoint.holds_checkpoints(source):
                    return "warm", _weights_digest(source)
            return "warm", None
        if (opt_state := self.builder.opt_state) is not None:
            return "given", data.tree_digest((self.builder.weights(batch), opt_state))
        if self.builder.given is not None:
            return "given", data.tree_digest(self.builder.given)
        return "cold", _computation_digest(self.builder.weights, batch)

    def _loss(self, params: StateDict, buffers: StateDict, batch: data.Batch) -> PyTree:
        out, buffers = self.builder.loss.program()(params, buffers, *batch, key=jax.random.key(0))
        return out[0] if isinstance(out, tuple | list) else out, buffers

    def _update(self, grads: StateDict, params: StateDict) -> PyTree:
        optimizer = optax.with_extra_args_support(self.builder.optimizer)
        return optimizer.update(grads, optimizer.init(params), params, value=jnp.zeros(()))


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())


def _weights_digest(path: Location) -> str:
    """Of a checkpoint's arrays, by their recorded checksums, or else of the files at `path`."""
    if checkpoint.is_checkpoint(path):
        return data.combined(checkpoint.read_checksums(path))
    hasher = xxhash.xxh3_64()
    for name in data.list_files([as_path(path)]):
        with opened(name) as (file, _):
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
    return hasher.hexdigest()


def _computation_digest(function: Callable[..., PyTree], *args: PyTree) -> str | None:
    """Of the operations and constants that give the results of `function` for `abstract` arrays.

    Names, the order of independent statements and unused values make no difference. It can be
    compared only within one `_tracer_version`. None if the function cannot be traced.
    """
    leaves, structure = _pytrees.flatten(args)
    try:
        jaxpr = jax.make_jaxpr(lambda *arrays: function(*structure.unflatten(arrays)))(*leaves)
    except Exception:  # If that is the user's mistake, the step itself reports it.
        return None
    paths = [jax.tree_util.keystr(path) for path, _ in _pytrees.leaves_with_path(args)]
    return data.combined(_output_digests(jaxpr, paths))


@functools.cache
def _tracer_version() -> str:
    """Stands for the libraries and the platform, which decide what a function is traced to."""
    versions = [importlib.metadata.version(name) for name in ("jax", "flax", "optax")]
    # The source, since two checkouts of jaxfluid may differ under one version number.
    sources = sorted(Path(jaxfluid.__file__).parent.rglob("*.py"))
    own = [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in sources]
    return data.combined(versions, own, jax.default_backend())


def _output_digests(jaxpr: core.Jaxpr | core.ClosedJaxpr, inputs: Sequence[str]) -> list[str]:
    """A digest for each output, from those of the values that it is computed from."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    digests = dict(zip(jaxpr.constvars, map(data.tree_digest, consts), strict=False))
    digests.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: core.Var | core.Literal) -> str:
        return (
            data.tree_digest(atom.val) if isinstance(atom, core.Literal) else digests.get(atom, "")
        )

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _CALLS:
            results = _output_digests(eqn.params[_CALLS[name]], operands)
        else:
            params = sorted((k, _parameter(v)) for k, v in eqn.params.items() if k not in _LABELS)
            operation = data.combined(name, params, operands)
            results = [f"{operation}.{i}" for i in range(len(eqn.outvars))]
        digests.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _parameter(value: object) -> object:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        inputs = getattr(value, "jaxpr", value).invars
        return _output_digests(value, [str(i) for i in range(len(inputs))])
    if isinstance(value, tuple | list):
        return list(map(_parameter, value))
    # Callbacks and derivative rules print as where they were defined, or not at all.
    is_code = callable(value) or hasattr(value, "call_wrapped")
    return None if is_code else data.stable_repr(value)
