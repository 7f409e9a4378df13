"""A watch and a rollback on real containers, while the caller's files and an image's tag move."""

import asyncio
import shutil

import pytest

from raycluster_sdk import ApplyError, Cluster, Step
from raycluster_sdk.events import StepStarted
from tests.support.clusters import eventually, node_ids
from tests.support.real import local_docker, on_engine, taken_down

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]


async def tags(cluster):
    return [each.stdout.strip() for each in (await cluster.run_all("echo $IMAGE_TAG")).values()]


async def test_nodes_are_mended_with_what_ran_well(images, tmp_path):
    image, source = images.build("moving", "ENV IMAGE_TAG=good"), tmp_path / "app"
    source.mkdir()
    (source / "code.py").write_text("kept")
    keys = {"file_mounts": {"~/app": str(source)}, "update": {"rollback": True, "batch_size": 1}}
    config = on_engine(images, "mends", 2, docker={"worker_image": image}, **keys)
    container = f"raycluster-{config.cluster_name}-worker-1"

    async def mended_after(strike):
        before = (await node_ids(cluster))["worker-1"]
        await asyncio.to_thread(local_docker, f"{strike} {container}")

        async def is_back():
            status = await cluster.status()
            return status.ready and status.nodes[2].node_id != before

        await eventually(is_back, 120)

    async def write_log():
        with (source / "log").open("ab", buffering=0) as log:
            while log.write(b"a line\n"):
                await asyncio.sleep(0.01)

    async with taken_down(config) as cluster:
        await cluster.up()
        images.build("moving", "ENV IMAGE_TAG=newer")

        def cancel_at_the_second(event):
            if isinstance(event, StepStarted) and (event.node, event.step) == (
                "worker-1",
                Step.STOP,
            ):
                rollout.cancel()

        async with Cluster(config, on_event=cancel_at_the_second) as other:
            rollout = asyncio.create_task(other.up())
            await asyncio.wait([rollout])
        assert rollout.cancelled()
        assert (await cluster.run("echo $IMAGE_TAG", "worker-0")).stdout == "newer\n"
        images.build("moving", "ENV IMAGE_TAG=bad", "ENV RAY_START_HOOK=absent.hook")
        with pytest.raises(ApplyError) as raised:
            await cluster.up()
        assert await tags(cluster) == ["v1", "good", "good"], raised.value

        writing = asyncio.create_task(write_log())
        async with cluster.watch(1):
            await mended_after("rm -f")
            assert await tags(cluster) == ["v1", "good", "good"]
            writing.cancel()
            await asyncio.wait([writing])
            shutil.move(source, tmp_path / "away")
            await mended_after("kill")
            assert (await cluster.run("cat ~/app/code.py", "worker-1")).stdout == "kept"
