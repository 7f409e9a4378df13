"""What a plan says of the files that a mount adds, sets aside and deletes."""

import shutil

import attrs
import pytest

from raycluster_sdk import Cluster, FakeProvider, Plan
from raycluster_sdk.events import Notice
from raycluster_sdk.files.scan import Scanner
from tests.files.helpers import contents, write
from tests.support.clusters import changed, counted, hosts, kinds, reasons
from tests.support.drivers import altering, intercept


def said(plan, node):
    """The part of each mount's reason that names its files."""
    mounts = [each for each in reasons(plan, node) if each.startswith("file_mounts[")]
    return [each.partition(" -> ")[2].partition(": ")[2] for each in mounts]


def losses(deletions):
    return [(each.node, each.kind, each.target, each.detail) for each in deletions]


@pytest.fixture
def config(source):
    return hosts("a", file_mounts={"~/app": str(source)})


@pytest.mark.parametrize("make", [hosts, counted])
async def test_a_first_create_counts_the_files(connect, source, make):
    plan = await connect(make(file_mounts={"~/app": str(write(source, {"z": ""}))})).plan()
    for action in plan.actions:
        assert said(plan, action.node) == ["4 added (a, sub/b, sub/deep/c, ...)"]
    assert plan.deletions == ()


async def test_a_plan_holds_no_digest_from_which_to_guess_a_file(running, config, source):
    cluster = await running(config)
    before = await Scanner().scan(source)
    after = await Scanner().scan(write(source, {"a": "hunter2"}))
    plan = await cluster.plan()
    assert said(plan, "a") == ["1 changed (a)"]
    assert [x.digest for x in (before, after) if x.digest[:8] in f"{plan}{plan.to_json()}"] == []


async def test_an_emptied_source_says_what_it_deletes(running, config, source):
    cluster = await running(config)
    shutil.rmtree(source)
    source.mkdir()
    plan = await cluster.plan()
    assert reasons(plan, "a")[0].endswith("the source: 3 deleted (a, sub/b, sub/deep/c)")
    expected = [(node, "files", "~/app", "3 files (a, sub/b, sub/deep/c)") for node in "ha"]
    assert losses(plan.deletions) == expected
    assert losses((await cluster.apply(Plan.from_json(plan.to_json()))).deleted) == expected
    assert not await cluster.plan()


async def test_a_new_mount_names_what_it_overwrites_and_leaves_it(
    running, config, source, tmp_path
):
    cluster = await running(hosts("a"))
    await cluster.upload(write(tmp_path / "own", {"a": "the host's", "sub/b": "two"}), "~/app")
    plan = await cluster.plan(config)
    assert said(plan, "h") == ["1 added (sub/deep/c), 1 of the node's own set aside (a)"]
    assert (losses(plan.kept), plan.deletions) == ([("h", "files", "~/app", "1 file (a)")], ())
    await cluster.apply(plan)

    plan = await cluster.plan(hosts("a"))
    assert said(plan, "h") == ["1 deleted (sub/deep/c), 2 left on the node (a, sub/b)"]
    await cluster.apply(plan)
    await cluster.download("~/app", tmp_path / "back")
    assert contents(tmp_path / "back") == {"a": "one", "sub/": "", "sub/b": "two"}


async def test_what_jobs_wrote_since_the_plan_is_kept_too(running, config, tmp_path):
    events = []
    cluster = await running(config, on_event=events.append)
    await cluster.upload(write(tmp_path / "first", {"a": "results"}), "~/app")
    plan = Plan.from_json((await cluster.plan()).to_json())
    for shown in (str(plan), plan._repr_html_()):
        assert "Keeps files from ~/app on h: 1 file (a)" in shown
    await cluster.upload(write(tmp_path / "second", {"sub/b": "more"}), "~/app")
    result = await cluster.apply(plan)
    (kept,) = result.kept
    assert (kept.node, kept.target, kept.size, result.deleted) == ("h", "~/app", 11, ())
    assert kept.location in str(result) and kept.location in result._repr_html_()
    assert [each.message for each in events if isinstance(each, Notice)] == [f"kept {kept}"]
    await cluster.download(kept.location, tmp_path / "back")
    assert contents(tmp_path / "back") == {"a": "results", "sub/": "", "sub/b": "more"}

    assert [each.size for each in (await cluster.down()).kept] == [11]
    assert [each.kind for each in (await cluster.down(volumes=True)).deleted] == ["kept"]
    assert (await cluster.down(volumes=True)).deleted == ()


async def test_making_a_secret_file_private_restarts_nothing(running):
    def config(secret):
        files = {".": {"text": "hunter2", "secret": secret}}
        return hosts("", file_mounts={"~/key": {"files": files}}, setup_commands=["make"])

    plan = await (await running(config(False))).plan(config(True))
    assert kinds(plan) == {"h": "sync"}
    assert "secret files that others can read" in str(plan)


async def test_only_nodes_to_sync_are_looked_at_twice(running, fake, config, tmp_path):
    def looks():
        return sorted(call.node for call in fake.calls if call.step == "observe")

    cluster = await running(config)
    assert not await cluster.plan()
    assert looks() == ["a", "h"]
    await cluster.upload(write(tmp_path / "own", {"a": "edited"}), "~/app", node="a")
    fake.calls.clear()
    assert kinds(await cluster.plan()) == {"a": "sync"}
    assert looks() == ["a", "a", "h"]


async def test_a_reinit_for_an_edit_hints_at_sync(running, config, source):
    cluster = await running(changed(config, setup_commands=["make"]))
    write(source, {"a": "edited", "odd\nname": ""})
    hint = "set on_change: sync to copy edits without a restart"
    assert said(await cluster.plan(), "a") == [f"1 added ('odd\\nname'), 1 changed (a); {hint}"]


async def test_files_that_cannot_be_seen_count_as_there(running, fake, source):
    cluster = await running(counted(1, file_mounts={"~/app": str(source)}))
    fake.crash("worker-0")
    (source / "a").unlink()
    plan = await cluster.plan()
    assert said(plan, "worker-0") == ["the node's files could not be compared"]
    for named in (plan.deletions, plan.kept):
        assert "worker-0" in {each.node for each in named if each.kind == "files"}


async def test_an_empty_source_overwrites_nothing_even_unseen(running, fake):
    cluster = await running(counted(1, file_mounts={"/scratch": {"files": {}}}))
    fake.crash("worker-0")
    plan = await cluster.plan(replace=["worker-0"])
    assert (kinds(plan), plan.deletions + plan.kept) == ({"worker-0": "replace"}, ())


async def test_up_has_touched_files_recorded_and_plan_does_not(config):
    def touched_on_a(node, state):
        found = (state.mounts or {}).items()
        touched = {key: attrs.evolve(each, touched=node.name == "a") for key, each in found}
        return attrs.evolve(state, mounts=touched)

    async def renew(method, node):
        renewed.append(node.name)

    fake, renewed = intercept(altering(FakeProvider(), touched_on_a), renew_stamps=renew), []
    async with Cluster(config, provider=fake) as cluster:
        await cluster.up()
        renewed.clear()
        assert not await cluster.plan()
        assert renewed == []
        assert not (await cluster.up()).plan
        assert renewed == ["a"]
