"""The folder of `shared_storage` on a real node: leaving a mark in it, and finding another's."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import re
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence

import attrs

from raycluster_sdk.errors import NotRunningError
from raycluster_sdk.model.facts import StorageFault
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.image import inspect_image
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.place import Place
from raycluster_sdk.node.probes import ask
from raycluster_sdk.node.side_containers import probe
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script

# NFS remembers for up to 60 s that a name was not there.
_LOCAL_S, _NETWORK_S = 10, 70
_ERASE_S = 30
_Answer = Mapping[str, Sequence[str]]


@attrs.frozen
class SharedFolder:
    """With `in_image`, it is reached through short-lived containers of the wanted image."""

    _node: Node
    _place: Place
    _in_image: bool

    @contextlib.asynccontextmanager
    async def marked(self, mark: str, *, keep_folder: bool) -> AsyncIterator[StorageFault | None]:
        host, on_host = await self._binding_host(), ""
        if host:
            answer = await self._ask_host(host, "make")
            if fault := _fault(answer):
                yield fault
                return
            on_host = "".join(answer["made"])
        inside = ""
        try:
            async with self._shell() as shell:
                if on_host:
                    await self._hand_over(shell)
                answer = await self._ask(shell, "mark", mark)
            inside = "".join(answer["made"])
            yield _fault(answer)
        finally:
            # A mount that hangs may be why we are here.
            async with asyncio.timeout(_ERASE_S):
                async with self._shell() as shell:
                    await self._ask(shell, "erase", mark, made="" if keep_folder else inside)
                if host and on_host and not keep_folder:
                    await self._ask_host(host, "erase", made=on_host)

    async def find(self, mark: str) -> StorageFault | None:
        host = await self._binding_host()
        # The engine makes no container while the folder is missing.
        fault = _fault(await self._ask_host(host, "find")) if host else None
        if fault and fault.kind == "unseen":
            return fault
        async with self._shell() as shell:
            return _fault(await self._ask(shell, "read", mark))

    async def _binding_host(self) -> CommandRunner | None:
        """The way to the machine whose folder we bind into a new container, if there is one."""
        if not self._in_image:
            return None
        box = await self._place.container_on()
        if not await inspect_image(box.engine, box.spec):
            raise NotRunningError(f"{box.spec.name} does not have its image yet")
        if not await box.storage() or not (self._place.host or box.engine.is_local):
            return None
        return box.host_runner

    async def _hand_over(self, shell: NodeShell) -> None:
        """We made the folder, so it is for the container's user. NFS may not let root give it."""
        folder = shlex.quote(self._node.spec.settings.shared_folder or "")
        if not await shell.script("looking at shared storage", f"[[ ! -w {folder} ]] || echo ok"):
            script = f"chown {await shell.owner()} -- {folder} || :"
            await shell.script("preparing shared storage", script, root=True)

    @contextlib.asynccontextmanager
    async def _shell(self) -> AsyncIterator[NodeShell]:
        place, state = self._place, self._node.state
        if self._in_image:
            async with probe(await place.container_on(), with_storage=True) as shell:
                yield shell
        elif place.host and not (state.container_runs and place.spec.settings.image):
            yield place.host
        else:
            yield await place.shell(state)

    async def _ask(self, shell: NodeShell, act: str, mark: str = "", *, made: str = "") -> _Answer:
        return await ask(shell, self._node, self._script(act, mark, made))

    async def _ask_host(self, host: CommandRunner, act: str, *, made: str = "") -> _Answer:
        """Without a login shell, since this may be the caller's machine, and no Linux."""
        script = self._script(act, "", made)
        said = await run_script(host, self._node.name, "looking at shared storage", script)
        lines = collections.defaultdict(list)
        for key, value in re.findall(r"(?m)^probe (\w+) (.*)", said.decode(errors="replace")):
            lines[key].append(value)
        return lines

    def _script(self, act: str, mark: str, made: str) -> str:
        return node_script(
            "storage",
            act=act,
            folder=self._node.spec.settings.shared_folder,
            mark=mark,
            made=made,
            local_s=_LOCAL_S,
            network_s=_NETWORK_S,
        )


def _fault(answer: _Answer) -> StorageFault | None:
    if answer["unseen"]:
        return StorageFault("unseen", f"within {answer['unseen'][0]} s")
    return StorageFault("unwritable", answer["unwritable"][0]) if answer["unwritable"] else None
