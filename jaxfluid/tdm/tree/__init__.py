"""The tree whose leaves are the items: its tables, its files, and how it is built and edited."""

from jaxfluid.tdm.tree._checks import CHILDREN, ITEM, LAYER, PARENT
from jaxfluid.tdm.tree._clustering import build_tree
from jaxfluid.tdm.tree._cooccurrence import item_vectors, vectors_from_log
from jaxfluid.tdm.tree._edits import add_leaves, remove_leaves
from jaxfluid.tdm.tree._files import NAMES, WRITER, surviving
from jaxfluid.tdm.tree._ids import IDS
from jaxfluid.tdm.tree._tree import INFO_KEY, LAYER_KEY, TRAVEL_KEY, Tree

__all__ = ["Tree", "build_tree", "vectors_from_log"]
