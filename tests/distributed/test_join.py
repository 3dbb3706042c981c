import socket

import jax
import pytest

import jaxfluid as jf
from jaxfluid import _compat
from jaxfluid.distributed import _coordination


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


@pytest.fixture
def joined(monkeypatch):
    """What JAX is told to listen on. Names resolve to loopback, and are never looked up."""
    told, resolve = {}, socket.getaddrinfo

    def numeric(host, *args, **options):
        host = {"node1": "127.0.0.2"}.get(host, host)
        return resolve(host, *args, **options, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", numeric)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: told.update(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(_compat, "has_computed", lambda: False)
    monkeypatch.setattr(_compat, "bind_cpu_collectives", lambda host: told.update(gloo=host))
    monkeypatch.setattr(_coordination, "start_watchdog", lambda _: None)
    monkeypatch.setattr(_coordination, "processes_with", lambda *_: [0])
    monkeypatch.setattr("os.environ", {"JAX_COORDINATOR_BIND_ADDRESS": "[::]:1"})
    return told


@pytest.mark.parametrize("detected", [False, True])
def test_a_named_coordinator_listens_on_that_address_alone(joined, monkeypatch, detected):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    given = f"node1:{port}", 2, 0
    monkeypatch.setattr(_compat, "detect_cluster", lambda *_: (*given, None))
    with pytest.warns(jf.JaxfluidWarning, match="node1 means 127.0.0.2"):
        jf.distributed.initialize(*(() if detected else given), auto_detect=detected)
    assert joined["coordinator_bind_address"] == f"127.0.0.2:{port}"
    assert (joined["gloo"], joined["cluster_detection_method"]) == ("127.0.0.2", "deactivate")


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "[::]", "[::ffff:0.0.0.0]"])
def test_a_coordinator_for_every_address_is_refused(joined, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(jf.JaxfluidError, match="no authentication"):
        jf.distributed.initialize(f"{host}:7700", 2, 0)


def test_a_port_in_use_is_refused(joined):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(jf.JaxfluidError, match="in use"),
    ):
        jf.distributed.initialize(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0)
