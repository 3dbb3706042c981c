"""A small image classifier and a small detector that Paddle exported."""

import shutil
import tarfile
from pathlib import Path

shutil.copytree(Path(__file__).parents[2] / "paddle/program/models/v33/convnet", "inference")
with tarfile.open(Path(__file__).parents[2] / "paddle/program/deployed/v33.tar.xz") as archive:
    archive.extractall("deployed", filter="data")
Path("deployed/picodet").rename("detector")
