"""The proof of `shared_storage` on real hosts and engines."""

import asyncio
import os
import shlex

import pytest

from raycluster_sdk import ApplyError, Cluster, ClusterConfig
from tests.support.clusters import changed, eventually
from tests.support.host_disk import SHARED, UID
from tests.support.rack import SMALL_NODE
from tests.support.real import on_engine, taken_down

ODD = "it's a:b,c $(touch x) *"
WRITE = 'echo >"$RAY_SHARED_STORAGE/$RAY_NODE_IP"'


async def findings(config):
    async with Cluster(config) as cluster:
        report = await cluster.check()
    return [each for each in report.findings if each.subject == "storage"]


async def test_check_tells_a_shared_folder_from_others_and_leaves_nothing(rack):
    good = await findings(rack.config(shared_storage=f"{SHARED}/{ODD}/ray"))
    assert [(each.ok, each.checked) for each in good] == [(True, True)] * 3
    assert list(rack.shared.iterdir()) == []

    # The first worker's folder is its own, and the second may not write in the shared one.
    rack[1].run(f"umount {SHARED}", "root")
    rack[2].run(f"mount -o remount,bind,ro {SHARED}", "root")
    head, own, closed = await findings(rack.config(shared_storage=SHARED))
    assert (head.ok, own.ok, closed.ok) == (True, False, False)
    assert f"is not the folder that {rack[0].ip} has" in own.message
    assert f"Read-only file system, for uid {UID}" in closed.message
    assert list(rack.shared.iterdir()) == []


@pytest.mark.slow
async def test_a_file_that_a_cache_hides_for_a_while_is_found(rack):
    """The worker's `stat` calls its folder NFS, and the mark appears there after 15 s."""
    stat = '#!/bin/sh\n[ "$1" = -f ] && exec echo nfs\nexec /usr/bin/stat "$@"\n'
    path = "/usr/local/bin/stat"
    rack[1].run(f"printf %s {shlex.quote(stat)} >{path}; chmod +x {path}", "root")
    rack[1].run(f"mkdir /mnt/late; mount --bind {SHARED} /mnt/late; umount {SHARED}", "root")

    async def reveal():
        await eventually(lambda: list(rack.shared.iterdir()))
        await asyncio.sleep(15)
        rack[1].run(f"mount --bind /mnt/late {SHARED}", "root")

    found, _ = await asyncio.gather(findings(rack.config(0, (1,), shared_storage=SHARED)), reveal())
    assert [(each.ok, each.checked) for each in found] == [(True, True)] * 2


@pytest.mark.slow
async def test_a_containers_user_is_the_one_that_counts(docker_rack):
    rack, images = docker_rack, docker_rack.images
    docker = {"image": images.nonroot, "run_options": images.run_options}
    config = rack.config(0, (1,), docker=docker, shared_storage=SHARED)
    head, _ = await findings(config)
    assert "its container cannot write" in head.message
    assert "Permission denied, for uid 1000" in head.message
    async with Cluster(config) as cluster:
        with pytest.raises(ApplyError, match="its container cannot write"):
            await cluster.up()
        await cluster.down()
    assert rack.shared.stat().st_uid == UID

    # A folder that does not exist yet is made for that user.
    found = await findings(changed(config, shared_storage=f"{SHARED}/{ODD}"))
    assert [(each.ok, each.checked) for each in found] == [(True, True)] * 2
    # The user's own mount stays as it is.
    own = [*images.run_options, f"-v {SHARED}:/data", f"--user {UID}"]
    found = await findings(changed(config, docker={"run_options": own}, shared_storage="/data/a"))
    assert [(each.ok, each.checked) for each in found] == [(True, True)] * 2
    assert list(rack.shared.iterdir()) == []


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["docker", "local"])
async def test_any_local_folder_serves_this_machines_nodes(kind, request, tmp_path):
    folder = tmp_path / ODD
    keys = {"shared_storage": folder, "hooks": {"post_start": [WRITE]}}
    if kind == "docker":
        images = request.getfixturevalue("images")
        config = on_engine(images, "storage", docker={"image": images.nonroot}, **keys)
    else:
        small = {"head_start_params": SMALL_NODE, "worker_start_params": SMALL_NODE}
        config = ClusterConfig.local("storage", 1, ray=small, **keys)
    async with taken_down(config) as cluster:
        await cluster.up()
        job = await cluster.submit('echo result >"$RAY_SHARED_STORAGE/job"')
        assert (await job.wait()).ok
        wrote = {"job", *(node.address for node in (await cluster.status()).nodes)}
        assert set(os.listdir(folder)) == wrote
        found = await findings(config)
        assert [(each.ok, each.checked) for each in found] == [(True, True)] * 2
        await cluster.down(volumes=True)
    assert set(os.listdir(folder)) == wrote
