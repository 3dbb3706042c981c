"""Whole detectors, from an image to the boxes that NMS keeps, against `paddle.inference`.

Paddle 2 exports them from PaddleDetection's own source, with random weights. A call goes from NumPy
arrays to NumPy arrays on both sides.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

from benchmarks.agreement import check_detections
from benchmarks.harness import interleave, start_worker
from benchmarks.paddles import THREADS, Paddle
from benchmarks.results import OURS, Detail, Row

PADDLES, ROUNDS = (2, 3), 5
SOURCE = "paddledet==2.6.0"
MODELS = {"PicoDet-S, 1x3x320x320": "picodet_s", "PP-YOLOE+ s, 1x3x640x640": "ppyoloe_plus_s"}


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if 2 not in paddles:
        return
    present = [paddles[major] for major in PADDLES if major in paddles]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", *install, SOURCE], check=True)
        with paddles[2].start("paddle_detector_export.py", folder) as exporter:
            candidates = {
                work: exporter("export", name=name, prefix=f"{folder}/{name}")
                for work, name in MODELS.items()
            }
        ours = stack.enter_context(start_worker("jaxfluid_detector.py"))
        peers = {p: stack.enter_context(p.start("paddle_detector.py")) for p in present}
        first, kept = {}, {}
        for work, name in MODELS.items():
            first[work], found = ours("prepare", prefix=f"{folder}/{name}")
            kept[work] = len(found)
            contenders = {OURS: partial(ours, "detect")}
            for (paddle, theirs), onednn, threads in product(peers.items(), (True, False), THREADS):
                peer = paddle.at("oneDNN" if onednn else "predictor", threads)
                setting = {"onednn": onednn, "threads": threads}
                expected = theirs("prepare", prefix=f"{folder}/{name}", **setting)
                check_detections(f"{work}, boxes of {peer}", found, expected, 0.97)
                contenders[peer] = partial(theirs, "detect", **setting)
            yield Row.of(work, interleave(contenders, rounds))
    titles = {work: work.partition(",")[0] for work in MODELS}
    yield Detail("Loading and compiling", tuple(f"{titles[w]} {first[w]:.1f} s" for w in MODELS))
    yield Detail(
        "Scores above the threshold, and boxes kept",
        tuple(f"{titles[w]} {candidates[w]:,} and {kept[w]}" for w in MODELS),
    )
