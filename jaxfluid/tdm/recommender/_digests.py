"""Digests that tell whether a log, or a whole fit, is the same as an earlier one."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from jaxfluid import _atomic
from jaxfluid.errors import ArgumentError
from jaxfluid.tdm.log import Log
from jaxfluid.tdm.recommender._events import Histories


def digest(ids: Iterable[str], histories: Histories) -> str:
    total = xxhash.xxh3_64(json.dumps(list(ids)).encode())
    for array in (histories.offsets, histories.items):
        total.update(np.ascontiguousarray(array, "<i8").data)
    return total.hexdigest()


def log_digests(log: Log, histories: Histories) -> Iterator[str]:
    """What the digest of a log of only `histories` would be, if sorted by time or by user."""
    present, firsts = np.unique(histories.items, return_index=True)
    for order in (present, present[np.argsort(firsts)]):
        numbers = np.zeros(len(log.items), np.int32)
        numbers[order] = np.arange(len(order))
        events = Histories(histories.offsets, numbers[histories.items])
        yield digest((log.items[i] for i in order), events)


def progress_prefix(save_dir: _atomic.PathLike | None, recipe: str, resume: bool) -> Path | None:
    """The start of the passes' folder names. It is a digest, so that two fits never mix."""
    if save_dir is None:
        if resume:
            raise ArgumentError("There is nowhere to resume from: save_dir is None. Give it.")
        return None
    prefix = _atomic.local_path(save_dir) / xxhash.xxh32_hexdigest(recipe.encode())
    earlier = list(prefix.parent.glob("????????-*")) if resume else []
    if earlier and not any(path.name.startswith(prefix.name) for path in earlier):
        raise ArgumentError(
            f"Cannot resume from {save_dir}: it is from another log, seed or settings. Repeat "
            "those, or delete the folder to start again."
        )
    return prefix
