"""A table of item vectors, and a click log."""

from pathlib import Path

vectors = [f"item{n},{n % 7 / 2},{n % 11 / 4}" for n in range(100)]
Path("vectors.csv").write_text("\n".join(["id,x,y", *vectors]))
clicks = [f"user{n // 8},item{n % 100},{n}" for n in range(400)]
Path("clicks.csv").write_text("\n".join(["user,item,timestamp", *clicks]))
