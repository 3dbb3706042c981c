"""Leaving a layer as it was, whatever its `forward` and Paddle's tracing do to it."""

import contextlib
import random
import warnings
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._state import to_numpy, to_paddle

_DEEPEST = 4  # of the plain objects below a layer


class Snapshot:
    """The contents of every dict, list and set that a layer and its attributes hold."""

    def __init__(self, layer: Any) -> None:
        self.tensors: dict[int, Any] = {}
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._visit(layer, 0)
        self._flags = [(tensor, tensor.stop_gradient) for tensor in self.tensors.values()]

    def _visit(self, value: Any, depth: int) -> None:
        if _paddle.is_tensor(value):
            self.tensors[id(value)] = value
        elif id(value) in self._saved or isinstance(value, type | ModuleType | FunctionType):
            return
        elif isinstance(value, dict | list | set | tuple):
            items = list(dict.items(value) if isinstance(value, dict) else value)
            self._saved[id(value)] = value, items
            for item in items:
                self._visit(item[1] if isinstance(value, dict) else item, depth)
        elif isinstance(value, _paddle.module().nn.Layer):
            self._visit(vars(value), 0)
        elif (
            depth < _DEEPEST and hasattr(value, "__dict__") and type(value).__module__ != "logging"
        ):
            self._visit(vars(value), depth + 1)

    def changes(self) -> list[tuple[dict[Any, Any], Any, Any]]:
        """Each dict and key that has a new value, with the old one."""
        olds = ((c, dict(items)) for c, items in self._saved.values() if isinstance(c, dict))
        return [
            (container, key, old.get(key))
            for container, old in olds
            for key, value in dict.items(container)
            if old.get(key) is not value
        ]

    def restore(self, keep_counters: bool = False) -> None:
        """With `keep_counters`, an object of which only numbers have changed stays as it is."""
        for container, items in self._saved.values():
            now = list(dict.items(container) if isinstance(container, dict) else container)
            if isinstance(container, dict):
                old = dict(items)
                changed = [v for key, v in now if key not in old or old[key] is not v]
                is_same = len(now) == len(items) and not changed
                if is_same or (keep_counters and {*map(type, changed)} <= {bool, int, float}):
                    continue
                container.clear()
                container.update(items)
            elif list(map(id, now)) != list(map(id, items)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        for tensor, stop_gradient in self._flags:
            if tensor.stop_gradient != stop_gradient:
                tensor.stop_gradient = stop_gradient


def random_state() -> tuple[Any, ...]:
    """That of Python's and NumPy's global generators."""
    kind, key, *rest = np.random.get_state()
    return random.getstate(), (kind, tuple(key), *rest)  # type: ignore[arg-type]


@contextlib.contextmanager
def unchanged(layer: Any) -> Iterator[Snapshot]:
    """Puts back the layer's attributes and all global state. Paddle's warnings are dropped."""
    snapshot, (python, numpy) = Snapshot(layer), random_state()
    try:
        with _paddle.keeping_global_state(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield snapshot
    finally:
        snapshot.restore()
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def unchanged_values(snapshot: Snapshot) -> Iterator[None]:
    """Puts back what an eager call writes into tensors, such as batch norm's statistics."""
    before = [(x, to_numpy(x)) for x in snapshot.tensors.values() if _paddle.has_data(x)]
    try:
        yield
    finally:
        for tensor, array in before:
            if to_numpy(tensor).tobytes() != array.tobytes():
                tensor.set_value(to_paddle(array))
