"""The fake provider's failures, delays and outages, and its log of calls."""

from __future__ import annotations

import asyncio
import contextlib
import math
from typing import NamedTuple

import attrs

from raycluster_sdk.errors import CommandError, UnreachableError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.steps import Step

_CALLS = ("observe", "versions", "hold", "save", "run", "upload", "download", *Step)


class Call(NamedTuple):
    """`step` is a `Step`, or the name of another method of the provider."""

    cluster: str
    node: str
    step: str


@attrs.define
class _Fault:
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

    def hits(self, spec: NodeSpec, step: str | None) -> bool:
        on_node = self.node in (None, spec.name) or (self.node == "head" and spec.is_head)
        return on_node and self.step in (None, step) and self.cluster in (None, spec.cluster)


class FakeFaults:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._faults: list[_Fault] = []
        self._outages: list[_Fault] = []
        self._links: dict[asyncio.Event, NodeSpec] = {}

    def fail(
        self,
        node: str | None = None,
        step: str | None = None,
        *,
        times: float = 1,
        error: Exception | None = None,
        cluster: str | None = None,
    ) -> None:
        """Make the next matching calls raise.

        Args:
            node: The node's name; by default, any.
            step: A `Step`, or the name of another method of the provider; by default, any.
            times: How many calls fail.
            error: What they raise; by default, a `CommandError`.
            cluster: The cluster's name; by default, any.
        """
        self._faults.append(_Fault(node, step, cluster, times, fails=True, error=error))

    def delay(
        self,
        node: str | None = None,
        step: str | None = None,
        *,
        seconds: float,
        times: float = math.inf,
        cluster: str | None = None,
    ) -> None:
        """Make matching calls wait before they act.

        Args:
            node: The node's name; by default, any.
            step: A `Step`, or the name of another method of the provider; by default, any.
            seconds: How long they wait.
            times: How many calls wait; by default, all.
            cluster: The cluster's name; by default, any.
        """
        self._faults.append(_Fault(node, step, cluster, times, seconds))

    def outage(self, node: str, *, cluster: str | None = None) -> None:
        """Cut the link to a node, whose processes run on. Calls in flight fail too.

        Args:
            node: The node's name.
            cluster: The cluster's name; by default, any.
        """
        outage = _Fault(node, None, cluster)
        self._outages.append(outage)
        for cut, spec in self._links.items():
            if outage.hits(spec, None):
                cut.set()

    def heal(self, node: str | None = None) -> None:
        for faults in (self._faults, self._outages):
            faults[:] = [each for each in faults if node not in (None, each.node)]

    async def _begin(self, spec: NodeSpec, step: str) -> None:
        self._require_link(spec)
        self.calls.append(Call(spec.cluster, spec.name, step))
        await asyncio.sleep(0)
        for fault in [each for each in self._faults if each.times > 0 and each.hits(spec, step)]:
            fault.times -= 1
            if fault.fails:
                raise fault.error or CommandError(spec.name, step, "(fake)", 1, "injected failure")
            await self._until_cut(spec, fault.seconds)

    async def _until_cut(self, spec: NodeSpec, seconds: float = math.inf) -> None:
        cut = asyncio.Event()
        self._links[cut] = spec
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == math.inf else seconds):
                    await cut.wait()
                    raise UnreachableError(spec.name, "injected outage")
        finally:
            del self._links[cut]

    def _require_link(self, spec: NodeSpec) -> None:
        if any(outage.hits(spec, None) for outage in self._outages):
            raise UnreachableError(spec.name, "injected outage")
