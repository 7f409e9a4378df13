"""One cluster's life on the installed Ray. `nox -s ray_version` runs it on each supported one.

The tests share that cluster, and run in this order.
"""

import asyncio
import contextlib
import importlib.metadata
import re
import types
import zipfile
from pathlib import Path

import pytest
import pytest_asyncio

from raycluster_sdk import ApplyError, Cluster
from raycluster_sdk.model.facts import takes_token
from raycluster_sdk.model.ray_api import Deployment
from raycluster_sdk.model.state import Node
from raycluster_sdk.providers.local import LocalProvider
from tests.support.clusters import changed, eventually, node_ids
from tests.support.drivers import intercept
from tests.support.rack import Rack
from tests.support.real import leftovers

pytestmark = [
    pytest.mark.ray,
    pytest.mark.sshd,
    pytest.mark.slow,
    pytest.mark.asyncio(loop_scope="module"),
]

MANUAL = (Path(__file__).parents[2] / "docs/hooks-and-jobs.md").read_text()
RAY = importlib.metadata.version("ray")
ON_WORKER = {"worker": 0.01}

APP = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def hello(request):
    return "hello"

app = hello.bind()
"""
APP_YAML = "{proxy_location: HeadOnly, applications: [{name: greeter, import_path: 'app:app'}]}"

# Each step waits for a file, so that the test can look in between.
OBJECTS = """
import os, time, ray

def step(name):
    print(name, flush=True)
    while not os.path.exists(os.path.expanduser(f"~/{name}")):
        time.sleep(0.05)

on_worker = ray.remote(num_cpus=0, resources={"worker": 0.01})
small = on_worker(lambda: 1).remote()
ray.get(small)
step("small")
kept = ray.put(bytes(2**20))
step("put")
kept = on_worker(lambda: bytes(3 * 2**20)).remote()
ray.wait([kept], fetch_local=False)
step("result")
kept = ray.get(on_worker(lambda: [ray.put(bytes(2**20))]).remote())
step("borrowed")

@on_worker
class Keeper:
    async def keep(self):
        self.kept = [ray.put(bytes(30 * 2**20)) for _ in range(4)]

kept, keeper = None, Keeper.remote()
ray.get(keeper.keep.remote())
step("spilled")
ray.get(on_worker(lambda: time.sleep(600)).options(name="nap").remote())
"""

LONG_TASK = """
import os, time, ray

@ray.remote(max_retries=0)
def wait():
    while not os.path.exists(os.path.expanduser("~/finish")):
        time.sleep(0.1)

ray.get(wait.remote())
"""

DRIVER = """
import os, time, ray

ray.init()
print("connected", flush=True)
while not os.path.exists(os.path.expanduser("~/go-on")):
    time.sleep(0.1)
time.sleep(4)
print(ray.get(ray.put("finished")), flush=True)
"""


class Spy(LocalProvider):
    """Keeps the latest `RayApi` that the cluster was given."""

    def __init__(self):
        super().__init__()
        intercept(self, ray_api=self._keep)

    async def _keep(self, method, head: Node):
        self.api = await method()
        return self.api


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(home):
    with Rack(2) as rack:
        config = rack.config(
            0,
            (1,),
            min_workers=0,
            auth_mode="token" if takes_token(RAY) else "disabled",
            idle_timeout_minutes=0.03,
            env={"AUTOSCALER_UPDATE_INTERVAL_S": "1"},
            ray={
                "head_start_params": {"num-cpus": 0},
                "worker_start_params": {"resources": {"worker": 1}},
            },
        )
        provider, heard = Spy(), []
        async with Cluster(config, provider=provider, on_event=heard.append) as cluster:
            await cluster.up()
            await cluster.scale(1)

            async def work(kind):

                found = [each for each in await provider.api.work() if each.kind == kind]
                return [each for each in found if kind == "actor" or not each.internal]

            yield types.SimpleNamespace(
                rack=rack, config=config, cluster=cluster, work=work, heard=heard
            )


async def succeeds(job):
    result = await job.wait(120)
    assert result.ok, result.message
    return await job.logs()


async def test_it_is_ready_and_converged(site):
    status = await site.cluster.status()
    assert (status.ready, status.resources["CPU"]) == (True, 1)
    assert not await site.cluster.plan()


@pytest.mark.parametrize("host", [0, 1], ids=["head", "worker"])
async def test_any_bytes_in_a_log_are_followed_live_and_read(site, host):
    job = await site.cluster.submit(
        "go() { until [ -e ~/$1 ]; do sleep 0.1; done; }; printf '1\\r\\n'; go a;"
        " printf 'caf\\351\\n'; go b; printf '\\303'; sleep 0.5; printf '\\251\\nend\\377'",
        resources=ON_WORKER if host else None,
    )
    lines = []
    async with asyncio.timeout(90):
        async for line in job.follow():
            lines.append(line)
            if name := {"1\n": "a", "caf\ufffd\n": "b"}.get(line):
                site.rack[host].run(f"touch ~/{name}")
    assert [line for line in lines if len(line) < 9] == ["1\n", "caf\ufffd\n", "é\n", "end\ufffd"]
    assert await job.logs() == "".join(lines)
    assert await job.logs(tail=2) == "é\nend\ufffd"


async def test_local_files_of_a_runtime_env_arrive(site, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("folder/__init__.py", "single.py"):
        (tmp_path / name).write_text("N = 1")
    wheel = tmp_path / "built-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("built.py", "N = 1")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: built\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"built-1.0.dist-info/{name}", text)
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr(
            "main.py", "import folder, single, built; print(folder.N + single.N + built.N)"
        )
    job = await site.cluster.submit(
        "python main.py",
        working_dir=tmp_path / "code.zip",
        runtime_env={"py_modules": [tmp_path / "folder", str(tmp_path / "single.py"), wheel]},
    )
    assert "3" in (await succeeds(job)).splitlines()


async def test_a_second_client_hides_a_jobs_secret(site):
    secret = "hunter2$HOME"
    job = await site.cluster.submit('echo "got $MY_TOKEN"; exit 1', env={"MY_TOKEN": secret})
    await job.wait(60)
    async with Cluster(site.config) as other:
        found = await other.job(job.id)
        assert "got <hidden>" in (await found.wait()).message
        assert "hunter2" not in str(found)
        assert f"got {secret}" in await found.logs()


async def test_objects_are_found_where_they_are_at_once(site):
    head, worker = (await node_ids(site.cluster)).values()
    expected = {
        "small\n": [],
        "put\n": [(head, "1 object, 1 MiB")],
        "result\n": [(worker, "1 object, 3 MiB")],
        "borrowed\n": [(worker, "1 object, 1 MiB")],
        "spilled\n": [(worker, "4 objects, 120 MiB")],
    }
    job = await site.cluster.submit(["python", "-c", OBJECTS])
    async with contextlib.aclosing(job.follow()) as lines:
        async for line in lines:
            if line in expected:
                found = [(each.node, each.name) for each in await site.work("objects")]
                assert found == expected.pop(line), line
                if not expected:
                    break
                site.rack[0].run(f"touch ~/{line}")
    assert not expected, await job.logs()
    site.rack[0].run("touch ~/spilled")
    (task,) = await eventually(lambda: site.work("task"))
    (actor,) = await site.work("actor")
    assert (task.name, task.node, task.job) == ("nap", worker, job.id)
    assert (actor.class_name, actor.node, actor.job) == ("Keeper", worker, job.id)
    assert (await job.stop()).status == "STOPPED"

    async def nothing_is_left():
        return not (await site.work("task") or await site.work("objects"))

    await eventually(nothing_is_left, 12)


async def test_the_manuals_submitter(site):
    (submitter,) = re.findall(r"(?m)^    (ray job submit .*)", MANUAL)
    assert "42\n" in await succeeds(await site.cluster.submit("expr 6 '*' 7", submitter=submitter))


async def test_a_driver_that_nobody_submitted_holds_its_worker(site):
    worker, cluster = site.rack[1], site.cluster
    worker.path("~/driver.py").write_text(DRIVER)
    await cluster.run("nohup python driver.py >driver.log 2>&1 &", worker.ip)
    (job,) = await eventually(lambda: site.work("job"))
    await eventually(lambda: "connected" in worker.path("~/driver.log").read_text())
    plan = await cluster.plan(restart=[worker.ip])
    assert [(each.id, each.node) for each in plan.at_risk] == [(job.id, worker.ip)]

    halting = changed(site.config, update={"drain_timeout_s": 1, "on_drain_timeout": "halt"})
    with pytest.raises(ApplyError, match=f"still has job {job.id}"):
        await cluster.up(halting, restart=[worker.ip])
    assert not await cluster.plan()
    worker.run("touch ~/go-on")
    assert not (await cluster.up(site.config, restart=[worker.ip])).interrupted
    assert "finished" in worker.path("~/driver.log").read_text()


async def test_a_drain_lets_a_task_finish(site):
    job = await site.cluster.submit(["python", "-c", LONG_TASK])
    await eventually(lambda: site.work("task"))
    site.heard.clear()
    shrinking = asyncio.create_task(site.cluster.scale(0))
    log = "cat /tmp/ray*/session_latest/logs/raylet.out /tmp/ray*/*/session_latest/logs/raylet.out"
    await eventually(lambda: "drain" in site.rack[1].run(log, check=False).lower())
    site.rack[1].run("touch ~/finish")
    assert not (await shrinking).interrupted
    await succeeds(job)
    assert leftovers(site.rack[1]) == []


async def test_autoscaling_grows_for_a_task_and_shrinks_after_it(site):
    async def has_shrunk():
        return len(await node_ids(site.cluster)) == 1

    async with site.cluster.autoscale(interval=0.3):
        await succeeds(await site.cluster.submit(["python", "-c", LONG_TASK]))
        await eventually(has_shrunk, 90)


async def test_the_manuals_serve_hook_and_both_forms_of_the_address(site, tmp_path):
    (hook,) = re.findall(r"`(serve deploy .*?)`", MANUAL)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text(APP_YAML)
    for name in ("app.py", "app.yaml"):
        await site.cluster.upload(tmp_path / name, f"~/{name}")
    await site.cluster.up(changed(site.config, hooks={"on_ready": [hook]}))

    async def serving():
        actors = {each.class_name: each for each in await site.work("actor")}
        ready = (Deployment(application="greeter", name="hello", running=1, starting=0, target=1),)
        return len(actors) >= 3 and actors["ServeController"].deployments == ready and actors

    actors = await eventually(serving, 90)
    assert {name: (each.application, each.internal) for name, each in actors.items()} == {
        "ServeController": (None, False),
        "ServeReplica:greeter:hello": ("greeter", False),
        "ProxyActor": (None, True),
    }
    assert await site.work("objects") == []
    both = "serve status && serve config --address=http://$RAY_DASHBOARD_ADDRESS"
    job = await site.cluster.submit(both)
    for said in ((await site.cluster.run(both)).stdout, await succeeds(job)):
        assert "RUNNING" in said
        assert "app:app" in said


async def test_a_restart_of_the_head_and_the_end(site):
    before = await node_ids(site.cluster)
    await site.cluster.up(changed(site.config, env={"NEW": "value"}), force=True)
    assert not {*before.values()} & {*(await node_ids(site.cluster)).values()}
    assert "value\n" in await succeeds(await site.cluster.submit("echo $NEW"))
    await site.cluster.down()
    assert [leftovers(host) for host in site.rack] == [[], []]


@pytest.mark.skipif(takes_token(RAY), reason="this Ray takes a token")
@pytest.mark.parametrize("commands", [(), ("ray start --head --port=6390",)])
async def test_a_ray_that_would_ignore_the_token_is_not_started(monkeypatch, tmp_path, commands):
    # A new rack may get the addresses of the last one, with other host keys.
    monkeypatch.setenv("HOME", str(tmp_path))
    with Rack(1) as rack:
        config = rack.config(workers=(), head_start_ray_commands=commands)
        async with Cluster(config) as cluster:
            with pytest.raises(ApplyError, match=r"no token authentication.*auth_mode: disabled"):
                await cluster.up()
            assert not [each for each in rack[0].processes().values() if "gcs_server" in each]
