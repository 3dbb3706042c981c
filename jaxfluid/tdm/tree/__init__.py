"""The tree whose leaves are the items: its tables, its files, and how it is built and edited."""

from jaxfluid.tdm.tree._clustering import build_tree
from jaxfluid.tdm.tree._cooccurrence import item_vectors, vectors_from_log
from jaxfluid.tdm.tree._files import ID_LIST, TREE_FILES
from jaxfluid.tdm.tree._tables import CHILDREN, ITEM, LAYER, PARENT
from jaxfluid.tdm.tree._tree import INFO_KEY, LAYER_KEY, TRAVEL_KEY, Tree, add_leaves, remove_leaves

__all__ = ["Tree", "build_tree", "vectors_from_log"]
