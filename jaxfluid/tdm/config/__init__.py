"""Reads PaddleRec's and FleetRec's YAML configs into one validated `TdmConfig`."""

from jaxfluid.tdm.config._load import load_config
from jaxfluid.tdm.config._types import InferRun, KeyedPath, TdmConfig, TrainRun

__all__ = ["load_config"]
