"""Record the programs of `packed_rows.py` with a real Paddle, with their outputs and gradients.

    .venv-paddle18/bin/python tests/paddle/ops/packed/generate.py   # and 26

The archives have the layout of those in `../op_rows`. In `expected.npz`, `lod/input/0/1` holds the
lengths of level 1 of input 0. Paddle 2.6 records outputs only, for the ops that it still has.
"""

# ruff: noqa: B905  (Python 3.7 has no strict zip)
import io
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import paddle

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.with_name("op_rows")))

from packed_rows import IS_FLUID, ROWS, fluid  # noqa: E402
from row import real  # noqa: E402


def without_call_stacks(data):
    """They hold the paths of the machine that exported the program."""
    program = fluid.proto.framework_pb2.ProgramDesc.FromString(data)
    for op in (op for block in program.blocks for op in block.ops):
        for attribute in [a for a in op.attrs if a.name == "op_callstack"]:
            op.attrs.remove(attribute)
    return program.SerializeToString()


def tensor(array, lod):
    made = fluid.core.LoDTensor()
    made.set(array, fluid.CPUPlace())
    made.set_recursive_sequence_lengths(lod)
    return made


def numbered(kind, tensors):
    seen = {}
    for index, value in enumerate(tensors):
        seen[f"{kind}/{index}"] = np.array(value)
        for depth, lengths in enumerate(value.recursive_sequence_lengths()):
            seen[f"lod/{kind}/{index}/{depth}"] = np.array(lengths, "int32")
    return seen


def gradients(run, main, xs, ys, outputs):
    """Of the sum of `y * cos(arange(y.size))` over the outputs that `differentiated` lists."""
    layers, terms, used = fluid.layers, [], []
    for index, (y, value) in enumerate(zip(ys, map(np.array, outputs))):
        if value.dtype == "float32" and not y.stop_gradient:
            weights = np.cos(np.arange(value.size)).astype("float32")
            terms.append(layers.reduce_sum(layers.reshape(y, [-1]) * layers.assign(weights)))
            used.append(index)
    fluid.backward.append_backward(layers.sums(terms))
    names = [v.name for v in xs + main.all_parameters()]
    names = [name for name in names if main.global_block().has_var(name + "@GRAD")]
    grads = run([name + "@GRAD" for name in names])
    return {"differentiated": used, **{"grad/" + n: np.array(g) for n, g in zip(names, grads)}}


def record(row):
    def run(fetches):
        return executor.run(main, feed, fetches, return_numpy=False)

    random = np.random.RandomState(0)
    main, startup, executor = fluid.Program(), fluid.Program(), fluid.Executor(fluid.CPUPlace())
    data = fluid.data if IS_FLUID else paddle.static.data
    xs, feed = [], {}
    with fluid.unique_name.guard(), fluid.program_guard(main, startup):
        for index, spec in enumerate(row.inputs):
            value, lod = spec.draw(random), getattr(spec, "lod", [])
            xs.append(data(f"x{index}", spec.declared, value.dtype, len(lod)))
            xs[-1].stop_gradient = value.dtype != "float32"
            feed[xs[-1].name] = tensor(value, lod)
        ys = row.function(*xs)
        executor.run(startup)
        for weight in main.all_parameters():
            value = real(*weight.shape, low=-1.0, high=1.0).draw(random)
            fluid.global_scope().find_var(weight.name).get_tensor().set(value, fluid.CPUPlace())
        outputs = run(ys)
        seen = {**numbered("input", feed.values()), **numbered("output", outputs)}
        if IS_FLUID:
            save = fluid.io.save_inference_model
            save(".", list(feed), ys, executor, main.clone(), None, "__params__")
        else:
            paddle.static.save_inference_model("./model", xs, ys, executor, program=main.clone())
        if IS_FLUID and row.grad:
            seen.update(gradients(run, main, xs, ys, outputs))
    return seen


def files_of(row):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        np.savez("expected.npz", **record(row))
        files = {path.name: path.read_bytes() for path in sorted(Path().iterdir())}
        os.chdir(HERE)
    for name in files.keys() & {"__model__", "model.pdmodel"}:
        files[name] = without_call_stacks(files[name])
    return files


def main():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz") as archive:
        for name, row in ROWS.items():
            print(name, flush=True)
            for file, data in files_of(row).items() if IS_FLUID or row.until > 1 else ():
                member = tarfile.TarInfo(f"{name}/{file}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    (HERE / ("v18.tar.xz" if IS_FLUID else "v26.tar.xz")).write_bytes(buffer.getvalue())


if __name__ == "__main__":
    main()
