"""From a click log to recommendations: a history encoder on a tree."""

from jaxfluid.tdm.recommender._evaluate import Evaluation, Quality
from jaxfluid.tdm.recommender._fit import RebuildReport
from jaxfluid.tdm.recommender._recommender import Recommender
from jaxfluid.tdm.recommender._settings import Settings

__all__ = ["Evaluation", "Quality", "RebuildReport", "Recommender", "Settings"]
