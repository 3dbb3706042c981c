"""Making a model's arrays, running it on them, and listing them: `init`, `apply` and `summary`."""

import collections
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as linen
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext

from jaxfluid._inputs import check_key
from jaxfluid._pytrees import PyTree, leaves, pack, tree_map
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._calls import calling
from jaxfluid.nn._idioms import explaining_set_value
from jaxfluid.nn._linen import INPUTS_HINT
from jaxfluid.nn._model import (
    Method,
    Model,
    StateDict,
    as_model,
    bound_method,
    checked_inputs,
    model_of,
    running_tuning,
    training_mode,
)
from jaxfluid.nn._structure import walk
from jaxfluid.nn.initializer import splitting
from jaxfluid.sharding import MeshLike, as_layout, unpad

T = TypeVar("T")

# What tracing raises where Python code, which runs eagerly, needs the value of an array.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def init(
    model: object,
    key: jax.Array,
    *inputs: PyTree,
    method: Method = None,
    mesh: MeshLike = None,
    **kwargs: PyTree,
) -> tuple[StateDict, StateDict]:
    """Make the starting arrays of a model.

    Every layer made in a `setup()` is initialised, whether it is called or not.

    Args:
        model: A layer, or a module of linen, NNX or Equinox. The last two give what they hold.
        key: The source of the random weights.
        *inputs: Example inputs. Only stock linen modules that infer their shapes need them.
        method: What takes the example inputs, as for `jf.apply`.
        mesh: The devices, by default all; see `jf.sharding.Layout`. The values do not depend on
            it. A sharded table is made shard by shard, and comes as a `jf.sharding.RowSharded`.
        **kwargs: Example inputs by name.

    Returns:
        `(params, buffers)`: flat dicts of the trained arrays and the others, under Paddle's keys.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1D(2))
        >>> params, buffers = jf.init(model, jax.random.key(0))
        >>> list(params), list(buffers)
        (['0.weight', '0.bias', '1.weight', '1.bias'], ['1._mean', '1._variance'])
    """
    model, layout = as_model(model), as_layout(mesh)
    declared = model.variables
    check_key(key)
    inputs, kwargs = checked_inputs(model, (inputs, kwargs))
    if declared.open_prefixes and not (inputs or kwargs or method):
        name = declared.open_prefixes[0].rstrip(".") or model.name
        raise ArgumentError(f"{name} declares its arrays when it is called. {INPUTS_HINT}")

    def example(net: object) -> None:
        bound_method(net, method)(*inputs, **kwargs)

    split = layout._tables_to_split(declared.params, declared.sparse_tables)
    # Under a trace, what is computed from even a concrete key is traced.
    places = not (layout.is_trivial or isinstance(jax.random.fold_in(key, 1), jax.core.Tracer))
    with training_mode(False), splitting((layout.mesh, frozenset(split if places else ()))):
        params, buffers = model.init(key, example if declared.open_prefixes else None)
    if not places:
        return params, buffers
    # Key by key, which keeps the order of declaration.
    return (
        {name: layout._place_split({name: value}, split)[name] for name, value in params.items()},
        {name: layout._place_split(value, {}) for name, value in buffers.items()},
    )


def apply(
    model: object,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    /,
    *args: PyTree,
    training: bool = False,
    key: jax.Array | None = None,
    method: Method = None,
    **kwargs: PyTree,
) -> tuple[PyTree, StateDict]:
    """Run a model eagerly. `jf.to_static` compiles the same call.

    Args:
        model: A layer, or a module of linen, NNX or Equinox.
        params: The trained arrays, with the keys and shapes that `jf.init` gives.
        buffers: The other arrays, likewise.
        *args: The model's inputs.
        training: Turns dropout on, and has batch norm update its statistics.
        key: The source of the call's random numbers.
        method: A method's name, or a function `(net, *args)`; by default `__call__`.
        **kwargs: Inputs by name.

    Returns:
        The model's output, and the buffers after the call.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> params = {"weight": jnp.array([[1.0], [2.0]]), "bias": jnp.zeros(1)}
        >>> y, buffers = jf.apply(model, params, {}, jnp.array([[3.0, 4.0]]))
        >>> y.tolist()
        [[11.0]]
    """
    model = as_model(model)
    args, kwargs = unpad(checked_inputs(model, (args, kwargs)))

    def call(net: object) -> PyTree:
        return bound_method(net, method)(*args, **kwargs)

    output, changed = run(model, params, buffers, call, training, key)
    return output, {**buffers, **changed}


def run(
    model: Model,
    params: Mapping[str, PyTree],
    buffers: Mapping[str, PyTree],
    function: Callable[[Any], T],
    training: bool,
    key: jax.Array | None,
) -> tuple[T, StateDict]:
    """`Model.run`, with the state and the key checked, and the mode set for `is_training`."""
    model.variables.check(params, buffers)
    if key is not None:
        check_key(key)
    with training_mode(bool(training)), running_tuning(None), explaining_set_value(), calling(key):
        return model.run(params, buffers, function, bool(training), key)


def summary(model: object, *inputs: PyTree, method: Method = None) -> dict[str, int]:
    """Print a row for each layer of a model or program.

    Nothing is allocated or computed, unless the call needs an array's value, as `if x.max() > 3:`
    does. Then the model is initialised and run once, with ones for a `jax.ShapeDtypeStruct`, and
    the shapes are those of the path that it takes.

    Args:
        model: A model, or a program of one.
        *inputs: Example arrays or `jax.ShapeDtypeStruct`s, which add each layer's output shape.
        method: What takes the example inputs, as for `jf.apply`.

    Returns:
        The counts `total_params`, which includes buffers, and `trainable_params`.

    Example:
        >>> counts = jf.summary(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), jnp.ones((8, 4)))
        Sequential ... 10 parameters, 0 buffer values, 40 bytes
        >>> counts
        {'total_params': 10, 'trainable_params': 10}
    """
    from rich import box, console, filesize, table, text

    model = model_of(model)
    params, buffers, kinds, outputs = _inspect(model, inputs, method)
    arrays = collections.defaultdict(list)
    for key, array in (params | buffers).items():
        path, _, name = key.rpartition(":")[2].rpartition(".")
        arrays[path].append((name + (" (buffer)" if key in buffers else ""), array))

    grid = table.Table(box=box.SIMPLE_HEAD, title=model.name)
    for title in ("Layer", "Type", *(["Output"] if outputs else []), "Arrays"):
        grid.add_column(title, overflow="fold")
    grid.add_column("Count", justify="right", no_wrap=True)
    for path in dict.fromkeys([*kinds, *arrays]):
        own = arrays.get(path, [])
        cells = [
            path or "(model)",
            kinds.get(path, ""),
            *([outputs.get(path, "")] if outputs else []),
            "\n".join(f"{name} {_shapes(array)}" for name, array in own),
            f"{_count([array for _, array in own]):,}" if own else "",
        ]
        grid.add_row(*map(text.Text, cells))
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves((params, buffers)))
    trained, kept = _count(params), _count(buffers)
    grid.caption = f"{trained:,} parameters, {kept:,} buffer values, {filesize.decimal(size)}"
    console.Console().print(grid)
    return {"total_params": trained + kept, "trainable_params": trained}


def _inspect(
    model: Model, inputs: tuple[PyTree, ...], method: Method
) -> tuple[StateDict, StateDict, dict[str, str], dict[str, str]]:
    """The shapes of params and buffers, and by path each layer's type and output shapes."""
    kinds: dict[str, str] = {}
    outputs: dict[str, str] = {}

    def note(
        call: Callable[..., T], args: PyTree, kwargs: PyTree, context: InterceptorContext
    ) -> T:
        result = call(*args, **kwargs)
        if context.method_name == "__call__":
            path = ".".join(context.module.path)
            kinds.setdefault(path, type(context.module).__name__)
            outputs.setdefault(path, _shapes(result))
        return result

    def visit(net: object, examples: tuple[PyTree, ...]) -> None:
        kinds.update({".".join(module.path): type(module).__name__ for module in walk(net)})
        if examples or method:
            with linen.intercept_methods(note):
                bound_method(net, method)(*examples)

    def trace(*examples: PyTree) -> tuple[StateDict, StateDict]:
        key = jax.random.key(0)
        params, buffers = init(model, key, *examples, method=method)
        run(model, params, buffers, lambda net: visit(net, examples), False, key)
        return collections.OrderedDict(params), collections.OrderedDict(buffers)

    with contextlib.suppress(*NEEDS_VALUES):
        params, buffers = jax.eval_shape(lambda packed: trace(*packed.unpack()), pack(inputs))
        return params, buffers, kinds, outputs
    params, buffers = jax.eval_shape(unpad, trace(*tree_map(_with_values, inputs)))
    return params, buffers, kinds, outputs


def _with_values(example: PyTree) -> PyTree:
    is_abstract = isinstance(example, jax.ShapeDtypeStruct)
    return jnp.ones(example.shape, example.dtype) if is_abstract else example


def _shapes(tree: PyTree) -> str:
    return ", ".join(str(list(x.shape)) for x in leaves(tree) if hasattr(x, "shape"))


def _count(tree: PyTree) -> int:
    return sum(math.prod(array.shape) for array in jax.tree.leaves(tree))
