"""Export the ops that draw at random with a real Paddle, and store them with its draws.

    .venv-paddle18/bin/python tests/paddle/ops/draws/generate.py   # and 26, and 33

The archives are laid out as those of `op_rows`. Each output holds independent draws along its
first axis.
"""

import importlib
import sys
from pathlib import Path

import paddle

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.with_name("op_rows")))
rows = importlib.import_module("generate")
rows.TOPIC, rows.CHOSEN = ["draw"], sys.argv[1:]
rows.ARCHIVE = HERE / f"v{rows.MAJOR}{rows.MINOR}.tar.xz"
if rows.MAJOR > 1:
    paddle.seed(0)
rows.main()
