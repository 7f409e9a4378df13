"""Progress into a pipe, and silence without `progress=True`."""

import asyncio
import contextlib
import logging
import math
import os
import subprocess
import sys
import threading

import pytest

from raycluster_sdk import ApplyError, Cluster, FakeProvider, Step, events
from raycluster_sdk.display import progress_lines
from raycluster_sdk.display.progress import progress_listener
from tests.display.samples import config, started, untimed, workers

QUIET = """
import asyncio, logging, sys
from raycluster_sdk import ApplyError, Cluster, ClusterConfig, FakeProvider

async def main():
    fake = FakeProvider()
    fake.fail("worker-0", "start")
    config = {"cluster_name": "demo", "provider": {"type": "fake"}, "min_workers": 1}
    async with Cluster(ClusterConfig.from_dict(config), provider=fake) as cluster:
        try:
            await cluster.up()
        except ApplyError:
            await cluster.up()
        else:
            sys.exit("the fault did not strike")
        (await cluster.status())._repr_html_()
        await cluster.down()

asyncio.run(main())
assert not logging.root.handlers and not {"rich", "IPython"} & set(sys.modules)
"""


def printed(capsys):
    out, err = capsys.readouterr()
    assert out == ""
    return untimed(err).splitlines()


def test_without_progress_nothing_is_printed():
    done = subprocess.run([sys.executable, "-c", QUIET], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


async def test_events_go_to_the_logger(caplog):
    fake = FakeProvider()
    fake.fail("worker-0", "start")
    with caplog.at_level(logging.INFO), pytest.raises(ApplyError):
        async with Cluster(config(), provider=fake) as cluster:
            await cluster.up()
    assert {record.name for record in caplog.records} == {"raycluster_sdk"}
    (failure,) = (each.getMessage() for each in caplog.records if each.levelname == "ERROR")
    assert "worker-0" in failure and "injected failure" in failure


async def test_applies_in_a_row_each_get_their_lines(capsys):
    threads = set(threading.enumerate())
    async with Cluster(config(0, setup_commands=["true"]), progress=True) as cluster:
        await cluster.up()
        await cluster.up()
    assert printed(capsys) == [
        "[demo] 1 to create",
        "[demo] head: setup",
        "[demo] head: start",
        "[demo] head: create done in T",
        "[demo] finished in T, 1 of 1 node done",
        "[demo] no changes",
    ]
    assert all(each.name.startswith("asyncio") for each in set(threading.enumerate()) - threads)


async def test_a_failure_gives_its_cause_as_text(capsys):
    fake = FakeProvider()
    fake.on_command("bad", exit_code=3, stderr="one\n[red]two\x07\n")
    async with Cluster(config(0, setup_commands=["bad"]), provider=fake, progress=True) as cluster:
        with pytest.raises(ApplyError):
            await cluster.up()
    assert printed(capsys)[-2:] == [
        r"[demo] head: create failed: setup failed with exit status 3: bad | [red]two\x07",
        "[demo] stopped after T, 0 of 1 node done, 1 failed",
    ]


async def test_a_pull_is_reported_now_and_then(capsys):
    listen = progress_listener()
    listen(started("a"))
    listen(events.StepStarted("demo", "a", Step.PULL))
    for done in range(100):
        listen(events.Progress("demo", "a", Step.PULL, done * 20_000_000, 2_000_000_000))
    listen(events.ApplyFinished("demo", "head", False))
    assert printed(capsys)[1:-1] == ["[demo] a: pull", "[demo] a: pull 20 MB of 2.0 GB"]


async def test_what_happens_between_applies_is_told(capsys):
    listen = progress_listener()
    listen(events.Notice("demo", "head", "waiting: someone holds the lock"))
    listen(events.Scaled("demo", "head", "gpu", 1, 3))
    listen(events.UnmetDemand("demo", "head", ({"GPU": 8},)))
    assert printed(capsys) == [
        "[demo] head: waiting: someone holds the lock",
        "[demo] scaled gpu from 1 to 3",
        "[demo] no worker can give {'GPU': 8}",
    ]


async def test_many_nodes_get_a_tally_until_the_end(capsys, monkeypatch):
    monkeypatch.setattr(progress_lines, "_REPEAT_S", 0)
    listen = progress_listener()
    listen(started(*workers(500)))
    for name in workers(100):
        listen(events.StepStarted("demo", name, Step.PULL))
    await asyncio.sleep(0.3)
    listen(events.ApplyFinished("demo", "head", False))
    await asyncio.sleep(0.3)
    assert list(dict.fromkeys(shown := printed(capsys))) == [
        "[demo] 500 to create",
        "[demo] 0 of 500 nodes done, T (100 at pull, 400 waiting)",
        "[demo] stopped after T, 0 of 500 nodes done",
    ]
    assert "stopped" in shown[-1]


async def test_many_failures_are_counted(capsys):
    fake = FakeProvider()
    for name in workers(30):
        fake.fail(name, "start", times=math.inf)
    async with Cluster(config(30), provider=fake, progress=True) as cluster:
        with pytest.raises(ApplyError):
            await cluster.up()
    assert printed(capsys)[21:] == [
        "[demo] 10 more failures and notices are in the log",
        "[demo] stopped after T, 1 of 31 nodes done, 30 failed",
    ]


@pytest.mark.parametrize("state", ["full", "broken", "missing"])
async def test_an_apply_needs_no_reader(state, caplog):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while state == "full":
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    if state == "broken":
        os.close(reader)
    with (
        contextlib.suppress(BrokenPipeError),
        open(writer, "w") as stream,
        contextlib.redirect_stderr(None if state == "missing" else stream),
    ):
        async with Cluster(config(), progress=True) as cluster:
            result = await cluster.up()
    if state != "broken":
        os.close(reader)
    assert result.succeeded == ("head", "worker-0")
    assert not caplog.records
