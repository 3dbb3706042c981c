"""Contenders in processes of their own, and timing them in turns."""

import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

PEERS = Path(__file__).parent / "peers"
# OpenMP's idle threads spin for 0.2 s after Paddle's turn, which would slow the next contender.
SETTLE_SECONDS = 0.3

Worker = Callable[..., Any]
Name = TypeVar("Name")
Value = TypeVar("Value")


@contextlib.contextmanager
def start_worker(
    script: str | Path, *args: object, python: str | Path = sys.executable, **env: str
) -> Iterator[Worker]:
    """Run a script of `peers/`, and yield `call(function_name, **arguments)` once it is idle."""
    reader, writer = os.pipe()
    with (
        os.fdopen(reader) as replies,
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [python, PEERS / script, *map(str, args)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder,  # Paddle leaves files where it runs
            pass_fds=[writer],
            env=os.environ | env | {"REPLY_FD": str(writer)},
        ) as process,
    ):
        os.close(writer)

        def receive(during: str) -> Any:
            if reply := replies.readline():
                return json.loads(reply)
            status = process.wait()
            log.seek(0)
            raise RuntimeError(f"{script} ended in {during}, status {status}\n{log.read()[-4000:]}")

        def call(name: str, /, **arguments: Any) -> Any:
            with contextlib.suppress(BrokenPipeError):  # `receive` says why
                process.stdin.write(f"{json.dumps([name, arguments])}\n".encode())
            return receive(name)

        receive("its start")
        yield call


def take_turns(
    contenders: Mapping[Name, Callable[[], Value]], rounds: int, settle: float | None = None
) -> dict[Name, list[Value]]:
    """What each contender returns in each round. They take turns, so that noise hits all alike."""
    values: dict[Name, list[Value]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS if settle is None else settle)
            values[name].append(run())
    return values


def interleave(
    contenders: Mapping[Name, Callable[[], float]], rounds: int, settle: float | None = None
) -> dict[Name, float]:
    """The median seconds of each contender, after a first round that compiles and fills caches."""
    seconds = take_turns(contenders, 1 + rounds, settle)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def keep_to_cores(count: int) -> None:
    """Confines this process, and the workers that it starts, to `count` of its cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {names[0] if names else platform.machine()}"
