"""Noticing that a value which a function reads from its module or closure has changed.

A trace bakes such values in. Before one is made, the function's bytecode is searched for what it
loads, and so on through the functions, classes and objects that this reaches. Each place found
gets a guard, which is checked on every call.
"""

import collections
import contextlib
import dis
import enum
import functools
import gc
import numbers
import operator
import os
import sys
import sysconfig
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, Iterable, Iterator, Mapping
from configparser import RawConfigParser, SectionProxy
from functools import partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxfluid._repr import array_type
from jaxfluid.jit._arguments import Identity, slot_descriptors
from jaxfluid.jit.flow import is_user_module, nested_code
from jaxfluid.nn import Children, Model, find_model

# In a larger container, only the length and the items that the code names are guarded.
_MOST_GUARDED_ITEMS = 1000
_KEPT_VERSIONS = 8
_ABSENT: object = type("Absent", (), {"__repr__": lambda _: "absent"})()
_SCALARS = (numbers.Number, np.generic, str, bytes, enum.Enum, range, slice, type(None))
_WRAPPERS = (UserDict, UserList, ChainMap, RawConfigParser, SectionProxy)
_ONLY_WRITES = ("append", "extend", "add", "update", "clear")
# Special methods that tend to read every attribute, and that a model seldom calls.
_NOT_TRACED = {"repr", "str", "eq", "hash", "getstate", "reduce", "del", "replace"}
_LISTS_ATTRIBUTES = {"vars", "asdict", "astuple", "__dict__"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_SETTINGS_OF_LIBRARIES = {(os, "environ"), (os, "getenv"), (sys, "argv")}

# What follows a load: (".", name) for an attribute, ("[]", key) for a constant key.
_Steps = tuple[tuple[str, Any], ...]
# A guarded place: the id of what holds a value, and its key there.
_Place = tuple[int, object]
_Reader = Callable[[], object]
_Same = Callable[[object, object], object]


def is_tracing_for_jit() -> bool:
    """In the body of a jitted function: False if that body is running eagerly, on every call."""
    return not jax.config.values["jax_disable_jit"]


class Guards:
    """The guards of one compiled function, whose Python code is reached from `roots`.

    A root is a function, a model, or the name of a method.

    Pass `version()` to the function as a static argument, and trace it inside `tracing`.
    """

    def __init__(self, *roots: object) -> None:
        self.roots = roots
        self._arguments: dict[int, object] = {}
        self._own_state: dict[_Place, object] = {}
        self._reads: _Reads | None = None
        self._version = 0
        self._earlier: dict[int, list[object]] = {}

    def version(self) -> int:
        """A number that is the same only while the guarded values are."""
        if self._reads is not None and not self._reads.hold():
            self._earlier[self._version] = self._reads.signature
            self._reads = self._search()
            same = (v for v, old in self._earlier.items() if old == self._reads.signature)
            self._version = next(same, max(self._earlier) + 1)
            if len(self._earlier) > _KEPT_VERSIONS:
                del self._earlier[min(self._earlier)]
        return self._version

    @contextlib.contextmanager
    def tracing(self, *arguments: object) -> Iterator[dict[str, str]]:
        """Guards what the roots and the static `arguments` read; gives those values by name.

        What the trace itself changes, such as a count of calls, is left unguarded from then on.
        """
        if not is_tracing_for_jit():
            yield {}
            return
        self._arguments |= {id(a): a for a in arguments if not isinstance(a, _SCALARS)}
        before, shown = self._search(), dict[str, str]()
        try:
            yield shown
        finally:
            changed = before.changed()
            for at, holder, old in changed:
                if old is not None and old is not _ABSENT:  # or it is set up on first use
                    self._own_state[at] = holder
            self._reads = self._search() if changed else before
            shown |= self._reads.shown

    def _search(self) -> "_Reads":
        return _Reads(self.roots, list(self._arguments.values()), self._own_state)


class _Reads:
    """Everything that code reached from `roots` may read, as it is now.

    Attributes:
        signature: equal for two searches only if their values trace alike.
        shown: the text of each value, by the name under which the code reads it.
    """

    def __init__(
        self, roots: Iterable[object], arguments: list[object], skipped: Mapping[_Place, object]
    ) -> None:
        self.signature: list[object] = []
        self.shown: dict[str, str] = {}
        self._skipped = skipped
        self._places: dict[_Place, tuple[object, _Reader, object, _Same]] = {}
        self._seen: dict[tuple[int, bool], object] = {}
        self._packages: set[str] = set()
        # Which object an attribute is read from is not known, so each is tried on all of them.
        self._attributes: dict[str, dict[_Steps, None]] = collections.defaultdict(dict)
        self._objects: list[tuple[object, str, bool]] = []
        self._strings: dict[str, None] = {}
        self._tried: set[object] = set()
        self._pending: collections.deque[tuple[object, _Steps, str, bool]] = collections.deque()
        for root in roots:
            self._packages |= {_package(root), _package(getattr(root, "func", root))}
            self._pending.append((root, (), "self", True))
            if isinstance(root, str):
                self._attributes[root][()] = None
        # The signature of the call covers what an argument holds, but not what its code reads.
        self._pending += [(argument, (), "an argument", False) for argument in arguments]
        while self._pending:
            while self._pending:
                self._follow(*self._pending.popleft())
            for found in self._objects:
                self._read_attributes(*found)
        places = self._places.values()
        self._identical, self._equal = (
            ([p[1] for p in places if p[3] is same], [p[2] for p in places if p[3] is same])
            for same in (operator.is_, operator.eq)
        )

    def hold(self) -> bool:
        """Whether every place still has its value."""
        (readers, values), (summaries, summarised) = self._identical, self._equal
        try:
            if summaries and list(map(operator.call, summaries)) != summarised:
                return False
            return all(map(operator.is_, map(operator.call, readers), values))
        except (LookupError, ValueError, AttributeError):
            return False

    def changed(self) -> list[tuple[_Place, object, object]]:
        """Each place that has another value by now, with its holder and its old value."""
        return [
            (at, holder, old)
            for at, (holder, read, old, same) in self._places.items()
            if not same(_read(read), old)
        ]

    def _guard(self, holder: object, key: object, read: _Reader, same: _Same) -> object:
        """What `read` gives, which is guarded from now on."""
        if (id(holder), key) in self._skipped:
            return _ABSENT
        if (value := _read(read)) is _ABSENT:
            read = partial(_read, read)
        self._places[id(holder), key] = holder, read, value, same
        return value

    def _take(
        self,
        holder: object,
        key: object,
        read: _Reader,
        steps: _Steps,
        name: str,
        guarded: bool = True,
    ) -> None:
        value = self._guard(holder, key, read, operator.is_) if guarded else _read(read)
        self._pending.append((value, steps, name, guarded))

    def _note(self, name: str, token: object, text: str | None = None) -> None:
        self.signature.append((name, token))
        if text is not None:
            self.shown.setdefault(name, text[:80])

    def _follow(self, value: object, steps: _Steps, name: str, guarded: bool) -> None:
        kind, key = steps[0] if steps else ("", None)
        if value is _ABSENT or kind == "=":
            return
        if kind == "." and isinstance(value, ModuleType):
            if is_user_module(value.__name__) or (value, key) in _SETTINGS_OF_LIBRARIES:
                self._take(value, key, partial(vars(value).get, key), steps[1:], f"{name}.{key}")
        elif kind == "[]" and value is os.environ:
            self._read_scalar(value, key, partial(value.get, key), f"{name}[{key!r}]")
        elif kind == "[]" and isinstance(value, dict | list):
            read = partial(dict.get, value, key, _ABSENT)
            if isinstance(value, list):
                read = partial(operator.getitem, value, key)
            self._take(value, key, read, steps[1:], f"{name}[{key!r}]", guarded)
        elif not (key in _ONLY_WRITES and isinstance(value, dict | list | set)):
            if _computes_attributes(value) and guarded:
                self._read_computed(value, steps, name)
            self._visit(value, name, guarded)

    def _read_computed(self, settings: object, steps: _Steps, name: str) -> None:
        """Guards the first number or string that `steps` lead to."""
        for count, (kind, key) in enumerate(steps, 1):
            name += f".{key}" if kind == "." else f"[{key!r}]"
            read = partial(functools.reduce, _step, steps[:count], settings)
            if kind == "=" or self._read_scalar(settings, steps[:count], read, name):
                return

    def _read_scalar(self, holder: object, key: object, read: _Reader, name: str) -> bool:
        if is_scalar := isinstance(_read(read), _SCALARS):
            text = self._guard(holder, (key,), lambda: repr(read()), operator.eq)
            self._note(name, text, str(text))
        return is_scalar

    def _visit(self, value: object, name: str, guarded: bool) -> None:
        """Takes in all that the code could read of `value`."""
        if isinstance(value, _SCALARS):
            if isinstance(value, str):
                self._strings[value] = None
            if guarded:
                text = _scalar_text(value)
                self._note(name, (type(value), text), text)
            return
        if guarded:
            self._note(name, *_token(value))
        if (id(value), guarded) in self._seen:
            return
        self._seen[id(value), guarded] = value
        inner = [(getattr(value, "__dict__", {}).get("__wrapped__"), name)]
        if value is os.environ or value is os.getenv:
            # As a whole, and never shown, since it may hold secrets.
            stored = vars(os.environ)["_data"]
            self._note(name, self._guard(stored, _ABSENT, stored.copy, operator.eq))
        elif isinstance(value, MappingProxyType):
            inner = [(mapping, name) for mapping in gc.get_referents(value)]
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            inner = [(value.__func__, name), (value.__self__, "self")]
        elif isinstance(value, partial):
            inner = [(value.func, name), (value.args, name), (value.keywords, name)]
        elif isinstance(value, staticmethod | classmethod):
            inner = [(value.__func__, name)]
        elif isinstance(value, property):
            inner = [(value.fget, name)]
        elif isinstance(value, functools.cached_property | functools.partialmethod):
            inner = [(value.func, name)]
        elif (model := _frozen_model(value)) is not None:
            inner = [(field, f"{name}.{key}") for key, field in model.fields.items()]
            self._packages.add(_package(value))
            self._visit(type(value), type(value).__name__, True)
        elif isinstance(value, Children):
            inner = [(layer, f"{name}.{key}") for key, layer in value.named]
        elif isinstance(guards := getattr(value, "__dict__", {}).get("_guards"), Guards):
            inner = [(root, name) for root in guards.roots]
        elif isinstance(value, type):
            bases = [base for base in value.__mro__ if is_user_module(base.__module__)]
            self._objects += [(base, base.__name__, True) for base in bases]
        elif isinstance(value, ModuleType):
            self._objects += [(value, name, True)] * is_user_module(value.__name__)
        else:
            if isinstance(value, Model):  # whose `run` only the library calls
                self._attributes["run"][()] = None
            self._visit_items(value, name, guarded)
            if isinstance(value, _WRAPPERS):
                self._visit_items(vars(value), name, guarded)
            if is_user_module(type(value).__module__) or "Namespace" in type(value).__name__:
                self._objects.append((value, name, guarded))
                self._visit(type(value), type(value).__name__, True)
        self._pending += [(part, (), at, guarded) for part, at in inner if part is not None]

    def _visit_items(self, value: object, name: str, guarded: bool) -> None:
        if isinstance(value, np.ndarray):
            if guarded and value.size <= _MOST_GUARDED_ITEMS:
                self._note(name, self._guard(value, _ABSENT, value.tobytes, operator.eq))
            return
        if not isinstance(value, dict | list | tuple | set | collections.deque):
            return
        is_small = len(value) <= _MOST_GUARDED_ITEMS
        if guarded and not isinstance(value, tuple):
            summary = list if is_small and isinstance(value, dict | set) else len
            keys = self._guard(value, _ABSENT, partial(summary, value), operator.eq)
            self._note(name, keys if is_small else (keys, Identity(value)))
        if is_small and isinstance(value, tuple):
            self._pending += [(value[i], (), f"{name}[{i}]", guarded) for i in range(len(value))]
        elif is_small and not isinstance(value, set):
            get = dict.get if isinstance(value, dict) else operator.getitem
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._take(value, key, partial(get, value, key), (), f"{name}[{key!r}]", guarded)

    def _visit_function(self, function: FunctionType) -> None:
        space, code = function.__globals__, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_user_module(module := space.get("__name__")):
            # A library's wrapper may hold the user's functions, as the trainer's holds the loss.
            held = (_read(partial(getattr, cell, "cell_contents")) for cell in cells.values())
            self._pending += [(f, (), function.__name__, True) for f in held if callable(f)]
            return
        # The state of an installed library is its own, unless it is the one that is captured.
        if code.co_filename.startswith(_INSTALLED) and _top(module) not in self._packages:
            return
        for kind, name, steps in _loads(code):
            by_name = kind == "string" and "globals" in code.co_names
            if by_name or (kind == "global" and name in space):
                self._take(space, name, partial(space.get, name), steps, name)
            elif kind == "free" and name in cells:
                read = partial(getattr, cells[name], "cell_contents")
                self._take(cells[name], None, read, steps, name)
            elif kind == "import":
                for full in (name, f"{space.get('__package__')}.{name}".rstrip(".")):
                    self._pending.append((sys.modules.get(full, _ABSENT), (), name, True))
            if kind == "string":
                self._strings[name] = None
            if kind == "attribute" or name in _LISTS_ATTRIBUTES or name == "getattr":
                self._attributes[name][steps] = None
        defaults = function.__defaults__ or (), tuple((function.__kwdefaults__ or {}).values())
        self._pending.append((defaults, (), f"the defaults of {function.__name__}", True))
        self._objects.append((function, function.__name__, True))

    def _read_attributes(self, value: object, name: str, guarded: bool) -> None:
        space = getattr(value, "__dict__", {})
        readers = {key: partial(space.get, key) for key in list(space) if isinstance(key, str)}
        if not isinstance(value, type | ModuleType | FunctionType):
            # Setting one of these would hide the value that the class has.
            inherited = (item for base in type(value).__mro__ for item in vars(base).items())
            hidden = [key for key, default in inherited if isinstance(default, _SCALARS)]
            readers |= {key: partial(space.get, key, _ABSENT) for key in hidden}
            readers |= {
                m.__name__: partial(m.__get__, value) for m in slot_descriptors(type(value))
            }
        takes_all = not _LISTS_ATTRIBUTES.isdisjoint(self._attributes)
        for key, read in readers.items():
            uses = list(self._attributes.get(key, ()))
            if isinstance(value, type):
                is_implicit = key == "setup" or (key[:2] == "__" and callable(space[key]))
                is_implicit &= key.strip("_") not in _NOT_TRACED
            else:
                is_implicit = takes_all and not isinstance(value, ModuleType) and key[:2] != "__"
            is_named = key in self._strings and "getattr" in self._attributes
            for steps in uses + [()] * (is_implicit or is_named):
                if (attempt := (id(value), key, steps, guarded)) not in self._tried:
                    self._tried.add(attempt)
                    self._take(value, key, read, steps, f"{name}.{key}", guarded)


def _read(read: _Reader) -> object:
    try:
        return read()
    except (LookupError, ValueError, AttributeError, TypeError):
        return _ABSENT


def _step(value: Any, step: tuple[str, Any]) -> object:
    return getattr(value, step[1]) if step[0] == "." else value[step[1]]


def _scalar_text(value: object) -> str:
    return hex(value) if isinstance(value, int) and abs(value) >= 2**64 else repr(value)


def _token(value: object) -> tuple[object, str | None]:
    """What must stay the same of `value`, beyond those of its parts that are guarded."""
    if isinstance(value, FunctionType) and is_user_module(value.__globals__.get("__name__")):
        return Identity(value.__code__), None
    if type(value) in (dict, list, set, partial, MethodType) or _frozen_model(value):
        return type(value), None
    if isinstance(value, tuple):
        return (type(value), len(value) <= _MOST_GUARDED_ITEMS or Identity(value)), None
    is_array = isinstance(value, jax.Array | np.ndarray)
    return Identity(value), f"{array_type(value)} at {id(value):#x}" if is_array else None


def _frozen_model(value: object) -> Model | None:
    """The model of a module such as linen's, whose fields cannot change and so need no guards."""
    return None if isinstance(value, Model) else find_model(value)


def _computes_attributes(value: object) -> bool:
    """Whether this is a settings object, such as absl's flags, whose attributes are not stored."""
    kind = type(value)
    is_own = is_user_module(kind.__module__) and _frozen_model(value) is None
    return is_own and hasattr(kind, "__getattr__")


def _top(module: object) -> str:
    return str(module).partition(".")[0]


def _package(value: object) -> str:
    return _top(getattr(value, "__module__", None))


@functools.lru_cache(maxsize=1024)
def _loads(code: CodeType) -> list[tuple[str, str, _Steps]]:
    """What `code` and the code within it load: each kind, name, and the steps that follow."""
    found: dict[tuple[str, str, _Steps], None] = {}
    for inner in nested_code(code):
        instructions = [i for i in dis.get_instructions(inner) if i.opname != "EXTENDED_ARG"]
        for position, instruction in enumerate(instructions):
            if (kind := _LOADS.get(instruction.opname)) and isinstance(instruction.argval, str):
                steps = () if kind == "string" else tuple(_steps(instructions, position + 1))
                found[kind, instruction.argval, steps] = None
    return list(found)


_LOADS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), "global"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "free"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "attribute"),
    "IMPORT_NAME": "import",
    "LOAD_CONST": "string",
}


def _steps(instructions: list[dis.Instruction], position: int) -> Iterator[tuple[str, object]]:
    """The attributes and constant keys taken from `position` on. "=" ends those that only store."""
    while True:
        ahead = instructions[position : position + 4]
        kinds = " ".join(map(_role, ahead)) + " "
        if kinds.startswith(("get constant call ", "get constant constant call ")):
            yield "[]", ahead[1].argval
            return
        if kinds.startswith(("attribute ", "get ")):
            yield ".", ahead[0].argval
            position += 1
        elif kinds.startswith("constant item "):
            yield "[]", ahead[0].argval
            position += 2
        else:
            if kinds.startswith(("constant STORE_SUBSCR ", "STORE_ATTR ")):
                yield "=", None
            return


def _role(instruction: dis.Instruction) -> str:
    name = instruction.opname
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return "get" if instruction.argval == "get" else "attribute"
    if name in ("LOAD_CONST", "LOAD_SMALL_INT") and not isinstance(instruction.argval, slice):
        return "constant"
    if name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
        return "item"
    return "call" if name in ("PRECALL", "CALL") else name
