"""Tree-based retrieval (TDM): the tree, its sampler, the network, beam search and the trainer."""

from jaxfluid.tdm._model import TDM as TDM
from jaxfluid.tdm._sampler import TreeTables as TreeTables
from jaxfluid.tdm._sampler import tdm_child as tdm_child
from jaxfluid.tdm._sampler import tdm_sampler as tdm_sampler
from jaxfluid.tdm._search import search as search
from jaxfluid.tdm._tree import Tree as Tree
