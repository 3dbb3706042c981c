"""A saved Paddle program as plain data, the same for protobuf and for PIR's JSON.

The parsers write control flow with three ops. "if" runs its first block or its second, and "while"
repeats its block, by the variable in the slot "Condition". "move" copies "X" to "Out", all at once.
Fluid's "recurrent" keeps its own slots, and has its step as a block. A traced layer may have
"custom_gradient", whose block is a `PyLayer`'s backward.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

Slots = Mapping[str, tuple[str, ...]]

DTYPE_ATTRIBUTES = ("dtype", "in_dtype", "out_dtype")


@dataclasses.dataclass(frozen=True)
class Declared:
    """A variable's type as the program gives it. None and a size of -1 mean unknown.

    Attributes:
        kind: "list" is PIR's list of tensors, and "array" a tensor array, which can grow.
        packed: whether its rows are several sequences end to end (Paddle's LoD).
    """

    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None
    kind: Literal["tensor", "list", "array", "other"] = "tensor"
    packed: bool = False

    def __str__(self) -> str:
        if self.shape is None:
            return self.kind
        return f"{self.dtype}{[None if size < 0 else size for size in self.shape]}"


@dataclasses.dataclass(frozen=True)
class Op:
    """One op. `inputs` and `outputs` name the variables in each slot that is not empty.

    PIR has positions in place of slots, so there the slots are "0", "1" and so on. `stopped` are
    the outputs whose `stop_gradient` the program sets.
    """

    type: str
    inputs: Slots
    outputs: Slots
    attributes: Mapping[str, Any]
    blocks: tuple["Block", ...] = ()
    stopped: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Block:
    """Ops in order. They read and overwrite the variables around them by name."""

    ops: tuple[Op, ...]

    def walk(self) -> Iterator[Op]:
        """Every op, those of inner blocks included."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A whole program.

    Attributes:
        pir: whether it came from PIR's JSON, whose ops have other names and operands.
        release: the major and minor number of the Paddle that wrote it.
        feeds: the input variables, in order.
        fetches: each output's name and its variable, in order.
        stored: the variables that are saved with the program, in the order of a combined file.
        op_counts: how often the file has each op.
        frozen: those of `stored` that the program marks as not trainable.
        is_traced: whether it is a live layer's trace, and no export. Each op then has its own mode.
        changing: those of `stored` whose values each call gives, even where they decide a shape.
    """

    pir: bool
    release: tuple[int, int]
    block: Block
    variables: Mapping[str, Declared]
    feeds: tuple[str, ...]
    fetches: tuple[tuple[str, str], ...]
    stored: tuple[str, ...]
    op_counts: Mapping[str, int]
    frozen: frozenset[str] = frozenset()
    is_traced: bool = False
    changing: frozenset[str] = frozenset()


def names(slots: Slots) -> list[str]:
    """The variables of all slots."""
    return [name for slot in slots.values() for name in slot]
