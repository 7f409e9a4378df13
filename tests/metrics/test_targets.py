"""`prometheus_config` and `download_dashboards` on the fake."""

import json

import pytest

from raycluster_sdk import ClusterConfig, NotRunningError
from tests.support.clusters import changed, counted, hosts


async def scraped(cluster):
    (job,) = (await cluster.prometheus_config())["scrape_configs"]
    return job, {x["labels"]["ray_io_node"]: x["targets"] for x in job["static_configs"]}


async def test_every_node_is_a_target_with_its_labels_and_the_token(running):
    cluster = await running(counted(1, worker_groups={"gpu": {"min_workers": 1}}))
    job, targets = await scraped(cluster)
    head, *workers = (await cluster.status()).nodes
    assert targets["head"][1:] == [f"{head.address}:44217", f"{head.address}:44227"]
    assert [targets[x.name][0].split(":")[0] for x in workers] == [x.address for x in workers]
    assert job["authorization"] == {"type": "Bearer", "credentials": await cluster.auth_token()}
    assert job["static_configs"][1]["labels"] == {
        "ray_io_cluster": "demo",
        "ray_io_node": "gpu-0",
        "ray_io_node_type": "worker",
        "ray_io_group": "gpu",
    }
    assert json.loads(json.dumps(job)) == job


async def test_without_a_token_there_is_no_authorization(running):
    job, _ = await scraped(await running(hosts(auth_mode="disabled")))
    assert "authorization" not in job


@pytest.mark.parametrize("ray", [{}, {"port": "auto"}, {"port_range": "20000-20400"}])
async def test_targets_outlast_deaths_and_restarts(running, fake, ray):
    cluster = await running(hosts(ray=ray))
    before = await cluster.prometheus_config()
    assert len((await scraped(cluster))[1]["h"]) == 3
    fake.crash("a")
    fake.crash("h")
    assert await cluster.prometheus_config() == before
    await cluster.up(changed(cluster.config, env={"A": "new"}))
    assert await cluster.prometheus_config() == before


@pytest.mark.parametrize("silent", ["a", "h"])
async def test_a_host_that_does_not_answer_stays(running, fake, silent):
    cluster = await running(hosts())
    job, before = await scraped(cluster)
    fake.outage(silent)
    later, after = await scraped(cluster)
    ports = [target.split(":")[1] for target in before[silent]]
    assert after == {**before, silent: [f"{silent}:{port}" for port in ports]}
    assert later["authorization"] == job["authorization"]


async def test_workers_come_and_go_on_purpose(running):
    cluster = await running(counted(1, max_workers=3))
    await cluster.scale(3)
    assert list((await scraped(cluster))[1]) == ["head", "worker-0", "worker-1", "worker-2"]
    await cluster.scale(2)
    await cluster.drain("worker-0")
    assert list((await scraped(cluster))[1]) == ["head", "worker-1"]


async def test_dashboards(running, tmp_path):
    await (await running(hosts())).download_dashboards(tmp_path / "new")
    assert [x.name for x in (tmp_path / "new").iterdir()] == ["default_grafana_dashboard.json"]


async def test_a_cluster_that_is_down_says_so(connect, tmp_path):
    cluster = connect(hosts())
    for call in (cluster.prometheus_config(), cluster.download_dashboards(tmp_path)):
        with pytest.raises(NotRunningError, match="call up"):
            await call


async def test_a_node_whose_machine_is_gone_has_a_target_that_leads_nowhere(running, fake):
    keys = {"cluster_name": "demo", "provider": {"type": "slurm"}, "min_workers": 1}
    cluster = await running(ClusterConfig.from_dict(keys))
    fake.preempt("worker-0")
    (target,) = (await scraped(cluster))[1]["worker-0"]
    assert target.startswith("worker-0.invalid:")


async def test_after_a_handover_the_targets_are_the_new_sides(running, fake):
    cluster = await running(hosts(update={"strategy": "handover"}))
    _, before = await scraped(cluster)
    await cluster.up(changed(cluster.config, env={"A": "new"}))
    _, after = await scraped(cluster)
    assert set(after["h"]).isdisjoint(before["h"])
    records = {
        name: state.record for name, state in (await cluster._handle.snapshot()).states.items()
    }
    assert {name: targets[0] for name, targets in after.items()} == {
        name: f"{record.address}:{record.ports['metrics']}" for name, record in records.items()
    }
