"""Clusters whose nodes are processes of this machine."""

import shutil
import sys
from pathlib import Path

import pytest

import raycluster_sdk
from raycluster_sdk import ClusterConfig
from tests.support.clusters import node_ids
from tests.support.real import leftovers, raylets, taken_down

pytestmark = pytest.mark.ray

QUICKSTART = Path(__file__).parents[2] / "docs/examples/quickstart.py"
BY_HAND = (
    "RAY_AUTH_MODE=disabled RAY_USAGE_STATS_ENABLED=0"
    " RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/"
    " ray start --head --num-cpus=0 --object-store-memory=80000000 --include-dashboard=false"
)


def test_the_quickstart_needs_no_root_and_no_activation_and_spares_a_ray_started_by_hand(rack):
    host = rack[0]
    host.run(f"echo {{}} >ray_bootstrap_config.yaml; {BY_HAND}")
    theirs = raylets(host)
    host.path("~/quickstart.py").write_text(QUICKSTART.read_text())
    # An editable install may point at a folder that the host does not have.
    shutil.copytree(raycluster_sdk.__path__[0], host.path("~/raycluster_sdk"))
    said = host.run(f"PATH=/usr/bin:/bin {sys.executable} -W error quickstart.py 2>&1")
    assert sorted(line for line in said.splitlines() if "hello" in line) == [
        f"hello from 127.0.0.{n}" for n in (2, 3, 4)
    ]
    assert "2 to restart.\n" in said
    assert "No changes to cluster quickstart.\n" in said
    assert raylets(host) == theirs
    host.run("ray stop --force; rm ray_bootstrap_config.yaml")
    assert leftovers(host) == []


@pytest.mark.slow
async def test_two_clusters_and_one_without_a_dashboard(home):
    bare = {"head_start_params": {"include-dashboard": False}}
    async with taken_down(ClusterConfig.local("first", ray=bare)) as first:
        await first.up()
        before = await node_ids(first)
        async with taken_down(ClusterConfig.local("second", ray=bare)) as second:
            await second.up()
        assert (home / "ray_bootstrap_config.yaml").exists()
        assert await node_ids(first) == before
        assert not await first.plan()
    assert list(home.iterdir()) == []
