"""Jobs and commands with scripted outcomes."""

import asyncio

import attrs
import pytest

from raycluster_sdk import (
    ApplyError,
    CommandError,
    CommandTimeoutError,
    ConfigError,
    DeadlineError,
    JobError,
    NotRunningError,
    RayApiError,
    RayClusterError,
    UnreachableError,
    run_job,
)
from raycluster_sdk.fake.ray import FakeApi
from raycluster_sdk.updater.session import Session
from tests.support.clusters import counted, eventually, hosts, steps


async def test_a_job_from_submission_to_result(running, connect, fake):
    cluster = await running(counted())
    fake.on_job("'python' *", logs="one\ntwo", exit_code=3, seconds=0.1)
    job = await cluster.submit(["python", "a b.py"], metadata={"owner": "me"})
    assert await job.status() == "RUNNING"
    assert [line async for line in job.follow()] == ["one\n", "two"]
    found = await connect(counted()).job(job.id)
    result = await found.wait()
    assert (result.status, result.exit_code, result.ok) == ("FAILED", 3, False)
    assert (found.entrypoint, found.metadata) == ("'python' 'a b.py'", {"owner": "me"})
    with pytest.raises(JobError, match="no job 'other'"):
        await cluster.job("other")


async def test_a_time_out_leaves_the_job_running(running, fake):
    fake.on_job("*", seconds=1000)
    job = await (await running(counted())).submit("train")
    with pytest.raises(DeadlineError, match="RUNNING"):
        await job.wait(0.05)
    assert (await job.stop()).status == "STOPPED"


async def test_one_id_is_one_job(running, connect, fake, tmp_path):
    await running(counted())
    fake.on_job("*")
    (tmp_path / "a.py").write_text("1")

    def submit(**other):
        given = {
            "entrypoint": "train",
            "job_id": "run-1",
            "working_dir": tmp_path,
            "num_cpus": 2,
            **other,
        }
        return connect(counted()).submit(**given)

    await asyncio.gather(submit(), submit(num_cpus=2.0), submit())
    assert [job.id for job in await connect(counted()).jobs()] == ["run-1"]
    for other in (
        {"entrypoint": "test"},
        {"env": {"A": "1"}},
        {"num_cpus": 1},
        {"excludes": ["*.py"]},
    ):
        with pytest.raises(JobError, match="a different job has the id run-1"):
            await submit(**other)


async def test_a_lost_reply_is_not_a_second_job(running, fake, monkeypatch):
    cluster, sent, submit = await running(counted()), [], FakeApi.submit

    async def lose_reply(api, request):
        sent.append(request.id)
        await submit(api, request)
        raise UnreachableError("head", "cut")

    monkeypatch.setattr(FakeApi, "submit", lose_reply)
    fake.on_job("*")
    assert [(await cluster.submit("train")).id] == sent


async def test_waiting_and_following_ride_out_an_outage(running, fake):
    fake.on_job("*", logs="one\n", seconds=0.3)
    job = await (await running(counted())).submit("train")
    lines = job.follow()
    assert await anext(lines) == "one\n"
    fake.outage("head")
    asyncio.get_running_loop().call_later(0.4, fake.heal)
    assert [line async for line in lines] == []
    assert (await job.wait()).ok


async def test_the_last_lines_of_a_log(running, fake):
    fake.on_job("*", logs="one\ntwo\nthree")
    job = await (await running(counted())).submit("train")
    tails = [await job.logs(tail=count) for count in (0, 2, 10**30)]
    assert tails == ["", "two\nthree", "one\ntwo\nthree"]
    with pytest.raises(JobError, match="tail must be"):
        await job.logs(tail=-1)


async def test_a_second_client_hides_a_jobs_secrets(running, connect, fake):
    fake.on_job("*")
    job = await (await running(counted())).submit("login hunter$2", env={"MY_TOKEN": "hunter$2"})
    assert "login <hidden>" in str(await connect(counted()).job(job.id))


@pytest.mark.parametrize("refusals", [1, 1000])
async def test_a_refusal_is_tried_once_more_with_the_head_found_anew(
    running, monkeypatch, refusals
):
    cluster, calls = await running(counted()), []

    async def refuse(api):
        calls.append(api)
        if len(calls) <= refusals:
            raise RayApiError("head", "refused", 403)
        return []

    monkeypatch.setattr(FakeApi, "jobs", refuse)
    (outcome,) = await asyncio.gather(cluster.jobs(), return_exceptions=True)
    assert outcome == [] if refusals == 1 else isinstance(outcome, RayApiError)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"job_id": "a/b"}, "job_id"),
        ({"job_id": 3}, "job_id"),
        ({"num_gpus": -1}, "num_gpus must be"),
        ({"metadata": {"n": 1}}, "strings only"),
        ({"metadata": ["n"]}, "metadata must be a mapping"),
        ({"resources": "GPU"}, "resources must be a mapping"),
        ({"env": {"N": 1}}, "must be a string"),
        ({"excludes": "*.bin"}, "list of patterns"),
        ({"working_dir": "/no/such/folder"}, "working_dir"),
        ({"runtime_env": {"py_modules": ["./lib"]}}, "lib is not a folder"),
        ({"submitter": "go", "num_gpus": 1}, "move num_gpus"),
        ({"entrypoint": []}, "empty"),
    ],
)
async def test_a_bad_submission(running, given, cause):
    cluster = await running(counted())
    with pytest.raises((JobError, ConfigError), match=cause):
        await cluster.submit(**{"entrypoint": "train", **given})
    assert await cluster.jobs() == []


async def test_the_fake_rejects_what_is_not_scripted(running, connect):
    with pytest.raises(NotRunningError, match=r"call up\(\)"):
        await connect(hosts()).submit("train")
    cluster = await running(hosts())
    for call in (cluster.run("ls"), cluster.submit("train")):
        with pytest.raises(RayClusterError, match="script for"):
            await call


async def test_a_dashboard_that_has_died_is_not_called_missing(running, connect, fake):
    await running(hosts())
    fake.kill("h", "dashboard")
    with pytest.raises(NotRunningError, match="dashboard has stopped"):
        await connect(hosts()).jobs()


async def test_commands(running, fake):
    cluster = await running(hosts())
    fake.on_command("ls", stdout="0123456789", stderr="oops", exit_code=2)
    fake.on_command("sleep", seconds=1000)
    result = await cluster.run("ls", "a", check=False, max_output=4)
    assert (result.exit_code, result.stdout_tail, result.truncated) == (2, "6789", True)
    with pytest.raises(CommandError, match="h: command failed with exit status 2: ls"):
        await cluster.run("ls")
    with pytest.raises(CommandTimeoutError):
        await cluster.run("sleep", timeout=0.01)
    with pytest.raises(NotRunningError, match="no node 'z'"):
        await cluster.run("ls", "z")
    fake.outage("b")
    results = await cluster.run_all("ls", check=False)
    assert {name: each.exit_code for name, each in results.items()} == {"h": 2, "a": 2, "b": 255}


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("ending", ["success", "failure", "time-out", "cancellation", "no start"])
async def test_run_job_takes_down_only_what_it_created(connect, fake, existed, ending):
    if existed:
        await connect(counted(1)).up()
    fake.on_job("success", logs="done\n")
    fake.on_job("failure", exit_code=1)
    fake.on_job("time-out", seconds=1000)
    fake.on_job("cancellation", seconds=1000)
    if ending == "no start":
        fake.fail("worker-1", "start")
    timeout = 0.05 if ending == "time-out" else None
    task = asyncio.create_task(run_job(counted(), ending, provider=fake, timeout=timeout))
    if ending == "cancellation":
        await eventually(lambda: "worker-1 start" in steps(fake), 5)
        await eventually(connect(counted()).jobs, 5)
        task.cancel()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    errors = {
        "time-out": DeadlineError,
        "cancellation": asyncio.CancelledError,
        "no start": ApplyError,
    }
    if ending in errors:
        assert isinstance(outcome, errors[ending])
    else:
        assert (outcome.ok, outcome.logs) == (
            (True, "done\n") if ending == "success" else (False, "")
        )
    head = (await connect(counted()).status()).nodes[0]
    assert head.state == ("ready" if existed else "absent")
    if existed:
        assert all([(await job.status()).is_terminal for job in await connect(counted()).jobs()])


@pytest.mark.parametrize("job_id", [None, "mine"])
async def test_run_job_stops_a_job_whose_submission_is_cut_short(
    running, fake, monkeypatch, job_id
):
    cluster, submit = await running(counted()), FakeApi.submit

    async def slow_reply(api, request):
        await submit(api, request)
        task.cancel()
        await asyncio.sleep(60)

    monkeypatch.setattr(FakeApi, "submit", slow_reply)
    fake.on_job("*", seconds=1000)
    task = asyncio.create_task(run_job(counted(), "train", provider=fake, job_id=job_id))
    await asyncio.wait([task])
    assert [await job.status() for job in await cluster.jobs()] == ["STOPPED"]


async def test_run_job_cut_short_leaves_another_job_of_its_id(running, fake, monkeypatch):
    async def cut_short(*_, **__):
        raise asyncio.CancelledError

    fake.on_job("*", seconds=1000)
    cluster = await running(counted())
    other = await cluster.submit("other", job_id="taken")
    monkeypatch.setattr(type(cluster), "submit", cut_short)
    with pytest.raises(asyncio.CancelledError):
        await run_job(counted(), "train", provider=fake, job_id="taken")
    assert not (await other.status()).is_terminal


@pytest.mark.parametrize(
    ("name", "value"),
    [("timeout", "60"), ("working_dir", "no/such"), ("job_id", "a b"), ("num_cpus", -1)],
)
async def test_run_job_refuses_a_bad_argument_before_it_starts_anything(fake, name, value):
    with pytest.raises((ConfigError, JobError), match=f"{name}|{value}"):
        await run_job(counted(), "train", provider=fake, **{name: value})
    assert not steps(fake)


async def test_run_job_can_keep_its_cluster(connect, fake):
    fake.on_job("*")
    await run_job(counted(), "train", provider=fake, keep=True)
    assert (await connect(counted()).status()).ready


async def test_run_job_keeps_its_result_when_down_falls_short(fake):
    fake.on_job("*", logs="done")
    fake.fail("worker-1", "remove")
    result = await run_job(counted(), "train", provider=fake)
    assert (result.ok, result.logs, list(result.cleanup_error.failed)) == (
        True,
        "done",
        ["worker-1"],
    )


@pytest.mark.parametrize("error", [JobError, NotRunningError])
async def test_run_job_keeps_its_result_when_the_log_is_lost(fake, monkeypatch, error):
    async def lost(self, job_id):
        raise error("it went with its node")

    monkeypatch.setattr(FakeApi, "logs", lost)
    fake.on_job("*", exit_code=3)
    result = await run_job(counted(), "train", provider=fake)
    assert (result.exit_code, result.logs) == (3, None)


async def test_a_wrong_node_is_named_beside_the_right_ones(running):
    cluster = await running(counted(1))
    with pytest.raises(NotRunningError, match="no node 'w1'; it has head, worker-0"):
        await cluster.run("true", node="w1")
    with pytest.raises(ConfigError, match="not 0"):
        await cluster.run("true", node=0)


async def test_a_head_that_was_never_reached_is_not_waited_for(running, fake):
    cluster = await running(hosts())
    fake.fail("h", "observe", error=UnreachableError("h", "login refused"))
    with pytest.raises(UnreachableError, match="login refused"):
        await cluster.jobs()


async def test_arguments_of_the_wrong_kind(running, tmp_path):
    cluster = await running(hosts())
    for call in (
        cluster.run(tmp_path),
        cluster.apply("{}"),
        cluster.forward(1, local_port=99999),
        cluster.up({}),
    ):
        with pytest.raises(ConfigError):
            await call


@pytest.mark.parametrize(
    "given", [{"timeout": "5"}, {"max_output": "1M"}, {"on_output": []}, {"where": "there"}]
)
async def test_a_bad_option_is_refused_before_the_command_runs(running, fake, given):
    cluster = await running(hosts())
    fake.on_command("*", stdout="said")
    for call in (cluster.run, cluster.run_all):
        with pytest.raises(ConfigError, match=next(iter(given))):
            await call("ls", **given)


async def test_a_limit_on_output_may_be_a_float(running, fake):
    fake.on_command("*", stdout="said")
    assert (await (await running(hosts())).run("ls", max_output=2.0)).stdout_tail == "id"


@pytest.mark.parametrize(("long", "short"), [("stdout", "stderr"), ("stderr", "stdout")])
async def test_output_is_whole_or_an_error(running, fake, long, short):
    cluster, most = await running(hosts("")), "x" * 16 * 2**20
    fake.on_command("dump", **{long: most + "y", short: most})
    result = await cluster.run("dump")
    assert result.ok and getattr(result, short) == most
    assert f"{long}_tail=" in repr(result)
    for name in {"stdout": ["stdout", "stdout_bytes"], "stderr": ["stderr"]}[long]:
        with pytest.raises(RayClusterError, match=r"max_output \(16 MiB\).*on_output"):
            getattr(result, name)


async def test_a_wait_refuses_what_is_no_time(running, fake):
    fake.on_job("*", seconds=1000)
    job = await (await running(hosts())).submit("train")
    for timeout in ("5", float("nan")):
        with pytest.raises(ConfigError, match="timeout"):
            await asyncio.wait_for(job.wait(timeout), 2)


async def test_a_look_that_a_new_config_overtakes_is_not_kept(running, fake, monkeypatch):
    cluster = await running(hosts())
    layout, changed = Session.layout, asyncio.Event()

    async def slow_once(*given):
        monkeypatch.setattr(Session, "layout", layout)
        await changed.wait()
        return await layout(*given)

    monkeypatch.setattr(Session, "layout", slow_once)
    early = asyncio.create_task(cluster.auth_token())
    await asyncio.sleep(0)
    await cluster.up(attrs.evolve(cluster.config, env={"NEW": "1"}))
    changed.set()
    await early
    assert (await cluster._handle.node("head")).spec.config is cluster.config
