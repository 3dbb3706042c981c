"""Matching one op to its entry of the table, and finding what of it the entry does not cover."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxfluid.paddle._graph import Declared, Op
from jaxfluid.paddle.ops import HARMLESS, TABLE, Entry

# What quantisation tools record on ordinary ops, for engines that have integer kernels.
_QUANTISERS_NOTE = re.compile(
    r"out_threshold|[A-Z]\w*\d_threshold|skip_quant|quantization_type|activation_bits|bit_length"
    r"|.+\.(min|max)"
)


@dataclasses.dataclass(frozen=True)
class Call:
    """An op with its entry.

    Attributes:
        tensors: from a positional parameter to its variable, or to a list of them.
        keywords: from a keyword that is given as tensors to their variables.
        attributes: the other keywords.
    """

    op: Op
    entry: Entry
    tensors: Mapping[str, str | list[str]]
    keywords: Mapping[str, tuple[str, ...]]
    attributes: Mapping[str, Any]

    def reads(self) -> list[str]:
        groups = (*self.tensors.values(), *self.keywords.values())
        return [name for group in groups for name in ([group] if isinstance(group, str) else group)]

    def must_know(self, output: Declared) -> Iterator[tuple[str, str]]:
        """Each keyword and variable of it whose value cannot be a traced one."""
        narrow = self.entry.traced_items
        for keyword, variables in self.keywords.items():
            traced = [keyword in self.entry.traced]
            if traced[0] and narrow is not None:
                traced = narrow(self.attributes, output)
            if len(traced) != len(variables):  # one tensor holds all the items
                traced = [all(traced)] * len(variables)
            yield from ((keyword, v) for v, may in zip(variables, traced, strict=True) if not may)

    def buffers(self) -> dict[str, int]:
        """From each variable that the op updates to the place of its new value in the results."""
        found = ((self.tensors.get(name), place) for name, place in self.entry.updates.items())
        return {name: place for name, place in found if isinstance(name, str)}


def bind(op: Op, pir: bool) -> Call | None:
    pir = pir and not op.type.startswith("builtin.")  # the parser gives those named slots
    entry = TABLE.get((pir, op.type)) or (
        TABLE.get((pir, op.type.removesuffix("_"))) if pir else None
    )
    if entry is None:
        return None
    tensors: dict[str, str | list[str]] = {}
    keywords: dict[str, tuple[str, ...]] = {}
    for slot, name in _parameters(op, entry).items():
        if entry.is_attribute(name):
            keywords.setdefault(name, op.inputs[slot])
        elif name != "_":
            tensors[name] = list(op.inputs[slot]) if slot in entry.lists else op.inputs[slot][0]
    given = {**entry.defaults, **_renamed(op, entry)}
    attributes = {k: v for k, v in given.items() if entry.is_attribute(k) and k not in keywords}
    return Call(op, entry, tensors, keywords, attributes)


def problems(call: Call, used: Collection[str]) -> Iterator[str]:
    """Everything about the op that its entry would pass over. `used` are the live variables."""
    op, entry, parameters = call.op, call.entry, _parameters(call.op, call.entry)
    for name, value in _renamed(op, entry).items():
        if name in entry.only:
            if name not in call.keywords and value not in list(entry.only[name]):
                yield f"{name}={_short(value)} is not supported, only {list(entry.only[name])}"
        elif not (entry.is_attribute(name) or _is_harmless(name) or name in entry.ignore):
            yield f"the attribute {name}={_short(value)} is not supported"
    for slot, variables in op.inputs.items():
        if slot not in parameters and slot not in entry.ignore:
            yield f"the input {slot} is not supported"
        elif len(variables) > 1 and isinstance(call.tensors.get(parameters.get(slot, "")), str):
            yield f"the input {slot} has several tensors"
    for slot, variables in op.outputs.items():
        if slot not in entry.outputs and any(name in used for name in variables):
            yield f"the output {slot} is not supported"
    given = {*call.tensors, *call.keywords, *call.attributes, "ctx", "xp"}
    required = (p for p in entry.parameters.values() if p.default is p.empty)
    missing = [p.name for p in required if p.name not in given and p.kind != p.VAR_KEYWORD]
    yield from (f"it lacks {name}" for name in missing)
    if entry.check is not None and not missing:
        optional = (p for p in entry.parameters.values() if p.default is not p.empty)
        defaults = {p.name: p.default for p in optional if entry.is_attribute(p.name)}
        known = {
            k: v for k, v in (defaults | dict(call.attributes)).items() if k not in call.keywords
        }
        try:
            yield from filter(None, [entry.check(known)])
        except (TypeError, ValueError, LookupError):
            yield "its attributes are malformed"


def _is_harmless(attribute: str) -> bool:
    return attribute in HARMLESS or _QUANTISERS_NOTE.fullmatch(attribute) is not None


def _parameters(op: Op, entry: Entry) -> dict[str, str]:
    """The parameter of each filled slot that the entry takes, the preferred slots first."""
    found = {slot: name for slot, name in entry.inputs.items() if slot in op.inputs}
    for slot in op.inputs:  # the parser makes a slot of an attribute that is a variable
        if slot not in found and entry.is_attribute(name := entry.rename.get(slot, slot)):
            found[slot] = name
    return found


def _renamed(op: Op, entry: Entry) -> dict[str, Any]:
    return {entry.rename.get(name, name): value for name, value in op.attributes.items()}


def _short(value: Any) -> str:
    text = repr(value)
    return text[:40] + "..." * (len(text) > 40)
