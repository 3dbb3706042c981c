"""Work done ahead of its consumer, on threads, in order and with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], *, threads: int, depth: int
) -> Generator[R, None, None]:
    """Like `map`, with up to `depth` results under way. Closing it stops the threads."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="jaxfluid-data")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Iterates over `items`, none of which may be None, on a thread of its own."""
    ahead = map_ahead(lambda it: next(it, None), repeat(iter(items)), threads=1, depth=depth)
    try:
        for item in ahead:
            if item is None:
                return
            yield item
    finally:
        ahead.close()
