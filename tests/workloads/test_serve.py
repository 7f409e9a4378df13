"""`serve` on real Ray, under load."""

import asyncio
import sys

import aiohttp
import pytest

from raycluster_sdk import ApplyError, Cluster
from raycluster_sdk.updater.execute.serve import await_applications
from tests.support.clusters import changed, eventually, kinds, node_ids
from tests.support.rack import Rack
from tests.support.real import leftovers, local_docker, on_engine, taken_down
from tests.support.slurm import Slurm
from tests.workloads.load import serving, under_load, write_app

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

NO_CPU_ON_HEAD = {"head_start_params": {"num-cpus": 0}}
SECRET = "hf_abcdefghijklmnop"


async def version_at(url):
    """Or the status of an answer that has none."""
    async with aiohttp.ClientSession() as session, session.get(url) as reply:
        return (await reply.json())["version"] if reply.ok else reply.status


@pytest.mark.sshd
async def test_new_code_reaches_the_replicas_and_bad_code_leaves_the_old(tmp_path):
    write_app(tmp_path, "v1")
    keys = serving(tmp_path, "/mnt/shared/ledger")
    keys["serve"]["config"]["applications"][0]["runtime_env"] = {"env_vars": {"KEY": SECRET}}
    with Rack(3) as rack:
        config, url = rack.config(ray=NO_CPU_ON_HEAD, **keys), f"http://{rack[0].ip}:8000"
        async with Cluster(config, on_event=lambda x: print(x, file=sys.stderr)) as cluster:
            await cluster.up()
            assert await version_at(await cluster.serve_url()) == "v1"
            assert not await cluster.plan()
            before = await node_ids(cluster)

            async with under_load(url, stream_s=30) as load:
                write_app(tmp_path, "v2")
                result = await cluster.up()
                print(result.plan, result, await cluster.status(), sep="\n")
                assert kinds(result.plan)[rack[0].ip] == "deploy"
                assert [await version_at(url) for _ in range(6)] == ["v2"] * 6
            print(load)
            load.check(rack.shared / "ledger")

            async with under_load(url, stream_s=2) as load:
                (tmp_path / "model.py").write_text("import missing_package")
                with pytest.raises(ApplyError, match="No module named 'missing_package'"):
                    await cluster.up()
                write_app(tmp_path, "v3", "import os; raise ValueError('bad ' + os.environ['KEY'])")
                with pytest.raises(ApplyError, match="ValueError: bad <hidden>") as failure:
                    await cluster.up()
                status = await cluster.status()
                print(failure.value, status, sep="\n")
                assert SECRET not in f"{failure.value} {status!r}"
                write_app(tmp_path, "v4")
                await cluster.up()
            print(load)
            load.check(rack.shared / "ledger")
            assert {version for version, _ in load.versions} == {"v2", "v4"}
            assert await node_ids(cluster) == before

            async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/echo") as ws:
                await ws.send_str("hello")
                assert await ws.receive_str() == "hello"

            keys["serve"]["config"]["applications"][0]["deployments"][0]["num_replicas"] = 3
            with pytest.raises(ApplyError, match="need 3 CPU, and the cluster has 2"):
                await cluster.up(changed(config, serve=keys["serve"]))
            await cluster.down()
        assert [leftovers(host) for host in rack] == [[]] * 3


async def test_one_replica_outlives_bad_code_and_the_door_a_container(docker_rack, tmp_path):
    write_app(tmp_path, "v1")
    images, host = docker_rack.images, docker_rack[0]
    docker = {"image": images.nonroot, "run_options": images.run_options}
    keys = serving(tmp_path, "/tmp/ledger", 1, ray_actor_options={"num_cpus": 0.5})
    config = docker_rack.config(0, (), docker=docker, **keys)

    def doors():
        return {pid for pid, line in host.processes().items() if "door.cfg" in line}

    async with Cluster(config) as cluster:
        await cluster.up()
        url, before = await cluster.serve_url(), doors()
        assert await version_at(url) == "v1"
        # There is room for a second replica, so the only one stays until that runs.
        write_app(tmp_path, "v2", "raise ValueError('bad')")
        with pytest.raises(ApplyError, match="ValueError: bad"):
            await cluster.up()
        assert await version_at(url) == "v1"
        write_app(tmp_path, "v3")
        code = (tmp_path / "model.py").read_text()
        (tmp_path / "model.py").write_text(code.replace("Model", "Renamed"))
        del keys["serve"]["config"]["applications"][0]["deployments"]
        config = changed(config, serve=keys["serve"])
        await cluster.up(config)
        assert await version_at(url) == "v3"
        await cluster.up(changed(config, docker={"image": images.v2}), force=True)
        assert await version_at(url) == "v3"
        assert doors() == before != set()
        await cluster.down()
    assert doors() == set()


async def test_a_supervised_container_brings_its_applications_back(images, tmp_path):
    write_app(tmp_path, "v1")
    keys = serving(tmp_path, "/tmp/ledger", 1)
    config = on_engine(images, "serve", 0, supervise={"restart": True}, **keys)
    listing = f"ps -a --format '{{{{.Names}}}}' --filter name={config.cluster_name}"
    async with taken_down(config) as cluster:
        await cluster.up()
        url = await cluster.serve_url()
        assert await version_at(url) == "v1"
        assert not await cluster.plan()
        names = local_docker(listing).split()
        assert len(names) == 2
        await asyncio.to_thread(local_docker, f"restart -t 0 {' '.join(names)}")

        async def is_back():
            try:
                return await version_at(url) == "v1"
            except aiohttp.ClientError:
                return False

        await eventually(is_back, 180)
    assert local_docker(listing) == ""


@pytest.mark.sshd
async def test_the_door_of_a_slurm_job_outlives_the_caller(tmp_path):
    write_app(tmp_path, "v1")
    keys = serving(tmp_path, "/tmp/ledger", 1)
    del keys["serve"]["host"]
    with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
        config = slurm.config(0, {"mem": "3G"}, **keys)
        async with Cluster(config) as cluster:
            await cluster.up()
        async with Cluster(config) as cluster:
            assert await version_at(await cluster.serve_url()) == "v1"
            assert not await cluster.plan()

            api = await cluster._handle.api()
            for percent, replicas in ((0, 0), (None, 1)):
                await api.set_capacity(percent)
                (model,) = await await_applications(api, ["model"], 100, print)
                assert [(x.running, x.wanted, x.full) for x in model.deployments] == [
                    (replicas, replicas, 1)
                ]
            await cluster.down()
        assert [x for host in rack for x in leftovers(host) if "haproxy" in x] == []
        assert not slurm.run("ls -d ~/.local/state 2>/dev/null; :")
