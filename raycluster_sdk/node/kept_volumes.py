"""Saving what jobs wrote in a node's container and volumes, when those are no longer needed."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs

from raycluster_sdk.errors import CommandError, ConfigError, EngineError, UnreachableError
from raycluster_sdk.files.inline import secret_sums
from raycluster_sdk.files.keeping import (
    VOLUMES,
    read_kept,
    read_measure,
    rescue_script,
    said,
    volumes_script,
)
from raycluster_sdk.model.kept import Kept, size_text
from raycluster_sdk.model.plan import Deletion
from raycluster_sdk.model.state import Container, NodeState
from raycluster_sdk.model.tree import FileNames
from raycluster_sdk.model.volume import KEPT_TARGET, RESULTS_TARGET, STATE_TARGET, Volume
from raycluster_sdk.node import job_files
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.labels import NODE_LABEL, shared_labels
from raycluster_sdk.node.node_shell import state_volume_path
from raycluster_sdk.node.side_containers import with_volumes
from raycluster_sdk.node.steps import Remove
from raycluster_sdk.node.volumes import TARGET_LABEL
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.archives import has_path, read_file
from raycluster_sdk.runners.engine.client import EngineRefusal

# Folders that may wait in the state volume, and the targets of the volumes that they move to.
_WAITING = {"kept": KEPT_TARGET, "ray_results": RESULTS_TARGET}
_UNSEEN = "all that it holds, since it could not be looked into"


class Rescued(NamedTuple):
    kept: tuple[Kept, ...] = ()
    # Whether the state volume is known to hold nothing but our own files.
    state_is_plain: bool = False


async def discard(boxes: Sequence[NodeContainer], state: NodeState, *, rescuing: bool) -> Rescued:
    """Delete the node's container, on whichever engine it is."""
    rescued = Rescued()
    for box in boxes:
        if rescuing and state.container and state.container.engine == box.kind:
            rescued = await rescue(box, state)
        await box.discard()
    return rescued


async def after_replacing(
    box: NodeContainer, state: NodeState, in_use: Sequence[Volume]
) -> list[Kept]:
    """Sort out the volumes that the new container, if there is one, does not use."""
    used = {each.name for each in in_use if each.engine == box.kind}
    own = await box.volumes.own(state)
    left = [each for each in own if each.name not in used and each.target != KEPT_TARGET]
    if not left:
        return []
    # On an engine that is no longer used, the list of our copies stays as well.
    return list((await _sort_out(box, state, own if not used else left, prune=bool(used))).values())


async def after_removing(
    box: NodeContainer, state: NodeState, step: Remove, rescued: Rescued
) -> dict[Volume, Kept]:
    """Do with the node's volumes as the step says."""
    own, kept = await box.volumes.own(state), {}
    if own and step.volumes != "deleted":
        kept = await _sort_out(box, state, own, prune=step.volumes == "sorted")
    if rescued.state_is_plain:
        kept = {volume: each for volume, each in kept.items() if volume.holds_user_files}
    for volume in own if step.volumes != "whole" else ():
        if volume not in kept:
            await objects.delete_volume(box.engine, volume.name)
    return kept


async def delete_kept(box: NodeContainer, noted: Collection[str]) -> list[Deletion]:
    """Delete the volumes that outlasted their nodes: all of them, if the engine has no hosts."""
    spec = box.spec
    doomed = [
        each
        for each in await objects.list_volumes(box.engine, shared_labels(spec))
        if spec.login is None or each["Name"] in noted or each["Labels"][NODE_LABEL] == spec.name
    ]
    sizes = await objects.volume_sizes(box.engine) if doomed else {}
    deleted = []
    for each in doomed:
        name, labels = each["Name"], each["Labels"]
        await objects.delete_volume(box.engine, name)
        target, size = labels.get(TARGET_LABEL) or name, size_text(sizes.get(name))
        deleted.append(Deletion(labels[NODE_LABEL], "volume", target, size))
    return deleted


async def rescue(box: NodeContainer, state: NodeState) -> Rescued:
    """Copy into the state volume what would be lost with the node's container."""
    container = state.container
    assert container is not None
    shell, home, owner = box.shell(container.id), state.home, state.owner
    if not container.running:
        try:
            await box.start(container.id)
            asked = await shell.script("asking for the home", 'printf %s "${HOME:-/root}"')
            home, owner = asked.decode(errors="surrogateescape"), await shell.owner()
        except (EngineError, CommandError, UnreachableError):
            await _require_no_results(box, state, container)
            return Rescued()
    results = posixpath.join(home, RESULTS_TARGET.removeprefix("~/"))
    script = rescue_script(shell.kept_folder(""), results, owner or "0:0")
    script = f"{job_files.script(shell)}state=$node_folder\n{script}"
    output = await shell.script("saving the container's results", script, root=True)
    return Rescued(tuple(read_kept(box.spec.name, output)), bool(list(said(b"plain", output))))


async def _require_no_results(box: NodeContainer, state: NodeState, container: Container) -> None:
    """For a container in which nothing runs any more. The engine can still read its files."""
    if any(each.target == RESULTS_TARGET for each in state.volumes):
        return
    found: list[str] = []
    with contextlib.suppress(EngineRefusal):
        users = await read_file(box.engine, container.id, "/etc/passwd") or b""
        rows = [line.split(":") for line in users.decode(errors="replace").splitlines()]
        for home in {row[5] for row in rows if len(row) > 5}:
            path = posixpath.join(home, RESULTS_TARGET.removeprefix("~/"))
            if await has_path(box.engine, container.id, path):
                found.append(path)
    if found:
        raise EngineError(
            f"{box.spec.name}: its container no longer runs, so {found[0]} cannot be carried over."
            f" Save it with `{box.kind} cp {box.name}:{found[0]} .`, and then remove the container"
            f" with `{box.kind} rm -f {box.name}`"
        )


async def _sort_out(
    box: NodeContainer, state: NodeState, volumes: Sequence[Volume], *, prune: bool
) -> dict[Volume, Kept]:
    """Find those of `volumes` that hold anything which we did not put there, and delete secrets.

    With `prune`, those lose our copies, and the others are deleted. If the state volume is among
    them, what waits there moves to other volumes first; it is never deleted here.
    """
    found: dict[Volume, tuple[int | None, str]] = {}
    try:
        seen = await _look_into(box, state, volumes, prune=prune)
    except (EngineError, CommandError, ConfigError):
        # What we can't see counts as there.
        sizes = await objects.volume_sizes(box.engine)
        found = {x: (sizes.get(x.name), _UNSEEN) for x in volumes if sizes.get(x.name) != 0}
    else:
        found = {volume: (size, str(names)) for volume, (size, names) in seen.items() if names}
    kept = {x: Kept(box.spec.name, "volume", x.shown, x.name, *found[x]) for x in found}
    for volume in volumes if prune else ():
        if volume.holds_user_files and volume not in kept:
            await objects.delete_volume(box.engine, volume.name)
    return kept


async def _look_into(
    box: NodeContainer, state: NodeState, volumes: Sequence[Volume], *, prune: bool
) -> dict[Volume, tuple[int, FileNames]]:
    """For each volume but the state's, the size and the names of the files that are not ours."""
    theirs = [each for each in volumes if each.holds_user_files]
    own = await box.volumes.own(state)
    ledger = [
        attrs.evolve(each, path=state_volume_path(box.spec))
        for each in own
        if each.target == STATE_TARGET
    ][:1]
    homes: dict[str, int] = {}
    while True:
        numbered = [attrs.evolve(each, path=f"{VOLUMES}/{n}") for n, each in enumerate(theirs)]
        paths = [each.path or "" for each in theirs]
        script = volumes_script(paths, homes, secret_sums(box.spec.config), prune=prune)
        async with with_volumes(box, [*ledger, *numbered], [x.image for x in own]) as shell:
            output = await shell.shared.script("looking into the volumes", script, root=True)
        waiting = [name.decode() for (name,) in said(b"waiting", output)]
        if homes or not waiting or all(each.holds_user_files for each in volumes):
            return dict(zip(theirs, map(read_measure, said(b"volume", output)), strict=True))
        for name in waiting:
            home = next((each for each in theirs if each.target == _WAITING[name]), None)
            if home is None:
                theirs.append(home := await box.volumes.create(_WAITING[name]))
            homes[name] = theirs.index(home)
