"""What a compiled program moves, read from its HLO text. Sizes are bytes on one device."""

import math
import re

COLLECTIVES = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-(?:permute|broadcast)"


def result_sizes(compiled, operations):
    """The size of the result of each instruction whose name matches `operations`."""
    results = re.findall(rf" = (.*?) (?:{operations})(?:-done)?\(", compiled.as_text())
    return [sum(map(_size, re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", text))) for text in results]


def _size(shape):
    _, bits, sizes = shape
    return math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
