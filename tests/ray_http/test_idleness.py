"""A supervisor calls a cluster idle exactly when nothing guards its head."""

import asyncio
import itertools

import pytest
from aiohttp import web

from raycluster_sdk.ray_http.work import HELPER_NAMESPACES
from raycluster_sdk.supervisor.host import Host
from raycluster_sdk.supervisor.rules import Failed
from raycluster_sdk.updater.decide.risk import guarding
from raycluster_sdk.updater.observe.ray import name_work

APPLICATIONS = "/api/serve/applications/"


def job(status, submission_id="mine"):
    row = {"status": status, "job_id": "01", "entrypoint": "work"}
    return {**row, "submission_id": submission_id, "driver_node_id": "a"}


def actor(name, namespace="mine", state="ALIVE", class_name="C", is_detached=True):
    row = {"actor_id": name, "name": name, "ray_namespace": namespace, "class_name": class_name}
    return {**row, "state": state, "is_detached": is_detached, "job_id": "01", "node_id": "a"}


CONTROLLER = actor("SERVE_CONTROLLER_ACTOR", "serve", class_name="ServeController")
PROXY = actor("SERVE_PROXY_ACTOR-a", "serve")
JOBS = [
    [],
    *([job(x)] for x in ("PENDING", "RUNNING", "FAILED", "STOPPED")),
    [job("RUNNING", None)],
]
# Actors, and Serve's applications.
CASES = [
    ([], {}),
    *(([actor("kept", state=x)], {}) for x in ("ALIVE", "RESTARTING", "PENDING_CREATION", "DEAD")),
    ([actor("of a job", is_detached=False)], {}),
    ([actor("_ray_internal_job_actor_mine")], {}),
    ([actor(name, name) for name in HELPER_NAMESPACES], {}),
    ([CONTROLLER, PROXY], {}),
    ([CONTROLLER, PROXY], {"shop": {"deployments": {}}}),
    ([CONTROLLER, actor("SERVE_REPLICA::shop#Model#1", "serve")], None),
    ([CONTROLLER], None),
]


@pytest.fixture
def ask(server):
    server.routes["/api/cluster_status"] = {"data": {"clusterStatus": None}}
    given = {
        "head": "",
        "ports": [],
        "key": "",
        "token": "t",
        "helper_namespaces": HELPER_NAMESPACES,
    }
    port = int(server.http._url.rpartition(":")[2])
    host = Host({**given, "dashboard": ["127.0.0.1", port]})

    async def ask(lost=""):
        return (await asyncio.to_thread(host.work, lost))[0]

    return ask


async def test_it_agrees_with_what_guards_the_head(server, ask):
    verdicts = set()
    for jobs, (actors, applications) in itertools.product(JOBS, CASES):
        server.routes["/api/jobs/"], server.tables["actors"] = jobs, actors
        server.routes[APPLICATIONS] = {"applications": applications}
        if applications is None:
            server.routes[APPLICATIONS] = lambda _: web.Response(status=501)
        guards = bool(guarding(name_work(await server.api.work(), {}, str)))
        assert await ask() == guards, (jobs, actors, applications)
        verdicts.add(guards)
    assert verdicts == {True, False}


@pytest.mark.parametrize("kind", ["resourceDemand", "pgDemand"])
async def test_demand_is_work(server, ask, kind):
    report = {"loadMetricsReport": {kind: [[{"GPU": 1}, 1]]}}
    server.routes["/api/cluster_status"] = {"data": {"clusterStatus": report}}
    assert await ask()


async def test_a_job_on_the_heads_dead_raylet_is_over(server, ask):
    server.routes["/api/jobs/"] = [job("RUNNING")]
    assert (await ask(lost="a"), await ask(lost="b")) == (False, True)


@pytest.mark.parametrize(
    "path", ["/api/jobs/", "/api/v0/actors", APPLICATIONS, "/api/cluster_status"]
)
@pytest.mark.parametrize("reply", [{"status": 500}, {"status": 401}, {"text": "<html>"}])
async def test_a_look_that_fails_is_no_idleness(server, ask, path, reply):
    server.tables["actors"], server.routes[APPLICATIONS] = [CONTROLLER], {"applications": {}}
    server.routes[path] = lambda _: web.Response(**reply)
    with pytest.raises(Failed):
        await ask()
