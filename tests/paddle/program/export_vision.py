"""Run by a Python that has Paddle: exports the named `paddle.vision.models` into a folder."""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

SHAPES = {
    "LeNet": (1, 28, 28),
    "alexnet": (3, 224, 224),
    "googlenet": (3, 224, 224),
    "inception_v3": (3, 139, 139),
}


def make_lively(net, images):
    """Untrained weights let the signal die out, and would hide a wrong op in the first layers."""
    for layer in net.sublayers():
        if isinstance(layer, nn.Conv2D | nn.Linear):
            nn.initializer.KaimingUniform()(layer.weight)
        elif hasattr(layer, "_variance"):
            layer._momentum = 0.0  # so that one batch sets the statistics
            nn.initializer.Uniform(0.5, 1.0)(layer.weight)
            nn.initializer.Uniform(0.0, 0.5)(layer.bias)
    net(images)
    net.eval()


folder = Path(sys.argv[1])
paddle.seed(0)
for name in sys.argv[2:]:
    net, shape = getattr(paddle.vision.models, name)(), SHAPES.get(name, (3, 64, 64))
    images = paddle.randn([4, *shape]) * paddle.linspace(0.5, 1.5, 4).reshape([4, 1, 1, 1])
    with paddle.no_grad():
        make_lively(net, images)
        ys = net(images[1:3])
    ys = ys if isinstance(ys, list | tuple) else [ys]
    np.savez(folder / f"{name}.npz", x=images[1:3].numpy(), ys=[y.numpy() for y in ys])
    spec = [paddle.static.InputSpec([None, *shape], "float32")]
    paddle.jit.save(paddle.jit.to_static(net, spec, full_graph=True), str(folder / name))
