import secrets
import subprocess
import sys

import pytest

from raycluster_sdk import ClusterConfig, DockerProvider, FakeProvider, LocalProvider
from raycluster_sdk.config.hosts import logins
from raycluster_sdk.extending import ProcessRunner
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.ssh.pool import SshPool
from raycluster_sdk.testing import check_provider, check_runner, script_fake
from tests.support.rack import SMALL_NODE

SMALL = {"head_start_params": SMALL_NODE, "worker_start_params": SMALL_NODE}


def assert_passed(report, skipped=()):
    report.raise_for_failures()
    assert [each.name for each in report.results if each.skipped] == list(skipped)


def new_name():
    return f"raycluster-test-{secrets.token_hex(4)}"


async def test_process_runner():
    assert_passed(await check_runner(ProcessRunner(), python=sys.executable))


async def test_ssh_runner(rack):
    config, pool = rack.config(workers=()), SshPool()
    try:
        assert_passed(await check_runner(pool.runner(logins(config)[0], config.auth)))
    finally:
        await pool.close()


async def test_container_runner(images):
    name, engine = new_name(), await Engine.from_client(None)
    mounts = " ".join(images.run_options)
    start = f"docker run -d --name {name} --network none {mounts} {images.v1} sleep infinity"
    try:
        subprocess.run(start, shell=True, check=True, capture_output=True)
        assert_passed(await check_runner(ContainerRunner(engine, name, name)))
    finally:
        await engine.close()
        subprocess.run(["docker", "rm", "-f", name], capture_output=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"provider": {"type": "fake", "head_ip": "a", "worker_ips": ["b"]}},
        {"provider": {"type": "fake"}, "min_workers": 1, "docker": {"image": "app:1"}},
        {"provider": {"type": "fake"}, "worker_groups": {"gpu": {"min_workers": 1}}},
    ],
)
async def test_fake_provider(keys):
    fake = FakeProvider()
    script_fake(fake)
    report = await check_provider(fake, ClusterConfig.from_dict(keys), simulated=True)
    assert_passed(report, skipped=["forwarding"])


@pytest.mark.ray
@pytest.mark.slow
async def test_local_provider(home):
    config = ClusterConfig.local(new_name(), workers=1, ray=SMALL)
    assert_passed(await check_provider(LocalProvider(), config))
    assert not list(home.glob(".raycluster-kit-*"))


@pytest.mark.ray
async def test_docker_provider(images):
    keys = {
        "cluster_name": new_name(),
        "provider": {"type": "docker", "internal_network": True},
        "docker": {"image": images.v1, "run_options": images.run_options, "pull_before_run": False},
        "min_workers": 1,
        "ray": SMALL,
    }
    assert_passed(await check_provider(DockerProvider(), ClusterConfig.from_dict(keys)))
