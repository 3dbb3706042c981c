"""The reader's files: one linear layer and its optimizer, as real Paddle saved them."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[2] / "paddle" / "formats" / "fixtures"

shutil.copy(FIXTURES / "v33/state.pdparams", "model.pdparams")
shutil.copy(FIXTURES / "v33/state.pdopt", "model.pdopt")
shutil.copy(FIXTURES / "v18/combined/params", "params")
shutil.copytree(FIXTURES / "v18/uncombined", "save_dir")
