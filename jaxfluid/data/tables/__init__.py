"""The one reader of the tables that people save or type. It gives no column a meaning.

`read_file` opens a path. Parquet is a `Table` at once; other bytes are decoded as `Text`. Text is
JSON, `slot:value` lines, or delimited: `sniff` finds the delimiter and the header, and
`read_columns` or `Numbers` reads the rows. `from_frame` and `from_records` take what is in memory.
"""

from jaxfluid.data.tables._cells import (
    TEXT,
    as_array,
    as_ids,
    is_list,
    protect,
    sample,
    share,
    unprotect,
)
from jaxfluid.data.tables._delimited import Numbers, read_columns
from jaxfluid.data.tables._dialect import NUMBER, Dialect, as_float, sniff
from jaxfluid.data.tables._files import parsing_npy, read_file
from jaxfluid.data.tables._table import Table, frame_keys, from_frame, from_records, unnest
from jaxfluid.data.tables._text import Text, has_slots, is_json, read_json, read_slots
