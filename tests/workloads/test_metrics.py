"""A real Prometheus on loopback scrapes a real Ray, of whichever version is installed."""

import asyncio
import contextlib
import importlib.metadata
import json
import re
import runpy
import shutil
from pathlib import Path

import aiohttp
import pytest
import yaml

from raycluster_sdk import Cluster
from raycluster_sdk.concurrency import cancel
from raycluster_sdk.model.facts import takes_token
from tests.support.clusters import changed, eventually
from tests.support.containers import free_port, serving
from tests.support.needs import require
from tests.support.real import STOCK_COMMANDS

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "metrics_targets.py"
RAY = importlib.metadata.version("ray")
AUTH = {"auth_mode": "token" if takes_token(RAY) else "disabled"}
# A metric of each kind of target: agents, raylets, the GCS, the autoscaler and the dashboard.
MAIN = (
    *("ray_node_cpu_utilization", "ray_node_mem_used", "ray_node_disk_usage"),
    *("ray_object_store_memory", 'ray_resources{Name="CPU"', "ray_tasks", "ray_actors"),
    *("autoscaler_active_nodes", "ray_component_cpu_percentage"),
)
WORK = """
import time, ray
actor = ray.remote(num_cpus=0)(type("Keeper", (), {})).remote()
ray.get(ray.remote(num_cpus=0)(lambda: time.sleep(600)).remote())
"""


class Prometheus:
    def __init__(self, session):
        self._session = session

    async def query(self, text):
        async with self._session.get("/api/v1/query", params={"query": text}) as reply:
            if reply.status == 503:
                return []
            assert reply.ok, await reply.text()
            return (await reply.json())["data"]["result"]

    async def shows(self, job, wanted):
        """Wait until a job has just these targets: for each node, whether each is up."""
        seen = {}

        async def look():
            seen.clear()
            for row in await self.query(f'up{{job="{job}"}}'):
                seen.setdefault(row["metric"]["ray_io_node"], []).append(row["value"][1] == "1")
            return seen == wanted

        with contextlib.suppress(TimeoutError):
            await eventually(look, 90)
        assert seen == wanted


@contextlib.asynccontextmanager
async def prometheus(folder, *jobs):
    require(shutil.which("prometheus"), "this needs Prometheus")
    quick = [job | {"scrape_interval": "2s"} for job in jobs]
    (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": quick}))
    port = free_port()
    argv = [
        *("prometheus", f"--config.file={folder}/prometheus.yml"),
        *(f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"),
    ]
    with serving(argv, ("127.0.0.1", port)):
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            yield Prometheus(session)


def queries(dashboard, cluster):
    """Those of its panels, for one cluster and all else."""
    panels = [x for panel in dashboard["panels"] for x in (panel, *panel.get("panels", ()))]
    for text in (target["expr"] for panel in panels for target in panel.get("targets", ())):
        text = re.sub(r"\$__\w+", "1m", text.replace("$Cluster", cluster))
        yield re.sub(r"\$[A-Z]\w+", ".*", text)


async def test_targets_stay_true(rack, tmp_path):
    config = rack.config(min_workers=1, max_workers=2, **AUTH)
    head, first, second = (rack[i].ip for i in range(3))
    up = {head: [True] * 3, first: [True]}
    async with Cluster(config) as cluster:
        await cluster.up()
        await cluster.download_dashboards(tmp_path / "grafana")
        await cluster.submit(["python", "-c", WORK])
        (job,) = (await cluster.prometheus_config())["scrape_configs"]
        bare = {"job_name": "bare", "static_configs": job["static_configs"]}
        targets = tmp_path / "targets.json"
        renewed = job | {"job_name": "renewed", "file_sd_configs": [{"files": [str(targets)]}]}
        del renewed["static_configs"]
        keeping = asyncio.create_task(
            runpy.run_path(str(EXAMPLE))["keep_targets"](cluster, targets)
        )

        async with prometheus(tmp_path, job, bare, renewed) as server:
            await server.shows(job["job_name"], up)
            if tuple(map(int, RAY.split(".")[:2])) >= (2, 61):
                await server.shows("bare", {head: [False] * 3, first: [False]})

            dashboard = json.loads(
                (tmp_path / "grafana/default_grafana_dashboard.json").read_text()
            )
            lacking = set(MAIN)

            async def has_data():
                for text in queries(dashboard, config.cluster_name):
                    if any(x in text for x in lacking) and await server.query(text):
                        lacking.difference_update([x for x in lacking if x in text])
                return not lacking

            with contextlib.suppress(TimeoutError):
                await eventually(has_data, 60)
            every = list(queries(dashboard, config.cluster_name))
            filled = [text for text in every if await server.query(text)]
            print(f"Ray {RAY}: {len(filled)} of {len(every)} queries have data")
            assert not lacking

            await cluster.scale(2)
            await server.shows("renewed", up | {second: [True]})

            before = await cluster.prometheus_config()
            await asyncio.to_thread(rack[2].halt)
            assert await cluster.prometheus_config() == before
            await server.shows("renewed", up | {second: [False]})

            await asyncio.to_thread(rack[2].boot)
            await cluster.up(changed(config, env={"RAY_AUTH_SKIP_METRICS": "1"}), force=True)
            assert await cluster.prometheus_config() == before
            await server.shows("renewed", up | {second: [True]})
            await server.shows(job["job_name"], up)
            await server.shows("bare", up)
        await cancel(keeping)
        await cluster.down()


async def test_ports_that_the_users_own_commands_leave_to_ray(rack, tmp_path):
    async with Cluster(rack.config(0, (1,), **STOCK_COMMANDS, **AUTH)) as cluster:
        await cluster.up()
        (job,) = (await cluster.prometheus_config())["scrape_configs"]
        async with prometheus(tmp_path, job) as server:
            await server.shows(job["job_name"], {rack[0].ip: [True] * 3, rack[1].ip: [True]})
        await cluster.download_dashboards(tmp_path)
        assert (tmp_path / "default_grafana_dashboard.json").exists()
        await cluster.down()
