import csv
import json

import pytest

from jaxfluid import errors
from jaxfluid.tdm import read_log, write_recommendations

AT_RISK = ["=1+1", "+1", "-2", "@SUM(A1)", "\t=1", "007", "1" * 20, "1e5", "1.50", "3-4", "MARCH1"]
AT_RISK += ["TRUE", "'007", "'7", "''=x", '="7"', " a", "a ", "12:30 pm", "$5"]
SAFE = ["42", "B00X1", "é", "a,b", 'a "b"', "a\nb", "'tis", "NA", "3fa85f64"]
IDS = AT_RISK + SAFE


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_ids_come_back_as_written(tmp_path, name):
    write_recommendations(tmp_path / name, IDS, [[(item, 0.5) for item in IDS]] * len(IDS))
    log = read_log(tmp_path / name)
    assert (log.users, log.histories()) == (IDS, [IDS] * len(IDS))


def test_csv_marks_what_a_spreadsheet_would_change(tmp_path):
    write_recommendations(tmp_path / "out.csv", IDS, [[(item, -0.5)] for item in IDS])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["user", "rank", "item", "score"]
    assert rows == [[cell, "1", cell, "-0.5"] for cell in ["'" + id for id in AT_RISK] + SAFE]


def test_jsonl_and_an_unknown_format(tmp_path):
    write_recommendations(tmp_path / "out.jsonl", ["007"], [[("=1", 0.5)]])
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert line == {"user": "007", "items": ["=1"], "scores": [0.5]}
    with pytest.raises(errors.ArgumentError, match="End it in .csv"):
        write_recommendations(tmp_path / "out.xlsx", [], [])
