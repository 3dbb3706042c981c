"""When a run stops early: at once in a lone process, and at one agreed step in several."""

import signal
from collections.abc import Callable

from jaxfluid import distributed
from jaxfluid.distributed import Vote

_NO_SIGNAL = 1  # SIGHUP's number, which a trainer does not handle


class Stopping:
    """True once the run should stop. `asked` and `received`, a signal, are this process's own."""

    def __init__(self, asked: Callable[[], bool], received: Callable[[], int | None]) -> None:
        self._asked, self._received = asked, received
        self._vote = Vote() if distributed.process_count() > 1 else None
        self._verdict = 0

    def after_step(self) -> None:
        """Tells the other processes. They all call this after every step."""
        if self._vote is not None and not self._verdict:
            reason = self._received() or _NO_SIGNAL
            self._verdict = self._vote.cast(reason if self._asked() else 0)

    def __bool__(self) -> bool:
        return self._asked() if self._vote is None else bool(self._verdict)

    @property
    def signal(self) -> int | None:
        """The signal, in whichever process, that has stopped the run."""
        if self._verdict in (signal.SIGINT, signal.SIGTERM):
            return self._verdict
        return self._received()
