"""Slow cases on one real head: a huge log, a requirements file, a wrong token, a frozen GCS."""

import asyncio
import re
import resource
import time
import types
import zipfile

import pytest

from raycluster_sdk import Cluster, RayApiError
from tests.support.rack import Rack

pytestmark = [pytest.mark.ray, pytest.mark.sshd, pytest.mark.slow]

LINES = 2_000_000
FLOOD = f"seq -f '%099.0f' {LINES}; sleep 5"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    async def up():
        async with Cluster(config) as cluster:
            await cluster.up()

    with Rack(1) as rack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        config = rack.config(0, ())
        asyncio.run(up())
        yield types.SimpleNamespace(host=rack[0], config=config)


@pytest.fixture
async def cluster(site):
    async with Cluster(site.config) as cluster:
        yield cluster


def peaks(host):
    """The most memory that the caller, and each process of the head, has had. In MiB."""
    listed = host.run("grep VmHWM /proc/[0-9]*/status", check=False)
    found = {pid: int(size) / 1024 for pid, size in re.findall(r"/(\d+)/status\D*(\d+)", listed)}
    return {"caller": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, **found}


async def test_a_log_of_200_mb_is_followed_in_flat_memory(cluster, site):
    warm_up = await cluster.submit("echo; sleep 2")
    assert [line async for line in warm_up.follow()]
    before, began = peaks(site.host), time.monotonic()
    job, count = await cluster.submit(FLOOD), 0
    async for line in job.follow():
        if line[0] == "0":
            count += 1
            assert int(line) == count
    followed = time.monotonic()
    assert (count, int((await job.logs(tail=3)).split()[0])) == (LINES, LINES - 2)
    print(f"follow {followed - began:.1f} s, tail {time.monotonic() - followed:.2f} s")
    growth = {key: peak - before[key] for key, peak in peaks(site.host).items() if key in before}
    print("growth in MiB:", {key: round(size) for key, size in growth.items() if size > 1})
    assert max(growth.values()) < 60


async def test_a_requirements_file_of_the_caller_is_installed(cluster, tmp_path):
    (tmp_path / "code").mkdir()
    with zipfile.ZipFile(tmp_path / "code/built-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("built.py", "")
        archive.writestr("built-1.0.dist-info/METADATA", "Name: built\nVersion: 1.0\n")
        archive.writestr("built-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr("built-1.0.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text(
        "--no-index\n--find-links ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}\nbuilt\n"
    )
    job = await cluster.submit(
        "python -c 'import built'",
        working_dir=tmp_path / "code",
        runtime_env={"pip": str(tmp_path / "requirements.txt")},
    )
    result = await job.wait(200)
    assert result.ok, result.message


async def test_a_refused_token(cluster, site):
    (file,) = site.host.run("find ~/.local -name token").split()
    site.host.run(f"cp {file} ~/token; echo wrong >{file}")
    try:
        began = time.monotonic()
        with pytest.raises(RayApiError, match="refused the cluster's token"):
            await cluster.jobs()
        print(f"refused after {time.monotonic() - began:.1f} s")
    finally:
        site.host.run(f"cat ~/token >{file}")


async def test_a_frozen_gcs(cluster, site):
    (gcs,) = (pid for pid, line in site.host.processes().items() if "gcs/gcs_server " in line)
    site.host.run(f"kill -STOP {gcs}")
    try:
        began = time.monotonic()
        status, plan = await asyncio.gather(cluster.status(), cluster.plan())
        print(f"status and plan took {time.monotonic() - began:.1f} s\n{status}\n{plan}")
    finally:
        site.host.run(f"kill -CONT {gcs}")
    assert not status.ready
    assert "timed out" in str(status)
