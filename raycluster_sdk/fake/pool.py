"""A host of the fake, as the real pool sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.fake.faults import Faults
from raycluster_sdk.fake.world import FakeHost
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.providers.pool.claims import Claim, HostState, Note


@attrs.frozen
class FakePoolHost:
    _host: FakeHost
    _login: Login
    _faults: Faults

    async def read_claim(self) -> HostState:
        host = await self._reached()
        token, claim = host.claim or ("", None)
        return HostState(
            login=self._login,
            machine=host.address,
            token=token,
            claim=claim,
            owner="fake" if claim else "",
            is_our_users=claim is not None,
            rays=frozenset(slug(node.cluster) for node in host.nodes.values() if node.ray),
            own_locks=tuple(digest(key, 12) for key in host.locks),
            left=tuple(host.left_claims.values()),
            own_notes=tuple(host.pool_notes.values()),
        )

    async def swap_claim(self, expected: str, token: str = "", claim: Claim | None = None) -> bool:
        host = await self._reached()
        if expected != (host.claim[0] if host.claim else ""):
            return False
        host.claim = (token, claim) if claim else None
        return True

    async def write_note(self, cluster: str, note: Note | None) -> None:
        notes = (await self._reached()).pool_notes
        if note:
            notes[cluster] = note
        else:
            notes.pop(cluster, None)

    async def drop_left(self, cluster: str, node: str) -> None:
        (await self._reached()).left_claims.pop((cluster, node), None)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await self._faults.hold(spec, self._host, holder, acquired)

    async def _reached(self) -> FakeHost:
        await asyncio.sleep(0)
        self._faults.require_host(self._host)
        return self._host
