"""What `execute` does, on this machine and over SSH alike."""

import asyncio
import os
import random
import sys

import pytest

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.streams import Buffer, chunks
from tests.runners.calls import endless, execute, sh, started

MEGABYTE = 2**20


async def test_output_streams_and_exit_statuses(runner):
    assert await execute(runner, "sh", "-c", "echo a; echo b >&2; exit 3") == (3, b"a\n", b"b\n")
    assert (await execute(runner, "sh", "-c", "exit 255"))[0] == 255
    assert (await execute(runner, "sh", "-c", "kill -TERM $$"))[0] == 143
    assert (await execute(runner, "sh", "-c", "test -t 0 || test -t 1"))[0] == 1
    assert await sh(runner, '[ "$PWD" = "$HOME" ] && echo home') == "home"


async def test_a_program_that_cannot_run_fails_as_in_a_shell(runner):
    status, _, err = await execute(runner, "no-such-program")
    assert (status, b"not found" in err) == (127, True)
    assert (await execute(runner, "/etc/passwd"))[0] == 126
    status, _, err = await execute(runner, "echo", "x" * 300_000)
    assert (status, b"too long" in err) == (126, True)


async def test_bulk_bytes_come_back_unchanged(runner):
    data = random.Random(1).randbytes(20 * MEGABYTE)
    assert await execute(runner, "cat", stdin=data) == (0, data, b"")
    assert await execute(runner, "sh", "-c", "cat >&2", stdin=data) == (0, b"", data)


async def test_a_process_may_finish_before_its_input(runner):
    async def flood():
        while True:
            yield b"x" * 65536

    assert await execute(runner, "head", "-c", "2", stdin=flood()) == (0, b"xx", b"")
    assert await execute(runner, "true", stdin=endless()) == (0, b"", b"")


async def test_input_still_flows_after_the_output_is_closed(runner):
    async def late():
        await asyncio.sleep(0.1)
        yield b"7\n"

    assert (await execute(runner, "sh", "-c", "exec >&- 2>&-; read n; exit $n", stdin=late()))[
        0
    ] == 7


async def test_a_process_that_does_not_read_holds_the_input_back(runner):
    taken = 0

    async def source():
        nonlocal taken
        while taken < 200:
            taken += 1
            yield bytes(MEGABYTE)

    assert (await execute(runner, "sleep", "0.5", stdin=source()))[0] == 0
    assert taken < 10


async def test_a_slow_sink_holds_the_process_back_but_no_other(runner):
    go, received = asyncio.Event(), 0

    async def sink(chunk):
        nonlocal received
        await go.wait()
        received += len(chunk)

    argv = ["sh", "-c", f"head -c {40 * MEGABYTE} /dev/zero; touch finished"]
    task = asyncio.create_task(runner.execute(argv, chunks(), sink, Buffer()))
    assert await sh(runner, "sleep 0.5; ls") == ""
    go.set()
    assert (await task, received) == (0, 40 * MEGABYTE)


async def test_a_process_stays_only_a_little_ahead_of_a_sink_that_keeps_reading(runner):
    received = 0

    async def sink(chunk):
        nonlocal received
        received += len(chunk)
        if received % MEGABYTE >= len(chunk):
            return
        # Each round trip gives the process time to write all that it may.
        written = int(await sh(runner, "sleep 0.02; cat written | wc -l"))
        assert written * MEGABYTE - received < 16 * MEGABYTE

    script = f"for n in $(seq 32); do echo >>written; head -c {MEGABYTE} /dev/zero; done"
    assert await runner.execute(["sh", "-c", script], chunks(), sink, Buffer()) == 0
    assert received == 32 * MEGABYTE


async def test_cancelling_closes_the_input_and_sends_no_signal(runner):
    task, _ = await started(runner, "echo up; cat; sleep 0.6; touch survived")
    await cancel(task)
    assert await sh(runner, "until [ -e survived ]; do sleep 0.05; done; ls") == "survived"


async def test_cancelling_at_any_moment_leaks_nothing(runner):
    await sh(runner, "true")
    before = len(os.listdir("/dev/fd"))
    for turns in range(40):
        task = asyncio.create_task(execute(runner, "cat", stdin=endless()))
        for _ in range(turns):
            await asyncio.sleep(0)
        await cancel(task)
        await sh(runner, "true")
    await asyncio.sleep(0.01)
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("error", [KeyError("mine"), OSError("mine")])
async def test_errors_of_the_sink_and_the_source_come_out_unchanged(runner, error):
    async def sink(_):
        raise error

    async def source():
        yield b"x"
        raise error

    for call in (
        runner.execute(["yes"], chunks(), sink, sink),
        execute(runner, "cat", stdin=source()),
    ):
        with pytest.raises(type(error), match="mine"):
            await call
    assert await sh(runner, "echo fine") == "fine"


async def test_a_local_process_gets_our_scripts_but_not_the_callers_ray(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "elsewhere")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    found = await sh(ProcessRunner(), "echo ${RAY_ADDRESS-unset} $PATH")
    assert found == f"unset /usr/bin:/bin:{os.path.dirname(sys.executable)}"
