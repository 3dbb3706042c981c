"""A live Paddle layer as it was taken, with its trace for each kind of call."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import CaptureError
from jaxfluid.export import InputSpec
from jaxfluid.jit import fingerprint
from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._snapshot import Snapshot, unchanged
from jaxfluid.paddle.live._state import dtype_of, tensors_of, to_numpy
from jaxfluid.paddle.live._trace import is_spec, trace
from jaxfluid.paddle.program import (
    Imported,
    WideInput,
    make_plan,
)

_ARRAYS = (jax.Array, np.ndarray, np.number, np.bool_, WideInput)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Call:
    """A kind of call. `inputs` is `(args, kwargs)`, with an `InputSpec` for each array."""

    key: tuple[object, ...]
    inputs: PyTree = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A Paddle layer, and what has been traced of it.

    Attributes:
        arrays: its state dict when it was taken.
        trained: the keys of its parameters.
        snapshot: its attributes at that time, which every trace starts from.
        example: the call with the example inputs.
        feeds: the arrays among those.
        dtypes: those of the example inputs, by their paths.
        kept_in_eval: the sub-layers that were in eval mode while the layer itself was not.
        unchecked: the values of `training` that are still to be compared with Paddle.
    """

    layer: Any
    arrays: Mapping[str, np.ndarray]
    trained: frozenset[str]
    snapshot: Snapshot
    example: Call
    feeds: Sequence[Any]
    dtypes: Mapping[str, np.dtype]
    kept_in_eval: tuple[Any, ...]
    padded: bool
    unchecked: set[bool]
    traces: dict[tuple[Call, bool], tuple[Imported, PyTree]]
    variants: dict[frozenset[str], "Source"] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return type(self.layer).__name__

    def keeping_in_eval(self, names: frozenset[str]) -> "Source":
        """The same layer, whose sub-layers of these names stay in eval mode too."""
        if names not in self.variants:
            more = (part for name, part in self.layer.named_sublayers() if name in names)
            kept = (*self.kept_in_eval, *more)
            self.variants[names] = dataclasses.replace(
                self, kept_in_eval=kept, unchecked={*self.unchecked}, traces={}
            )
        return self.variants[names]

    def restore(self) -> None:
        """Gives the layer the attributes that it had when it was taken."""
        self.snapshot.restore()
        for key, tensor in tensors_of(self.layer).items():
            if key in self.arrays and dtype_of(tensor) != self.arrays[key].dtype:
                raise CaptureError(f"{self!r} has since cast {key}. Call from_layer again.")

    def set_mode(self, training: bool) -> None:
        self.layer.train() if training else self.layer.eval()
        for sublayer in self.kept_in_eval:
            sublayer.training = False

    def traced(self, call: Call, training: bool) -> tuple[Imported, PyTree]:
        """The plan of a call, and its outputs with an `InputSpec` for each array."""
        if (call, training) not in self.traces:
            with unchanged(self.layer):
                self.restore()
                found = trace(self.layer, call.inputs, lambda: self.set_mode(training))
            plan = make_plan(found.graph, None, Path(repr(self)))
            if plan.problems:
                listed = "".join(f"\n  {problem}" for problem in plan.problems)
                raise CaptureError(
                    f"{self!r} has parts that jaxfluid cannot run:{listed}\nAdd an op with "
                    "jf.paddle.register_op."
                )
            if trained := plan.written & self.trained:
                raise CaptureError(
                    f"{self!r} writes its parameter {min(trained)} in forward. Make that a buffer."
                )
            if found.keys - self.arrays.keys() or (plan.written - plan.scratch) - found.keys:
                raise CaptureError(
                    f"{self!r} keeps state in a tensor that was not in its state dict. Register "
                    "that as a persistable buffer, and call from_layer again."
                )
            plan = dataclasses.replace(
                plan,
                constants=frozenset(found.constants),
                written=plan.written & found.keys,
            )
            specs = {spec.name: spec for spec in filter(is_spec, _pytrees.leaves(call.inputs))}
            imported = Imported(
                plan,
                {**self.arrays, **found.constants},
                {key: key for key in found.keys},
                tuple(specs[name] for name in plan.feeds),
                self.padded,
            )
            self.traces[call, training] = imported, found.outputs
        return self.traces[call, training]

    @property
    def first(self) -> tuple[Imported, PyTree]:
        """What `from_layer` traced."""
        return next(iter(self.traces.values()))


def call_of(inputs: PyTree, dtypes: Mapping[str, np.dtype]) -> tuple[Call, list[Any]]:
    """The kind of a call, and its arrays. JAX has narrowed those, so `dtypes` has their own."""
    is_leaf = lambda x: isinstance(x, WideInput)  # noqa: E731
    structure, leaves, arrays = _pytrees.flatten(inputs, is_leaf)[1], [], []
    for path, leaf in _pytrees.leaves_with_path(inputs, is_leaf):
        leaf = to_numpy(leaf) if _paddle.is_tensor(leaf) else leaf
        if isinstance(leaf, _ARRAYS):
            arrays.append(leaf)
            name, first = jax.tree_util.keystr(path), jax.tree.leaves(leaf)[0]
            dtype = jax.dtypes.canonicalize_dtype(first.dtype)
            wanted = dtypes.get(name, np.dtype(np.int64))
            dtype = wanted if jax.dtypes.canonicalize_dtype(wanted) == dtype else dtype
            shape = [size if isinstance(size, int) else None for size in leaf.shape]
            leaf = InputSpec(shape, dtype, f"input {len(arrays) - 1}")
        leaves.append(leaf)
    key = structure, *(leaf if is_spec(leaf) else fingerprint(leaf) for leaf in leaves)
    return Call(key, jax.tree.unflatten(structure, leaves)), arrays
