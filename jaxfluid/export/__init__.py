"""Programs that run without their source: as StableHLO, and in `onnx/` as ONNX."""

from jaxfluid.export._export import export_program
from jaxfluid.export._layers import (
    Export,
    ExportedLayer,
    Record,
    StoredLayer,
    StoredState,
    Tuning,
    describe_stored,
)
from jaxfluid.export._signature import InputSpec, conform, order_feeds, register_value
