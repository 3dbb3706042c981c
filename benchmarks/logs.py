"""Times `read_log` on N and on 10 N rows of each kind of file.

python -m benchmarks.logs [--rows 500000]
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import jaxfluid as jf
from benchmarks.harness import interleave
from benchmarks.report import print_table


def write_logs(folder: Path, rows: int) -> Iterator[tuple[str, Path]]:
    """The same events in each form. Users and items grow in number with the rows."""
    rng = np.random.default_rng(0)
    users, items = (rng.integers(0, max(rows // share, 1), rows) for share in (20, 50))
    times = pa.array(rng.integers(1_600_000_000, 1_700_000_000, rows))
    table = pa.table({"user": users, "item": items, "timestamp": times})

    pyarrow.csv.write_csv(table, path := folder / f"{rows}.csv")
    yield "CSV, Unix times", path

    pq.write_table(table, path := folder / f"{rows}.parquet")
    yield "Parquet", path

    dates = pc.strftime(times.cast(pa.timestamp("s")), "%d/%m/%Y %I:%M:%S %p")
    path = folder / f"{rows}.messy.csv"
    pyarrow.csv.write_csv(table.set_column(2, "Date", dates), path)
    text = "Clicks\n\n" + path.read_text().replace(",", ";").replace('AM"\n', 'AM"\n;;\n')
    path.write_text(text, "utf-16", newline="\r\n")
    yield "UTF-16, title, blank rows, text dates", path

    grouped = table.group_by("user").aggregate([("item", "list")]).to_pydict()
    lines = zip(grouped["user"], grouped["item_list"], strict=True)
    path = folder / f"{rows}.txt"
    path.write_text("".join(" ".join(map(str, [user, *seen])) + "\n" for user, seen in lines))
    yield "A line for each user", path


def seconds(path: Path, rows: int) -> float:
    start = time.perf_counter()
    log = jf.tdm.read_log(path)
    elapsed = time.perf_counter() - start
    assert len(log.events) == rows
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="N")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = args.rows, 10 * args.rows
    with tempfile.TemporaryDirectory() as folder:
        files = {rows: dict(write_logs(Path(folder), rows)) for rows in sizes}
        results = []
        for kind in files[args.rows]:
            runs = {str(n): functools.partial(seconds, files[n][kind], n) for n in sizes}
            small, large = interleave(runs, args.rounds).values()
            results.append([kind, f"{small:.3f} s", f"{large:.3f} s", f"{large / small:.1f}"])
    print_table(
        ["File", *(f"{n:,} rows" for n in sizes), "Ratio"], results, f"pyarrow {pa.__version__}"
    )


if __name__ == "__main__":
    main()
