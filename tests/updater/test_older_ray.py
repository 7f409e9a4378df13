"""A Ray before 2.52 takes no token, so it starts only where the config does without one."""

import pytest

from raycluster_sdk import ApplyError, ConfigError
from tests.support.clusters import counted, node_ids, steps

REFUSAL = r"(?s)Ray 2\.49\.2 has no token authentication.*auth_mode: disabled"


@pytest.fixture(autouse=True)
def _images(fake):
    fake.publish_image("old:1", ray="2.49.2")


async def test_it_is_refused_before_anything_starts(connect, fake):
    cluster = connect(counted(image="old:1"))
    report = await cluster.check()
    assert [(x.node, x.subject) for x in report.findings if not x.ok] == [("head", "token")]
    with pytest.raises((ApplyError, ConfigError), match=REFUSAL):
        await cluster.up(force=True)
    assert not [each for each in steps(fake) if each.endswith("start")]


async def test_a_setup_that_might_have_upgraded_it_leaves_the_refusal_to_the_start(connect, fake):
    cluster = connect(counted(image="old:1", setup_commands=["pip install -r requirements.txt"]))
    with pytest.raises(ApplyError, match=REFUSAL):
        await cluster.up()
    assert steps(fake, "head")[-2:] == ["setup", "start"]
    assert await node_ids(cluster) == {}


async def test_a_running_cluster_is_not_stopped_for_it(running):
    cluster = await running(counted())
    before = await node_ids(cluster)
    with pytest.raises((ApplyError, ConfigError), match=REFUSAL):
        await cluster.up(counted(image="old:1"), force=True)
    assert await node_ids(cluster) == before


async def test_it_runs_without_a_token_and_can_be_taken_down_by_a_config_with_one(running, connect):
    await running(counted(image="old:1", auth_mode="disabled"))
    cluster = connect(counted(image="old:1"))
    before = await node_ids(cluster)
    with pytest.raises(ConfigError, match=REFUSAL):
        await cluster.up()
    assert await node_ids(cluster) == before != {}
    await cluster.down()
    assert await node_ids(cluster) == {}
