"""Draws the cases of one topic, and has a real Paddle export and run each.

    .venv-paddle33/bin/python generate.py FOLDER TOPIC SEED DRAWS [PATTERN]

The cases are in `TOPIC_cases.py`, and `PATTERN` chooses among their names. Each draw leaves a
folder with its program and `expected.npz`, laid out as for a row of `op_rows`.
"""

# ruff: noqa: B905  (Python 3.9 has no strict zip)
import contextlib
import importlib
import os
import re
import shutil
import signal
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import paddle
from draw import CASES, Draw
from paddle.base.data_feeder import convert_dtype

ATTEMPTS, CRASHES = 30, 4
STEP = 2e-3  # of the finite difference


def flat(results):
    nested = isinstance(results, (list, tuple))
    return [leaf for item in results for leaf in flat(item)] if nested else [results]


def is_moving(array):
    return array.dtype.char in "fdF"


def run_eagerly(case, seed, nudges=None):
    def make(name, array, declared):
        array = np.array(array + (nudges or {}).get(name, 0), array.dtype)
        return paddle.to_tensor(array, stop_gradient=not is_moving(array))

    draw = Draw(seed, make)
    return draw, flat(case(draw))


def export_and_run(case, seed):
    def make(name, array, declared):
        x = paddle.static.data(name, declared, array.dtype.name)
        x.stop_gradient = not is_moving(array)
        return x

    paddle.enable_static()
    try:
        program, draw = paddle.static.Program(), Draw(seed, make)
        with paddle.static.program_guard(program, paddle.static.Program()):
            ys = flat(case(draw))
        executor = paddle.static.Executor(paddle.CPUPlace())
        feeds = [x for x, _ in draw.inputs]
        paddle.static.save_inference_model("./model", feeds, ys, executor, program=program)
        program, names, fetches = paddle.static.load_inference_model("./model", executor)
        feed = {name: draw.inputs[int(name[1:])][1] for name in names}
        outputs = list(map(np.array, executor.run(program, feed, fetches, return_numpy=False)))
        if draw.may_be_empty:  # its short cuts for these often forget the dtype
            assert [y.dtype.name for y in outputs] == [convert_dtype(y.dtype) for y in fetches]
        return outputs
    finally:
        paddle.disable_static()


def weighted_sum(ys):
    """The loss of `op_rows`, in float64."""
    parts = [paddle.as_real(y) if y.is_complex() else y for y in ys if is_moving(y.numpy())]
    weights = [np.cos(np.arange(y.numpy().size, dtype=float)).reshape(y.shape) for y in parts]
    return sum((y.astype("float64") * paddle.to_tensor(w)).sum() for y, w in zip(parts, weights))


def gradients(case, seed):
    """Paddle's gradients and, as some of those are wrong, a finite difference for each."""
    draw, ys = run_eagerly(case, seed)
    weighted_sum(ys).backward()
    seen, random = {}, np.random.RandomState(0)
    for index, (x, array) in enumerate(draw.inputs):
        if x.grad is not None and array.size and x.grad.shape == x.shape:
            name, way = f"x{index}", random.uniform(-1, 1, array.shape)
            ahead, behind = (
                float(weighted_sum(run_eagerly(case, seed, {name: step * way})[1]))
                for step in (STEP, -STEP)
            )
            seen[f"grad/{name}"], seen[f"way/{name}"] = x.grad.numpy(), way
            seen[f"slope/{name}"] = (ahead - behind) / (2 * STEP)
    return seen


def record(case, has_gradient, seed):
    draw, ys = run_eagerly(case, seed)
    outputs = export_and_run(case, seed)
    for y, output in zip(ys, outputs):  # where Paddle disagrees with itself, there is no answer
        np.testing.assert_allclose(y.numpy(), output, 1e-3, 1e-4)
    seen = {f"input/{index}": array for index, (_, array) in enumerate(draw.inputs)}
    seen.update((f"output/{index}", output) for index, output in enumerate(outputs))
    np.savez("expected.npz", **seen, call=" ".join(draw.calls))
    # The gradients of 2.6 are left out, as for the rows.
    if has_gradient and paddle.__version__ >= "3" and not draw.may_be_empty:
        with contextlib.suppress(Exception):  # Paddle has none
            np.savez("gradients.npz", **gradients(case, seed))


def record_first_accepted(folder, name, seed):
    """Each try is in a process of its own, as Paddle crashes on some of what it should refuse."""
    for crash in range(CRASHES):
        folder.mkdir()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            os.chdir(folder)
            report = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)  # Paddle and its BLAS print their own errors
            for attempt in range(ATTEMPTS):
                try:
                    record(*CASES[name], [*seed, crash, attempt])
                    break
                except Exception as error:
                    reason = " ".join(str(error).split())[-200:]
            else:
                print(f"Paddle refused each try of {name}: {reason}", file=report, flush=True)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        if (folder / "expected.npz").exists():
            return
        shutil.rmtree(folder)
        if status == 0:
            return


def main(folder, topic, seed, draws, pattern=""):
    warnings.simplefilter("ignore")
    # What Paddle sets up on first use is then inherited by each process.
    folder = Path(folder).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(lambda d: d.tensor([2]) * 2, True, 0)
        os.chdir(folder)
    importlib.import_module(f"{topic}_cases")
    for name in filter(re.compile(pattern).search, CASES):
        for index in range(int(draws)):
            key = [int(seed), zlib.crc32(name.encode()), index]
            record_first_accepted(folder / f"{name}-{index}", name, key)


if __name__ == "__main__":
    main(*sys.argv[1:])
