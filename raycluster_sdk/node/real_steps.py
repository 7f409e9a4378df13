"""Each step on a real node, as a method with the step's name."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import AsyncIterator

import attrs

from raycluster_sdk.errors import CommandError, EngineError, NotRunningError, UnreachableError
from raycluster_sdk.files import mounts, saving, transfer
from raycluster_sdk.files.courier import Courier, Peers
from raycluster_sdk.files.keeping import read_kept
from raycluster_sdk.files.ledger import accept_script
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.kept import Kept, Notes
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.model.volume import Volume
from raycluster_sdk.node import (
    home,
    job_files,
    kept_folder,
    kept_volumes,
    memory,
    new_container,
    processes,
    python_env,
    services,
    steps,
)
from raycluster_sdk.node.connections import machine_of
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.invocation import Invocation, invoke
from raycluster_sdk.node.machine import within
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.place import Place
from raycluster_sdk.node.ray_tools import ask_versions, drain_command, reserve_command
from raycluster_sdk.node.services import Program
from raycluster_sdk.node.side_containers import builder
from raycluster_sdk.node.starting import start_ray
from raycluster_sdk.node.supervising import supervisor_program

_SAME_GROUPS = r"""
[[ $(printf '%s\n' $(id -G) | sort) == $(printf '%s\n' $(id -G "$(id -un)") | sort) ]] || echo new
"""


@attrs.frozen
class RealSteps:
    """The types in `steps.py` say what each must do."""

    _node: Node
    _place: Place
    _reporter: steps.Reporter

    async def evict(self, step: steps.Evict) -> None:
        if self._node.state.foreign_container and self._node.spec.settings.engine:
            await (await self._place.container_on()).discard_foreign()
        if self._place.host:
            await processes.evict(self._place.host, step.strangers)

    async def initialize(self, step: steps.Initialize) -> None:
        host = self._place.host
        shell = host or await self._shell()
        async with self._noting_files(shell):
            await self._run(shell, step, activate=False)
        if host and await host.script("checking the login's groups", _SAME_GROUPS):
            await host.runner.open(fresh=True)

    async def pull(self, step: steps.Pull) -> None:
        host = self._place.host
        courier = self._courier(host, step.peers) if host else None
        await new_container.prepare(await self._place.container_on(), self._reporter, courier)

    async def build(self, step: steps.Build) -> str:
        node, place = self._node, self._place
        if not node.spec.settings.engine:
            shell = await place.shell(node.state, "host")
            return await python_env.build(shell, node, step.pythons, self._reporter)
        box = await place.container_on()
        async with builder(box, await place.networking(), node.state) as (shell, image_id):
            return await python_env.build(shell, node, step.pythons, self._reporter, image_id)

    async def trial(self, step: steps.TryOut) -> Versions | None:
        node, settings = self._node, self._node.spec.settings
        box = await self._place.container_on()
        async with new_container.trial(box, await self._place.networking()) as shell:
            state = await read_facts(shell, with_files=False, address=node.state.address)
            if settings.python_env:
                # A copy of its own, since the volume with the built one is still in use.
                pythons = (settings.python_env.pins.python,)
                await python_env.build(shell, node, pythons, self._reporter)
                await python_env.switch(shell)
            trees = {target: mount.tree for target, mount in settings.file_mounts.items()}
            await mounts.sync(
                shell.filesystem(state),
                shell.shared.folder(state.own_home),
                trees,
                self._reporter.progress,
                kept_dir=shell.kept_folder(state.own_home),
                notice=lambda _: None,
            )
            for command in node.trial_commands:
                call = invocation(node, command, activate=command in settings.setup_commands)
                await self._check(shell, call, step.name)
            return await ask_versions(shell, node)

    async def drain(self, step: steps.Drain) -> None:
        node = self._node
        assert node.state.raylet is not None
        call = invocation(
            node, drain_command(node, node.state.raylet, step.seconds), as_it_runs=True
        )
        await self._check(await self._shell(), call, step.name)

    async def pre_stop(self, step: steps.PreStop) -> None:
        with contextlib.suppress(NotRunningError):
            call = invocation(self._node, step.command, as_it_runs=True)
            await self._check(await self._shell(), call, step.name)

    async def stop(self, step: steps.Stop) -> tuple[Kept, ...]:
        shell = self._place.host
        if shell:
            await processes.stop_ray(shell, graceful=step.graceful)
        if self._node.state.container_runs:
            await processes.stop_ray(shell := await self._shell(), graceful=step.graceful)
        return await job_files.keep(shell) if shell and step.keeping else ()

    async def container(self, step: steps.NewContainer) -> tuple[Kept, ...]:
        state, engine = self._node.state, self._node.spec.settings.engine
        boxes, in_use = await self._place.containers(state), list[Volume]()
        rescued = await kept_volumes.discard(boxes, state, rescuing=True)
        if engine:
            box, networking = await self._place.container_on(), await self._place.networking()
            in_use = await new_container.create(box, networking, state, self._reporter.notice)
        kept = list(rescued.kept if state.container and state.container.engine == engine else ())
        # The other side's container may use any of the volumes.
        for box in () if state.has_other_side else boxes:
            kept += await kept_volumes.after_replacing(box, state, in_use)
        return tuple(kept)

    async def resume(self, step: steps.Resume) -> None:
        container = self._node.state.container
        assert container is not None
        box = await self._place.container_on(container.engine)
        await box.start(container.id)
        if self._place.host is None and Supervisor.name in self._node.state.services:
            # It has come back with the container, and knows nothing of this change.
            await processes.stop_ray(box.shell(container.id), graceful=False, all_of_it=True)

    async def files(
        self, step: steps.SyncFiles, before: Record | None = None, after: Record | None = None
    ) -> tuple[Kept, ...]:
        shell, state = await self._shell(), self._node.state
        wanted = self._node.spec.settings.file_mounts
        return await mounts.sync(
            shell.filesystem(state),
            shell.shared.folder(state.own_home),
            {target: mount.tree for target, mount in wanted.items()},
            self._reporter.progress,
            kept_dir=shell.kept_folder(state.own_home),
            notice=self._reporter.notice,
            undrifted=_undrifted(state),
            found=state.mounts,
            courier=self._courier(shell, step.peers),
            first=home.saving_in_passing(shell, before),
            last=home.saving_in_passing(shell, after),
        )

    async def switch(self, step: steps.Switch) -> None:
        await python_env.switch(await self._shell())

    async def setup(self, step: steps.CommandStep, *, with_ray: bool = False) -> None:
        shell = await self._shell()
        async with self._noting_files(shell, as_ours=step.name is Step.SETUP):
            await self._run(shell, step, with_ray=with_ray)

    health_check = setup

    async def post_start(self, step: steps.CommandStep) -> None:
        await self.setup(step, with_ray=True)

    on_ready = post_start

    async def serve(self, step: steps.KeepApplications) -> None:
        script = 'rm -f "$state/serve.json"'
        if step.document is not None:
            text = shlex.quote(json.dumps(step.document))
            script = (
                f'umask 077; cd "$state" && printf %s {text} >serve.new && mv serve.new serve.json'
            )
        await (await self._shell()).script("noting Serve's config", script)

    async def copy_from_head(self, step: steps.CopyFromHead) -> tuple[Kept, ...]:
        source = await self._place.connections.place(step.head).filesystem(step.head.state)
        shell, state = await self._shell(), self._node.state
        return await transfer.copy_between(
            source,
            await self._place.filesystem(state),
            self._node.spec.settings.cluster_synced_files,
            state_dir=shell.shared.folder(state.own_home),
            kept_dir=shell.kept_folder(state.own_home),
        )

    async def start(self, step: steps.Start) -> None:
        shell, node = await self._shell(), await self._with_share()
        async with self._noting_files(shell) if step.command else contextlib.nullcontext():
            await start_ray(shell, node, step, self._reporter)

    async def services(self, step: steps.SyncServices) -> None:
        state, shell = self._node.state, self._place.host or await self._shell()
        for name in step.remove:
            await services.remove(shell, name)
        for service, launcher in step.run:
            await services.install(shell, service.name, await self._program(service), launcher)
        at_boot = any(launcher is Launcher.ENGINE for _, launcher in step.run)
        if at_boot or any(each.launcher is Launcher.ENGINE for each in state.services.values()):
            await services.start_with_container(await self._place.container_on(), state, at_boot)

    async def remove(self, step: steps.Remove) -> steps.Removed:
        state, place = self._node.state, self._place
        keeping = step.volumes != "deleted"
        if state.container_runs and state.logs:
            await home.remove_temp(await self._shell(), keeping=keeping)
        boxes, kept = await place.containers(state), dict[Volume, Kept]()
        rescued = await kept_volumes.discard(boxes, state, rescuing=keeping)
        for box in boxes:
            kept |= await kept_volumes.after_removing(box, state, step, rescued)
        if place.host is None:
            if place.spec.is_head:
                # The head is removed last.
                await (await place.network()).remove_if_unused()
            return steps.Removed(tuple(kept.values()))
        if kept and step.volumes == "sorted":
            await kept_folder.add_notes(place.host, Notes(volumes=tuple(kept)))
        notes, earlier = await kept_folder.read_folder(place.host)
        at = state.host_home or state.home
        written = await home.remove_from_host(place.host, at, keeping=keeping)
        return steps.Removed((*kept.values(), *earlier, *written), notes.hosts)

    async def save_files(self, step: steps.SaveFiles) -> None:
        coming = {target: tree.facts if tree else b"" for target, tree in step.coming.items()}
        script = saving.save_script(coming)
        await (await self._shell()).script("saving the mounted files", script, root=True)

    async def restore_files(self, step: steps.RestoreFiles) -> tuple[Kept, ...]:
        shell, state = await self._shell(), self._node.state
        owner = shell.filesystem(state).owner or ""
        script = saving.restore_script(shell.kept_folder(state.own_home), owner)
        output = await shell.script("restoring the mounted files", script, root=True)
        return tuple(read_kept(self._node.name, output))

    async def reserve_gpus(self, step: steps.ReserveGpus) -> None:
        raylet = self._node.state.raylet
        assert raylet is not None
        call = invocation(self._node, reserve_command(raylet, step.reserved))
        await self._check(await self._shell(), call, step.name)

    async def retire(self, step: steps.Retire) -> tuple[Kept, ...]:
        state, place, kept = self._node.state, self._place, tuple[Kept, ...]()
        if container := state.container:
            box = await place.container_on(container.engine)
            # This starts a stopped container, if that can be done.
            kept = (await kept_volumes.rescue(box, state)).kept
            await home.remove_temp(box.shell(container.id))
            with contextlib.suppress(EngineError, UnreachableError):
                await home.retire(box.shell(container.id), state.home)
        await kept_volumes.discard(await place.containers(state), state, rescuing=False)
        if place.host:
            kept += await home.retire(place.host, state.host_home or state.home)
        return kept

    async def _program(self, service: Service) -> Program:
        if isinstance(service, Supervisor):
            return await supervisor_program(service, await self._with_share(), self._place)
        raise TypeError(f"{service.name} is no service")

    async def _with_share(self) -> Node:
        """With the settings that keep Ray to its share of the machine."""
        node, machine = self._node, machine_of(self._node)
        if not (machine and machine.measure and self._place.host):
            return node
        settings = within(node.spec.settings, await machine.measure(self._place.host.runner))
        return attrs.evolve(node, spec=attrs.evolve(node.spec, settings=settings))

    async def _shell(self) -> NodeShell:
        return await self._place.shell(self._node.state)

    def _courier(self, shell: NodeShell, peers: Peers | None) -> Courier | None:
        """Containers on one engine have no other host to get anything from."""
        state = self._node.state
        if peers is None or self._place.host is None or not state.address:
            return None
        return Courier(shell.filesystem(state), state.address, peers, self._reporter.notice)

    @contextlib.asynccontextmanager
    async def _noting_files(
        self, shell: NodeShell, *, as_ours: bool = False
    ) -> AsyncIterator[None]:
        """What the user's own commands do to mounted files is no drift, even if they fail."""
        settings = self._node.spec.settings

        async def note() -> None:
            if settings.file_mounts and (shell.in_container or not settings.image):
                script = accept_script(as_ours=as_ours)
                await shell.shared.script("noting the mounted files", script, root=True)

        try:
            yield
        except CommandError:
            await note()
            raise
        await note()

    async def _run(
        self,
        shell: NodeShell,
        step: steps.CommandStep,
        *,
        activate: bool = True,
        with_ray: bool = False,
    ) -> None:
        # The head may be the last to change.
        is_check = step.name is Step.HEALTH_CHECK
        call = invocation(self._node, step.command, activate=activate, as_it_runs=is_check)
        if step.name is Step.SETUP:
            noting = memory.environment_script(NodeEnvironment.of(self._node.spec))
            call = attrs.evolve(call, prelude=noting)
        await self._check(shell, attrs.evolve(call, exclusive=True, with_ray=with_ray), step.name)

    async def _check(self, shell: NodeShell, call: Invocation, step: Step) -> None:
        """The error carries no output, since the reporter has had it."""
        if status := await invoke(shell, call, self._reporter.output, self._reporter.output):
            raise CommandError(self._node.name, step, call.command, status, "")


def _undrifted(state: NodeState) -> list[str]:
    """The mounts that need no second look, since nothing but this step has come in between."""
    only_files = state.record is not None and state.record.pending == (Step.FILES,)
    found = state.mounts or {} if only_files else {}
    return [target for target, mount in found.items() if mount.digest and not mount.drifted]
