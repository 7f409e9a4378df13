"""Cases that the real cluster in tests/matrix does not make."""

import itertools

import pytest
from aiohttp import web

JOB = "01000000"
TASK = "c8ef45ccd0112571" + "f" * 24 + JOB
RESULT, PUT = TASK + "01000000", "00" + TASK[2:] + "02e1f505"


def reference(object_id, size=2**20, **other):
    row = {"ip": "ip-a", "pid": 7, "type": "DRIVER", "task_status": "FINISHED"}
    kind = {"reference_type": "LOCAL_REFERENCE"}
    return {**row, **kind, "object_id": object_id, "object_size": size, **other}


def actor(name, namespace, **other):
    row = {"actor_id": name, "name": name, "ray_namespace": namespace, "class_name": "C"}
    return {**row, "state": "ALIVE", "job_id": JOB, "node_id": "a", "pid": 7, **other}


def task(**other):
    row = {"task_id": TASK, "job_id": JOB, "type": "NORMAL_TASK", "attempt_number": 0}
    return {**row, "state": "FINISHED", "node_id": "b", **other}


@pytest.fixture(autouse=True)
def _nodes(server):
    totals = {"object_store_memory": 2**30}
    server.tables["nodes"] = [
        {"node_id": n, "node_ip": f"ip-{n}", "resources_total": totals} for n in "ab"
    ]


def reports(server, *used):
    """Ray's successive reports of the bytes in node b's store."""
    times = itertools.count()

    def report(_):
        time = min(next(times), len(used) - 1)
        usage = {"usageByNode": {"b": {"objectStoreMemory": [used[time], 2**30]}}}
        return {"data": {"clusterStatus": {"time": time, "loadMetricsReport": usage}}}

    server.routes["/api/cluster_status"] = report


async def objects(server, node_id=None):
    work = await server.api.work(node_id)
    return {each.node: each.name for each in work if each.kind == "objects"}


async def test_an_idle_cluster_costs_one_round_of_requests(server):
    assert await server.api.work() == []
    assert len(server.asked) == 7
    server.tables["objects"] = [reference(RESULT, reference_type="ACTOR_HANDLE")]
    assert await server.api.work() == []


async def test_a_result_is_where_its_last_attempt_ran(server):
    server.tables["objects"] = [reference(RESULT), reference(RESULT, pid=8, task_status="NIL")]
    server.tables["tasks"] = [task(attempt_number=1), task(node_id="a")]
    assert await objects(server) == {"b": "1 object, 1 MiB"}


async def test_a_result_that_is_still_to_come_is_no_object(server):
    server.tables["objects"] = [reference(RESULT, -1, task_status="PENDING_NODE_ASSIGNMENT")]
    assert await objects(server) == {}


async def test_an_object_also_depends_on_an_idle_worker_that_owns_it(server):
    server.tables["objects"] = [reference(RESULT, 20, type="WORKER")]
    assert await objects(server) == {"a": "1 object, 20 bytes"}


async def test_nodes_that_share_an_address_are_told_apart(server):
    server.tables["nodes"][1]["node_ip"] = "ip-a"
    server.tables["workers"] = [{"ip": "ip-a", "pid": 7, "node_id": "b"}]
    server.tables["objects"] = [reference(PUT, 1000 * 1024)]
    assert await objects(server) == {"b": "1 object, 1000 KiB"}


async def test_for_an_unknown_task_the_next_report_decides(server):
    server.tables["objects"] = [reference(RESULT)]
    reports(server, 0, 2**20)
    assert await objects(server) == {"b": "objects, 1 MiB"}


async def test_without_a_report_every_node_may_hold_it(server):
    server.tables["objects"] = [reference(RESULT)]
    server.routes["/api/cluster_status"] = {"data": {"clusterStatus": None}}
    assert await objects(server) == dict.fromkeys("ab", "objects of unknown size")


@pytest.mark.parametrize("fault", ["partial", "failed"])
async def test_an_incomplete_table_is_made_up_from_the_report(server, fault):
    remarks = {"partial": {"partial_failure_warning": "one node"}}
    server.remarks["objects"] = remarks.get(fault, {})
    if fault == "failed":
        server.routes["/api/v0/objects"] = lambda _: web.Response(status=500)
    reports(server, 2**20, 2**20)
    assert await objects(server) == {"b": "objects, 1 MiB"}


async def test_rays_helpers_and_their_objects_are_marked(server):
    server.tables["actors"] = [
        actor("datasets_stats_actor", "_dataset_stats_actor"),
        actor("_ray_internal_job_actor_a", "SUPERVISOR_ACTOR_RAY_NAMESPACE", pid=8),
        actor("datasets_stats_actor_of_mine", "mine", pid=9),
        actor("cleaner", "any", pid=10, class_name="PlacementGroupCleaner", is_detached=True),
    ]
    server.tables["objects"] = [reference(PUT, type="WORKER")]
    assert [(each.name, each.internal) for each in await server.api.work()] == [
        ("datasets_stats_actor", True),
        ("datasets_stats_actor_of_mine", False),
        ("cleaner", True),
        ("1 object", True),
    ]


async def test_what_serves_controller_holds_is_not_the_users_and_hides_nothing_that_is(server):
    server.tables["actors"] = [
        actor("SERVE_CONTROLLER_ACTOR", "serve", class_name="ServeController")
    ]
    server.routes["/api/serve/applications/"] = lambda _: web.Response(status=503)
    server.tables["objects"] = [reference(PUT, type="WORKER")]
    assert [each.internal for each in await server.api.work() if each.kind == "objects"] == [True]
    server.tables["objects"].append(reference(f"ab{PUT[2:]}", pid=99))
    assert [each.internal for each in await server.api.work() if each.kind == "objects"] == [False]


async def test_a_task_without_a_job_counts_while_its_process_lives(server):
    server.tables["tasks"] = [task(state="RUNNING", name=n, worker_id=n) for n in ("live", "dead")]
    server.tables["workers"] = [{"worker_id": "live"}]
    assert [(each.name, each.job) for each in await server.api.work()] == [("live", JOB)]


async def test_serves_controller_is_listed_when_serve_does_not_answer(server):
    server.tables["actors"] = [
        actor("SERVE_CONTROLLER_ACTOR", "serve", class_name="ServeController")
    ]
    server.routes["/api/serve/applications/"] = lambda _: web.Response(status=503)
    assert [(each.internal, each.deployments) for each in await server.api.work()] == [
        (False, None)
    ]


async def test_a_jobs_name_hides_its_secrets(server):
    job = {"submission_id": "a", "status": "RUNNING", "entrypoint": "login hunter2"}
    server.routes["/api/jobs/"] = [{**job, "runtime_env": {"env_vars": {"TOKEN": "hunter2"}}}]
    assert [each.name for each in await server.api.work()] == ["login <hidden>"]


async def test_detached_actors_are_marked_also_while_they_wait_for_a_node(server):
    server.tables["actors"] = [
        actor("owned", "mine"),
        actor("kept", "mine", is_detached=True),
        actor("queued", "mine", is_detached=True, state="PENDING_CREATION"),
        actor("a job's", "mine", state="PENDING_CREATION"),
        actor("killed", "mine", is_detached=True, state="DEAD"),
    ]
    assert [(each.name, each.detached, each.node) for each in await server.api.work()] == [
        ("owned", False, "a"),
        ("kept", True, "a"),
        ("queued", True, None),
    ]


@pytest.mark.parametrize("names", [[], ["importing"]])
async def test_serve_is_work_only_while_it_has_an_application(server, names):
    server.tables["actors"] = [actor("CONTROLLER", "serve", class_name="ServeController")]
    applications = {name: {"deployments": {}} for name in names}
    server.routes["/api/serve/applications/"] = {"applications": applications}
    (controller,) = await server.api.work()
    assert controller.internal == (not names)
    assert [each.application for each in controller.deployments] == names


async def test_a_long_table_of_objects_is_not_fetched_and_any_node_may_hold_some(server):
    server.tables["objects"] = [reference(RESULT, 20)] * 12_000
    reports(server, 2**20)
    assert await objects(server) == {"a": "objects of unknown size", "b": "objects, 1 MiB"}
    assert [each.assumed for each in await server.api.work()] == [True, False]
    assert server.rows_sent < 10


@pytest.mark.parametrize(("later", "found"), [(0, {}), (2**20, {"b": "objects, 1 MiB"})])
async def test_for_one_node_the_next_report_settles_that(server, monkeypatch, later, found):
    monkeypatch.setattr("raycluster_sdk.ray_http.objects._TASK_LAG_S", 0)
    server.tables["objects"] = [reference(RESULT, 20)] * 12_000
    reports(server, 0, 0, later)
    assert await objects(server, "b") == found


async def test_a_few_results_of_many_tasks_are_found_without_listing_those(server):
    server.tables["objects"] = [reference(RESULT)]
    server.tables["tasks"] = [*[task(task_id="other")] * 12_000, task()]
    assert await objects(server) == {"b": "1 object, 1 MiB"}
    assert server.rows_sent < 10


async def test_the_dead_of_a_long_lived_cluster_hide_no_driver_and_no_actor(server):
    process = {"node_ip_address": "ip-b", "pid": "7"}
    server.routes["/api/jobs/"] = [{"job_id": JOB, "status": "RUNNING", "driver_info": process}]
    driver = {"ip": "ip-b", "pid": 7, "node_id": "b", "is_alive": True}
    server.tables["workers"] = [*[{**driver, "pid": 1, "is_alive": False}] * 10_000, driver]
    server.tables["actors"] = [*[actor("old", "x", state="DEAD")] * 10_000, actor("new", "x")]
    assert [(each.id, each.node) for each in await server.api.work()] == [(JOB, "b"), ("new", "a")]
    assert [each.id for each in await server.api.work("b")] == [JOB]


@pytest.mark.parametrize("kind", ["actor", "task"])
async def test_what_a_truncated_table_leaves_out_counts_as_there(server, kind):
    row = {"actor": actor("x", "x"), "task": task(state="RUNNING", node_id="a")}[kind]
    server.tables[f"{kind}s"] = [row] * 10_000 + [{**row, "node_id": "b"}]
    (work,) = await server.api.work("b")
    assert (str(work), work.internal) == (f"{kind}s that Ray cannot list on b", False)


async def test_serve_from_a_jobs_own_environment_is_read_from_its_actors(server):
    server.routes["/api/serve/applications/"] = lambda _: web.Response(status=501)
    server.tables["actors"] = [
        actor("CONTROLLER", "serve", class_name="ServeController"),
        actor("llm_serve_telemetry", "llm_serve_telemetry", is_detached=True),
        actor("SERVE_REPLICA::app#model#1", "serve"),
        actor("SERVE_REPLICA::app#model#2", "serve", state="PENDING_CREATION", node_id=None),
    ]
    controller, telemetry, _ = await server.api.work()
    (found,) = controller.deployments
    assert (found.application, found.name, found.running, found.target) == ("app", "model", 1, 2)
    assert telemetry.internal
