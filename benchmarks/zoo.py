"""A training step of models from Paddle's own packages, through `from_layer` and in Paddle.

Both sides run in this Python, as ours needs Paddle too. If it has none, it borrows the peer's.
"""

import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.agreement import check_close
from benchmarks.harness import interleave, start_worker, take_turns
from benchmarks.paddles import THREADS, Paddle
from benchmarks.results import OURS, Detail, Row

PADDLES, ROUNDS = (3,), 3
FINALISTS = 2
FALL_TOLERANCE = 0.1  # Rounding alone moves the fall in PP-LiteSeg's loss by 2%.
SOURCES = "paddleclas==2.6.0", "paddlenlp==2.8.1", "paddleseg==2.8.0", "six==1.17.0"
MODELS = {
    "PP-LCNet, 16x3x224x224": "lcnet",
    "PP-LiteSeg-T, 4x3x256x256": "liteseg",
    "ERNIE 3.0 nano, 16x128": "ernie",
}


def run(paddles: Mapping[int, Paddle], rounds: int) -> Iterator[Row | Detail]:
    if 3 not in paddles:
        return
    with tempfile.TemporaryDirectory() as folder:
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", *install, *SOURCES], check=True)
        ask = [paddles[3].python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))"]
        folders = folder, subprocess.check_output(ask, text=True).strip()
        paddle = dataclasses.replace(paddles[3], python=Path(sys.executable))
        for work, model in MODELS.items():
            yield from race(work, model, paddle, folders, rounds)


def race(
    work: str, model: str, paddle: Paddle, folders: tuple[str, str], rounds: int
) -> Iterator[Row | Detail]:
    with (
        start_worker("jaxfluid_zoo.py", *folders) as ours,
        paddle.start("paddle_zoo.py", *folders) as theirs,
    ):
        seconds, losses = ours("start", model=model)
        settings, first = {}, [f"jaxfluid {seconds:.1f} s"]
        for onednn, mode in product((False, True), ("eager", "to_static")):
            setting = mode + " with oneDNN" * onednn
            if not (started := theirs("start", model=model, mode=mode, onednn=onednn)):
                first.append(f"{setting} fails")
                continue
            seconds, expected = started
            first.append(f"{setting} {seconds:.1f} s")
            check_close(f"{work}, first loss of {setting}", losses[0], expected[0], 1e-4)
            if not onednn:  # With it, Paddle's step of ERNIE is 6% off its own.
                check_close(
                    f"{work}, fall in loss", np.diff(losses), np.diff(expected), FALL_TOLERANCE
                )
            for threads in THREADS:
                step = partial(theirs, "train", mode=mode, onednn=onednn, threads=threads)
                settings[paddle.at(setting, threads)] = step
        yield Detail(f"{work.partition(',')[0]}'s first step", tuple(first))
        # A step takes seconds, so only the settings that are fastest in one trial go on.
        trial = take_turns(settings, 1, settle=0)
        best = {peer: settings[peer] for peer in sorted(trial, key=trial.get)[:FINALISTS]}
        yield Row.of(f"Training {work}", interleave({OURS: partial(ours, "train")} | best, rounds))
