import os
import shutil

import pytest

from raycluster_sdk.errors import FormatError
from raycluster_sdk.files.mounts import REFRESH_SCRIPT
from tests.files.helpers import contents, snapshot, write


async def test_a_node_without_mounts_is_left_without_a_trace(node):
    assert await node.check() == {}
    await node.accept()
    await node.sync({})
    assert not node.state.exists()


@pytest.mark.parametrize(
    ("edit", "drifted"),
    [
        ("echo more >>a", ("a",)),
        ("cp -p a ../was; printf ONE >a; touch -r ../was a", ("a",)),
        ("rm sub/b", ("sub/b",)),
        ("rm -r sub/deep", ("sub/deep", "sub/deep/c")),
        ("chmod +x a", ("a",)),
        ("chmod 700 sub", ("sub",)),
        ("ln -sfn sub link", ("link",)),
        ("rm a; mkfifo a", ("a",)),
        ("touch a sub; touch -h link", ()),
        ("cp -p a z; mv z a", ()),
        ("mkdir sub/__pycache__; echo x >sub/result", ()),
    ],
)
async def test_what_counts_as_drift_and_what_is_accepted(node, source, edit, drifted):
    write(source, {"link": "-> a"})
    await node.sync({"app": source})
    await node.run(f"cd '{node.home}/app'; {edit}")
    state = (await node.check())["app"]
    assert (state.digest, state.drifted) == (node.trees["app"].digest, drifted)

    await node.accept()
    await node.assert_settled()
    await node.run(f"find '{node.home}' -exec touch -h {{}} +")
    await node.assert_settled()

    await node.sync({"app": source})
    assert snapshot(source).items() <= snapshot(node.home / "app").items()
    await node.assert_settled()


async def test_an_edit_after_the_accepted_one_is_drift(node, source):
    await node.sync({"app": source})
    write(node.home, {"app/a": "set up"})
    await node.accept()
    write(node.home, {"app/a": "SET UP"})
    assert (await node.check())["app"].drifted == ("a",)


async def test_setup_may_remove_a_whole_mount(node, source):
    await node.sync({"app": source})
    shutil.rmtree(node.home / "app")
    await node.accept()
    await node.assert_settled()
    assert await node.sync({"app": source}) == 11


async def test_the_check_is_short_and_writes_nothing(node, tmp_path):
    await node.sync({"app": write(tmp_path / "many", {f"f{n}": "x" for n in range(200)})})
    await node.run(f"rm '{node.home}'/app/*")
    before = {path: path.stat().st_ctime_ns for path in node.state.rglob("*")}
    assert len((await node.check())["app"].drifted) == 10
    assert {path: path.stat().st_ctime_ns for path in node.state.rglob("*")} == before


@pytest.mark.parametrize("undrifted", [[], ["app"]])
async def test_nothing_is_hashed_while_stat_data_stands(node, tmp_path, undrifted):
    source = write(tmp_path / "source", {"sub/a": "one", "sub/b": "two"})
    await node.sync({"app": source})
    spy = write(tmp_path / "bin", {"sha256sum": f'#!/bin/sh\necho "$@" >>{tmp_path}/hashed'})
    (spy / "sha256sum").chmod(0o755)
    node.runner.prefix += ["env", f"PATH={spy}:{os.environ['PATH']}"]
    write(source, {"sub/a": "ONE"})
    await node.sync({"app": source}, undrifted=undrifted)
    write(node.home, {"app/sub/result": "job"})
    await node.assert_settled()
    (node.home / "app/sub/b").touch()
    await node.check()
    assert (tmp_path / "hashed").read_text() == "./sub/b\n"


async def test_touched_files_are_not_hashed_again_after_a_refresh(node, source, tmp_path):
    await node.sync({"app": source})
    write(node.home, {"app/sub/result": "a job's", "app/a": "set up"})
    await node.accept()
    write(node.home, {"app/sub/another": "only the folder's time moves"})
    assert not (await node.check())["app"].touched
    await node.run(f"find '{node.home}' -exec touch {{}} +")
    assert (await node.check())["app"].touched

    write(node.home, {"app/sub/b": "TWO"})
    await node.run(REFRESH_SCRIPT)
    spy = write(tmp_path / "bin", {"sha256sum": f'#!/bin/sh\necho "$@" >>{tmp_path}/hashed'})
    (spy / "sha256sum").chmod(0o755)
    node.runner.prefix += ["env", f"PATH={spy}:{os.environ['PATH']}"]
    state = (await node.check())["app"]
    assert (state.drifted, state.accepted) == (("sub/b",), True)
    assert (tmp_path / "hashed").read_text() == "./sub/b\n"


@pytest.mark.parametrize("damage", [b"", b"\xff\0../../x\0./../keep\0junk"])
@pytest.mark.parametrize(
    "name",
    [
        "format",
        "mount",
        "created",
        "written",
        "names",
        "facts",
        "stamps",
        "sum",
        "digest",
        "listing",
    ],
)
async def test_a_damaged_record_hides_no_drift_and_heals(node, source, name, damage):
    write(node.home, {"keep": "mine"})
    await node.sync({"app": source})
    next(node.state.rglob(name)).write_bytes(damage)
    write(node.home, {"app/a": "ONE"})
    state = (await node.check()).get("app")
    assert not state or state.drifted or state.digest != node.trees["app"].digest
    await node.sync({"app": source})
    assert snapshot(node.home / "app") == snapshot(source)
    assert (node.home / "keep").exists()
    await node.assert_settled()


async def test_a_newer_record_is_refused_untouched(node, source):
    await node.sync({"app": source})
    write(node.state, {"files/format": "2\n"})
    before = contents(node.state), contents(node.home)
    for attempt in (node.check, lambda: node.sync({}), lambda: node.sync({"new": source})):
        with pytest.raises(FormatError, match="newer release"):
            await attempt()
    await node.accept()
    assert (contents(node.state), contents(node.home)) == before


async def test_drift_that_a_sync_was_told_to_overlook_still_shows(node, source):
    await node.sync({"app": source})
    write(node.home, {"app/sub/b": "TWO"})
    write(source, {"a": "ONE"})
    assert await node.sync({"app": source}, undrifted=["app"]) == 3
    assert (await node.check())["app"].drifted == ("sub/b",)
