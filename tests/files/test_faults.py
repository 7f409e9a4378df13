"""Syncs that are cut, killed, crowded or short of space."""

import asyncio
import contextlib
import os
import shutil

import pytest

from raycluster_sdk.concurrency import gather
from raycluster_sdk.errors import CommandError, RayClusterError
from raycluster_sdk.files.local import BLOCK
from raycluster_sdk.files.scan import Scanner
from tests.files.helpers import Node, Runner, contents, snapshot, write


def edit(source, version):
    """Change, add, delete, and swap a file with a folder."""
    shutil.rmtree(source)
    shape = {"x/y": "inner", "z": "file"} if version % 2 else {"x": "file", "z/y": "inner"}
    write(source, {"sub/big": f"{version:04}" * 2000, f"only-{version}/file": "new", **shape})


async def assert_honest(node, versions):
    """A check that reports a clean digest is right, and no file is ever half there."""
    state = (await node.check()).get("app")
    if state and state.digest and not state.drifted:
        assert versions[state.digest].items() <= snapshot(node.home / "app").items()
    assert len((node.home / "app/sub/big").read_text()) == 8000


async def test_input_cut_anywhere(node, source):
    edit(source, 0)
    await node.sync({"app": source})
    length = node.runner.sent
    for version, missing in enumerate(range(2048, 24000, 2048), 1):
        versions = {node.trees["app"].digest: snapshot(source)}
        edit(source, version)
        node.runner.sent, node.runner.cut_at = 0, length - missing
        with pytest.raises(CommandError):
            await node.sync({"app": source})
        node.runner.cut_at = None
        await assert_honest(node, versions)
        assert not list(node.home.rglob(".raycluster*"))
        await node.sync({"app": source})
        assert snapshot(node.home / "app") == snapshot(source)


async def test_killed_before_any_command_that_writes(node, source, tmp_path):
    # Stand-ins count the calls, and kill the script's own process group at the chosen one.
    counter = tmp_path / "countdown"
    for name in ("mv", "rm", "rmdir", "mkdir", "tar"):
        script = f"""#!/bin/sh
            read n <{counter}; echo $((n - 1)) >{counter}
            [ "$n" != 0 ] || kill -9 0
            exec {shutil.which(name)} "$@" """
        (write(tmp_path / "bin", {name: script}) / name).chmod(0o755)
    node.runner.prefix += ["env", f"PATH={tmp_path}/bin:{os.environ['PATH']}"]
    counter.write_text("-1")
    edit(source, 0)
    await node.sync({"app": source})
    for step in range(100):
        versions = {node.trees["app"].digest: snapshot(source)}
        edit(source, 2 * step + 1)
        counter.write_text(str(step))
        with contextlib.suppress(RayClusterError):
            await node.sync({"app": source})
        if int(counter.read_text()) >= 0:
            break
        await assert_honest(node, versions | {node.trees["app"].digest: snapshot(source)})
        edit(source, 2 * step + 2)
        await node.sync({"app": source})
        assert snapshot(node.home / "app") == snapshot(source)
        assert not list(node.state.glob("files/work-*"))
    assert 10 < step < 99


async def test_what_a_failed_sync_placed_goes_when_the_source_is_reverted(node, source, tmp_path):
    await node.sync({"app": source})
    before = snapshot(source)
    # The record's checksum is taken after the files are in place.
    script = f'#!/bin/sh\n[ ! -e "{node.home}/app/new" ] && exec {shutil.which("cksum")} "$@"'
    (write(tmp_path / "bin", {"cksum": script}) / "cksum").chmod(0o755)
    failing = Node(node.home, node.state)
    failing.runner.prefix += ["env", f"PATH={tmp_path}/bin:{os.environ['PATH']}"]
    with pytest.raises(CommandError):
        await failing.sync({"app": write(source, {"new": "file"})})
    assert (node.home / "app/new").exists()
    (source / "new").unlink()
    await node.sync({"app": source}, undrifted=["app"])
    assert snapshot(node.home / "app") == before
    await node.assert_settled()


async def test_a_sync_whose_client_hangs_holds_up_no_other(node, source):
    stalled, resume = asyncio.Event(), asyncio.Event()

    class Stalling(Runner):
        async def execute(self, argv, stdin, stdout, stderr):
            async def held():
                async for chunk in stdin:
                    if b"ustar" in chunk:
                        stalled.set()
                        await resume.wait()
                    yield chunk

            return await super().execute(argv, held(), stdout, stderr)

    first = asyncio.create_task(Node(node.home, node.state, Stalling()).sync({"app": source}))
    await stalled.wait()
    assert (await node.check())["app"].digest is None
    write(source, {"a": "second", "link": "-> a"})
    await node.sync({"app": source})
    resume.set()
    with pytest.raises(CommandError, match="a later copy took over"):
        await first
    assert snapshot(node.home / "app") == snapshot(source)
    await node.assert_settled()


@pytest.mark.parametrize("locks", [True, False])
async def test_hosts_that_share_a_home_sync_at_once(tmp_path, source, locks):
    nodes = [Node(tmp_path / "home", tmp_path / f"state-{n}") for n in range(3)]
    if not locks:
        (write(tmp_path / "bin", {"flock": "#!/bin/sh\nexit 1"}) / "flock").chmod(0o755)
        for node in nodes:
            node.runner.prefix += ["env", f"PATH={tmp_path}/bin:{os.environ['PATH']}"]
    for version in range(3):
        edit(source, version)
        await gather(*(n.sync({"app": source, "f": source / "sub/big"}) for n in nodes))
        assert snapshot(tmp_path / "home/app") == snapshot(source)
        for node in nodes:
            await node.assert_settled()
    if locks:
        # Equal stamps mean that no host has to hash what another one wrote.
        stamps = [
            {line for path in node.state.rglob("stamps") for line in path.read_text().split("\0")}
            for node in nodes
        ]
        assert len({line for each in stamps for line in each if line.endswith("big")}) == 1


@pytest.mark.parametrize("size", [3, 2 * BLOCK])
@pytest.mark.parametrize("change", ["edit", "delete", "fifo"])
async def test_a_source_that_changed_after_the_scan_is_not_recorded(node, source, change, size):
    write(source, {"a": "x" * size})
    tree = await Scanner().scan(source)
    (source / "a").unlink()
    if change == "edit":
        write(source, {"a": "y" * size})
    elif change == "fifo":
        os.mkfifo(source / "a")
    await node.send({"app": tree})
    await node.accept()
    assert (await node.check())["app"].digest is None

    (source / "a").unlink(missing_ok=True)
    write(source, {"a": "x" * size})
    assert await node.sync({"app": source}) == size
    assert contents(node.home / "app") == contents(source)
    await node.assert_settled()


async def test_a_full_disk_is_named_and_keeps_the_old_files(small_disk, source):
    disk, runner = small_disk
    node = Node(disk / "home", disk / "state", runner)
    await node.sync({"app": source})
    write(source, {"a": "x" * 3 * BLOCK})
    with pytest.raises(CommandError, match="the disk is full"):
        await node.sync({"app": source})
    assert await node.run(f"cd {node.home}/app; ls -A; cat a") == b"a\nsub\none"
    assert (await node.check())["app"].digest is None

    write(source, {"a": "fits"})
    await node.run(f"cat /dev/zero >{disk}/filler || :")
    with pytest.raises(CommandError, match="the disk is full"):
        await node.sync({"app": source})
    await node.run(f"rm {disk}/filler")
    await node.sync({"app": source})
    await node.assert_settled()
