"""Writes the whole-model fixtures with the Paddle that runs it: 1.8.5, 2.6.2 or 3.3.1.

Each folder has an export and `expected.npz`: inputs as `in/<feed>`, and under `eval/` and `train/`
the outputs (`out/<i>`), the gradients of `sum(sin(output))` (`grad/<feed or variable>`) and the
statistics afterwards (`after/<variable>`). A second set of inputs has the prefix `other/`.
"""

import shutil
from pathlib import Path

import numpy as np
import paddle

VERSION = "v" + "".join(paddle.__version__.split(".")[:2])
ROOT = Path(__file__).parent / VERSION
random = np.random.RandomState(0)


def normal(*shape):
    return random.normal(size=shape).astype("float32")


def strip_call_stacks(path):
    """They hold the paths of this machine."""
    if VERSION == "v18":
        from paddle.fluid.proto import framework_pb2
    else:
        from paddle.base.proto import framework_pb2
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for block in program.blocks:
        for op in block.ops:
            for attribute in op.attrs:
                if attribute.name == "op_callstack":
                    del attribute.strings[:]
    path.write_bytes(program.SerializeToString())


def write_fluid():
    from paddle import fluid
    from paddle.fluid import layers

    def convnet(training):
        x = fluid.data("image", [None, 2, None, None])
        y = layers.conv2d(x, 3, 3, padding=1)
        y = layers.batch_norm(y, act="relu", momentum=0.8, use_global_stats=not training)
        y = layers.pool2d(y, pool_type="avg", global_pooling=True)
        return [x], [layers.fc(y, 4, act="tanh")]

    def flow(_):
        x = fluid.data("x", [None, 3])
        y = layers.fc(x, 3)
        y = layers.cond(layers.reduce_mean(x) > 0, lambda: layers.tanh(y), lambda: y * y)
        return [x], [y]

    def loop(_):
        x, steps = fluid.data("x", [None, 3]), fluid.data("steps", [1], "int64")
        start = layers.fill_constant([1], "int64", 0)
        _, y = layers.while_loop(
            lambda i, y: i < steps,
            lambda i, y: [layers.increment(i), layers.tanh(y) + x],
            [start, layers.fc(x, 3)],
        )
        return [x, steps], [y]

    def packed(_):
        words = fluid.data("words", [None, 1], "int64", lod_level=1)
        return [words], [layers.sequence_pool(layers.embedding(words, [5, 2]), "sum")]

    def save(build, cases, modes=("eval",), gradients=True, **files):
        folder, found, weights = ROOT / build.__name__, {}, {}
        executor = fluid.Executor(fluid.CPUPlace())
        for mode in modes:
            main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
            with fluid.program_guard(main, startup), fluid.unique_name.guard():
                feeds, outputs = build(mode == "train")
                forward = main.clone(for_test=True)
                stored = [v.name for v in main.all_parameters()]
                wanted = {f"out/{i}": y.name for i, y in enumerate(outputs)}
                if gradients:
                    feeds[0].stop_gradient = False
                    loss = layers.reduce_sum(layers.sin(outputs[0]))
                    trained = [p.name for p, _ in fluid.backward.append_backward(loss)]
                    wanted.update({f"grad/{n}": f"{n}@GRAD" for n in [*trained, feeds[0].name]})
                    wanted.update({f"after/{n}": n for n in stored if n not in trained})
            with fluid.scope_guard(scope):
                executor.run(startup)
                for name in stored:
                    tensor = scope.find_var(name).get_tensor()
                    value = random.uniform(0.2, 1, tensor.shape()).astype("float32")
                    tensor.set(weights.setdefault(name, value), fluid.CPUPlace())
                if mode == "eval":
                    names = [feed.name for feed in feeds]
                    targets = [forward.global_block().var(y.name) for y in outputs]
                    fluid.io.save_inference_model(
                        str(folder), names, targets, executor, forward, **files
                    )
                    strip_call_stacks(folder / files.get("model_filename", "__model__"))
                for prefix, feed in cases.items():
                    values = executor.run(main, feed, list(wanted.values()))
                    found.update({f"{prefix}in/{name}": x for name, x in feed.items()})
                    found.update({f"{prefix}{mode}/{k}": values[i] for i, k in enumerate(wanted)})
        if found:
            np.savez(folder / "expected.npz", **found)
        return main

    main = save(convnet, {"": {"image": normal(3, 2, 4, 5)}}, ("eval", "train"))
    (ROOT / "training").write_bytes(main.desc.serialize_to_string())
    strip_call_stacks(ROOT / "training")
    x = np.abs(normal(2, 3))
    files = {"model_filename": "net", "params_filename": "weights"}
    save(flow, {"": {"x": x}, "other/": {"x": -x}}, **files)
    cases = {p: {"x": x, "steps": np.array([n], "int64")} for p, n in [("", 3), ("other/", 0)]}
    save(loop, cases, gradients=False)
    save(packed, {}, gradients=False)


def write_dygraph():
    from paddle import nn
    from paddle.static import InputSpec

    class Convnet(nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2D(2, 3, 3, padding=1), nn.BatchNorm2D(3, momentum=0.8)
            self.fc = nn.Linear(3, 4)

        def forward(self, image):
            y = paddle.nn.functional.relu(self.norm(self.conv(image)))
            size = paddle.shape(y)
            return self.fc(y.reshape([size[0], 3, size[2] * size[3]]).mean(-1))

    class Text(nn.Layer):
        """Two inputs and outputs, dropout, and variables that are not plain float32 weights."""

        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(7, 4), nn.LayerNorm(4)
            self.dropout = nn.Dropout(0.5)
            self.gain = self.create_parameter([], dtype="float64")
            self.register_buffer("order", paddle.to_tensor([2, 0, 1], "int64"))
            self.register_buffer("shift", paddle.to_tensor(normal(4)))

        def forward(self, ids, weight):
            rows = self.table(ids) * weight.unsqueeze(-1) + self.table(self.order) + self.shift
            y = self.norm(rows) * self.gain.astype("float32")
            return y.sum(1), self.dropout(y)

    class Flow(nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc, self.step = nn.Linear(3, 3), nn.Linear(3, 3)
            self.norm = nn.BatchNorm1D(3)

        def forward(self, x):
            if x.mean() > 0:  # noqa: SIM108 (Paddle converts only the statement)
                y = self.norm(self.fc(x))
            else:
                y = x * x
            count = paddle.zeros([], "float32")
            while count < x.abs().max():
                y = paddle.tanh(self.step(y)) + x
                count = count + 1
            return y

    class Steps(nn.Layer):
        """A list that grows in a loop over a free size, which becomes a tensor array."""

        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3, 3)

        def forward(self, x):
            y, found = x[0], []
            for i in range(paddle.shape(x)[0]):
                y = paddle.tanh(self.fc(y) + x[i])
                found.append(y)
            return paddle.stack(found), paddle.concat(found), found[1] * found[-1]

    class Jumps(nn.Layer):
        """Early returns, nested loops and branches, and a variable that is first set in a loop."""

        def forward(self, x):
            count = paddle.zeros([], "float32")
            while count < x.abs().max():
                total = paddle.zeros_like(x)
                for i in range(paddle.shape(x)[0]):
                    if total.sum() < 30:
                        total = total + x[i] * count
                y = total.cos()
                count = count + 1
            if x.sum() > 0:
                return y * 2
            return y - x

    class Growing(nn.Layer):
        def forward(self, x):
            found = []
            while x.sum() < 10:
                x = x + 1
                found.append(x)
            return paddle.concat(found), paddle.nonzero(x)

    def save(kind, specs, cases, modes=("eval",)):
        folder, found = ROOT / kind.__name__.lower(), {}
        with paddle.utils.unique_name.guard():
            net = kind()
        for value in net.parameters():
            dtype = value.numpy().dtype
            value.set_value(np.array(random.uniform(0.2, 1, value.shape), dtype))
        start = {key: value.numpy() for key, value in net.state_dict().items()}
        for prefix, feed in cases.items():
            found.update({f"{prefix}in/{spec.name}": feed[i] for i, spec in enumerate(specs)})
            for mode in modes:
                getattr(net, mode)()
                for value in net.parameters():
                    value.clear_gradient(False)
                inputs = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for x in feed]
                outputs = net(*inputs)
                outputs = outputs if isinstance(outputs, tuple) else (outputs,)
                sum(y.sin().sum() for y in outputs).backward()
                seen = {f"out/{i}": y for i, y in enumerate(outputs)}
                seen.update({f"grad/{s.name}": inputs[i].grad for i, s in enumerate(specs)})
                for v in net.parameters():
                    seen[f"after/{v.name}" if v.stop_gradient else f"grad/{v.name}"] = (
                        v if v.stop_gradient else v.grad
                    )
                seen = {key: value for key, value in seen.items() if value is not None}
                found.update({f"{prefix}{mode}/{key}": v.numpy() for key, v in seen.items()})
                net.set_state_dict(start)
        net.eval()
        static = paddle.jit.to_static(net, input_spec=specs, full_graph=True)
        paddle.jit.save(static, str(folder / "model"))
        if VERSION == "v26":
            strip_call_stacks(folder / "model.pdmodel")
        if found:
            np.savez(folder / "expected.npz", **found)

    both, rows = ("eval", "train"), [InputSpec([None, 3], name="x")]
    save(
        Convnet, [InputSpec([None, 2, None, None], name="image")], {"": [normal(3, 2, 4, 5)]}, both
    )
    specs = [InputSpec([None, 3], "int64", "ids"), InputSpec([None, 3], name="weight")]
    save(Text, specs, {"": [random.randint(7, size=(2, 3)).astype("int64"), normal(2, 3)]})
    x = np.abs(normal(4, 3)) + 1
    save(Flow, rows, {"": [x], "other/": [-x / 2]}, both)
    save(Steps, rows, {"": [normal(4, 3)]})
    save(Jumps, rows, {"": [x], "other/": [-x / 2]})
    save(Growing, rows, {})


if __name__ == "__main__":
    shutil.rmtree(ROOT, ignore_errors=True)
    write_fluid() if VERSION == "v18" else write_dygraph()
