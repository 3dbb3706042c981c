"""Starting a job's processes on this machine, and the signals that stop a process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from jaxfluid.errors import ArgumentError, TrainingError

COORDINATOR = "JAXFLUID_COORDINATOR"
PROCESSES = "JAXFLUID_PROCESSES"
PROCESS_ID = "JAXFLUID_PROCESS_ID"
_LAUNCHED = "JAXFLUID_LAUNCHED"
_GRACE = 10.0  # seconds for the others to end by themselves after one has failed


def launch(
    command: Sequence[str], processes: int, *, gpus: Sequence[int] = (), cpu: bool = False
) -> int:
    """Runs `command` in `processes` processes that `initialize()` joins over loopback.

    SIGINT and SIGTERM are passed on, and no process outlives the call.

    Args:
        command: the program and its arguments. No shell reads them.
        processes: how many to start.
        gpus: the GPUs to share out, where there are any. By default process `i` takes GPU `i`.
        cpu: keep them off the GPUs, of which there may then be fewer than processes.

    Returns:
        0, or the status of the first process that exited with another. One that a signal kills
        raises a `TrainingError`.
    """
    gpus = gpus or range(processes)
    if processes < 1 or len(gpus) % processes:
        raise ArgumentError(
            f"Cannot start {processes} processes on the GPUs {list(gpus)}. "
            "Ask for at least one process, and for as many GPUs for each."
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {COORDINATOR: address, PROCESSES: str(processes), _LAUNCHED: "1"}
    shared |= {"JAX_PLATFORMS": "cpu"} if cpu else {}
    workers: list[subprocess.Popen[bytes]] = []
    forwarded: list[int] = []

    def forward(number: int) -> None:
        forwarded.append(number)
        for worker in workers:
            worker.send_signal(number)

    with deferred_signals(forward):
        try:
            for i in range(processes):
                devices = ",".join(map(str, gpus[i::processes]))
                env = os.environ | shared | {PROCESS_ID: str(i), "JAX_LOCAL_DEVICE_IDS": devices}
                # In its own session, or Ctrl-C would reach it twice, which means "do not save".
                workers.append(
                    subprocess.Popen(
                        command, env=env, stdin=subprocess.PIPE, start_new_session=True
                    )
                )
            if forwarded:  # before all had started
                return 128 + forwarded[0]
            return _wait(workers, forwarded)
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()


def _wait(workers: list[subprocess.Popen[bytes]], forwarded: list[int]) -> int:
    while not any(codes := [worker.poll() for worker in workers]):
        if None not in codes:
            return 0
        time.sleep(0.05)
    deadline = time.monotonic() + _GRACE
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(max(0, deadline - time.monotonic()))
    # JAX aborts the others as soon as process 0 dies, so theirs is not the status to report.
    failed = [(process, code) for process, code in enumerate(codes) if code]
    process, code = min(failed, key=lambda pair: pair[1] == -signal.SIGABRT)
    if code < 0 and -code not in forwarded:
        raise TrainingError(
            f"Process {process} was killed by signal {-code} ({signal.strsignal(-code)}), so all "
            "have stopped. Resume from the last whole checkpoint (--resume)."
        )
    return code if code > 0 else 128 - code


def follow_launcher() -> None:
    """In a process that `launch` started, turns the launcher's death into a SIGTERM."""

    def watch() -> None:
        os.read(0, 1)  # the launcher holds the other end, and writes nothing
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_LAUNCHED, None):
        threading.Thread(target=watch, name="jaxfluid-launcher", daemon=True).start()


@contextlib.contextmanager
def deferred_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_signal(number)` in place of the usual handlers, and puts those back afterwards.

    A second Ctrl-C is not deferred, so that a stuck run can be ended. Python delivers signals to
    the main thread only, so on any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    seen, process = set(), os.getpid()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGTERM and os.getpid() != process:
            # A data loader's forked worker inherits this handler, but must still be killable.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        seen.add(number)
        on_signal(number)

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def pass_on(number: int) -> None:
    """Gives a deferred signal to its usual handler, which may end the process there and then."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # absent, broken or closed
            stream.flush()
    signal.raise_signal(number)
