"""Mounted files that were saved before a sync come back without their source."""

import pytest

from raycluster_sdk.files.keeping import read_kept
from raycluster_sdk.files.saving import restore_script, save_script
from raycluster_sdk.files.scan import Scanner
from tests.files.helpers import contents, write

OLD = {"same": "s", "edited": "old", "gone": "g", "odd\nname": "1", "link": "-> same", "dir/x": "x"}
NEW = {"same": "s", "edited": "new", "added/y": "y", "odd\nname": "2", "link": "-> edited"}


@pytest.fixture
async def synced(node, tmp_path):
    """The node has saved the old files, and has got the new. Returns the old tree."""
    old, new = (write(tmp_path / name, files) for name, files in (("old", OLD), ("new", NEW)))
    await node.sync({"app": old})
    before = node.trees["app"]
    coming = {"app": (await Scanner().scan(new)).facts}
    await node.run("node_folder=$state\n" + save_script(coming))
    await node.sync({"app": new})
    return before


async def restore(node):
    script = "node_folder=$state\n" + restore_script(str(node.kept_dir), "")
    return list(read_kept("node-a", await node.run(script)))


async def test_they_come_back_with_no_drift_and_only_once(node, synced):
    assert await restore(node) == []
    assert contents(node.home / "app") == contents(synced.source)
    state = (await node.check())["app"]
    assert (state.digest, state.drifted) == (synced.digest, ())
    (node.home / "app/edited").write_text("later")
    assert await restore(node) == []
    assert (node.home / "app/edited").read_text() == "later"


async def test_what_a_job_wrote_meanwhile_is_kept(node, synced):
    for name in ("edited", "added/y", "model"):
        (node.home / "app" / name).write_text("a job's")
    (kept,) = await restore(node)
    assert [x.read_text() for x in node.kept_dir.rglob("edited")] == ["a job's"]
    assert "edited" in kept.detail
    found = contents(node.home / "app")
    assert (found["edited"], found["added/y"], found["model"]) == ("old", "a job's", "a job's")
