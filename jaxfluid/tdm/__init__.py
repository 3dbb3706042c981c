"""Tree-based retrieval (TDM): the tree, its sampler, the network, beam search and the trainer."""

from jaxfluid.tdm._checkpoints import from_paddle
from jaxfluid.tdm._demo import DemoResult, demo
from jaxfluid.tdm._index import SearchIndex
from jaxfluid.tdm._infer import SearchReport, infer
from jaxfluid.tdm._network import TDM
from jaxfluid.tdm._sampler import TreeTables, tdm_child, tdm_sampler
from jaxfluid.tdm._search import beam_path, search
from jaxfluid.tdm._trainer import TdmTrainer, train
from jaxfluid.tdm._vectors import read_vectors
from jaxfluid.tdm.config import load_config
from jaxfluid.tdm.log import ItemFeatures, Log, read_item_features, read_log, write_recommendations
from jaxfluid.tdm.recommender import Evaluation, Quality, RebuildReport, Recommender
from jaxfluid.tdm.tree import Tree, build_tree, vectors_from_log

__all__ = [
    "TDM",
    "DemoResult",
    "Evaluation",
    "ItemFeatures",
    "Log",
    "Quality",
    "RebuildReport",
    "Recommender",
    "SearchIndex",
    "SearchReport",
    "TdmTrainer",
    "Tree",
    "TreeTables",
    "beam_path",
    "build_tree",
    "demo",
    "from_paddle",
    "infer",
    "load_config",
    "read_item_features",
    "read_log",
    "read_vectors",
    "search",
    "tdm_child",
    "tdm_sampler",
    "train",
    "vectors_from_log",
    "write_recommendations",
]
