"""The releases of Paddle that the benchmarks run against, each in a Python of its own."""

import subprocess
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Worker, hardware, start_worker
from benchmarks.results import Contender

# By major version, what the Makefile installs.
RELEASES = {
    1: "Paddle 1.8.5, which needs Python 3.7",
    2: "Paddle 2.6.2, which needs Python 3.8 to 3.12",
    3: "Paddle 3.3.1, which needs Python 3.9 to 3.13",
}
THREADS = (1, 2)


@dataclass(frozen=True)
class Paddle:
    python: Path
    version: str

    def start(self, script: str, *args: object) -> AbstractContextManager[Worker]:
        # MKL takes its slow path on AMD processors unless it is told otherwise.
        env = {"MKL_DEBUG_CPU_TYPE": "5"} if "AMD" in hardware() else {}
        return start_worker(script, *args, python=self.python, **env)

    def at(self, setting: str, threads: int | None = None) -> Contender:
        if threads is not None:
            setting += f", {threads} thread{'s' * (threads > 1)}"
        return Contender("Paddle", self.version, setting)


def find_paddles(pythons: Iterable[str]) -> dict[int, Paddle]:
    """The Paddle in each of the Pythons that exist, by major version."""
    found = {}
    for python in filter(Path.is_file, (Path(name).absolute() for name in pythons)):
        command = [python, "-c", "import paddle; print(paddle.__version__)"]
        answer = subprocess.run(command, capture_output=True, text=True)
        if answer.returncode:
            raise SystemExit(f"{python} cannot import Paddle:\n{answer.stderr[-2000:]}")
        version = answer.stdout.split()[-1]
        found[int(version.partition(".")[0])] = Paddle(python, version)
    return found
