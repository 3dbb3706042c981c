"""The cheapest search that still finds what ranking every item would."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxfluid.tdm.recommender._histories import Histories
from jaxfluid.tdm.recommender._search import Searcher

K = 10
SMALL = 2**15  # items, up to which no beam is quicker than one product with the whole table
_GATHERING = 16  # A node that a beam gathers costs that many of those in such a product.
# The share of the exact list to keep in a sample of users, with room for the sample's error.
_OVERLAP, _SAMPLE = 0.975, 400
_MOST_CANDIDATES = 1024


def sized(
    searcher: Searcher, likes: Histories, seed: int, has_candidates: bool
) -> tuple[Searcher, float]:
    """With the fewest candidates, unless it has them, and the narrowest beam that will do.

    Also gives the share of the exact best items that it keeps.
    """
    beams, n_items = list(_quicker_beams(searcher)), len(searcher.counts)
    searcher = searcher.with_settings(beam=max(searcher.retriever.widest, 1))
    if not beams and searcher.plan(K, None).candidates in (0, n_items):
        return searcher, 1.0
    users = np.random.default_rng(seed).permutation(np.flatnonzero(likes.lengths))
    sample, exclude_seen = likes.select(users[:_SAMPLE]), searcher.settings.exclude_seen
    exact, _ = searcher.search(sample, K, n_items, exclude_seen)

    def overlap(searcher: Searcher) -> float:
        found, _ = searcher.search(sample, K, None, exclude_seen)
        return float((exact[..., None] == found[:, None]).any(-1).mean())

    kept, most = overlap(searcher), 0 if has_candidates else _MOST_CANDIDATES
    while kept < _OVERLAP and 0 < searcher.settings.candidates < most:
        searcher = searcher.with_settings(candidates=2 * searcher.settings.candidates)
        kept = overlap(searcher)
    for narrow in (searcher.with_settings(beam=beam) for beam in beams):
        if (share := overlap(narrow)) >= min(_OVERLAP, kept):
            return narrow, share
    return searcher, kept


def _quicker_beams(searcher: Searcher) -> Iterator[int]:
    """Its own beam and its doubles, as long as they cost less than scoring every leaf."""
    settings, retriever = searcher.settings, searcher.retriever
    most = len(searcher.counts) / (_GATHERING if settings.scorer == "dot" else 1)
    beams = (settings.beam << doubled for doubled in itertools.count())
    return itertools.takewhile(
        lambda beam: beam < retriever.widest and retriever.nodes_scored(beam) < most, beams
    )
