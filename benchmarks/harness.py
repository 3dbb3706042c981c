"""What the benchmarks share: peers in their own processes, interleaved timing, and the table."""

import json
import os
import platform
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import rich
from rich.table import Table

PEERS = Path(__file__).parent / "peers"


class Worker:
    """A script of `peers/` in a process of its own, idle between calls."""

    def __init__(self, python: str, script: str, *args: object, **env: str) -> None:
        reader, writer = os.pipe()
        self._folder = tempfile.TemporaryDirectory()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [Path(python).absolute(), PEERS / script, *map(str, args)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            text=True,
            cwd=self._folder.name,  # Paddle leaves files where it runs
            pass_fds=[writer],
            env=os.environ | env | {"REPLY_FD": str(writer)},
        )
        os.close(writer)
        self._replies = os.fdopen(reader)

    def __call__(self, name: str, /, **arguments: Any) -> Any:
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._replies.readline()):
            self._log.seek(0)
            raise RuntimeError(f"The worker died in {name}:\n{self._log.read()[-4000:]}")
        return json.loads(reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        self._replies.close()
        self._log.close()
        self._folder.cleanup()


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median seconds of each contender, taking turns so that noise hits all alike.

    A first round, which compiles and fills caches, is not counted.
    """
    seconds = [{name: run() for name, run in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in seconds[1:]) for name in contenders}


def best_of(seconds: Mapping[str, float], prefix: str) -> tuple[str, float]:
    """The fastest of the settings whose names start with `prefix`."""
    return min(((n, s) for n, s in seconds.items() if n.startswith(prefix)), key=lambda p: p[1])


def report(columns: Sequence[str], rows: Iterable[Sequence[str]], versions: str) -> None:
    """Print the results, with what they were measured on."""
    table = Table(*columns, caption=f"{versions}; {hardware()}")
    for row in rows:
        table.add_row(*row)
    rich.print(table)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"
