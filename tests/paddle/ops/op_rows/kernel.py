"""Ops that Paddle has, but for which it has no function that a program can be saved from."""

import paddle

MAJOR = int(paddle.__version__.split(".")[0])


def appended(kind, inputs, outputs, **attributes):
    """The results of a protobuf op. `outputs` leads from each slot to its dtype."""
    if MAJOR == 1:
        from paddle.fluid.layer_helper import LayerHelper
    else:
        from paddle.base.layer_helper import LayerHelper
    helper = LayerHelper(kind)
    made = {s: helper.create_variable_for_type_inference(dtype) for s, dtype in outputs.items()}
    helper.append_op(type=kind, inputs=inputs, outputs=made, attrs=attributes)
    return list(made.values())


def kernel(name, inputs, dtype="float32", kind=None, output="Out", **attributes):
    """The result of the kernel `name`, which is the op `kind` in a protobuf program."""
    if MAJOR > 2 or paddle.in_dynamic_mode():
        return getattr(paddle._C_ops, name)(*inputs.values(), *attributes.values())
    return appended(kind or name, inputs, {output: dtype}, **attributes)[0]
