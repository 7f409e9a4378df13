"""Rollouts under Ray's own libraries. `nox -s workloads` installs them and runs this."""

import asyncio
import contextlib
import itertools
import time

import aiohttp
import pytest

from raycluster_sdk import Cluster
from tests.support.clusters import changed, eventually, node_ids
from tests.support.rack import Rack

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

LOAD_S, DRAIN_S = 70, 40
NO_CPU_ON_HEAD = {"head_start_params": {"num-cpus": 0}}
SERVE = f"""
import os, time
from ray import serve

@serve.deployment(num_replicas=2)
class Model:
    def __init__(self):
        time.sleep({LOAD_S} if os.environ["IMAGE_TAG"] == "v2" else 0)

    def __call__(self, request):
        return os.environ["IMAGE_TAG"]

serve.start(http_options={{"host": "0.0.0.0"}})
serve.run(Model.bind())
"""
TUNE = """
import os, tempfile, time
from pathlib import Path
from ray import tune

def train(config):
    checkpoint = tune.get_checkpoint()
    first = int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 0
    with open(os.path.expanduser("~/starts"), "a") as file:
        print(first, file=file)
    for step in range(first, 10**6):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            tune.report({"step": step}, checkpoint=tune.Checkpoint.from_directory(folder))
        Path("~/step").expanduser().write_text(str(step))
        if os.path.exists(os.path.expanduser("~/enough")):
            return
        time.sleep(1)

run = tune.RunConfig(failure_config=tune.FailureConfig(max_failures=-1), verbose=0)
assert not tune.Tuner(train, run_config=run).fit().errors
"""
DATA = "import ray; assert ray.data.range(8).map(lambda row: row).count() == 8"


@contextlib.asynccontextmanager
async def traffic(url):
    """Five requests a second. Yields a list that gets each one's time and answer, or error."""
    answers = []

    async def send(session):
        while True:
            try:
                async with session.get(url) as reply:
                    answer = await reply.text() if reply.ok else f"status {reply.status}"
            except (aiohttp.ClientError, TimeoutError) as error:
                answer = repr(error)
            answers.append((time.monotonic(), answer))
            await asyncio.sleep(0.2)

    # A request that waited for a replica to load would time out.
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(LOAD_S / 3)) as session:
        task = asyncio.create_task(send(session))
        try:
            yield answers
        finally:
            task.cancel()
            await asyncio.wait([task])


async def test_no_request_fails_while_every_worker_gets_a_new_image(docker_rack):
    images = docker_rack.images
    config = docker_rack.config(
        docker={"image": images.v1, "run_options": images.run_options},
        ray=NO_CPU_ON_HEAD,
        update={"drain_timeout_s": DRAIN_S},
    )
    async with Cluster(config) as cluster:
        await cluster.up()
        await cluster.run(["python", "-c", SERVE], timeout=300)
        async with traffic(f"http://{docker_rack[0].ip}:8000/") as answers:
            result = await cluster.up(changed(config, docker={"worker_image": images.v2}))
            await asyncio.sleep(2)
        print(result, f"{len(answers)} requests", result.plan, sep="\n")
        print(f"longest gap: {max(b[0] - a[0] for a, b in itertools.pairwise(answers)):.1f} s")
        assert {answer for _, answer in answers} == {"v1", "v2"}
        assert answers[-1][1] == "v2"
        assert "At risk: Serve application default: 2 Model replicas" in str(result.plan)
        assert (result.interrupted, result.drain_timeouts) == ((), ())
        await cluster.down()


@pytest.mark.sshd
async def test_tune_resumes_after_a_restart_and_datas_helpers_hold_no_drain():
    with Rack(2, shared_home=True) as rack:
        config = rack.config(0, (1,), ray=NO_CPU_ON_HEAD, update={"drain_timeout_s": 5})
        worker, home = rack[1].ip, rack[0].path("~")
        async with Cluster(config) as cluster:
            await cluster.up()
            job = await cluster.submit(["python", "-c", TUNE])
            await eventually(lambda: (home / "step").exists(), 180)
            result = await cluster.up(restart=[worker], force=True)
            assert [work.job for work in result.interrupted if work.kind == "actor"] == [job.id]
            await eventually(lambda: len((home / "starts").read_text().split()) > 1, 180)
            (home / "enough").touch()
            assert (await job.wait(120)).ok
            assert int((home / "starts").read_text().split()[1]) > 0

            await cluster.run(["python", "-c", DATA], worker, timeout=180)
            await cluster.submit("sleep 1000")
            patient = changed(config, update={"drain_timeout_s": 600})
            before = await node_ids(cluster)
            async with asyncio.timeout(200):
                result = await cluster.up(patient, restart=[worker])
            print(result)
            assert (result.plan.at_risk, result.interrupted) == ((), ())
            assert (await node_ids(cluster))[worker] != before[worker]
            await cluster.down()
