"""The front door of a real head: a service on its host or, without one, in a container of its own.

Its folder lies beside the head's, so that nothing which is done to the node touches it.
"""

from __future__ import annotations

import asyncio
import contextlib
import platform
import re
import shlex
from collections.abc import AsyncIterator, Sequence
from urllib.parse import quote

import attrs

from raycluster_sdk.errors import ConfigError, NotRunningError, UnreachableError
from raycluster_sdk.files import transfer
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.door import Answer, Backend, DoorState, FrontDoor, door_spec
from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.names import join_address
from raycluster_sdk.model.python_env import Sources
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.state import Node
from raycluster_sdk.node import haproxy, services
from raycluster_sdk.node.connections import Connections
from raycluster_sdk.node.door_container import CONTROL, LISTENS, DoorContainer
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.place import Place
from raycluster_sdk.node.routes import Routes
from raycluster_sdk.runners.protocol import Address

_SOCKET_TIMEOUT_S = 10
_LONGEST_ANSWER = 65536
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@attrs.frozen(kw_only=True)
class _Found:
    """What `door_facts.sh` prints."""

    shell: NodeShell
    folder: str
    architecture: str
    has_program: bool
    launcher: Launcher
    # Empty unless it runs.
    pid: str
    address: Target | None
    slots: haproxy.Slots


class _Enough(Exception):
    """The rest of an answer is of no interest, and may never end."""


@attrs.frozen
class RealDoor:
    """Its methods are those of `Door`, which has their contracts."""

    _head: Node
    _connections: Connections
    _routes: Routes

    @property
    def _place(self) -> Place:
        return self._connections.place(self._head)

    async def state(self) -> DoorState | None:
        found = await self._find()
        if found is None:
            kept = haproxy.decode(await (await self._container()).report(), self._head.name)
            if kept is None:
                return None
            return DoorState(address=kept[0], running=False, backends=tuple(filter(None, kept[1])))
        if found.address is None:
            return None
        slots, running = found.slots, False
        with contextlib.suppress(UnreachableError, TimeoutError):
            if found.pid and (table := await _tell(found, "show stat -1 4 -1")):
                slots, running = haproxy.with_stats(slots, table), True
        backends = tuple(filter(None, slots))
        return DoorState(
            address=found.address, running=running, launcher=found.launcher, backends=backends
        )

    async def check(self) -> None:
        found = None if self._head.state.lacks_machine else await self._find()
        if found and found.has_program:
            return
        state = self._head.state
        if self._head.has_host and state.architecture and not state.glibc:
            raise ConfigError(f"serve: the front door's HAProxy needs glibc on {self._head.name}")
        # A machine that is yet to come is most likely one like this.
        likely = "aarch64" if platform.machine() in ("aarch64", "arm64") else "x86_64"
        async with haproxy.folder_for(state.architecture or likely, self._sources()):
            pass

    async def open(
        self, wanted: FrontDoor, launcher: Launcher, backends: Sequence[Backend]
    ) -> None:
        address = wanted.host, wanted.port
        program = haproxy.program(address)
        if self._place.host is None:
            await (await self._container()).provide(self._head, wanted)
            program, launcher = haproxy.program(LISTENS, CONTROL), Launcher.PROCESS
        found = await self._find()
        assert found is not None
        slots = haproxy.place(found.slots, backends)
        await _store(found, found.address or address, slots)
        if not found.has_program:
            await self._send_program(found)
        await services.install(found.shell, wanted.name, program, launcher)
        await _store(found, address, slots)
        await self._enforce(await self._require(), slots)

    async def set_backends(self, backends: Sequence[Backend]) -> None:
        found = await self._require()
        assert found.address is not None
        slots = haproxy.place(found.slots, backends)
        await _store(found, found.address, slots)
        await self._enforce(found, slots)

    async def ask(self, address: Target, path: str, seconds: float) -> Answer:
        shell = await self._shell()
        if shell is None:
            raise self._absent()
        request = f"GET {quote(path)} HTTP/1.1\r\nHost: {join_address(*address)}\r\n"
        request += "User-Agent: raycluster_sdk\r\nConnection: close\r\n\r\n"
        reply, trouble = bytearray(), "it closed the connection"
        try:
            await _exchange(shell, address, request, reply, seconds, is_http=True)
        except UnreachableError as error:
            trouble = error.reason
        except TimeoutError:
            trouble = f"no answer within {seconds:g} s"
        status = re.match(rb"HTTP/1\.[01] (\d{3})", reply)
        body = reply.partition(b"\r\n\r\n")[2].decode(errors="replace")
        return Answer(int(status[1]), body) if status else Answer(None, trouble)

    async def forward(self) -> Target:
        found, head = await self._require(), self._head
        assert found.address is not None
        if not found.pid:
            raise self._absent()
        host, port = found.address
        if self._place.host:
            outside = attrs.evolve(head, state=attrs.evolve(head.state, container=None))
            return await self._routes.forward(outside, (_ANY_ADDRESS.get(host, host), port), 0)
        box = await self._container()
        if box.publishes and box.engine.is_local:
            return _ANY_ADDRESS.get(host, host), port
        state = attrs.evolve(head.state, container=await box.find())
        door = attrs.evolve(head, spec=door_spec(head.spec), state=state)
        return await self._routes.forward(door, ("127.0.0.1", LISTENS[1]), 0)

    async def remove(self) -> None:
        if self._place.host is None:
            await (await self._container()).remove()
            await self._routes.leave(door_spec(self._head.spec))
        elif shell := await self._shell():
            script = services.FUNCTIONS + node_script("door_remove")
            await shell.script("removing the door", script)

    async def _enforce(self, found: _Found, slots: haproxy.Slots) -> None:
        """A door that is not running takes them from its file when it starts."""
        if not found.pid:
            return
        said = await _tell(found, f"{haproxy.commands(slots)};show stat -1 4 -1")
        live = haproxy.with_stats(slots, said[said.index("# pxname") :])
        if [x and (x.address, x.weight) for x in live] != [
            x and (x.address, x.weight) for x in slots
        ]:
            raise UnreachableError(self._head.name, f"the door refused its backends: {said[:300]}")

    async def _send_program(self, found: _Found) -> None:
        """It gets its name only once it is whole."""
        target = f"{found.folder}/haproxy-{found.architecture}"
        async with haproxy.folder_for(found.architecture, self._sources()) as folder:
            tree = await Scanner().scan(folder, hashed=False)
            filesystem = RemoteFilesystem(found.shell.runner, self._head.name, found.folder, None)
            await transfer.upload(filesystem, tree, f"{target}.part")
        path = shlex.quote(target)
        script = f"chmod u+x {path}.part/haproxy && rm -rf {path} && mv {path}.part {path}"
        await found.shell.script("installing HAProxy", script)

    def _sources(self) -> Sources:
        """A project's flags are those of `uv sync`, which mean nothing here."""
        python_env = self._head.spec.settings.python_env
        sources = python_env.sources if python_env else Sources()
        return attrs.evolve(sources, args=()) if python_env and python_env.project else sources

    async def _container(self) -> DoorContainer:
        box, network = await self._place.container_on(), await self._place.network()
        return DoorContainer(door_spec(box.spec), box.engine, network)

    async def _shell(self) -> NodeShell | None:
        if self._place.host:
            return attrs.evolve(self._place.host, spec=door_spec(self._place.spec))
        return await (await self._container()).shell()

    async def _find(self) -> _Found | None:
        """None if not even its place is there."""
        if (shell := await self._shell()) is None:
            return None
        said = await shell.script("looking at the door", node_script("door_facts"))
        folder, architecture, program, launcher, pid, report = said.decode().split("\0")[-6:]
        address, slots = haproxy.decode(report, self._head.name) or (None, ())
        return _Found(
            shell=shell,
            folder=folder,
            architecture=architecture,
            has_program=bool(program),
            launcher=Launcher(launcher) if launcher in list(Launcher) else Launcher.PROCESS,
            pid=pid,
            address=address,
            slots=slots,
        )

    async def _require(self) -> _Found:
        found = await self._find()
        if found is None or found.address is None:
            raise self._absent()
        return found

    def _absent(self) -> NotRunningError:
        return NotRunningError(f"the front door on {self._head.name} is not running; call up()")


async def _store(found: _Found, address: Target, slots: haproxy.Slots) -> None:
    config, report = haproxy.backends_config(slots), haproxy.encode(address, slots)
    script = node_script("door_store", config=config, report=report)
    await found.shell.script("noting the door's backends", script)


async def _tell(found: _Found, commands: str) -> str:
    # The path of a socket must be short, which that of the folder need not be.
    reply, path = bytearray(), f"/proc/{found.pid}/cwd/socket"
    control = CONTROL if found.shell.in_container else path
    await _exchange(found.shell, control, f"{commands}\n", reply, _SOCKET_TIMEOUT_S)
    return reply.decode(errors="replace")


async def _exchange(
    shell: NodeShell,
    address: Address,
    request: str,
    reply: bytearray,
    seconds: float,
    *,
    is_http: bool = False,
) -> None:
    async def send() -> AsyncIterator[bytes]:
        yield request.encode()
        if is_http:
            # Serve takes a half-close for a client that has given up.
            await asyncio.Event().wait()

    async def receive(chunk: bytes) -> None:
        reply.extend(chunk)
        if is_http and (reply.partition(b"\r\n\r\n")[2] or len(reply) > _LONGEST_ANSWER):
            raise _Enough

    with contextlib.suppress(_Enough):
        async with asyncio.timeout(seconds):
            await shell.runner.relay(address, send(), receive)
