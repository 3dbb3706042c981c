"""The front door for files: saves pytrees, persistables and programs, and opens them again.

`_load.classify` says what a path is, and the work is then handed to `checkpoint` or `paddle`.
"""

from jaxfluid.checkpoint import save
from jaxfluid.io._convert import convert
from jaxfluid.io._inspect import Entry, Inspection, inspect
from jaxfluid.io._load import load
from jaxfluid.io._persistables import load_persistables, save_persistables
from jaxfluid.io._programs import load_program, save_program, write_program

__all__ = [
    "Entry",
    "Inspection",
    "convert",
    "inspect",
    "load",
    "load_persistables",
    "load_program",
    "save",
    "save_persistables",
    "save_program",
]
