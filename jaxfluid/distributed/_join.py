"""Joins this process to the others."""

import ipaddress
import os
import socket

import jax

from jaxfluid import _compat
from jaxfluid.distributed import _launch, _watchdog
from jaxfluid.errors import ArgumentError, TrainingError


def initialize(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    auto_detect: bool = False,
    timeout: int | None = None,
    join_timeout: int = 300,
) -> None:
    """Joins a job of several processes. Call it in each, before anything is computed.

    An argument that is None is read from `JAXFLUID_COORDINATOR`, `JAXFLUID_PROCESSES`,
    `JAXFLUID_PROCESS_ID` or `JAXFLUID_TIMEOUT`. With none of the first three, this does nothing, so
    one script serves one process or many.

    Args:
        coordinator: `"host:port"`, where process 0 listens. If that is a loopback address, nothing
            listens on any other.
        processes: How many there are.
        process_id: This one's number, from 0.
        auto_detect: Let JAX find what is not given, from Slurm, MPI, Kubernetes or a cloud's
            metadata server.
        timeout: Seconds, 30 by default, for which another process may be silent. Then this one
            prints an error and exits with status 1, whatever it is waiting for.
        join_timeout: Seconds to wait for all the processes to start.
    """
    coordinator = coordinator or os.environ.get(_launch.COORDINATOR) or None
    processes = _number("processes", processes, _launch.PROCESSES, least=1)
    process_id = _number("process_id", process_id, _launch.PROCESS_ID, least=0)
    timeout = _number("timeout", timeout, "JAXFLUID_TIMEOUT", least=1) or 30
    given = {"coordinator": coordinator, "processes": processes, "process_id": process_id}
    missing = [name for name, value in given.items() if value is None]
    if processes is not None and process_id is not None and process_id >= processes:
        raise ArgumentError(
            f"process_id is {process_id}, but there are {processes} processes. Count from 0."
        )
    if not auto_detect and (len(missing) == len(given) or processes == 1):
        return
    if missing and not auto_detect:
        raise ArgumentError(
            f"Joining other processes needs {' and '.join(missing)} too. Give the argument or "
            f"option, set JAXFLUID_{missing[0].upper()}, or ask for auto-detection."
        )
    loopback = None if coordinator is None else _loopback(coordinator)
    if jax.distributed.is_initialized() or _compat.has_computed():
        raise TrainingError(
            "It is too late to join other processes: JAX has already started. "
            "Call jf.distributed.initialize once, before any array is made."
        )
    if loopback is not None:
        coordinator = _keep_to(*loopback, listens=process_id == 0)
    _launch.follow_launcher()
    # That service would take SIGTERM, on which a trainer saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method=None if auto_detect else "deactivate",
        coordinator_bind_address=coordinator if loopback else None,
        initialization_timeout=join_timeout,
        heartbeat_timeout_seconds=2 * timeout + 10,  # behind the watchdog, whose error says more
    )
    _watchdog.start(timeout)


def process_count() -> int:
    """How many processes the job has. Unlike `jax.process_count`, it starts no backend."""
    return _compat.cluster.num_processes


def is_first() -> bool:
    """Whether this is the process that prints, as a lone process is."""
    return _compat.cluster.process_id == 0


def _number(name: str, value: object, variable: str, least: int) -> int | None:
    if value is None:
        name, value = variable, os.environ.get(variable) or None
    if value is None:
        return None
    if not str(value).isdecimal() or int(str(value)) < least:
        raise ArgumentError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(str(value))


def _loopback(coordinator: str) -> tuple[str, int] | None:
    """The numeric address and the port, if `coordinator` is on loopback. No name is looked up."""
    host, _, port = str(coordinator).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ArgumentError(
            f"coordinator is {coordinator!r}. Give process 0's host and a free port, "
            "such as '127.0.0.1:7700'."
        )
    host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    try:
        return (host, int(port)) if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return None


def _keep_to(host: str, port: int, listens: bool) -> str:
    """Keeps all traffic on the loopback address `host`, and returns the coordinator's address."""
    family, address = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    if listens:
        try:  # gRPC would share the port with another job's coordinator, or crash
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise ArgumentError(
                f"The coordinator cannot listen on {address}:{port}: "
                f"{os.strerror(error.errno or 0)}. Choose another port."
            ) from None
    _compat.bind_cpu_collectives(host)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Only if gRPC has a proxy to avoid, since JAX warns of any such variable.
    if any(f"{kind}_proxy" in os.environ for kind in ("grpc", "https", "http")):
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"{direct},{host}" if direct else host  # noqa: SIM112
    return f"{address}:{port}"
