"""Paddle's saved programs, run on XLA.

`_protobuf` and `_pir` parse a file into a `Graph`. `_planner` prunes it and binds each op to its
entry of `_table`, which the modules in `ops` fill. `_run` traces that `Plan`, for the layer in
`_layer`.
"""

from jaxfluid.paddle.program import _structure, ops
from jaxfluid.paddle.program._graph import Declared
from jaxfluid.paddle.program._layer import ImportedLayer, make_layer, state_keys
from jaxfluid.paddle.program._planner import make_plan
from jaxfluid.paddle.program._read import read_graph, starts_as_program, stored_variables
from jaxfluid.paddle.program._summary import ProgramSummary, summarize
from jaxfluid.paddle.program._table import OpContext, supported_ops
from jaxfluid.paddle.program._table import op as register_op
from jaxfluid.paddle.program._write_back import as_in_program

__all__ = [
    "Declared",
    "ImportedLayer",
    "OpContext",
    "ProgramSummary",
    "as_in_program",
    "make_layer",
    "make_plan",
    "read_graph",
    "register_op",
    "starts_as_program",
    "stored_variables",
    "summarize",
    "supported_ops",
]
