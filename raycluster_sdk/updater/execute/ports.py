"""Choosing the ports of a head that is about to start."""

from __future__ import annotations

import contextlib
import random

from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState

_RAY_DEFAULT_PORTS = {
    "gcs": 6379,
    "dashboard": 8265,
    "client": 10001,
    "autoscaler_metrics": 44217,
    "dashboard_metrics": 44227,
}
# Above Ray's usual worker ports, and below the ones that the kernel hands out.
_FREE_RANGE = range(20000, 32000)


def choose_ports(spec: NodeSpec, state: NodeState) -> dict[str, int]:
    """Fixed ports, else the ones from last time, else Ray's defaults, else any that are free."""
    settings = spec.settings
    chosen = {"gcs": settings.port, "dashboard": settings.dashboard_port}
    with contextlib.suppress(KeyError, ValueError):
        chosen["client"] = int(str(settings.start_params["ray-client-server-port"]))
    ports = {name: port for name, port in chosen.items() if isinstance(port, int)}
    last = state.record.ports if state.record else {}
    # Our own running head is about to let go of its ports.
    taken = set(state.busy_ports) - set(last.values() if state.head else ()) | set(ports.values())
    # Defaults suit a head that is alone on its host; others would race for them.
    alone = spec.login is None or settings.port == _RAY_DEFAULT_PORTS["gcs"]
    reserved = _worker_ports(spec)
    spare = random.SystemRandom().sample(_FREE_RANGE, 200)
    for name, default in _RAY_DEFAULT_PORTS.items():
        if name not in ports:
            liked = filter(None, (last.get(name), default if alone else None))
            free = (port for port in (*liked, *spare) if port not in taken and port not in reserved)
            ports[name] = next(free, default)
            taken.add(ports[name])
    return ports


def _worker_ports(spec: NodeSpec) -> range:
    """Ray refuses any other port inside the range that a user gives its workers."""
    params = spec.settings.start_params
    if "min-worker-port" not in params and "max-worker-port" not in params:
        return range(0)
    with contextlib.suppress(ValueError):
        least = int(str(params.get("min-worker-port", 10002)))
        return range(least, int(str(params.get("max-worker-port", 19999))) + 1)
    return range(0)
