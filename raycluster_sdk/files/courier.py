"""Whether a large stream reaches a node by way of another host, and bringing it there."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence

import attrs

from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.depot import Depot, Parcel, Upload, peer_program
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.remote import scripts
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.runners.script import ERROR_TAIL, stream_script
from raycluster_sdk.runners.streams import Buffer

# Less is sent sooner than a depot starts.
_SMALLEST = 1024 * 1024


@attrs.define(eq=False)
class Peers:
    """The nodes that take the same step in one apply, and may need the same bytes."""

    # Those that have not finished it yet, by name.
    waiting: dict[str, NodeSpec] = attrs.field(repr=False)
    # Gives ports that a node may listen on, and that the others should reach.
    spare_ports: Callable[[str], Sequence[int]]
    depot: Depot | None = None

    async def close(self) -> None:
        depot, self.depot = self.depot, None
        if depot is not None:
            await depot.close()


@attrs.frozen
class Courier:
    """Serves one node during one step. The first node that needs a depot becomes it."""

    site: RemoteFilesystem
    address: str
    peers: Peers
    notice: Callable[[str], None]

    async def deliver(
        self, parcel: Parcel, taker: str, progress: Callable[[int], None]
    ) -> Parcel | None:
        """Return the equal parcel that has arrived, or None if the caller has to send it itself.

        `taker` is bash that defines `take` and `undo` for scripts/fetch.sh.
        """
        depot = self.peers.depot
        if not self._is_worth_sharing(parcel, depot):
            return None
        if depot is None:
            ports = self.peers.spare_ports(self.site.node)
            depot = self.peers.depot = Depot(self.site, self.address, ports)
        upload = await depot.take(parcel)
        if upload is None:
            problem = depot.problem or "it has too little room in /var/tmp"
        elif not (problem := await self._fetch(depot, upload, taker, progress)):
            return upload.parcel
        self.notice(
            f"{parcel.name} is sent directly, since it could not come by way of {depot.node}:"
            f" {problem}"
        )
        return None

    def _is_worth_sharing(self, parcel: Parcel, depot: Depot | None) -> bool:
        if _is_this_machine(self.peers.waiting[self.site.node]):
            return False
        if depot and parcel.key in depot.uploads:
            return True
        others = (spec for name, spec in self.peers.waiting.items() if name != self.site.node)
        return parcel.size >= _SMALLEST and any(
            parcel.is_for(spec) and not _is_this_machine(spec) for spec in others
        )

    async def _fetch(
        self, depot: Depot, upload: Upload, taker: str, progress: Callable[[int], None]
    ) -> str:
        """Return what went wrong, if anything."""

        async def lifeline() -> AsyncGenerator[bytes]:
            yield depot.ticket(upload)
            await upload.ended.wait()
            yield f"{upload.digest}\n".encode()
            await asyncio.Event().wait()

        script = scripts("strict") + peer_program() + taker + scripts("inflate", "fetch")
        stdout, stderr = Buffer(), Buffer(ERROR_TAIL)
        upload.watchers.append(progress)
        try:
            await upload.begun.wait()
            async with contextlib.aclosing(lifeline()) as stdin:
                site = self.site
                status = await stream_script(site.runner, site.node, script, stdout, stderr, stdin)
        finally:
            upload.watchers.remove(progress)
        if status != 0:
            # What came could not be removed, so it must not be built on.
            step = "fetching from another host"
            raise CommandError(site.node, step, upload.parcel.name, status, stderr.text())
        if stdout.data == b"taken":
            return ""
        return depot.problem or stderr.text().strip().partition("\n")[0] or "the copy broke off"


def _is_this_machine(spec: NodeSpec) -> bool:
    return spec.login is not None and spec.login.direct
