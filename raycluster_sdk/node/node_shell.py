"""A shell on a host or in a container, and the node's folder there."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine
from typing import Any

import attrs

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script, script_with

_HOST_ROOT = ".local/state/raycluster_sdk"
_KEPT_ROOT = ".local/share/raycluster_sdk/kept"
_CONTAINER_ROOT = "/var/lib/raycluster_sdk"
_WIND_DOWN_S = 5


def node_script(name: str, /, **variables: object) -> str:
    """The text of `scripts/<name>.sh`, after assignments of the variables that it reads."""
    return script_with("node", name, **variables)


def state_volume_path(spec: NodeSpec) -> str:
    return f"{_CONTAINER_ROOT}/{slug(spec.cluster)}/{slug(spec.name)}"


def container_folder(spec: NodeSpec) -> str:
    return state_volume_path(spec) + "/b" * (spec.side == "b")


@attrs.frozen
class NodeShell:
    spec: NodeSpec
    runner: CommandRunner
    # Set in a container, where files are written as root for the container's user.
    as_root: CommandRunner | None = None

    @property
    def in_container(self) -> bool:
        return self.as_root is not None

    @property
    def preamble(self) -> str:
        """Bash that sets `$state` to `folder`, `$node_folder` to that of `shared`, `$side_b` to
        that of side b, and the variables of `own_home.sh`."""
        if self.in_container:
            node = f"node_folder={state_volume_path(self.spec)} spare_home='' own_home=''\n"
        else:
            node = node_script("own_home", place=self.shared.folder(""))
            node += "node_folder=$own_home/$place\n"
        state = "$side_b" if self.spec.side == "b" else "$node_folder"
        return f"{node}side_b=$node_folder{'/b' if self.in_container else '+b'}\nstate={state}\n"

    @property
    def shared(self) -> NodeShell:
        """The same shell, in side a's folder. That also holds what the two sides share."""
        if self.spec.side == "a":
            return self
        return attrs.evolve(self, spec=attrs.evolve(self.spec, side="a"))

    def folder(self, home: str) -> str:
        """The folder of this side of the node, given its state's `own_home`."""
        if self.in_container:
            return container_folder(self.spec)
        name = slug(self.spec.name) + "+b" * (self.spec.side == "b")
        return posixpath.join(home, _HOST_ROOT, slug(self.spec.cluster), name)

    def kept_folder(self, home: str) -> str:
        """Where the node's own files are set aside. On a host, it outlasts the node."""
        if self.in_container:
            return f"{state_volume_path(self.spec)}/kept"
        return posixpath.join(home, _KEPT_ROOT, slug(self.spec.cluster), slug(self.spec.name))

    def filesystem(self, state: NodeState) -> RemoteFilesystem:
        owner = state.owner if self.in_container else None
        return RemoteFilesystem(self.as_root or self.runner, self.spec.name, state.home, owner)

    async def script(self, purpose: str, script: str, *, root: bool = False) -> bytes:
        runner = self.as_root if root and self.as_root else self.runner
        return await run_script(runner, self.spec.name, purpose, self.preamble + script)

    async def owner(self) -> str:
        """The `uid:gid` that commands run as."""
        return (
            await self.script("asking for the user", 'printf %s:%s "$UID" "${GROUPS[0]}"')
        ).decode()


async def with_lifeline(
    run: Callable[[AsyncIterable[bytes]], Coroutine[Any, Any, int]],
    heartbeat_s: float | None = None,
    *,
    has_begun: Callable[[], bool],
) -> int:
    """Run a script whose input stays open for as long as we want it to go on.

    The input also closes if this process dies. On cancellation, a script that `has_begun` gets a
    moment to finish, so that what it holds is gone when the call ends.
    """
    cut = asyncio.Event()

    async def lifeline() -> AsyncIterator[bytes]:
        while not cut.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(heartbeat_s):
                    await cut.wait()
                    return
            yield b"\n"

    task = asyncio.create_task(run(lifeline()))
    try:
        await asyncio.wait([task])
        return task.result()
    finally:
        cut.set()
        try:
            if has_begun() and not task.done():
                await asyncio.wait([task], timeout=_WIND_DOWN_S)
        finally:
            await cancel(task)
