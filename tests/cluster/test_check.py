"""`check`, and the checks of `up`, on the fake."""

import attrs
import pytest

from raycluster_sdk import (
    ApplyError,
    CheckReport,
    Cluster,
    FakeProvider,
    Finding,
    Provider,
    UnreachableError,
    blocking,
)
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, only_declared, steps
from tests.support.drivers import intercept


def problems(report):
    return [(each.node, each.subject) for each in report.findings if not each.ok]


@pytest.mark.parametrize("config", [hosts(), counted(), hosts(docker={"image": "app:1"})])
async def test_a_check_passes_before_and_after_up_and_changes_nothing(fake, config):
    async with Cluster(config, provider=only_declared(fake, Provider)) as cluster:
        plan = await cluster.plan()
        assert (await cluster.check()).ok
        assert {call.step for call in fake.calls} == {"observe", "versions"}
        assert await cluster.plan() == plan
        await cluster.up()
        report = await cluster.check()
        assert report.ok
        assert "could not be checked" not in str(report)
        assert {each.node for each in report.findings} == set(await node_ids(cluster))
        assert "run" not in {call.step for call in fake.calls}


def test_the_blocking_twin():
    fake = FakeProvider()
    fake.outage("b")
    with blocking.Cluster(hosts(), provider=fake) as cluster:
        assert problems(cluster.check()) == [("b", "login")]


async def test_a_head_that_is_down_leaves_the_workers_findings(connect, fake):
    fake.outage("h")
    report = await connect(hosts()).check()
    assert problems(report) == [("h", "login")]
    assert ("a", "disk") in {(each.node, each.subject) for each in report.findings}


async def test_hosts_that_only_scaling_would_use_are_checked_too(running, fake):
    cluster = await running(hosts(min_workers=1))
    fake.block("b")
    assert problems(await cluster.check()) == [("b", "network")]


async def test_differing_versions_are_a_problem_unless_setup_may_mend_them(connect, fake):
    fake.publish_image("old", ray="2.40.0")
    config = hosts("a", docker={"image": "app", "worker_image": "old"})
    report = await connect(config).check()
    assert problems(report) == [("a", "versions")]
    assert "Ray 2.40.0, Python 3.11.0, but h has Ray 2.61.0" in str(report)
    assert (await connect(changed(config, setup_commands=["pip install -U ray"])).check()).ok


@pytest.mark.parametrize(
    ("target", "port", "said"),
    [
        ("head", 6379, "the worker a cannot connect to the head h"),
        ("head", 19999, "the worker a cannot connect to the head h"),
        ("a", 19999, "the head h cannot connect to the worker a"),
        ("a", 10002, "the head h cannot connect to the worker a"),
    ],
)
async def test_a_blocked_port_fails_the_worker_until_it_is_opened(
    connect, fake, target, port, said
):
    fake.block(target, port, source="a" if target == "head" else None)
    # A real `ray start` waits for the GCS.
    fake.delay("a", "start", seconds=0.1)
    cluster = connect(hosts())
    assert problems(await cluster.check()) == [("a", "network")]
    with pytest.raises(ApplyError, match=f"{said} .* on port {port} ") as raised:
        await cluster.up()
    assert isinstance(raised.value.failed["a"], UnreachableError)
    assert set(await node_ids(cluster)) == {"h", "b"}
    fake.heal()
    assert set(kinds((await cluster.up()).plan)) == {"a"}


async def test_nothing_is_stopped_for_ports_that_are_blocked(running, fake):
    cluster = await running(hosts())
    before = await node_ids(cluster)
    fake.block("b", range(20000, 30000))
    moved = hosts(ray={"port_range": "20000-20499"})
    with pytest.raises(ApplyError, match=r"the worker b .* ray\.port_range \(20000-20499\)"):
        await cluster.up(moved)
    assert steps(fake) == []
    assert await node_ids(cluster) == before


QUESTIONS = ("host_facts", "ray_install", "dial", "listen")


async def test_an_unchanged_up_asks_nothing_and_a_cold_start_little_for_each_host(fake):
    asked = []

    def count(method, node, targets=None, *rest, **options):
        asked.append((node.name, targets or ()))
        return method(**options) if targets is None else method(targets, *rest)

    intercept(fake, **dict.fromkeys(QUESTIONS, count))
    async with Cluster(hosts([f"w{n}" for n in range(200)]), provider=fake) as cluster:
        await cluster.up()
        assert 0 < len([name for name, _ in asked if name == "w7"]) <= 3
        assert sum(len(targets) for _, targets in asked) <= 200 * 8
        asked.clear()
        await cluster.up()
        assert asked == []


async def test_a_question_without_an_answer_fails_nothing(fake):
    async def refuse(*_, **__):
        raise OSError("no shell")

    intercept(fake, host_facts=refuse, ray_install=refuse, dial=refuse)
    async with Cluster(hosts(), provider=fake) as cluster:
        await cluster.up()
        report = await cluster.check()
    assert report.ok
    unchecked = {each.subject for each in report.findings if not each.checked}
    assert unchecked == {"tools", "ray", "network"}
    marks = {line.split()[0] for line in str(report).splitlines() if "not be checked" in line}
    assert marks == {"skip"}
    assert "What could not be checked" in report._repr_html_()


async def test_a_report_holds_no_secret(connect, fake):
    fake.fail("a", "observe", error=UnreachableError("a", "it said hunter2hunter2"))
    report = await connect(hosts(env={"API_TOKEN": "hunter2hunter2"})).check()
    assert "it said" in str(report)
    assert "hunter2" not in repr(report)


def test_the_forms_put_problems_first_fold_alike_nodes_and_keep_text_as_text():
    good = tuple(Finding(f"w{n}", True, "disk", "room enough") for n in range(500))
    report = CheckReport(cluster="c", findings=(*good, Finding("w9", False, "ray", "<b>\x1b[2J")))
    assert str(report).splitlines() == [
        "Check of cluster c: 1 problem (500 nodes checked)",
        r"  FAIL  ray  w9  <b>\x1b[2J",
        "  ok    disk  w0 and 499 more  room enough",
    ]
    assert "&lt;b&gt;" in report._repr_html_()
    bad = tuple(attrs.evolve(each, ok=False, message=each.node) for each in good)
    assert "and 440 more" in str(CheckReport(cluster="c", findings=bad))


async def test_a_cordoned_host_may_be_off(running, fake):
    cluster = await running(hosts())
    await cluster.drain("a")
    fake.outage("a")
    report = await cluster.check()
    assert report.ok and "it is cordoned" in str(report)
    await cluster.uncordon("a")
    assert problems(await cluster.check()) == [("a", "login")]


async def test_any_error_about_an_idle_host_is_a_finding(running, fake):
    cluster = await running(hosts(min_workers=1))
    fake.fail("b", "observe", error=RuntimeError("odd"))
    assert problems(await cluster.check()) == [("b", "login")]


async def test_check_and_up_agree_on_a_groups_python_match_level(connect, fake):
    fake.publish_image("patched", python="3.11.9")
    env = {"RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor"}
    group = {"min_workers": 1, "image": "patched", "env": env}
    cluster = connect(counted(0, worker_groups={"gpu": group}))
    assert (await cluster.check()).ok
    # The fake's Ray knows no match level, so only get as far as the start.
    with pytest.raises(ApplyError):
        await cluster.up()
    assert "gpu-0 start" in steps(fake)


@pytest.mark.parametrize(("span", "warned"), [("32268-32767", False), ("32500-32999", True)])
async def test_a_range_among_the_kernels_own_ports_is_pointed_out(span, warned, fake):
    async def facts(method, node, **options):
        return attrs.evolve(await method(**options), kernel_ports=range(32768, 61000))

    intercept(fake, host_facts=facts)
    async with Cluster(hosts(ray={"port_range": span}), provider=fake) as cluster:
        report = await cluster.check()
    assert report.ok
    assert ("kernel hands out (32768-60999)" in str(report)) == warned
