"""The reader's own tree and data."""

import numpy as np

import jaxfluid as jf

jf.tdm.Tree.balanced(8, branching=3).save("tree")
for name, count in (("train.txt", 256), ("test.txt", 16)):
    items = np.arange(count) % 8
    np.savetxt(name, np.column_stack([np.eye(8)[items], items]), "%g " * 7 + "%g\t%d")
