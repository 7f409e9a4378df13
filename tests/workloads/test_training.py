"""docs/examples/train.py under real Ray Train, on hosts that share no disk but one folder."""

import asyncio
import re
import shutil
from pathlib import Path

import pytest

from raycluster_sdk import ApplyError, Cluster
from tests.support.clusters import changed, eventually, node_ids
from tests.support.host_disk import SHARED
from tests.support.needs import require
from tests.support.rack import Rack
from tests.support.slurm import Slurm

pytestmark = [pytest.mark.ray, pytest.mark.sshd, pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
NO_CPU_ON_HEAD = {"head_start_params": {"num-cpus": 0}}


class Run:
    """A job of the example."""

    @classmethod
    async def submit(cls, cluster, steps=10**6, workers=2, **env):
        run, command = cls(), ["python", "train.py", "line", str(steps), str(workers)]
        env = {"RAY_DEDUP_LOGS": "0", **env}
        run.job = await cluster.submit(command, working_dir=EXAMPLES, env=env)
        return run

    async def lives(self):
        """For each start of rank 0, the step at which it began and the steps that it saved."""
        # A worker that restarts on a bare host sends its earlier logs again.
        log = "\n".join(dict.fromkeys((await self.job.logs()).splitlines()))
        parts = re.split(r"rank 0 begins at step (\d+)", log)[1:]
        return [
            (int(first), [int(step) for step in re.findall(r"rank 0 saved step (\d+)", rest)])
            for first, rest in zip(parts[::2], parts[1::2], strict=True)
        ]

    async def reaches(self, life, saved=3, seconds=200):
        """Wait until the start of this number has saved some steps, and no later one began."""

        async def is_there():
            await asyncio.sleep(1)
            assert not (await self.job.status()).is_terminal, await self.job.logs()
            lives = await self.lives()
            return len(lives) >= life and len(lives[-1][1]) >= saved and lives

        try:
            lives = await eventually(is_there, seconds)
        except TimeoutError:
            pytest.fail(await self.job.logs(tail=150))
        print("lives:", [(first, steps[-1:]) for first, steps in lives], flush=True)
        assert len(lives) == life, await self.job.logs(tail=300)
        if life > 1:
            # A step is logged a moment before Train's controller has noted it, or not at all.
            assert abs(lives[-1][0] - lives[-2][1][-1]) <= 2
            assert lives[-1][0] > lives[-2][0]
        return lives[-1][1][-1]


async def test_train_resumes_after_a_forced_rollout_and_a_reboot(docker_rack):
    rack, images = docker_rack, docker_rack.images
    docker = {"image": images.v1, "run_options": images.run_options}
    config = rack.config(docker=docker, ray=NO_CPU_ON_HEAD, update={"drain_timeout_s": 5})
    workers = [rack[1].ip, rack[2].ip]
    async with Cluster(config) as cluster:
        await cluster.up()
        unshared = await Run.submit(cluster, RAY_SHARED_STORAGE="/tmp/runs")
        result = await unshared.job.wait(400)
        assert "Set shared_storage" in result.message, await unshared.job.logs(tail=100)

        before = await node_ids(cluster)
        with pytest.raises(ApplyError, match="is not the folder that") as refusal:
            await cluster.up(changed(config, shared_storage="/var/tmp"))
        assert sorted(refusal.value.failed) == workers
        assert await node_ids(cluster) == before

        config = changed(config, shared_storage=f"{SHARED}/ray")
        await cluster.up(config)
        run = await Run.submit(cluster)
        await run.reaches(life=1)

        newer = changed(config, docker={"worker_image": images.v2})
        assert "share a placement group" in str(await cluster.plan(newer))
        with pytest.raises(ApplyError, match="Nothing was killed"):
            await cluster.up(newer)
        so_far = len((await run.lives())[0][1])
        await run.reaches(life=1, saved=so_far + 12)

        result = await cluster.up(newer, force=True)
        print(result)
        assert sorted(result.drain_timeouts) == workers
        await run.reaches(life=2)

        await asyncio.to_thread(rack[2].reboot)
        await cluster.up()
        await run.reaches(life=3)

        await run.job.stop()
        last = (await run.lives())[-1][1][-1]
        again = await Run.submit(cluster, last + 4)
        assert (await again.job.wait(200)).ok, await again.job.logs()
        assert abs((await again.lives())[0][0] - last) <= 2
        await cluster.down(volumes=True)
    assert len(list(rack.shared.glob("ray/line/checkpoint*/[01].npz"))) >= 6


async def test_train_resumes_after_slurms_time_limit():
    with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
        config = slurm.config(
            0,
            {"mem": "3G"},
            head={"sbatch": {"nodelist": "host1"}},
            worker_groups={"worker": {"sbatch": {"nodelist": "host2", "time": "2:00"}}},
            ray=NO_CPU_ON_HEAD,
            shared_storage=f"{SHARED}/ray",
        )
        async with Cluster(config) as cluster:
            await cluster.up()
            # The worker's time is not to be spent on waiting for the head and the driver.
            run = await Run.submit(cluster, workers=1)
            await cluster.scale(1)
            await run.reaches(life=1)
            before = slurm.jobs()
            async with cluster.watch(interval=2):
                await eventually(lambda: set(slurm.jobs().values()) - set(before.values()), 200)
                # On a busy machine, the new job could reach its own limit too.
                newest = max(map(int, slurm.jobs().values()))
                slurm.login.run(f"scontrol update JobId={newest} TimeLimit=30", "root")
                await run.reaches(life=2)
            await cluster.down()


async def test_the_recipe_for_hosts_without_a_shared_folder(rack):
    """The commands and the keys are those of docs/training.md."""
    require(shutil.which("minio"), "this needs minio, from conda-forge's minio-server")
    shutil.copy(shutil.which("minio"), rack[0].path("~/minio"))
    rack[0].run(
        "MINIO_ROOT_USER=ray MINIO_ROOT_PASSWORD=only-for-this-test MINIO_UPDATE=off"
        " MINIO_BROWSER=off nohup ./minio server ~/checkpoints"
        f" --address {rack[0].ip}:9000 >minio.log 2>&1 &"
    )
    uri = (
        f"s3://ray/runs?endpoint_override={rack[0].ip}:9000"
        "&scheme=http&region=local&allow_bucket_creation=true"
    )
    env = {
        "AWS_ACCESS_KEY_ID": "ray",
        "AWS_SECRET_ACCESS_KEY": "only-for-this-test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    config = rack.config(
        0, (1,), ray=NO_CPU_ON_HEAD, update={"drain_timeout_s": 1}, shared_storage=uri, env=env
    )
    async with Cluster(config) as cluster:
        await cluster.up()
        run = await Run.submit(cluster, workers=1)
        await run.reaches(life=1)
        await cluster.up(restart=[rack[1].ip], force=True)
        await run.reaches(life=2)
        await cluster.down(volumes=True)
    assert list(rack[0].path("~/checkpoints/ray/runs/line").glob("checkpoint*/0.npz"))
