"""Tree-based retrieval (TDM): the tree, its sampler, the network, beam search and the trainer."""

from jaxfluid.tdm._tree import Tree as Tree
