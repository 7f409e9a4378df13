"""We delete a file only if we created it and it is as we left it, and a preview says so first."""

import os
import random
import shutil
from pathlib import Path

import pytest

from raycluster_sdk.files.preview import preview
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.files.transfer import download
from tests.files.helpers import ODD_NAMES, SEEDS, Node, contents, scramble, snapshot, write

FORMATS = Path(__file__).parents[1] / "formats"
ALL = ["a", "sub/b", "sub/deep/c"]


async def test_a_downloaded_folder_that_is_mounted_back_stays_the_hosts(node, tmp_path):
    originals = snapshot(write(node.home / "data", {"x": "1", "in/y": "2", "l": "-> x", "e/": ""}))
    await download(node.site, "~/data", tmp_path / "copy")
    assert await node.preview({"~/data": tmp_path / "copy"}) == {}
    await node.sync({"~/data": tmp_path / "copy"})
    write(tmp_path / "copy", {"x": "edited"})
    assert await node.preview({"~/data": tmp_path / "copy"}) == {"~/data": {"set_aside": ["x"]}}
    assert await node.preview({}) == {"~/data": {"kept": ["in/y", "l", "x"]}}
    await node.sync({})
    assert snapshot(node.home / "data") == originals


@pytest.mark.parametrize("mounted", ["key", "another key"])
async def test_a_file_that_was_there_before_is_never_deleted(node, tmp_path, mounted):
    write(node.home, {".ssh/authorized_keys": "key"})
    dotfiles = write(tmp_path / "dotfiles", {".ssh/authorized_keys": mounted, ".vimrc": "set"})
    lost = {} if mounted == "key" else {"set_aside": [".ssh/authorized_keys"]}
    assert await node.preview({"~": dotfiles}) == {"~": {"added": [".vimrc"], **lost}}
    await node.sync({"~": dotfiles})
    await node.sync({})
    assert contents(node.home) == {".ssh/": "", ".ssh/authorized_keys": mounted}


async def test_an_overwritten_file_is_named_once(node, source):
    write(node.home, {"f": "the host's"})
    assert await node.preview({"f": source / "a"}) == {"f": {"set_aside": ["f"]}}
    await node.sync({"f": source / "a"})
    write(source, {"a": "edited"})
    assert await node.preview({"f": source / "a"}) == {"f": {"changed": ["f"]}}
    await node.sync({})
    assert contents(node.home) == {"f": "one"}


@pytest.mark.parametrize("accepted", [False, True], ids=["by a job", "before a hook"])
@pytest.mark.parametrize(
    "edit",
    [
        "echo row >>a",
        "cp -p a ../was; printf ONE >a; touch -r ../was a",
        "chmod +x a",
        "rm a; ln -s sub a",
    ],
)
async def test_a_file_that_changed_on_the_node_outlives_its_mount(node, source, edit, accepted):
    await node.sync({"app": source})
    await node.run(f"cd '{node.home}/app'; {edit}")
    if accepted:
        await node.accept()
    left = snapshot(node.home / "app")["a"]
    fate = "changed" if edit.startswith("chmod") else "set_aside"
    assert await node.preview({"app": source}) == {"app": {fate: ["a"]}}
    assert await node.preview({}) == {"app": {"deleted": ALL[1:], "kept": ["a"]}}
    await node.sync({})
    assert snapshot(node.home / "app") == {"a": left}


async def test_files_that_leave_the_source(node, source):
    await node.sync({"app": write(source, {"link": "-> a", "other": "-> a"})})
    await node.run(f"cd '{node.home}/app'; echo row >>sub/b; touch a; ln -sfn sub other")
    shutil.rmtree(source)
    write(source, {"new": "file"})
    fates = {"added": ["new"], "deleted": ["a", "link", "sub/deep/c"], "kept": ["other", "sub/b"]}
    assert await node.preview({"app": source}) == {"app": fates}
    await node.sync({"app": source})
    left = {"new": "file", "other": "-> sub", "sub/": "", "sub/b": "tworow\n"}
    assert contents(node.home / "app") == left

    # It is the node's own from now on.
    await node.sync({"app": write(source, {"sub/b": "two"})})
    await node.sync({})
    assert (node.home / "app/sub/b").exists()


async def test_results_that_were_fetched_into_the_source_stay_on_the_node(node, source):
    await node.sync({"app": source})
    write(node.home, {"app/a": "results"})
    await download(node.site, "app", source)
    await node.sync({"app": source})
    await node.sync({})
    assert contents(node.home / "app") == {"a": "results"}


async def test_the_hosts_folders_and_links(node, source, tmp_path):
    outside = write(tmp_path / "outside", {"b": "not ours"})
    write(node.home / "app", {"empty/": "", "sub": f"-> {outside}"})
    write(source, {"empty/": "", "made/": ""})
    assert await node.preview({"app": source}) == {"app": {"added": ALL, "set_aside": ["sub"]}}
    await node.sync({"app": source})
    await node.sync({})
    assert contents(node.home / "app") == {"empty/": "", "sub/": ""}
    assert contents(outside) == {"b": "not ours"}


async def test_a_file_that_appears_during_the_sync_is_not_ours(node, source):
    execute = node.runner.execute

    async def interrupted(argv, stdin, stdout, stderr):
        async def watched():
            async for chunk in stdin:
                if b"ustar" in chunk:
                    write(node.home, {"app/a": "a job's"})
                yield chunk

        return await execute(argv, watched(), stdout, stderr)

    node.runner.execute = interrupted
    await node.sync({"app": source})
    assert await node.preview({}) == {"app": {"deleted": ALL[1:], "kept": ["a"]}}


async def test_copies_that_outlived_their_record_stay(node, source):
    await node.sync({"app": source})
    shutil.rmtree(node.state)
    assert await node.sync({"app": source}) == 0
    await node.sync({})
    assert snapshot(node.home / "app") == snapshot(source)


@pytest.mark.parametrize(
    ("target", "inside", "stays"),
    [("app", ".", ALL), ("elsewhere", ".", ALL), ("elsewhere", "sub", ALL[1:]), ("f", "a", ["a"])],
)
async def test_our_copies_are_spared_once_they_are_a_source(node, source, target, inside, stays):
    await node.sync({"app": source})
    await node.sync({target: node.home / "app" / inside})
    await node.sync({})
    assert sorted(name for name, text in contents(node.home / "app").items() if text) == stays


async def test_a_file_that_passes_to_another_mount_is_not_lost(node, source, tmp_path):
    await node.sync({"app": source})
    assert await node.preview({"~/app/": source}) == {}
    inner = write(tmp_path / "inner", {"b": "inner"})
    assert await node.preview({"app": source, "app/sub": inner}) == {"app/sub": {"changed": ["b"]}}
    await node.sync({"app": source, "app/sub": inner})
    assert await node.preview({"app": source}) == {"app": {"changed": ["sub/b"]}}


async def test_hosts_that_share_a_home_share_what_they_created(tmp_path, source):
    home = write(tmp_path / "home", {"app/a": "one"})
    first, second = (Node(home, home / "cluster" / name) for name in ("first", "second"))
    for node in (first, second):
        await node.sync({"app": source})
    shutil.rmtree(source / "sub")
    write(source, {"sub": "a file"})
    assert await second.preview({"app": source}) == {
        "app": {"changed": ["sub"], "deleted": ALL[1:]}
    }
    for node in (second, first):
        await node.sync({"app": source})
    for node in (first, second):
        await node.sync({})
    assert contents(home / "app") == {"a": "one"}


async def test_a_shared_folder_is_pruned_by_its_creator_whoever_updated_it(tmp_path, source):
    first, second = (Node(tmp_path / "nfs", tmp_path / name / "state") for name in "12")
    for node in (first, second):
        await node.sync({"app": source})
    write(source, {"a": "edited"})
    for node in (second, first):
        await node.sync({"app": source})
    for node in (second, first):
        await node.sync({})
    assert contents(tmp_path / "nfs") == {}


async def test_the_list_of_the_first_release_restarts_nothing_and_deletes_nothing(node, tmp_path):
    """That release found `original` on the host, sent `sub/sent`, and listed both as its own."""
    source = write(tmp_path / "source", {"original": "the host's", "sub/sent": "ours"})
    for name, mode in {"original": 0o644, "sub": 0o755, "sub/sent": 0o644}.items():
        (source / name).chmod(mode)
    shutil.copytree(source, node.home / "data")
    shutil.copytree(FORMATS / "version_1/files", node.state / "files")
    (mount,) = node.state.glob("files/mount-*")
    moved = (mount / "mount").read_bytes().replace(b"/tmp/sample/home", bytes(node.home))
    (mount / "mount").write_bytes(moved)
    assert b"./original\0" in (mount / "owned").read_bytes()

    node.trees = {"~/data": await Scanner().scan(source)}
    await node.assert_settled()
    assert await node.preview({}) == {"~/data": {"kept": ["original", "sub/sent"]}}
    before = snapshot(source)
    assert await node.sync({"~/data": write(source, {"new": "file"})}) == 4
    await node.sync({})
    assert snapshot(node.home / "data") == before


async def test_a_preview_counts_all_names_a_few_and_writes_nothing(node, tmp_path):
    source = write(tmp_path / "many", dict.fromkeys([*ODD_NAMES, *map(str, range(100))], "x"))
    assert len((await node.preview({"app": source}))["app"]["added"]) == 10
    assert not node.state.exists()
    assert contents(node.home) == {}
    await node.sync({"app": source})
    before = {path: path.lstat().st_ctime_ns for path in tmp_path.rglob("*")}
    empty = {"app": await Scanner().scan(write(node.home.parent / "many" / "none", {}))}
    (state,) = (await preview(node.site, str(node.state), empty, await node.check())).values()
    assert state.changes.deleted.count == 100 + len(ODD_NAMES)
    del before[source]
    assert {path: path.lstat().st_ctime_ns for path in before} == before


async def test_a_preview_sends_no_list_for_a_mount_that_is_in_order(node, source, tmp_path):
    big = write(tmp_path / "big", dict.fromkeys(map(str, range(400)), "x"))
    await node.sync({"app": source, "big": big})
    trees = {**node.trees, "app": await Scanner().scan(write(source, {"a": "edited"}))}
    found, node.runner.sent = await node.check(), 0
    await preview(node.site, str(node.state), trees, found)
    assert node.runner.sent < len(trees["big"].facts)


@pytest.mark.parametrize("seed", SEEDS)
async def test_whatever_a_sync_takes_away_was_in_its_preview(node, source, seed):
    def files():
        return {name: each for name, each in snapshot(there).items() if not name.endswith("/")}

    rng, there, theirs = random.Random(seed), write(node.home / "app", {}), {}
    for turn in range(8):
        scramble(source, rng)
        if names := [name for name in sorted(files()) if not (there / name).is_symlink()]:
            name = rng.choice(names)
            (there / name).write_text(f"a job's {turn}")
            theirs[name] = files()[name]
        mounts, before = {"app": source} if turn < 7 else {}, files()
        said = (await node.preview(mounts)).get("app", {})
        # A folder with a job's files does not give way to a file.
        if any(
            (there / name).is_dir() and not os.path.islink(there / name)
            for name in said.get("changed", []) + said.get("set_aside", [])
        ):
            continue
        await node.sync(mounts)
        after = files()
        lost = {name for name in before if after.get(name) != before[name]}
        assert lost == {n for f in ("changed", "set_aside", "deleted") for n in said.get(f, [])}
        assert set(said.get("added", [])) == after.keys() - before.keys()
        assert {n for n in lost if theirs.get(n) == before[n]} <= set(said.get("set_aside", []))
