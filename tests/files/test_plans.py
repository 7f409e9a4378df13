"""What a plan says of the files that a mount adds, overwrites and deletes."""

import shutil

import attrs
import pytest

from raycluster_sdk import Cluster, FakeProvider, Plan, StalePlanError
from raycluster_sdk.model.steps import Step
from tests.files.helpers import contents, write
from tests.support.clusters import changed, counted, hosts, kinds, reasons, steps


def said(plan, node):
    """The part of each mount's reason that follows its digest."""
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


async def test_an_emptied_source_says_what_it_deletes(running, config, source):
    cluster = await running(config)
    shutil.rmtree(source)
    source.mkdir()
    plan = await cluster.plan()
    assert reasons(plan, "a")[0].endswith("content e3b0c442: 3 deleted (a, sub/b, sub/deep/c)")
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
    assert said(plan, "h") == ["1 added (sub/deep/c), 1 of the node's own overwritten (a)"]
    assert losses(plan.deletions) == [("h", "overwritten", "~/app", "1 file (a)")]
    await cluster.apply(plan)

    plan = await cluster.plan(hosts("a"))
    assert said(plan, "h") == ["1 deleted (sub/deep/c), 2 left on the node (a, sub/b)"]
    await cluster.apply(plan)
    await cluster.download("~/app", tmp_path / "back")
    assert contents(tmp_path / "back") == {"a": "one", "sub/": "", "sub/b": "two"}


async def test_a_saved_plan_does_not_overwrite_more_than_it_named(running, config, tmp_path):
    cluster = await running(config)
    await cluster.upload(write(tmp_path / "first", {"a": "results"}), "~/app")
    plan = await cluster.plan()
    assert losses(plan.deletions) == [("h", "overwritten", "~/app", "1 file (a)")]
    await cluster.upload(write(tmp_path / "second", {"sub/b": "more results"}), "~/app")
    with pytest.raises(StalePlanError, match="sub/b"):
        await cluster.apply(plan)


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
    assert {each.kind for each in plan.deletions if each.node == "worker-0"} == {
        "files",
        "overwritten",
    }


async def test_an_empty_source_overwrites_nothing_even_unseen(running, fake):
    cluster = await running(counted(1, file_mounts={"/scratch": {"files": {}}}))
    fake.crash("worker-0")
    plan = await cluster.plan(replace=["worker-0"])
    assert (kinds(plan), plan.deletions) == ({"worker-0": "replace"}, ())


async def test_up_has_touched_files_recorded_and_plan_does_not(config):
    class Touched(FakeProvider):
        async def observe(self, spec, *, thorough):
            state = await super().observe(spec, thorough=thorough)
            found = (state.mounts or {}).items()
            touched = {key: attrs.evolve(each, touched=spec.name == "a") for key, each in found}
            return attrs.evolve(state, mounts=touched)

    fake = Touched()
    async with Cluster(config, provider=fake) as cluster:
        await cluster.up()
        fake.calls.clear()
        assert not await cluster.plan()
        assert steps(fake) == []
        assert not (await cluster.up()).plan
        assert steps(fake) == [f"a {Step.REFRESH}"]
