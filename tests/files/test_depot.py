"""Large mounts from host to host, with folders on this machine for the hosts."""

import asyncio
import contextlib
import json
import random
import socket
import ssl
from types import SimpleNamespace

import attrs
import pytest

from raycluster_sdk.concurrency import gather
from raycluster_sdk.files import depot as depots
from raycluster_sdk.files.courier import Courier, Peers
from raycluster_sdk.files.scan import Scanner
from tests.files.helpers import Node, odd_tree, snapshot, write

SIZE = 3 * 2**20
NOISE = random.Random(0).randbytes(SIZE)


class Hosts:
    """Nodes in one apply."""

    def __init__(self, folder, trees):
        self.trees, self.notices, self.address = trees, [], "127.0.0.1"
        self.nodes = [Node(write(folder / name, {}), folder / f"{name}-state") for name in "abc"]
        mounts = {target: SimpleNamespace(tree=tree) for target, tree in trees.items()}
        spec = SimpleNamespace(login=None, settings=SimpleNamespace(file_mounts=mounts))
        self.peers = Peers(dict.fromkeys("abc", spec), lambda name: [0])

    async def sync(self, index):
        node = self.nodes[index]
        node.site, node.trees = attrs.evolve(node.site, node="abc"[index]), self.trees
        courier = Courier(node.site, self.address, self.peers, self.notices.append)
        assert await node.send(self.trees, courier=courier) >= SIZE

    @property
    def copies(self):
        return round(sum(node.runner.sent for node in self.nodes) / SIZE)

    @property
    def depot(self):
        return self.peers.depot

    def ticket(self):
        return json.loads(self.depot.ticket(next(iter(self.depot.uploads.values()))))


@pytest.fixture
async def hosts(tmp_path):
    (tmp_path / "weights").write_bytes(NOISE)
    made = Hosts(tmp_path, {"~/model": await Scanner().scan(tmp_path / "weights")})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(made.peers.close)
        yield made


async def test_a_folder_crosses_once_and_is_owned_as_ever(tmp_path):
    source = odd_tree(tmp_path / "source")
    (source / "big").write_text(NOISE[: SIZE // 2].hex())
    hosts = Hosts(tmp_path, {"~/app": await Scanner().scan(source)})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(hosts.peers.close)
        await gather(hosts.sync(0), hosts.sync(1))
        await hosts.sync(2)
        port = hosts.ticket()["port"]
    assert (hosts.copies, hosts.notices) == (1, [])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    for node in hosts.nodes:
        assert snapshot(node.home / "app") == snapshot(source)
    await node.assert_settled()
    write(node.home / "app", {"theirs": "kept"})
    await node.sync({})
    assert list(snapshot(node.home / "app")) == ["theirs"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("content", "not what was sent"),
        ("token", "not what was sent"),
        ("certificate", "CERTIFICATE_VERIFY_FAILED"),
        ("gone", "its server has ended"),
    ],
)
async def test_a_failed_fetch_gives_way_to_a_direct_copy(hosts, fault, reason):
    await hosts.sync(0)
    if fault == "content":
        next(iter(hosts.depot.uploads.values())).digest = "0" * 64
    elif fault == "token":
        hosts.depot._token = "0" * 64
    elif fault == "certificate":
        hosts.depot._certificate = depots._make_identity()[1]
    else:
        await hosts.depot.close()
    await hosts.sync(1)
    assert (hosts.nodes[1].home / "model").read_bytes() == NOISE
    await hosts.nodes[1].assert_settled()
    (notice,) = hosts.notices
    assert "~/model is sent directly" in notice and reason in notice
    assert hosts.copies == 2


async def test_the_depot_speaks_only_tls_and_only_for_its_token(hosts):
    await hosts.sync(0)
    ticket = hosts.ticket()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=ticket["certificate"])

    async def received(token, tls):
        reader, writer = await asyncio.open_connection("127.0.0.1", ticket["port"], ssl=tls)
        writer.write(f"{token}0\n".encode())
        try:
            return len(await reader.read())
        except ConnectionResetError:
            return 0
        finally:
            writer.transport.abort()

    assert await received(ticket["token"], context) > SIZE
    assert await received("0" * 64, context) == 0
    assert await received(ticket["token"], None) < 100


async def test_a_host_that_cannot_listen_is_no_depot(hosts):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        hosts.peers.spare_ports = lambda name: [taken.getsockname()[1]]
        await gather(hosts.sync(0), hosts.sync(1))
    assert hosts.copies == 2
    assert ["already in use" in notice for notice in hosts.notices] == [True, True]


async def test_a_source_that_changed_leaves_every_node_unfinished(hosts, tmp_path):
    (tmp_path / "weights").write_bytes(NOISE[::-1])
    await hosts.sync(0)
    await hosts.sync(1)
    assert hosts.copies == 1
    for node in hosts.nodes[:2]:
        assert (await node.check())["~/model"].digest is None


async def test_a_node_with_no_one_to_share_with_starts_no_depot(hosts):
    del hosts.peers.waiting["b"], hosts.peers.waiting["c"]
    await hosts.sync(0)
    assert (hosts.peers.depot, hosts.notices) == (None, [])
