import asyncio
import hashlib
import random
import shlex
import socket
import tracemalloc

import pytest

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import EngineError, UnreachableError
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script
from raycluster_sdk.runners.streams import Buffer, chunks
from raycluster_sdk.runners.tunnel import Tunnel
from tests.support.containers import docker, eventually, free_port, never, run

MIB = 1024 * 1024


@pytest.fixture
def container(start_container, home):
    return start_container("--volume", f"{home}:/shared")


@pytest.fixture
def runner(engine, container):
    return ContainerRunner(engine, container, "node")


@pytest.fixture
def relaying(engine, start_container, home):
    """A runner that shares this machine's loopback, and its container."""
    name = start_container("--volume", f"{home}:/shared", network="host")
    return ContainerRunner(engine, name, "node"), name


async def becomes_idle(container):
    async def idle():
        listed = await asyncio.to_thread(docker, "top", container, "-o", "pid,stat,comm")
        return len(listed.splitlines()) == 2

    await eventually(idle)


async def test_streams_and_status_come_back_apart(runner):
    assert isinstance(runner, CommandRunner)
    await runner.open(fresh=True)
    data = random.Random(0).randbytes(300_000) + b"\x1e"
    assert await run(runner, "cat; printf oops >&2; exit 7", b"", data) == (7, data, b"oops")


async def test_arguments_stay_text(runner):
    words, out = ["", "a b", "$(id)", "'\"\n", "-x", "é*"], Buffer()
    argv = ["bash", "-c", 'printf "%s|" "$@"', "-", *words]
    assert await runner.execute(argv, chunks(), out, out) == 0
    assert out.text() == "|".join(words) + "|"


@pytest.mark.parametrize(("script", "status"), [("kill -9 $$", 137), ("kill 0", 143)])
async def test_a_signal_is_reported_as_a_status(runner, script, status):
    assert await run(runner, script) == (status, b"", b"")


async def test_a_missing_program_is_status_127(runner):
    said = Buffer()
    assert await runner.execute(["nonesuch"], chunks(), Buffer(), said) == 127
    assert "nonesuch" in said.text()


async def test_runs_as_the_given_user(engine, container):
    runner = ContainerRunner(engine, container, "node", user="ray")
    assert await run(runner, "echo $UID $HOME") == (0, b"1000 /home/ray\n", b"")
    with pytest.raises(EngineError, match="nobody-here"):
        await run(ContainerRunner(engine, container, "node", user="nobody-here"), ":")


async def test_an_image_without_bash_gets_the_remedy(runner):
    await run(runner, "mv /bin/bash /bin/gone")
    with pytest.raises(EngineError, match="needs bash"):
        await run(runner, ":")


async def test_a_process_may_end_before_its_input(runner, container):
    async def endless():
        while True:
            yield bytes(MIB)

    for source in (endless(), never()):
        out = Buffer()
        assert await runner.execute(["head", "-c", "0"], source, out, out) == 0
    out = Buffer()
    assert await runner.execute(["head", "-c", str(3 * MIB)], endless(), out, out) == 0
    assert len(out.data) == 3 * MIB
    await becomes_idle(container)


async def test_many_calls_at_once(runner):
    scripts = (run_script(runner, "node", "counting", f"echo {n}") for n in range(20))
    assert await asyncio.gather(*scripts) == [b"%d\n" % n for n in range(20)]


async def test_a_large_stream_is_held_back_in_both_directions(runner):
    block, count = random.Random(0).randbytes(MIB), 128
    sent, received, lead = hashlib.sha1(), hashlib.sha1(), 0

    async def source():
        nonlocal lead
        for _ in range(count):
            sent.update(block)
            lead += MIB
            assert lead < 32 * MIB
            yield block

    async def sink(chunk):
        nonlocal lead
        if received.digest() == hashlib.sha1().digest():
            await asyncio.sleep(1)
        received.update(chunk)
        lead -= len(chunk)

    tracemalloc.start()
    try:
        assert await runner.execute(["cat"], source(), sink, Buffer()) == 0
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert received.digest() == sent.digest()


async def test_a_stalled_reader_loses_no_output(runner):
    """Docker gives up on the output of an exec two seconds after its end."""

    async def length_read(size):
        out = Buffer()

        async def sink(chunk):
            if not out.data:
                await asyncio.sleep(4)
            await out(chunk)

        await runner.execute(["head", "-c", str(size), "/dev/zero"], chunks(), sink, sink)
        return len(out.data)

    sizes = range(400_000, 2_400_000, 100_000)
    assert await asyncio.gather(*map(length_read, sizes)) == list(sizes)


async def test_cancelling_closes_the_input_and_sends_no_signal(runner, container, home):
    out = Buffer()
    argv = ["bash", "-c", "echo up; cat; sleep 1; echo lived >/shared/note"]
    call = asyncio.create_task(runner.execute(argv, never(), out, out))
    await eventually(lambda: asyncio.sleep(0, out.data))
    await cancel(call)
    assert call.cancelled()
    await becomes_idle(container)
    assert (home / "note").read_text() == "lived\n"


async def test_a_failing_sink_closes_the_output(runner, container):
    async def sink(chunk):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        await runner.execute(["yes"], chunks(), sink, sink)
    await becomes_idle(container)


async def test_a_failing_source_comes_out(runner, container):
    async def source():
        yield b"some"
        raise OSError("bad sector")

    with pytest.raises(OSError, match="bad sector"):
        await runner.execute(["cat"], source(), Buffer(), Buffer())
    await becomes_idle(container)


async def test_a_background_process_outlives_its_script(runner, home):
    script = "{ sleep 1; echo lived >/shared/note; } & echo started"
    assert await run_script(runner, "node", "starting", script) == b"started\n"
    await eventually(lambda: asyncio.sleep(0, (home / "note").exists()))


async def test_a_cut_link_is_not_success_and_the_next_call_works(docker_socket, container):
    class Cuttable(ProcessRunner):
        async def relay(self, address, incoming, outgoing):
            async def forward(chunk):
                if b"cut here" in chunk:
                    # Long enough for the process to end with status 0.
                    await asyncio.sleep(0.5)
                    raise UnreachableError("host", "cable pulled")
                await outgoing(chunk)

            await super().relay(address, incoming, forward)

    tunnel = Tunnel(Cuttable(), docker_socket)
    engine = await Engine.from_client(f"unix://{await tunnel.listen_unix()}")
    try:
        runner = ContainerRunner(engine, container, "node")
        with pytest.raises(UnreachableError, match="cut off"):
            await run(runner, "sleep 0.1; echo cut here")
        assert await run(runner, "echo again") == (0, b"again\n", b"")
    finally:
        await engine.close()
        await tunnel.close()


async def test_a_stopped_or_missing_container_is_unreachable(engine, runner, container):
    async def stop(chunk):
        await engine.request("POST", f"containers/{container}/stop", params={"t": 0})

    with pytest.raises(UnreachableError):
        await runner.execute(["bash", "-c", "echo up; sleep 100"], never(), stop, stop)
    for each in (runner, ContainerRunner(engine, f"{container}-gone", "node")):
        with pytest.raises(UnreachableError, match=container):
            await each.open()
        with pytest.raises(UnreachableError):
            await run(each, ":")


@pytest.mark.parametrize("helper", ["perl", "python"])
@pytest.mark.parametrize("kind", ["tcp", "unix"])
async def test_relay_passes_on_a_half_close(engine, start_container, images, home, kind, helper):
    async def reverse(reader, writer):
        writer.write((await reader.read())[::-1])
        writer.close()

    options = ["--volume", f"{home}:/shared", *shlex.split(" ".join(images.run_options))]
    image = {"image": images.v1} if helper == "python" else {}
    container = start_container(*options, network="host", **image)
    runner = ContainerRunner(engine, container, "node")
    assert (await run(runner, "command -v perl"))[0] == (0 if helper == "perl" else 1)
    if kind == "tcp":
        server = await asyncio.start_server(reverse, "127.0.0.1", 0)
        address = server.sockets[0].getsockname()
    else:
        server, address = await asyncio.start_unix_server(reverse, home / "s"), "/shared/s"
    data, out = random.Random(0).randbytes(3 * MIB), Buffer()
    async with server:
        await runner.relay(address, chunks(data), out)
    assert out.data == data[::-1]
    await becomes_idle(container)


async def test_relay_ends_when_the_peer_closes(relaying):
    def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    (runner, container), out = relaying, Buffer()
    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        await runner.relay(server.sockets[0].getsockname(), never(), out)
    assert out.data == b"hello"
    await becomes_idle(container)


async def test_a_cancelled_relay_leaves_no_process_though_the_peer_stays(relaying):
    runner, container = relaying
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        call = asyncio.create_task(runner.relay(listener.getsockname(), never(), Buffer()))
        peer, _ = await asyncio.get_running_loop().sock_accept(listener)
        with peer:
            await cancel(call)
            await becomes_idle(container)


async def test_a_refused_relay_is_unreachable(runner):
    with pytest.raises(UnreachableError, match=r"127.0.0.1:\d+: Connection refused"):
        await runner.relay(("127.0.0.1", free_port()), never(), Buffer())
    with pytest.raises(UnreachableError, match="/none: No such file"):
        await runner.relay("/none", never(), Buffer())
