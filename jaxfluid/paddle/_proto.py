"""The parts of Paddle's protobuf schema that we read, declared to the protobuf runtime."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# The field that holds an attribute's value, by the attribute's type.
ATTRIBUTE_FIELDS = [
    (3, "int", "int32"),
    (4, "float", "float"),
    (5, "string", "bytes"),
    (6, "ints", "*int32"),
    (7, "floats", "*float"),
    (8, "strings", "*bytes"),
    (10, "bool", "bool"),
    (11, "bools", "*bool"),
    (12, "block", "int32"),
    (13, "long", "int64"),
    (14, "blocks", "*int32"),
    (15, "longs", "*int64"),
    (16, "doubles", "*double"),
    (17, "variable", "bytes"),
    (18, "variables", "*bytes"),
    (19, "double", "double"),
    (20, "scalar", "Scalar"),
    (21, "scalars", "*Scalar"),
]
# message: (field number, name, type), where "*" marks a repeated field. Others are skipped.
_SCHEMA = {
    "TensorDesc": [(1, "dtype", "int32"), (2, "dims", "*int64")],
    "DenseDesc": [(1, "tensor", "TensorDesc"), (2, "lod_level", "int32")],
    "VarType": [
        (1, "kind", "int32"),
        (2, "selected_rows", "TensorDesc"),
        (3, "dense", "DenseDesc"),
    ],
    "VarDesc": [(1, "name", "bytes"), (2, "type", "VarType"), (3, "persistable", "bool")],
    "Slot": [(1, "name", "bytes"), (2, "variables", "*bytes")],
    "Complex": [(1, "real", "double"), (2, "imag", "double")],
    "Scalar": [
        (1, "type", "int32"),
        (2, "bool", "bool"),
        (3, "integer", "int64"),
        (4, "double", "double"),
        (5, "complex", "Complex"),
    ],
    "Attribute": [(1, "name", "bytes"), (2, "type", "int32"), *ATTRIBUTE_FIELDS],
    "OpDesc": [
        (1, "inputs", "*Slot"),
        (2, "outputs", "*Slot"),
        (3, "type", "bytes"),
        (4, "attributes", "*Attribute"),
    ],
    "BlockDesc": [
        (1, "idx", "int32"),
        (2, "parent_idx", "int32"),
        (3, "vars", "*VarDesc"),
        (4, "ops", "*OpDesc"),
    ],
    "Version": [(1, "number", "int64")],
    "ProgramDesc": [
        (1, "blocks", "*BlockDesc"),
        (4, "version", "Version"),
        (5, "op_versions", "bytes"),
    ],
}
DENSE_KIND, ARRAY_KIND = 7, 13

DTYPES: dict[int, np.dtype] = {
    code: np.dtype(kind)
    for code, kind in {
        0: np.bool_,
        1: np.int16,
        2: np.int32,
        3: np.int64,
        4: np.float16,
        5: np.float32,
        6: np.float64,
        20: np.uint8,
        21: np.int8,
        22: jnp.bfloat16,
        23: np.complex64,
        24: np.complex128,
        32: jnp.float8_e4m3fn,
        33: jnp.float8_e5m2,
    }.items()
}


def _messages() -> dict[str, Any]:
    Field: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, field_name, declared in fields:
            kind = declared.lstrip("*")
            label = Field.LABEL_OPTIONAL if kind == declared else Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # our own, so that it cannot clash with Paddle's
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _SCHEMA}


_MESSAGES = _messages()
TensorDesc, ProgramDesc = _MESSAGES["TensorDesc"], _MESSAGES["ProgramDesc"]
