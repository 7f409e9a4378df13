"""What the nodes of one apply know of the head, and their waiting for more."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping

import attrs

from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.snapshot import Snapshot


class HeadFailed(Exception):
    """A worker cannot go on, through no fault of its own."""


class HeadLink:
    def __init__(
        self, snapshot: Snapshot, ports: PortChooser, *, restarts: bool, new_epoch: bool
    ) -> None:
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
        self._failed, self.has_services = asyncio.Event(), asyncio.Event()
        self.former_runs = restarts and snapshot.running_head() is not None
        # The version that the build of its Python environment has settled on.
        self.python: str | None = None
        self.has_python = asyncio.Event()
        if restarts:
            self.ports = ports.ports(name)
            self.facts = self._expected(_choose_token(self.spec, snapshot))
            self.learn(self.state)
        else:
            for milestone in (self.has_python, self.addressed, self.running, self.ready):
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
        if not self.ready.is_set():
            for event in (self._failed, self.has_python, self.addressed, self.running, self.ready):
                event.set()

    async def wait(self, milestone: asyncio.Event) -> None:
        await milestone.wait()
        if self._failed.is_set():
            raise HeadFailed

    async def watch(self) -> None:
        """Raise as soon as the head's start has failed."""
        await self.wait(self.ready)

    def _expected(self, token: str | None, ip: str = "") -> Head:
        settings = self.spec.settings
        if settings.start_commands:
            return Head(ip=ip, token=token)
        host = settings.dashboard_host or ("127.0.0.1" if self.node.has_host else ip)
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
    # Never the caller's own, which would go to whoever can read a node.
    running = snapshot.running_head()
    kept = (running and running.head.token) or snapshot.kept_token()
    return settings.auth_token or kept or secrets.token_hex(32)
