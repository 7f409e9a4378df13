"""Making a node hold exactly the configured file mounts, in one call to its runner."""

from __future__ import annotations

import hashlib
import re
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)

from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.delta import Delta, read_delta, source_identities
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.layout import Mount, arrange
from raycluster_sdk.files.ledger import (
    CHECK_SCRIPT,
    READING,
    REFRESH_SCRIPT,
    SEAL_SCRIPT,
    newer_format,
    parse_check,
)
from raycluster_sdk.files.local import off_loop
from raycluster_sdk.files.pack import END_OF_ARCHIVE, Packer, in_blocks
from raycluster_sdk.files.remote import (
    LAST_MEMBER,
    Reply,
    assign,
    partial_name,
    run_transfer,
    scripts,
)
from raycluster_sdk.model.tree import PARTIAL, Entry, Tree, describe

__all__ = ["CHECK_SCRIPT", "REFRESH_SCRIPT", "SEAL_SCRIPT", "parse_check", "sync"]

# Where a shared folder cannot be locked, another host may change it between a look and a move.
_RACE = re.compile(
    "No such file|File exists|(Not|Is) a directory|not empty|cannot overwrite|Stale file handle"
)
_ATTEMPTS = 3
_SUPERSEDED = "a later copy took over"
_SYNC = READING + scripts("placing", "ledger_writing", "comparing", "sync")


async def sync(
    filesystem: RemoteFilesystem,
    state_dir: str,
    mounts: Mapping[str, Tree],
    on_progress: Callable[[int, int], None],
    *,
    undrifted: Collection[str] = (),
) -> None:
    """Send what differs, and delete the files that left `mounts` if we created them as they are.

    `on_progress` gets the bytes sent and the bytes to send. A mount whose source has changed since
    the scan is sent as it now is, and recorded as unfinished.

    `undrifted` saves a second look at every file of the targets that a check has just found
    without drift. Should it be wrong, the next check shows the drift.
    """
    for retries in reversed(range(_ATTEMPTS)):
        try:
            await _attempt(filesystem, state_dir, mounts, on_progress, undrifted)
            return
        except CommandError as error:
            if not retries or _SUPERSEDED in error.output or not _RACE.search(error.output):
                raise
            undrifted = ()


async def _attempt(
    filesystem: RemoteFilesystem,
    state_dir: str,
    mounts: Mapping[str, Tree],
    on_progress: Callable[[int, int], None],
    undrifted: Collection[str],
) -> None:
    arranged = await off_loop(lambda _: arrange(filesystem, mounts))
    lists = await off_loop(lambda _: [_lists(mount.tree) for mount in arranged])
    reply = Reply()

    async def conversation() -> AsyncGenerator[bytes]:
        for facts, names in lists:
            yield facts
            yield names
        yield b"sent\n"
        answers = (b"\0" + await reply.wait()).split(b"\0next")[:-1]
        if not answers:
            return
        pairs = [(each.tree, said[1:]) for each, said in zip(arranged, answers, strict=True)]
        deltas = await off_loop(lambda stop: [read_delta(*pair, stop) for pair in pairs])
        total = sum(entry.size for delta in deltas for entry in delta.send)
        packer = Packer(filesystem.owner)
        async for block in in_blocks(_archive(packer, arranged, deltas), arranged[0].tree.turn):
            yield block
            on_progress(min(packer.bytes_read, total), total)

    tag = _key(filesystem.node, state_dir)
    settings = [
        mount_variables(each, len(facts), undrifted=each.target in undrifted)
        + assign(names_size=len(names), listing=hashlib.sha256(names).hexdigest())
        for each, (facts, names) in zip(arranged, lists, strict=True)
    ]
    script = await script_variables(state_dir, mounts.values(), settings)
    script += assign(
        tag=PARTIAL + tag, run=partial_name(tag), last_member=LAST_MEMBER, superseded=_SUPERSEDED
    )
    script += _SYNC
    targets = ", ".join(mounts) or "removed mounts"
    await run_transfer(filesystem, "copying file mounts", targets, script, reply, conversation())
    if reply.starts_with(b"newer\0"):
        raise newer_format()


def _lists(tree: Tree) -> tuple[bytes, bytes]:
    """The facts and names to send. The node makes those of a single file, which it names."""
    if not tree.is_dir:
        return b"", b""
    return tree.facts, _records(entry.name for entry in tree.entries)


async def script_variables(state_dir: str, trees: Iterable[Tree], settings: Sequence[str]) -> str:
    """The bash that scripts/comparing.sh needs first, given the variables of each mount."""
    sources = await off_loop(lambda _: source_identities(trees))
    cases = "".join(f"{number})\n{each};;\n" for number, each in enumerate(settings))
    variables = assign(state=state_dir, count=len(settings), sources=sources)
    return f"{variables}use() {{ case $1 in\n{cases}esac; }}\n"


def mount_variables(mount: Mount, facts_size: int, *, undrifted: bool) -> str:
    """Bash that describes one mount to a sync or a preview."""
    tree = mount.tree
    shape, checksum = ("", "") if tree.is_dir else tree.facts.decode().split("\0")[:2]
    return assign(
        key="mount-" + _key(mount.target, str(tree.is_dir)),
        configured=mount.target,
        path=mount.path,
        digest=tree.digest,
        nested="1" * mount.nested,
        undrifted="1" * (undrifted and tree.is_dir),
        facts_size=facts_size,
        folder_mode=f"{tree.folder_mode | 0o700:o}" if tree.is_dir else "",
        file="" if tree.is_dir else tree.source.name,
        into="1" * mount.into,
        file_shape=shape,
        file_sum=checksum,
    )


def _archive(packer: Packer, mounts: Sequence[Mount], deltas: Sequence[Delta]) -> Iterator[bytes]:
    for number, (mount, delta) in enumerate(zip(mounts, deltas, strict=True)):
        prefix = b"to%d" % number + (b"" if mount.tree.is_dir else delta.file_name[1:])
        yield from packer.members(mount.tree, delta.send, prefix, delta.changed)
        sent, untrue = _named(delta, delta.send), _named(delta, delta.changed)
        yield packer.note(b"%d.sent" % number, _records(entry.name for entry in sent))
        yield packer.note(b"%d.created" % number, _records(delta.created))
        yield packer.note(b"%d.written" % number, describe(sent + _named(delta, delta.copied)))
        yield packer.note(b"%d.untrue" % number, describe(untrue))
    yield packer.note(LAST_MEMBER.encode()) + END_OF_ARCHIVE


def _named(delta: Delta, entries: Iterable[Entry]) -> list[Entry]:
    """A single file's entry gets the name that it has on the node."""
    return [entry if entry.name else entry._replace(name=delta.file_name) for entry in entries]


def _records(names: Iterable[bytes]) -> bytes:
    """A list as the node keeps it. Names in a tree's order are nearly sorted, so this is quick."""
    return b"\0".join([*sorted(names), b""])


def _key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:16]
