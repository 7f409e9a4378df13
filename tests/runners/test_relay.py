"""Sockets on a runner's machine, reached directly and through a tunnel."""

import asyncio
import contextlib
import os
import random
import shlex
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ConflictError, UnreachableError
from raycluster_sdk.runners.streams import Buffer, chunks
from raycluster_sdk.runners.tunnel import Tunnel
from tests.runners.calls import endless, eventually, sh, started

# Answers only after a half-close, with what it was sent. Holds a port that nothing listens on.
SERVER = """
import os, socket, socketserver as s, sys, threading
class Echo(s.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())
servers = s.ThreadingTCPServer(("127.0.0.1", 0), Echo), s.ThreadingUnixStreamServer("s", Echo)
deaf = socket.socket()
deaf.bind(("127.0.0.1", 0))
for server in servers:
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"{servers[0].server_address[1]} {deaf.getsockname()[1]} {os.path.abspath('s')}", flush=True)
if "--stay" in sys.argv:
    threading.Event().wait()
sys.stdin.read()
os._exit(0)
"""


@contextlib.asynccontextmanager
async def echo_server(runner, *flags):
    task, line = await started(runner, shlex.join([sys.executable, "-c", SERVER, *flags]))
    port, deaf_port, path = line.split(maxsplit=2)
    try:
        yield ("127.0.0.1", int(port)), path, ("127.0.0.1", int(deaf_port))
    finally:
        await cancel(task)


async def exchange(runner, address, data=b"hello"):
    answer = Buffer()
    await runner.relay(address, chunks(data), answer)
    return answer.data


async def ask(opening, data=b"hello"):
    reader, writer = await opening
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(data)
        writer.write_eof()
        return await reader.read()
    return b""


async def test_bytes_and_half_closes_pass_over_tcp_and_unix_sockets(runner):
    data = random.Random(3).randbytes(12_000_000)
    async with echo_server(runner) as (tcp, unix, _):
        assert await exchange(runner, tcp, data) == data
        assert await exchange(runner, unix, data) == data


async def test_refusals_say_where_and_why(runner):
    async with echo_server(runner) as (_, unix, deaf):
        with pytest.raises(UnreachableError, match=f"port {deaf[1]}: Connection refused"):
            await exchange(runner, deaf)
        with pytest.raises(UnreachableError, match=r"s-missing: .*[Nn]o such"):
            await exchange(runner, f"{unix}-missing")


async def test_a_sinks_own_error_is_not_blamed_on_the_host(runner):
    async def sink(_):
        raise OSError("disk full")

    async with echo_server(runner) as (tcp, _, _):
        with pytest.raises(OSError, match="disk full"):
            await runner.relay(tcp, chunks(b"x"), sink)


async def test_a_tunnel_serves_many_clients_and_cleans_up(runner):
    big = random.Random(4).randbytes(8_000_000)
    async with echo_server(runner) as (tcp, unix, _):
        by_port, by_path = Tunnel(runner, unix), Tunnel(runner, tcp)
        port, path = await by_port.listen_tcp(), await by_path.listen_unix()
        assert Path(path).parent.stat().st_mode & 0o777 == 0o700
        for _ in range(5):
            asks = (ask(asyncio.open_connection("127.0.0.1", port), b"%d" % n) for n in range(4))
            assert await asyncio.gather(*asks) == [b"0", b"1", b"2", b"3"]
        assert await ask(asyncio.open_unix_connection(path), big) == big
        with pytest.raises(ConflictError, match=f"local port {port}"):
            await Tunnel(runner, tcp).listen_tcp(port)

        reader, writer = await asyncio.open_unix_connection(path)
        await sh(runner, "true")
        for tunnel in (by_port, by_path, by_path):
            await tunnel.close()
        with contextlib.closing(writer):
            assert await reader.read() == b""
        assert not os.path.exists(Path(path).parent)
        assert by_port.last_error is by_path.last_error is None


async def test_a_tunnel_keeps_the_reason_for_a_refusal(runner):
    async with echo_server(runner) as (_, _, deaf), contextlib.AsyncExitStack() as stack:
        tunnel = Tunnel(runner, deaf)
        stack.push_async_callback(tunnel.close)
        assert await ask(asyncio.open_unix_connection(await tunnel.listen_unix())) == b""
        assert "refused" in str(tunnel.last_error)


async def test_a_tunnel_outlives_a_dropped_link_and_a_relay_does_not(rack, connect):
    runner = connect()
    async with echo_server(runner, "--stay") as (tcp, _, _), contextlib.AsyncExitStack() as stack:
        tunnel = Tunnel(runner, tcp)
        stack.push_async_callback(tunnel.close)
        path = await tunnel.listen_unix()
        relay = asyncio.create_task(runner.relay(tcp, endless(), Buffer()))
        assert await ask(asyncio.open_unix_connection(path)) == b"hello"
        rack[0].drop_ssh()
        with pytest.raises(UnreachableError, match="lost"):
            await relay
        assert await ask(asyncio.open_unix_connection(path)) == b"hello"


async def test_forbidden_forwarding_is_told_from_other_refusals(rack, connect):
    runner = connect()
    async with echo_server(runner, "--stay") as (tcp, unix, _):
        rack[0].configure_sshd("AllowTcpForwarding no", "AllowStreamLocalForwarding no")
        await runner.open(fresh=True)
        for address in (tcp, unix):
            with pytest.raises(UnreachableError, match=r"sshd forbids forwarding; set AllowTcp"):
                await exchange(runner, address)

        rack[0].configure_sshd()
        await runner.open(fresh=True)
        rack[0].run(f"chmod 0 {unix}")
        with pytest.raises(UnreachableError, match=r"/s: permission denied$"):
            await exchange(runner, unix)
        rack[0].run(f"chmod 700 {unix}; kill {' '.join(map(str, rack[0].processes()))}")
        await eventually(lambda: not rack[0].processes())
        with pytest.raises(UnreachableError, match=r"/s: connection refused$"):
            await exchange(runner, unix)


@pytest.mark.parametrize("turns", range(5))
async def test_a_client_that_comes_as_the_tunnel_closes_is_not_left_waiting(turns):
    tunnel = Tunnel(SimpleNamespace(relay=lambda *_: asyncio.Event().wait()), "unused")
    with socket.create_connection(("127.0.0.1", await tunnel.listen_tcp()), timeout=2) as client:
        for _ in range(turns):
            await asyncio.sleep(0)
        await tunnel.close()
        with contextlib.suppress(ConnectionResetError):
            assert await asyncio.to_thread(client.recv, 1) == b""
