"""Python control flow on traced values.

`_source` finds a function's syntax tree. `_jumps` and `_rewrite` turn its statements into calls to
`_operators`, which run them as Python while the conditions are known. Otherwise `_branch` and
`_loop` trace the blocks, see through `_slots` what they wrote, and emit `lax.cond` and loops.
"""

from jaxfluid.jit.flow._bound import check_overflow
from jaxfluid.jit.flow._branch import branch
from jaxfluid.jit.flow._capture import capture, capture_inline
from jaxfluid.jit.flow._convert import converted_source
from jaxfluid.jit.flow._loop import loop
from jaxfluid.jit.flow._operators import truth

__all__ = [
    "branch",
    "capture",
    "capture_inline",
    "check_overflow",
    "converted_source",
    "loop",
    "truth",
]
