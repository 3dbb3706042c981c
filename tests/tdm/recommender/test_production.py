"""A shop whose customers keep to one aisle, have favourites, and return some things."""

import collections
import itertools
import json

import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm import Recommender
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._leakage import TrainedLog
from jaxfluid.tdm.recommender._signals import Signals
from jaxfluid.tdm.recommender._update import joined

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

AISLES, SIZE, START, LATER = 8, 40, 1_704_067_200, "2024-01-09"
WEIGHTS = {"buy": 1, "view": 0, "refund": -1}
OPTIONS = {"dim": 16, "history": 4, "epochs": 3, "candidates": 16, "beam": 4, "quiet": True}


def shop():
    random, rows = np.random.default_rng(0), []
    for user in range(160):
        aisle, own = user % AISLES, random.choice(SIZE, 3, replace=False)
        rows += [(user, "dud", START + 1, "buy"), (user, "dud", START + 2, "refund")]
        rows.append((user, "advert", START + 3, "view"))
        for day, hour in itertools.product(range(10), (9, 17)):
            item = random.choice(own) if random.random() < 0.5 else random.integers(SIZE)
            rows.append((user, f"{aisle}-{item}", START + (24 * day + hour) * 3600, "buy"))
    return [dict(zip(("user", "item", "time", "event"), row, strict=True)) for row in rows]


ROWS = shop()
EARLY = [row for row in ROWS if row["time"] < START + 8 * 86_400]
FEATURES = {
    f"{aisle}-{item}": {"aisle": f"a{aisle}", "price": item}
    for aisle in range(AISLES)
    for item in range(SIZE + 1)
}


def bought(rows):
    found = collections.defaultdict(list)
    for row in rows:
        found[row["user"]] += [row["item"]] * ("-" in row["item"])
    return list(found.values())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "model"
    options = {"weights": WEIGHTS, "item_features": FEATURES, "hold_out_since": LATER}
    Recommender.fit(ROWS, **options, **OPTIONS).save(path)
    return Recommender.load(path)


def test_only_likes_count_and_repeats_follow_from_the_log(model):
    assert not {"dud", "advert"} & set(model.items)
    assert not model.settings.exclude_seen
    histories = bought(EARLY)
    assert (
        np.mean(
            [
                best in own
                for (best,), own in zip(model.recommend(histories, 1), histories, strict=True)
            ]
        )
        > 0.9
    )


def test_a_fit_without_weights_says_what_it_found(capsys, monkeypatch):
    monkeypatch.setattr(jf.tdm.recommender._fit.Fitter, "fit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Recommender.fit(ROWS)
    assert "'event' has 'buy' (3,360), 'refund' (160), 'view' (160)" in capsys.readouterr().out


def test_a_split_by_date_matches_counting_by_hand(model):
    result, before = model.evaluate(ROWS, 3, since=LATER), bought(EARLY)
    later = [set(whole[16:]) for whole in bought(ROWS)]
    found = model.recommend(before, 3)
    recalls = [
        len(want & set(got)) / min(3, len(want)) for want, got in zip(later, found, strict=True)
    ]
    assert result.beam.recall == pytest.approx(np.mean(recalls))
    assert result.beam.recall_error == pytest.approx(np.std(recalls, ddof=1) / 160**0.5)
    assert result.beam.recall > 0.9 * result.favourites.recall > 10 * result.popularity.recall
    with pytest.raises(jf.JaxfluidError, match="trained on events since 2024-01-08"):
        model.evaluate(ROWS, since="2024-01-08")
    with pytest.raises(jf.JaxfluidError, match="weights=False"):
        model.evaluate(ROWS, since=LATER, event_column=False)


def test_an_item_without_events_is_placed_by_its_features(model):
    assert {item[0] for item in model.similar_items(["3-40"], 5)[0]} == {"3"}
    cold = [f"{aisle}-40" for aisle in range(AISLES)]
    assert model.recommend(bought(EARLY)[:8], 1, allow=cold) == [[item] for item in cold]
    grown = model.add_items(item_features=[{"id": "new", "Aisle": "A5"}])
    assert "new" in grown.recommend([bought(EARLY)[5]], 42)[0]
    with pytest.warns(jf.JaxfluidWarning, match="no feature that an item with events has: 'odd'"):
        assert (
            model.add_items(item_features={"odd": {"aisle": "none of them"}}).items == model.items
        )


def test_a_narrow_filter_fills_the_list_as_ranking_everything_does(model):
    allow, histories = [f"{aisle}-{i}" for aisle in (6, 7) for i in range(5)], bought(EARLY)[:3]
    everything = model.scored(histories, 1000, beam=len(model.items))
    for found, whole in zip(
        model.scored(histories, 6, allow=allow, deny=["7-1", "?"]), everything, strict=True
    ):
        expected = [pair for pair in whole if pair[0] in allow and pair[0] != "7-1"][:6]
        assert dict(found) == pytest.approx(dict(expected), abs=1e-4)
    assert model.recommend([["0-1"], []], allow=["0-1"], exclude_seen=True) == [[], ["0-1"]]
    assert model.recommend([["0-1"]], allow=[]) == [[]]
    with pytest.raises(jf.JaxfluidError, match="none of the items in allow"):
        model.recommend([["0-1"]], allow=[7])


def test_long_lists_and_long_histories_leave_out_all_that_was_seen(model):
    history = [f"0-{i}" for i in range(30)] + ["0-35"] * 2000
    (found,) = model.recommend([history], 300, exclude_seen=True)
    assert len(found) == len(model.items) - 31 == len(set(found) - set(history))


def test_similar_items_and_query_vectors_agree_with_the_embeddings(model):
    rows = model.item_embeddings
    cosines = rows @ rows[5] / np.linalg.norm(rows, axis=1)
    expected = [model.items[i] for i in np.argsort(-cosines)[1:5]]
    assert model.similar_items([model.items[5]], 3, deny=expected[:1]) == [expected[1:]]
    query, nothing = model.query_vectors([["2-1", "2-5"], []])
    assert model.items[np.argmax(rows @ query)][0] == "2" and not nothing.any()


def test_a_stream_reads_its_histories_as_it_goes_and_weighs_a_log(model):
    endless = model.stream(itertools.repeat(["1-1"]), 1000)
    assert dict(next(endless)) == pytest.approx(dict(model.scored([["1-1"]], 1000)[0]), abs=1e-4)
    log = jf.tdm.read_log({"user": [1, 1], "item": ["1-1", "1-2"], "event": ["buy", "view"]})
    assert [*model.stream(log, 5, exclude_seen=True)] == model.scored(
        [["1-1"]], 5, deny=["1-1", "1-2"]
    )


def test_the_export_recommends_the_same(model, tmp_path):
    model.export(tmp_path / "program", 4, exclude_seen=True, deny=["0-7"])
    program, params, buffers = jf.load_program(tmp_path / "program")
    assert tuple(json.loads(np.asarray(buffers["item_ids"]).tobytes())) == model.items
    histories = [bought(EARLY)[0], [], [f"1-{i}" for i in range(9)] + ["1-9"] * 60]
    padded = np.full((3, 80), -1, np.int32)
    for row, history in zip(padded, histories, strict=True):
        row[3 : 3 + len(history)] = [model.items.index(item) for item in history]
    (items, scores), _ = program(params, buffers, padded)
    for got, values, expected in zip(
        items.tolist(),
        scores.tolist(),
        model.scored(histories, 4, exclude_seen=True, deny=["0-7"]),
        strict=True,
    ):
        assert dict(zip([model.items[i] for i in got], values, strict=True)) == pytest.approx(
            dict(expected), abs=1e-4
        )


def test_an_update_learns_new_events_users_and_items_once(model):
    today = [
        {"user": f"new {user}", "item": item, "time": START + 9 * 86_400 + at, "event": "buy"}
        for user in range(40)
        for at, item in enumerate(["4-1", "hit", "4-40", "0-0", "hit"])
    ]
    new = model.remove_items(["0-0"]).update([*EARLY, *today], quiet=True)
    assert set(new.items) == {*model.items, "hit"} - {"0-0"}
    assert "hit" in new.recommend([["4-1"]], 3)[0]
    assert new.recommend([[]], 1) == [["hit"]]
    assert (
        new._searcher.counts.sum()
        == 160 * 17 - 160 - sum(h.count("0-0") for h in bought(EARLY)) + 160
    )
    assert new.update(today, quiet=True).item_embeddings.tolist() == new.item_embeddings.tolist()
    with pytest.raises(jf.JaxfluidError, match="trained on these last items"):
        new.evaluate(today)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"a": [1, 2], "b": [3]}, {"b": [4], "c": [1]}, [[1, 2], [3, 4], [1]]),
        ({"a": [1, 2], "b": [3]}, {"b": [3, 4], "a": [1, 2]}, [[1, 2], [3, 4]]),
        ({"a": [1], "b": [3], "c": [5]}, {"a": [1], "b": [2], "c": [2]}, [[1, 1], [3, 2], [5, 2]]),
        ([[1, 2], [3]], [[1, 2, 5], [4]], [[1, 2, 5], [3], [4]]),
    ],
)
def test_logs_without_times_are_joined_by_their_histories(old, new, expected):
    old, new = (jf.tdm.read_log(log) for log in (old, new))
    whole, is_new = joined(
        *(TrainedLog.of(x, Histories.of_log(x, None)) for x in (old, new)), new.anonymous
    )
    truth = jf.tdm.read_log(expected)
    truth = TrainedLog.of(truth, Histories.of_log(truth, None)).histories
    assert whole.histories.items.tolist() == truth.items.tolist()
    assert whole.histories.offsets.tolist() == truth.offsets.tolist()
    assert is_new.sum() == len(truth.items) - len(old.events)


def test_an_update_tells_events_of_one_day_apart_and_needs_their_times(model):
    row = {"user": 1, "item": "a", "date": "2024-01-31"}
    logs = [jf.tdm.read_log([row | {"event": e} for e in kinds]) for kinds in (["view"], ["buy"])]
    old, new = (TrainedLog.of(log, Histories.of_log(log, WEIGHTS)) for log in logs)
    assert joined(old, new, False)[0].histories.weights.tolist() == [0, 1]
    for time in ("03/04/2024", 7):
        with pytest.raises(jf.JaxfluidError, match="none of the same kind"):
            model.update([row | {"date": time, "event": "buy"}])
    with pytest.raises(jf.JaxfluidError, match="nothing to learn"):
        model.update(ROWS, hold_out_since="2020-01-01")


def test_a_refund_takes_back_only_what_comes_before_it_and_only_once_it_is_known():
    events = Histories(np.array([0, 4]), np.array([1, 2, 1, 1]), None, np.float32([1, 1, -1, 2]))
    assert events.is_like.tolist() == [False, True, False, True]
    assert events.first(np.array([2])).likes().items.tolist() == [1, 2]


def test_neighbours_match_counting_every_pair(monkeypatch):
    monkeypatch.setattr(jf.tdm.recommender._signals, "_MOST_PAIRS", 500)
    random = np.random.default_rng(0)
    lists = [random.integers(12, size=size).tolist() for size in (1, 5, 30, 50)]
    pairs = np.zeros((13, 13, 2))
    for items in lists:
        for (i, a), (j, b) in itertools.permutations(enumerate(items), 2):
            if a != b and abs(j - i) <= 20:
                pairs[a, b] += (1 if j > i else 0.3) * 0.6 ** abs(j - i), abs(j - i) ** -0.3
    scales = (np.bincount(np.concatenate(lists), minlength=13) + 2) ** -0.5
    pairs *= np.outer(scales, scales)[..., None]
    found = Signals.of(Histories.of(lists), 13).matrix().toarray()
    for got, expected in zip((found.real, found.imag), np.moveaxis(pairs, -1, 0), strict=True):
        np.testing.assert_allclose(got / got.max(), expected / expected.max(), atol=1e-5)


def test_the_default_search_keeps_the_exact_list(monkeypatch):
    monkeypatch.setattr(jf.tdm.recommender._fit, "SMALL", 0)
    monkeypatch.setattr(jf.tdm.recommender._sizing, "_GATHERING", 0.01)
    options = OPTIONS | {"beam": None, "candidates": 0, "branching": 4, "rebuild": False}
    model, histories = Recommender.fit(EARLY, weights=WEIGHTS, **options), bought(EARLY)
    pairs = zip(model.recommend(histories), model.recommend(histories, beam=10**6), strict=True)
    assert np.mean([len(set(found) & set(exact)) for found, exact in pairs]) >= 9.5
    assert model.settings.beam < model.tree.layer_sizes[-2]
