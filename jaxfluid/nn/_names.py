"""Other names for a model's arrays: Paddle's automatic ones, and the keys of older saves."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping

import flax.linen as linen
import jax

from jaxfluid import _compat
from jaxfluid._pytrees import PyTree
from jaxfluid.nn._activation import PReLU
from jaxfluid.nn._apply import init
from jaxfluid.nn._layer import Layer, construction_order
from jaxfluid.nn._linen import trace_names
from jaxfluid.nn._model import Method, as_model, model_of
from jaxfluid.nn._rnn import GRU, LSTM
from jaxfluid.nn._structure import key_prefix, visit_abstractly, walk

# Paddle numbers a plain buffer as a tensor of its own, not as part of its layer.
BUFFER_KIND = "eager_tmp"

_STATISTICS = ("_mean", "_variance")
_IN_STACK = re.compile(r"(.+)_l(\d+)(_reverse)?")


@dataclasses.dataclass(frozen=True)
class Unit:
    """What Paddle counts as one layer.

    Attributes:
        kind: such as "conv2d".
        keys: from the end of an automatic name, such as ".w_0", to the structured key.
    """

    kind: str
    keys: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Naming:
    """Every way in which Paddle refers to a model's arrays.

    Attributes:
        units: in the order of construction.
        spellings: from another structured key that Paddle writes, to ours.
    """

    units: list[Unit]
    spellings: dict[str, str]


def automatic_names(model: object) -> dict[str, str]:
    """From each key of `model` to the name, such as `"conv2d_0.w_0"`, that Paddle would give it.

    Layers of each kind are counted from 0 in the order of construction, as in a new process. The
    arrays of stock linen modules, and of a model whose `keys_are_names`, keep their keys.
    """
    model = as_model(model)
    names = {key: key for key in model.variables.params | model.variables.buffers}
    if not getattr(model.unwrapped, "keys_are_names", False):
        counts: collections.Counter[str] = collections.Counter()
        for unit in naming(model).units:
            names |= {key: f"{unit.kind}_{counts[unit.kind]}{e}" for e, key in unit.keys.items()}
            counts[unit.kind] += 1
    return names


def naming(model: object) -> Naming:
    """The `Naming` of `model`, found without allocating its arrays."""
    declared = as_model(model).variables
    keys = [*declared.params, *declared.buffers]
    owned = collections.defaultdict(list)
    for key in keys:
        owned[key[: key.rfind(".") + 1]].append(key)
    layers: list[tuple[tuple[int, ...], type, str]] = []
    shared: dict[str, str] = {}

    def visit(net: linen.Module) -> None:
        for module in list(walk(net)):  # a module is yielded before its setup() runs
            if isinstance(module, Layer):
                layers.append((construction_order(module), type(module), key_prefix(module)))
            for name, child in vars(module).items():
                if name != "parent" and isinstance(child, linen.Module) and child.scope is not None:
                    shared[f"{key_prefix(module)}{name}."] = key_prefix(child)

    visit_abstractly(as_model(model).unwrapped, visit)
    units: list[Unit] = []
    spellings: dict[str, str] = {}
    for _, kind, prefix in sorted(layers, key=lambda layer: layer[0]):
        own = owned[prefix]
        plain = [key for key in own if key in declared.buffers and not key.endswith(_STATISTICS)]
        units += _units(kind, [key for key in own if key not in plain])
        units += [Unit(BUFFER_KIND, {"": key}) for key in plain]
        spellings |= {prefix + name: key for name, key in _spellings(kind, own)}
    known = {key: key for key in keys} | spellings
    for other, prefix in shared.items():
        if other != prefix:
            spellings |= {
                other + name.removeprefix(prefix): key
                for name, key in known.items()
                if name.startswith(prefix)
            }
    return Naming(units, spellings)


def _units(kind: type, keys: list[str]) -> list[Unit]:
    if issubclass(kind, LSTM | GRU):  # which Paddle builds from one cell per layer and direction
        cells = collections.defaultdict(list)
        for key in keys:
            found = _IN_STACK.fullmatch(key)
            cells[found.groups()[1:] if found else None].append(key)
        cell = "lstm_cell" if issubclass(kind, LSTM) else "gru_cell"
        return [Unit(cell, _numbered(own)) for own in cells.values()]
    while _compat.is_lifted(kind):  # such as remat's subclass
        kind = kind.__bases__[0]
    words = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", kind.__name__)
    return [Unit(re.sub("([a-z])([A-Z])", r"\1_\2", words).lower(), _numbered(keys))]


def _numbered(keys: list[str]) -> dict[str, str]:
    biases = [key for key in keys if "bias" in key.rpartition(".")[2]]
    weights = [key for key in keys if key not in biases]
    return {
        f".{letter}_{j}": key
        for letter, group in (("w", weights), ("b", biases))
        for j, key in enumerate(group)
    }


def _spellings(kind: type, keys: list[str]) -> Iterator[tuple[str, str]]:
    for key in keys:
        name = key.rpartition(".")[2]
        if issubclass(kind, PReLU) and name == "_weight":
            yield "weight", key
        elif issubclass(kind, LSTM | GRU) and (found := _IN_STACK.fullmatch(name)):
            array, depth, reverse = found.groups()
            one_way = not any(other.endswith("_reverse") for other in keys)
            cell = "cell" if one_way else "cell_bw" if reverse else "cell_fw"
            yield f"{depth}.{cell}.{array}", key


def upgrade_keys(model: object, tree: PyTree, *inputs: PyTree, method: Method = None) -> PyTree:
    """`tree` under the keys of `model`, if it was saved when a layer's `name=` made its keys.

    Args:
        model: A model, or a program of one.
        tree: A state dict, a `TrainState`, an optimizer's state, or any tree that holds them.
        *inputs: Example inputs, needed only to reach layers that a call makes.
        method: What takes them, as for `jf.apply`.
    """
    return rename_keys(tree, key_upgrades(model, tree, *inputs, method=method))


def key_upgrades(
    model: object, tree: PyTree, *inputs: PyTree, method: Method = None, certain: bool = False
) -> dict[str, str]:
    """What `upgrade_keys` renames. `certain` is for a tree known to be that old."""
    model = model_of(model)
    declared = model.variables
    if declared.open_prefixes and (inputs or method):
        _, named = trace_names(lambda: init(model, jax.random.key(0), *inputs, method=method))
        declared = dataclasses.replace(declared, named=named)
    if not declared.named:
        return {}
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    keys = {entry.key for path in paths for entry in path if hasattr(entry, "key")}
    return declared.upgrades(keys, certain=certain)


def rename_keys(tree: PyTree, renames: Mapping[str, str]) -> PyTree:
    """`tree` with those keys of its dicts, at any depth, replaced."""

    def rename(node: PyTree) -> PyTree:
        if not isinstance(node, dict):
            return node
        return {renames.get(key, key): rename_keys(value, renames) for key, value in node.items()}

    if not renames:
        return tree
    return jax.tree.map(rename, tree, is_leaf=lambda node: isinstance(node, dict))
