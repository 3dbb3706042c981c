"""Programs as ONNX: a jaxpr, lowered by a rule for each primitive. It needs the extra `onnx`."""

# Importing these fills the table of rules.
from jaxfluid.export.onnx import _control, _elementwise, _indexing, _products, _reductions, _shapes
from jaxfluid.export.onnx._model import to_onnx
