"""Record the programs of `lod_rows.py` with a real Paddle, as `../packed/generate.py` does its own.

.venv-paddle18/bin/python tests/paddle/ops/detection/generate.py   # and 26
"""

import io
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.with_name("packed")), str(HERE.with_name("op_rows"))]

from lod_rows import IS_FLUID, ROWS  # noqa: E402
from packed.generate import files_of  # noqa: E402


def main():
    files = {name: files_of(row) for name, row in ROWS.items()}
    with tarfile.open(HERE / ("v18.tar.xz" if IS_FLUID else "v26.tar.xz"), "w:xz") as archive:
        for name, own in files.items():
            for file, data in own.items():
                member = tarfile.TarInfo(f"{name}/{file}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main()
