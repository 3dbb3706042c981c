"""Everything that a block could write to, and what it did write.

A block is a closure, so all that it can touch hangs off it: variables, globals, the items of lists
and dicts, attributes, and a layer's buffers and key counters. Tracing the block and comparing these
locations finds its effects, wherever in the calls below they happened.
"""

import collections
import dataclasses
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import flax.linen as linen
import numpy as np

from jaxfluid import _compat
from jaxfluid.jit._arguments import slot_descriptors
from jaxfluid.jit.flow._context import refusal
from jaxfluid.jit.flow._convert import is_user_function, is_user_module, nested_code
from jaxfluid.nn import Layer

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "no value"})()
_NAMESPACES = ("SimpleNamespace", "Namespace")

Named = tuple[object, str]  # an object, and what the user's code calls it


@dataclasses.dataclass(frozen=True)
class Location:
    """A variable's cell, or one entry of a list or dict."""

    key: Any
    address: int
    holder: Any = dataclasses.field(compare=False)
    name: str = dataclasses.field(compare=False)

    @property
    def is_variable(self) -> bool:
        return isinstance(self.holder, CellType)

    def get(self) -> object:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, UNSET)
        try:
            return self.holder.cell_contents if self.is_variable else self.holder[self.key]
        except (ValueError, IndexError):
            return UNSET

    def set(self, value: object) -> None:
        if self.is_variable and value is UNSET:
            del self.holder.cell_contents
        elif self.is_variable:
            self.holder.cell_contents = value
        elif value is UNSET:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class _ClassAttribute(Location):
    def get(self) -> object:
        return vars(self.holder).get(self.key, UNSET)

    def set(self, value: object) -> None:
        setattr(self.holder, self.key, value)


class _Member(Location):
    """One of an object's `__slots__`; the key is its descriptor."""

    def get(self) -> object:
        try:
            return self.key.__get__(self.holder)
        except AttributeError:
            return UNSET

    def set(self, value: object) -> None:
        if value is not UNSET:
            self.key.__set__(self.holder, value)
        elif self.get() is not UNSET:
            self.key.__delete__(self.holder)


class _Keys(str):
    """The keys of a dict in their order, as one value that paths must agree on."""

    keys: list[object]


@dataclasses.dataclass(frozen=True)
class _Order(Location):
    last: list[_Keys] = dataclasses.field(default_factory=list, compare=False)

    def get(self) -> _Keys:
        if not self.last or self.last[0].keys != list(self.holder):
            self.last[:] = [_Keys(", ".join(map(str, self.holder)))]
            self.last[0].keys = list(self.holder)
        return self.last[0]

    def set(self, value: Any) -> None:
        for key in value.keys:
            if key in self.holder:
                self.holder[key] = self.holder.pop(key)
        self.last[:] = [value]


class WriteTracker:
    """The locations that can be reached from `roots`, with the values that they have now.

    Attributes:
        layers: the ids of the layers whose key counters are among the locations.
        seen: by id, each object that was reached, with its name.
    """

    def __init__(self, *roots: object, named: Iterable[Named] = ()) -> None:
        self.before: dict[Location, object] = {}
        self.layers: set[int] = set()
        self._dicts: list[tuple[dict[object, object], str]] = []
        self._lists: list[tuple[list[object], list[object], str]] = []
        self._fixed: list[tuple[Callable[[], object], object, str]] = []
        self.seen: dict[int, Named] = {}
        self._attributes: set[int] = set()  # dicts whose order means nothing
        pending = collections.deque([*((root, "") for root in roots), *named])
        while pending:
            value, name = pending.popleft()
            if id(value) not in self.seen and not isinstance(value, int | float | str | None):
                self.seen[id(value)] = value, name
                pending.extend(self._visit(value, name))
        self._orders = [
            _Order(UNSET, id(items), items, f"The order of {name}")
            for items, name in self._dicts
            if id(items) not in self._attributes
        ]
        self._add(self._orders)

    def changes(self) -> dict[Location, object]:
        """The locations that hold something else now. A change that JAX cannot carry is refused."""
        changed = [name for items, old, name in self._lists if len(items) != len(old)]
        changed += [name for read, old, name in self._fixed if read() != old]
        if changed:
            raise refusal(
                f"{changed[0]} grows, shrinks or changes in place under this traced condition, "
                "but shapes are fixed when a program is traced. Make a JAX array of the final size "
                "first, and fill it with x = x.at[i].set(...)."
            )
        now = {loc: loc.get() for loc in self._all_locations()}
        return {loc: value for loc, value in now.items() if value is not self.original(loc)}

    def original(self, loc: Location) -> object:
        return self.before.get(loc, UNSET)

    def restore(self) -> None:
        for items, old, _ in self._lists:
            items[:] = old
        for loc in self._all_locations():
            if loc.get() is not self.original(loc):
                loc.set(self.original(loc))

    def _all_locations(self) -> list[Location]:
        entries = (_entry(items, key, name) for items, name in self._dicts for key in items)
        old = (loc for loc in self.before if not isinstance(loc, _Order))
        return [*old, *(loc for loc in entries if loc not in self.before), *self._orders]

    def _add(self, locations: Iterable[Location]) -> list[Named]:
        return [(self.before.setdefault(loc, loc.get()), loc.name) for loc in locations]

    def _visit(self, value: object, name: str) -> Iterator[Named]:
        if isinstance(value, dict):
            self._dicts.append((value, name))
            yield from self._add(_entry(value, key, name) for key in value)
        elif isinstance(value, list):
            self._lists.append((value, list(value), name))
            yield from self._add(_entry(value, index, name) for index in range(len(value)))
        elif isinstance(value, tuple | collections.deque):
            yield from ((item, f"{name}[{index}]") for index, item in enumerate(value))
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, partial):
            yield (value.func, value.args, value.keywords), name
        elif isinstance(value, MethodType | BuiltinMethodType):
            yield (value.__self__, getattr(value, "__func__", None)), name
        elif isinstance(value, linen.Module | linen.Variable):
            yield from self._visit_module(value, name)
        elif isinstance(value, type):
            for kind in (kind for kind in value.__mro__ if is_user_module(kind.__module__)):
                yield from self._add(
                    _ClassAttribute(key, id(kind), kind, f"{kind.__name__}.{key}")
                    for key in vars(kind)
                    if key == "__call__" or key[:2] != "__"
                )
        elif not isinstance(value, ModuleType):
            yield from self._visit_object(value, name)
        if (state := state_of(value)) is not None:
            self._fixed.append((partial(state_of, value), state, name))

    def _visit_object(self, value: object, name: str) -> Iterator[Named]:
        kind, attributes = type(value), getattr(value, "__dict__", None)
        if is_user_module(kind.__module__) or kind.__name__ in _NAMESPACES:
            self._attributes.add(id(attributes))
            yield from ((attributes, name), (kind, name))
            yield from self._add(
                _Member(member, id(value), value, f"{name}.{member.__name__}")
                for member in slot_descriptors(kind)
            )
        if attributes:
            yield attributes.get("__wrapped__"), name

    def _visit_function(self, function: FunctionType) -> Iterator[Named]:
        yield vars(function).get("__wrapped__"), function.__name__
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if is_user_function(function) or function.__globals__.get("__package__") == __package__:
            yield from self._add(Location(None, id(cell), cell, name) for name, cell in cells)
        if is_user_function(function):
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            yield defaults, f"a default argument of {function.__name__}"
            self._attributes.add(id(vars(function)))
            yield vars(function), function.__name__
            names = sorted({name for inner in nested_code(code) for name in inner.co_names})
            modules = [function.__globals__.get(name) for name in names]
            spaces = [
                vars(m) for m in modules if isinstance(m, ModuleType) and is_user_module(m.__name__)
            ]
            for space in (function.__globals__, *spaces):
                yield from self._add(Location(name, id(space), space, name) for name in names)

    def _visit_module(self, module: linen.Module | linen.Variable, name: str) -> Iterator[Named]:
        yield type(module), name
        yield from ((v, f"{name}.{k}") for k, v in vars(module).items() if k != "parent")
        if (scope := module.scope) is None:
            return
        for collection, variables in _compat.all_mutable_variables(scope).items():
            yield variables, collection
        if isinstance(module, Layer):
            self.layers.add(id(module))
            counts = _compat.draw_counts(scope)
            self._add(_entry(counts, stream, "keys") for stream in _compat.stream_names(scope))


def _entry(holder: object, key: object, name: str) -> Location:
    return Location(key, id(holder), holder, f"{name}[{key!r}]")


def state_of(value: object) -> object:
    """A summary of something mutable without locations, which tells whether it has changed."""
    if isinstance(value, set | collections.deque | bytearray):
        return list(map(id, value))
    if isinstance(value, np.ndarray) and value.flags.writeable:
        if value.dtype.hasobject:
            return value.tobytes()
        return zlib.crc32(np.ravel(value).view("B").data)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return (frame.f_lasti, list(map(id, frame.f_locals.values()))) if frame else ()
    if isinstance(value, Iterator):
        return operator.length_hint(value), repr(value)
    return None
