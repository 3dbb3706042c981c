"""The reader's own text files."""

from pathlib import Path

Path("data/train").mkdir(parents=True)
Path("data/train/part-0").write_text("".join(f"0.5 -1 {i} 2\t{i % 13}\n" for i in range(512)))
