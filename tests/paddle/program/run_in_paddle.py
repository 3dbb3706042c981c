"""Runs the export in a folder with Paddle, from its `in.npz` to its `out.npz`."""

import sys
from pathlib import Path

import numpy as np
import paddle

folder = Path(sys.argv[1])
if paddle.__version__.startswith("1."):
    combined = "__params__" if (folder / "__params__").exists() else None
    executor = paddle.fluid.Executor(paddle.fluid.CPUPlace())
    loaded = paddle.fluid.io.load_inference_model(str(folder), executor, None, combined)
else:
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    loaded = paddle.static.load_inference_model(str(folder / "model"), executor)
program, _, fetches = loaded
np.savez(folder / "out.npz", *executor.run(program, dict(np.load(folder / "in.npz")), fetches))
