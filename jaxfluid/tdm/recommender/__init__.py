"""From a click log to recommendations: a history encoder on a tree, and a ranker behind it."""

from jaxfluid.tdm.recommender._evaluation import Evaluation, Quality
from jaxfluid.tdm.recommender._fit import RebuildReport
from jaxfluid.tdm.recommender._network import Settings
from jaxfluid.tdm.recommender._recommender import Recommender

__all__ = ["Evaluation", "Quality", "RebuildReport", "Recommender", "Settings"]
