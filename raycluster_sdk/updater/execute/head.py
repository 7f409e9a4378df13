"""What the nodes of one apply know of the head, and their waiting for more."""

from __future__ import annotations

import asyncio
import contextlib
import random
import secrets
from collections.abc import Mapping

import attrs

from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.local_files import callers_token

_RAY_DEFAULT_PORTS = {
    "gcs": 6379,
    "dashboard": 8265,
    "client": 10001,
    "autoscaler_metrics": 44217,
    "dashboard_metrics": 44227,
}
# Above Ray's usual worker ports, and below the ones that the kernel hands out.
_FREE_RANGE = range(20000, 32000)


class HeadFailed(Exception):
    """A worker cannot go on, through no fault of its own."""


class HeadLink:
    def __init__(self, snapshot: Snapshot, *, restarts: bool, new_epoch: bool) -> None:
        name = snapshot.layout.head
        self.spec = snapshot.specs[name]
        self.state = snapshot.states.get(name, NodeState())
        record = self.state.record
        self.gcs_epoch = secrets.token_hex(6) if new_epoch else (record and record.gcs_epoch) or ""
        self.versions: Versions | None = record.versions if record and not new_epoch else None
        self.ports: Mapping[str, int] = {}
        self.facts = self.former = snapshot.head_facts()
        # In order: its address is known, its raylet runs, and it has joined.
        self.addressed, self.running, self.ready = (asyncio.Event() for _ in range(3))
        self._missed: set[asyncio.Event] = set()
        if restarts:
            self.ports = _choose_ports(self.spec, self.state)
            self.facts = self._expected(_choose_token(self.spec, snapshot))
            self.learn(self.state)
        else:
            for milestone in (self.addressed, self.running, self.ready):
                milestone.set()

    @property
    def node(self) -> Node:
        return Node(self.spec, self.state, self.facts)

    def learn(self, state: NodeState) -> None:
        """Take in a state from before Ray's start."""
        self.state = state
        self.facts = attrs.evolve(self.facts, ip=state.address)
        if state.address:
            self.facts = self._expected(self.facts.token, state.address)
            self.addressed.set()

    def learn_running(self, state: NodeState) -> None:
        """Take in a state from during or after Ray's start."""
        self.state = state
        if state.head is not None and is_serving(state):
            self.facts = state.head
            self.addressed.set()
            self.running.set()

    def fail(self) -> None:
        for milestone in (self.addressed, self.running, self.ready):
            if not milestone.is_set():
                self._missed.add(milestone)
                milestone.set()

    async def wait(self, milestone: asyncio.Event) -> None:
        await milestone.wait()
        if self._missed:
            raise HeadFailed

    def _expected(self, token: str | None, ip: str = "") -> Head:
        settings = self.spec.settings
        if settings.start_commands:
            return Head(ip=ip, token=token)
        host = settings.dashboard_host or ("127.0.0.1" if self.spec.login else ip)
        return Head(
            ip=ip,
            gcs_port=self.ports["gcs"],
            dashboard=(ip if host in ("0.0.0.0", "::") else host, self.ports["dashboard"]),
            token=token,
        )


def is_serving(state: NodeState) -> bool:
    """Whether a head's raylet runs, and its dashboard too unless it is to have none."""
    head = state.head
    return bool(state.raylet and head and (head.dashboard or head.without_dashboard))


def _choose_token(spec: NodeSpec, snapshot: Snapshot) -> str | None:
    settings = spec.settings
    if settings.auth_mode == "disabled":
        return None
    kept = (
        state.token
        for name in (spec.name, *snapshot.states)
        if (state := snapshot.states.get(name)) and not snapshot.is_foreign(name)
    )
    return (
        settings.auth_token
        or next(filter(None, kept), None)
        or callers_token()
        or secrets.token_hex(32)
    )


def _choose_ports(spec: NodeSpec, state: NodeState) -> dict[str, int]:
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
