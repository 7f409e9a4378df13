"""The driver of a node of the fake."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import attrs

from raycluster_sdk.config.python_env import has_python_env
from raycluster_sdk.errors import NotRunningError, UnreachableError
from raycluster_sdk.fake import memory
from raycluster_sdk.fake.door import FakeDoor
from raycluster_sdk.fake.faults import Faults
from raycluster_sdk.fake.node import HOME, FakeNode
from raycluster_sdk.fake.ray import FakeApi, FakeRay, play, scripted, unscripted
from raycluster_sdk.fake.steps import FakeSteps
from raycluster_sdk.fake.world import VERSIONS, FakeHost, World, lock_name
from raycluster_sdk.model.door import Door, door_spec
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.facts import (
    OPEN,
    SILENT,
    HostFacts,
    RayInstall,
    StorageFault,
    StoredRecord,
    Target,
)
from raycluster_sdk.model.kept import Notes, size_text
from raycluster_sdk.model.kept_jobs import LogFile, Traces
from raycluster_sdk.model.memory import Writes
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.plan import Deletion
from raycluster_sdk.model.python_env import Unresolved
from raycluster_sdk.model.ray_api import JobRequest, RayApi
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.requests import Command, VersionSource, Where
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.tree import MountState, Tree
from raycluster_sdk.node.steps import NodeStep, Reporter

Result = TypeVar("Result")
_ROOM = 64 * 2**30


@attrs.frozen
class FakeDriver:
    """Its methods are those of `NodeDriver`, which has their contracts."""

    _node: Node
    _world: World
    _faults: Faults

    async def observe(self, *, with_files: bool = False) -> NodeState:
        node, host = self._node, await self._begin("observe")
        model = host.node(node.spec)
        return model.state(
            with_files=with_files,
            image_id=self._world.build(node.spec),
            host_home=HOME if node.has_host and model.container else "",
            has_other_side=host.has_other_side(node.spec),
            busy_ports=host.busy_ports(model.address),
            launcher=Launcher.SYSTEMD if node.has_host else None,
            strangers=host.strangers(model.cluster),
        )

    async def preview_files(self) -> Mapping[str, MountState] | None:
        model, settings = await self._model("observe"), self._node.spec.settings
        if model.container.running if model.container else not settings.image:
            return model.mounts.preview(settings.file_mounts, model.files)
        return self._node.state.mounts

    async def volume_sizes(self) -> Mapping[str, int]:
        return (await self._model("observe")).volume_sizes()

    async def versions(self, source: VersionSource) -> Versions | None:
        model, spec = await self._model("versions"), self._node.spec
        wanted = has_python_env(spec.config, spec.settings.group)
        if model.python_env and (source == "running" or (source == "installed" and wanted)):
            return model.python_env
        held = model.container.image_id if model.container else None
        build = self._world.build(spec) if source == "image" else held
        return self._world.versions.get(build or "", VERSIONS)

    async def host_facts(self, *, in_image: bool = False) -> HostFacts:
        self._reach()
        settings = self._node.spec.settings
        gpus = settings.resources.get("GPU", settings.start_params.get("num-gpus", 0))
        return HostFacts(
            free_in_home=_ROOM,
            free_in_temp=_ROOM,
            free_shm=_ROOM * 64,
            free_memory=_ROOM,
            open_files=2**20,
            gpus=("fake",) * int(float(str(gpus))),
            time=int(time.time()),
        )

    async def ray_install(self, *, in_image: bool = False) -> RayInstall:
        model, spec, world = self._reach().node(self._node.spec), self._node.spec, self._world
        if in_image:
            return RayInstall(version=world.versions.get(world.build(spec) or "", VERSIONS).ray)
        if has_python_env(spec.config, spec.settings.group):
            return RayInstall(version=model.python_env.ray if model.python_env else None)
        image_id = model.container.image_id if model.container else ""
        return RayInstall(version=world.versions.get(image_id, VERSIONS).ray)

    async def dial(self, targets: Collection[Target], seconds: float) -> Mapping[Target, str]:
        self._reach()
        return {target: SILENT if self._is_blocked(*target) else OPEN for target in targets}

    @contextlib.asynccontextmanager
    async def listen(self, targets: Collection[Target]) -> AsyncIterator[Collection[Target]]:
        self._reach()
        yield targets

    @contextlib.asynccontextmanager
    async def mark_storage(
        self, mark: str, *, in_image: bool = False, keep_folder: bool = False
    ) -> AsyncIterator[StorageFault | None]:
        await self._begin("storage")
        self._world.marks[mark] = self._node
        try:
            yield None
        finally:
            del self._world.marks[mark]

    async def find_mark(self, mark: str, *, in_image: bool = False) -> StorageFault | None:
        await self._begin("storage")
        writer = self._world.marks[mark]
        shared = self._world.unshared.isdisjoint((self._node.name, writer.name, "head"))
        return None if shared else StorageFault("unseen", "in time")

    async def stored_records(self) -> Sequence[StoredRecord]:
        hosts = [self._reach()]
        if not self._node.has_host:
            # Each container of one engine is modelled as a host of its own.
            hosts = [host for name, host in self._world.hosts.items() if "/" in name]
        nodes = [each for host in hosts for each in host.nodes.values()]
        return [StoredRecord(slug(x.cluster), slug(x.name), x.record) for x in nodes if x.record]

    async def resolve(self, wanted: Unresolved) -> Sequence[str]:
        await self._faults.begin(self._node.spec, None, "resolve")
        return list(self._world.index.resolve(wanted))

    async def save(self, record: Record) -> None:
        (await self._model("save")).record = record

    async def perform(
        self,
        step: NodeStep[Result],
        reporter: Reporter,
        *,
        before: Record | None = None,
        after: Record | None = None,
    ) -> Result:
        if before is not None:
            await self.save(before)
        steps = FakeSteps(self._node, await self._begin(step.name), self._world, reporter)
        result: Result = await getattr(steps, step.name)(step)
        if after is not None:
            await self.save(after)
        return result

    async def hold(self, holder: str, acquired: Callable[[], None]) -> None:
        spec = attrs.evolve(self._node.spec, name=lock_name(self._node))
        await self._faults.hold(spec, self._reach(), holder, acquired)

    async def renew_stamps(self) -> None:
        """The fake compares contents, and has no stamps."""

    async def kept_notes(self) -> Notes:
        return self._reach().notes.get(self._node.spec.cluster, Notes())

    async def note_kept(self, notes: Notes) -> None:
        self._reach().notes[self._node.spec.cluster] = await self.kept_notes() + notes

    async def delete_kept(self, notes: Notes) -> Sequence[Deletion]:
        host, cluster = self._reach(), self._node.spec.cluster
        host.notes.pop(cluster, None)
        # Each container of one engine is modelled as a host of its own.
        nodes = host.nodes.values() if self._node.has_host else self._world.nodes(cluster)
        deleted = []
        for model in (each for each in nodes if each.cluster == cluster):
            for each in model.kept():
                size = size_text(each.size)
                deleted.append(
                    Deletion(each.node, "volume", each.target, size)
                    if each.kind == "volume"
                    else Deletion(each.node, "kept", each.location, size)
                )
            model.kept_volumes, model.files = {}, {}
        return deleted

    async def recall(self, names: Collection[str]) -> Mapping[str, bytes]:
        return memory.recall(self._reach().node(self._node.spec), names)

    async def remember(self, writes: Writes) -> None:
        node = self._node
        memory.remember(self._reach().node(node.spec) if node.has_host else self._entered(), writes)

    async def forget(self) -> None:
        self._reach().take(self._node.spec.cluster, self._node.name)

    async def note_environment(self) -> None:
        self._entered().environment = NodeEnvironment.of(self._node.spec)

    async def job_traces(self, job: str = "", *, earlier: bool = False) -> Traces:
        return memory.job_traces(self._with_logs(), job, earlier=earlier)

    async def job_logs(self, logs: Sequence[LogFile]) -> Sequence[bytes | None]:
        return memory.job_logs(self._with_logs(), logs)

    async def run(self, command: Command) -> int:
        model = await self._model("run")
        outcome = scripted(self._world.commands, command.text)
        if outcome is None:
            raise unscripted("on_command", command.text, self._node, command.env)
        model.commands_begun += 1
        model.commands_running += 1
        try:
            await play(outcome, command.stdout, command.stderr)
        finally:
            model.commands_running -= 1
        if outcome.exit_code == 0 and "RAY_JOB_SUBMISSION_ID" in command.env:
            job_id, text = command.env["RAY_JOB_SUBMISSION_ID"], command.env["RAY_JOB_ENTRYPOINT"]
            await (await self.ray_api()).submit(JobRequest(id=job_id, entrypoint=text))
        return outcome.exit_code

    async def upload(self, tree: Tree, target: str, where: Where = "auto") -> None:
        await asyncio.to_thread((await self._model("upload")).side(where).receive, tree, target)

    async def download(
        self, source: str, target: Path, where: Where = "auto", *, into: bool = False
    ) -> None:
        model = await self._model("download")
        if model.ray is not None:
            model.ray.settle()
        await asyncio.to_thread(model.side(where).send, source, target, into)

    async def forward(self, address: Target, port: int = 0) -> Target:
        # Nothing listens at the address, and its name never resolves.
        return "fake.invalid", port or address[1]

    def door(self) -> Door:
        return FakeDoor(self._begin, self._world, door_spec(self._node.spec).cluster)

    async def ray_api(self) -> RayApi:
        def reach() -> FakeRay:
            model = self._reach().node(self._node.spec)
            if model.head is None or model.ray is None:
                raise UnreachableError(model.name, "Ray's dashboard gave no answer")
            return model.ray

        return FakeApi(reach, self._node)

    def _with_logs(self) -> FakeNode:
        return self._world.saved_logs.get(self._node.state.logs) or self._entered()

    def _reach(self) -> FakeHost:
        node = self._node
        if node.state.lacks_machine:
            raise NotRunningError(f"{node.name} has no machine; call up()")
        host = self._world.host_of(node)
        self._faults.require_link(node.spec, host)
        if node.state.lease:
            request = self._world.queue.requests.get((node.spec.cluster, node.name))
            if request and request.lost:
                raise UnreachableError(node.name, request.lost)
        return host

    def _entered(self) -> FakeNode:
        model = self._reach().node(self._node.spec)
        if model.container and not model.container.running:
            raise NotRunningError(f"{model.name} has no running container")
        return model

    async def _begin(self, call: str) -> FakeHost:
        host = self._reach()
        await self._faults.begin(self._node.spec, host, call)
        return host

    async def _model(self, call: str) -> FakeNode:
        return (await self._begin(call)).node(self._node.spec)

    def _is_blocked(self, ip: str, port: int) -> bool:
        spec, host = self._node.spec, self._world.by_address.get(ip)
        sources = (None, spec.name, "head" if spec.is_head else None)
        return any(
            # Workers only ever dial the head.
            (name == "head" and not spec.is_head) or (host and (spec.cluster, name) in host.nodes)
            for name, ports, source in self._world.blocks
            if source in sources and (ports is None or port in ports)
        )
