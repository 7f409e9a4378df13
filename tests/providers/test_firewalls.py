"""Real Ray behind real packet filters."""

import json
import shlex
import shutil
import sys

import pytest

import raycluster_sdk
from raycluster_sdk import ApplyError, Cluster
from tests.support.clusters import changed, node_ids
from tests.support.real import STOCK_COMMANDS, leftovers, raylets

pytestmark = [pytest.mark.ray, pytest.mark.sshd]

# Runs a task on every node, and moves an object from each that is too large to go in a reply.
_EVERYWHERE = """
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init()
make = ray.remote(lambda: bytes(2**20))
nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
made = [make.options(scheduling_strategy=On(node, False)).remote() for node in nodes]
print("fetched", len(ray.get(made, timeout=120)))
"""
WORK = f"python -c {shlex.quote(_EVERYWHERE)}"
_CALLER = """
import json, sys
from raycluster_sdk import ClusterConfig, blocking
with blocking.Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1]))) as cluster:
    cluster.up()
    print(*(node.address for node in cluster.status().nodes))
    print(cluster.run(sys.argv[2]).stdout)
"""


async def test_one_rule_covers_a_cluster_on_its_own_interface_with_two_nodes_on_a_machine(rack):
    head, other, *_ = rack
    for host, numbers in ((head, (1, 3)), (other, (2,))):
        host.run("ip link add ib0 link eth0 up type macvlan mode bridge", "root")
        for number in numbers:
            host.run(f"ip address add 198.18.0.{number}/24 dev ib0", "root")
        host.firewall(6379, "20000:20099")
    config = rack.config(
        0,
        (1, {"host": head.ipv6, "ray_ip": "198.18.0.3"}),
        ray={"port_range": "20000-20099", "interface": "ib0"},
        activate="export SEEN=$RAY_NODE_IP/$RAY_NODE_INTERFACE",
    )
    async with Cluster(config) as cluster:
        await cluster.up()
        assert (await cluster.run("echo $SEEN", node=other.ip)).stdout == "198.18.0.2/ib0\n"
        nodes = (await cluster.status()).nodes
        assert [node.address for node in nodes] == [f"198.18.0.{n}" for n in (1, 2, 3)]
        job = await cluster.submit(WORK)
        assert (await job.wait()).ok
        assert "fetched 3" in await job.logs()
        for host, least in ((head, 17), (other, 6)):
            assert len(host.listening()) >= least
            assert host.listening() <= {6379, *range(20000, 20100)}
        report = await cluster.check()
        assert report.ok, str(report)
        assert "could not be checked" not in str(report)

        before = await node_ids(cluster)
        other.firewall("20000:20099", verdict="REJECT")
        with pytest.raises(ApplyError, match=f"cannot connect to the worker {other.ip}"):
            await cluster.up(changed(config, ray={"port_range": "21000-21099"}))
        assert await node_ids(cluster) == before
        await cluster.down()
    assert [leftovers(host) for host in rack] == [[]] * 4


@pytest.mark.slow
async def test_rays_documented_ports_suffice_and_workers_that_are_cut_off_fail(rack):
    head, good, closed, unrouted = rack
    head.firewall(6379, "10002:19999")
    good.firewall("10002:19999")
    closed.firewall(6379)
    unrouted.run(f"ip route add unreachable {head.ip}", "root")
    async with Cluster(rack.config(0, (1, 2, 3))) as cluster:
        with pytest.raises(ApplyError) as raised:
            await cluster.up()
        failed = {name: str(error) for name, error in raised.value.failed.items()}
        assert set(failed) == {closed.ip, unrouted.ip}
        assert (
            f"the head {head.ip} cannot connect to the worker {closed.ip} on" in failed[closed.ip]
        )
        assert "19999 (raylet)" in failed[closed.ip]
        assert f"head {head.ip} on port 6379 (GCS): no route to host" in failed[unrouted.ip]
        assert (closed.processes(), unrouted.processes()) == ({}, {})
        assert "fetched 2" in (await cluster.run(WORK)).stdout


@pytest.mark.slow
async def test_the_users_own_start_commands_are_checked_on_the_ports_that_ray_took(rack):
    head, worker, cut_off, _ = rack
    head.firewall(6379)
    cut_off.run(f"iptables -A OUTPUT -d {head.ip} -j DROP", "root")
    async with Cluster(rack.config(0, (1, 2), **STOCK_COMMANDS)) as cluster:
        with pytest.raises(ApplyError) as raised:
            await cluster.up()
        failed = {name: str(error) for name, error in raised.value.failed.items()}
        assert f"the worker {worker.ip} cannot connect to the head {head.ip}" in failed[worker.ip]
        assert any(f"{port} (raylet)" in failed[worker.ip] for port in head.listening())
        assert "port 6379 (GCS): no answer" in failed[cut_off.ip]
        assert (raylets(worker), cut_off.processes()) == ([], {})


@pytest.mark.slow
def test_the_caller_is_the_head_and_its_name_resolves_to_loopback(rack):
    head, worker, *_ = rack
    head.run(f"sed -i 's/^{head.ip} /127.0.1.1 /' /etc/hosts", "root")
    shutil.copy(rack.key, head.path("~/key"))
    head.run(f"chown {rack.user} /home/{rack.user}/key", "root")
    shutil.copytree(raycluster_sdk.__path__[0], head.path("~/raycluster_sdk"))
    config = rack.config_dict(head.name, (worker.name,), auth={"ssh_private_key": "~/key"})
    said = head.run(shlex.join([sys.executable, "-c", _CALLER, json.dumps(config), WORK]))
    assert said.startswith(f"{head.ip} {worker.ip}\n")
    assert "fetched 2" in said
