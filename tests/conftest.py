"""Fixtures for every test: a home of its own, racks of SSH hosts, images, and the fake."""

import asyncio
import os
import shutil
import subprocess

import pytest

from raycluster_sdk import Cluster, FakeProvider
from tests.support.clock import Clock, VirtualClock
from tests.support.images import Images
from tests.support.needs import require
from tests.support.rack import Rack

_PERSONAL = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_", "SSH_AUTH_SOCK", "DOCKER_CONFIG")

_NEEDS = {
    "_rack": ("sshd",),
    "_docker_rack": ("sshd", "docker"),
    "images": ("docker",),
    "docker_socket": ("docker",),
    "podman": ("docker",),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Fixtures bring their markers. A test that needs Ray, or makes its own rack, says so."""
    for item in items:
        for marker in {each for name in item.fixturenames for each in _NEEDS.get(name, ())}:
            item.add_marker(marker)


@pytest.fixture(scope="session", autouse=True)
def _away_from_home(tmp_path_factory):
    """What `home` does, for fixtures that outlive one test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        for name in list(os.environ):
            if name.startswith(_PERSONAL):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty HOME, so that no test reads or changes the real ~/.ssh, ~/.docker or ~/.ray."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def _rack():
    with Rack(4) as rack:
        yield rack


@pytest.fixture(scope="session")
def _docker_rack():
    with Rack(3, docker=True) as rack:
        yield rack


@pytest.fixture
def rack(_rack):
    """Four new hosts."""
    with _rack.lent():
        yield _rack


@pytest.fixture
def docker_rack(_docker_rack):
    """Three new hosts, each with its own engine that holds `docker_rack.images`."""
    with _docker_rack.lent():
        yield _docker_rack


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """The test images, on this machine's engine."""
    require(shutil.which("docker"), "the docker command is missing")
    engine = subprocess.run(["docker", "version"], capture_output=True)
    require(engine.returncode == 0, "no Docker engine answers")
    images = Images(tmp_path_factory.mktemp("images"))
    try:
        images.build_standard()
        yield images
    finally:
        images.remove()


@pytest.fixture
async def virtual_time():
    """Time passes only while the loop is idle, and then at once. Not for real hosts."""
    return VirtualClock(asyncio.get_running_loop())


@pytest.fixture
async def clock():
    """Real time, which `clock.skip(seconds)` moves forward."""
    return Clock(asyncio.get_running_loop())


@pytest.fixture
def fake():
    return FakeProvider()


@pytest.fixture
async def connect(fake):
    """Makes clients that share the fake's nodes and nothing else."""
    made = []

    def connect(config, **options):
        made.append(Cluster(config, provider=fake, **options))
        return made[-1]

    yield connect
    for cluster in made:
        await cluster.close()


@pytest.fixture
def running(connect, fake):
    """Brings a cluster up, and returns a new client of it."""

    async def running(config, **options):
        await connect(config).up()
        fake.calls.clear()
        return connect(config, **options)

    return running
