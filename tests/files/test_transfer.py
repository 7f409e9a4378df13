import asyncio
import io
import os
import random
import tarfile

import pytest

from raycluster_sdk.errors import CommandError, ConfigError, RayClusterError
from raycluster_sdk.files.local import BLOCK
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.files.transfer import download, upload
from raycluster_sdk.files.unpack import BadArchiveError, Unpacker
from tests.files.helpers import ODD_NAMES, Node, Runner, contents, odd_tree, snapshot, write
from tests.support.needs import require


async def test_a_folder_goes_up_across_and_down_twice(node, tmp_path):
    source, other = odd_tree(tmp_path / "odd"), Node(tmp_path / "other", None)
    for hashed in (False, True):
        await upload(node.site, await Scanner().scan(source, hashed=hashed), "~/a 'b'")
        await other.copy_from(node, ["missing", "a 'b'/"])
        await download(other.site, "a 'b'", tmp_path / "back")
        for copy in (node.home / "a 'b'", other.home / "a 'b'", tmp_path / "back"):
            assert snapshot(copy) == snapshot(source)
            assert {(copy / name).stat().st_mtime for name in ("run.sh", "locked")} == {1e9}
    assert os.listdir(other.home) == ["a 'b'"]


async def test_single_files_with_any_name(node, tmp_path):
    source = write(tmp_path / "odd", dict.fromkeys([*ODD_NAMES, "file"], "text"))
    other = Node(tmp_path / "other", None)
    for name in os.listdir(source):
        await upload(node.site, await Scanner().scan(source / name), "~")
        await other.copy_from(node, [name])
        await download(other.site, name, tmp_path / "back", into=True)
    assert contents(tmp_path / "back") == contents(source)


async def test_a_file_goes_to_a_name_or_into_a_folder(node, source, tmp_path):
    tree = await Scanner().scan(source / "a")
    for target in ("x/name", "x", "y/"):
        await upload(node.site, tree, target)
    assert contents(node.home) == {"x/": "", "x/name": "one", "x/a": "one", "y/": "", "y/a": "one"}
    write(node.home, {"latest": "-> x/name"})
    await download(node.site, "latest", tmp_path / "down/file")
    await download(node.site, "x/a", tmp_path / "down")
    assert contents(tmp_path / "down") == {"file": "one", "a": "one"}


async def test_copies_add_to_what_is_there(node, source, tmp_path):
    write(node.home, {"app/sub/theirs": "node"})
    await upload(node.site, await Scanner().scan(source), "app")
    os.link(node.home / "app/a", node.home / "app/twin")
    os.mkfifo(node.home / "app/pipe")
    await download(node.site, "app", write(tmp_path / "down", {"sub/mine": "here"}))
    added = {"sub/theirs": "node", "sub/mine": "here", "twin": "one"}
    assert contents(tmp_path / "down") == contents(source) | added


async def test_empty_folders_are_copied(node, tmp_path):
    await upload(node.site, await Scanner().scan(write(tmp_path / "empty", {})), "void")
    await download(node.site, "void", tmp_path / "plain")
    await download(node.site, "void", tmp_path / "filtered", excludes=["x"])
    assert os.listdir(tmp_path / "plain") == os.listdir(tmp_path / "filtered") == []


async def test_what_a_download_excludes_is_not_sent(node, tmp_path):
    write(node.home, {"end": "1", "a.log": "2", "big/x": "x" * BLOCK, "sub/big": "3"})
    await download(node.site, "~", tmp_path / "down", excludes=["*.log", "big/"])
    assert contents(tmp_path / "down") == {"end": "1", "sub/": "", "sub/big": "3"}
    assert node.runner.received < BLOCK


async def test_downloads_that_cannot_work(node, source, tmp_path):
    write(node.home, {"folder/secret": "x"})
    with pytest.raises(CommandError, match=r"(?s)node-a: download.*absent does not exist"):
        await download(node.site, "absent", tmp_path / "down")
    assert not (tmp_path / "down").exists()
    with pytest.raises(ConfigError, match="choose another target"):
        await download(node.site, "folder", source / "a")
    assert (source / "a").read_text() == "one"
    (node.home / "folder/secret").chmod(0)
    for path in ("folder", "folder/secret"):
        with pytest.raises(CommandError, match=r"secret.*Permission denied"):
            await download(node.site, path, tmp_path / "down")
        with pytest.raises(CommandError, match=r"secret.*Permission denied"):
            await Node(tmp_path / "other", None).copy_from(node, [path])


async def test_an_unhashed_source_that_is_gone_is_named(node, source):
    tree = await Scanner().scan(source / "a", hashed=False)
    (source / "a").unlink()
    with pytest.raises(ConfigError, match="deleted before it could be uploaded"):
        await upload(node.site, tree, "a")
    assert not (node.home / "a").exists()


async def test_a_cut_upload_changes_nothing(node, source):
    (source / "a").write_bytes(random.Random(0).randbytes(3 * BLOCK))
    write(node.home, {"app/a": "old"})
    node.runner.cut_at = 2 * BLOCK
    with pytest.raises(CommandError):
        await upload(node.site, await Scanner().scan(source), "app")
    assert contents(node.home / "app") == {"a": "old"}


@pytest.mark.parametrize("fault", [RayClusterError, asyncio.CancelledError])
async def test_a_source_that_breaks_off_leaves_the_old_file(tmp_path, fault):
    class Breaking(Runner):
        async def execute(self, argv, stdin, stdout, stderr):
            async def sink(chunk):
                await stdout(chunk)
                if self.received > 2 * BLOCK:
                    if fault is RayClusterError:
                        raise fault
                    task.cancel()
                    await asyncio.Event().wait()

            self.received = 0
            return await super().execute(argv, stdin, sink, stderr)

    node = Node(write(tmp_path / "home", {"big": "x" * 4 * BLOCK}), None, Breaking())
    other = Node(write(tmp_path / "other", {"big": "old"}), None)
    for work in (
        download(node.site, "big", other.home / "big"),
        other.copy_from(node, ["big"]),
    ):
        task = asyncio.create_task(work)
        with pytest.raises(fault):
            await task
        assert contents(other.home) == {"big": "old"}


@pytest.mark.parametrize("mode", [0o755, 0o555])
async def test_nodes_that_share_a_home_copy_nothing(node, mode):
    write(node.home, {"data/log": "being written", "file": "x"})
    node.home.chmod(mode)
    before = {path: path.stat().st_ino for path in node.home.rglob("*")}
    await node.copy_from(node, ["data", "file"])
    assert {path: path.stat().st_ino for path in node.home.rglob("*")} == before


async def test_copies_go_to_the_owner(node, source, tmp_path):
    require(os.geteuid() == 0, "needs root to give files away")
    other = Node(write(tmp_path / "other", {}), None, Runner([]), "1234:567")
    write(node.home, {"p/q/r/s": "text"})
    await upload(other.site, await Scanner().scan(source), "x/y")
    await upload(other.site, await Scanner().scan(source), "~")
    await other.copy_from(node, ["p/q"])
    assert {(p.stat().st_uid, p.stat().st_gid) for p in other.home.rglob("*")} == {(1234, 567)}
    assert other.home.stat().st_uid == 0


def unpack(folder, *members, file_name=None):
    """Feed the unpacker (name, type, link) members, in small chunks."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o4755
            archive.addfile(member)
    stream.seek(0)
    unpacker = Unpacker(folder, file_name)
    try:
        while chunk := stream.read(100):
            unpacker.feed(chunk)
        unpacker.commit()
    finally:
        unpacker.close()


@pytest.mark.parametrize(
    "member",
    [
        ("../outside/keep", tarfile.REGTYPE, ""),
        ("a/../../outside/keep", tarfile.REGTYPE, ""),
        ("{outside}/keep", tarfile.REGTYPE, ""),
        (".", tarfile.SYMTYPE, "../outside"),
        ("twin", tarfile.LNKTYPE, "../outside/keep"),
        ("pipe", tarfile.FIFOTYPE, ""),
    ],
)
def test_a_member_that_leads_outside_is_refused(tmp_path, member):
    outside = write(tmp_path / "outside", {"keep": "mine"})
    with pytest.raises(BadArchiveError):
        unpack(tmp_path / "target", (member[0].format(outside=outside), *member[1:]))
    assert contents(tmp_path) == {"outside/": "", "outside/keep": "mine", "target/": ""}


def test_links_are_replaced_and_never_written_through(tmp_path):
    outside = write(tmp_path / "outside", {"keep": "mine"})
    target = write(tmp_path / "target", {"old": "-> ../outside", "file": "-> ../outside/keep"})
    files = [(name, tarfile.REGTYPE, "") for name in ("new/keep", "old/keep", "file")]
    unpack(target, ("new", tarfile.SYMTYPE, str(outside)), *files)
    assert contents(outside) == {"keep": "mine"}
    assert set(contents(target)) == {"new/", "new/keep", "old/", "old/keep", "file"}
    assert (target / "file").stat().st_mode & 0o7777 == 0o755


def test_a_single_file_gets_the_name_that_the_caller_chose(tmp_path):
    unpack(tmp_path, *[(name, tarfile.REGTYPE, "") for name in ("a/b", "c")], file_name=b"mine")
    assert contents(tmp_path) == {"mine": ""}
