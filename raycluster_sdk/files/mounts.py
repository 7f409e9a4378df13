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
from raycluster_sdk.files.edits import find_edits, send_edits
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.keeping import keeping_script, read_kept
from raycluster_sdk.files.layout import Placement, arrange, short_hash
from raycluster_sdk.files.ledger import (
    CHECK_SCRIPT,
    READING,
    REFRESH_SCRIPT,
    newer_format,
    parse_check,
)
from raycluster_sdk.files.lists import AGAIN, Lists, lists_for, records
from raycluster_sdk.files.local import off_loop, readable
from raycluster_sdk.files.pack import END_OF_ARCHIVE, Changes, Packer, in_blocks
from raycluster_sdk.files.remote import (
    BULK,
    LAST_MEMBER,
    Reply,
    assign,
    partial_name,
    run_transfer,
    scripts,
)
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.tree import PARTIAL, Entry, MountState, Tree, describe

__all__ = ["CHECK_SCRIPT", "REFRESH_SCRIPT", "parse_check", "sync"]

# Where a shared folder cannot be locked, another host may change it between a look and a move.
_RACE = re.compile(
    "No such file|File exists|(Not|Is) a directory|not empty|cannot overwrite|Stale file handle"
)
_ATTEMPTS = 3
_SUPERSEDED = "a later copy took over"
_SYNC = READING + scripts("placing", "ledger_writing", "lasting", "comparing", "inflate", "sync")
_FILL_STAGE = scripts("placing", "fill_stage")


async def sync(
    filesystem: RemoteFilesystem,
    state_dir: str,
    mounts: Mapping[str, Tree],
    on_progress: Callable[[int, int], None],
    *,
    kept_dir: str,
    notice: Callable[[str], None],
    undrifted: Collection[str] = (),
    found: Mapping[str, MountState] | None = None,
    courier: Courier | None = None,
    first: str = "",
    last: str = "",
) -> tuple[Kept, ...]:
    """Send what differs, and delete the files that left `mounts` if we created them as they are.

    The node's own files are set aside in `kept_dir` before they are overwritten, and returned.
    `on_progress` gets the bytes sent and the bytes to send. A mount whose source has changed since
    the scan is sent as it now is, and recorded as unfinished.

    `undrifted` saves a second look at every file of the targets that a check has just found
    without drift. Should it be wrong, the next check shows the drift. What the check `found`
    saves sending lists that the node has. A `courier` may bring the files from another host.

    With any `mounts`, two scripts can go along and save their own round trips: `first`, which may
    be repeated, runs before anything is changed, and `last` once all has succeeded.
    """
    untouched = [Placement(x, x, tree, False).key for x, tree in mounts.items() if tree.lacking]
    mounts = {target: tree for target, tree in mounts.items() if not tree.lacking}
    arranged, found = await off_loop(lambda _: arrange(filesystem, mounts)), found or {}
    if mounts.keys() <= set(undrifted):
        edits = await off_loop(lambda _: find_edits(arranged, found))
        if edits and await send_edits(filesystem, state_dir, edits, on_progress, first, last):
            return ()
    body = first + assign(untouched=" ".join(untouched)) + keeping_script(kept_dir) + _SYNC + last
    attempt = _Sync(filesystem, state_dir, body, arranged, on_progress, notice, found, courier)
    for retries in reversed(range(_ATTEMPTS)):
        try:
            if not await attempt.run(undrifted, plain=False):
                await attempt.run(undrifted, plain=True)
            break
        except CommandError as error:
            if not retries or _SUPERSEDED in error.output or not _RACE.search(error.output):
                for each in attempt.kept:
                    notice(f"kept {each}")
                raise
            undrifted = ()
    return tuple(attempt.kept)


@attrs.frozen
class _Sync:
    filesystem: RemoteFilesystem
    state_dir: str
    body: str
    mounts: Sequence[Placement]
    on_progress: Callable[[int, int], None]
    notice: Callable[[str], None]
    found: Mapping[str, MountState]
    courier: Courier | None
    kept: list[Kept] = attrs.Factory(list)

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
        tag = short_hash(self.filesystem.node, self.state_dir)
        run, reply = partial_name(tag), Reply()
        trees = [each.tree for each in self.mounts]
        script = await script_variables(self.state_dir, trees, settings)
        script += assign(
            tag=PARTIAL + tag, run=run, last_member=LAST_MEMBER, superseded=_SUPERSEDED
        )
        targets = ", ".join(each.target for each in self.mounts) or "removed mounts"
        talk = self._conversation(lists, reply, run)
        bulk = await off_loop(lambda _: sum(map(self._most_bytes, self.mounts)) > BULK)
        script += self.body
        try:
            step = "copying file mounts"
            await run_transfer(self.filesystem, step, targets, script, reply, talk, bulk=bulk)
        finally:
            self.kept.extend(read_kept(self.filesystem.node, reply.rest))
        if reply.first == b"newer\0":
            raise newer_format()
        return reply.first != AGAIN

    def _most_bytes(self, mount: Placement) -> int:
        """How much may have to be sent, as far as the plan has named the files."""
        tree, found = mount.tree, self.found.get(mount.target)
        if found is None or found.changes is None or not tree.is_dir:
            return 0 if found == MountState(tree.digest) else tree.size
        names = found.changes.added + found.changes.changed + found.changes.set_aside
        if names.count > len(names.first):
            return tree.size
        sent = {b"./" + name.encode() for name in names.first}
        return sum(entry.size for entry in tree.entries if entry.name in sent)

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
        for mount, delta in zip(self.mounts, deltas, strict=True):
            for entry in delta.changes.growing:
                self.notice(
                    f"{readable(mount.tree.path(entry))} grows all the time, so it was not copied"
                    " and stays in the plan; put it in rsync_exclude if the nodes do not need it"
                )

    async def _fetch(
        self, number: int, delta: Delta, size: int, run: str, progress: Callable[[int], None]
    ) -> bool:
        """Tell whether the courier has put a mount's files in their stage."""
        if self.courier is None:
            return False
        mount, owner = self.mounts[number], self.filesystem.owner
        tree, changes = mount.tree, Changes()
        prefix = b"." if tree.is_dir else delta.file_name

        def archive() -> Iterator[bytes]:
            yield from Packer(owner).members(tree, delta.send, prefix, changes)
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
            changes=changes,
        )
        stage = assign(stage=f"{self.state_dir}/files/work-{run}/to{number}", owner=owner or "")
        sent = await self.courier.deliver(
            parcel, stage + _FILL_STAGE, lambda n: progress(min(n, size))
        )
        if sent is not None:
            delta.changes = sent.changes
        return sent is not None


async def script_variables(state_dir: str, trees: Iterable[Tree], settings: Sequence[str]) -> str:
    """The bash that scripts/comparing.sh needs first, given the variables of each mount."""
    sources = await off_loop(lambda _: source_identities(trees))
    cases = "".join(f"{number})\n{each};;\n" for number, each in enumerate(settings))
    variables = assign(state=state_dir, count=len(settings), sources=sources)
    return f"{variables}use() {{ case $1 in\n{cases}esac; }}\n"


def mount_variables(mount: Placement, *, undrifted: bool) -> str:
    """Bash that describes one mount to a sync or a preview."""
    tree = mount.tree
    shape, checksum = ("", "") if tree.is_dir else tree.facts.decode().split("\0")[:2]
    return assign(
        key=mount.key,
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


def _archive(
    packer: Packer, mounts: Sequence[Placement], deltas: Sequence[Delta]
) -> Iterator[bytes]:
    for number, (mount, delta) in enumerate(zip(mounts, deltas, strict=True)):
        prefix = b"to%d" % number + (b"" if mount.tree.is_dir else delta.file_name[1:])
        if not delta.staged:
            yield from packer.members(mount.tree, delta.send, prefix, delta.changes)
        changes = delta.changes
        unsent = {*changes.gone, *changes.growing}
        sent = _named(delta, (changes.newer.get(x, x) for x in delta.send if x not in unsent))
        untrue = _named(delta, (*delta.stale, *changes.newer, *unsent))
        left_out = {entry.name for entry in _named(delta, unsent)}
        for suffix, content in {
            b"sent": records(entry.name for entry in sent),
            b"unsent": records(left_out),
            b"created": records(delta.created - left_out),
            b"written": describe(sent + _named(delta, delta.copied)),
            b"untrue": describe(untrue),
            b"secrets": records(name or delta.file_name for name in mount.tree.secrets),
        }.items():
            yield packer.note(b"%d.%s" % (number, suffix), content)
    yield packer.note(LAST_MEMBER.encode()) + END_OF_ARCHIVE


def _named(delta: Delta, entries: Iterable[Entry]) -> list[Entry]:
    """A single file's entry gets the name that it has on the node."""
    return [entry if entry.name else entry._replace(name=delta.file_name) for entry in entries]
