"""The everyday change, new content in a few files, without comparing whole lists.

If a check has shown that a node holds an earlier scan exactly as we wrote it, two scans tell what
differs. The node is asked nothing, and is handed only those files.
"""

from __future__ import annotations

import stat
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import NamedTuple

from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.layout import Placement, ancestors, short_hash
from raycluster_sdk.files.ledger import READING
from raycluster_sdk.files.local import off_loop
from raycluster_sdk.files.pack import END_OF_ARCHIVE, Changes, Packer
from raycluster_sdk.files.remote import (
    LAST_MEMBER,
    assign,
    assign_arrays,
    partial_name,
    run_transfer,
    scripts,
)
from raycluster_sdk.model.tree import Entry, MountState, describe
from raycluster_sdk.runners.streams import Buffer

# Above these, a whole sync gains more from compression than it loses by its lists.
_MOST_BYTES = 256 * 1024
_MOST_FILES = 100
_EDIT = assign(last_member=LAST_MEMBER) + READING + scripts("placing", "ledger_writing", "edit")


class Edit(NamedTuple):
    mount: Placement
    # The digest of the scan that the node holds.
    base: str
    # Each file that differs, as it was and as it is.
    files: list[tuple[Entry, Entry]]


def find_edits(mounts: Sequence[Placement], found: Mapping[str, MountState]) -> list[Edit]:
    """The edits that bring a node up to date; none if it needs anything else."""
    if found.keys() != {each.target for each in mounts} or any(each.nested for each in mounts):
        return []
    edits = []
    for mount in mounts:
        state, tree = found[mount.target], mount.tree
        if not state.digest or state.drifted or state.accepted:
            return []
        if state.digest == tree.digest:
            continue
        base = tree.earlier.get(state.digest)
        if not (state.ours and tree.is_dir and base and len(base) == len(tree.entries)):
            return []
        files = [
            (old, new)
            for old, new in zip(base, tree.entries, strict=True)
            if old is not new
            and (old.name, old.mode, old.content) != (new.name, new.mode, new.content)
        ]
        if len(files) > _MOST_FILES or not all(
            old.name == new.name and stat.S_ISREG(old.mode) and stat.S_ISREG(new.mode)
            for old, new in files
        ):
            return []
        edits.append(Edit(mount, state.digest, files))
    return edits


async def send_edits(
    filesystem: RemoteFilesystem,
    state_dir: str,
    edits: Sequence[Edit],
    on_progress: Callable[[int, int], None],
    first: str,
    last: str,
) -> bool:
    """False if a whole sync is needed after all. `first` and `last` are as for that."""
    total = sum(new.size for edit in edits for _, new in edit.files)
    if total > _MOST_BYTES:
        return False
    for edit in edits:
        script = first + _EDIT + last * (edit is edits[-1])
        if not await _send(filesystem, state_dir, edit, script):
            return False
    on_progress(total, total)
    return True


async def _send(filesystem: RemoteFilesystem, state_dir: str, edit: Edit, body: str) -> bool:
    mount, (old, new) = edit.mount, zip(*edit.files, strict=True)
    archive = await off_loop(lambda _: _archive(filesystem, mount, new))
    if archive is None:
        return False
    before, after = (set(describe(each).split(b"\0")) for each in (old, new))
    script = assign(
        state=state_dir,
        key=mount.key,
        run=partial_name(short_hash(filesystem.node, state_dir)),
        size=len(archive),
        base=edit.base,
        digest=mount.tree.digest,
    ) + assign_arrays(
        edited=(entry.name for entry in new),
        folders={folder for entry in new for folder in ancestors(entry.name)},
        gone=before - after,
        come=after - before,
    )

    async def stdin() -> AsyncGenerator[bytes]:
        yield archive

    said = Buffer()
    step = "copying file mounts"
    await run_transfer(filesystem, step, mount.target, script + body, said, stdin())
    return said.data == b"done"


def _archive(
    filesystem: RemoteFilesystem, mount: Placement, files: Sequence[Entry]
) -> bytes | None:
    """None if a file is no longer as it was scanned."""
    packer, changes, archive = Packer(filesystem.owner), Changes(), bytearray()
    for part in packer.members(mount.tree, files, b"new", changes):
        archive += part
        if packer.bytes_read > _MOST_BYTES:
            return None
    if changes != Changes():
        return None
    return bytes(archive + packer.note(LAST_MEMBER.encode()) + END_OF_ARCHIVE)
