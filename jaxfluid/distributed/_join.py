"""Joining this process to the others, with the coordinator listening on one address only."""

import contextlib
import errno
import ipaddress
import os
import socket
import warnings
from collections.abc import Sequence

import jax

from jaxfluid import _compat
from jaxfluid.distributed import _coordination, _launch
from jaxfluid.errors import ArgumentError, JaxfluidWarning, TrainingError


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
        coordinator: `"host:port"`, where process 0 listens, and on no other address. Each
            process's CPU collectives listen only on the address from which it reaches that one.
        processes: how many there are.
        process_id: this one's number, from 0.
        auto_detect: let JAX find what is not given, from Slurm, MPI, Kubernetes or a cloud's
            metadata server.
        timeout: seconds, 30 by default, for which another process may be silent. Then this one
            prints an error and exits with status 1, whatever it is waiting for.
        join_timeout: seconds to wait for all the processes to start.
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
    if coordinator is not None:
        _split(coordinator)
    if jax.distributed.is_initialized() or _compat.has_computed():
        raise TrainingError(
            "It is too late to join other processes: JAX has already started. "
            "Call jf.distributed.initialize once, before any array is made."
        )
    devices = None
    if auto_detect:
        coordinator, processes, process_id, devices = _detect(
            coordinator, processes, process_id, join_timeout
        )
    assert coordinator is not None and process_id is not None
    host, port = _split(coordinator)
    if process_id == 0:
        host = _listening_host(host, port)
    if _is_loopback(host):
        _keep_to_loopback(host)
    _launch.follow_launcher()
    # That service would take SIGTERM, on which a trainer saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        _address(host, port),
        processes,
        process_id,
        devices,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_address(host, port),
        initialization_timeout=join_timeout,
        heartbeat_timeout_seconds=2 * timeout + 10,  # behind the watchdog, whose error says more
    )
    _coordination.start_watchdog(timeout)
    _take_own_gpu(process_id, join_timeout)
    # Only now, since a cluster may not know process 0's name before that has started.
    _compat.bind_cpu_collectives(_own_host(host, port))


def _take_own_gpu(process_id: int, timeout: int) -> None:
    """Gives the processes that see the same GPUs one each, unless they have chosen theirs."""
    chosen = jax.config.values["jax_cuda_visible_devices"]
    seen = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), chosen
    sharing = _coordination.processes_with(repr(seen), timeout)
    if chosen == "all" and len(sharing) > 1:
        jax.config.update("jax_cuda_visible_devices", str(sharing.index(process_id)))


def _number(name: str, value: object, variable: str, least: int) -> int | None:
    if value is None:
        name, value = variable, os.environ.get(variable) or None
    if value is None:
        return None
    if not str(value).isdecimal() or int(str(value)) < least:
        raise ArgumentError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(str(value))


def _detect(
    coordinator: str | None, processes: int | None, process_id: int | None, timeout: int
) -> tuple[str, int, int, Sequence[int] | None]:
    """What JAX would detect by itself, were it not then to listen on every address."""
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    listed = os.environ.get("JAX_LOCAL_DEVICE_IDS")
    devices: Sequence[int] | None = [int(n) for n in listed.split(",")] if listed else None
    if None in (coordinator, processes, process_id, devices):
        coordinator, processes, process_id, devices = _compat.detect_cluster(
            coordinator, processes, process_id, devices, None, timeout
        )
    if coordinator is None or processes is None or process_id is None:
        raise ArgumentError(
            "Auto-detection found no cluster. Give the coordinator, processes and process_id."
        )
    return coordinator, processes, process_id, devices


def _split(coordinator: str) -> tuple[str, int]:
    host, _, port = str(coordinator).rpartition(":")
    if not (host.strip("[]") and port.isdecimal() and 0 < int(port) < 2**16):
        raise ArgumentError(
            f"coordinator is {coordinator!r}. Give process 0's host and a free port, "
            "such as '127.0.0.1:7700'."
        )
    return "127.0.0.1" if host.lower() == "localhost" else host.strip("[]"), int(port)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_loopback(host: str) -> bool:
    """No name is looked up."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


def _resolved(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """The addresses of `host`: loopback last and IPv4 first, so that all processes choose alike."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(
            f"Cannot find the coordinator's host {host!r}: {error}. Give its IP address."
        ) from None
    addresses = [(family, str(address[0])) for family, *_, address in found]
    return sorted(addresses, key=lambda pair: (_is_loopback(pair[1]), pair[0]))


def _listening_host(host: str, port: int) -> str:
    """The one address of `host` on which the coordinator is to listen."""
    addresses, reason = _resolved(host), ""
    for family, address in addresses:
        parsed = ipaddress.ip_address(address)
        if (getattr(parsed, "ipv4_mapped", None) or parsed).is_unspecified:
            raise ArgumentError(
                f"The coordinator has no authentication, and {host} would open it on every "
                "address. Give the one at which the other processes reach this machine."
            )
        try:  # gRPC would share the port with another job's coordinator, or crash
            socket.create_server((address, port), family=family).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            if error.errno == errno.EADDRINUSE:
                break
            continue
        if parsed.is_loopback and not _is_loopback(host):
            warnings.warn(
                f"On this machine {host} means {address}, so the coordinator listens only on "
                "loopback. If processes run on other machines, give its network address.",
                JaxfluidWarning,
                stacklevel=3,
            )
        return address
    raise ArgumentError(
        f"The coordinator cannot listen on {_address(host, port)}: {reason}. Give process 0 a free "
        "port and an address of its own machine, even if the others reach it under another."
    )


def _own_host(host: str, port: int) -> str:
    """The address from which this machine reaches `host`."""
    for family, address in _resolved(host):
        if _is_loopback(address):
            return address
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))  # only picks a route; nothing is sent
            return str(probe.getsockname()[0])
    raise TrainingError(f"This machine has no route to {host}. Give an address that it reaches.")


def _keep_to_loopback(host: str) -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Only if gRPC has a proxy to avoid, since JAX warns of any such variable.
    if any(f"{kind}_proxy" in os.environ for kind in ("grpc", "https", "http")):
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"{direct},{host}" if direct else host  # noqa: SIM112
