"""Item vectors, from the files that people save them in."""

from jaxfluid.tdm.vectors._read import read_vectors as read_vectors
