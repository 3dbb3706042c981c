import pytest

import jaxfluid as jf


@pytest.mark.examples
def test_the_full_demo_beats_popularity_by_far():
    result = jf.tdm.demo(quiet=True)
    assert result.recall > 0.7 and 0.05 < result.popularity_recall < 0.3
