"""The front door for files: saves pytrees and persistables, and opens them again."""

from jaxfluid.io._persistables import load_persistables, save_persistables
from jaxfluid.io._trees import load, save

__all__ = ["load", "load_persistables", "save", "save_persistables"]
