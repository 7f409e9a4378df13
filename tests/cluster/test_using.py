"""Hooks, commands, files and jobs, on one real cluster of each kind."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import types
import urllib.request

import pytest

from raycluster_sdk import ApplyError, Cluster, ClusterConfig, CommandError, JobError
from tests.support.clusters import changed, kinds, node_ids
from tests.support.rack import Rack
from tests.support.real import STOCK_COMMANDS, on_engine

pytestmark = [pytest.mark.ray, pytest.mark.sshd, pytest.mark.docker]

NASTY = "a b'\"$HOME ${HOME} `id`\\ é"
SHOW = 'echo "$ACTIVE $MINE $RAY_CLUSTER_NAME $RAY_HEAD_IP $RAY_ADDRESS $RAY_DASHBOARD_ADDRESS"'
KEYS = {
    "env": {"MINE": "mine"},
    "setup_commands": [f"{SHOW} >~/setup"],
    "hooks": {"post_start": ["echo >>~/post_start"], "on_ready": [f"{SHOW} >>~/on_ready"]},
}


SLOW_SITES = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("this machine", "docker")]


@pytest.fixture(scope="module", params=["ssh", "ssh and docker", *SLOW_SITES])
def site(request, tmp_path_factory):
    """The ssh cluster has the launcher's start commands; the others have generated ones."""
    kind, rack = request.param, None
    home = tmp_path_factory.mktemp("home")
    keys = {**KEYS, "activate": "export ACTIVE=active"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("HOME", str(home))
        if kind == "this machine":
            config = ClusterConfig.local("using", 1, **KEYS)
            config = changed(config, activate=f"{config.activate} ACTIVE=active")
        elif kind == "docker":
            config = on_engine(request.getfixturevalue("images"), "using", **keys)
        elif kind == "ssh":
            rack = stack.enter_context(Rack(2))
            config = rack.config(0, (1,), **keys, **STOCK_COMMANDS)
        else:
            rack = stack.enter_context(Rack(2, docker=True))
            docker = {"image": rack.images.nonroot, "run_options": rack.images.run_options}
            config = rack.config(0, (1,), **keys, docker=docker)

        async def call(name):
            async with Cluster(config) as cluster:
                return await getattr(cluster, name)()

        stack.callback(lambda: asyncio.run(call("down")))
        _, worker = kinds(asyncio.run(call("up")).plan)
        yield types.SimpleNamespace(kind=kind, config=config, home=home, rack=rack, worker=worker)


@pytest.fixture
async def cluster(site, home, monkeypatch):
    monkeypatch.setenv("HOME", str(site.home))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    async with Cluster(site.config) as cluster:
        yield cluster


async def output(cluster, command, node="head"):
    return (await cluster.run(command, node)).stdout


async def test_every_command_gets_the_same_environment(cluster, site):
    shown = await output(cluster, SHOW)
    active, mine, name, ip, gcs, dashboard = shown.split()
    assert (active, mine, name) == ("active", "mine", site.config.cluster_name)
    assert gcs.startswith(f"{ip}:")
    assert site.kind != "ssh" or dashboard == "127.0.0.1:8300"
    assert await output(cluster, "cat ~/on_ready") == shown
    assert (await output(cluster, "cat ~/setup", site.worker)).split()[:4] == shown.split()[:4]
    job = await cluster.submit(SHOW)
    assert (await job.wait()).ok
    assert shown in await job.logs()
    everywhere = await cluster.run_all("echo $RAY_ADDRESS")
    assert [result.stdout for result in everywhere.values()] == [f"{gcs}\n"] * 2


async def test_hooks_run_when_they_change_or_failed_and_restart_nothing(cluster, site):
    before, count = await node_ids(cluster), await output(cluster, "cat ~/post_start")
    assert not (await cluster.up()).plan
    with pytest.raises(ApplyError, match="not yet"):
        await cluster.up(changed(site.config, hooks={"on_ready": ["ls ~/go || ! echo not yet"]}))
    assert list(kinds(await cluster.plan()).values()) == ["hook"]
    await cluster.run("touch ~/go; rm ~/on_ready")
    await cluster.up()
    await cluster.up(site.config)
    assert (await node_ids(cluster), await output(cluster, "cat ~/post_start")) == (before, count)


async def test_host_or_container(cluster, site):
    if site.kind != "ssh and docker":
        assert await output(cluster, "echo $ACTIVE") == "active\n"
        return
    ask = "echo $(id -un) $IMAGE_TAG $ACTIVE"
    assert await output(cluster, ask) == "ray nonroot active\n"
    assert (await cluster.run(ask, where="host")).stdout == f"{site.rack.user}\n"


async def test_files_travel_between_nodes(cluster, site, tmp_path):
    (tmp_path / "out/sub").mkdir(parents=True)
    (tmp_path / "out/sub" / NASTY).write_text("weights")
    await cluster.upload(tmp_path / "out", "~/checkpoint", site.worker)
    await cluster.run("echo more >~/checkpoint/sub/added", site.worker)
    await cluster.download("~/checkpoint", tmp_path / "back", site.worker)
    assert {path.name: path.read_text() for path in (tmp_path / "back/sub").iterdir()} == {
        NASTY: "weights",
        "added": "more\n",
    }
    await cluster.download_logs(tmp_path / "logs", site.worker)
    assert (tmp_path / "logs/raylet.out").stat().st_size > 0


async def test_a_job_gets_its_files_and_exact_arguments_and_runs_once(cluster, site, tmp_path):
    (tmp_path / ".gitignore").write_text("*.bin\n")
    (tmp_path / "big.bin").touch()
    (tmp_path / "main.py").write_text(
        "import json, os, sys\n"
        "print(json.dumps([sys.argv[1:], os.environ['TEXT'], sorted(os.listdir())]))\n"
        "sys.exit(3)"
    )
    given = {"working_dir": tmp_path, "env": {"TEXT": NASTY}, "job_id": "run-1"}
    async with Cluster(site.config) as other:
        jobs = await asyncio.gather(
            *(each.submit(["python", "main.py", NASTY], **given) for each in (cluster, other))
        )
    result = await jobs[0].wait()
    assert (result.status, result.exit_code, result.ok) == ("FAILED", 3, False)
    assert "exit code 3" in result.message
    (line,) = (line for line in (await jobs[0].logs()).splitlines() if line.startswith("[["))
    assert json.loads(line) == [[NASTY], NASTY, [".gitignore", "main.py"]]
    assert [job.id for job in await cluster.jobs()].count("run-1") == 1
    with pytest.raises(JobError, match="a different job"):
        await cluster.submit("true", job_id="run-1")


@pytest.mark.parametrize("role", ["head", "worker"])
async def test_following_survives_a_dropped_connection_and_stop_stops(cluster, site, role):
    (node,) = (node for node in (await cluster.status()).nodes if node.role == role)
    job = await cluster.submit(
        f"printf '1\\r2\\r\\n3\\n'; until [ -e ~/{role} ]; do sleep 0.1; done; seq 4 6; sleep 1000",
        resources={f"node:{node.address}": 0.01} if role == "worker" else None,
    )
    lines = []
    async for line in job.follow():
        lines.append(line)
        if line == "3\n":
            if site.rack:
                site.rack[0].drop_ssh()
                await job.status()
            await cluster.run(f"touch ~/{role}", node.name)
        elif line == "6\n":
            assert (await job.stop()).status == "STOPPED"
    assert "".join(lines) == await job.logs()
    assert [line for line in lines if len(line) == 2] == [f"{n}\n" for n in range(1, 7)]


async def test_the_users_own_submitter(cluster):
    submitter = (
        "ray job submit --address=http://$RAY_DASHBOARD_ADDRESS"
        ' --submission-id $RAY_JOB_SUBMISSION_ID -- eval "$RAY_JOB_ENTRYPOINT"'
    )
    job = await cluster.submit("echo $((6 * 7))", submitter=submitter)
    assert (await job.wait()).ok
    assert "\n42\n" in await job.logs()
    with pytest.raises(CommandError, match="submitter failed with exit status 9"):
        await cluster.submit("true", submitter="exit 9")
    with pytest.raises(JobError, match="--submission-id"):
        await cluster.submit("true", submitter="true")


async def test_the_dashboard_and_a_forwarded_port(cluster, site):
    def fetch(url, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, headers=headers)) as reply:
            return json.load(reply)

    url, secret = await cluster.dashboard_url(), f"Bearer {await cluster.auth_token()}"
    assert url.startswith("http://127.0.0.1:")
    # These block the event loop, as a notebook's cell does.
    version = fetch(f"{url}/api/version", Authorization=secret)
    port = int((await output(cluster, "echo ${RAY_DASHBOARD_ADDRESS##*:}")).strip())
    host, port = await cluster.forward(port)
    again = fetch(f"http://{host}:{port}/api/version", Authorization=secret)
    assert again["session_name"] == version["session_name"]


DRIVER = """
import asyncio, json, os, sys
import pytest, ray
from raycluster_sdk import Cluster, ClusterConfig, ConflictError
from raycluster_sdk.cluster.ray_client import _has_token

async def main():
    async with Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1]))) as cluster:
        context, token = await cluster.init_ray(namespace="mine"), await cluster.auth_token()
        assert ray.get(ray.remote(lambda data: data * 2).remote(b"x" * 2**22)) == b"x" * 2**23
        assert ray.get_runtime_context().namespace == "mine"
        assert f"http://{context.dashboard_url}" == await cluster.dashboard_url()
        assert _has_token(token) and token not in os.environ.values()
        assert await cluster.init_ray(namespace="mine") is context
        with pytest.raises(ConflictError, match="ray.shutdown"):
            await cluster.init_ray(namespace="other")
        if sys.argv[2] == "ssh":
            ray.shutdown()
            assert not _has_token(token)
            assert await cluster.init_ray() is not context
            assert ray.get(ray.put(1)) == 1
    assert not (ray.is_initialized() or _has_token(token))

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_driver_on_the_callers_machine(cluster, site):
    if site.kind not in ("ssh", "docker"):
        assert (await cluster.client_address()).startswith("ray://127.0.0.")
        return
    argv = [sys.executable, "-c", DRIVER, json.dumps(site.config.to_dict()), site.kind]
    # Ray is imported with the wrong mode, and without the token.
    options = {"env": {**os.environ, "RAY_AUTH_MODE": "disabled"}, "timeout": 240}
    done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
