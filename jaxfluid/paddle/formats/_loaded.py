"""The result of reading weights, whatever their format."""

import dataclasses
from pathlib import Path

from jaxfluid._pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What a file or folder of weights holds.

    Attributes:
        format: its kind, in words.
        value: an array, a `SelectedRows`, or a tree of them.
        automatic_names: structured key to Paddle's automatic name, where the files record both.
        program: the program file that the weights belong to, if there is one.
        frozen: the variables that the files mark as not trainable.
        has_checksums: whether reading the arrays verifies every byte.
    """

    format: str
    value: PyTree
    automatic_names: dict[str, str] = dataclasses.field(default_factory=dict)
    program: Path | None = None
    frozen: frozenset[str] = frozenset()
    has_checksums: bool = False
