import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from raycluster_sdk.runners.engine.client import Engine
from tests.support.containers import docker, small_system, unique
from tests.support.needs import require


@pytest.fixture(scope="session")
def docker_socket():
    found = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True)
    require(found and found.returncode == 0, "needs a Docker engine")
    url = docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
    require(url.startswith("unix://"), "needs a Docker engine on this machine")
    return url.removeprefix("unix://")


@pytest.fixture(scope="session")
def small_image(docker_socket):
    name = unique()
    docker("import", "--change", "ENV PATH=/bin", "-", name, input=small_system())
    yield name
    docker("rmi", name)


@pytest.fixture
def start_container(small_image):
    names = []

    def start(*options, network="none", image=small_image):
        names.append(unique())
        command = ("--network", network, *options, image, "sleep", "infinity")
        docker("run", "-d", "--name", names[-1], *command)
        return names[-1]

    yield start
    if names:
        docker("rm", "-f", *names)


@pytest.fixture
async def engine(docker_socket):
    engine = await Engine.from_client(f"unix://{docker_socket}")
    yield engine
    await engine.close()


@pytest.fixture
def home(monkeypatch):
    """A home with no Docker settings, whose path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in list(os.environ):
            if name.startswith(("DOCKER_", "CONTAINER_", "REGISTRY_", "XDG_")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        yield Path(folder)
