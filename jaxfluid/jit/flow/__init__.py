"""Python control flow on traced values.

`_capture` traces a function as it is, and converts it only if that fails. `_convert` finds its
syntax tree, which `_rewrite` turns into calls to `_operators`. Those run as Python while the
conditions are known. Otherwise `_blocks` traces each block, sees through `_writes` what it wrote,
and emits `lax.cond` or a loop. `_numbers` and `_copies` keep Python's meaning for the numbers and
containers that come out. `_context` holds a capture's state, and words its errors.
"""

from jaxfluid.jit.flow._blocks import branch, loop
from jaxfluid.jit.flow._capture import capture, capture_inline
from jaxfluid.jit.flow._context import attempting, max_loop_steps
from jaxfluid.jit.flow._convert import converted_source, is_user_module, nested_code
from jaxfluid.jit.flow._operators import truth
