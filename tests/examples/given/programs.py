"""A small image classifier that Paddle exported."""

import shutil
from pathlib import Path

shutil.copytree(Path(__file__).parents[2] / "paddle/program/models/v33/convnet", "inference")
