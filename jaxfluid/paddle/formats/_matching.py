"""What each saved name stands for: a key of a model, or a part of an optimizer's state."""

import collections
import dataclasses
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import flax.linen as linen
import jax
import numpy as np

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn import BUFFER_KIND, Unit, as_model, naming

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_AUTOMATIC = re.compile(r"([^.]+)_(\d{1,9})(\.[wb]_\d+|)")
_FAMILIES = {
    "fc": "linear",
    "prelu": "p_re_lu",
    "depthwise_conv2d": "conv2d",
    "sync_batch_norm": "batch_norm",
    "generated_tensor": BUFFER_KIND,
    **{f"{norm}{n}d": norm for norm in ("batch_norm", "instance_norm") for n in (1, 2, 3)},
}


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


class _Side(NamedTuple):
    """A saved layer or one of the model's, with the shape of its first array."""

    unit: Unit
    shape: tuple[int, ...]


def shape_of(value: PyTree) -> tuple[int, ...]:
    """The shape of an array, which linen may have boxed."""
    leaves = [value] if hasattr(value, "shape") else jax.tree.leaves(value)
    return tuple(np.shape(leaves[0])) if leaves else ()


def match(model: linen.Module, saved: Mapping[str, PyTree], rename: Rename = None) -> Match:
    """Matches by `rename`, then by structured key, then by automatic name."""
    layers, paddle, result = as_model(model).variables, naming(model), Match()
    declared = layers.params | layers.buffers
    targets = _renamed(saved, rename)
    upgrades = layers.upgrades(targets.values())
    targets = {name: upgrades.get(target, target) for name, target in targets.items()}
    claimed = {target for name, target in targets.items() if target != name}
    automatic: dict[tuple[str, int], Unit] = {}
    for name, target in targets.items():
        key = target if target in declared else paddle.spellings.get(target, target)
        if target == name and key in claimed:
            result.unexpected.append(name)
        elif key in declared:
            result.names.setdefault(key, []).append(name)
        elif (found := _AUTOMATIC.fullmatch(key)) and (found[3] or _is_buffer(found[1])):
            unit = automatic.setdefault((found[1], int(found[2])), Unit(found[1], {}))
            unit.keys[found[3]] = name
        elif key.rpartition(":")[2].startswith(layers.open_prefixes):
            result.names.setdefault(key, []).append(name)
        else:
            result.unexpected.append(name)

    theirs = [_side(automatic[place], saved) for place in sorted(automatic)]
    ours = [_side(u, declared) for u in paddle.units if set(u.keys.values()) - result.names.keys()]
    left = dict.fromkeys(name for side in theirs for name in side.unit.keys.values())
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
    return _FAMILIES.get(kind, kind) == BUFFER_KIND


def _side(unit: Unit, arrays: Mapping[str, PyTree]) -> _Side:
    return _Side(unit, shape_of(arrays[unit.keys.get(".w_0") or min(unit.keys.values())]))


def _grouped(
    theirs: list[_Side], ours: list[_Side], by: Callable[[_Side], Hashable]
) -> Iterable[tuple[list[_Side], list[_Side]]]:
    groups: dict[Hashable, tuple[list[_Side], list[_Side]]] = collections.defaultdict(
        lambda: ([], [])
    )
    for position, sides in enumerate((theirs, ours)):
        for side in sides:
            groups[by(side)][position].append(side)
    return groups.values()


def _in_step(theirs: list[_Side], ours: list[_Side]) -> bool:
    """Whether one counter numbered all of `theirs`, and `ours` has a layer for each."""
    return len(theirs) == len(ours) and len({side.unit.kind for side in theirs}) == 1


def _pairs(
    theirs: list[_Side], ours: list[_Side], ambiguities: list[str]
) -> Iterator[tuple[_Side, _Side]]:
    """Pairs by order within a family; where that fails, within a kind; then within a shape."""
    for saved, own in _grouped(theirs, ours, lambda s: _FAMILIES.get(s.unit.kind, s.unit.kind)):
        if _in_step(saved, own):
            yield from zip(saved, own, strict=True)
            continue
        rest: tuple[list[_Side], list[_Side]] = ([], [])
        for left, right in _grouped(saved, own, lambda side: side.unit.kind):
            if _in_step(left, right):
                yield from zip(left, right, strict=True)
            else:
                rest[0].extend(left)
                rest[1].extend(right)
        for left, right in _grouped(*rest, lambda side: side.shape):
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
    rf"|mean_grad|_avg_squared_grad|_avg_squared_update|squared|linear|{MASTER})_(\d{{1,9}})"
)
_PARAMETER = re.compile(r".+_\d+\.[wb]_\d+(_deepcopy_\d+)*")
_BOOKKEEPING = re.compile(
    r"learning_rate_\d+|@LR_DECAY_COUNTER@|LR_Scheduler|global_step|master_weights"
    r"|StructuredToParameterName@@"
)


class Slot(NamedTuple):
    """One array of an optimizer, such as the "moment1" of the parameter `owner`.

    `serial` is 1 for a second optimizer on the same parameter.
    """

    owner: str
    kind: str
    serial: int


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
    return Slot(owner, found[2], int(found[3])) if owner else None


def weights_in(state: Mapping[str, PyTree], keep: Container[str] = ()) -> dict[str, PyTree]:
    """`state` without slots, learning rates and step counters, except for the names in `keep`."""
    return {
        name: value
        for name, value in state.items()
        if name in keep or not (as_slot(name, state) or _BOOKKEEPING.fullmatch(str(name)))
    }
