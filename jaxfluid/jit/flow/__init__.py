"""Python control flow on traced values.

`_source` finds a function's syntax tree. `_jumps` and `_rewrite` turn its statements into calls to
`_operators`, which run them as Python while the conditions are known. Otherwise `_branch` and
`_loop` trace the blocks, see through `_slots` what they wrote, and emit `lax.cond` and loops.
`_expressions` sends arithmetic to `_numbers`, and writes to containers past `_copies`.
"""

from jaxfluid.jit.flow._blocks import branch, loop
from jaxfluid.jit.flow._capture import capture, capture_inline
from jaxfluid.jit.flow._convert import converted_source, is_user_module, nested_code
from jaxfluid.jit.flow._operators import truth

__all__ = [
    "branch",
    "capture",
    "capture_inline",
    "converted_source",
    "is_user_module",
    "loop",
    "nested_code",
    "truth",
]
