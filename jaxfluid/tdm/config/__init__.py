"""Reads PaddleRec's and FleetRec's YAML configs into one validated `TdmConfig`."""

from jaxfluid.tdm.config._load import load_config as load_config
from jaxfluid.tdm.config._types import Cluster as Cluster
from jaxfluid.tdm.config._types import Data as Data
from jaxfluid.tdm.config._types import Device as Device
from jaxfluid.tdm.config._types import Export as Export
from jaxfluid.tdm.config._types import InferRun as InferRun
from jaxfluid.tdm.config._types import ModelConfig as ModelConfig
from jaxfluid.tdm.config._types import OptimizerConfig as OptimizerConfig
from jaxfluid.tdm.config._types import Place as Place
from jaxfluid.tdm.config._types import Saving as Saving
from jaxfluid.tdm.config._types import TdmConfig as TdmConfig
from jaxfluid.tdm.config._types import TrainRun as TrainRun
from jaxfluid.tdm.config._types import TreeConfig as TreeConfig
