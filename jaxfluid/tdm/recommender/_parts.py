"""What a recommender consists of, and how its parts rank items together."""

from typing import NamedTuple

import numpy as np

from jaxfluid.tdm.recommender._catalog import Catalog
from jaxfluid.tdm.recommender._events import Histories
from jaxfluid.tdm.recommender._retrieve import Fitted
from jaxfluid.tdm.recommender._trained import TrainedLog


class Unrecorded(NamedTuple):
    """Training of which format 1 kept only the digest of the log, if it saw the last items."""

    digest: str | None


class Parts(NamedTuple):
    """All of a recommender. `trained_on` has the logs of its fit and of its rebuilt trees."""

    fitted: Fitted
    catalog: Catalog
    trained_on: tuple[TrainedLog, ...]
    unrecorded: Unrecorded | None = None

    def ranked(
        self, histories: Histories, k: int, beam: int | None, exclude_seen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and scores, `[U, k]`; by popularity alone if there is no `beam`."""
        k = min(k, len(self.catalog.ids))
        if beam is None:
            items, scores = np.full((len(histories), k), -1), np.zeros((len(histories), k))
        else:
            items, scores = self.fitted.search(histories, k, beam, exclude_seen)
        self.catalog.fill(items, scores, histories, exclude_seen)
        return items, scores
