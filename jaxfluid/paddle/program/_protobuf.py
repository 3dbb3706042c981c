"""The programs of Paddle 1.x and 2.x."""

import collections
from collections.abc import Mapping
from typing import Any

from jaxfluid.paddle._graph import DTYPE_ATTRIBUTES, Block, Declared, Graph, Op, names
from jaxfluid.paddle._proto import ARRAY_KIND, ATTRIBUTE_FIELDS, DENSE_KIND, DTYPES

_FIELDS = {code: name for code, (_, name, _) in enumerate(ATTRIBUTE_FIELDS)}
_CONDITIONALS = ("conditional_block", "conditional_block_infer")
_TYPED_VALUES = [f"{kind}_values" for kind in ("bool", "int32", "int64", "fp16", "fp32", "fp64")]


def stored(program: Any) -> dict[str, Declared]:
    return {
        var.name.decode(): _declared(var.type)
        for var in program.blocks[0].vars
        if var.persistable and var.type.kind == DENSE_KIND
    }


def parse(program: Any) -> Graph:
    blocks = dict(enumerate(program.blocks))
    variables = {v.name.decode(): _declared(v.type) for b in program.blocks[::-1] for v in b.vars}
    counts = collections.Counter(op.type.decode() for b in program.blocks for op in b.ops)
    arrays = {name for name, declared in variables.items() if declared.kind == "array"}
    ops = _block(blocks, 0, arrays).ops
    feeds, fetches = (
        sorted((op for op in ops if op.type == kind), key=lambda op: op.attributes["col"])
        for kind in ("feed", "fetch")
    )
    block = Block(tuple(op for op in ops if op.type not in ("feed", "fetch")))
    inputs = tuple(op.outputs["Out"][0] for op in feeds)
    return Graph(
        pir=False,
        release=_release(program),
        block=block,
        variables=variables,
        feeds=inputs if feeds or fetches else _unset(block, program),
        fetches=tuple((op.inputs["X"][0],) * 2 for op in fetches),
        stored=tuple(sorted(stored(program))),
        op_counts={name: n for name, n in counts.items() if name not in ("feed", "fetch")},
    )


def _unset(block: Block, program: Any) -> tuple[str, ...]:
    """The inputs of a training program, which has no feed ops: what it reads and never sets."""
    read = dict.fromkeys(name for op in block.walk() for name in names(op.inputs))
    written = {name for op in block.walk() for name in names(op.outputs)}
    variables = program.blocks[0].vars
    dense = {v.name.decode() for v in variables if v.type.kind == DENSE_KIND and not v.persistable}
    return tuple(name for name in read if name in dense - written)


def _release(program: Any) -> tuple[int, int]:
    if number := program.version.number:
        return number // 10**6, number // 10**3 % 10**3
    # Builds from source, and releases before 1.6, write none. Only 2.x has the ops' versions.
    return (2, 6) if program.HasField("op_versions") else (1, 8)


def _declared(kind: Any) -> Declared:
    if kind.kind != DENSE_KIND:
        return Declared(kind="array" if kind.kind == ARRAY_KIND else "other")
    tensor = kind.dense.tensor
    return Declared(DTYPES.get(tensor.dtype), tuple(tensor.dims), packed=kind.dense.lod_level > 0)


def _block(unread: dict[int, Any], index: int, arrays: set[str]) -> Block:
    """A block leaves `unread`, so that a damaged file cannot make one part of itself."""
    return Block(tuple(_op(desc, unread, arrays) for desc in unread.pop(index).ops))


def _op(desc: Any, unread: dict[int, Any], arrays: set[str]) -> Op:
    kind, inputs, outputs = desc.type.decode(), _slots(desc.inputs), _slots(desc.outputs)
    attributes: dict[str, Any] = {}
    for attribute in desc.attributes:
        name, field = attribute.name.decode(), _FIELDS[attribute.type]
        if name == "op_callstack":
            continue
        value = _plain(getattr(attribute, field))
        if field in ("variable", "variables"):  # an attribute that is given as a tensor
            inputs[name] = tuple(value) if field == "variables" else (value,)
        elif name in DTYPE_ATTRIBUTES and isinstance(value, int):
            attributes[name] = DTYPES.get(value)
        else:
            attributes[name] = value
    if kind == "while":
        body = _block(unread, attributes["sub_block"], arrays)
        return Op("while", {"Condition": inputs["Condition"][:1]}, {}, {}, (body,))
    if kind == "recurrent":
        body = _block(unread, attributes["sub_block"], arrays)
        return Op(kind, inputs, outputs, attributes, (body,))
    if kind in _CONDITIONALS and _has_scalar_condition(inputs, attributes):
        body = _block(unread, attributes["sub_block"], arrays)
        return Op("if", {"Condition": inputs["Cond"]}, {}, {}, (body, Block(())))
    if kind in ("assign_value", "set_value"):  # old files have a list for each dtype, and fill one
        lists = [attributes.pop(name, None) for name in ("values", *_TYPED_VALUES)]
        attributes["values"] = next(filter(None, lists), [])
    if kind == "hierarchical_sigmoid":  # which names its weight as an output, but leaves it alone
        outputs.pop("W_Out", None)
    if kind == "moving_average_abs_max_scale" and "InAccum" not in inputs:  # likewise
        outputs.pop("OutScale", None)
    if kind == "write_to_array":  # which keeps the rest of its output
        inputs["Array"] = outputs["Out"]
    if kind == "slice" and arrays.intersection(inputs["Input"]):
        kind = "builtin.slice_array"
    return Op(kind, inputs, outputs, attributes)


def _has_scalar_condition(inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> bool:
    return bool(attributes.get("is_scalar_condition")) and len(inputs["Cond"]) == 1


def _slots(slots: Any) -> dict[str, tuple[str, ...]]:
    return {
        slot.name.decode(): tuple(name.decode() for name in slot.variables)
        for slot in slots
        if slot.variables
    }


def _plain(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not hasattr(value, "complex"):
        return [_plain(item) for item in value]
    number = complex(value.complex.real, value.complex.imag)
    return {1: value.bool, 2: value.integer, 3: value.double, 4: number}[value.type]
