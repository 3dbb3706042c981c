"""A small tagger and a small click model that Paddle 1.8 exported."""

import tarfile
from pathlib import Path

with tarfile.open(Path(__file__).parents[2] / "paddle/ops/packed/v18.tar.xz") as archive:
    for model in ("tagger", "click_model"):
        Path(model).mkdir()
        for name in ("__model__", "__params__"):
            Path(model, name).write_bytes(archive.extractfile(f"{model}/{name}").read())
