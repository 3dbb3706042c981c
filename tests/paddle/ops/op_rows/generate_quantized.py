"""Quantise a small network with each of Paddle's tools, and store the exports as rows.

    .venv-paddle18/bin/python tests/paddle/ops/op_rows/generate_quantized.py   # and 26, and 33

The answers are those of Paddle running the exported files. 3.3.1 cannot run its own on a CPU, so
there they are those of the layer that it exported.
"""

import os
import tarfile
import tempfile
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import paddle
from generate import MAJOR, MINOR, numbered, without_call_stacks

ARCHIVE = Path(__file__).resolve().with_name(f"v{MAJOR}{MINOR}.quantized_models.tar.xz")
BATCHES = np.random.RandomState(0).randn(4, 3, 2, 4, 4).astype("float32")
SHAPE = [None if MAJOR < 3 else 3, 2, 4, 4]  # 3.3 cannot export a quantiser with a dynamic size


def samples():
    return ((x,) for batch in BATCHES[1:] for x in batch)


def fluid_after_training(**options):
    from paddle import fluid
    from paddle.fluid.contrib.slim.quantization import PostTrainingQuantization

    main, startup, executor = fluid.Program(), fluid.Program(), fluid.Executor(fluid.CPUPlace())
    startup.random_seed = 1
    with fluid.unique_name.guard(), fluid.program_guard(main, startup):
        y = fluid.layers.conv2d(fluid.data("x0", SHAPE), 3, 3, padding=1, act="relu")
        y = fluid.layers.fc(fluid.layers.pool2d(y, 2, "avg", 2), 4)
    executor.run(startup)
    fluid.io.save_inference_model("float", ["x0"], [y], executor, main)
    tool = PostTrainingQuantization(
        executor, model_dir="float", sample_generator=samples, batch_size=3, **options
    )
    tool.quantize()
    tool.save_quantized_model(".", "__model__", "__params__")
    program, _, ys = fluid.io.load_inference_model(".", executor, "__model__", "__params__")
    return executor.run(program, {"x0": BATCHES[0]}, ys)


def network():
    from paddle import nn

    paddle.seed(0)
    features = [nn.Conv2D(2, 3, 3, padding=1), nn.ReLU(), nn.AvgPool2D(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(12, 4))


def specs():
    return [paddle.static.InputSpec(SHAPE, "float32", "x0")]


def calibrated(net):
    for batch in BATCHES[1:]:
        net(paddle.to_tensor(batch))
    net.eval()
    return net


def predicted():
    config = paddle.inference.Config(
        *map(str, [next(Path().glob("model.[jp][sd][om]*")), "model.pdiparams"])
    )
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle("x0").copy_from_cpu(BATCHES[0])
    predictor.run()
    return [predictor.get_output_handle(y).copy_to_cpu() for y in predictor.get_output_names()]


def after_training(**options):
    from paddle.static.quantization import PostTrainingQuantization

    paddle.jit.save(network(), "float/model", specs())
    paddle.enable_static()
    files = {"model_filename": "model.pdmodel", "params_filename": "model.pdiparams"}
    executor = paddle.static.Executor(paddle.CPUPlace())
    loader = paddle.io.DataLoader(
        list(samples()), [paddle.static.data("x0", SHAPE)], [paddle.CPUPlace()], False, batch_size=3
    )
    tool = PostTrainingQuantization(executor, "float", data_loader=loader, **files, **options)
    tool.quantize()
    tool.save_quantized_model(".", **files)
    paddle.disable_static()
    return predicted()


def imperative(**options):
    tool = paddle.quantization.ImperativeQuantAware(
        weight_quantize_type="channel_wise_abs_max", **options
    )
    tool.save_quantized_model(calibrated(tool.quantize(network())), "./model", specs())
    return predicted()


def by_config(aware, convert=True):
    from paddle.quantization import PTQ, QAT, QuantConfig, observers, quanters

    kind = quanters.FakeQuanterWithAbsMaxObserver() if aware else observers.AbsmaxObserver()
    tool, net = (QAT if aware else PTQ)(QuantConfig(activation=kind, weight=kind)), network()
    net.train() if aware else net.eval()
    net = calibrated(tool.quantize(net))
    for layer in net.sublayers():
        if hasattr(layer, "zero_points"):
            layer.zero_points = lambda: 0.0  # 3.3 cannot convert the None that its own layers give
    net = tool.convert(net) if convert else net
    answer = net(paddle.to_tensor(BATCHES[0])).numpy()
    paddle.jit.save(net, "model", specs())
    return [answer] if MAJOR > 2 else predicted()


BY_CONFIG = {
    "qat_converted": partial(by_config, True),
    "qat_simulated": partial(by_config, True, convert=False),
    "ptq_converted": partial(by_config, False),
}
EXPORTS = {
    1: {
        "ptq_by_channel": partial(fluid_after_training, algo="abs_max"),
        "ptq_of_every_op": partial(
            fluid_after_training,
            algo="abs_max",
            is_full_quantize=True,
            weight_quantize_type="abs_max",
        ),
    },
    2: {
        "ptq_by_channel": partial(after_training, algo="abs_max", is_full_quantize=True),
        "ptq_linear": partial(after_training, algo="avg", onnx_format=True, is_full_quantize=True),
        "qat_imperative": imperative,
        "qat_imperative_linear": partial(imperative, onnx_format=True),
        **BY_CONFIG,
    },
    3: BY_CONFIG,
}


def main():
    files = {}
    for name, export in EXPORTS[MAJOR].items():
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            outputs = numbered("output", export())
            np.savez("expected.npz", **numbered("input", BATCHES[:1]), **outputs)
            for path in sorted(Path().iterdir()):
                if path.is_file() and path.suffix != ".info":
                    is_protobuf = path.name in ("__model__", "model.pdmodel")
                    data = path.read_bytes()
                    files[f"{name}/{path.name}"] = (
                        without_call_stacks(data) if is_protobuf else data
                    )
            os.chdir(ARCHIVE.parent)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, BytesIO(data))


if __name__ == "__main__":
    main()
