"""The layer that runs a Paddle program: its inputs, its state dict, and the way back to files."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid._inputs import check_integers
from jaxfluid._repr import counted
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.export import InputSpec, StoredState, order_feeds
from jaxfluid.nn import StateDict, key_prefix, visit_abstractly, walk
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared, names
from jaxfluid.paddle._lod import LoDTensor
from jaxfluid.paddle.program._buckets import Start, bucketed
from jaxfluid.paddle.program._execute import Imported, ProgramLayer
from jaxfluid.paddle.program._pieces import Paused, Piece, run_in_pieces
from jaxfluid.paddle.program._plan import Plan, count_ops, inner_values


class ImportedLayer(ProgramLayer):
    """The model of a loaded Paddle program. It can be the child of another layer.

    Its keys are the program's variable names, and `jf.init` gives the weights of its files.
    """

    keys_are_names: ClassVar[bool] = True

    imported: Imported

    @property
    def feed_names(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return self.imported.plan.feeds

    @property
    def fetch_names(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""
        return tuple(name for name, _ in self.imported.plan.fetches)

    @property
    def input_spec(self) -> list[Any]:
        """An `InputSpec` for each input."""
        return list(self.imported.specs)

    @property
    def inner_values(self) -> dict[str, str]:
        """From each name that `fetch=` takes to its op, dtype and shape, in the program's order."""
        return inner_values(self.imported.plan.graph)

    @linen.nowrap
    def _output_types(self) -> list[Any]:
        plan = self.imported.plan
        return [str(plan.graph.variables.get(name, Declared())) for _, name in plan.fetches]

    @linen.nowrap
    def _count_ops(self) -> str:
        return counted(count_ops(self.imported.plan.steps), "Paddle op")

    @linen.nowrap
    def _wide_dtypes(self) -> list[np.dtype]:
        return [spec.dtype for spec in self.imported.specs]

    @linen.nowrap
    def _inner_names(self) -> list[str]:
        ops = self.imported.plan.graph.block.walk()
        return [name for op in ops for name in names(op.outputs) if name not in self.imported.keys]

    @linen.nowrap
    def _is_partial(self) -> bool:
        return self.imported.plan.is_partial and not self.imported.padded

    @linen.nowrap
    def _run_in_pieces(
        self,
        piece: Piece,
        buffers: StateDict,
        args: Sequence[Any],
        named: Mapping[str, Any],
        needs_gradient: bool,
    ) -> tuple[Any, StateDict]:
        feeds, imported = self._feeds(args, named), self.imported
        start = bucketed(feeds, imported.specs, imported.seen if imported.plan.varies else None)
        return run_in_pieces(piece, buffers, feeds, start, imported.plan.varies, needs_gradient)

    @linen.nowrap
    def _feeds(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        plan = self.imported.plan
        feeds = order_feeds(plan.feeds, args, named)
        are_packed = (plan.varies and plan.graph.variables[name].packed for name in plan.feeds)
        return [
            LoDTensor.pack(feed) if is_packed and isinstance(feed, list | tuple) else feed
            for feed, is_packed in zip(feeds, are_packed, strict=True)
        ]

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Takes arrays that fit `input_spec`, in order or by name; several outputs are a tuple."""
        is_piece = bool(args) and isinstance(args[0], Start | Paused)
        result = self._execute(
            self.imported, args[0] if is_piece else Start(self._feeds(args, named))
        )
        if isinstance(result, Paused):
            return result
        return result[0] if len(result) == 1 else tuple(result)


def make_layer(
    plan: Plan,
    arrays: Mapping[str, np.ndarray],
    frozen: Collection[str],
    input_spec: Sequence[InputSpec] | None,
    padded: bool,
) -> ImportedLayer:
    """The layer of `plan`, whose variables are `arrays`. Those in `frozen` are not trained."""
    # No buffer can hold a table of integers past 32 bits, so it is a constant.
    tables = (n for n in plan.stored if arrays[n].dtype == np.int64 and n not in plan.written)
    large = {name for name in tables if _wide.needs_64_bits(arrays[name])}
    plan = dataclasses.replace(plan, constants=plan.constants | large)
    keys = state_keys(plan)
    fixed = {*frozen, *plan.graph.frozen, *plan.written}
    params, buffers = dict[str, Any](), dict[str, Any]()
    for name, key in keys.items():
        check_integers(arrays[name], name)
        is_trained = name not in fixed and jnp.issubdtype(arrays[name].dtype, jnp.inexact)
        (params if is_trained else buffers)[key] = arrays[name]
    imported = Imported(plan, arrays, keys, _specs(plan, input_spec), padded)
    return ImportedLayer(stored=StoredState(params, buffers), imported=imported)


def state_keys(plan: Plan) -> dict[str, str]:
    """The state-dict key of each stored variable that is not a constant.

    It is the name, unless that has a ":" or is the start of another, which no key can be.
    """
    variables = [name for name in plan.stored if name not in plan.constants]
    bare = {name: name.replace(":", "_") for name in variables}
    taken = {key[:i] for key in bare.values() for i, part in enumerate(key) if part == "."}
    keys = {name: name for name in variables if bare[name] == name and name not in taken}
    taken.update(keys)
    for name in variables:
        if name not in keys:
            key = bare[name]
            while key in taken:
                key += "_"
            taken.add(keys.setdefault(name, key))
    return {name: keys[name] for name in variables}


def as_in_program(
    state: Mapping[str, Any], model: linen.Module
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Splits a state dict into the variables of the program in `model`, if any, and the rest.

    The variables have the program's names and dtypes. Those that `model` lacks are the file's.
    """
    found: dict[str, Imported] = {}

    def visit(net: linen.Module) -> None:
        for module in walk(net):
            if isinstance(module, ImportedLayer):
                found[key_prefix(module)] = module.imported

    visit_abstractly(model, visit)
    if not found:
        return None
    if len(found) > 1:
        raise ArgumentError(
            f"The model holds several Paddle programs, under {sorted(found)}. Save each with its "
            "own layer as model=, and its keys without that prefix."
        )
    ((prefix, imported),) = found.items()
    rest, variables = dict(state), dict(imported.arrays)
    for name, key in imported.keys.items():
        value, original = rest.pop(prefix + key, None), variables[name]
        if not isinstance(value, np.ndarray) or value.shape != original.shape:
            raise ArgumentError(
                f"The program needs an array {prefix + key!r} of shape {list(original.shape)}. "
                "Pass `params | buffers`, with the model that they belong to."
            )
        # A float64 array that was only narrowed keeps all its digits.
        if not np.array_equal(
            value, original.astype(jax.dtypes.canonicalize_dtype(original.dtype))
        ):
            variables[name] = value.astype(original.dtype)
    if strays := [key for key in rest if key.startswith(prefix) or key in variables]:
        raise ArgumentError(
            f"{strays[0]!r} is not in the program's state dict, or clashes with one of its "
            "variables. Leave out that key."
        )
    return variables, rest


def _specs(plan: Plan, given: Sequence[InputSpec] | None) -> tuple[InputSpec, ...]:
    declared = [plan.graph.variables[name] for name in plan.feeds]
    if given is None:
        shapes: list[Any] = [[max(size, -1) for size in kind.shape or ()] for kind in declared]
    elif (
        isinstance(given, list | tuple)
        and len(given) == len(declared)
        and all(isinstance(spec, InputSpec) for spec in given)
        and all(spec.name in (None, name) for spec, name in zip(given, plan.feeds, strict=True))
    ):
        shapes = [spec.shape for spec in given]
    else:
        raise ArgumentTypeError(
            f"input_spec is {given!r}. Pass a list of jf.InputSpec for {list(plan.feeds)}."
        )
    return tuple(map(InputSpec, shapes, (kind.dtype for kind in declared), plan.feeds))
