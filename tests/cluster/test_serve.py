"""`serve` on the fake. tests/workloads has it on real Ray, under load."""

import asyncio
import contextlib

import pytest
import yaml

from raycluster_sdk import (
    ApplyError,
    ConfigError,
    ConflictError,
    DisruptionError,
    NotRunningError,
    run_job,
)
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import counted, hosts, kinds, node_ids, reasons, steps

SECRET = "hf_abcdefghijklmnop"


def application(name="api", replicas=2, **keys):
    deployments = [{"name": "Model", "num_replicas": replicas}]
    basics = {"name": name, "import_path": "app:main", "route_prefix": f"/{name}"}
    return {**basics, "deployments": deployments, **keys}


def serve(*applications, **keys):
    return {"config": {"applications": list(applications or [application()]), **keys}}


async def shown(cluster):
    return {x.name: (x.state, x.running, x.wanted) for x in (await cluster.status()).applications}


@pytest.mark.parametrize("make", [hosts, counted])
async def test_up_deploys_and_down_removes_the_door(make, fake, connect):
    cluster = connect(make(serve=serve(), hooks={"on_ready": ["true"]}))
    await cluster.up()
    assert await shown(cluster) == {"api": ("RUNNING", 2, 2)}
    assert "Application api at /api: RUNNING, 2 of 2 replicas" in str(await cluster.status())
    assert await cluster.serve_url() == "http://fake.invalid:8000"
    assert (fake.request("/api/x"), fake.request("/apix")) == ({"a": 200}, {"a": 404})
    assert [x.split()[1] for x in steps(fake)][-2:] == ["serve", "on_ready"]
    assert not await cluster.plan()
    await cluster.down()
    with pytest.raises(NotRunningError):
        fake.request()


async def test_the_plan_names_what_changes_and_shows_no_config(running, fake):
    keyed = application("two", runtime_env={"env_vars": {"KEY": SECRET}}, args={"size": "tiny"})
    cluster = await running(hosts(serve=serve(application("one"), application("two"))))
    before, config = await node_ids(cluster), hosts(serve=serve(keyed, application("new")))
    plan = await cluster.plan(config)
    assert kinds(plan) == {"h": "deploy"}
    assert reasons(plan, "h") == [
        "applications[new]: (none) -> deployed",
        "applications[one]: deployed -> (none)",
        "applications[two]: as it was deployed -> as in the config",
    ]
    assert not any(x in f"{plan.to_json()}{plan}{config!r}" for x in (SECRET, "tiny", "app:main"))
    await cluster.apply(plan)
    assert (set(await shown(cluster)), await node_ids(cluster)) == ({"two", "new"}, before)

    await cluster.up(hosts())
    assert (await shown(cluster), await node_ids(cluster)) == ({}, before)
    with pytest.raises(NotRunningError):
        fake.request()
    with pytest.raises(ConfigError, match="no `serve`"):
        await cluster.serve_url()
    await cluster.up(config)
    assert (fake.request("/new"), await node_ids(cluster)) == ({"a": 200}, before)


async def test_new_code_is_deployed_once_every_node_has_it(running, connect, fake, tmp_path):
    (tmp_path / "app.py").write_text("one")
    config = hosts(serve=serve(), file_mounts={"~/app": str(tmp_path)})
    cluster = await running(config)
    (old,) = (await cluster.status()).applications
    (tmp_path / "app.py").write_text("second")
    fake.fail("b", "files")
    with pytest.raises(ApplyError):
        await cluster.up()
    assert (await cluster.status()).applications == (old,)
    fake.calls.clear()
    await connect(config).up()
    assert steps(fake)[0] == "b files"
    assert (await cluster.status()).applications[0].code != old.code
    assert not await cluster.plan()


async def test_a_failing_replica_fails_up_until_it_is_mended(running, fake):
    cluster = await running(hosts(serve=serve()))
    config = hosts(serve=serve(application(args={"version": 2})))
    fake.on_application("api", error="ValueError: no weights")
    for _ in range(2):
        with pytest.raises(ApplyError, match="application api failed: ValueError: no weights"):
            await cluster.up(config)
    assert fake.request("/api") == {"a": 200}
    assert "DEPLOY_FAILED, 2 of 2 replicas (ValueError: no weights)" in str(await cluster.status())
    fake.on_application("api")
    await cluster.up(config)
    assert await shown(cluster) == {"api": ("RUNNING", 2, 2)}


@pytest.mark.usefixtures("virtual_time")
@pytest.mark.parametrize(
    ("deployment", "said"),
    [
        ({"num_replicas": 13}, "the replicas need 13 CPU, and the cluster has 12"),
        ({"ray_actor_options": {"num_gpus": 1}}, "no node has the 1 CPU, 1 GPU of one replica"),
        ({"num_replicas": 4, "max_replicas_per_node": 1}, r"no further .* 3 of 4 replicas"),
    ],
)
async def test_replicas_without_room_end_the_wait(deployment, said, connect):
    config = hosts(serve=serve(application(deployments=[{"name": "Model", **deployment}])))
    with pytest.raises(ApplyError, match=said):
        await connect(config).up()


@pytest.mark.usefixtures("virtual_time")
async def test_up_waits_for_slow_replicas_and_gives_streams_time(connect, fake):
    fake.on_application("api", load_seconds=400)
    own = {"name": "Own", "graceful_shutdown_timeout_s": 5}
    cluster = connect(hosts(serve=serve(application(deployments=[{"name": "Usual"}, own]))))
    await cluster.up()
    (found,) = (await cluster.status()).applications
    assert [(x.running, x.grace_s) for x in found.deployments] == [(1, 300), (1, 5)]


async def test_a_restart_of_the_head_needs_force_and_brings_them_back(running, fake):
    cluster = await running(hosts(serve=serve()))
    config = hosts(serve=serve(http_options={"request_timeout_s": 5}))
    with pytest.raises(DisruptionError, match="Serve application api"):
        await cluster.up(config)
    await cluster.up(config, force=True)
    assert fake.request("/api") == {"a": 200}
    assert not await cluster.plan()


@pytest.mark.usefixtures("virtual_time")
@pytest.mark.parametrize("supervised", [False, True])
async def test_they_come_back_after_a_reboot(supervised, running, fake):
    cluster = await running(hosts(serve=serve(), supervise={"restart": supervised}))
    async with contextlib.nullcontext() if supervised else cluster.watch():
        fake.crash("head")
        await asyncio.sleep(300)
        assert fake.request("/api") == {"a": 200}
    assert not await cluster.plan()


@pytest.mark.usefixtures("virtual_time")
async def test_a_cluster_that_ends_itself_closes_its_door(running, fake):
    await running(hosts(serve=serve(), supervise={"max_hours": 0.05}))
    assert fake.request("/api") == {"a": 200}
    await asyncio.sleep(300)
    with pytest.raises(NotRunningError):
        fake.request()


async def test_the_port_is_taken_from_nobody_unasked(running, connect, fake):
    cluster = await running(hosts())
    fake.deploy("mine", 1)
    with pytest.raises(DisruptionError, match="Serve application mine"):
        await cluster.up(hosts(serve=serve()))
    await cluster.up(hosts(serve={**serve(), "port": 9000}))
    assert (set(await shown(cluster)), fake.request("/api")) == ({"api", "mine"}, {"a": 200})

    ports = {"port": "auto", "dashboard_port": "auto"}
    other = hosts(cluster_name="other", ray=ports, serve=serve(http_options={"port": 9000}))
    with pytest.raises(ConflictError, match="port 9000 is in use"):
        await connect(other).up()


async def test_nothing_stops_where_the_door_cannot_be_installed(running, fake):
    cluster = await running(hosts())
    fake.fail(step="check_door", error=ConfigError("no HAProxy"))
    with pytest.raises(ConfigError, match="no HAProxy"):
        await cluster.up(hosts(serve=serve(), env={"A": "1"}))
    assert steps(fake) == ["h check_door"]


async def test_the_door_moves_with_the_head(running, fake):
    cluster = await running(hosts(serve=serve()))
    await cluster.up(hosts("hb", "a", serve=serve()), force=True)
    assert fake.request("/api") == {"a": 200}
    await cluster.up(hosts("b", "c", serve=serve()), force=True)
    assert fake.request("/api") == {"a": 200}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_is_the_same_as_a_mapping(encoding, running, tmp_path):
    path = tmp_path / "serve.yaml"
    stock = {"proxy_location": "EveryNode", "http_options": {"host": "0.0.0.0", "port": 8000}}
    text = yaml.safe_dump(serve(**stock)["config"])
    path.write_text(text, encoding=encoding, newline="\r\n")
    cluster = await running(hosts(serve=serve()))
    assert not await cluster.plan(hosts(serve={"config": path}))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "cannot read the file"),
        ("", "expected Serve's config"),
        ("aplications: []", "did you mean 'applications'"),
        ("applications:\n- name: a\n", r"serve.yaml:2.*applications\[0\]: needs an import_path"),
        ("applications: [{import_path: a}, {import_path: b}]", "another application has 'default'"),
        ("applications: []\nproxy_location: Disabled", "the front door needs Serve's proxy"),
        ("applications: []\nhttp_options: {ssl_certfile: a}", "plain HTTP"),
    ],
)
async def test_a_wrong_file_is_refused_before_anything_starts(text, said, connect, fake, tmp_path):
    if text is not None:
        (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(ConfigError, match=said):
        await connect(hosts(serve={"config": tmp_path / "serve.yaml"})).up()
    assert steps(fake) == []


def deployment(**keys):
    return {"deployments": [{"name": "Model", **keys}]}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"deployment": []}, "did you mean 'deployments'"),
        ({"num_replicas": 3}, "belongs in a deployment"),
        ({"import_path": "app"}, "import_path: must name a module and a variable"),
        ({"route_prefix": "api"}, "route_prefix: must be like"),
        ({"route_prefix": "/api/"}, "route_prefix: must be like"),
        (deployment(num_replica=3), r"deployments\[0\].num_replica: .*mean 'num_replicas'"),
        (deployment(num_gpus=1), "belongs in ray_actor_options"),
        (deployment(ray_actor_options={"num_gpu": 1}), "did you mean 'num_gpus'"),
        (deployment(num_replicas=-1), "must be a number of replicas"),
        (deployment(num_replicas="two"), "must be a number of replicas"),
    ],
)
def test_a_slip_in_an_application_is_refused(keys, said):
    with pytest.raises(ConfigError, match=said):
        hosts(serve=serve(application(**keys)))


def test_keys_of_a_newer_serve_are_left_to_it():
    given = application(import_path="a.b", **deployment(num_replicas="auto", warm_pool=2))
    assert hosts(serve=serve(given)).serve.config["applications"][0]["deployments"][0]["warm_pool"]


@pytest.mark.parametrize(("port", "key"), [(6379, "port"), (8265, "dashboard_port")])
def test_the_door_cannot_have_a_port_of_the_head(port, key):
    with pytest.raises(ConfigError, match=rf"serve\.port: is the same as ray\.{key};"):
        hosts(serve={**serve(), "port": port})


@pytest.mark.parametrize("host", ["a b", "0.0.0.0:80", "x\nbind *:1", "::1%$A", "a,b"])
def test_a_host_cannot_become_proxy_config(host):
    with pytest.raises(ConfigError, match=r"serve\.host"):
        hosts(serve={**serve(), "host": host})


@pytest.mark.usefixtures("virtual_time")
async def test_a_watch_is_calm_until_an_application_or_the_door_goes(running, fake):
    config = hosts(serve=serve())
    cluster, layout = await running(config), Layout(config)
    head = fake.driver(Node(layout.spec("h"), NodeState(), Head()))
    async with cluster.watch():
        await asyncio.sleep(120)
        assert "hold" not in [call.step for call in fake.calls]
        await (await head.ray_api()).deploy({"applications": []})
        await asyncio.sleep(300)
        assert fake.request("/api") == {"a": 200}
        await head.door().remove()
        await asyncio.sleep(300)
        assert fake.request("/api") == {"a": 200}


async def test_what_someone_else_deployed_goes_only_with_force(running, fake):
    cluster = await running(hosts())
    api = await fake.driver(Node(Layout(hosts()).spec("h"), NodeState(), Head())).ray_api()
    await api.deploy({"applications": [application("theirs")], "http_options": {"port": 8500}})
    with pytest.raises(ConflictError, match="deletes theirs"):
        await cluster.up(hosts(serve=serve()))
    await cluster.up(hosts(serve=serve()), force=True)
    assert (set(await shown(cluster)), fake.request("/api")) == ({"api"}, {"a": 200})


async def test_the_configs_applications_do_not_keep_the_cluster_of_a_job(fake):
    fake.on_job("python *")
    result = await run_job(hosts(serve=serve()), "python evaluate.py", provider=fake)
    assert (result.ok, result.cleanup_error) == (True, None)
    with pytest.raises(NotRunningError):
        fake.request()


async def test_check_and_status_tell_of_the_door(connect, fake):
    cluster = connect(hosts(serve=serve()))
    assert "applications[api]: (none) -> deployed" in reasons(await cluster.plan(), "h")
    fake.fail(step="check_door", error=ConfigError("no HAProxy"))
    assert [x.message for x in (await cluster.check()).findings if not x.ok] == ["no HAProxy"]
    await cluster.up()
    assert (await cluster.status()).nodes[0].detail == ""
    await fake.driver(Node(Layout(hosts()).spec("h"), NodeState(), Head())).door().remove()
    assert (await cluster.status()).nodes[0].detail == "the front door is not running"
    assert reasons(await cluster.plan(), "h") == ["front_door: not running -> running"]
