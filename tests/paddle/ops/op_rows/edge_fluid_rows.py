"""The first versions of ops, and attributes that have been renamed since 1.8."""

from paddle.fluid import layers as L
from paddle.fluid.layer_helper import LayerHelper
from row import Row, real

M, IMAGE = real(2, 3), real(1, 2, 2, 3)


def raw(kind, x, **attributes):
    """An op that no function of 1.8 writes, but that older files hold."""
    helper = LayerHelper(kind)
    y = helper.create_variable_for_type_inference("float32")
    helper.append_op(type=kind, inputs={"X": x}, outputs={"Out": y}, attrs=attributes)
    return y


ROWS = {
    "dims": Row(lambda x: [L.flip(x, [0, -1]), L.roll(x, [1], [1]), L.roll(x, 2)], M, grad=False),
    "first_bicubic": Row(
        lambda x: raw("bicubic_interp", x, out_h=3, out_w=5, interp_method="bicubic"), IMAGE
    ),
    "pad_like": Row(lambda x, y: L.pad_constant_like(x, y, 2.0), real(3, 3), real(2, 1)),
    "same_rank": Row(lambda x, y: L.elementwise_add(x, y, 0), real(2, 3, 2), real(2, 1, 2)),
    "large_window": Row(
        lambda x: [L.pool2d(x, 4, kind, 3, exclusive=False) for kind in ("max", "avg")], IMAGE
    ),
}
