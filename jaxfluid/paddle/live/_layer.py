"""A live Paddle layer as a model, which is checked against Paddle in each mode that it runs in."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _compat, _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import counted
from jaxfluid.errors import CaptureError
from jaxfluid.export import InputSpec, StoredState
from jaxfluid.jit import PartialProgram, loaded_program
from jaxfluid.nn import StateDict
from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._check import check_hooks, compare, run_examples
from jaxfluid.paddle.live._snapshot import Snapshot
from jaxfluid.paddle.live._source import Call, Source, call_of
from jaxfluid.paddle.live._state import check_layer, tensors_of, to_numpy
from jaxfluid.paddle.live._trace import is_spec
from jaxfluid.paddle.program import (
    Piece,
    ProgramLayer,
    Start,
    count_ops,
    run_in_pieces,
)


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
        call, feeds = call_of((tuple(args), dict(named)), self.source.dtypes)

        def of_call(buffers: StateDict, start: Any) -> tuple[Any, StateDict]:
            return piece(buffers, (call, start))

        return run_in_pieces(of_call, buffers, feeds, Start(feeds), True, needs_gradient)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Takes what the layer's `forward` takes, and returns what it does, with JAX's arrays."""
        if args and isinstance(args[0], tuple) and args[0] and isinstance(args[0][0], Call):
            call, start = args[0]
        else:
            call, feeds = call_of((args, named), self.source.dtypes)
            start = Start(feeds)
        imported, outputs = self.source.traced(call, self.training)
        if self.training in self.source.unchecked:
            _check(self, self.training)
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
        check: Compares the program's output and buffers on the examples with the layer's own: in
            one mode now, and in the other when that first runs.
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
    call, feeds = call_of(inputs, dtypes)
    in_eval = tuple(part for part in layer.sublayers() if layer.training and not part.training)
    modes = {False, True} if check else set()
    source = Source(
        layer,
        arrays,
        frozenset(params),
        Snapshot(layer),
        call,
        list(map(np.array, feeds)),
        dtypes,
        in_eval,
        padded,
        modes,
        {},
    )
    check_hooks(layer, {key: tensors[key] for key in params})
    training, wanted = run_examples(source, (False, True))
    source.traced(call, training)
    keys = {id(tensor): key for key, tensor in tensors.items() if key in params}
    sparse = (part.weight for part in layer.sublayers(True) if _paddle.is_sparse_table(part))
    tables = tuple(dict.fromkeys(keys[id(table)] for table in sparse if id(table) in keys))
    model = TracedLayer(stored=StoredState(params, buffers), source=source, tables=tables)
    if check:
        _check(model, training, wanted)
    state = [{key: jnp.asarray(x) for key, x in part.items()} for part in (params, buffers)]
    return loaded_program(model, max_loop_steps), state[0], state[1]


def _check(model: TracedLayer, training: bool, wanted: PyTree = None) -> None:
    """Compares a mode with Paddle, unless the example inputs do not suit it."""
    source = model.source
    try:
        wanted = wanted or run_examples(source, (training,))[1]
        imported, outputs = source.traced(source.example, training)
    except CaptureError:
        pass
    else:
        traces = {
            (source.example, training): (dataclasses.replace(imported, padded=False), outputs)
        }
        plain = dataclasses.replace(source, padded=False, unchecked=set(), traces=traces)
        compare(lambda: TracedLayer(stored=model.stored, source=plain), source, training, wanted)
    source.unchecked.discard(training)
