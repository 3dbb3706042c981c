"""From a click log to recommendations: a history encoder on a tree."""

from jaxfluid.tdm.recommender._evaluate import Evaluation, Quality
from jaxfluid.tdm.recommender._fit import Rebuild
from jaxfluid.tdm.recommender._recommender import Recommender

__all__ = ["Evaluation", "Quality", "Rebuild", "Recommender"]
