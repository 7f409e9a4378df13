"""The fake provider's failures, delays and outages, and its log of calls."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import attrs

from raycluster_sdk.errors import ClusterBusyError, CommandError, UnreachableError
from raycluster_sdk.fake.world import FakeHost
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.steps import Step

_CALLS = (
    "observe",
    "versions",
    "hold",
    "save",
    "run",
    "upload",
    "download",
    "resolve",
    "check_door",
    "door",
    "ask",
    "storage",
    *Step,
)


class Call(NamedTuple):
    """`step` is a `Step`, or the name of another call."""

    cluster: str
    node: str
    step: str


@attrs.define
class Fault:
    """None matches anything."""

    node: str | None
    step: str | None
    cluster: str | None
    times: float = math.inf
    seconds: float = 0
    fails: bool = False
    error: Exception | None = None

    def __attrs_post_init__(self) -> None:
        if self.step not in (None, *_CALLS):
            raise ValueError(f"{self.step!r} is not one of {', '.join(_CALLS)}")

    def hits(self, spec: NodeSpec, host: FakeHost | None, step: str | None) -> bool:
        names = (None, spec.name, host and host.name, "head" if spec.is_head else None)
        on_node = self.node in names
        return on_node and self.step in (None, step) and self.cluster in (None, spec.cluster)


class Faults:
    """What goes wrong between one caller and the hosts."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.rules: list[Fault] = []
        self._outages: list[Fault] = []
        self._links: dict[asyncio.Event, tuple[NodeSpec, FakeHost | None]] = {}

    def cut(self, outage: Fault) -> None:
        self._outages.append(outage)
        for cut, (spec, host) in self._links.items():
            if outage.hits(spec, host, None):
                cut.set()

    def heal(self, node: str | None) -> None:
        for faults in (self.rules, self._outages):
            faults[:] = [each for each in faults if node not in (None, each.node)]

    async def begin(self, spec: NodeSpec, host: FakeHost | None, step: str) -> None:
        """Log a call, and let it meet its faults."""
        self.require_link(spec, host)
        self.calls.append(Call(spec.cluster, spec.name, step))
        await asyncio.sleep(0)
        for fault in [x for x in self.rules if x.times > 0 and x.hits(spec, host, step)]:
            fault.times -= 1
            if fault.fails:
                raise fault.error or CommandError(spec.name, step, "(fake)", 1, "injected failure")
            await self._until_cut(spec, host, fault.seconds)

    async def hold(
        self, spec: NodeSpec, host: FakeHost, holder: str, acquired: Callable[[], None]
    ) -> None:
        """A lock lasts for as long as the link to its host."""
        key = spec.cluster, spec.name
        await self.begin(spec, host, "hold")
        if key in host.locks:
            raise ClusterBusyError(spec.cluster, host.locks[key])
        host.locks[key] = holder
        try:
            acquired()
            await self._until_cut(spec, host, math.inf)
        finally:
            del host.locks[key]

    def require_link(self, spec: NodeSpec, host: FakeHost | None) -> None:
        if any(outage.hits(spec, host, None) for outage in self._outages):
            raise UnreachableError(spec.name, "injected outage")

    def require_host(self, host: FakeHost) -> None:
        """A pool's host is also out of reach if the node that has claimed it is."""
        claim = host.claim and host.claim[1]
        for outage in self._outages:
            its_node = (
                claim and outage.node == claim.node and outage.cluster in (None, claim.cluster)
            )
            if outage.node == host.name or its_node:
                raise UnreachableError(host.name, "injected outage")

    async def _until_cut(self, spec: NodeSpec, host: FakeHost | None, seconds: float) -> None:
        cut = asyncio.Event()
        self._links[cut] = spec, host
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == math.inf else seconds):
                    await cut.wait()
                    raise UnreachableError(spec.name, "injected outage")
        finally:
            del self._links[cut]
