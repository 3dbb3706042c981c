"""The base of the layers that run a plan, from a file or from a trace."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _pytrees
from jaxfluid.errors import CaptureError
from jaxfluid.export import InputSpec, StoredLayer, Tuning
from jaxfluid.functional import chosen_precision
from jaxfluid.paddle import _wide
from jaxfluid.paddle._values import on_device
from jaxfluid.paddle.program._buckets import SeenSizes, Start
from jaxfluid.paddle.program._dynamic import plain
from jaxfluid.paddle.program._feeds import (
    WideInput,
    padded_output,
    read_feed,
    traced_output,
)
from jaxfluid.paddle.program._pieces import Paused, pause
from jaxfluid.paddle.program._plan import Plan
from jaxfluid.paddle.program._run import Run
from jaxfluid.paddle.program._sizes import Stuck, symbols_in
from jaxfluid.paddle.program._tuning import tuned_steps
from jaxfluid.sharding import is_row_sharded

_ARRAYS = (np.ndarray, np.generic, jax.Array)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Imported:
    """A plan with its files' arrays. `keys` gives the state-dict key of a variable that has one."""

    plan: Plan
    arrays: Mapping[str, np.ndarray]
    keys: Mapping[str, str]
    specs: tuple[InputSpec, ...]
    padded: bool
    seen: SeenSizes = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Imported({list(self.plan.feeds)} -> {[name for name, _ in self.plan.fetches]})"


class ProgramLayer(StoredLayer):
    """Runs a plan on the layer's state."""

    @linen.nowrap
    def _wide_dtypes(self) -> list[np.dtype]:
        """Those of the inputs."""
        raise NotImplementedError

    @linen.nowrap
    def _fields_for(self, tuning: Tuning) -> dict[str, Any]:
        fields = self._fields_for_eval(tuning.in_eval) if tuning.in_eval and self.training else {}
        if fields:
            tuning = dataclasses.replace(tuning, in_eval=frozenset())
        return {"_tuning": tuning, **fields}

    @linen.nowrap
    def _fields_for_eval(self, names: frozenset[str]) -> dict[str, Any]:
        """The attributes that keep these sub-layers in eval mode; none leaves it to their ops."""
        return {}

    @linen.nowrap
    def _keep_64_bits(self, inputs: Any, are_feeds: bool) -> Any:
        """`inputs`, with each array that JAX would change by narrowing in a form that it will not.

        Floats that are not known to be feeds, such as labels in a batch, stay as they are.
        """
        dtypes = list(filter(_wide.is_narrowed, self._wide_dtypes()))
        dtypes = [dtype for dtype in dtypes if are_feeds or dtype == np.int64]

        def kept(x: Any) -> Any:
            is_known = isinstance(x, _ARRAYS) and not isinstance(x, jax.core.Tracer)
            if is_known and x.dtype in dtypes and _wide.needs_64_bits(np.asarray(x)):
                return WideInput(_wide.host_words(np.asarray(x)))
            return x

        if not dtypes or all(kept(x) is x for x in jax.tree.leaves(inputs)):
            return inputs
        return _pytrees.tree_map(kept, inputs)

    @linen.nowrap
    def _execute(self, imported: Imported, start: Start | Paused) -> list[Any] | Paused:
        """The outputs, or the end of a piece."""
        plan, is_piece = imported.plan, start.policy.may_cut
        if (tuning := vars(self).get("_tuning")) is not None:
            plan = dataclasses.replace(plan, steps=tuned_steps(plan.steps, tuning, imported.keys))
        params, buffers = self._read_state()
        state: dict[str, Any] = {
            k: x if is_row_sharded(x) else jnp.asarray(x) for k, x in (params | buffers).items()
        }
        stored: dict[str, Any] = {name: imported.arrays[name] for name in plan.constants}
        stored |= {n: _restored(state[key], imported.arrays[n]) for n, key in imported.keys.items()}
        # Drawn here, outside any branch or loop. Without a key, the first op to ask is refused.
        drawn = self.next_key() if self.has_rng("dropout") else None
        key = self.next_key if drawn is None else lambda: drawn
        run = Run(plan, dict(stored), self.training, key, policy=start.policy)
        if isinstance(start, Paused):
            start.resume(run)
        else:
            self._start(run, start, imported.specs)
        try:
            # Left to JAX, a GPU would multiply float32 as TF32, and a TPU as bfloat16.
            with jax.default_matmul_precision(chosen_precision() or "highest"):
                run.block(plan.steps, start.path if isinstance(start, Paused) else ())
        except Stuck as stuck:
            if not is_piece:
                raise CaptureError(
                    f"The program cannot be traced whole: {stuck.why}. Call it itself, outside "
                    "jax.jit and jax.vmap, and load it without padded=True. jax.grad works then."
                ) from None
            return pause(run, stuck, [n for n in plan.written if run.values[n] is not stored[n]])
        outputs = [padded_output(run.lowered(v), name, run.sizes) for name, v in plan.fetches]
        if not is_piece:
            assert isinstance(start, Start)
            pairs = zip(outputs, (name for name, _ in plan.fetches), strict=True)
            outputs = [traced_output(*pair, start.feeds, imported.padded) for pair in pairs]
        self._write_buffers({imported.keys[n]: x for n, x in _new_buffers(run, stored).items()})
        return outputs

    @linen.nowrap
    def _start(self, run: Run, start: Start, specs: Sequence[InputSpec]) -> None:
        run.start()
        named: dict[str, tuple[int, str]] = {}
        feeds = zip(run.plan.feeds, self._keep_64_bits(start.feeds, True), strict=True)
        lengths = list(map(run.sizes.new, start.lengths, start.bounds))
        for index, (name, feed) in enumerate(feeds):
            true = {axis: lengths[k] for i, axis, k in start.axes if i == index}
            run.values[name] = read_feed(feed, specs[index], named, run.sizes, true)


def _new_buffers(run: Run, stored: Mapping[str, Any]) -> dict[str, jax.Array]:
    changed = {}
    for name in (name for name in run.plan.written if run.values[name] is not stored[name]):
        value = run.lowered(name)
        if value.shape != stored[name].shape and name in run.plan.scratch:
            continue
        if symbols_in(value):
            raise CaptureError(f"The data decides the shape of the buffer {name}, which is fixed.")
        changed[name] = on_device(plain(value), name)
    return changed


def _restored(value: jax.Array, original: np.ndarray) -> Any:
    """A stored variable. A float64 one has all the file's digits wherever it is not yet trained."""
    if original.dtype != np.float64 or not _wide.needs_64_bits(original):
        return value
    exact = _wide.exactly(
        lambda x, file: jnp.where(x == file.astype(x.dtype), file, x),
        value,
        _wide.from_host(original),
    )
    return _wide.with_gradient(exact, value)
