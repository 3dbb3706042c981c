"""The delimiter and the header, for a caller that reads neither logs nor vectors."""

import pytest

from jaxfluid.data import tables

ROWS = "shop,low,high\nA,0.5,2\nB,1.5,4\n"


def sniffed(content, **options):
    text = tables.Text("sales", content.encode(), None)
    return text, tables.sniff(text, lambda cells: len({"shop", "low"} & set(cells)), **options)


@pytest.mark.parametrize("delimiter", "\t;,| ")
@pytest.mark.parametrize("above", ["", "Sales\n\n", "# remark\n", "sep={}\n"])
def test_columns_and_numbers_agree(delimiter, above):
    content = above.format(delimiter) + ROWS.replace(",", delimiter)
    table = tables.read_columns(*sniffed(content), if_ragged="")
    assert table.names == ["shop", "low", "high"]
    assert [table.ids(i).to_pylist() for i in (0, 1)] == [["A", "B"], ["0.5", "1.5"]]

    numbers = tables.Numbers(*sniffed(content, numeric=True), label_column=0)
    assert numbers.labels == ["A", "B"]
    assert numbers.matrix(with_labels=False).tolist() == [[0.5, 2], [1.5, 4]]
    assert table.where(1) == f"line {numbers.lines[1]}" == f"line {len(content.splitlines())}"
