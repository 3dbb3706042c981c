"""Exports small models of the kinds that people deploy, with the Paddle that runs this.

    .venv-paddle18/bin/python tests/paddle/program/deployed/generate.py   # and 26, and 33

Each release writes an archive beside this file, with a folder for each model: the program, its
weights and `expected.npz`. That has `<case>/in/<feed>`, and what Paddle computed from the exported
files: `<case>/out/<i>`, with `<case>/lod/<i>` where an output has LoD. A detector's last case has
nothing to detect.
"""

import inspect
import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import paddle

MAJOR, MINOR = map(int, paddle.__version__.split(".")[:2])
ARCHIVE = Path(__file__).resolve().with_name(f"v{MAJOR}{MINOR}.tar.xz")
# Seeds with which a model's cases differ in the size of their result.
SEEDS = {
    "ppyoloe": 0,
    "picodet": 0,
    "ssd": 0,
    "faster_rcnn": 0,
    "mask_rcnn": 0,
    "slanet": 11,
    "fastspeech2": 0,
    "log_mel": 0,
}
FLUID_SEEDS = {"ssd": 0, "faster_rcnn": 0, "mask_rcnn": 0}
FIXED_SIZE = {"ppyoloe", "picodet", "ssd"}  # of the image, as their real exports have
FAINT = 0.02  # A contrast that gives no detections. At 0, the proposals' scores would tie.
OPEN_SHAPES = {
    "image": [None, 3, None, None],
    "im_info": [None, 3],
    "im_shape": [None, 2],
    "scale_factor": [None, 2],
    "text": [None],
    "x": [None, None],
}


def pictures(random, *contrasts):
    """A batch with every feed that a detector may take."""
    count = len(contrasts)
    blocks = random.normal(size=(count, 3, 8, 8)).repeat(4, 2).repeat(4, 3)
    return {
        "image": np.float32(blocks * np.reshape(contrasts, (-1, 1, 1, 1))),
        "im_shape": np.float32([[32, 32], [28, 24]][:count]),
        "scale_factor": np.float32([[2, 1.6], [1.4, 2]][:count]),
        "im_info": np.float32([[32, 32, 2], [28, 24, 1.4]][:count]),
    }


def cases_of(name, random):
    if name == "fastspeech2":
        return [{"text": random.randint(10, size=5).astype("int64")} for _ in range(3)]
    if name == "log_mel":
        return [{"x": np.float32(random.normal(size=(2, 100)))}]
    if name == "slanet":
        return [pictures(random, 1, 1) for _ in range(3)]
    # Paddle's Mask R-CNN fails on a batch in which only some images have detections. And 3.3.1
    # cannot join a tensor array whose items differ in length, as the boxes of a batch do.
    if name == "mask_rcnn" and MAJOR == 1:
        return [pictures(random, contrast, contrast) for contrast in (1, 1, FAINT)]
    if name == "mask_rcnn" or (name == "faster_rcnn" and MAJOR == 3):
        return [pictures(random, contrast) for contrast in (1, 0.4, FAINT)]
    return [pictures(random, *contrasts) for contrasts in ((1, 1), (FAINT, 1), (FAINT, FAINT))]


def random_weight(shape, random):
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return np.float32(random.normal(size=shape) * 1.5 / np.sqrt(fan_in))


def record_fluid(name, folder, random):
    """Exports a model, and yields the feeds, the outputs and their LoD for each case."""
    import fluid_detectors
    from paddle import fluid

    build = getattr(fluid_detectors, name)
    feeds = list(inspect.signature(build).parameters)
    main, startup, executor = fluid.Program(), fluid.Program(), fluid.Executor(fluid.CPUPlace())
    with fluid.unique_name.guard(), fluid.program_guard(main, startup):
        outputs = build(*(fluid.data(feed, OPEN_SHAPES[feed]) for feed in feeds))
    executor.run(startup)
    for weight in main.all_parameters():
        if len(weight.shape) > 1:
            tensor = fluid.global_scope().find_var(weight.name).get_tensor()
            tensor.set(random_weight(weight.shape, random), fluid.CPUPlace())
    fluid.io.save_inference_model(folder, feeds, outputs, executor, main, None, "__params__")
    program, _, outputs = fluid.io.load_inference_model(folder, executor, None, "__params__")
    for case in cases_of(name, random):
        case = {feed: case[feed] for feed in feeds}
        ys = executor.run(program, case, outputs, return_numpy=False)
        yield case, [np.array(y) for y in ys], [y.recursive_sequence_lengths() for y in ys]


def record(name, folder, random):
    """The same for Paddle 2 and 3."""
    import decoders
    import detectors
    from paddle import inference

    builders = {
        "ppyoloe": detectors.PPYOLOE,
        "picodet": detectors.PicoDet,
        "ssd": detectors.SSD,
        "faster_rcnn": detectors.FasterRCNN,
        "mask_rcnn": detectors.MaskRCNN,
        "slanet": decoders.SLANet,
        "fastspeech2": decoders.FastSpeech2,
        "log_mel": lambda: paddle.audio.features.LogMelSpectrogram(800, 32, 10, 24, n_mels=6),
    }
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = builders[name]()
    model.eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.set_value(random_weight(weight.shape, random))
    cases = cases_of(name, random)
    feeds = list(inspect.signature(model.forward).parameters)
    shapes = {**OPEN_SHAPES, "image": [None, 3, 32, 32]} if name in FIXED_SIZE else OPEN_SHAPES
    specs = [paddle.static.InputSpec(shapes[feed], cases[0][feed].dtype, feed) for feed in feeds]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), f"{folder}/model")
    program = f"{folder}/model.{'json' if MAJOR == 3 else 'pdmodel'}"
    config = inference.Config(program, f"{folder}/model.pdiparams")
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for case in cases:
        for feed in feeds:
            predictor.get_input_handle(feed).copy_from_cpu(case[feed])
        predictor.run()
        ys = [predictor.get_output_handle(y).copy_to_cpu() for y in predictor.get_output_names()]
        yield {feed: case[feed] for feed in feeds}, ys, []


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


def files_of(name, seed):
    arrays = {}
    with tempfile.TemporaryDirectory() as folder:
        cases = (record_fluid if MAJOR == 1 else record)(name, folder, np.random.RandomState(seed))
        for case, (feeds, outputs, lods) in enumerate(cases):
            print(name, [y.shape for y in outputs], *lods)
            arrays.update((f"{case}/in/{feed}", x) for feed, x in feeds.items())
            arrays.update((f"{case}/out/{i}", y) for i, y in enumerate(outputs))
            arrays.update((f"{case}/lod/{i}", lod) for i, lod in enumerate(lods) if lod)
        np.savez(f"{folder}/expected.npz", **arrays)
        paths = sorted(Path(folder).iterdir())
        files = {path.name: path.read_bytes() for path in paths if path.suffix != ".info"}
    for file in files.keys() & {"__model__", "model.pdmodel"}:
        files[file] = without_call_stacks(files[file])
    return files


def main():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz") as archive:
        for name, seed in (FLUID_SEEDS if MAJOR == 1 else SEEDS).items():
            for file, data in files_of(name, seed).items():
                member = tarfile.TarInfo(f"{name}/{file}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    ARCHIVE.write_bytes(buffer.getvalue())


if __name__ == "__main__":
    main()
