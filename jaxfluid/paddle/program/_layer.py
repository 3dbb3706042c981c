"""The layer that runs a Paddle program: its inputs, its state dict, and the way back to files."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._inputs import check_integers
from jaxfluid._repr import counted
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.export import InputSpec, StoredLayer, StoredState, conform, order_feeds
from jaxfluid.functional import chosen_precision
from jaxfluid.nn import key_prefix, visit_abstractly, walk
from jaxfluid.paddle import _wide
from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle._values import on_device
from jaxfluid.paddle.program._plan import Plan, count_ops, inner_values
from jaxfluid.paddle.program._run import run

_ARRAYS = (np.ndarray, np.generic, jax.Array)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_USES = "array jax_array bool int index getitem iter neg abs invert eq ne lt le gt ge"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Imported:
    """A plan with its files' arrays. `keys` gives the state-dict key of a variable that has one."""

    plan: Plan
    arrays: Mapping[str, np.ndarray]
    keys: Mapping[str, str]
    specs: tuple[InputSpec, ...]

    def __repr__(self) -> str:
        return f"Imported({list(self.plan.feeds)} -> {[name for name, _ in self.plan.fetches]})"


class ImportedLayer(StoredLayer):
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
    def _keep_64_bits(self, inputs: Any, are_feeds: bool) -> Any:
        """`inputs`, with each array that JAX would change by narrowing in a form that it will not.

        Floats that are not known to be feeds, such as labels in a batch, stay as they are.
        """
        dtypes = [spec.dtype for spec in self.imported.specs if _wide.is_narrowed(spec.dtype)]
        dtypes = [dtype for dtype in dtypes if are_feeds or dtype == np.int64]

        def kept(x: Any) -> Any:
            is_known = isinstance(x, _ARRAYS) and not isinstance(x, jax.core.Tracer)
            if is_known and x.dtype in dtypes and _wide.needs_64_bits(np.asarray(x)):
                return WideInput(_wide.host_words(np.asarray(x)))
            return x

        return _pytrees.tree_map(kept, inputs) if dtypes else inputs

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Takes arrays that fit `input_spec`, in order or by name; several outputs are a tuple."""
        imported, plan = self.imported, self.imported.plan
        params, buffers = self._read_state()
        state = {key: jnp.asarray(value) for key, value in (params | buffers).items()}
        values: dict[str, Any] = {name: imported.arrays[name] for name in plan.constants}
        values |= {n: _restored(state[key], imported.arrays[n]) for n, key in imported.keys.items()}
        sizes: dict[str, tuple[int, str]] = {}
        feeds = order_feeds(plan.feeds, args, named)
        for name, feed, spec in zip(plan.feeds, feeds, imported.specs, strict=True):
            values[name] = _read_feed(self._keep_64_bits(feed, True), spec, sizes)
        # Drawn here, outside any branch or loop. Without a key, the first op to ask is refused.
        drawn = self.next_key() if self.has_rng("dropout") else None
        key = self.next_key if drawn is None else lambda: drawn
        # Left to JAX, a GPU would multiply float32 as TF32, and a TPU as bfloat16.
        with jax.default_matmul_precision(chosen_precision() or "highest"):
            after = run(plan, values, self.training, key)
        changed = (name for name in plan.written if after[name] is not values[name])
        self._write_buffers({imported.keys[name]: on_device(after[name], name) for name in changed})
        outputs = tuple(on_device(after[v], f"The output {name!r}") for name, v in plan.fetches)
        return outputs[0] if len(outputs) == 1 else outputs


def make_layer(
    plan: Plan,
    arrays: Mapping[str, np.ndarray],
    frozen: Collection[str],
    input_spec: Sequence[InputSpec] | None,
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
    imported = Imported(plan, arrays, keys, _specs(plan, input_spec))
    return ImportedLayer(stored=StoredState(params, buffers), imported=imported)


def state_keys(plan: Plan) -> dict[str, str]:
    """The state-dict key of each stored variable that is not a constant.

    It is the name, unless that has a ":" or is the start of another, which no key can be.
    """
    variables = [name for name in plan.stored if name not in plan.constants]
    plain = {name: name.replace(":", "_") for name in variables}
    taken = {key[:i] for key in plain.values() for i, part in enumerate(key) if part == "."}
    keys = {name: name for name in variables if plain[name] == name and name not in taken}
    taken.update(keys)
    for name in variables:
        if name not in keys:
            key = plain[name]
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WideInput:
    """A 64-bit input as 32-bit arrays, which `jax.jit` and sharding leave whole.

    It passes through the caller's code to the program, and any other use of it is an error.
    """

    words: list[jax.Array] | list[np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words[0].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._refuse()
        raise AttributeError(name)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            "An input holds integers that do not fit in 32 bits, which only a Paddle program can "
            "take. Pass it to the program as it is, or turn on jax_enable_x64."
        )


for _name in (*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(WideInput, f"__{_name}__", WideInput._refuse)


def _read_feed(feed: Any, spec: InputSpec, sizes: dict[str, tuple[int, str]]) -> Any:
    """`feed` as the value of the input `spec`. `sizes` collects the named sizes of one call."""
    what = f"The input {spec.name!r}"
    if isinstance(feed, WideInput):
        feed = _wide.from_words(*map(jnp.asarray, feed.words))
    elif isinstance(feed, jax.Array) and _wide.is_narrowed(feed.dtype):
        feed = _wide.exactly(lambda x: x, feed)
    narrow = InputSpec(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))
    if not _wide.is_wide(feed):
        return conform(feed, narrow, what, sizes)
    if feed.dtype != spec.dtype:
        return conform(on_device(feed, what), narrow, what, sizes)
    conform(feed.narrow, narrow, what, sizes)
    return feed
