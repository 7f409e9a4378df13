"""The cluster's lock on a host: released on disconnect, or after 30 s without a heartbeat."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable

from raycluster_sdk.errors import ClusterBusyError, CommandError
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.node_shell import NodeShell, node_script, with_lifeline
from raycluster_sdk.runners.script import ERROR_TAIL, stream_script
from raycluster_sdk.runners.streams import Buffer

_HEARTBEAT_S = 5
# Longer than a holder takes to notice a dead link, so that it stops before another starts.
_EXPIRY_S = 30
_BUSY = 75


def lock_key(spec: NodeSpec) -> str:
    return digest([spec.cluster, spec.name], 12)


def lock_script(spec: NodeSpec, holder: str, *, in_home: bool = False) -> str:
    name = "hold_lease" if in_home else "hold_lock"
    return node_script(name, key=lock_key(spec), holder=holder, busy=_BUSY, expiry=_EXPIRY_S)


async def hold_lock(
    shell: NodeShell, holder: str, acquired: Callable[[], None], *, in_home: bool = False
) -> None:
    """With `in_home`, the lock is one for all the machines that share the home folder."""
    spec = shell.spec
    said, errors = Buffer(ERROR_TAIL), Buffer(ERROR_TAIL)
    script = lock_script(spec, holder, in_home=in_home)
    held = asyncio.Event()

    async def listen(chunk: bytes) -> None:
        if chunk == b"\0":
            held.set()
            acquired()
        else:
            await said(chunk)

    async def run(lifeline: AsyncIterable[bytes]) -> int:
        return await stream_script(shell.runner, spec.name, script, listen, errors, lifeline)

    status = await with_lifeline(run, _HEARTBEAT_S, has_begun=held.is_set)
    if status == _BUSY:
        raise ClusterBusyError(spec.cluster, said.text() or "another caller")
    if status != 0:
        raise CommandError(spec.name, "taking the lock", "flock", status, errors.text())
