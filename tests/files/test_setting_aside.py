"""A sync loses no only copy, and leaves no secret."""

import os
import re
import stat
from pathlib import Path

import pytest

from raycluster_sdk import InlineFile
from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.inline import inline_tree
from raycluster_sdk.files.ledger import delete_secrets_script
from tests.files.helpers import ODD_NAMES, Node, contents, write


def kept(node):
    (only,) = node.kept
    return contents(Path(only.location))


async def test_the_hosts_files_and_links_are_moved_out_of_the_mount(node, source, tmp_path):
    outside = write(tmp_path / "outside", {"b": "behind a link"})
    theirs = {**dict.fromkeys(ODD_NAMES, "host"), "sub": f"-> {outside}", "folder": "host"}
    write(node.home / "app", {**theirs, "a": "one", "other": "stays"})
    (node.home / "app/a").chmod(0o600)
    await node.sync({"~/app": write(source, dict.fromkeys([*ODD_NAMES, "folder/x"], "ours"))})
    assert kept(node) == theirs
    assert contents(node.home / "app") == {**contents(source), "other": "stays"}
    (entry,) = node.kept
    size = 4 * (len(ODD_NAMES) + 1) + len(str(outside))
    assert (entry.node, entry.kind, entry.target, entry.size) == ("node-a", "files", "~/app", size)
    assert "24 files" in entry.detail
    assert stat.S_IMODE(node.kept_dir.stat().st_mode) == 0o700
    await node.assert_settled()


@pytest.mark.parametrize("hook_ran", [False, True])
async def test_each_round_keeps_what_a_job_appended(node, source, hook_ran):
    await node.sync({"app": source})
    rounds = []
    for row in ("1", "2"):
        await node.run(f"echo {row} >>'{node.home}/app/sub/b'")
        if hook_ran:
            await node.accept()
        await node.sync({"app": source})
        rounds += node.kept
    assert [Path(each.location, "sub/b").read_text() for each in rounds] == ["two1\n", "two2\n"]
    assert (node.home / "app/sub/b").read_text() == "two"


async def test_a_job_that_has_the_file_open_writes_on_into_the_kept_one(node, source):
    await node.sync({"f": source / "a"})
    with (node.home / "f").open("a", buffering=1) as log:
        log.write("before\n")
        await node.sync({"f": source / "a"})
        log.write("after\n")
    assert kept(node) == {"f": "onebefore\nafter\n"}


async def test_a_file_that_a_job_writes_during_the_copy_is_kept(node, source):
    await node.sync({"app": source})

    def meanwhile(*_):
        write(node.home, {"app/a": "late"})

    big = "x" * 2**21
    await node.sync({"app": write(source, {"a": big})}, on_progress=meanwhile)
    assert kept(node) == {"a": "late"}


async def test_our_copies_and_what_setup_made_of_them_are_not_kept(node, source):
    await node.sync({"app": source})
    await node.run(f"cd '{node.home}/app'; sed -i s/o/0/ a sub/b")
    await node.accept(as_ours=True)
    (source / "sub/b").unlink()
    await node.sync({"app": write(source, {"sub/deep/c": "edited"})})
    assert contents(node.home / "app") == contents(source)
    assert not node.kept and not node.kept_dir.exists()


async def test_a_copy_from_the_head_keeps_the_workers_own_files_only(node, tmp_path):
    head = Node(write(tmp_path / "head", {"out/a": "1", "out/b": "1"}), None)
    await node.copy_from(head, ["out"])
    write(head.home, {"out/a": "2", "out/b": "2"})
    write(node.home, {"out/b": "the worker's"})
    await node.copy_from(head, ["out"])
    assert (kept(node), contents(node.home)) == ({"b": "the worker's"}, contents(head.home))


async def test_kept_files_never_take_more_than_the_room_that_is_left(small_disk, source):
    disk, runner = small_disk
    node = Node(disk / "home", disk / "state", runner)
    await node.sync({"app": source})
    with pytest.raises(CommandError, match=r"more room in .*kept.* Fetch or delete them"):
        for _ in range(9):
            await node.run(f"head -c 100000 /dev/zero >>{node.home}/app/a")
            await node.sync({"app": source})
    assert re.search(r"[456]\d\d kB are set aside on this node in all", node.kept[0].detail)
    assert await node.run(f"stat -c %s {node.home}/app/a") == b"100003\n"


def secret(text="hunter2", **more):
    files = {"key": InlineFile(text, secret=True, **more), "plain": InlineFile("text")}
    return {"conf": inline_tree("conf", files)}


@pytest.mark.parametrize(("given", "mode"), [({}, 0o600), ({"mode": "440"}, 0o440)])
async def test_a_secret_file_is_private(node, given, mode):
    await node.send(secret(**given))
    modes = [stat.S_IMODE(os.stat(node.home / "conf" / x).st_mode) for x in ("key", "plain")]
    assert modes == [mode, 0o644]


@pytest.mark.parametrize("before", [{}, {"conf/key": "hunter2"}])
async def test_a_secret_goes_with_its_mount_whatever_became_of_it(node, before):
    write(node.home, before)
    for text in ("hunter2", "rotated"):
        await node.send(secret(text))
        await node.run(f"echo more >>'{node.home}/conf/key'")
    assert await node.preview({}) == {"conf": {"deleted": ["key", "plain"]}}
    await node.sync({})
    assert not (node.home / "conf/key").exists() and not node.kept_dir.exists()


async def test_the_last_node_in_a_shared_home_deletes_the_secret(tmp_path):
    home = write(tmp_path / "home", {})
    nodes = [Node(home, home / "state/cluster" / name) for name in "ab"]
    for node in nodes:
        await node.send(secret())
    await nodes[0].run(delete_secrets_script({}))
    assert contents(home / "conf") == {"key": "hunter2", "plain": "text"}
    await nodes[1].run(delete_secrets_script({}))
    assert contents(home / "conf") == {"plain": "text"}


async def test_a_secret_that_no_list_names_is_known_by_the_config(node):
    tree = inline_tree("conf", {"key": InlineFile("hunter2"), "plain": InlineFile("text")})
    await node.send({"conf": tree})
    assert secret()["conf"].exposed_digest == tree.digest
    await node.run(delete_secrets_script({"conf": [tree.entries[0].content.decode()]}))
    assert contents(node.home / "conf") == {"plain": "text"}
