"""A changed setup is proven before it stops the head."""

import pytest

from raycluster_sdk import ApplyError
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, steps


@pytest.fixture(autouse=True)
def typo(fake):
    fake.on_command("*tocrh*", exit_code=1, stderr="no such package")


async def survivors(cluster, config):
    """The nodes whose Ray is the same after a change to `config` has failed."""
    before = await node_ids(cluster)
    with pytest.raises(ApplyError, match="no such package"):
        await cluster.up(config)
    after = await node_ids(cluster)
    return [name for name in before if before[name] == after.get(name)]


async def test_a_mistake_costs_one_idle_worker_and_the_correction_no_other(running, fake):
    cluster = await running(hosts("abc"))
    fake.place_work("a")
    assert await survivors(cluster, hosts("abc", setup_commands=["pip tocrh"])) == ["h", "a", "c"]
    assert steps(fake) == ["b drain", "b stop", "b setup"]
    assert await survivors(cluster, hosts("abc", setup_commands=["pip tocrh2"])) == ["h", "a", "c"]
    assert kinds(await cluster.plan(hosts("abc"))) == {"b": "reinit"}
    fake.calls.clear()
    await cluster.up(hosts("abc", setup_commands=["pip torch"]))
    assert steps(fake)[:2] == ["b stop", "b setup"] and steps(fake).count("b setup") == 1
    assert not await cluster.plan()


async def test_a_new_worker_proves_it_at_no_cost(running):
    cluster = await running(hosts("a"))
    assert await survivors(cluster, hosts("ab", setup_commands=["pip tocrh"])) == ["h", "a"]


async def test_an_edited_mount_that_setup_reads_is_proven_too(running, fake, tmp_path):
    (tmp_path / "needs").write_text("torch")
    config = hosts(file_mounts={"~/app": str(tmp_path)}, setup_commands=["pip -r needs"])
    cluster = await running(config)
    (tmp_path / "needs").write_text("tocrh!")
    fake.on_command("pip -r needs", exit_code=1, stderr="no such package")
    assert await survivors(cluster, config) == ["h", "b"]


async def test_a_workers_command_is_proven_when_something_else_restarts_the_head(running):
    cluster = await running(hosts())
    config = hosts(env={"A": "1"}, worker_setup_commands=["pip tocrh"], update={"min_ready": 0})
    assert await survivors(cluster, config) == ["h", "b"]


async def test_the_heads_own_commands_run_before_it_stops(running, fake):
    cluster = await running(hosts())
    assert await survivors(cluster, hosts(head_setup_commands=["pip tocrh"])) == ["h", "a", "b"]
    fake.calls.clear()
    await cluster.up(hosts(head_setup_commands=["pip torch"]))
    assert steps(fake, "h") == ["setup", "stop", "start"]


async def test_a_heads_new_container_is_tried_out_and_nothing_is_touched(running, fake):
    cluster = await running(counted(0))
    assert await survivors(cluster, counted(0, "app:2", setup_commands=["pip tocrh"])) == ["head"]
    assert steps(fake) == ["head pull", "head trial"]
    assert not await cluster.plan(counted(0))


async def test_a_setup_that_is_only_run_again_needs_no_trial(running):
    config = counted(setup_commands=["make"])
    cluster = await running(config)
    for plan in (
        await cluster.plan(changed(config, docker={"image": "app:2"})),
        await cluster.plan(reinit=["head"]),
    ):
        assert plan and "trial" not in [stage.name for stage in plan.stages]
