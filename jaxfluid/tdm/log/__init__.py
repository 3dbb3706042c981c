"""Click logs: who touched which item, and when.

`read_log` has `_sources` turn its source into `Events`, most often by way of a table whose columns
`_columns` and `_time_columns` recognise. It drops incomplete rows, and `_times` sorts the rest.
"""

from jaxfluid.tdm.log._features import ItemFeatures, read_item_features, read_item_ids
from jaxfluid.tdm.log._log import Log, read_log
from jaxfluid.tdm.log._types import EventTypes, Weights, checked_weights
from jaxfluid.tdm.log._write import (
    Scored,
    check_recommendations,
    write_recommendations,
    write_vectors,
)
