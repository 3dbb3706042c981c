"""Programs as StableHLO, which run without their source."""

from jaxfluid.export._export import export_program
from jaxfluid.export._exported import Export, ExportedLayer, Record
