"""New content in a few files, for which the node is asked nothing."""

import contextlib
import os
import shutil

import pytest

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.files.preview import preview
from raycluster_sdk.files.scan import Scanner
from tests.files.helpers import ODD_NAMES, contents, snapshot, write


@pytest.fixture
async def up(node, source):
    """Does as an `up` would, and returns the changes and the calls after the check."""
    scanner = Scanner()

    async def run(meanwhile=lambda: None):
        node.trees, found = {"app": await scanner.scan(source)}, await node.check()
        node.runner.calls = 0
        found = await preview(node.site, str(node.state), node.trees, found)
        meanwhile()
        await node.send(node.trees, found=found, undrifted=["app"])
        assert snapshot(source).items() <= snapshot(node.home / "app").items()
        return found["app"].changes, node.runner.calls

    await run()
    return run


def ledger(node):
    files = (each for each in node.state.rglob("*") if each.is_file())
    return {each.name: each.read_bytes() for each in files}


async def test_an_edit_is_one_call_and_leaves_the_ledger_as_a_whole_sync_would(node, source, up):
    write(source, {f"sub/{name}": "1" for name in ODD_NAMES})
    await up()
    write(source, {"a": "ONE", **{f"sub/{name}": "22" for name in ODD_NAMES}})
    (source / "sub/deep/c").chmod(0o700)
    changes, calls = await up()
    assert (changes.changed.count, calls) == (len(ODD_NAMES) + 2, 1)
    await node.assert_settled()
    after = ledger(node)
    assert await node.sync({"app": source}) == 0
    assert ledger(node) == after
    await node.sync({})
    assert contents(node.home) == {}


async def test_a_file_that_changes_after_the_check_is_still_set_aside(node, source, up):
    write(source, {"a": "ONE"})
    await up(lambda: write(node.home, {"app/a": "a job's"}))
    assert [each.size for each in node.kept] == [7]


async def test_a_read_only_folder_takes_the_long_way(node, source, up):
    (source / "sub").chmod(0o555)
    await up()
    write(source, {"sub/b": "TWO"})
    assert (await up())[1] == 2


async def test_killed_at_any_point(node, source, up, tmp_path):
    counter = tmp_path / "countdown"
    for name in ("mv", "tar"):
        script = f"""#!/bin/sh
            read n <{counter}; echo $((n - 1)) >{counter}
            [ "$n" != 0 ] || kill -9 0
            exec {shutil.which(name)} "$@" """
        (write(tmp_path / "bin", {name: script}) / name).chmod(0o755)
    node.runner.prefix += ["env", f"PATH={tmp_path}/bin:{os.environ['PATH']}"]
    for step in range(6):
        write(source, {"sub/b": f"cut {step}"})
        counter.write_text(str(step))
        with contextlib.suppress(RayClusterError):
            await up()
        assert int(counter.read_text()) < 0
        write(source, {"sub/b": f"whole {step}"})
        await up()
        assert contents(node.home / "app") == contents(source) and not node.kept


@pytest.mark.parametrize("name", ["a", "new"], ids=["an edit", "a whole sync"])
async def test_scripts_that_go_along_run_around_the_change_or_prevent_it(node, source, name):
    scanner, seen = Scanner(), node.home / "seen"
    await node.send({"app": await scanner.scan(source)})
    old, found = contents(node.home / "app"), await node.check()
    write(source, {name: "NEW"})
    trees = {"app": await scanner.scan(source)}
    options = {"found": found, "undrifted": ["app"]}
    look = f"grep -qs NEW '{node.home}/app/{name}' && echo new >>'{seen}' || echo old >>'{seen}'\n"
    with pytest.raises(RayClusterError):
        await node.send(trees, first="exit 1\n", last=look, **options)
    assert (contents(node.home / "app"), seen.exists()) == (old, False)
    node.runner.calls = 0
    await node.send(trees, first=look, last=look, **options)
    assert (seen.read_text().split(), node.runner.calls) == (["old", "new"], 1)
