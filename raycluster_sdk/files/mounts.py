"""Making a node hold exactly the configured file mounts."""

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

import attrs

from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.compression import compressed, uncompressed
from raycluster_sdk.files.courier import Courier
from raycluster_sdk.files.delta import Delta, read_delta, source_identities
from raycluster_sdk.files.depot import Parcel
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
from raycluster_sdk.files.lists import AGAIN, Lists, lists_for, records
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
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.tree import PARTIAL, Entry, MountState, Tree, describe

__all__ = ["CHECK_SCRIPT", "REFRESH_SCRIPT", "SEAL_SCRIPT", "parse_check", "sync"]

# Where a shared folder cannot be locked, another host may change it between a look and a move.
_RACE = re.compile(
    "No such file|File exists|(Not|Is) a directory|not empty|cannot overwrite|Stale file handle"
)
_ATTEMPTS = 3
_SUPERSEDED = "a later copy took over"
_SYNC = READING + scripts("placing", "ledger_writing", "comparing", "inflate", "sync")
_FILL_STAGE = scripts("placing", "fill_stage")


async def sync(
    filesystem: RemoteFilesystem,
    state_dir: str,
    mounts: Mapping[str, Tree],
    on_progress: Callable[[int, int], None],
    *,
    undrifted: Collection[str] = (),
    found: Mapping[str, MountState] | None = None,
    courier: Courier | None = None,
) -> None:
    """Send what differs, and delete the files that left `mounts` if we created them as they are.

    `on_progress` gets the bytes sent and the bytes to send. A mount whose source has changed since
    the scan is sent as it now is, and recorded as unfinished.

    `undrifted` saves a second look at every file of the targets that a check has just found
    without drift. Should it be wrong, the next check shows the drift. What the check `found`
    saves sending lists that the node has. A `courier` may bring the files from another host.
    """
    arranged = await off_loop(lambda _: arrange(filesystem, mounts))
    attempt = _Sync(filesystem, state_dir, arranged, on_progress, found or {}, courier)
    for retries in reversed(range(_ATTEMPTS)):
        try:
            if not await attempt.run(undrifted, plain=False):
                await attempt.run(undrifted, plain=True)
            return
        except CommandError as error:
            if not retries or _SUPERSEDED in error.output or not _RACE.search(error.output):
                raise
            undrifted = ()


@attrs.frozen
class _Sync:
    filesystem: RemoteFilesystem
    state_dir: str
    mounts: Sequence[Mount]
    on_progress: Callable[[int, int], None]
    found: Mapping[str, MountState]
    courier: Courier | None

    async def run(self, undrifted: Collection[str], *, plain: bool) -> bool:
        """False if the node has done nothing, and needs `plain` lists."""
        lists = await off_loop(
            lambda _: [
                lists_for(each.tree, self.found.get(each.target), plain=plain)
                for each in self.mounts
            ]
        )
        settings = [
            mount_variables(mount, undrifted=mount.target in undrifted)
            + assign(listing=each.listing)
            for mount, each in zip(self.mounts, lists, strict=True)
        ]
        tag = _key(self.filesystem.node, self.state_dir)
        run, reply = partial_name(tag), Reply()
        trees = [each.tree for each in self.mounts]
        script = await script_variables(self.state_dir, trees, settings)
        script += assign(
            tag=PARTIAL + tag, run=run, last_member=LAST_MEMBER, superseded=_SUPERSEDED
        )
        targets = ", ".join(each.target for each in self.mounts) or "removed mounts"
        talk = self._conversation(lists, reply, run)
        await run_transfer(
            self.filesystem, "copying file mounts", targets, script + _SYNC, reply, talk
        )
        if reply.first == b"newer\0":
            raise newer_format()
        return reply.first != AGAIN

    async def _conversation(
        self, lists: Sequence[Lists], reply: Reply, run: str
    ) -> AsyncGenerator[bytes]:
        yield b"".join(each.stream for each in lists) + b"sent\n"
        form, _, said = (await reply.wait()).partition(b"\0")
        answers = (b"\0" + said).split(b"\0next")[:-1]
        if not answers:
            return
        pairs = [(each.tree, said[1:]) for each, said in zip(self.mounts, answers, strict=True)]
        deltas = await off_loop(lambda stop: [read_delta(*pair, stop) for pair in pairs])
        sizes = [sum(entry.size for entry in delta.send) for delta in deltas]
        total, done = sum(sizes), 0

        def progress(more: int) -> None:
            self.on_progress(min(done + more, total), total)

        for number, (delta, size) in enumerate(zip(deltas, sizes, strict=True)):
            if size and await self._fetch(number, delta, size, run, progress):
                delta.staged = True
                done += size
        packer = Packer(self.filesystem.owner)
        blocks = in_blocks(_archive(packer, self.mounts, deltas), self.mounts[0].tree.turn)
        stream = compressed(blocks, reply.wait) if form == b"gzip" else uncompressed(blocks)
        async for chunk in stream:
            yield chunk
            progress(packer.bytes_read)

    async def _fetch(
        self, number: int, delta: Delta, size: int, run: str, progress: Callable[[int], None]
    ) -> bool:
        """Tell whether the courier has put a mount's files in their stage."""
        if self.courier is None:
            return False
        mount, owner = self.mounts[number], self.filesystem.owner
        tree, changed = mount.tree, list[Entry]()
        prefix = b"." if tree.is_dir else delta.file_name

        def archive() -> Iterator[bytes]:
            yield from Packer(owner).members(tree, delta.send, prefix, changed)
            yield END_OF_ARCHIVE

        def is_for(spec: NodeSpec) -> bool:
            return any(each.tree == tree for each in spec.settings.file_mounts.values())

        content = await off_loop(lambda _: hashlib.sha256(describe(delta.send)).digest())
        parcel = Parcel(
            name=mount.target,
            key=(content, tree.source, prefix, owner),
            size=size,
            is_for=is_for,
            blocks=lambda: in_blocks(archive(), tree.turn),
            changed=changed,
        )
        stage = assign(stage=f"{self.state_dir}/files/work-{run}/to{number}", owner=owner or "")
        sent = await self.courier.deliver(
            parcel, stage + _FILL_STAGE, lambda n: progress(min(n, size))
        )
        delta.changed += sent.changed if sent else ()
        return sent is not None


async def script_variables(state_dir: str, trees: Iterable[Tree], settings: Sequence[str]) -> str:
    """The bash that scripts/comparing.sh needs first, given the variables of each mount."""
    sources = await off_loop(lambda _: source_identities(trees))
    cases = "".join(f"{number})\n{each};;\n" for number, each in enumerate(settings))
    variables = assign(state=state_dir, count=len(settings), sources=sources)
    return f"{variables}use() {{ case $1 in\n{cases}esac; }}\n"


def mount_variables(mount: Mount, *, undrifted: bool) -> str:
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
        folder_mode=f"{tree.folder_mode | 0o700:o}" if tree.is_dir else "",
        file="" if tree.is_dir else tree.source.name,
        into="1" * mount.into,
        file_shape=shape,
        file_sum=checksum,
    )


def _archive(packer: Packer, mounts: Sequence[Mount], deltas: Sequence[Delta]) -> Iterator[bytes]:
    for number, (mount, delta) in enumerate(zip(mounts, deltas, strict=True)):
        prefix = b"to%d" % number + (b"" if mount.tree.is_dir else delta.file_name[1:])
        if not delta.staged:
            yield from packer.members(mount.tree, delta.send, prefix, delta.changed)
        sent, untrue = _named(delta, delta.send), _named(delta, delta.changed)
        yield packer.note(b"%d.sent" % number, records(entry.name for entry in sent))
        yield packer.note(b"%d.created" % number, records(delta.created))
        yield packer.note(b"%d.written" % number, describe(sent + _named(delta, delta.copied)))
        yield packer.note(b"%d.untrue" % number, describe(untrue))
    yield packer.note(LAST_MEMBER.encode()) + END_OF_ARCHIVE


def _named(delta: Delta, entries: Iterable[Entry]) -> list[Entry]:
    """A single file's entry gets the name that it has on the node."""
    return [entry if entry.name else entry._replace(name=delta.file_name) for entry in entries]


def _key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:16]
