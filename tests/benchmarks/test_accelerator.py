import numpy as np
import pytest

from benchmarks.accelerator import __main__ as check
from benchmarks.accelerator import answers, speed
from benchmarks.agreement import Disagreement

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]
EXPECTED = {"y": np.array([1.0, 0.0]), "ids": np.arange(3), "ranking": np.arange(8).reshape(2, 4)}


def test_rounding_and_another_order_of_a_ranking_are_allowed():
    found = EXPECTED | {"y": np.array([1.0, 2e-6]), "ranking": EXPECTED["ranking"][:, ::-1]}
    assert check.compare(found, EXPECTED) == "3 arrays agree, to 2e-06"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.array([1.0, 1e-3])}, "off by 1.0e-03"),
        ({"y": np.array([1.0, np.nan])}, "off by nan"),
        ({"y": np.array([[1.0, 0.0]])}, "not as on the CPU"),
        ({"ids": np.array([0, 1, 1])}, "differs in 1 places"),
        ({"ranking": EXPECTED["ranking"][::-1]}, "only 0.0%"),
        ({"more": np.ones(1)}, "only one side has more"),
    ],
)
def test_a_wrong_answer_is_caught(change, message):
    with pytest.raises(Disagreement, match=message):
        check.compare(EXPECTED | change, EXPECTED)


def test_a_topic_fails_if_this_process_answers_otherwise(monkeypatch, capsys):
    monkeypatch.setattr(answers.F, "index_put", lambda x, *_: x)
    assert list(check.failures(["Repeats and ties", "Checkpoints"])) == ["Repeats and ties"]
    assert "arrays agree, exactly" in capsys.readouterr().out


def test_the_flax_peer_searches_and_trains_as_jaxfluid_does(monkeypatch):
    for name, value in {"SEARCH_BATCHES": [8], "TRAINING_BATCHES": [256]}.items():
        monkeypatch.setattr(speed, name, value)
    monkeypatch.setattr(speed, "race", lambda *_: {speed.OURS: 1.0, speed.FLAX: 2.0})
    assert [row.unit for row in speed.tdm(8, 1)] == ["queries", "samples"]  # each checks agreement
