"""A live Paddle layer as a model: traced for each kind of call, and checked against Paddle."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _compat, _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import counted
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.export import InputSpec, StoredState
from jaxfluid.jit import PartialProgram, fingerprint, loaded_program
from jaxfluid.nn import StateDict
from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._snapshot import Snapshot, unchanged, unchanged_values
from jaxfluid.paddle.live._state import check_layer, tensors_of, to_numpy, to_paddle
from jaxfluid.paddle.live._trace import explained, is_spec, plain, trace
from jaxfluid.paddle.program import (
    Imported,
    Piece,
    ProgramLayer,
    Start,
    WideInput,
    count_ops,
    make_plan,
    run_in_pieces,
)

_ARRAYS = (jax.Array, np.ndarray, np.number, np.bool_, WideInput)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Call:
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
        dtypes: those of the example inputs, by their paths.
        kept_in_eval: the sub-layers that were in eval mode while the layer itself was not.
    """

    layer: Any
    arrays: Mapping[str, np.ndarray]
    trained: frozenset[str]
    snapshot: Snapshot
    example: _Call
    dtypes: Mapping[str, np.dtype]
    kept_in_eval: tuple[Any, ...]
    padded: bool
    traces: dict[tuple[_Call, bool], tuple[Imported, PyTree]]
    variants: dict[frozenset[str], "Source"] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return type(self.layer).__name__

    def keeping_in_eval(self, names: frozenset[str]) -> "Source":
        """The same layer, whose sub-layers of these names stay in eval mode too."""
        if names not in self.variants:
            more = (part for name, part in self.layer.named_sublayers() if name in names)
            kept = (*self.kept_in_eval, *more)
            self.variants[names] = dataclasses.replace(self, kept_in_eval=kept, traces={})
        return self.variants[names]

    def set_mode(self, training: bool) -> None:
        self.layer.train() if training else self.layer.eval()
        for sublayer in self.kept_in_eval:
            sublayer.training = False

    def traced(self, call: _Call, training: bool) -> tuple[Imported, PyTree]:
        """The plan of a call, and its outputs with an `InputSpec` for each array."""
        if (call, training) not in self.traces:
            with unchanged(self.layer):
                self.snapshot.restore()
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


def _call_of(inputs: PyTree, dtypes: Mapping[str, np.dtype]) -> tuple[_Call, list[Any]]:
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
    return _Call(key, jax.tree.unflatten(structure, leaves)), arrays


class TracedLayer(ProgramLayer):
    """The model that `from_layer` makes. It can be the child of another layer.

    Its keys are those of the Paddle layer, and `jf.init` gives the weights that it had.
    """

    source: Source
    tables: tuple[str, ...] = ()

    @property
    def feed_names(self) -> tuple[str, ...]:
        """The names of the example inputs, in order."""
        return tuple(self._examples())

    @property
    def fetch_names(self) -> tuple[str, ...]:
        """The names of the outputs for the example inputs, in order."""
        return tuple(self._outputs())

    @property
    def input_spec(self) -> list[Any]:
        """The example inputs, with an `InputSpec` for each array."""
        unnamed = lambda x: InputSpec(x.shape, x.dtype) if is_spec(x) else x  # noqa: E731
        return _pytrees.tree_map(unnamed, list(self._examples().values()))

    @linen.nowrap
    def _examples(self) -> dict[str, PyTree]:
        args, named = self.source.example.inputs
        forward = self.source.layer.forward
        bound = inspect.signature(getattr(forward, "dygraph_function", forward)).bind(
            *args, **named
        )
        if named:
            bound.apply_defaults()
        names = [
            name
            for name in bound.arguments
            if bound.signature.parameters[name].kind < inspect.Parameter.VAR_POSITIONAL
        ]
        names += [f"x{index}" for index in range(len(names), len(bound.args))]
        return dict(zip(names, bound.args, strict=True)) | bound.kwargs

    @linen.nowrap
    def _outputs(self) -> dict[str, PyTree]:
        outputs = self.source.first[1]
        if isinstance(outputs, dict) or hasattr(outputs, "_fields"):
            return dict(outputs if isinstance(outputs, dict) else outputs._asdict())
        items = outputs if isinstance(outputs, list | tuple) else [outputs]
        return {f"output{index}": item for index, item in enumerate(items)}

    @linen.nowrap
    def _output_types(self) -> list[Any]:
        plan = self.source.first[0].plan
        types = {name: str(plan.graph.variables.get(v, Declared())) for name, v in plan.fetches}
        outputs = list(self._outputs().values())
        return _pytrees.tree_map(lambda y: types[y.name] if is_spec(y) else y, outputs)

    @linen.nowrap
    def _count_ops(self) -> str:
        return (
            f"{self.source!r}, {counted(count_ops(self.source.first[0].plan.steps), 'Paddle op')}"
        )

    @linen.nowrap
    def _wide_dtypes(self) -> list[np.dtype]:
        return [np.dtype(np.int64), *self.source.dtypes.values()]

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        """The keys of the embeddings that have `sparse=True`."""
        return self.tables

    @linen.nowrap
    def _inner_names(self) -> list[str]:
        return [name for name, _ in self.source.layer.named_sublayers()]

    @linen.nowrap
    def _fields_for_eval(self, names: frozenset[str]) -> dict[str, Any]:
        return {"source": self.source.keeping_in_eval(names)}

    @linen.nowrap
    def _is_partial(self) -> bool:
        return not self.source.padded

    @linen.nowrap
    def _run_in_pieces(
        self,
        piece: Piece,
        buffers: StateDict,
        args: Sequence[Any],
        named: Mapping[str, Any],
        needs_gradient: bool,
    ) -> tuple[Any, StateDict]:
        call, feeds = _call_of((tuple(args), dict(named)), self.source.dtypes)

        def of_call(buffers: StateDict, start: Any) -> tuple[Any, StateDict]:
            return piece(buffers, (call, start))

        return run_in_pieces(of_call, buffers, feeds, Start(feeds), True, needs_gradient)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Takes what the layer's `forward` takes, and returns what it does, with JAX's arrays."""
        if args and isinstance(args[0], tuple) and args[0] and isinstance(args[0][0], _Call):
            call, start = args[0]
        else:
            call, feeds = _call_of((args, named), self.source.dtypes)
            start = Start(feeds)
        imported, outputs = self.source.traced(call, self.training)
        if not isinstance(results := self._execute(imported, start), list):
            return results
        found = dict(zip((name for name, _ in imported.plan.fetches), results, strict=True))
        return _pytrees.tree_map(lambda y: found[y.name] if is_spec(y) else y, outputs)


def from_layer(
    layer: Any,
    /,
    *example_inputs: PyTree,
    check: bool = True,
    padded: bool = False,
    max_loop_steps: int | None = None,
    **named_inputs: PyTree,
) -> tuple[PartialProgram, StateDict, StateDict]:
    """Makes a program of a Paddle 3 layer, whose source stays as its author wrote it.

    Paddle traces the layer for each mode, and for each shape of input that comes. The layer itself
    is left as it was.

    Args:
        layer: A `paddle.nn.Layer`.
        *example_inputs: Arguments of its `forward`: Paddle's, NumPy's or JAX's arrays, in any nest.
            Anything else is static.
        check: Compares the program's output on the examples with the layer's own.
        padded: As for `jf.load_program`.
        max_loop_steps: As for `jf.load_program`.
        **named_inputs: Arguments of `forward` by name.

    Returns:
        `(program, params, buffers)`, under the keys of the layer's state dict. A tied weight has
        only its first key, and one with `stop_gradient` is a buffer. The program starts in eval
        mode.
    """
    check_layer(layer)
    _compat.start_quietly()
    tensors = tensors_of(layer)
    arrays = {key: to_numpy(tensor) for key, tensor in tensors.items()}
    check_integers(arrays, "The layer's state dict")
    trained = {id(tensor) for tensor in layer.parameters() if not tensor.stop_gradient}
    params = {key: array for key, array in arrays.items() if id(tensors[key]) in trained}
    buffers = {key: array for key, array in arrays.items() if key not in params}
    inputs = _pytrees.tree_map(
        lambda x: to_numpy(x) if _paddle.is_tensor(x) else x, (example_inputs, named_inputs)
    )
    # NumPy's floats are float64 unless told otherwise, which only a float64 layer would take.
    is_double = any(array.dtype == np.float64 for array in params.values())
    dtypes = {
        jax.tree_util.keystr(path): x.dtype
        for path, x in _pytrees.leaves_with_path(inputs)
        if isinstance(x, np.ndarray | np.generic) and (x.dtype != np.float64 or is_double)
    }
    call, feeds = _call_of(inputs, dtypes)
    in_eval = tuple(part for part in layer.sublayers() if layer.training and not part.training)
    source = Source(
        layer, arrays, frozenset(params), Snapshot(layer), call, dtypes, in_eval, padded, {}
    )
    training, wanted = _run_eagerly(source, feeds)
    source.traced(call, training)
    keys = {id(tensor): key for key, tensor in tensors.items() if key in params}
    sparse = (part.weight for part in layer.sublayers(True) if _paddle.is_sparse_table(part))
    tables = tuple(dict.fromkeys(keys[id(table)] for table in sparse if id(table) in keys))
    model = TracedLayer(stored=StoredState(params, buffers), source=source, tables=tables)
    program = loaded_program(model, max_loop_steps)
    state = [{key: jnp.asarray(x) for key, x in part.items()} for part in (params, buffers)]
    if check:
        unpadded = model.clone(source=dataclasses.replace(source, padded=False, traces={}))
        checked = loaded_program(unpadded, max_loop_steps) if padded else program
        if problem := _compare(checked.train() if training else checked, state, inputs, wanted):
            raise CaptureError(
                f"On the example inputs the trace of {source!r} {problem}. Its forward may use a "
                "value that the trace froze, or do something else in Paddle's static mode. If "
                "rounding has only flipped a choice, as among equal scores, pass check=False."
            )
    return program, state[0], state[1]


def _run_eagerly(source: Source, feeds: list[Any]) -> tuple[bool, PyTree]:
    """The layer's own output in eval mode, or in train mode if the examples suit only that."""
    failure, arrays = None, dict(zip(map("input {}".format, range(len(feeds))), feeds, strict=True))

    def tensor(x: Any) -> Any:
        return to_paddle(np.asarray(arrays[x.name]).astype(x.dtype)) if is_spec(x) else x

    for training in (False, True):
        with unchanged(source.layer) as snapshot, unchanged_values(snapshot):
            source.set_mode(training)
            args, named = _pytrees.tree_map(tensor, source.example.inputs)
            try:
                output = plain(source.layer(*args, **named))
            except Exception as error:  # the user's code may raise anything
                failure = failure or error
                continue
            host = _pytrees.tree_map(lambda y: to_numpy(y) if _paddle.is_tensor(y) else y, output)
            return training, host
    assert failure is not None
    raise explained(failure, f"{source!r} fails on the example inputs, in Paddle") from failure


def _compare(program: PartialProgram, state: list[StateDict], inputs: PyTree, wanted: Any) -> str:
    """How the program's output differs from `wanted`, if it does."""
    try:
        found, _ = program(*state, *inputs[0], **inputs[1])
    except ArgumentError as error:
        if "has no key" not in str(error):
            raise
        return ""  # its draws cannot be Paddle's
    ours, paddles = _pytrees.leaves_with_path(found), _pytrees.leaves(wanted)
    problem = f"has {len(ours)} outputs, not {len(paddles)}" if len(ours) != len(paddles) else ""
    for (path, own), paddle in zip(ours, paddles, strict=False):
        if not problem and (difference := _difference(np.asarray(own), np.asarray(paddle))):
            problem = f"gives output{jax.tree_util.keystr(path)} with {difference}"
    return problem


def _difference(ours: np.ndarray, paddles: np.ndarray) -> str:
    if ours.shape != paddles.shape and not ours.size == paddles.size == 1:
        return f"the shape {list(ours.shape)}, where Paddle has {list(paddles.shape)}"
    if not jnp.issubdtype(paddles.dtype, jnp.inexact):
        count = np.count_nonzero(ours != paddles)
        return f"{count} of {ours.size} values other than Paddle's" if count else ""
    tolerance = 5e-2 if paddles.dtype.itemsize < 4 else 1e-3
    ours, paddles = ours.astype(complex), paddles.astype(complex)
    scale = np.abs(paddles[np.isfinite(paddles)]).max(initial=0)
    if np.allclose(ours, paddles, 0, tolerance * scale + 1e-6, equal_nan=True):
        return ""
    return f"values up to {np.abs(ours - paddles).max():.3g} from Paddle's, which reach {scale:.3g}"
