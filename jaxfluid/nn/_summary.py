"""A printed table of a model's layers and arrays."""

import collections
import contextlib
import math
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp

from jaxfluid._pytrees import leaves, pack, tree_map
from jaxfluid.nn._apply import NEEDS_VALUES, Method, bound_method, init, run
from jaxfluid.nn._names import module_of
from jaxfluid.nn._variables import StateDict, layout
from jaxfluid.nn._walk import walk
from jaxfluid.sharding import unpad


def summary(model: Any, *inputs: Any, method: Method = None) -> dict[str, int]:
    """Print a row for each layer of a model or program.

    Example `inputs` (arrays or `jax.ShapeDtypeStruct`) add each layer's output shape. Nothing is
    allocated or computed, unless the call needs an array's value, as `if x.max() > 3:` does. Then
    the model is initialised and run once, with ones for a `ShapeDtypeStruct`, and the shapes are
    those of the path that it takes.

    Returns:
        The counts `total_params`, which includes buffers, and `trainable_params`.
    """
    from rich import box, console, filesize, table, text

    model = module_of(model)
    params, buffers, kinds, outputs = _inspect(model, inputs, method)
    arrays = collections.defaultdict(list)
    for key, array in (params | buffers).items():
        path, _, name = key.rpartition(":")[2].rpartition(".")
        arrays[path].append((name + (" (buffer)" if key in buffers else ""), array))

    grid = table.Table(box=box.SIMPLE_HEAD, title=type(model).__name__)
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
    model: linen.Module, inputs: tuple[Any, ...], method: Method
) -> tuple[StateDict, StateDict, dict[str, str], dict[str, str]]:
    """The shapes of params and buffers, and by path each layer's type and output shapes."""
    layout(model)  # refuses what is no model
    kinds: dict[str, str] = {}
    outputs: dict[str, str] = {}

    def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = call(*args, **kwargs)
        if context.method_name == "__call__":
            path = ".".join(context.module.path)
            kinds.setdefault(path, type(context.module).__name__)
            outputs.setdefault(path, _shapes(result))
        return result

    def visit(net: linen.Module, examples: Any) -> None:
        kinds.update({".".join(module.path): type(module).__name__ for module in walk(net)})
        if examples or method:
            with linen.intercept_methods(note):
                bound_method(net, method)(*examples)

    def trace(*examples: Any) -> Any:
        key = jax.random.key(0)
        params, buffers = init(model, key, *examples, method=method)
        run(model, params, buffers, lambda net: visit(net, examples), False, key)
        return collections.OrderedDict(params), collections.OrderedDict(buffers)

    with contextlib.suppress(*NEEDS_VALUES):
        params, buffers = jax.eval_shape(lambda packed: trace(*packed.unpack()), pack(inputs))
        return params, buffers, kinds, outputs
    params, buffers = jax.eval_shape(unpad, trace(*tree_map(_with_values, inputs)))
    return params, buffers, kinds, outputs


def _with_values(example: Any) -> Any:
    is_abstract = isinstance(example, jax.ShapeDtypeStruct)
    return jnp.ones(example.shape, example.dtype) if is_abstract else example


def _shapes(tree: Any) -> str:
    return ", ".join(str(list(x.shape)) for x in leaves(tree) if hasattr(x, "shape"))


def _count(tree: Any) -> int:
    return sum(math.prod(array.shape) for array in jax.tree.leaves(tree))
