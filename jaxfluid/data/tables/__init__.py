"""The one reader of people's tables, under logs and vectors."""

from jaxfluid.data.tables._decoding import as_utf8, is_parquet, lines, parsing_npy, read_parts
from jaxfluid.data.tables._parquet import Parquet
from jaxfluid.data.tables._spreadsheet import protect, unprotect
