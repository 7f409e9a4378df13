"""The HTML forms."""

import re

import pytest

from raycluster_sdk import (
    ActionKind,
    ApplyResult,
    Cluster,
    ClusterStatus,
    FakeProvider,
    JobStatus,
    Plan,
    RayClusterError,
    Step,
    events,
)
from raycluster_sdk.display.board import Board
from raycluster_sdk.display.html import job_html, plan_html, result_html, status_html
from raycluster_sdk.display.progress_notebook import board_html
from raycluster_sdk.model.plan import Conflict
from raycluster_sdk.model.ray_api import JobInfo, Work
from raycluster_sdk.model.result import Timing
from tests.display.samples import Page, action, config, node, started, workers

TAGS = {"a", "b", "code", "details", "div", "pre", "span", "summary", "table", "td", "th", "tr"}
ATTRIBUTES = {"class", "href", "rel", "style", "target", "title"}


def a_plan(text, count):
    work = Work("job", text("work id"), text("work name"), text("work node"))
    reasons = (text("field"), text("before"), text("after")), ("node", None, text("group"))
    return plan_html(
        Plan(
            cluster=text("cluster"),
            actions=(action("create", text("node"), *reasons),) * count,
            at_risk=(work,) * count,
            conflicts=(Conflict(text("taken node"), text("conflict"), True),) * count,
            unreachable=((text("lost node"), text("why")),) * count,
            idle=(text("idle"),) * count,
        )
    )


def a_result(text, count):
    names = [f"{text('node')}{index}" for index in range(count)]
    return result_html(
        ApplyResult(
            plan=Plan(cluster=text("cluster"), actions=tuple(action("sync", n) for n in names)),
            succeeded=tuple(names),
            failed={text("failed node"): RayClusterError(text("error"))},
            interrupted=(Work("job", text("work id"), text("work name"), text("work node")),),
            timings=tuple(Timing(name, Step.FILES, 0, 1) for name in names),
        )
    )


def a_status(text, count):
    facts = {key: text(key) for key in ("group", "address", "image", "detail")}
    nodes = (node(text("name"), resources={text("resource"): 1}, **facts),) * count
    url = f"http://{text('url')}"
    return status_html(ClusterStatus(cluster=text("cluster"), nodes=nodes, dashboard_url=url))


def a_job(text, count):
    facts = {key: text(key) for key in ("id", "entrypoint", "message")}
    return job_html(
        JobInfo(status=JobStatus.FAILED, metadata={text("key"): text("value")}, **facts)
    )


def a_board(text, count):
    working, failed = text("node"), text("failed node")
    board = Board(started(working, failed, *workers(count), cluster=text("cluster")).plan)
    board.take(events.StepStarted("", working, Step.SETUP))
    board.take(events.Output("", working, Step.SETUP, text("output")))
    board.take(events.ActionFailed("", failed, ActionKind.CREATE, text("error")))
    board.take(events.Notice("", text("noticed node"), text("notice")))
    return board_html(board)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("form", [a_plan, a_result, a_status, a_job, a_board])
def test_every_field_stays_text(form, count):
    fields = set()

    def text(field):
        fields.add(field)
        return f"<i x='1'>\" y=\"&amp;{field}\x1b\u202e\udcff"

    markup = form(text, count)
    page = Page(markup)
    assert fields
    for field in fields:
        assert f"<i x='1'>\" y=\"&amp;{field}\\x1b\\u202e\\udcff" in page.text
    assert {tag for tag, _ in page.tags} <= TAGS
    assert {name for _, given in page.tags for name in given} <= ATTRIBUTES
    assert markup.replace("\n", "").isprintable()
    assert "mathjax_ignore" in page.tags[0][1]["class"]


@pytest.mark.parametrize("form", [a_plan, a_result, a_status, a_job, a_board])
def test_colours_leave_the_theme_its_say(form):
    styles = ";".join(given.get("style", "") for _, given in Page(form(str, 30)).tags)
    assert set(re.findall(r"(?<!-)color:([^;]+)", styles)) == {"inherit"}
    for shade in re.findall(r"background-color:([^;]+)", styles):
        assert re.fullmatch(r"transparent|rgba\(\d+,\d+,\d+,0\.\d+\)", shade)


def test_actions_have_a_word_a_sign_and_a_colour():
    page = Page(plan_html(Plan(cluster="x", actions=tuple(action(k, "a") for k in ActionKind))))
    assert [row[0] for row in page.rows] == [
        ". hook",
        ". sync",
        ". service",
        ". deploy",
        "~ restart",
        "~ reinit",
        "! replace",
        "+ create",
        "- remove",
        "- stop",
    ]
    badges = [given["style"] for _, given in page.tags if "radius" in given.get("style", "")]
    assert len(set(badges[:8])) == 6
    assert (badges[2], badges[3], badges[8]) == (badges[1], badges[1], badges[6])


def test_reasons_are_before_and_after():
    actions = (
        action("replace", "a", ("image", "ray:1", "ray:2")),
        action("create", "b", ("node", None, "gpu"), steps=["post_start"]),
    )
    assert Page(plan_html(Plan(cluster="x", actions=actions))).rows == [
        ["! replace", "a", "image: ray:1 → ray:2"],
        ["+ create", "b (gpu)", "runs hooks: post_start"],
    ]


def test_the_timeline_places_each_step():
    timings = (Timing("a", Step.PULL, 1, 4), Timing("a", Step.START, 6, 10))
    plan = Plan(cluster="x", actions=(action("create", "a"),))
    page = Page(result_html(ApplyResult(plan=plan, timings=timings, seconds=10)))
    bars = {given["title"]: given["style"] for _, given in page.tags if "title" in given}
    assert "margin-left:10%;width:30%" in bars["pull"]
    assert "margin-left:20%;width:40%" in bars["start"]
    assert page.rows == [["a", "pullstart", "7.0 s"]]


def test_the_timeline_of_many_nodes_shows_steps_and_the_slowest():
    names = workers(500)
    timings = tuple(Timing(name, Step.SETUP, 0, index / 10) for index, name in enumerate(names))
    plan = Plan(cluster="x", actions=tuple(action("reinit", name) for name in names))
    page = Page(result_html(ApplyResult(plan=plan, timings=timings, seconds=50)))
    assert [(row[0], row[2]) for row in page.rows] == [
        ("setup on 500 nodes", "49.9 s"),
        ("worker-499", "49.9 s"),
        ("worker-498", "49.8 s"),
        ("worker-497", "49.7 s"),
    ]


@pytest.mark.parametrize(("url", "links"), [("http://127.0.0.1:1", 1), ("javascript:f()", 0)])
def test_only_a_web_address_becomes_a_link(url, links):
    page = Page(status_html(ClusterStatus(cluster="x", nodes=(node("a"),), dashboard_url=url)))
    assert [given["href"] for tag, given in page.tags if tag == "a"] == [url] * links
    assert url in page.text


def test_unlike_actions_are_folded_too():
    actions = tuple(action("restart", name, ("env", name, None)) for name in workers(500))
    page = Page(plan_html(Plan(cluster="x", actions=actions)))
    assert len(page.rows) == 500
    assert "488 more" in page.unfolded
    assert "worker-12" not in page.unfolded


async def test_500_nodes_are_folded_and_all_there():
    async with Cluster(config(499)) as cluster:
        shown = [await cluster.plan(), await cluster.up(), await cluster.status()]
    for each in shown:
        page = Page(each._repr_html_())
        assert len(each._repr_html_()) < 60_000
        assert len(page.unfolded) < 500
        assert set(re.findall(r"worker-\d+", page.text)) >= set(workers(499))


async def test_a_status_and_a_job_of_a_cluster():
    fake = FakeProvider()
    fake.on_job("python *", exit_code=3)
    async with Cluster(config(docker={"image": "ray:1"}), provider=fake) as cluster:
        await cluster.up()
        job = await cluster.submit("python t.py", job_id="j1", metadata={"team": "a"})
        await job.wait()
        fake.place_work("worker-0")
        status = await cluster.status()
    head, worker = (each.address for each in status.nodes)
    assert Page(status._repr_html_()).rows == [
        ["node", "role", "state", "address", "image", "Ray", "Python", "in use"],
        ["head", "head", "ready", head, "ray:1", "2.61.0", "3.11.0", " 0/4 CPU"],
        ["worker-0", "worker", "ready", worker, "ray:1", "2.61.0", "3.11.0", " 1/4 CPU"],
    ]
    page = Page(job._repr_html_())
    assert page.text.startswith("Job j1 FAILED exit code 3")
    assert page.rows == [["entrypoint", "python t.py"], ["team", "a"]]
