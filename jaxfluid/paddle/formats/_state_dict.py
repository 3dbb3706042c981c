"""From saved weights to the `params` and `buffers` of a model.

`weights_in` drops an optimizer's state from among them, `match` finds the key that each saved name
stands for, and `from_state_dict` checks and converts the arrays.
"""

import collections
import dataclasses
import difflib
import re
import warnings
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import nn
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_AUTOMATIC = re.compile(r"([^.]+)_(\d{1,9})(\.[wb]_\d+|)")
_FAMILIES = {
    "fc": "linear",
    "prelu": "p_re_lu",
    "depthwise_conv2d": "conv2d",
    "sync_batch_norm": "batch_norm",
    "generated_tensor": nn.BUFFER_KIND,
    **{f"{norm}{n}d": norm for norm in ("batch_norm", "instance_norm") for n in (1, 2, 3)},
}
_MOST_SUGGESTIONS = 50  # each one is a search through all the unexpected names


def from_state_dict(
    model: object,
    state_dict: Mapping[str, PyTree],
    *,
    rename: Rename = None,
    strict: bool = True,
    key: jax.Array | None = None,
) -> tuple[nn.StateDict, nn.StateDict]:
    """Fits saved weights to a model: under its keys, and in its dtypes.

    Args:
        model: A model or a program.
        state_dict: Arrays under structured keys (`"fc.0.weight"`), or under Paddle's automatic
            names (`"linear_7.w_0"`), which are matched in the order of construction. Optimizer
            state is ignored, except that `"master_weights"` replace their low-precision copies.
        rename: A dict or function from a saved name to a key of the model, or to None to drop it.
        strict: If False, missing, unexpected and misshapen keys give a warning, not an error.
        key: Initialises what `strict=False` leaves out; by default `jax.random.key(0)`.

    Returns:
        `(params, buffers)`, as from `jf.init`.

    Example:
        >>> saved = {"linear_7.w_0": np.ones((3, 2)), "linear_7.b_0": np.zeros(2)}
        >>> params, buffers = jf.from_state_dict(nn.Sequential(nn.Linear(3, 2)), saved)
        >>> list(params)
        ['0.weight', '0.bias']
    """
    model = nn.model_of(model)
    layers = model.variables
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"state_dict must be a dict of arrays, not {type(state_dict).__name__}. "
            + nn.how_to_get_state_dict(state_dict)
        )
    declared = layers.params | layers.buffers
    saved = weights_in(state_dict, {*declared, *(rename if isinstance(rename, Mapping) else ())})
    found = match(model, saved, rename)
    ambiguities = [*found.ambiguities, *_conflicts(found.names, saved)]
    values = {own: saved[names[0]] for own, names in found.names.items()}

    missing = [own for own in declared if own not in values]
    problems = [*ambiguities, *_missing(missing, found.unexpected)]
    for name in found.unexpected:
        nested = isinstance(saved[name], Mapping)
        problems.append(
            f"unexpected {name!r}" + " (a dict: pass that, if it is the weights)" * nested
        )
    for own, names in found.names.items():
        if misfit := _misfit(values[own], declared.get(own)):
            source = "" if names[0] == own else f" (saved as {names[0]!r})"
            problems.append(f"misshapen {own!r}{source}: {misfit}")
            del values[own]
    report = "".join(f"\n  {problem}" for problem in problems)
    if ambiguities or (problems and strict) or (declared and not values):
        lenient = ", or strict=False to load what fits" if values and not ambiguities else ""
        raise ArgumentError(
            f"The state dict does not fit {model.name}:{report}\n"
            f"Pass rename={{saved name: key}}{lenient}."
        )
    if problems:
        message = f"Loaded {len(values)} arrays. The model's others are newly initialised:{report}"
        warnings.warn(message, JaxfluidWarning, stacklevel=2)

    if isinstance(masters := state_dict.get("master_weights"), Mapping):
        values |= _masters(values, masters, match(model, masters).names)
    check_integers(values, "state_dict")
    params: nn.StateDict = {}
    buffers: nn.StateDict = {}
    if declared.keys() - values.keys():
        params, buffers = nn.init(model, jax.random.key(0) if key is None else key)
    for own in declared | values:
        if own in values:
            is_buffer = own in layers.buffers if own in declared else _is_linen_state(own)
            (buffers if is_buffer else params)[own] = _converted(values[own], declared.get(own))
    return params, buffers


def _masters(
    values: Mapping[str, PyTree], masters: Mapping[str, PyTree], by_order: Mapping[str, list[str]]
) -> dict[str, PyTree]:
    """The master copy of each value that has one.

    Masters have automatic names only, so the order of construction is just a first guess.
    """
    result = {}
    for key, value in values.items():
        for names in (by_order.get(key, [])[:1], masters):
            fitting = [name for name in names if _rounds_to(masters[name], value)]
            if len(fitting) == 1:
                result[key] = masters[fitting[0]]
                break
    return result


def _rounds_to(master: PyTree, value: PyTree) -> bool:
    """Whether `value` is `master` to the precision of bfloat16 or float16."""
    if getattr(master, "shape", None) != getattr(value, "shape", ...):
        return False

    def agree(count: int | None) -> bool:
        low, high = (np.asarray(x.ravel()[:count], np.float32) for x in (value, master))
        return np.allclose(low, high, rtol=2**-7, atol=1e-7)

    # The first few elements rule out most pairs.
    return jnp.issubdtype(value.dtype, jnp.floating) and agree(16) and agree(None)


def _conflicts(names: Mapping[str, list[str]], saved: Mapping[str, PyTree]) -> Iterator[str]:
    for key, (first, *others) in names.items():
        for other in others:
            if not np.array_equal(saved[first], saved[other], equal_nan=True):
                yield f"ambiguous: {first!r} and {other!r} both stand for {key!r}, but differ"


def _missing(keys: list[str], unexpected: list[str]) -> Iterator[str]:
    names = list(map(str, unexpected))
    for position, key in enumerate(keys):
        near = position < _MOST_SUGGESTIONS and difflib.get_close_matches(key, names, 1)
        yield f"missing {key!r}" + (f" (the nearest is {near[0]!r})" if near else "")


def _misfit(value: PyTree, expected: PyTree) -> str | None:
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or not hasattr(leaves[0], "dtype"):
        return f"it is a {type(value).__name__}, not an array"
    if expected is None:
        return None
    shapes = _shape_of(value), _shape_of(expected)
    if shapes[0] != shapes[1] and set(shapes) != {(), (1,)}:  # Fluid has no 0-d arrays
        return f"it has shape {shapes[0]}, not {shapes[1]}"
    dtypes = leaves[0].dtype, jax.tree.leaves(expected)[0].dtype
    if len({jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes}) > 1:
        return f"it is {dtypes[0]}, not {dtypes[1]}"
    return None


def _converted(value: PyTree, expected: PyTree) -> PyTree:
    if expected is None:
        return jax.tree.map(jnp.asarray, value)
    (array,) = jax.tree.leaves(value)
    return jax.tree.map(lambda like: jnp.asarray(array.reshape(like.shape), like.dtype), expected)


def _is_linen_state(key: str) -> bool:
    """Whether a key that a stock linen module declares on its first call is a buffer."""
    return ":" in key or key.rpartition(".")[2] in ("mean", "var")


# From saved names to the keys of a model


@dataclasses.dataclass
class Match:
    """How saved names map to a model.

    Attributes:
        names: from a key of the model to the saved names for it; Paddle lists some arrays twice.
        unexpected: the saved names that stand for no key.
        ambiguities: in words.
    """

    names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unexpected: list[str] = dataclasses.field(default_factory=list)
    ambiguities: list[str] = dataclasses.field(default_factory=list)


class _Layer(NamedTuple):
    """A saved layer or one of the model's, with the shape of its first array."""

    unit: nn.Unit
    shape: tuple[int, ...]


def _shape_of(value: PyTree) -> tuple[int, ...]:
    """The shape of an array, which linen may have boxed."""
    leaves = [value] if hasattr(value, "shape") else jax.tree.leaves(value)
    return tuple(np.shape(leaves[0])) if leaves else ()


def match(model: nn.Model, saved: Mapping[str, PyTree], rename: Rename = None) -> Match:
    """Matches by `rename`, then by structured key, then by automatic name."""
    layers, paddle, result = model.variables, nn.naming(model), Match()
    declared = layers.params | layers.buffers
    targets = _renamed(saved, rename)
    upgrades = layers.upgrades(targets.values())
    targets = {name: upgrades.get(target, target) for name, target in targets.items()}
    claimed = {target for name, target in targets.items() if target != name}
    automatic: dict[tuple[str, int], nn.Unit] = {}
    for name, target in targets.items():
        key = target if target in declared else paddle.spellings.get(target, target)
        if target == name and key in claimed:
            result.unexpected.append(name)
        elif key in declared:
            result.names.setdefault(key, []).append(name)
        elif (found := _AUTOMATIC.fullmatch(key)) and (found[3] or _is_buffer(found[1])):
            unit = automatic.setdefault((found[1], int(found[2])), nn.Unit(found[1], {}))
            unit.keys[found[3]] = name
        elif key.rpartition(":")[2].startswith(layers.open_prefixes):
            result.names.setdefault(key, []).append(name)
        else:
            result.unexpected.append(name)

    theirs = [_layer(automatic[place], saved) for place in sorted(automatic)]
    ours = [_layer(u, declared) for u in paddle.units if set(u.keys.values()) - result.names.keys()]
    left = dict.fromkeys(name for layer in theirs for name in layer.unit.keys.values())
    for source, own in _pairs(theirs, ours, result.ambiguities):
        for end, name in source.unit.keys.items():
            if end in own.unit.keys and own.unit.keys[end] not in claimed:
                result.names.setdefault(own.unit.keys[end], []).append(name)
                del left[name]
    result.unexpected += left
    return result


def _renamed(names: Iterable[str], rename: Rename) -> dict[str, str]:
    targets: dict[str, str | None] = {name: name for name in names}
    if isinstance(rename, Mapping):
        if absent := [name for name in rename if name not in targets]:
            raise ArgumentError(
                f"rename has {absent}, which are not among the saved weights. It maps a saved "
                "name to a key of the model."
            )
        targets |= rename
    elif callable(rename):
        targets = {name: rename(name) for name in targets}
    elif rename is not None:
        raise ArgumentTypeError(f"rename must be a dict or a function of a name, not {rename!r}.")
    return {name: str(target) for name, target in targets.items() if target is not None}


def _is_buffer(kind: str) -> bool:
    return _FAMILIES.get(kind, kind) == nn.BUFFER_KIND


def _layer(unit: nn.Unit, arrays: Mapping[str, PyTree]) -> _Layer:
    return _Layer(unit, _shape_of(arrays[unit.keys.get(".w_0") or min(unit.keys.values())]))


def _grouped(
    theirs: list[_Layer], ours: list[_Layer], by: Callable[[_Layer], Hashable]
) -> Iterable[tuple[list[_Layer], list[_Layer]]]:
    groups: dict[Hashable, tuple[list[_Layer], list[_Layer]]] = collections.defaultdict(
        lambda: ([], [])
    )
    for position, layers in enumerate((theirs, ours)):
        for layer in layers:
            groups[by(layer)][position].append(layer)
    return groups.values()


def _in_step(theirs: list[_Layer], ours: list[_Layer]) -> bool:
    """Whether one counter numbered all of `theirs`, and `ours` has a layer for each."""
    return len(theirs) == len(ours) and len({layer.unit.kind for layer in theirs}) == 1


def _pairs(
    theirs: list[_Layer], ours: list[_Layer], ambiguities: list[str]
) -> Iterator[tuple[_Layer, _Layer]]:
    """Pairs by order within a family; where that fails, within a kind; then within a shape."""
    for saved, own in _grouped(theirs, ours, lambda s: _FAMILIES.get(s.unit.kind, s.unit.kind)):
        if _in_step(saved, own):
            yield from zip(saved, own, strict=True)
            continue
        rest: tuple[list[_Layer], list[_Layer]] = ([], [])
        for left, right in _grouped(saved, own, lambda layer: layer.unit.kind):
            if _in_step(left, right):
                yield from zip(left, right, strict=True)
            else:
                rest[0].extend(left)
                rest[1].extend(right)
        for left, right in _grouped(*rest, lambda layer: layer.shape):
            if _in_step(left, right):
                yield from zip(left, right, strict=True)
            elif left and right:
                sources, keys = (
                    [next(iter(s.unit.keys.values())) for s in x] for x in (left, right)
                )
                ambiguities.append(f"ambiguous: {sources} could go to {keys} in several ways")


# Telling an optimizer's state from the weights that it is saved among

MASTER = "fp32_master"

_SLOT = re.compile(
    r"(.+?)_(velocity|moment[12]?|moment2_max|beta[12]_pow_acc|inf_norm|momentum|mean_square"
    rf"|mean_grad|_avg_squared_grad|_avg_squared_update|squared|linear|{MASTER})_\d{{1,9}}"
)
_PARAMETER = re.compile(r".+_\d+\.[wb]_\d+(_deepcopy_\d+)*")
_BOOKKEEPING = re.compile(
    r"learning_rate_\d+|@LR_DECAY_COUNTER@|LR_Scheduler|global_step|master_weights"
    r"|StructuredToParameterName@@"
)


class Slot(NamedTuple):
    """One array of an optimizer, such as the "moment1" of the parameter `owner`."""

    owner: str
    kind: str


def as_slot(name: object, weights: Container[str]) -> Slot | None:
    """The slot called `name`, if it is that of one of `weights` or of an automatic name."""
    found = _SLOT.fullmatch(name) if isinstance(name, str) else None
    if found is None:
        return None
    owner = found[1]
    # "_fp32_master_0" and an optimizer's own name come between the owner and the slot.
    while owner and (
        owner.endswith(f"_{MASTER}_0") or not (owner in weights or _PARAMETER.fullmatch(owner))
    ):
        owner = owner.rpartition("_")[0]
    return Slot(owner, found[2]) if owner else None


def weights_in(state: Mapping[str, PyTree], keep: Container[str] = ()) -> dict[str, PyTree]:
    """`state` without slots, learning rates and step counters, except for the names in `keep`."""
    return {
        name: value
        for name, value in state.items()
        if name in keep or not (as_slot(name, state) or _BOOKKEEPING.fullmatch(str(name)))
    }
