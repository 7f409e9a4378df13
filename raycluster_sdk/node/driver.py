"""One real node, bare or in a container: observing it, and each step."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from raycluster_sdk.errors import CommandError, ConfigError, EngineError, NotRunningError
from raycluster_sdk.files import mounts
from raycluster_sdk.files.courier import Courier
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.requests import Command, StepContext, VersionSource, Where
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node import home, new_container, processes, python_env
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.image import callers_offer, comes_from_caller, inspect_image
from raycluster_sdk.node.invocation import Invocation, invoke
from raycluster_sdk.node.mounts import with_mount_changes
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.observing import ContainerOn, observe_node
from raycluster_sdk.node.ray_tools import ask_versions, drain_command, running_versions
from raycluster_sdk.node.side_containers import builder, probe
from raycluster_sdk.node.starting import start_ray
from raycluster_sdk.runners.engine.pulling import registry_digest

_SAME_GROUPS = r"""
[[ $(printf '%s\n' $(id -G) | sort) == $(printf '%s\n' $(id -G "$(id -un)") | sort) ]] || echo new
"""


@attrs.frozen
class NodeDriver:
    """A node on a host has `host`; a counted node lives in its container alone."""

    spec: NodeSpec
    host: NodeShell | None
    # The node's container on the engine of a kind, and how a new one joins its network.
    container_on: ContainerOn
    networking: Callable[[], Awaitable[Mapping[str, Any]]]

    async def observe(self, *, thorough: bool) -> NodeState:
        state = self.spec.observed
        if state is None:
            return await observe_node(self.spec, self.host, self.container_on, thorough=thorough)
        if self.spec.settings.image and not (state.container and state.container.running):
            return state
        shell = await self.shell(state, "auto" if self.spec.settings.image else "host")
        return await with_mount_changes(shell, state)

    async def shell(self, state: NodeState, where: Where = "auto") -> NodeShell:
        """By default, where Ray runs."""
        name, container = self.spec.name, state.container
        if where == "host":
            if self.host is None:
                raise NotRunningError(f"{name} is a container of the docker provider, with no host")
            return self.host
        if container is not None and container.running:
            return (await self.container_on(container.engine)).shell(container.id)
        bare = container is None and (state.raylet or not self.spec.settings.image)
        if self.host is not None and bare and where == "auto":
            return self.host
        remedy = '; where="host" reaches its host' if self.host else ""
        raise NotRunningError(f"{name} has no running container{remedy}")

    async def save(self, state: NodeState, record: Record) -> None:
        """A counted node's record waits for its container; each write is of the whole."""
        if self.host or (state.container and state.container.running):
            await home.save_record(self.host or await self.shell(state), record)

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        if source != "image":
            raylet = node.state.raylet if source == "running" else None
            with contextlib.suppress(NotRunningError):
                shell = await self.shell(node.state)
                if raylet is None:
                    return await ask_versions(shell, node)
                found = await running_versions(shell, raylet)
                return found or await ask_versions(shell, node, raylet.python)
            return None
        with contextlib.suppress(EngineError):
            box = await self.container_on(self.spec.settings.engine or "docker")
            if await inspect_image(box.engine, self.spec):
                async with probe(box) as shell:
                    return await ask_versions(shell, node)
        return None

    async def run(self, node: Node, command: Command) -> int:
        if command.in_image:
            box = await self.container_on(self.spec.settings.engine or "docker")
            if not await inspect_image(box.engine, self.spec):
                image = self.spec.settings.image or ""
                if comes_from_caller(self.spec):
                    if not await callers_offer(self.spec):
                        raise ConfigError(f"neither the engine nor the calling machine has {image}")
                # Podman cannot be asked about a registry.
                elif box.kind == "docker" and not await registry_digest(box.engine, image):
                    raise ConfigError(
                        f"the engine does not have {image}, and its registry did not offer it."
                        " Check the name, the registry login and the way to the registry"
                        + await callers_offer(self.spec)
                    )
                raise NotRunningError(f"{node.name} does not have its image yet")
            async with probe(box) as shell:
                call = invocation(node, command.text, activate=command.activate)
                return await invoke(shell, call, command.stdout, command.stderr)
        shell = await self.shell(node.state, command.where)
        beside_ray = shell.in_container or not (node.state.container or self.spec.settings.image)
        activate = command.activate and beside_ray
        call = invocation(node, command.text, activate=activate, theirs=command.env)
        call = attrs.evolve(call, detach=command.detach)
        return await invoke(shell, call, command.stdout, command.stderr)

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        settings, state = self.spec.settings, node.state
        match step:
            case Step.EVICT:
                if state.foreign_container and settings.engine:
                    await (await self.container_on(settings.engine)).discard_foreign()
                if self.host:
                    await processes.evict(self.host, context.strangers)
            case Step.PULL:
                box = await self.container_on(settings.engine or "docker")
                courier = self._courier(self.host, node, context) if self.host else None
                await new_container.prepare(box, context, courier)
            case Step.TRIAL:
                box = await self.container_on(settings.engine or "docker")
                async with new_container.trial(box, await self.networking()) as shell:
                    await _try_setup(shell, node, context)
            case Step.BUILD if settings.engine:
                box = await self.container_on(settings.engine)
                async with builder(box, await self.networking(), state) as (shell, image_id):
                    await python_env.build(shell, node, context, image_id)
            case Step.BUILD:
                await python_env.build(await self.shell(state, "host"), node, context)
            case Step.SWITCH:
                await python_env.switch(await self.shell(state))
            case Step.STOP:
                if self.host:
                    await processes.stop_ray(self.host, graceful=context.graceful)
                if state.container and state.container.running:
                    await processes.stop_ray(await self.shell(state), graceful=context.graceful)
            case Step.CONTAINER:
                await self._discard_containers(state, with_volumes=False)
                if settings.engine:
                    box = await self.container_on(settings.engine)
                    await new_container.create(box, await self.networking(), state, context.notice)
            case Step.RESUME:
                assert state.container is not None
                await (await self.container_on(state.container.engine)).start(state.container.id)
            case Step.FILES:
                shell = await self.shell(state)
                trees = {target: mount.tree for target, mount in settings.file_mounts.items()}
                folder = shell.folder(state.home)
                filesystem = shell.filesystem(state)
                await mounts.sync(
                    filesystem,
                    folder,
                    trees,
                    context.progress,
                    undrifted=_undrifted(state),
                    found=state.mounts,
                    courier=self._courier(shell, node, context),
                )
            case Step.REFRESH:
                shell = await self.shell(state)
                await shell.script("noting the touched files", mounts.REFRESH_SCRIPT, root=True)
            case Step.DRAIN:
                assert state.raylet is not None
                call = invocation(node, drain_command(node, state.raylet))
                await _check(await self.shell(state), call, step, context)
            case Step.PRE_STOP:
                with contextlib.suppress(NotRunningError):
                    call = invocation(node, context.command)
                    await _check(await self.shell(state), call, step, context)
            case Step.REMOVE:
                if state.container and state.container.running and state.logs:
                    await home.remove_temp(await self.shell(state))
                await self._discard_containers(state, with_volumes=not context.keep_volumes)
                if self.host:
                    await home.remove_from_host(self.host, state.host_home or state.home)
            case _:
                await self._run_step_command(node, step, context)

    def _courier(self, shell: NodeShell, node: Node, context: StepContext) -> Courier | None:
        """Containers on one engine have no other host to get anything from."""
        address = node.state.address
        if context.peers is None or self.host is None or not address:
            return None
        return Courier(shell.filesystem(node.state), address, context.peers, context.notice)

    async def _discard_containers(self, state: NodeState, *, with_volumes: bool) -> None:
        record, wanted = state.record, self.spec.settings.engine
        in_use = state.container and state.container.engine
        for kind in dict.fromkeys(filter(None, (wanted, *(record.engines if record else ())))):
            try:
                box = await self.container_on(kind)
            except EngineError:
                # Nothing was ever made on an engine that is not there.
                if kind == in_use:
                    raise
                continue
            await box.discard()
            if with_volumes:
                await box.volumes.delete(state)

    async def _run_step_command(self, node: Node, step: Step, context: StepContext) -> None:
        on_host = step is Step.INITIALIZE and self.host is not None
        shell = await self.shell(node.state, "host" if on_host else "auto")
        seal = bool(self.spec.settings.file_mounts) and not (on_host and self.spec.settings.image)
        try:
            if step is Step.START:
                await start_ray(shell, node, context)
            else:
                call = invocation(node, context.command, activate=step is not Step.INITIALIZE)
                is_hook = step in (Step.POST_START, Step.ON_READY)
                await _check(
                    shell, attrs.evolve(call, exclusive=True, with_ray=is_hook), step, context
                )
        except CommandError:
            if seal:
                await _seal(shell)
            raise
        if seal and context.command:
            await _seal(shell)
        if on_host and await shell.script("checking the login's groups", _SAME_GROUPS):
            await shell.runner.open(fresh=True)


async def _check(shell: NodeShell, call: Invocation, step: Step, context: StepContext) -> None:
    """The error carries no output, since the caller's sink has had it."""
    if status := await invoke(shell, call, context.output, context.output):
        raise CommandError(shell.spec.name, step, call.command, status, "")


async def _try_setup(shell: NodeShell, node: Node, context: StepContext) -> None:
    settings = node.spec.settings
    state = await read_facts(shell, with_files=False, address=node.state.address)
    trees = {target: mount.tree for target, mount in settings.file_mounts.items()}
    if settings.python_env:
        # A copy of its own, since the volume with the built one is still in use.
        pythons = (settings.python_env.pins.python,)
        await python_env.build(shell, node, attrs.evolve(context, pythons=pythons))
        await python_env.switch(shell)
    await mounts.sync(shell.filesystem(state), shell.folder(state.home), trees, context.progress)
    for command in node.spec.trial_commands:
        call = invocation(node, command, activate=command in settings.setup_commands)
        await _check(shell, call, Step.TRIAL, context)


def _undrifted(state: NodeState) -> list[str]:
    """The mounts that need no second look, since nothing but this step has come in between."""
    only_files = state.record is not None and state.record.pending == (Step.FILES,)
    found = state.mounts or {} if only_files else {}
    return [target for target, mount in found.items() if mount.digest and not mount.drifted]


async def _seal(shell: NodeShell) -> None:
    """What the user's own commands do to mounted files is no drift."""
    await shell.script("noting the mounted files", mounts.SEAL_SCRIPT, root=True)
