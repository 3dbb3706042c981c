"""A log with planted structure: each item is followed by one of two others in its own group."""

import dataclasses
import gc
import json
import os
import signal
import threading
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm import Evaluation, Quality, Recommender
from jaxfluid.tdm.recommender._search import _compiled

pytestmark = pytest.mark.usefixtures("compile_once", "compile_quickly")

IDS = [f"{n:03d}" for n in range(57)] + ["12345678901234567890", "茶", "=1+1"]
SETTINGS = {"dim": 16, "history": 4, "branching": 8, "beam": 3, "dropout": 0.1, "epochs": 4}
OPTIONS = SETTINGS | {"batch_size": 64, "negatives": 16, "hold_out_last": True, "quiet": True}
VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"


def following(number):
    return [number // 10 * 10 + (number + step) % 10 for step in (1, 2)]


def planted(users=200):
    random, histories = np.random.default_rng(0), []
    for _ in range(users):
        walk = [random.integers(len(IDS))]
        while len(walk) < 5:
            walk.append(random.choice(following(walk[-1])))
        histories.append([IDS[number] for number in walk])
    return histories


LOG = planted()


@pytest.fixture(scope="module")
def progress(tmp_path_factory):
    return tmp_path_factory.mktemp("progress")


@pytest.fixture(scope="module")
def fitted(progress):
    return Recommender.fit(LOG, save_dir=progress, **OPTIONS)


@pytest.fixture(scope="module")
def saved(fitted, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    fitted.save(path)
    return path


def plain_scores(recommender, path, history):
    """Every item's score, in NumPy from the saved state dict."""
    state = {key: np.asarray(value) for key, value in jf.load(path).items()}
    rows = recommender.item_embeddings
    numbers = [recommender.items.index(item) for item in history[::-1][: SETTINGS["history"]]]
    vectors = (rows + state["inputs.weight"])[numbers]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    pooled = np.exp(3 * state["encoder.recency"][: len(numbers)]) @ vectors
    query = pooled / np.linalg.norm(pooled) * state["encoder.gain"] + 0.1 * state["encoder.bias"]
    return dict(
        zip(recommender.items, rows @ query * np.exp(state["encoder.log_length"]), strict=True)
    )


def ranked_scores(recommender, path, history):
    """The same after the ranker, with a dense row for each item and no candidates."""
    state = {key: np.asarray(value, float) for key, value in jf.load(path).items()}
    past = [recommender.items.index(item) for item in history[::-1][:32]]
    near, own, taste, last = (
        np.zeros((61, 2, 3)),
        np.zeros((60, 3)),
        np.zeros((60, 3)),
        np.zeros(60),
    )
    factors = state["signals.factors"]
    for back, item in reversed([*enumerate(past)]):
        votes = state["signals.strengths"][item, :, :, None] * np.exp(-back / np.array([1, 4, 32]))
        near[state["signals.neighbours"][item].astype(int)] += votes
        own[item] += np.exp(-back / np.array([4, 64, 1024]))
        taste += np.outer(factors @ factors[item], np.exp(-back / np.array([2, 8, 512])))
        last[item] = np.log(32 / (back + 1))
    learnt = list(plain_scores(recommender, path, history).values())
    whole = np.tile([np.log1p(len(past)), 1 - len(set(past)) / len(past)], (60, 1))
    columns = learnt, np.log1p(8 * near[:60].reshape(60, 6)), np.log1p(4 * own), last
    x = np.column_stack([*columns, state["signals.statistics"], np.arcsinh(10 * taste), whole])
    x = (x - state["ranker.mean"]) * state["ranker.scale"]
    within = x.clip(state["ranker.low"], state["ranker.high"])
    hidden = np.tanh(within @ state["ranker.hidden.weight"] + state["ranker.hidden.bias"])
    scores = x @ state["ranker.linear.weight"] + hidden @ state["ranker.out.weight"]
    return dict(zip(recommender.items, scores, strict=True))


def test_it_learns_what_follows_and_returns_ids_as_typed(fitted):
    assert sorted(fitted.items) == sorted(IDS)
    found = fitted.recommend([[item] for item in IDS], k=2)
    hits = [len({IDS[n] for n in following(i)} & set(two)) for i, two in enumerate(found)]
    assert np.mean(hits) > 1.7


@pytest.mark.parametrize("history", [["007"], LOG[0], IDS[5:45]], ids=["one", "five", "forty"])
def test_a_full_beam_is_brute_force_without_the_seen_items(fitted, saved, history):
    scores = ranked_scores(fitted, saved, history)
    expected = sorted(scores.keys() - set(history), key=scores.get, reverse=True)[:6]
    (found,) = fitted.scored([history], 6, beam=60)
    assert [item for item, _ in found] == expected
    np.testing.assert_allclose([s for _, s in found], [scores[i] for i in expected], atol=1e-4)


def test_seen_items_can_be_allowed(fitted):
    history = ["001", "002", "000"]
    assert not set(history) & set(fitted.recommend([history], 2)[0])
    assert set(history) & set(fitted.recommend([history], 2, exclude_seen=False)[0])


def test_empty_and_unknown_histories_get_popular_items(fitted):
    events = [item for history in LOG for item in history[:-1]]
    with pytest.warns(jf.JaxfluidWarning, match="1 unknown item.*'7'"):
        empty, unknown, mixed, known = fitted.recommend([[], [7], ["7", "007"], ["007"]], 2)
    assert [events.count(item) for item in empty] == sorted(map(events.count, IDS))[:-3:-1]
    assert (unknown, mixed) == (empty, known)
    assert fitted.recommend([]) == []


def test_a_list_is_short_only_when_no_item_is_left(fitted):
    (found,) = fitted.scored([IDS[:3]], 100, beam=3)
    assert sorted(item for item, _ in found) == sorted(IDS[3:])
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


def test_evaluation_matches_counting_by_hand(fitted):
    result = fitted.evaluate([*LOG, ["007"], ["007", "never seen"]], k=2)
    found = fitted.recommend([history[:-1] for history in LOG], 2)
    ranks = [f.index(h[-1]) for f, h in zip(found, LOG, strict=True) if h[-1] in f]
    assert (result.n_users, result.n_items) == (201, 60)
    assert result.beam.recall == pytest.approx(len(ranks) / 201)
    assert result.beam.ndcg == pytest.approx(sum(1 / np.log2(r + 2) for r in ranks) / 201)
    assert result.beam.recall_error == pytest.approx(
        np.std(np.arange(201) < len(ranks), ddof=1) / 201**0.5
    )
    assert result.item_to_item.recall > 5 * result.popularity.recall > 0 == result.favourites.recall
    assert result.beam.nodes_scored == 8 + 3 * 8
    assert result.beam.recall >= 0.9 * result.brute_force.recall > 5 * result.popularity.recall


def test_trained_events_never_count_even_after_saving_and_edits(fitted, tmp_path):
    fitted.remove_items(["001"]).add_items({"001": ["000"]}).save(tmp_path / "model")
    loaded, earlier = Recommender.load(tmp_path / "model"), [history[:-1] for history in LOG]
    with pytest.raises(jf.JaxfluidError, match="trained on these last items"):
        loaded.evaluate(earlier[::-1], k=2)
    mixed, honest = (fitted.evaluate(log, k=2) for log in (LOG[:50] + earlier[50:], LOG[:50]))
    assert (mixed.n_users, mixed.n_left_out, mixed.beam.ndcg) == (50, 150, honest.beam.ndcg)
    assert repr(mixed).endswith("Left out 150 users whose last event the model was trained on.")


def test_jax_integers_are_ids(fitted):
    expected = fitted.add_items({7: ["001"]}).recommend([["7"]], 2)
    for histories in (jnp.array([[7]]), [jnp.array([7])], [[jnp.int32(7)]], [[np.array(7)]]):
        assert fitted.add_items({7: ["001"]}).recommend(histories, jnp.int32(2)) == expected


def test_reloading_and_a_new_k_length_or_filter_compile_nothing_and_keep_no_tree(fitted, saved):
    expected, compiles = fitted.recommend([["007"]], 9, beam=3)[0], []

    def listen(name, *_, **__):
        compiles.extend([name] * ("compile" in name))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for k in (1, 3, 9):
        loaded = Recommender.load(saved)
        assert loaded.recommend([["007"]], k, beam=3) == [expected[:k]]
    assert len(loaded.recommend([IDS[:9] * 500], 1000, deny=["020"])[0]) == 50
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles == []
    loaded.recommend([["007"]], 2, beam=5)
    tree = weakref.ref(loaded.tree)
    del loaded
    gc.collect()
    assert tree() is None


def test_a_search_that_is_out_of_use_is_freed(saved):
    loaded = Recommender.load(saved)
    _compiled.cache_clear()
    loaded.recommend([["007"]], 2)
    kept = weakref.ref(loaded._searcher.retriever.abstract)
    del loaded
    for k in range(16):
        _compiled(None, None, k)
    gc.collect()
    assert kept() is None


def test_a_load_during_saves_gives_one_whole_version(fitted, tmp_path):
    versions, path = [fitted, fitted.remove_items(IDS[:5])], tmp_path / "model"
    fitted.save(path)
    writer = threading.Thread(target=lambda: [versions[n % 2].save(path) for n in range(1, 7)])
    writer.start()
    while writer.is_alive():
        loaded = Recommender.load(path)
        (same,) = (version for version in versions if version.items == loaded.items)
        np.testing.assert_array_equal(loaded.item_embeddings, same.item_embeddings)
    (path / "notes.txt").write_text("mine")
    with pytest.raises(jf.JaxfluidError, match="notes.txt"):
        fitted.save(path)
    assert (path / "notes.txt").read_text() == "mine"


def test_reprs(fitted):
    assert repr(fitted) == "Recommender(60 items, scorer='dot', dim=16, layers=[8, 60], beam=3)"
    rows = [Quality(0.5, 0.25, 1200, 3456.7, 0.01, 0.02)] * 2 + [Quality(0, 0, 0, 1e6, 0, 0)] * 3
    assert repr(Evaluation(10, 1500, 5000, *rows)).splitlines()[:5] == [
        "The last item of 1,500 users, among 5,000 items:",
        "              Recall@10  s.e.    NDCG@10  s.e.    nodes scored  queries/s",
        "beam search   0.5000     0.0100  0.2500   0.0200  1,200         3,457",
        "brute force   0.5000     0.0100  0.2500   0.0200  1,200         3,457",
        "item-to-item  0.0000     0.0000  0.0000   0.0000  0             1,000,000",
    ]


@pytest.mark.slow
def test_held_out_items_and_an_interruption_leave_no_trace(fitted, tmp_path, monkeypatch, request):
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, handler))
    other = [[*history[:-1], "held out"] for history in LOG]
    advance, steps = jf.trainer._report.Reporter.advance, iter(range(1000))

    def interrupting(reporter, rows):
        if next(steps) in (17, 85):  # while tuning, and in the last pass
            os.kill(os.getpid(), signal.SIGTERM)
        advance(reporter, rows)

    monkeypatch.setattr(jf.trainer._report.Reporter, "advance", interrupting)
    for resume in (False, True):
        with pytest.raises(jf.JaxfluidError, match="interrupted"):
            Recommender.fit(other, save_dir=tmp_path, resume=resume, **OPTIONS)
    resumed = Recommender.fit(other, save_dir=tmp_path, resume=True, **OPTIONS)
    assert resumed.items == fitted.items
    np.testing.assert_array_equal(resumed.item_embeddings, fitted.item_embeddings)


def test_a_resume_needs_the_same_log_and_settings(fitted, progress):
    for log, seed in ((LOG[1:], 0), (LOG, 1)):
        with pytest.raises(jf.JaxfluidError, match="another log, seed or settings"):
            Recommender.fit(log, seed, save_dir=progress, resume=True, **OPTIONS)


def test_saving_and_loading(fitted, saved, tmp_path):
    loaded = Recommender.load(saved)
    assert (loaded.items, loaded.settings) == (fitted.items, fitted.settings)
    assert loaded.scored([["007"], []], 2) == fitted.scored([["007"], []], 2)
    jf.save({"a": 1}, tmp_path / "other")
    with pytest.raises(jf.JaxfluidError, match="not of a recommender"):
        Recommender.load(tmp_path / "other")


def test_format_version_1_gives_the_answers_that_its_release_gave():
    old = Recommender.load(VERSION_1)
    for case in json.loads(VERSION_1.with_name("version-1-answers.json").read_text()):
        (found,) = old.scored([case["history"]], **case["options"])
        assert [item for item, _ in found] == case["items"]
        np.testing.assert_allclose([score for _, score in found], case["scores"], atol=1e-3)
    with pytest.raises(jf.JaxfluidError, match="format 1.*Fit it again"):
        old.update(LOG)


def test_format_version_2_opens_whole():
    old = Recommender.load(VERSION_1.with_name("version-2"))
    assert old.recommend([["3"], ["9"]], 1, deny=["new"]) == [["4"], ["10"]]
    assert old.similar_items(["new"], 1) == [["4"]]
    assert old.add_items(item_features={"newer": {"kind": "k7"}}).similar_items(["newer"], 1) == [
        ["7"]
    ]
    again = {"user": [0], "item": [0], "time": [1_700_000_000], "event": ["buy"]}
    assert old.update(again, quiet=True).item_embeddings.tolist() == old.item_embeddings.tolist()


def test_format_version_1_evaluates_only_what_it_can_vouch_for(tmp_path):
    Recommender.load(VERSION_1).save(tmp_path / "again")
    old, earlier = Recommender.load(tmp_path / "again"), [history[:-1] for history in LOG]
    for honest in (LOG[::-1], LOG + LOG[:5], [[*history, "007", "001"] for history in earlier]):
        assert old.evaluate(honest, k=2, exclude_seen=False).n_users == len(honest)
    with pytest.raises(jf.JaxfluidError, match="trained on these last items"):
        old.evaluate(earlier[::-1], k=2)
    with pytest.raises(jf.JaxfluidError, match="format 1.*fitted_to"):
        old.evaluate(LOG[:50] + earlier[50:], k=2)
    assert old.evaluate(LOG[:50] + earlier[50:], k=2, fitted_to=LOG).n_users == 50


def test_format_version_1_knows_the_log_whose_every_event_it_saw():
    old = Recommender.load(VERSION_1.with_name("version-1-all-events"))
    log = [[(3 * user + step * step) % 11 for step in range(4)] for user in range(8)]
    later = [[*history, (history[0] + 2) % 11] for history in log]
    assert old.evaluate(later, k=2).n_users == 8
    assert old.evaluate(later[:3] + log[3:], k=2, fitted_to=log).n_users == 3
    for leak, message in ((log, "trained on these last items"), (log[::-1], "format 1")):
        with pytest.raises(jf.JaxfluidError, match=message):
            old.evaluate(leak, k=2)


def test_added_items_are_retrieved_and_others_stay(fitted):
    grown = fitted.add_items({"new": ["003"]} | {f"more {n}": ["020", "021"] for n in range(20)})
    np.testing.assert_array_equal(grown.item_embeddings[:60], fitted.item_embeddings)
    assert grown.tree.branching == 20  # twice the mean size of a group
    assert "new" in grown.recommend([["002"]], 3)[0]
    assert set(grown.recommend([["new"]], 3)[0]) >= {"004", "005"}
    assert "new" not in fitted.items


def test_removed_items_never_come_back(fitted):
    gone = [*IDS[:10], "011"]
    shrunk = fitted.remove_items(gone)
    kept = [fitted.items.index(item) for item in shrunk.items]
    np.testing.assert_array_equal(shrunk.item_embeddings, fitted.item_embeddings[kept])
    found, popular = shrunk.recommend([["010"], []], 100)
    assert sorted([*found, "010"]) == sorted(popular) == sorted(set(IDS) - set(gone))
    assert found[0] == "012"


def test_rebuilding_reports_recall_and_keeps_the_better_tree(fitted):
    rebuilt, report = fitted.rebuild(LOG, hold_out_last=True, quiet=True)
    plain = Recommender(
        fitted._model._replace(searcher=dataclasses.replace(fitted._searcher, ranker=None))
    )
    found = plain.recommend([history[:-2] for history in LOG], beam=3)
    hits = [history[-2] in items for history, items in zip(LOG, found, strict=True)]
    assert report.before == pytest.approx(np.mean(hits))
    assert report.kept == (report.after > report.before) == (rebuilt.tree is not fitted.tree)
    assert report.after > 0.9
    np.testing.assert_array_equal(rebuilt.item_embeddings, fitted.item_embeddings)


def test_a_rebuild_owns_up_to_the_last_items_unless_they_are_held_out(fitted, monkeypatch):
    answers = []

    def kept(fitter, old, split):
        answers.append([fitted.items[item] for item in split.likes.items[split.held]])
        return old, jf.tdm.RebuildReport(0.1, 0.2, True)

    monkeypatch.setattr(jf.tdm.recommender._fit.Fitter, "rebuild", kept)
    fitted.rebuild(LOG, hold_out_last=True)[0].evaluate(LOG, k=2)
    with pytest.raises(jf.JaxfluidError, match="trained on these last items"):
        fitted.rebuild(LOG)[0].evaluate(LOG, k=2)
    assert answers == [[history[place] for history in LOG] for place in (-2, -1)]


def test_evaluating_users_who_return_to_their_items_warns(fitted):
    returning = [[*history, history[0]] for history in LOG[:50]] + LOG[50:]
    with pytest.warns(
        jf.JaxfluidWarning, match="25% of the last items.*exclude_seen=False"
    ) as seen:
        fitted.evaluate(returning, k=2)
    assert seen[0].filename == __file__


@pytest.mark.slow
def test_the_tdm_network_with_negatives_from_the_beam():
    options = OPTIONS | {"scorer": "tdm", "beam_negatives": 2, "hold_out_last": False, "epochs": 12}
    pairs = [history[i : i + 2] for history in LOG for i in range(4)]  # too short to validate on
    recommender = Recommender.fit(pairs, **options)
    found = recommender.recommend([[first] for first, _ in pairs], k=3)
    assert np.mean([pair[1] in items for pair, items in zip(pairs, found, strict=True)]) > 0.7
    with pytest.raises(jf.JaxfluidError, match="trained on these last items"):
        recommender.evaluate(pairs[::-1], k=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.recommend(["007"]), "lists of ids within a list"),
        (lambda r: r.recommend([[7.0]]), "text or a whole number"),
        (lambda r: r.recommend([["007"]], k=0), "k is 0"),
        (lambda r: r.add_items(["new"]), "known items that are like it"),
        (lambda r: r.add_items({"007": ["001"]}), "already has '007'"),
        (lambda r: r.add_items({"new": []}), "at least one similar item"),
        (lambda r: r.remove_items(["nope"]), "'nope', which the model does not have"),
        (lambda r: r.remove_items("007"), "items must be a list, not '007'. Put even a single id"),
        (lambda r: r.add_items({"new": "007"}), "Put even a single id"),
        (lambda r: Recommender("model"), r"Recommender\.load\(path\)"),
        (lambda r: Recommender(dim=8), r"Recommender\.fit\(log"),
        (lambda r: r.remove_items(IDS), "Cannot remove all"),
        (lambda r: r.evaluate([["a", "b"], ["007"]]), "knows none of the last items, such as 'b'"),
        (lambda r: r.fit([["a"], ["b"]]), "nothing to learn from"),
        (lambda r: r.fit(LOG, scorer="mlp"), "Use 'dot' or 'tdm'"),
        (lambda r: r.fit(LOG, dropout=1), "between 0 and 1"),
        (lambda r: r.fit(LOG, epoch=1), "'epoch'"),
        (lambda r: r.fit(LOG, resume=True), "nowhere to resume"),
    ],
)
def test_refusals(fitted, call, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        call(fitted)
