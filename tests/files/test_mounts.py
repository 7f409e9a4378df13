import os
import random
import shutil

import pytest

from raycluster_sdk.errors import CommandError, ConfigError
from tests.files.helpers import (
    ODD_NAMES,
    SEEDS,
    Node,
    Runner,
    contents,
    odd_tree,
    scramble,
    snapshot,
    write,
)
from tests.support.needs import require


async def test_any_name_mode_and_kind_arrives_and_leaves_again(node, tmp_path):
    source, target = odd_tree(tmp_path / "odd"), "~/it's $HOME/a\npp"
    await node.sync({target: source})
    there = node.home / target[2:]
    assert node.runner.calls == 1
    assert snapshot(there) == snapshot(source)
    assert {(there / name).stat().st_mtime for name in ("run.sh", "empty", "locked")} == {1e9}
    await node.assert_settled()

    for path in there.rglob("*"):
        os.utime(path, follow_symlinks=False)
    await node.assert_settled()
    assert await node.sync({target: source}) == 0

    await node.sync({})
    assert contents(node.home) == {"it's $HOME/": ""}
    assert await node.check() == {}


async def test_only_the_difference_is_sent(node, source):
    assert await node.sync({"app": source}) == 11
    untouched = (node.home / "app/a").stat()
    write(source, {"sub/b": "TWO", "new/d": "four"})
    (source / "sub/deep/c").unlink()
    assert await node.sync({"app": source}) == 7
    assert snapshot(node.home / "app") == snapshot(source)
    assert (node.home / "app/a").stat().st_ctime_ns == untouched.st_ctime_ns
    await node.assert_settled()


async def test_hidden_files_reach_folders_that_exist(node, source):
    await node.sync({"app": source})
    await node.sync({"app": write(source, {".env": "top", "sub/.git/HEAD": "deep"})})
    assert snapshot(node.home / "app") == snapshot(source)
    await node.assert_settled()


async def test_files_lost_with_a_container_are_sent_again(node, source):
    await node.sync({"app": source})
    shutil.rmtree(node.home / "app")
    assert (await node.check())["app"].drifted == (".",)
    assert await node.sync({"app": source}) == 11
    await node.assert_settled()


async def test_read_only_folders_take_changes(node, source):
    await node.sync({"app": source})
    write(source, {"sub/b": "2", "sub/new/d": "4"})
    (source / "sub/deep/c").unlink()
    for top in (source, node.home / "app"):
        for name in ("sub/deep", "sub", "."):
            (top / name).chmod(0o555)
    await node.sync({"app": source})
    assert snapshot(node.home / "app") == snapshot(source)
    assert (node.home / "app").stat().st_mode & 0o777 == 0o555
    await node.assert_settled()


async def test_the_top_folder_gets_its_mode_only_when_it_is_made(node, source):
    source.chmod(0o700)
    node.home.chmod(0o751)
    await node.sync({"~": source, "/" + str(node.home / "new"): source})
    assert node.home.stat().st_mode & 0o777 == 0o751
    assert (node.home / "new").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("target", "lands"), [("~/x/y", "x/y"), ("x/y/", "x/y/a"), ("there", "there/a"), ("~", "a")]
)
async def test_where_a_single_file_lands(node, source, target, lands):
    write(node.home, {"there/": ""})
    await node.sync({target: source / "a"})
    assert (node.home / lands).read_text() == "one"
    await node.assert_settled()
    write(source, {"a": "uno"})
    await node.sync({target: source / "a"})
    assert (node.home / lands).read_text() == "uno"
    await node.sync({})
    assert not any(contents(node.home).values())
    assert (node.home / "there").is_dir()


async def test_single_files_with_any_name(node, source):
    await node.sync({f"~/{name}": source / "a" for name in ODD_NAMES})
    assert contents(node.home) == dict.fromkeys(ODD_NAMES, "one")
    await node.assert_settled()


async def test_a_renamed_file_replaces_its_old_copy(node, source):
    await node.sync({"box/": source / "a"})
    await node.sync({"box/": (source / "a").rename(source / "z")})
    assert contents(node.home / "box") == {"z": "one"}


async def test_a_mount_turns_from_folder_to_file_and_back(node, source):
    await node.sync({"app": source})
    await node.sync({"app": source / "a"})
    assert contents(node.home) == {"app": "one"}
    await node.sync({"app": source})
    assert snapshot(node.home / "app") == snapshot(source)


async def test_other_files_are_never_deleted(node, source):
    write(node.home / "app", {"before": "mine", "a": "one"})
    os.utime(node.home / "app/a", (1, 1))
    await node.sync({"app": source})
    write(node.home / "app", {"sub/result": "job"})
    await node.sync({})
    assert contents(node.home / "app") == {
        "before": "mine",
        "a": "one",
        "sub/": "",
        "sub/result": "job",
    }


async def test_a_folder_with_other_files_does_not_give_way_to_a_file(node, source):
    await node.sync({"app": source})
    write(node.home / "app", {"sub/result": "job"})
    shutil.rmtree(source / "sub")
    write(source, {"sub": "file"})
    with pytest.raises(CommandError, match=r"app/sub is to become a file.*Move them away"):
        await node.sync({"app": source})
    assert (node.home / "app/sub/result").read_text() == "job"
    assert (await node.check())["app"].digest is None


@pytest.mark.parametrize("swapped", ["app", "app/sub"])
async def test_deleting_follows_no_link(node, source, tmp_path, swapped):
    await node.sync({"app": source})
    outside = (node.home / swapped).rename(tmp_path / "outside")
    (node.home / swapped).symlink_to(outside)
    before = snapshot(outside)
    await node.sync({})
    assert snapshot(outside) == before


async def test_a_link_in_place_of_our_folder_is_replaced_in_full(node, source, tmp_path):
    await node.sync({"app": source})
    outside = (node.home / "app/sub").rename(tmp_path / "outside")
    (node.home / "app/sub").symlink_to(outside)
    assert (await node.check())["app"].drifted == ("sub",)
    write(source, {"sub/b": "new"})
    await node.sync({"app": source})
    assert snapshot(node.home / "app") == snapshot(source)
    assert (outside / "b").read_text() == "two"
    await node.assert_settled()


async def test_the_target_itself_may_be_a_link(node, source, tmp_path):
    (node.home / "app").symlink_to(write(tmp_path / "disk", {}))
    await node.sync({"app": source})
    assert snapshot(tmp_path / "disk") == snapshot(source)
    await node.sync({})
    assert contents(tmp_path / "disk") == {}


async def test_a_source_that_is_its_own_target_is_left_alone(node, source):
    mounts = {str(source): source, str(source / "sub/b"): source / "sub/b"}
    assert await node.sync(mounts) == 0
    await node.assert_settled()
    write(source, {"a": "edited after the scan"})
    assert await node.send(node.trees) == 0
    assert await node.sync(mounts) == 0
    await node.assert_settled()
    before = snapshot(source)
    await node.sync({})
    assert snapshot(source) == before


async def test_the_innermost_mount_wins(node, source, tmp_path):
    inner = write(tmp_path / "inner", {"b": "inner", "deep": "a file", "e": "five"})
    (source / "sub").chmod(0o555)
    mounts = {"app/sub": inner, "app/a/x": inner / "e", "app/sub/": inner / "b", "~/app": source}
    await node.sync(mounts)
    assert contents(node.home / "app") == {
        "a/": "",
        "a/x": "five",
        "sub/": "",
        **{f"sub/{name}": text for name, text in contents(inner).items()},
    }
    await node.assert_settled()
    assert await node.sync(mounts) == 0
    await node.sync({"~/app": source})
    assert snapshot(node.home / "app") == snapshot(source)
    await node.assert_settled()


@pytest.mark.parametrize("target", ["", "~other/app", "a\0b"])
async def test_a_target_that_is_no_path(node, source, target):
    with pytest.raises(ConfigError, match="node-a"):
        await node.sync({target: source})


async def test_two_files_for_one_path(node, source):
    with pytest.raises(ConfigError, match="two files at one path"):
        await node.sync({"box/": source / "a", "~/box/a": source / "sub/b"})


async def test_a_mount_that_is_gone_already_is_forgotten(node, source):
    await node.sync({"app": source, "app/x/y": source / "a"})
    shutil.rmtree(node.home)
    await node.sync({})
    assert await node.check() == {}


async def test_a_closed_target_is_named(node, source):
    node.home.chmod(0o555)
    with pytest.raises(CommandError, match=r"(?s)node-a: copying.*~/app.*Permission denied"):
        await node.sync({"~/app": source})


async def test_everything_written_goes_to_the_owner(tmp_path, source):
    require(os.geteuid() == 0, "needs root to give files away")
    home = write(tmp_path / "home", {"volume/": ""})
    write(source, {"link": "-> a"})
    mounts = {"volume": source, "x/y/z": source, "p/q": source / "a"}
    await Node(home, tmp_path / "state", Runner([]), "1234:3000000").sync(mounts)
    assert {(p.lstat().st_uid, p.lstat().st_gid) for p in home.rglob("*")} == {(1234, 3000000)}
    assert home.stat().st_uid == 0
    await Node(home, tmp_path / "state", Runner([]), "99:99").sync(mounts)
    assert {path.lstat().st_uid for path in (home / "volume").rglob("*")} == {99}


@pytest.mark.parametrize("seed", SEEDS)
async def test_random_edits_converge(node, source, seed):
    rng = random.Random(seed)
    for _ in range(12):
        scramble(source, rng)
        clean = [target for target, state in (await node.check()).items() if not state.drifted]
        await node.sync({"app": source}, undrifted=clean)
        assert snapshot(node.home / "app") == snapshot(source)
        await node.assert_settled()
        files = [name for name, text in sorted(contents(source).items()) if text[:1].isalpha()]
        if rng.random() < 0.4:
            (node.home / "app" / rng.choice(files)).unlink()
