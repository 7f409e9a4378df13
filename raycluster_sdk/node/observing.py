"""One real node's state: its host's facts, its container's, and the record."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

import attrs

from raycluster_sdk.errors import CommandError, EngineError, UnreachableError
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.record import decode
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Container, NodeState
from raycluster_sdk.node.container import Found, NodeContainer
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.home import RECORD_FILE
from raycluster_sdk.node.image import inspect_image, wanted_build
from raycluster_sdk.node.node_shell import NodeShell, container_folder
from raycluster_sdk.node.side_containers import state_reader
from raycluster_sdk.node.stopped import observe_stopped
from raycluster_sdk.runners.engine.archives import read_file

ContainerOn = Callable[[str], Awaitable[NodeContainer]]
# A container is only called broken after this, since that has it replaced.
_RETRY_PAUSES_S = (0.2, 1, 2)
# Facts that the host knows better than its container, whose image rarely has iproute2.
_OF_THE_HOST = (
    "applied",
    "machine",
    "identity",
    "busy_ports",
    "interface",
    "addresses",
    "services",
    "launcher",
)
_OF_THE_OUTSIDE = (
    "strangers",
    "siblings",
    "has_other_side",
    "foreign_container",
    "volumes",
    "other_volumes",
    "python_envs",
    "spare_home",
)


async def observe_node(
    spec: NodeSpec, host: NodeShell | None, container_on: ContainerOn, *, with_files: bool
) -> NodeState:
    """Read a node's host, and each engine that it uses or has used."""
    settings, state, began = spec.settings, NodeState(), time.perf_counter()
    if host is not None:
        state = await read_facts(host, with_files=with_files and not settings.image)
    record = state.record
    recorded = record.engines if record else ()
    for kind in dict.fromkeys(filter(None, (settings.engine, *recorded))):
        wanted = kind == settings.engine
        try:
            box = await container_on(kind)
            state = await _with_container(box, state, with_files and wanted, began)
            if host is not None and record is None and (state.volumes or state.other_volumes):
                siblings = (*state.siblings, *await _former_names(box, host))
                state = attrs.evolve(state, siblings=tuple(dict.fromkeys(siblings)))
        except EngineError:
            in_use = record and record.container_id and kind in recorded
            # An initialization command may be about to install the engine.
            needed = wanted and with_files and not settings.initialization_commands
            # Removing the record of an idle host would lose track of the volumes that it keeps.
            parked = record and record.volumes and not record.fields and kind in recorded
            needed = needed or bool(parked and not with_files)
            if host is None or needed or (in_use and (wanted or len(recorded) == 1)):
                raise
    return state


async def _former_names(box: NodeContainer, host: NodeShell) -> list[str]:
    """Finds a node whose Ray does not run, after the config has given its host another name.

    Neither sign would do alone: users may share an engine, and hosts a home folder.
    """
    names = {slug(name): name for name in await box.other_nodes()}
    script = f'cd "${{state%/*}}" && printf "%s\\n" */{RECORD_FILE}; exit 0'
    recorded = (await host.script("looking for other records", script)).decode(errors="replace")
    return [name for folder, name in names.items() if f"{folder}/{RECORD_FILE}" in recorded.split()]


async def _with_container(
    box: NodeContainer, state: NodeState, with_files: bool, began: float
) -> NodeState:
    spec = box.spec
    found, state = await _find_and_enter(box, state, with_files)
    state = await box.volumes.observe(state, found.mounted)
    container = found.container
    if spec.login is None:
        state = attrs.evolve(state, has_other_side=await box.has_other_side())
    if not (container or (state.volumes and not (state.present or state.has_other_side))):
        return state
    if spec.login is None and not (container and container.running):
        state = attrs.evolve(state, record=decode(await _stored_record(box, container), spec.name))
    if container is not None:
        image_id = (
            await wanted_build(box.engine, spec, found.details, began) if with_files else None
        )
        state = attrs.evolve(state, container=container, image_id=image_id)
        if not (container.running or container.broken):
            state = await observe_stopped(box, state, found.details)
    return attrs.evolve(state, damaged=state.record is None)


async def _find_and_enter(
    box: NodeContainer, outside: NodeState, with_files: bool
) -> tuple[Found, NodeState]:
    """Find the container and, if it runs, put the facts from inside it into the state."""
    pauses = list(_RETRY_PAUSES_S)
    while True:
        # This raises if the trouble is with the engine or the link to it.
        found = await box.find(with_files=with_files)
        container = found.container
        if box.kind == box.spec.settings.engine:
            outside = attrs.evolve(outside, foreign_container=found.foreign)
        if container is None or not container.running:
            return found, outside
        if not pauses:
            broken = attrs.evolve(container, running=False, broken=True)
            return attrs.evolve(found, container=broken), outside
        try:
            inside = await read_facts(
                box.shell(container.id),
                with_files=with_files,
                record=outside.record,
                address=outside.address or container.address,
            )
        except (CommandError, EngineError, UnreachableError):
            await asyncio.sleep(pauses.pop(0))
            continue
        shared = (*_OF_THE_OUTSIDE, *(_OF_THE_HOST if box.spec.login else ()))
        inside = attrs.evolve(inside, host_home=outside.host_home or outside.home)
        return found, attrs.evolve(inside, **{name: getattr(outside, name) for name in shared})


async def _stored_record(box: NodeContainer, container: Container | None) -> bytes:
    """A counted node's record is in a volume, which only a container can open."""
    spec = box.spec
    path = f"{container_folder(spec)}/{RECORD_FILE}"
    if container is not None:
        return await read_file(box.engine, container.id, path) or b""
    # Only a persistent head has more to lose than its container.
    if spec.is_head and spec.settings.persist_head and await inspect_image(box.engine, spec):
        async with state_reader(box) as name:
            return await read_file(box.engine, name, path) or b""
    return b""
