"""Paddle's saved programs: read, planned, and run on XLA.

`_read` parses a file into a `Graph`, by `_protobuf` or `_pir`. `_plan` prunes it, and has `_bind`
match each op to its entry in `paddle.ops`. `_run` traces that `Plan` for the layer in `_layer`,
`_apply` and `_evaluate` run each op, and `_feeds` has the inputs and outputs. The other modules are
for shapes that depend on the data, which docs/architecture.md explains.
"""

from jaxfluid.paddle._graph import Declared
from jaxfluid.paddle.program._buckets import Start
from jaxfluid.paddle.program._execute import Imported, ProgramLayer
from jaxfluid.paddle.program._feeds import WideInput
from jaxfluid.paddle.program._layer import ImportedLayer, as_in_program, make_layer, state_keys
from jaxfluid.paddle.program._pieces import Piece, run_in_pieces
from jaxfluid.paddle.program._pir import parse as parse_pir
from jaxfluid.paddle.program._plan import ProgramSummary, count_ops, make_plan, summarize
from jaxfluid.paddle.program._read import read_graph, starts_as_program, stored_variables

__all__ = ["ImportedLayer", "ProgramSummary"]
