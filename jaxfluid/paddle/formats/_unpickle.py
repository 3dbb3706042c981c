"""Reading a pickle as inert data. No global is imported, and nothing is called."""

import dataclasses
import pickletools
from collections.abc import Container
from types import SimpleNamespace
from typing import Any, BinaryIO

_VALUES = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1", "BINFLOAT", "NONE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_RENAMED = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}


@dataclasses.dataclass(frozen=True)
class Global:
    """A class or function that a pickle names."""

    name: str


@dataclasses.dataclass(eq=False)
class Call:
    """A call that a pickle asks for, with the state and items that it then sets; or a dict."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)  # key, value, key, value, ...


def parse(file: BinaryIO, size: int, allowed: Container[str]) -> Any:
    """The pickled value, in lists, tuples, scalars, `Global`s and `Call`s. Raises ValueError."""
    machine = _Machine(allowed)
    # Reading a length that the file lacks must fail instead of allocating it.
    data = SimpleNamespace(read=lambda count: file.read(min(count, size)), readline=file.readline)
    try:
        for opcode, argument, _ in pickletools.genops(data):  # type: ignore[arg-type]
            machine.run(opcode.name, argument)
        (result,) = machine.stack
    # The warning is for a bad escape in a text argument, where warnings are errors.
    except (LookupError, OverflowError, DeprecationWarning):
        raise ValueError("it is damaged") from None
    return result


class _Machine:
    def __init__(self, allowed: Container[str]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._allowed = allowed

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _VALUES:
            stack.append(argument)
        elif opcode in ("NEWTRUE", "NEWFALSE"):
            stack.append(opcode == "NEWTRUE")
        elif opcode in _TUPLES or opcode == "TUPLE":
            stack.append(tuple(self._pop(_TUPLES.get(opcode))))
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if opcode == "EMPTY_LIST" else Call("dict"))
        elif opcode in ("APPEND", "APPENDS"):
            items = self._pop(1 if opcode == "APPEND" else None)
            self._top(list).extend(items)
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if opcode == "SETITEM" else None)
            self._top(Call).items.extend(items)
        elif opcode == "MARK":
            self._marks.append(len(stack))
        elif opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif opcode in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(
                self._global(*(argument.partition(" ")[::2] if argument else self._pop(2)))
            )
        elif opcode in ("REDUCE", "NEWOBJ"):
            args = self._top(tuple)
            stack.pop()
            stack[-1] = Call(self._top(Global).name, args)
        elif opcode == "BUILD":
            state = stack.pop()
            self._top(Call).state = state
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(
                f"it uses the pickle instruction {opcode}, which Paddle's files do not"
            )

    def _pop(self, count: int | None) -> list[Any]:
        """The top `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _top(self, kind: type) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise IndexError
        return self.stack[-1]

    def _global(self, module: Any, name: Any) -> Global:
        if not all(isinstance(part, str) and len(part) < 256 for part in (module, name)):
            raise IndexError
        full = f"{_RENAMED.get(module, module)}.{name}"
        if full not in self._allowed:
            raise ValueError(
                f"it refers to {full!r}, and jaxfluid runs no code from a file. "
                "Save only arrays, numbers, strings, lists and dicts"
            )
        return Global(full)
