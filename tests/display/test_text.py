"""The plain forms, against literal lines."""

import pytest

from raycluster_sdk import (
    ApplyResult,
    ClusterStatus,
    CommandError,
    JobStatus,
    Plan,
    UnreachableError,
)
from raycluster_sdk.display.text import duration, job_text
from raycluster_sdk.model.plan import Conflict
from raycluster_sdk.model.ray_api import JobInfo, Work
from tests.display.samples import action, node, workers


def lines(shown):
    return str(shown).split("\n")


def test_a_plan_gives_each_action_with_its_reasons():
    actions = (
        action("hook", "head", ("on_ready", None, "echo hi"), steps=["on_ready"]),
        action("sync", "a", ("file_mounts[~/src]", "content 1", "content 2")),
        action("restart", "b", ("env", "A=1", "")),
        action("replace", "c", ("image", "ray:1", "ray:2")),
        action("replace", "d", ("image", "ray:1", "ray:2")),
        action("create", "e", ("node", None, "gpu")),
        action("remove", "f", ("node", "worker", None)),
    )
    assert lines(Plan(cluster="demo", actions=actions)) == [
        "Plan for cluster demo",
        "  . hook     head",
        "      on_ready: (none) -> echo hi",
        "      runs hooks: on_ready",
        "  . sync     a",
        "      file_mounts[~/src]: content 1 -> content 2",
        "  ~ restart  b",
        '      env: A=1 -> ""',
        "  ! replace  c, d",
        "      image: ray:1 -> ray:2",
        "  + create   e (gpu)",
        "  - remove   f (worker)",
        "1 to run hooks on, 1 to sync, 1 to restart, 2 to replace, 1 to create, 1 to remove.",
    ]


def test_a_plan_ends_with_what_to_know_before_applying():
    job = Work("job", "j1", "train", "head")
    plan = Plan(
        cluster="demo",
        actions=(action("restart", "head"),),
        loses_state=True,
        at_risk=(job,),
        killed_jobs=(job,),
        conflicts=(Conflict("a", "another Ray runs there", True), Conflict("b", "no port", False)),
        unreachable=(("c", "cannot reach c: refused"), ("d", "no engine")),
        idle=("e", "f"),
    )
    assert lines(plan)[2:] == [
        "The head starts afresh: all jobs, actors and objects end.",
        "At risk: job j1 (train) on head",
        "Running jobs would be killed, so this needs force=True, or a wait with"
        " up(wait_for_idle=seconds).",
        "Conflict on a: another Ray runs there (force=True goes ahead)",
        "Conflict on b: no port",
        "Unknown: cannot reach c: refused",
        "Unknown: d: no engine",
        "Left idle: e, f",
        "1 to restart.",
    ]


def test_an_empty_plan_claims_no_more_than_it_saw():
    assert lines(Plan(cluster="demo")) == ["No changes to cluster demo."]
    assert lines(Plan(cluster="demo", unreachable=(("a", "cannot reach a: refused"),))) == [
        "Unknown: cannot reach a: refused",
        "No changes to cluster demo, as far as it could be reached.",
    ]


def test_a_large_plan_counts_what_it_leaves_out():
    names = workers(500)
    plan = Plan(
        cluster="demo",
        actions=tuple(action("restart", name) for name in names),
        conflicts=tuple(Conflict(name, "taken", False) for name in names),
        unreachable=tuple((name, "down") for name in names),
    )
    shown = lines(plan)
    assert shown[1] == f"  ~ restart  {', '.join(names[:10])} and 490 more"
    assert shown[12] == "Conflicts: 490 more"
    assert shown[23:] == ["Unknown: 490 more", "500 to restart."]


def test_long_values_show_where_they_differ():
    change = ("setup_commands", "x" * 400 + "==1", "x" * 400 + "==2")
    shown = lines(Plan(cluster="demo", actions=(action("reinit", "a", change),)))
    assert shown[2] == f"      setup_commands: ...{'x' * 28}==1 -> ...{'x' * 28}==2"


def test_a_result_gives_what_was_done_and_what_was_not():
    plan = Plan(cluster="demo", actions=tuple(action("create", name) for name in "abcd"))
    result = ApplyResult(
        plan=plan,
        succeeded=("a", "b"),
        failed={
            "c": CommandError("c", "setup", "pip install x", 1, "Collecting x\nNo such package"),
            "d": UnreachableError("d", "refused"),
        },
        interrupted=(Work("actor", "a1", "", "b"),),
        seconds=75,
    )
    assert lines(result) == [
        "Applied to cluster demo in 1 min 15 s",
        "  + create   a, b",
        "Went on without c: setup failed with exit status 1: pip install x | No such package",
        "Went on without d: cannot reach d: refused",
        "Interrupted: actor a1 on b",
    ]
    assert lines(ApplyResult(plan=Plan(cluster="demo"))) == ["No changes to cluster demo."]


def test_a_status_is_a_table_without_empty_columns():
    resources = {"CPU": 4, "memory": 2**33, "object_store_memory": 2**30, "CPU_group_ab": 1}
    nodes = (
        node("head", role="head", address="10.0.0.1", resources=resources, used={"CPU": 0.5}),
        node("a", group="gpu", resources={"memory": 2**33}, used={"memory": 2**31}),
        node("b", "unreachable", detail="refused"),
        node("c", "stopped", wanted=False),
    )
    assert lines(ClusterStatus(cluster="demo", nodes=nodes, dashboard_url="http://h:1")) == [
        "Cluster demo: not ready (2 of 3 nodes up)",
        "  node  role    state               address   in use",
        "  head  head    ready               10.0.0.1  0.5/4 CPU",
        "  a     gpu     ready                         2/8 GiB memory",
        "  b     worker  unreachable                                   refused",
        "  c     worker  stopped, to remove",
        "Dashboard: http://h:1",
    ]


def test_a_large_status_folds_alike_nodes_and_keeps_the_odd_ones():
    nodes = [node(name, resources={"CPU": 4096}, used={"CPU": 1}) for name in workers(500)]
    nodes += [node(name, "unreachable", detail=f"{name} is down") for name in "abcd"]
    nodes += [node(name, "stopped") for name in "ef"]
    assert lines(ClusterStatus(cluster="demo", nodes=tuple(nodes)))[1:] == [
        "  node                   role    state        in use",
        "  worker-0 and 499 more  worker  ready        500/2048000 CPU",
        "  a and 3 more           worker  unreachable                   a is down (and others)",
        "  e                      worker  stopped",
        "  f                      worker  stopped",
    ]


def test_a_job_gives_its_message_only_if_it_failed():
    job = {"id": "j1", "entrypoint": "python t.py", "message": "Traceback\nBoom"}
    assert lines(job_text(JobInfo(status=JobStatus.RUNNING, **job))) == [
        "Job j1: RUNNING",
        "  python t.py",
    ]
    assert lines(job_text(JobInfo(status=JobStatus.FAILED, exit_code=2, **job))) == [
        "Job j1: FAILED, exit code 2",
        "  python t.py",
        "  | Traceback",
        "  | Boom",
    ]


def test_control_characters_are_spelled_out():
    plan = Plan(cluster="demo", actions=(action("reinit", "a", ("setup", None, "a\nb\x1b[2Jé")),))
    assert lines(plan)[2] == r"      setup: (none) -> a\nb\x1b[2Jé"


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0, "0.0 s"), (59.9, "59.9 s"), (59.99, "1 min 0 s"), (61, "1 min 1 s")]
)
def test_durations(seconds, shown):
    assert duration(seconds) == shown
