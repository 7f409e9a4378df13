"""A cluster that the first release brought up is taken over as it runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from raycluster_sdk import Cluster, NotRunningError
from tests.support.clusters import changed, kinds, node_ids
from tests.support.real import leftovers

pytestmark = [pytest.mark.ray, pytest.mark.slow]

FIRST_RELEASE = "7339f2a"
_UP = """
import json, os, sys, raycluster_sdk
from raycluster_sdk import ClusterConfig, blocking
assert raycluster_sdk.__file__.startswith(os.getcwd())
with blocking.Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1]))) as cluster:
    cluster.up()
    print(json.dumps({node.name: node.node_id for node in cluster.status().nodes}))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    argv = ["git", "archive", FIRST_RELEASE, "raycluster_sdk"]
    archive = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("in_containers", [False, True], ids=["bare", "containers"])
async def test_nothing_restarts_and_down_leaves_nothing(
    docker_rack, release, tmp_path, in_containers
):
    head, worker, _ = rack = docker_rack
    (tmp_path / "main.py").write_text("1")
    mount = {"source": str(tmp_path), "on_change": "sync"}
    keys = {"file_mounts": {"~/app": mount}, "setup_commands": ["true"], "env": {"A": "1"}}
    if in_containers:
        keys["docker"] = {"image": rack.images.v1, "run_options": rack.images.run_options}
    argv = [sys.executable, "-c", _UP, json.dumps(rack.config_dict(0, (1,), **keys))]
    done = subprocess.run(argv, cwd=release, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, config = json.loads(done.stdout), rack.config(0, (1,), **keys)

    async with Cluster(config) as cluster:
        assert not await cluster.plan()
        with pytest.raises(NotRunningError, match="an earlier release"):
            await Cluster.attach(worker.ip, auth=config.auth)
        assert not (await cluster.up()).plan
        async with await Cluster.attach(worker.ip, auth=config.auth) as other:
            assert other.config == config and not await other.plan()
        async with Cluster(changed(config, env={"A": "2"})) as other:
            assert (await other.run("echo $A", worker.ip)).stdout == "1\n"
        assert await node_ids(cluster) == before
        report = await cluster.check()
        assert report.ok, str(report)

        (tmp_path / "main.py").write_text("2")
        assert set(kinds((await cluster.up()).plan).values()) == {"sync"}
        assert (await cluster.run("cat ~/app/main.py", worker.ip)).stdout == "2"

        # Today's start command, beside a head that the release started.
        plan = (await cluster.up(changed(config, worker_setup_commands=["true"]))).plan
        assert kinds(plan) == {worker.ip: "reinit"}
        assert (await node_ids(cluster))[head.ip] == before[head.ip]

        job = await cluster.submit("echo said-so")
        await job.wait()
        await cluster.up(restart=["head"])
        assert (await (await cluster.job(job.id)).wait()).ok
        assert "said-so" in (await job.logs()).splitlines()
        # The edit has set the release's copy of the file aside.
        await cluster.down(volumes=True)
    for host in (head, worker):
        assert (leftovers(host), host.run("docker ps -aq; docker volume ls -q")) == ([], "")
