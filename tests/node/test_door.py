"""The front door on a real host, before two plain HTTP servers."""

import asyncio
import collections
import shlex
import socket

import aiohttp
import attrs
import pytest

from raycluster_sdk import CommandError, DockerProvider, LocalProvider
from raycluster_sdk.model.door import Backend, FrontDoor
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.state import Container, Head, Node, NodeState
from raycluster_sdk.node.connections import Connections
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import eventually
from tests.support.real import leftovers, local_docker, on_engine

SERVERS = """
import os, threading, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "8")
        self.end_headers()
        self.wfile.write(b"%d" % self.server.server_port)
        while self.path == "/slow" and not os.path.exists("/tmp/enough"):
            time.sleep(0.02)
        self.wfile.write(b" end")

    def do_POST(self):
        with open("/tmp/posts", "a") as file:
            file.write("x")
        self.close_connection = True

for port in (9001, 9002):
    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever).start()
while not os.path.exists("/tmp/end"):
    time.sleep(0.05)
os._exit(0)
"""
A, B = Backend("a", ("127.0.0.1", 9001), 100), Backend("b", ("127.0.0.1", 9002), 0)


def weighted(a, b):
    return attrs.evolve(A, weight=a), attrs.evolve(B, weight=b)


@pytest.fixture
async def door(rack):
    rack[0].run(f"setsid python -c {shlex.quote(SERVERS)} &>/dev/null </dev/null &")
    await eventually(lambda: {9001, 9002} <= set(rack[0].listening()))
    layout, provider = Layout(rack.config(workers=())), LocalProvider()
    await provider.open()
    yield provider.driver(Node(layout.spec(layout.head), NodeState(), Head())).door()
    await provider.close()


async def test_weights_change_under_open_connections_and_outlast_the_process(door, rack):
    host, wanted = rack[0], FrontDoor(host="0.0.0.0", port=8000)
    url = f"http://{host.ip}:8000"

    async def shares(url=url):
        counts = collections.Counter()
        for _ in range(20):
            async with session.get(url) as reply:
                counts[(await reply.text())[:4]] += 1
        return counts

    assert await door.state() is None
    await door.open(wanted, Launcher.PROCESS, [A])
    async with aiohttp.ClientSession() as session, session.get(f"{url}/slow") as slow:
        assert await slow.content.read(4) == b"9001"
        await door.set_backends(weighted(50, 50))
        assert await shares() == {"9001": 10, "9002": 10}
        await door.set_backends(weighted(0, 100))
        assert await shares() == {"9002": 20}
        assert [(x.weight, x.open) for x in (await door.state()).backends] == [(0, 1), (100, 0)]

        # A request that has arrived is not sent again, even with another backend at hand.
        await door.set_backends(weighted(50, 50))
        with pytest.raises(aiohttp.ClientError):
            await session.post(url, raise_for_status=True)
        assert host.path("/tmp/posts").read_text() == "x"
        # One that could not be sent is.
        await door.set_backends([attrs.evolve(A, address=("127.0.0.1", 9003)), weighted(0, 1)[1]])
        assert await shares() == {"9002": 20}

        await door.open(FrontDoor(host="127.0.0.1", port=8001), Launcher.PROCESS, weighted(0, 100))
        assert await shares("http://{}:{}".format(*await door.forward())) == {"9002": 20}
        assert 8000 not in host.listening()
        host.path("/tmp/enough").touch()
        assert await slow.read() == b" end"

    answer = await door.ask(A.address, "/a b", 5)
    assert (answer.status, answer.text[:4], answer.from_replica) == (200, "9001", True)
    assert (await door.ask(("127.0.0.1", 9003), "/", 5)).status is None

    await door.set_backends(weighted(30, 70))
    pids = [str(pid) for pid, line in host.processes().items() if "door.cfg" in line]
    host.run(f"kill -9 {' '.join(pids)}")
    assert not (await door.state()).running

    async def is_back():
        state = await door.state()
        return state.running and state

    assert (await eventually(is_back, 20)).backends == weighted(30, 70)

    with pytest.raises(CommandError, match="9001"):
        await door.open(FrontDoor(host="127.0.0.1", port=9001), Launcher.PROCESS, [B])
    await door.remove()
    host.path("/tmp/end").touch()
    await asyncio.sleep(0.2)
    assert host.run("find ~/.local -type f") == ""
    assert [each for each in leftovers(host) if "door" in each] == []


@pytest.mark.slow
@pytest.mark.parametrize("internal", [True, False])
async def test_without_a_host_it_has_a_container_that_needs_only_bash(internal, images):
    config = on_engine(images, "door", internal=internal)
    state = NodeState(container=Container(id="", image_id=images.nonroot, running=False))
    head = Node(Layout(config).spec("head"), state, Head())
    connections, provider = Connections(), DockerProvider()
    network, door = await connections.place(head).network(), provider.driver(head).door()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    async def status():
        url = "http://{}:{}".format(*await door.forward())
        async with aiohttp.ClientSession() as session, session.get(url) as reply:
            return reply.status

    async def runs():
        return (await door.state()).running

    await provider.open()
    try:
        await network.join(head.spec)
        await door.open(FrontDoor(host="127.0.0.1", port=port), Launcher.PROCESS, [B])
        assert await status() == 503
        assert ((await door.forward())[1] == port) is not internal
        await door.set_backends(weighted(0, 7))
        name = local_docker(f"stop $(docker ps -q --filter name={config.cluster_name})")
        stopped = await door.state()
        assert (stopped.running, set(stopped.backends)) == (False, set(weighted(0, 7)))
        local_docker(f"start {name}")
        await eventually(runs)
        assert set((await door.state()).backends) == set(weighted(0, 7))
    finally:
        await door.remove()
        await network.remove_if_unused()
        await provider.close()
        await connections.close()
    assert local_docker(f"ps -aq --filter name={config.cluster_name}") == ""
