"""The promises of `CommandRunner`."""

from __future__ import annotations

import asyncio
import contextlib
import random
import secrets
from collections.abc import AsyncIterable, AsyncIterator

import attrs

from raycluster_sdk.concurrency import cancel, gather
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.streams import Buffer, chunks
from raycluster_sdk.testing.report import (
    Report,
    attempt,
    expect,
    expect_equal,
    expect_error,
    until,
)

_BULK = 2 * 2**20
# More than the ten sessions that one SSH connection allows.
_AT_ONCE = 12

# Answers only after a half-close, and ends with its input. With "deaf" it refuses connections.
_SERVER = """
import os, socket, sys, threading
path, deaf = sys.argv[1:]
server = socket.socket(socket.AF_UNIX if path else socket.AF_INET)
server.bind(path or ("127.0.0.1", 0))
def serve():
    with server.accept()[0] as peer:
        peer.sendall(peer.makefile("rb").read()[::-1])
if not deaf:
    server.listen()
    threading.Thread(target=serve, daemon=True).start()
print(path or server.getsockname()[1], flush=True)
sys.stdin.read()
if path:
    os.remove(path)
"""
# It needs a second to leave its note, which a signal would not give it.
_NOTE_END_OF_INPUT = 'echo started; cat >/dev/null; sleep 1; : >"$0"'
_NOTE_END_OF_OUTPUT = 'trap "" PIPE; while echo more 2>/dev/null; do sleep 0.1; done; : >"$0"'
_AWAIT_NOTE = 'for _ in {1..100}; do [ -e "$0" ] && exec rm "$0"; sleep 0.1; done; exit 1'


async def check_runner(
    runner: CommandRunner, *, python: str = "python3", timeout: float = 60
) -> Report:
    """Check a runner against the `CommandRunner` protocol, and then close it.

    Args:
        runner: The runner to check. Its machine needs bash, the usual tools and a writable /tmp.
        python: A Python on that machine, which runs a small server.
        timeout: Seconds for each check.

    Returns:
        A report. A failed check is recorded there, and not raised.
    """
    machine = _Machine(runner, python)
    try:
        return Report(tuple([await attempt(check, machine, timeout) for check in _CHECKS]))
    finally:
        await runner.close()


class _Interruption(Exception):
    """Raised by a sink or a source, and expected back."""


@attrs.frozen
class _Machine:
    runner: CommandRunner
    python: str

    async def run(
        self, *argv: str, stdin: AsyncIterable[bytes] | None = None
    ) -> tuple[int, bytes, bytes]:
        out, err = Buffer(), Buffer()
        status = await self.runner.execute(argv, stdin or chunks(), out, err)
        return status, bytes(out.data), bytes(err.data)

    @contextlib.asynccontextmanager
    async def running(self, *argv: str) -> AsyncIterator[tuple[asyncio.Task[int], str]]:
        """A process that has printed its first line. Its input ends with the block."""
        said, errors, spoke, enough = Buffer(), Buffer(), asyncio.Event(), asyncio.Event()

        async def listen(chunk: bytes) -> None:
            await said(chunk)
            if b"\n" in chunk:
                spoke.set()

        task = asyncio.create_task(self.runner.execute(argv, _open_until(enough), listen, errors))
        try:
            try:
                await until(f"the first line of {argv[0]}", spoke, task)
            except AssertionError as error:
                raise AssertionError(f"{error} {errors.text()}") from None
            yield task, said.text().strip()
            enough.set()
            await asyncio.wait([task])
        finally:
            await cancel(task)

    @contextlib.asynccontextmanager
    async def serving(self, path: str = "", *, deaf: bool = False) -> AsyncIterator[Address]:
        async with self.running(self.python, "-c", _SERVER, path, "deaf" * deaf) as (_, line):
            yield path or ("127.0.0.1", int(line))

    async def expect_note(self, note: str, otherwise: str) -> None:
        expect((await self.run("bash", "-c", _AWAIT_NOTE, note))[0] == 0, otherwise)


async def _open_until(enough: asyncio.Event) -> AsyncIterator[bytes]:
    await enough.wait()
    yield b"\n"


def _new_path() -> str:
    return f"/tmp/raycluster-kit-{secrets.token_hex(6)}"


def _noise(size: int) -> bytes:
    return random.Random(size).randbytes(size)


async def opening(machine: _Machine) -> None:
    """`open` may be repeated."""
    await gather(machine.runner.open(), machine.runner.open())
    expect_equal("true", await machine.run("true"), (0, b"", b""))


async def streams(machine: _Machine) -> None:
    """The two outputs stay apart and exact, and there is no terminal."""
    script = r"printf 'a\r\nb'; printf 'c\n' >&2; ! [ -t 0 -o -t 1 -o -t 2 ]"
    expect_equal(script, await machine.run("bash", "-c", script), (0, b"a\r\nb", b"c\n"))


async def statuses(machine: _Machine) -> None:
    """The exit status is returned, as 128 + n for signal n and 127 for a missing program."""
    for script, status in (("exit 3", 3), ("exit 255", 255), ("kill -KILL $$", 137)):
        expect_equal(script, (await machine.run("bash", "-c", script))[0], status)
    expect_equal("a missing program", (await machine.run(_new_path()))[0], 127)


async def arguments(machine: _Machine) -> None:
    """Arguments arrive exactly, and no shell reads them."""
    words = ["", "a b", "$HOME", "$(echo no)", "it's", '"', "\\", "*", "~", "a\nb", "é☃", "!x"]
    _, out, _ = await machine.run("printf", r"%s\0", *words)
    expect_equal("the arguments", out.decode(errors="replace").split("\0")[:-1], words)


async def bulk(machine: _Machine) -> None:
    """Any bytes pass in both directions at once, and input is closed when it ends."""
    data = _noise(_BULK)
    source = chunks(*(data[at : at + 50_000] for at in range(0, _BULK, 50_000)))
    status, out, _ = await machine.run("cat", stdin=source)
    expect_equal("the status and size from cat", (status, len(out)), (0, len(data)))
    expect(out == data, "cat gave back other bytes than it was given")


async def live_output(machine: _Machine) -> None:
    """Output reaches the sink while the process runs."""
    async with machine.running("bash", "-c", "echo early; read") as (task, line):
        expect_equal("the first line", line, "early")
    expect_equal("the status", task.result(), 0)


async def unread_input(machine: _Machine) -> None:
    """A process may finish before its input does."""
    for source in (_open_until(asyncio.Event()), chunks(*[bytes(65536)] * 32)):
        expect_equal("echo", await machine.run("echo", "done", stdin=source), (0, b"done\n", b""))


async def concurrency(machine: _Machine) -> None:
    """Calls run side by side, and each gets its own output."""
    async with machine.running("bash", "-c", "echo waiting; read"):
        found = await gather(*(machine.run("echo", str(n)) for n in range(_AT_ONCE)))
    expect_equal("the outputs", found, [(0, b"%d\n" % n, b"") for n in range(_AT_ONCE)])


async def cancelling(machine: _Machine) -> None:
    """Cancelling a call closes the process's input, and does not signal it."""
    note = _new_path()
    async with machine.running("bash", "-c", _NOTE_END_OF_INPUT, note) as (task, _):
        await cancel(task)
    expect(task.cancelled(), "the call did not end as cancelled")
    await machine.expect_note(note, "the process was killed, or its input stayed open")


async def failing_sink(machine: _Machine) -> None:
    """An error of a sink comes out of the call, and closes the process's output."""

    async def refuse(chunk: bytes) -> None:
        raise _Interruption

    argv = ["bash", "-c", _NOTE_END_OF_OUTPUT, _new_path()]
    call = machine.runner.execute(argv, chunks(), refuse, Buffer())
    await expect_error("a sink that raises", _Interruption, call)
    await machine.expect_note(argv[-1], "the process was killed, or its output stayed open")


async def failing_input(machine: _Machine) -> None:
    """An error of the input comes out of the call."""

    async def source() -> AsyncIterator[bytes]:
        yield b"some"
        raise _Interruption

    await expect_error("input that raises", _Interruption, machine.run("cat", stdin=source()))


async def relay_tcp(machine: _Machine) -> None:
    """`relay` copies to and from a port of the machine, and passes on a half-close."""
    await _round_trip(machine, "")


async def relay_unix(machine: _Machine) -> None:
    """`relay` does the same for a Unix socket."""
    await _round_trip(machine, _new_path())


async def _round_trip(machine: _Machine, path: str) -> None:
    data, answer = _noise(300_000), Buffer()
    async with machine.serving(path) as address:
        await machine.runner.relay(address, chunks(data[:10], data[10:]), answer)
    expect_equal("the answer's size", len(answer.data), len(data))
    expect(answer.data == data[::-1], "the answer's bytes were changed")


async def relay_refusal(machine: _Machine) -> None:
    """A refused connection raises `UnreachableError`."""
    async with machine.serving(deaf=True) as closed_port:
        for address in (closed_port, _new_path()):
            call = machine.runner.relay(address, chunks(), Buffer())
            await expect_error(f"relay to {address}", UnreachableError, call)


async def fresh_login(machine: _Machine) -> None:
    """Calls in flight carry on through `open(fresh=True)`."""
    async with machine.running("bash", "-c", "echo waiting; read; exit 5") as (task, _):
        await machine.runner.open(fresh=True)
        expect_equal("a later call", await machine.run("true"), (0, b"", b""))
    expect_equal("the earlier call's status", task.result(), 5)


async def closing(machine: _Machine) -> None:
    """`close` may be repeated."""
    await machine.runner.close()
    await machine.runner.close()


_CHECKS = (
    opening,
    streams,
    statuses,
    arguments,
    bulk,
    live_output,
    unread_input,
    concurrency,
    cancelling,
    failing_sink,
    failing_input,
    relay_tcp,
    relay_unix,
    relay_refusal,
    fresh_login,
    closing,
)
