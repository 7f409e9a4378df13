"""Signing in to the dashboard, and `init_ray` short of a real cluster."""

import http.client
import os
import subprocess
import sys
import textwrap
from urllib.parse import urlsplit

import pytest

from raycluster_sdk import ConfigError, NotRunningError
from tests.autoscale.leaks import holdings
from tests.support.clusters import counted
from tests.support.drivers import intercept
from tests.support.needs import require

DASHBOARD = "http://127.0.0.1:8265"


@pytest.fixture
async def cluster(running, fake, monkeypatch):
    """Its forwards seem to be on this machine. Nothing connects to them."""

    async def forward(method, node, address, port=0):
        return "127.0.0.1", 8265

    intercept(fake, forward=forward)
    return await running(counted(0))


def visit(link, method="GET"):
    """Blocks the loop, and follows no redirect."""
    connection = http.client.HTTPConnection(urlsplit(link).netloc, timeout=10)
    try:
        connection.request(method, urlsplit(link).path)
        reply = connection.getresponse()
        return reply.status, reply.getheader("Location"), reply.getheader("Set-Cookie")
    finally:
        connection.close()


async def test_a_link_signs_in_once_and_holds_no_token(cluster):
    token, before = await cluster.auth_token(), await holdings()
    link = await cluster.dashboard_url(sign_in=True)
    assert token not in link
    assert await cluster.dashboard_url() == DASHBOARD
    assert visit(link[:-1]) == visit(link, "HEAD") == (403, None, None)
    cookie = f"ray-authentication-token={token}; HttpOnly; Path=/; SameSite=Strict"
    assert visit(link) == (303, DASHBOARD, cookie)
    assert visit(link) == (403, None, None)
    await cluster.close()
    assert await holdings() == before
    assert visit(await cluster.dashboard_url(sign_in=True))[0] == 303


async def test_a_link_expires(cluster, clock):
    # The link is judged on the background loop, whose clock is then that much ahead.
    clock.skip(-121)
    assert visit(await cluster.dashboard_url(sign_in=True)) == (403, None, None)


async def test_another_user_cannot_use_or_spoil_a_link(cluster):
    require(sys.platform == "linux" and os.geteuid() == 0, "being another user needs root")
    link = await cluster.dashboard_url(sign_in=True)
    parts = urlsplit(link)
    get = f"exec 3<>/dev/tcp/127.0.0.1/{parts.port}\n"
    get += f"printf 'GET {parts.path} HTTP/1.0\\r\\n\\r\\n' >&3"
    said = subprocess.check_output(
        ["bash", "-c", f"{get}; cat <&3"], user=65534, cwd="/", text=True
    )
    assert said.endswith("another user of this machine.")
    assert await cluster.auth_token() not in said
    assert visit(link)[0] == 303


async def test_on_the_fake(connect):
    events = []
    cluster = connect(counted(0), on_event=events.append)
    with pytest.raises(NotRunningError):
        await cluster.init_ray()
    await cluster.up()
    with await cluster.init_ray(namespace="mine") as context:
        assert context.ray_version == (await cluster.status()).nodes[0].ray_version
    assert events[-1].message == "init_ray has no Ray to connect to"
    assert await cluster.dashboard_url(sign_in=True) == await cluster.dashboard_url()
    with pytest.raises(ConfigError, match="leave `address` out"):
        await cluster.init_ray(address="auto")


@pytest.mark.ray
def test_what_goes_wrong_is_named():
    code = """
        import os, platform, sys
        from raycluster_sdk import RayClusterError
        from raycluster_sdk.cluster.ray_client import Server, connect
        from raycluster_sdk.model.record import Versions

        def attempt(*versions):
            try:
                connect(Server("demo", "h", "1", "ray://x", "secret", Versions(*versions)), {})
            except RayClusterError as error:
                print(type(error).__name__, error)

        def init(address):
            raise failures.pop(0)

        sys.modules["ray"] = None
        attempt("2.50.0", "3.9.1")
        del sys.modules["ray"]
        import ray
        ray.init = init
        attempt("2.0.0", "3.1.1")
        deaths = [
            "RuntimeError: Starting Ray client server failed. See",
            "psutil.ZombieProcess: PID still exists but it's a zombie (pid=7)",
            "psutil.NoSuchProcess: process no longer exists (pid=7)",
        ]
        failures = [ConnectionAbortedError(each) for each in deaths * 2]
        failures += [ConnectionAbortedError("bad runtime_env"), ConnectionError("late")]
        for _ in range(3):
            attempt(ray.__version__, platform.python_version().rpartition(".")[0] + ".999")
        print("RAY_AUTH_TOKEN" in os.environ)
    """
    argv = [sys.executable, "-c", textwrap.dedent(code)]
    missing, other, flaky, refused, silent, leaked = subprocess.check_output(
        argv, text=True
    ).splitlines()
    assert missing.startswith("ConfigError")
    assert 'pip install "ray[client]==2.50.0"' in missing
    assert other.startswith("VersionMismatchError cluster demo runs Ray 2.0.0 on Python 3.1.1")
    assert all(each in other for each in ("match_caller", "use Python 3.1,", "client]==2.0.0"))
    assert flaky.startswith("UnreachableError cannot reach h: Ray failed 4 times")
    assert "ray_client_server*.err" in flaky
    assert refused == "RayClusterError h: Ray refused the driver: bad runtime_env"
    assert silent.endswith("gave no answer (late)")
    assert leaked == "False"
