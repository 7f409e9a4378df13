"""Runners to test, and ways to set up the SSH client's side."""

import importlib
import os
import subprocess

import pytest

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.runners.helper.runner import for_bulk
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.ssh.pool import SshPool
from tests.support.host import wait_until


@pytest.fixture
async def pool():
    pool = SshPool()
    yield pool
    await pool.close()


@pytest.fixture
def helped(rack, pool):
    """`helped(0, port=22, ssh_password="x")` takes a host or an address, and any login setting."""

    def connect(host=0, *, pool=pool, **settings):
        address = rack[host].ip if isinstance(host, int) else host
        login = {"name": address, "user": rack.user, "key": rack.key, "port": None}
        login["jump_host"] = None
        login = {field: settings.pop(field, default) for field, default in login.items()}
        return pool.runner(Login(address=address, **login), AuthConfig(**settings))

    return connect


@pytest.fixture
def connect(helped):
    """The same, without the helper."""
    return lambda *host, **settings: for_bulk(helped(*host, **settings))


@pytest.fixture(
    params=["process", *(pytest.param(way, marks=pytest.mark.sshd) for way in ("ssh", "helper"))]
)
def runner(request, pool):
    if request.param == "process":
        return ProcessRunner()
    return request.getfixturevalue("connect" if request.param == "ssh" else "helped")()


@pytest.fixture
def tune(monkeypatch):
    """Shorten one of the SSH modules' waits."""
    importlib.import_module("raycluster_sdk.runners.ssh.loading")
    return lambda name, value: monkeypatch.setattr(f"raycluster_sdk.runners.{name}", value)


@pytest.fixture
def dot_ssh(home):
    (home / ".ssh").mkdir(mode=0o700)
    return home / ".ssh"


@pytest.fixture
def new_key(tmp_path):
    """Make a key pair, let it into `hosts`, and return the private key's path."""

    def new_key(name, *hosts, passphrase="", kind=("-t", "ed25519")):
        path = tmp_path / name
        argv = ["ssh-keygen", "-q", *kind, "-a", "1", "-N", passphrase, "-f", path]
        subprocess.run(argv, check=True)
        for host in hosts:
            with host.path("~/.ssh/authorized_keys").open("a") as authorized:
                authorized.write(path.with_name(f"{path.name}.pub").read_text())
        return str(path)

    return new_key


@pytest.fixture
def agent(tmp_path_factory, monkeypatch):
    """A real agent, and a function that adds keys to it."""
    path = tmp_path_factory.mktemp("agent") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(path.exists, "the agent")
            monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
            yield lambda *keys: subprocess.run(["ssh-add", "-q", *keys], check=True, env=os.environ)
        finally:
            process.terminate()
