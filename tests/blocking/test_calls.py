import asyncio
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from raycluster_sdk import (
    CommandError,
    ConfigError,
    DeadlineError,
    FakeProvider,
    JobStatus,
    NotRunningError,
)
from raycluster_sdk.blocking import Cluster, Job, bridge, run_job
from raycluster_sdk.events import ApplyFinished, ApplyStarted, Notice, Scaled
from tests.support.host import wait_until


def test_a_life(config, fake, tmp_path):
    fake.on_command("hostname", stdout="here\n")
    (tmp_path / "sent").write_text("data")
    with Cluster(config, provider=fake) as cluster:
        assert repr(cluster) == "<Cluster demo (fake)>"
        plan = cluster.plan()
        assert cluster.apply(plan).plan == plan
        cluster.scale(2)
        assert cluster.wait_for(resources={"CPU": 12}).ready
        assert cluster.run("hostname").stdout == "here\n"
        assert list(cluster.run_all("hostname")) == ["head", "worker-0", "worker-1"]
        cluster.upload(tmp_path / "sent", "~/file")
        cluster.download("~/file", tmp_path / "back")
        assert (tmp_path / "back").read_text() == "data"
        assert cluster.dashboard_url().startswith("http://")
        assert cluster.client_address().startswith("ray://")
        assert cluster.auth_token()
    assert len(cluster.down().succeeded) == 3


def test_errors_arrive_as_they_are(cluster, fake):
    fake.on_command("false", exit_code=1)
    with pytest.raises(CommandError) as caught:
        cluster.run("false")
    assert caught.value.exit_code == 1
    with pytest.raises(ConfigError, match="expected a ClusterConfig"):
        Cluster({})


def test_jobs(cluster, fake):
    lines = [f"line {n}\n" for n in range(5000)]
    fake.on_job("train <b>", logs="".join(lines), seconds=0.2)
    job = cluster.submit("train <b>", job_id="one", metadata={"trial": "1"})
    assert list(job.follow()) == lines
    assert job.wait().ok
    assert (job.id, job.entrypoint, job.metadata) == ("one", "train <b>", {"trial": "1"})
    assert job.logs() == "".join(lines)
    assert "one" in repr(job)
    assert "train <b>" in str(job)
    assert "train &lt;b&gt;" in job._repr_html_()
    assert [(type(each), each.id) for each in (cluster.job("one"), *cluster.jobs())] == [
        (Job, "one")
    ] * 2


def test_leaving_a_log_ends_the_reading_and_not_the_job(cluster, fake):
    fake.on_job("serve", logs="up\n", seconds=600)
    job = cluster.submit("serve")
    before = bridge.on_loop(asyncio.all_tasks)
    for line in job.follow():
        assert line == "up\n"
        break
    wait_until(lambda: len(bridge.on_loop(asyncio.all_tasks) - before) == 1, "the reader to end")
    with pytest.raises(DeadlineError):
        job.wait(0.01)
    assert job.status() is JobStatus.RUNNING
    assert job.stop().status is JobStatus.STOPPED


def test_an_error_ends_a_log(cluster, fake):
    fake.on_job("serve", logs="up\n", seconds=600)
    lines = cluster.submit("serve").follow()
    assert next(lines) == "up\n"
    cluster.down()
    with pytest.raises(NotRunningError):
        next(lines)


def test_run_job(config, fake):
    fake.on_job("train", logs="done\n")
    seen = []
    assert run_job(config, "train", provider=fake, on_event=seen.append).logs == "done\n"
    assert sum(isinstance(event, ApplyFinished) for event in seen) == 2


def test_events_are_read_in_another_thread_until_the_close(config):
    with ThreadPoolExecutor() as threads:
        heard = []
        with Cluster(config, on_event=heard.append) as cluster:
            read = threads.submit(list, cluster.events())
            cluster.up()
            assert (type(heard[0]), type(heard[-1])) == (ApplyStarted, ApplyFinished)
        assert read.result() == heard


def test_autoscaling_runs_while_the_caller_waits(cluster, fake):
    events = cluster.events()
    fake.set_demand(requested=[{"CPU": 4}] * 3)
    with cluster.autoscale(interval=0.02):
        assert next(event for event in events if isinstance(event, Scaled)).after == 2
    events.close()
    assert not any(isinstance(event, Scaled) for event in events)
    assert len(cluster.status().nodes) == 3


def test_autoscaling_ends_with_its_block(cluster):
    before = len(bridge.on_loop(asyncio.all_tasks))
    with pytest.raises(ConfigError, match="interval"), cluster.autoscale(interval=0):
        pytest.fail("the block ran")
    with pytest.raises(LookupError), cluster.autoscale():
        raise LookupError
    assert len(bridge.on_loop(asyncio.all_tasks)) <= before


def test_many_threads(cluster, fake, config):
    fake.on_command("true")

    def work(number):
        cluster.scale(1 + number % 4)
        with Cluster(config) as own:
            own.up()
            return cluster.run("true").ok and own.status().ready

    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(work, range(32)))
    assert not cluster.plan()


async def test_inside_a_running_loop(config):
    with Cluster(config) as cluster:
        cluster.up()
        assert (await asyncio.to_thread(cluster.status)).ready


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_callbacks_may_call_back(kind, config, fake):
    fake.on_command("echo", stdout="text")
    seen = []

    def on_event(event):
        if isinstance(event, ApplyStarted) and not seen:
            # This waits for the very apply that it is told about.
            seen.append(cluster.scale(2).succeeded)

    def on_output(*_):
        seen.append(cluster.run("echo").stdout)

    def shaped(function):
        async def coroutine(*arguments):
            function(*arguments)

        return function if kind == "plain" else coroutine

    with Cluster(config, provider=fake, on_event=shaped(on_event)) as cluster:
        cluster.up()
        wait_until(lambda: seen, "the listener")
        cluster.run_all("echo", on_output=shaped(on_output))
    assert seen == [("worker-1",), "text", "text", "text"]


def test_a_listener_that_waits_for_the_caller_holds_nothing_up(config, monkeypatch):
    monkeypatch.setattr("raycluster_sdk.blocking.callbacks._STUCK_S", 0.05)
    returned, seen = threading.Event(), []
    with Cluster(config, on_event=lambda event: returned.wait() and seen.append(event)) as cluster:
        cluster.up()
        returned.set()
    wait_until(lambda: seen and isinstance(seen[-1], ApplyFinished), "the events")


def test_a_policy_that_calls_back_is_told_why_it_cannot(cluster):
    events = cluster.events()
    with cluster.autoscale(policy=lambda view: cluster.status(), interval=0.02):
        notice = next(event for event in events if isinstance(event, Notice))
    assert "library's own event loop" in notice.message


def test_failing_callbacks(config, fake, caplog):
    fake.on_command("echo", stdout="text")
    with Cluster(config, provider=fake, on_event=lambda event: 1 / 0) as cluster:
        cluster.up()
        assert "an event listener failed" in caplog.text
        with pytest.raises(ZeroDivisionError):
            cluster.run("echo", on_output=lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="StopIteration"):
            cluster.run("echo", on_output=lambda *_: next(iter(())))
        with pytest.raises(SystemExit):
            cluster.run("echo", on_output=exit_program)
        assert cluster.status().ready


def exit_program(*_):
    raise SystemExit


def test_callbacks_see_the_callers_context(config):
    cell, seen = contextvars.ContextVar("cell"), set()
    with Cluster(config, on_event=lambda event: seen.add(cell.get())) as cluster:
        for name, call in (("first", cluster.up), ("second", cluster.down)):
            cell.set(name)
            call()
    assert seen == {"first", "second"}


def test_a_dropped_cluster_disconnects_but_not_while_its_job_is_held(config):
    class Watched(FakeProvider):
        closed = False

        async def close(self):
            self.closed = True

    fake = Watched()
    fake.on_job("train")
    cluster = Cluster(config, provider=fake)
    cluster.up()
    job = cluster.submit("train")
    del cluster
    gc.collect()
    assert job.wait().ok
    assert not fake.closed
    del job
    gc.collect()
    wait_until(lambda: fake.closed, "the provider to close")


def test_cycles_leak_no_thread_or_task(config, cluster):
    def counts():
        return threading.active_count(), len(bridge.on_loop(asyncio.all_tasks))

    threads, tasks = counts()
    for _ in range(50):
        with Cluster(config, on_event=lambda event: None) as another:
            another.up()
    wait_until(lambda: counts()[0] <= threads and counts()[1] <= tasks, "the threads to end", 30)
