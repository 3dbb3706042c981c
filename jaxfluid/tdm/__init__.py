"""Tree-based retrieval (TDM): the tree, its sampler, the network, beam search and the trainer."""

from jaxfluid.tdm._cluster import build_tree as build_tree
from jaxfluid.tdm._cooccurrence import vectors_from_log as vectors_from_log
from jaxfluid.tdm._demo import DemoResult as DemoResult
from jaxfluid.tdm._demo import demo as demo
from jaxfluid.tdm._infer import SearchReport as SearchReport
from jaxfluid.tdm._jobs import infer as infer
from jaxfluid.tdm._jobs import train as train
from jaxfluid.tdm._model import TDM as TDM
from jaxfluid.tdm._paddle import from_paddle as from_paddle
from jaxfluid.tdm._sampler import TreeTables as TreeTables
from jaxfluid.tdm._sampler import tdm_child as tdm_child
from jaxfluid.tdm._sampler import tdm_sampler as tdm_sampler
from jaxfluid.tdm._search import search as search
from jaxfluid.tdm._trainer import TdmTrainer as TdmTrainer
from jaxfluid.tdm._tree import Tree as Tree
from jaxfluid.tdm._tree_ids import save_tree as save_tree
from jaxfluid.tdm.config import load_config as load_config
from jaxfluid.tdm.log import Log as Log
from jaxfluid.tdm.log import read_log as read_log
from jaxfluid.tdm.log import write_recommendations as write_recommendations
from jaxfluid.tdm.recommender import Evaluation as Evaluation
from jaxfluid.tdm.recommender import Quality as Quality
from jaxfluid.tdm.recommender import Rebuild as Rebuild
from jaxfluid.tdm.recommender import Recommender as Recommender
from jaxfluid.tdm.vectors import read_vectors as read_vectors
