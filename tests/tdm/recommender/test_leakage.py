"""Which last events a model was trained on, against what the making of each log says."""

import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._leakage import TrainedLog

USERS = 120


def noise(random):
    return random.choice(400, random.integers(4, 9), replace=False).tolist()


def returning(random):
    own = random.choice(400, 8)
    return [random.choice(own if random.random() < 0.7 else 400) for _ in range(20)]


def walk(random):
    """So few items follow each that every short run is somebody else's too."""
    steps = random.integers(1, 3, random.integers(4, 8)).cumsum()
    return (random.integers(4) * 10 + (random.integers(10) + steps) % 10).tolist()


def logs(history):
    random = np.random.default_rng(0)
    return ([history(random) for _ in range(USERS)] for _ in range(2))


def trained(training, evaluated):
    log = jf.tdm.read_log(training)
    seen = TrainedLog.of(log, Histories(log.offsets, log.events))
    return seen.holds_last(jf.tdm.read_log(evaluated)).tolist()


CHANGES = {
    "none": lambda old, new: old,
    "reversed": lambda old, new: old[::-1],
    "without the end": lambda old, new: old[:-1],
    "without the start": lambda old, new: old[-2:],
    "thinned": lambda old, new: old[::2],
    "with earlier events": lambda old, new: new[:2] + old,
    "appended to itself": lambda old, new: old + old,
    "with every row twice": lambda old, new: [item for item in old for _ in range(2)],
}


@pytest.mark.parametrize("history", [noise, returning, walk])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_histories_are_recognised(history, change):
    old, new = logs(history)
    changed = list(map(CHANGES[change], old, new))
    assert all(trained(old, dict(reversed(list(enumerate(changed))))))


@pytest.mark.parametrize("history", [noise, returning])
@pytest.mark.parametrize("change", ["none", "reversed", "without the end", "without the start"])
def test_so_are_those_of_renamed_users(history, change):
    old, new = logs(history)
    assert all(trained(old, list(map(CHANGES[change], old, new))[::-1]))


def test_renamed_and_thinned_histories_are_refused():
    old, _ = logs(noise)
    with pytest.raises(jf.JaxfluidError, match="cannot be told from any new ones"):
        trained(old, [history[::2] for history in old[::-1]])


@pytest.mark.parametrize("history", [noise, returning])
def test_renamed_histories_that_grew_and_were_reversed_are_refused(history):
    old, new = logs(history)
    grown = [(before + later[:2])[::-1] for before, later in zip(old, new, strict=True)]
    with pytest.raises(jf.JaxfluidError, match="cannot be told from any new ones"):
        trained(old, grown[::-1])


@pytest.mark.parametrize("history", [noise, returning, walk])
def test_only_the_users_with_nothing_new_are_left_out(history):
    old, new = logs(history)
    grown = [before + new[user][: user % 3] for user, before in enumerate(old)]
    assert trained(old, grown + new) == [u % 3 == 0 for u in range(USERS)] + [False] * USERS
    assert sum(trained(old, new + old)) == USERS


@pytest.mark.parametrize("history", [noise, returning, walk])
def test_new_events_all_count_however_much_they_resemble_the_old(history):
    old, new = logs(history)
    held_out = [events[:-1] for events in old]
    for honest in (old, old[::-1], old[:1], old[50:] + new, [events[-3:] for events in old], new):
        assert not any(trained(held_out, honest))
    assert not any(trained(old, [[*events, events[0]] for events in old]))
    assert not any(trained([events[:-2] for events in old], [events[-2:] for events in old]))


def test_a_held_out_history_may_be_all_of_another_users():
    nested = [list(range(length)) for length in range(2, 12)]
    for honest in (nested, nested[::-1]):
        assert not any(trained([events[:-1] for events in nested], honest))
    assert all(trained(nested, nested[::-1]))
