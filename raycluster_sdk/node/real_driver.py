"""The driver of a real node, bare or in a container."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

import attrs

from raycluster_sdk.concurrency import alongside, answering
from raycluster_sdk.errors import ConfigError, EngineError, NotRunningError
from raycluster_sdk.files import mounts, transfer
from raycluster_sdk.model.door import Door
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.facts import HostFacts, RayInstall, StorageFault, StoredRecord, Target
from raycluster_sdk.model.kept import Notes
from raycluster_sdk.model.kept_jobs import LogFile, Traces
from raycluster_sdk.model.memory import Writes
from raycluster_sdk.model.plan import Deletion
from raycluster_sdk.model.python_env import Unresolved
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.requests import Command, VersionSource, Where
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.model.tree import MountState, Tree
from raycluster_sdk.node import home, kept_folder, kept_volumes, memory, probes, uv
from raycluster_sdk.node.connections import Connections
from raycluster_sdk.node.door import RealDoor
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.image import (
    callers_offer,
    comes_from_caller,
    inspect_image,
    is_never_fetched,
    lacking,
)
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.mounts import with_mount_changes
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.observing import observe_node
from raycluster_sdk.node.place import Place
from raycluster_sdk.node.ray_tools import ask_versions, running_versions
from raycluster_sdk.node.real_steps import RealSteps
from raycluster_sdk.node.routes import Routes
from raycluster_sdk.node.side_containers import probe
from raycluster_sdk.node.steps import NodeStep, Remove, Reporter, Retire, SyncFiles
from raycluster_sdk.node.stopped import download_stopped, read_stopped, records_on
from raycluster_sdk.node.storage import SharedFolder
from raycluster_sdk.node.supervising import show_use
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.pulling import registry_digest

Result = TypeVar("Result")


@attrs.frozen
class RealDriver:
    """Its methods are those of `NodeDriver`, which has their contracts."""

    _given: Node
    _connections: Connections
    _routes: Routes

    @functools.cached_property
    def _place(self) -> Place:
        return self._connections.place(self._given)

    @functools.cached_property
    def _node(self) -> Node:
        return attrs.evolve(self._given, spec=self._place.spec)

    async def observe(self, *, with_files: bool = False) -> NodeState:
        place = self._place
        state = await observe_node(
            place.spec, place.host, place.container_on, with_files=with_files
        )
        if place.host is None and place.spec.is_head and not state.container_runs:
            # The cluster's network counts as a part of the head, and reserves its address.
            network = await place.network()
            address = await network.head_address(place.spec.side)
            if address or await network.exists_of_either_kind():
                address = address or state.address
                is_only_side = state.container is not None or not state.has_other_side
                damaged = state.record is None and is_only_side
                state = attrs.evolve(state, address=address, damaged=damaged)
        seen = attrs.evolve(state, lease=self._given.state.lease)
        self._routes.follow(attrs.evolve(self._given, state=seen))
        return state

    async def preview_files(self) -> Mapping[str, MountState] | None:
        state, image = self._node.state, self._node.spec.settings.image
        if image and not state.container_runs:
            return state.mounts
        shell = await self._place.shell(state, "auto" if image else "host")
        return (await with_mount_changes(shell, state)).mounts

    async def volume_sizes(self) -> Mapping[str, int]:
        sizes: dict[str, int] = {}
        for kind in {each.engine for each in self._node.state.volumes if each.holds_user_files}:
            sizes |= await objects.volume_sizes((await self._place.container_on(kind)).engine)
        return sizes

    async def versions(self, source: VersionSource) -> Versions | None:
        if source == "image":
            with contextlib.suppress(EngineError, NotRunningError):
                box = await self._place.container_on()
                if await inspect_image(box.engine, box.spec):
                    async with probe(box) as shell:
                        return await ask_versions(shell, self._node)
            return None
        with contextlib.suppress(NotRunningError):
            shell, raylet = await self._place.shell(self._node.state), self._node.state.raylet
            if raylet is None or source == "installed":
                return await ask_versions(shell, self._node)
            found = await running_versions(shell, raylet)
            return found or await ask_versions(shell, self._node, raylet.python)
        return None

    async def host_facts(self, *, in_image: bool = False) -> HostFacts:
        async with self._probed(in_image) as shell:
            return await probes.host_facts(shell, self._node)

    async def ray_install(self, *, in_image: bool = False) -> RayInstall:
        if not (in_image or self._node.spec.settings.image):
            shell = await self._place.shell(self._node.state, "host")
            return await probes.ray_install(shell, self._node, activate=self._beside_ray(shell))
        async with self._probed(in_image) as shell:
            return await probes.ray_install(shell, self._node, activate=self._beside_ray(shell))

    async def dial(self, targets: Collection[Target], seconds: float) -> Mapping[Target, str]:
        async with self._probed() as shell:
            return await probes.dial(shell, self._node, targets, seconds)

    @contextlib.asynccontextmanager
    async def listen(self, targets: Collection[Target]) -> AsyncIterator[Collection[Target]]:
        async with self._probed() as shell, probes.listen(shell, self._node, targets) as held:
            yield held

    def mark_storage(
        self, mark: str, *, in_image: bool = False, keep_folder: bool = False
    ) -> contextlib.AbstractAsyncContextManager[StorageFault | None]:
        return SharedFolder(self._node, self._place, in_image).marked(mark, keep_folder=keep_folder)

    async def find_mark(self, mark: str, *, in_image: bool = False) -> StorageFault | None:
        return await SharedFolder(self._node, self._place, in_image).find(mark)

    async def stored_records(self) -> Sequence[StoredRecord]:
        if self._place.host is None:
            return await records_on(await self._place.container_on())
        return await probes.stored_records(
            await self._place.shell(self._node.state, "host"), self._node
        )

    async def resolve(self, wanted: Unresolved) -> Sequence[str]:
        return await uv.resolve(wanted)

    async def save(self, record: Record) -> None:
        """Without a host, the record waits for the container; each write is of the whole."""
        place, state = self._place, self._node.state
        if place.host or state.container_runs:
            async with answering(self._node.name, "writing its record"):
                await home.save_record(place.host or await place.shell(state), record)

    async def perform(
        self,
        step: NodeStep[Result],
        reporter: Reporter,
        *,
        before: Record | None = None,
        after: Record | None = None,
    ) -> Result:
        steps, settings = RealSteps(self._node, self._place, reporter), self._node.spec.settings
        # A container's files are synced in it, whereas its record lies on the host.
        is_bare = not (settings.image or self._node.state.container)
        sends = not all(each.tree.lacking for each in settings.file_mounts.values())
        if isinstance(step, SyncFiles) and sends and is_bare:
            return cast("Result", await steps.files(step, before, after))
        if before is not None:
            await self.save(before)
        result: Result = await getattr(steps, step.name)(step)
        if after is not None:
            await self.save(after)
        if isinstance(step, Remove | Retire) and self._place.host is None:
            await self._routes.leave(self._given.spec)
        return result

    async def hold(self, holder: str, acquired: Callable[[], None]) -> None:
        shell = self._place.host or await self._place.shell(self._node.state)
        await hold_lock(shell, holder, acquired)

    async def renew_stamps(self) -> None:
        shell = await self._place.shell(self._node.state)
        await shell.shared.script("noting the touched files", mounts.REFRESH_SCRIPT, root=True)

    async def kept_notes(self) -> Notes:
        host = self._place.host
        return (await kept_folder.read_folder(host))[0] if host else Notes()

    async def note_kept(self, notes: Notes) -> None:
        await kept_folder.add_notes(await self._place.shell(self._node.state, "host"), notes)

    async def delete_kept(self, notes: Notes) -> Sequence[Deletion]:
        place, deleted = self._place, list[Deletion]()
        noted = {each.engine for each in notes.volumes}
        for kind in noted | set(filter(None, [place.spec.settings.engine])):
            try:
                box = await place.container_on(kind)
            except EngineError:
                if kind in noted or place.host is None:
                    raise
                continue
            deleted += await kept_volumes.delete_kept(box, {each.name for each in notes.volumes})
        if place.host:
            deleted += await kept_folder.delete_folder(place.host)
        return deleted

    async def recall(self, names: Collection[str]) -> Mapping[str, bytes]:
        place, container = self._place, self._node.state.container
        if place.host is None and container and not container.running:
            return await read_stopped(await place.container_on(), container.id, names)
        return await memory.recall(place.host or await place.shell(self._node.state), names)

    async def remember(self, writes: Writes) -> None:
        await memory.remember(self._place.host or await self._place.shell(self._node.state), writes)

    async def forget(self) -> None:
        await memory.forget(await self._place.shell(self._node.state, "host"))

    async def note_environment(self) -> None:
        script = memory.environment_script(NodeEnvironment.of(self._node.spec))
        await (await self._place.shell(self._node.state)).script("noting the environment", script)

    async def job_traces(self, job: str = "", *, earlier: bool = False) -> Traces:
        state = self._node.state
        return await memory.job_traces(await self._with_logs(), state.logs, job, earlier=earlier)

    async def job_logs(self, logs: Sequence[LogFile]) -> Sequence[bytes | None]:
        return await memory.job_logs(await self._with_logs(), logs)

    async def run(self, command: Command) -> int:
        shell = await self._place.shell(self._node.state, command.where)
        activate = command.activate and self._beside_ray(shell)
        call = invocation(
            self._node, command.text, activate=activate, theirs=command.env, as_it_runs=True
        )
        call = attrs.evolve(call, detach=command.detach, is_use=True)
        return await invoke(shell, call, command.stdout, command.stderr)

    async def upload(self, tree: Tree, target: str, where: Where = "auto") -> None:
        filesystem = await self._place.filesystem(self._node.state, where)
        await alongside(transfer.upload(filesystem, tree, target), self._show_use())

    async def download(
        self, source: str, target: Path, where: Where = "auto", *, into: bool = False
    ) -> None:
        state, container = self._node.state, self._node.state.container
        if container and not container.running and source == state.logs and where == "auto":
            box = await self._place.container_on(container.engine)
            await download_stopped(box, container.id, source, target)
        else:
            filesystem = await self._place.filesystem(state, where)
            copying = transfer.download(filesystem, source, target, into=into)
            await alongside(copying, self._show_use())

    async def forward(self, address: Target, port: int = 0) -> Target:
        return await self._routes.forward(self._given, address, port)

    def door(self) -> Door:
        return RealDoor(self._given, self._connections, self._routes)

    async def ray_api(self) -> RayApi:
        return await self._routes.ray_api(self._given)

    async def _show_use(self) -> None:
        """Keep the cluster from ending as idle, until this is cancelled."""
        if Supervisor.name in self._node.state.services:
            await show_use(self._place.host or await self._place.shell(self._node.state))

    async def _with_logs(self) -> NodeShell:
        """Where Ray ran, which a changed config may no longer want."""
        state = self._node.state
        return await self._place.shell(state, "auto" if state.container else "host")

    def _beside_ray(self, shell: NodeShell) -> bool:
        """`activate` is written for the place where Ray runs."""
        node = self._node
        return shell.in_container or not (node.state.container or node.spec.settings.image)

    @contextlib.asynccontextmanager
    async def _probed(self, in_image: bool = False) -> AsyncIterator[NodeShell]:
        """Where Ray runs or, while there is no container, the host."""
        place, state = self._place, self._node.state
        if not in_image:
            yield (
                place.host if place.host and not state.container_runs else await place.shell(state)
            )
            return
        spec, box = place.spec, await place.container_on()
        if await inspect_image(box.engine, spec):
            async with probe(box) as shell:
                yield shell
            return
        image = spec.settings.image or ""
        if is_never_fetched(spec):
            raise ConfigError(lacking(image))
        if comes_from_caller(spec):
            if not await callers_offer(spec):
                raise ConfigError(f"neither the engine nor the calling machine has {image}")
        # Podman cannot be asked about a registry.
        elif box.kind == "docker" and not await registry_digest(box.engine, image):
            raise ConfigError(
                f"the engine does not have {image}, and its registry did not offer it."
                " Check the name, the registry login and the way to the registry"
                + await callers_offer(spec)
            )
        raise NotRunningError(f"{spec.name} does not have its image yet")
