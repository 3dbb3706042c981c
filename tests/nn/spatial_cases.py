"""The parity table of convolutions, pools, norms and resizing."""

import numpy as np

from tests.nn.parity import Case

LINE, IMAGE, VOLUME = (2, 2, 7), (1, 2, 5, 4), (1, 2, 3, 4, 3)
BATCH, LAST = (3, 2, 2, 2), (2, 4, 3, 2)
TIES = np.array([[[[1, 1, 0, 2], [1, 1, 2, 2], [0, 3, 4, 0], [3, 0, 4, 0]]]], np.float32)


def row(kind, x, *args, training=False, release="3.3.1", **kwargs):
    """A layer (capitalised) or a function, given `args` and `kwargs` and called on `x`."""

    def build(nn, F):
        if kind[0].isupper():
            return getattr(nn, kind)(*args, **kwargs)
        return lambda array: getattr(F, kind)(array, *args, **kwargs)

    words = [kind, *map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
    name = " ".join(words + ["train"] * training + ["fluid"] * (release == "1.8.5"))
    call = with_float_mask if kwargs.get("return_mask") else None
    return Case(name, build, x, call=call, training=training, release=release)


def with_float_mask(layer, x):
    y, mask = layer(x)
    return y, mask.astype("float32")


def fluid(kind, x, *args, **kwargs):
    return row(kind, x, *args, release="1.8.5", **kwargs)


REARRANGING = [
    (("Pad1D", [2, 1], "reflect"), (1, 2, 3)),
    (("Pad1D", 1, "circular", 0.0, "NLC"), (1, 3, 2)),
    (("Pad2D", [1, 0, 0, 2], "constant", 1.5), (1, 1, 2, 2)),
    (("Pad3D", [1, 0, 0, 1, 2, 0], "replicate"), (1, 1, 1, 2, 2)),
    (("ZeroPad1D", [0, 1]), (1, 1, 2)),
    (("ZeroPad2D", [1, 0, 0, 1], "NHWC"), (1, 2, 1, 2)),
    (("ZeroPad3D", 1), (1, 1, 1, 1, 1)),
    (("PixelShuffle", 2), (1, 8, 1, 2)),
    (("PixelUnshuffle", 2, "NHWC"), (1, 2, 4, 2)),
    (("Dropout2D", 0.3), (1, 2, 1, 1)),
    (("Dropout3D", 0.3), (1, 2, 1, 1, 1)),
]

CASES = [
    Case(
        "pads, shuffles and dropouts",
        lambda nn, F: nn.LayerList([getattr(nn, kind)(*args) for (kind, *args), _ in REARRANGING]),
        *(shape for _, shape in REARRANGING),
        call=lambda layers, *xs: [layers[i](x) for i, x in enumerate(xs)],
    ),
    Case(
        "SyncBatchNorm",
        lambda nn, F: nn.SyncBatchNorm(2, 0.8),
        (3, 2, 2),
        training=True,
        paddle=lambda nn, F: nn.BatchNorm1D(2, 0.8),  # its own has no kernel for a CPU
    ),
    row("Conv1D", LINE, 2, 3, 3, stride=2, padding=[1, 2], dilation=2),
    row("Conv2D", IMAGE, 2, 3, 3, padding=1),
    row("Conv2D", IMAGE, 2, 2, (2, 3), stride=2, padding="SAME", groups=2, bias_attr=False),
    row("Conv2D", LAST, 2, 1, 2, padding=[1, 0, 0, 2], data_format="NHWC"),
    row("Conv2D", IMAGE, 2, 1, 3, padding=2, padding_mode="reflect"),
    row("Conv3D", VOLUME, 2, 2, 2, stride=(1, 2, 1)),
    row("Conv1DTranspose", (1, 2, 4), 2, 3, 3, 2, 1, 1, dilation=2),
    row("Conv2DTranspose", (1, 4, 2, 2), 4, 2, (3, 2), stride=2, padding=(1, 0), groups=2),
    row("Conv2DTranspose", (1, 3, 2, 2), 2, 1, 3, stride=2, padding="SAME", data_format="NHWC"),
    row("Conv3DTranspose", (1, 2, 2, 2, 2), 2, 1, 2, stride=(2, 1, 1)),
    row("MaxPool1D", LINE, 3, 2, 1),
    row("MaxPool2D", TIES, 2),
    row("MaxPool2D", TIES, 2, 1),
    row("MaxPool2D", IMAGE, 3, 2, 1, return_mask=True),
    row("MaxPool2D", LAST, 2, ceil_mode=True, data_format="NHWC"),
    row("MaxPool3D", VOLUME, (1, 2, 3)),
    row("AvgPool1D", LINE, 3, 2, 1),
    row("AvgPool2D", IMAGE, 3, 2, 1, ceil_mode=True, exclusive=False),
    row("AvgPool2D", IMAGE, 2, padding="SAME", divisor_override=3),
    row("AvgPool3D", VOLUME, 2, ceil_mode=True),
    row("AdaptiveAvgPool1D", LINE, 3),
    row("AdaptiveAvgPool2D", LAST, (2, None), data_format="NHWC"),
    row("AdaptiveAvgPool3D", VOLUME, (1, 3, 4)),
    row("AdaptiveMaxPool1D", LINE, 4),
    row("AdaptiveMaxPool2D", TIES, (3, 2), return_mask=True),
    row("AdaptiveMaxPool3D", VOLUME, 2),
    row("BatchNorm1D", (4, 3), 3, momentum=0.8, training=True),
    row("BatchNorm2D", BATCH, 2),
    row("BatchNorm2D", LAST, 2, data_format="NHWC", training=True),
    row("BatchNorm2D", BATCH, 2, use_global_stats=True, training=True),
    row("BatchNorm3D", (2, 2, 2, 1, 2), 2, epsilon=0.1, training=True),
    row("LayerNorm", BATCH, [2, 2]),
    row("GroupNorm", (2, 4, 3), 2, 4),
    row("InstanceNorm2D", BATCH, 2),
    row("Flatten", BATCH),
    row("Upsample", (1, 1, 3, 4), scale_factor=1.7),
    row("Upsample", (1, 1, 3, 4), scale_factor=1.7, mode="bilinear"),
    row("Upsample", (1, 3, 4, 1), [5, 3], mode="bilinear", align_corners=True, data_format="NHWC"),
    row("Upsample", (1, 1, 3, 4), [5, 3], mode="bicubic"),
    row("Upsample", (1, 1, 4), [7], mode="linear", align_mode=1),
    row("Upsample", IMAGE, [1, 3], mode="bilinear"),
    row("Upsample", VOLUME, [2, 1, 4], mode="trilinear"),
    row("Upsample", IMAGE, [2, 3], mode="area"),
    row("pad", (1, 1, 2, 3), [1, 0, 0, 2], mode="circular"),
    row("pad", (1, 3, 2), [1, 2], mode="replicate", data_format="NLC"),
    row("pad", (2, 2), [1, 0, 0, 2], value=3.0),
    fluid("Conv2D", IMAGE, num_channels=2, num_filters=2, filter_size=3, groups=None, act="relu"),
    fluid(
        "Conv2DTranspose", (1, 2, 2, 2), 2, num_filters=1, filter_size=3, output_size=6, stride=2
    ),
    fluid("Pool2D", IMAGE, 2),
    fluid("Pool2D", IMAGE, 3, "avg", 2, 1, ceil_mode=True, exclusive=False),
    fluid("Pool2D", IMAGE, pool_type="avg", global_pooling=True),
    fluid("BatchNorm", BATCH, num_channels=2, act="relu", training=True),
    fluid("LayerNorm", (2, 4), 4, shift=False, act="tanh"),
    fluid("GroupNorm", (1, 4, 2, 2), channels=4, groups=2, param_attr=True, bias_attr=True),
    fluid("InstanceNorm", BATCH, num_channels=2),
]
