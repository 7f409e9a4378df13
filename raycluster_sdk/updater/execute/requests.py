"""One apply's requests to the source of machines."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from raycluster_sdk.concurrency import Latest, answering, deadline, now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import DeadlineError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.nodes import lease_of, list_machines

# Nodes that wait at the same time share a listing, or a refusal, that is no older than this.
_SHARED_S = 0.5


class MachineRequests:
    def __init__(self, provider: Provider, config: ClusterConfig) -> None:
        self._provider, self._seconds = provider, config.update.command_timeout_s
        self._listing = Latest(lambda: list_machines(provider, config))
        self._turn = asyncio.Lock()
        # By node: when a request for it last failed, and why.
        self._refusals: dict[str, tuple[float, Exception]] = {}

    async def lease(self, spec: NodeSpec) -> Machine | None:
        return lease_of(spec, await self._listing.get(_SHARED_S))

    async def acquire(self, spec: NodeSpec, together: Sequence[NodeSpec], *, force: bool) -> None:
        """The first of the nodes that ask together asks for all, and the rest share the outcome."""
        arrived = now()
        async with self._turn:
            held = await self._listing.get(_SHARED_S)
            if spec.name in held:
                return
            refusal = self._refusals.pop(spec.name, None)
            if refusal and refusal[0] > arrived - _SHARED_S:
                raise refusal[1]
            asking = [each for each in together if each.name not in held]
            try:
                try:
                    async with deadline(self._seconds, lambda: self._too_slow(spec, "acquire")):
                        await self._provider.acquire(asking, force=force)
                finally:
                    self._listing.expire()
            except Exception as error:
                held = await self._listing.get()
                for each in asking:
                    if each.name not in held and each.name != spec.name:
                        self._refusals[each.name] = now(), error
                if spec.name not in held:
                    raise

    async def release(self, spec: NodeSpec) -> None:
        try:
            async with deadline(self._seconds, lambda: self._too_slow(spec, "release")):
                await self._provider.release(spec)
        finally:
            self._listing.expire()

    async def set_down(self, snapshot: Snapshot, down: bool) -> None:
        """Tell the source whether the cluster is to stay down, if it keeps that."""
        leases = (state.lease for state in snapshot.states.values())
        if tell := next(
            (x.set_down for x in leases if isinstance(x, Machine) and x.set_down), None
        ):
            async with answering(HEAD, "noting whether the cluster is down"):
                await tell(down)

    def _too_slow(self, spec: NodeSpec, step: str) -> DeadlineError:
        return DeadlineError(
            f"{spec.name}: {step} outlasted command_timeout_s ({self._seconds:g} s)"
        )
