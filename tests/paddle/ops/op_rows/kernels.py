"""Ways to put an op in a row when Paddle's public functions do not. Python 3.7 runs this too."""

import paddle

MAJOR = int(paddle.__version__.split(".")[0])
if MAJOR == 1:
    from paddle.fluid.layer_helper import LayerHelper
else:
    from paddle.base.layer_helper import LayerHelper


def appended(kind, inputs, outputs="Out", **attributes):
    """The outputs of a protobuf op. They are words such as `Out` or, if not float32, `Ids:int64`."""
    helper, made = LayerHelper(kind), {}
    for word in outputs.split():
        slot, _, dtype = word.partition(":")
        made[slot] = helper.create_variable_for_type_inference(dtype or "float32")
    helper.append_op(type=kind, inputs=inputs, outputs=made, attrs=attributes)
    return list(made.values())


def exported_as(kernel, equivalent):
    """For a kernel that the CPU wheel writes but cannot run: Paddle runs `equivalent` instead."""
    return lambda *xs: (equivalent if paddle.in_dynamic_mode() else kernel)(*xs)


def fixed(x):
    """`x` without a gradient, for an input of which Paddle has none."""
    x = x * 1
    x.stop_gradient = True
    return x
