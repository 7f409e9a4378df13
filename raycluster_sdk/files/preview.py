"""Asking a node what a sync would add, change, set aside and delete, without doing it."""

from __future__ import annotations

import base64
import collections
import stat
from collections.abc import AsyncGenerator, Mapping, Sequence

import attrs

from raycluster_sdk.files.delta import read_delta
from raycluster_sdk.files.edits import find_edits
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.layout import Placement, arrange
from raycluster_sdk.files.ledger import READING, newer_format
from raycluster_sdk.files.lists import AGAIN, lists_for
from raycluster_sdk.files.local import Stop, off_loop
from raycluster_sdk.files.mounts import mount_variables, script_variables
from raycluster_sdk.files.remote import assign, run_transfer, scripts
from raycluster_sdk.model.tree import FileNames, MountChanges, MountState, Tree
from raycluster_sdk.runners.streams import Buffer

_PREVIEW = READING + scripts("placing", "lasting", "comparing", "preview")


async def preview(
    filesystem: RemoteFilesystem,
    state_dir: str,
    mounts: Mapping[str, Tree],
    found: Mapping[str, MountState],
) -> dict[str, MountState]:
    """Return `found`, which a check has just given, with the changes of each old and new mount.

    This is one call to the runner, or none if files that we wrote were only edited. A mount that
    the check shows to be in order costs nothing.
    """
    arranged = await off_loop(lambda _: arrange(filesystem, mounts))
    if edits := await off_loop(lambda _: find_edits(arranged, found)):
        edited = {edit.mount.target: [new.name for _, new in edit.files] for edit in edits}
        return {
            target: attrs.evolve(
                state, changes=MountChanges(changed=FileNames.of(edited.get(target, ())))
            )
            for target, state in found.items()
        }
    # Otherwise a file may pass from one mount to another.
    independent = found.keys() <= mounts.keys() and not any(each.nested for each in arranged)
    settings, asked = [], []
    for mount in arranged:
        state = found.get(mount.target, MountState(None))
        settled = independent and state == MountState(mount.tree.digest) and not state.accepted
        undrifted = bool(state.digest and not state.drifted)
        variables = mount_variables(mount, undrifted=undrifted)
        settings.append(variables + assign(settled="1" * settled))
        asked += [] if settled else [(mount.tree, state)]

    async def lists(plain: bool) -> AsyncGenerator[bytes]:
        for each in await off_loop(lambda _: [lists_for(*pair, plain=plain) for pair in asked]):
            yield each.stream

    script = await script_variables(state_dir, mounts.values(), settings) + _PREVIEW
    step, targets = "comparing file mounts", ", ".join({**found, **mounts})
    for plain in (False, True):
        output = Buffer()
        await run_transfer(filesystem, step, targets, script, output, lists(plain))
        if not output.data.endswith(AGAIN + b"end\0"):
            break
    changes = await off_loop(lambda stop: _read(arranged, bytes(output.data), stop))
    return {
        target: attrs.evolve(
            found.get(target, MountState(None)), changes=changes.get(target, MountChanges())
        )
        for target in {**found, **mounts}
    }


def _read(mounts: Sequence[Placement], output: bytes, stop: Stop) -> dict[str, MountChanges]:
    """Read the lines of scripts/preview.sh."""
    if output.startswith(b"newer"):
        raise newer_format()
    said: dict[bytes, dict[bytes, bytes]] = collections.defaultdict(dict)
    for line in output.splitlines():
        kind, which, text = line.split(b" ")
        said[kind][which] = base64.b64decode(text)

    def records(kind: bytes, which: bytes) -> list[bytes]:
        return said[kind][which].split(b"\0")[:-1]

    # By absolute path, since a file that leaves one mount may be supplied by another.
    leaving: dict[bytes, tuple[str, str, bytes]] = {}
    for key in said[b"leaving"]:
        (written_as, folder), doomed = records(b"leaving", key), set(records(b"doomed", key))
        target = written_as.decode(errors="surrogateescape")
        for name in records(b"present", key):
            leaving[folder + name[1:]] = target, "deleted" if name in doomed else "kept", name
    ours = {path for path, (_, fate, _) in leaving.items() if fate == "deleted"}

    names: dict[str, dict[str, list[bytes]]]
    names = collections.defaultdict(lambda: collections.defaultdict(list))
    for number, answer in said[b"answer"].items():
        mount, (folder,) = mounts[int(number)], records(b"folder", number)
        delta, theirs = read_delta(mount.tree, answer, stop), set(records(b"theirs", number))
        for entry in mount.tree.entries:
            name = entry.name or delta.file_name
            path, is_dir = folder + name[1:], stat.S_ISDIR(entry.mode)
            if not is_dir:
                leaving.pop(path, None)
            if name in delta.replaced:
                is_ours = name not in theirs or path in ours
                names[mount.target]["changed" if is_ours else "set_aside"].append(name)
            elif name in delta.created and not is_dir:
                names[mount.target]["added"].append(name)
    for target, fate, name in leaving.values():
        names[target][fate].append(name)
    return {
        target: MountChanges(**{fate: FileNames.of(each) for fate, each in fates.items()})
        for target, fates in names.items()
    }
