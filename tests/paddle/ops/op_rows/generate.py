"""Export the rows with a real Paddle, and store them with its outputs and gradients.

    .venv-paddle18/bin/python tests/paddle/ops/op_rows/generate.py [TOPIC [ROW ...]]   # and 26, 33

A topic is a file `TOPIC_rows.py` with `ROWS` for Paddle 2 and 3, or `TOPIC_fluid_rows.py` for 1.8.
Without one, or with "", it is `rows.py` or `fluid_rows.py`. If rows are named, the others are kept
as the archive has them.

Paddle 3.0.0, installed by hand, writes the few rows whose answers have changed since.
Each release writes the topic's archive beside this file, with a folder for each row: the program,
its weights and `expected.npz`. Gradients are those of the sum of `y * cos(arange(y.size))` over the
float outputs `y`, where a complex output counts as its `as_real`. Those of 2.6 are left out of the
rows that 3.3 exports too, as the two share their entries.
"""

# ruff: noqa: B905  (Python 3.7 has no strict zip)
import argparse
import importlib
import io
import os
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path

import numpy as np
import paddle
from row import real

MAJOR, MINOR = map(int, paddle.__version__.split(".")[:2])
parser = argparse.ArgumentParser()
parser.add_argument("topic", nargs="?")
parser.add_argument("rows", nargs="*")
parser.add_argument("--seed", type=int, default=0, help="of the inputs and weights")
parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="for the archive")
# A test's own generator may import this one, and have arguments of its own.
OPTIONS = parser.parse_args(None if __name__ == "__main__" else [])
TOPIC, CHOSEN = [OPTIONS.topic] if OPTIONS.topic else [], OPTIONS.rows
ARCHIVE = OPTIONS.folder.resolve() / ".".join([f"v{MAJOR}{MINOR}", *TOPIC, "tar.xz"])


def flat(results):
    nested = isinstance(results, (list, tuple))
    return [leaf for item in results for leaf in flat(item)] if nested else [results]


def weighting(shape):
    return np.array(np.cos(np.arange(np.prod(shape))), "float32").reshape(shape)


def random_weight(name, shape, random):
    low = 0.5 if name.endswith(".w_2") and "norm" in name else -1.0  # a variance is positive
    return real(*shape, low=low, high=1.0).draw(random)


def numbered(kind, arrays):
    return {f"{kind}/{index}": array for index, array in enumerate(arrays)}


def record_fluid(row, inputs, random):
    from paddle import fluid

    main, startup, executor = fluid.Program(), fluid.Program(), fluid.Executor(fluid.CPUPlace())
    feed = {f"x{index}": x for index, x in enumerate(inputs)}
    with fluid.unique_name.guard(), fluid.program_guard(main, startup):
        xs = [
            fluid.data(n, spec.declared, x.dtype) for (n, x), spec in zip(feed.items(), row.inputs)
        ]
        for x, value in zip(xs, inputs):
            x.stop_gradient = value.dtype != "float32"
        ys = flat(row.function(*xs))
        executor.run(startup)
        for weight in main.all_parameters():
            value = random_weight(weight.name, weight.shape, random)
            fluid.global_scope().find_var(weight.name).get_tensor().set(value, fluid.CPUPlace())
        outputs = executor.run(main, feed, ys)
        fluid.io.save_inference_model(
            ".", list(feed), ys, executor, main.clone(), None, "__params__"
        )
        seen = numbered("output", outputs)
        if row.grad:
            terms = [
                fluid.layers.reduce_sum(y * fluid.layers.assign(weighting(value.shape)))
                for y, value in zip(ys, outputs)
                if value.dtype == "float32"
            ]
            fluid.backward.append_backward(fluid.layers.sums(terms))
            names = [v.name for v in xs + main.all_parameters()]
            names = [name for name in names if main.global_block().has_var(name + "@GRAD")]
            grads = executor.run(main, feed, [name + "@GRAD" for name in names])
            seen.update(zip(["grad/" + name for name in names], grads))
    return seen


def as_layer(row):
    class Net(paddle.nn.Layer):
        def forward(self, xs):
            return self.call(xs)

    net = Net()
    net.call = paddle.jit.not_to_static(lambda xs: flat(row.function(*net.parts, *xs)))
    with paddle.utils.unique_name.guard():
        net.parts = paddle.nn.LayerList(row.layers())
    return net


def record(row, inputs, random):
    def run(prefix):
        for weight in net.parameters():
            weight.clear_gradient(False)
        xs = [paddle.to_tensor(x, stop_gradient=x.dtype.char not in "fF") for x in inputs]
        ys = net(xs)
        seen = numbered(prefix + "output", [y.numpy() for y in ys])
        if row.grad and row.until == MAJOR:
            floats = [paddle.as_real(y) if y.dtype == paddle.complex64 else y for y in ys]
            floats = [y for y in floats if y.dtype == paddle.float32]
            sum((y * paddle.to_tensor(weighting(y.shape))).sum() for y in floats).backward()
            named = {f"x{index}": x for index, x in enumerate(xs)}
            named.update((weight.name, weight) for weight in net.parameters())
            for name, value in named.items():
                if value.grad is not None:
                    seen[f"{prefix}grad/{name}"] = value.grad.numpy()
        return seen

    net = as_layer(row)
    weights = {w: random_weight(w.name, w.shape, random) for w in net.parameters()}

    def reset():
        net.eval()
        for weight, value in weights.items():
            weight.set_value(value)

    reset()
    for layer in net.sublayers():
        # These have no gradient in eval mode, and without dropout the same output in both.
        layer.training = isinstance(layer, paddle.nn.layer.rnn.RNNBase)
    seen = run("")
    if row.train:
        net.train()
        seen.update(run("train_"))
        seen.update(("train_state/" + w.name, w.numpy()) for w in weights if w.stop_gradient)
    reset()
    specs = [
        paddle.static.InputSpec(spec.declared, inputs[index].dtype, f"x{index}")
        for index, spec in enumerate(row.inputs)
    ]
    paddle.jit.save(paddle.jit.to_static(net, [specs], full_graph=True), "model")
    return seen


def without_call_stacks(data):
    """They hold the paths of the machine that exported the program."""
    if MAJOR == 1:
        from paddle.fluid.proto import framework_pb2
    else:
        from paddle.base.proto import framework_pb2
    program = framework_pb2.ProgramDesc.FromString(data)
    for op in (op for block in program.blocks for op in block.ops):
        for attribute in [a for a in op.attrs if a.name == "op_callstack"]:
            op.attrs.remove(attribute)
    return program.SerializeToString()


def files_of(row):
    random = np.random.RandomState(OPTIONS.seed)
    inputs = [spec.draw(random) for spec in row.inputs]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        seen = (record_fluid if MAJOR == 1 else record)(row, inputs, random)
        if row.dynamic:
            seen["dynamic"] = True
        np.savez("expected.npz", **numbered("input", inputs), **seen)
        files = {p.name: p.read_bytes() for p in sorted(Path().iterdir()) if p.suffix != ".info"}
        os.chdir(ARCHIVE.parent)
    for name in files.keys() & {"__model__", "model.pdmodel"}:
        files[name] = without_call_stacks(files[name])
    return files


def stored_files():
    if not (CHOSEN and ARCHIVE.exists()):
        return {}
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def main():
    rows = importlib.import_module("_".join([*TOPIC, "fluid_rows" if MAJOR == 1 else "rows"])).ROWS
    stored, files, failed = stored_files(), {}, []
    for name, row in rows.items():
        if CHOSEN and name not in CHOSEN:
            files.update(item for item in stored.items() if item[0].startswith(name + "/"))
        elif row.changed if (MAJOR, MINOR) == (3, 0) else row.since <= MAJOR <= row.until:
            print(name, flush=True)
            try:
                files.update((f"{name}/{file}", data) for file, data in files_of(row).items())
            except Exception:
                traceback.print_exc()
                os.chdir(ARCHIVE.parent)
                if MAJOR > 1:
                    paddle.disable_static()
                failed.append(name)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    if failed:
        sys.exit("Paddle failed on these rows, which the archive now lacks: " + " ".join(failed))


if __name__ == "__main__":
    main()
