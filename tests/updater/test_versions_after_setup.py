"""The version check, where setup commands decide which Ray a node runs."""

import importlib.util
from pathlib import Path

import attrs
import pytest

from raycluster_sdk import ApplyError, DisruptionError, VersionMismatchError
from raycluster_sdk.model.record import Versions
from tests.support.clusters import changed, counted, hosts, node_ids, steps
from tests.support.drivers import intercept
from tests.support.real import on_engine, taken_down


def installs_in_a_trial(fake, ray):
    async def perform(method, node, step, *others, **records):
        result = await method(step, *others, **records)
        return Versions(ray, "3.11.0") if step.name == "trial" else result

    intercept(fake, perform=perform)


def upgrades_on_hosts(fake):
    async def versions(method, node, source):
        found = await method(source)
        return attrs.evolve(found, ray="2.62.0") if "setup" in steps(fake, node.name) else found

    intercept(fake, versions=versions)


async def test_an_image_with_another_ray_passes_if_its_setup_puts_that_right(running, fake):
    config = counted(3, setup_commands=["pip install ray==2.61.0"])
    cluster = await running(config)
    fake.publish_image("app:2", ray="2.62.0")
    installs_in_a_trial(fake, "2.61.0")
    fake.fail("worker-0", "stop")
    with pytest.raises(ApplyError, match="worker-0"):
        await cluster.up(changed(config, docker={"worker_image": "app:2"}))
    assert [each for each in steps(fake) if "trial" in each or "stop" in each] == [
        "worker-0 trial",
        "worker-0 stop",
    ]


async def test_a_setup_that_gives_the_head_another_ray_does_not_stop_it(running, fake):
    cluster = await running(hosts())
    before = await node_ids(cluster)
    upgrades_on_hosts(fake)
    with pytest.raises(ApplyError, match=r"(?s)the head was not stopped.*h +2\.62\.0"):
        await cluster.up(hosts(head_setup_commands=["pip install -U ray"]), force=True)
    assert await node_ids(cluster) == before


async def test_nor_does_one_that_is_tried_in_a_throwaway_container(running, fake):
    cluster = await running(counted())
    installs_in_a_trial(fake, "2.62.0")
    new = counted(head_setup_commands=["pip install -U ray"])
    with pytest.raises(ApplyError, match=r"(?s)the head was not stopped.*head +2\.62\.0"):
        await cluster.up(new, replace=["head"])
    assert "head stop" not in steps(fake)


async def test_an_upgrade_by_setup_ends_no_kept_state_unasked(running, fake):
    cluster = await running(hosts(ray={"persist_head": True}))
    fake.place_work("b", "actor")
    upgrades_on_hosts(fake)
    with pytest.raises(DisruptionError, match=r"actor \w+ on b"):
        await cluster.up(changed(cluster.config, setup_commands=["pip install -U ray"]))
    assert steps(fake, "b") == [] and "stop" not in steps(fake, "h")


@pytest.mark.ray
@pytest.mark.slow
async def test_a_real_image_is_judged_by_the_ray_that_its_setup_leaves(images, tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/__init__.py").touch()
    (tmp_path / "ray/_version.py").write_text('version = "2.40.0"')
    older = images.build("older", "ENV PYTHONPATH=/opt/installed:/opt/older")
    real = Path(importlib.util.find_spec("ray").origin).parent
    install = f"mkdir -p /opt/installed && ln -sfn {real} /opt/installed/ray"
    options = [*images.run_options, f"-v {tmp_path}:/opt/older:ro"]
    config = on_engine(images, "versions", docker={"run_options": options}, setup_commands=["true"])
    async with taken_down(config) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        with pytest.raises(VersionMismatchError, match=r"head +2\.40\.0"):
            await cluster.up(changed(config, docker={"head_image": older}), force=True)
        assert await node_ids(cluster) == before
        new = changed(config, docker={"worker_image": older}, worker_setup_commands=[install])
        assert (await cluster.up(new)).succeeded == ("worker-0",)
        assert (await cluster.status()).ready
