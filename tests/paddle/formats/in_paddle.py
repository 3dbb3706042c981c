"""Run by a Python that has Paddle: loads what jaxfluid wrote in a folder, and saves what it saw."""

import os
import sys
from pathlib import Path

import numpy as np
import paddle

FLUID = paddle.__version__.startswith("1.")
os.chdir(sys.argv[1])
x, seen = np.load("x.npy"), {}

if FLUID:
    from paddle import fluid

    nn, tensor = fluid.dygraph, fluid.dygraph.to_variable
    fluid.enable_dygraph()

    def load(name):
        return nn.load_dygraph(name)[0]
else:
    nn, tensor = paddle.nn, paddle.to_tensor

    def load(name):
        return paddle.load(name + ".pdparams")


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2D(2, 3, 3), nn.BatchNorm(3), nn.Linear(12, 4)

    def forward(self, x):
        reshape = fluid.layers.reshape if FLUID else paddle.reshape
        return self.fc(reshape(self.norm(self.conv(x)), [-1, 12]))


for name in ("net", "protocol4"):
    net = Net()
    (net.set_dict if FLUID else net.set_state_dict)(load(name))
    net.eval()
    seen[name] = net(tensor(x)).numpy()

for key, value in load("kinds").items():
    seen["pickle/" + key] = value if FLUID else value.numpy()
    if key == "bfloat16" and not FLUID:
        assert value.dtype == paddle.bfloat16

if FLUID:
    fluid.disable_dygraph()
    for name, where in (("folder", ("weights",)), ("combined", (".", None, "net.pdiparams"))):
        program = fluid.Program()
        with fluid.unique_name.guard(), fluid.program_guard(program, fluid.Program()):
            y = Net()(fluid.data("x", x.shape))
        with fluid.scope_guard(fluid.Scope()):
            executor = fluid.Executor(fluid.CPUPlace())
            fluid.io.load_persistables(executor, where[0], program, *where[2:])
            (seen[name],) = executor.run(program.clone(for_test=True), {"x": x}, [y])
else:
    with paddle.utils.unique_name.guard():
        net = Net()
    net.set_state_dict(paddle.load("weights"), use_structured_name=False)
    net.eval()
    seen["folder"] = net(tensor(x)).numpy()
    for path in Path("kinds").iterdir():
        seen["file/" + path.name] = np.array(paddle.load(str(path)))

np.savez("seen.npz", **seen)
