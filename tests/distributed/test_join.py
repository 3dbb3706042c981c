import jax
import pytest

import jaxfluid as jf


@pytest.fixture(autouse=True)
def never_joins(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it joined"))


def test_a_clusters_variables_are_not_read_unasked(monkeypatch):
    for name, value in {"JOB_ID": "1", "NTASKS": "2", "PROCID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    jf.distributed.initialize()
    assert jf.distributed.process_count() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:7700", 2), "needs process_id"),
        ((None, 2, 0), "needs coordinator"),
        (("127.0.0.1:7700", 2, 2), "Count from 0"),
        (("127.0.0.1", 2, 0), "a free port"),
    ],
)
def test_an_incomplete_or_bad_setting_is_refused(arguments, message):
    with pytest.raises(jf.JaxfluidError, match=message):
        jf.distributed.initialize(*arguments)
