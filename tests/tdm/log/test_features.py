"""Tables of items, in the forms that people keep them in."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxfluid as jf
from jaxfluid.tdm.log import read_item_ids

RECORDS = [
    {"item": "007", "genre": ["Jazz", "live"], "price": 9.5, "brand_id": 3, "v": [0.5, -1.0]},
    {"item": "b", "genre": ["jazz"], "price": None, "brand_id": 4, "v": None},
]
TEXTS = [
    'item,genre,price,brand_id,v\n007,Jazz|live,9.5,3,"[0.5, -1.0]"\nb,jazz,,4,\n',
    "Our stock\n\nID;Genre;Price;Brand ID;V\n'007;JAZZ, Live;9,5;3;0.5 -1\n;;;;\nb;Jazz;N/A;4;\n",
    "\n".join(map(json.dumps, RECORDS)),
]


def described(source):
    features = jf.tdm.read_item_features(source)
    return {
        item: {word for word, has in zip(features.words, words, strict=True) if has}
        | {(name, x) for name, x in zip(features.measures, values, strict=True) if not np.isnan(x)}
        for item, words, values in zip(
            features.items, features.has.toarray(), features.values, strict=True
        )
    }


def test_every_form_gives_the_same_features(tmp_path):
    expected = {
        "007": {
            "genre=jazz",
            "genre=live",
            "brandid=3",
            ("price", 9.5),
            ("v[0]", 0.5),
            ("v[1]", -1),
        },
        "b": {"genre=jazz", "brandid=4"},
    }
    paths = [tmp_path / f"{n}.txt" for n in range(len(TEXTS))]
    for path, text in zip(paths, TEXTS, strict=True):
        path.write_text(text)
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "items.parquet")
    by_id = {row["item"]: row for row in RECORDS}
    for source in (*paths, tmp_path / "items.parquet", RECORDS, by_id):
        assert described(source) == expected
    assert described({7: np.float32([1, 2])}) == {"7": {("features[0]", 1), ("features[1]", 2)}}


@pytest.mark.parametrize(
    "cells",
    [
        ("1,200.5", "950"),
        ("1.200,5", "950"),
        ("$1 200.50", "$950"),
        (1200.5, 950),
        ("1200,5", "950"),
    ],
)
def test_numbers_as_people_write_them(cells):
    columns = {"id": ["a", "b", "c", "Total"], "movie": list("wxyz")}
    found = jf.tdm.read_item_features(columns | {"price_paid": [*cells, "N/A", None]})
    assert found.items == ["a", "b", "c"]
    np.testing.assert_array_equal(found.values[:, 0], [1200.5, 950, np.nan])


def test_whole_numbers_are_a_vector_unless_they_could_be_tags():
    source = {"id": ["a", "b"], "hot": [[1, 0, 0], [0, 0, 1]], "tags": [[3, 4], [4, 5]]}
    found = jf.tdm.read_item_features(source)
    assert found.values.tolist() == source["hot"]
    assert found.words == ["tags=3", "tags=4", "tags=5"]
    assert jf.tdm.read_item_features({"a": [3, 4]}).values.tolist() == [[3, 4]]


def test_newer_features_replace_those_of_the_same_items():
    old, new = map(jf.tdm.read_item_features, (RECORDS, {"b": {"size": 2}, "c": {"genre": "folk"}}))
    assert described(old.merged(new)) == described(old) | described(new)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ([{"name": "a", "kind": "x"}], "`item` or `id`"),
        ([{"id": "a", "kind": "x"}, {"id": "a", "kind": "y"}], "one row for each item"),
        ({"a": [0.5, 1.0], "b": [0.5]}, "not every vector is 2 numbers"),
        ([{"id": "a"}], "no features"),
        (np.ones((2, 2)), "dict from each id"),
    ],
)
def test_refusals(source, words):
    with pytest.raises(jf.JaxfluidError, match=words):
        jf.tdm.read_item_features(source)


@pytest.mark.parametrize(
    "text",
    [
        '["007", "New York"]',
        "007\nNew York\n",
        '\ufeff\'007,\r\n\r\n"New York"',
        "why,SKU\nold,007\n,New York",
    ],
)
def test_a_list_of_ids(tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    assert read_item_ids(tmp_path / "ids.csv") == ["007", "New York"]
