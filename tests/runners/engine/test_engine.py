import asyncio
import contextlib
import hashlib
import json
import pickle
import select
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest
from aiohttp import web

from raycluster_sdk.errors import EngineError, UnreachableError
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.archives import read_file
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.pulling import pull
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.tunnel import Tunnel
from tests.support.containers import closing, free_port, run


@pytest.fixture
async def mock_engine(home):
    """Serves an engine at a path, which tells that path as its name."""
    async with contextlib.AsyncExitStack() as servers:

        async def serve(name, version="1.52", pull=None):
            async def about(request):
                return web.json_response({"ApiVersion": version, "Name": name})

            app = web.Application()
            app.router.add_get("/version", about)
            app.router.add_get(f"/v{version}/version", about)
            app.router.add_get(f"/v{version}/info", about)
            app.router.add_post(f"/v{version}/images/create", pull or about)
            server = web.AppRunner(app)
            await server.setup()
            servers.push_async_callback(server.cleanup)
            (home / name).parent.mkdir(exist_ok=True)
            await web.UnixSite(server, str(home / name)).start()
            return f"unix://{home / name}"

        yield serve


async def name_of(connecting):
    async with closing(await connecting) as engine:
        return (await engine.request("GET", "info"))["Name"]


def add_context(folder, name, url):
    key = hashlib.sha256(name.encode()).hexdigest()
    meta = folder / "contexts/meta" / key / "meta.json"
    meta.parent.mkdir(parents=True)
    meta.write_text(json.dumps({"Name": name, "Endpoints": {"docker": {"Host": url}}}))
    return folder / "contexts/tls" / key / "docker"


async def test_requests_and_refusals(engine, start_container):
    name = start_container()
    assert engine.is_local
    listed = await engine.request("GET", "containers/json", params={"filters": {"name": [name]}})
    assert [each["Names"] for each in listed] == [[f"/{name}"]]
    assert await engine.request("POST", f"containers/{name}/start") is None
    assert await engine.request("GET", f"containers/{name}?#/json", missing_ok=True) is None
    with pytest.raises(EngineRefusal, match=r"this machine.*running") as caught:
        await engine.request("DELETE", f"containers/{name}", missing_ok=True)
    assert pickle.loads(pickle.dumps(caught.value)).status == 409
    await engine.close()
    with pytest.raises(UnreachableError, match="closed"):
        await engine.request("GET", "info")


async def test_reads_files_of_a_stopped_container(engine, start_container):
    name = start_container()
    script = "echo hi >'/tmp/a &b'; ln -s 'a &b' /tmp/link; : >/tmp/empty"
    await run(ContainerRunner(engine, name, "node"), script)
    await engine.request("POST", f"containers/{name}/stop", params={"t": 0})
    expected = {
        "a &b": b"hi\n",
        "link": b"hi\n",
        "empty": b"",
        "no": None,
        "": None,
        "link/x": None,
    }
    assert {path: await read_file(engine, name, f"/tmp/{path}") for path in expected} == expected
    assert await read_file(engine, f"{name}-gone", "/etc/passwd") is None


async def test_the_client_chooses_as_the_docker_cli_does(home, mock_engine, monkeypatch):
    folder = home / "elsewhere"
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    for name in ("current", "named"):
        add_context(folder, name, await mock_engine(name))
    (folder / "config.json").write_text('{"currentContext": "current"}')
    assert await name_of(Engine.from_client(None)) == "current"
    monkeypatch.setenv("DOCKER_CONTEXT", "named")
    assert await name_of(Engine.from_client(None)) == "named"
    monkeypatch.setenv("DOCKER_HOST", await mock_engine("variable"))
    assert await name_of(Engine.from_client(None)) == "variable"
    assert await name_of(Engine.from_client(await mock_engine("given"))) == "given"


async def test_the_client_finds_rootless_sockets(home, mock_engine, monkeypatch):
    monkeypatch.setattr("raycluster_sdk.runners.engine.address._DOCKER_SOCKET", f"{home}/none")
    await mock_engine("docker.sock")
    await mock_engine("podman/podman.sock")
    assert await name_of(Engine.from_client(None)) == "docker.sock"
    assert await name_of(Engine.from_client(None, podman=True)) == "podman/podman.sock"


async def test_a_host_uses_the_engine_of_its_login(docker_socket, home, mock_engine):
    await mock_engine("docker.sock")
    await mock_engine("podman/podman.sock")
    host = ProcessRunner()
    assert await name_of(Engine.on_host(host, "gpu1")) == "docker.sock"
    assert await name_of(Engine.on_host(host, "gpu1", podman=True)) == "podman/podman.sock"
    add_context(home / ".docker", "mine", await mock_engine("context"))
    (home / ".docker/config.json").write_text('{"currentContext": "mine"}')
    assert await name_of(Engine.on_host(host, "gpu1")) == "context"
    (home / ".bashrc").write_text(f"export DOCKER_HOST={await mock_engine('variable')}")
    assert await name_of(Engine.on_host(host, "gpu1")) == "variable"


async def test_an_ssh_address_goes_through_the_callback(home, mock_engine):
    events = []

    class Host(ProcessRunner):
        async def close(self):
            events.append("closed")

    def ssh(destination):
        events.append(destination)
        return Host()

    await mock_engine("far")
    assert await name_of(Engine.from_client(f"ssh://me@box:2222{home}/far", ssh=ssh)) == "far"
    with pytest.raises(EngineError, match="no container engine on box"):
        await Engine.from_client(f"ssh://box{home}/none", ssh=ssh)
    assert events == ["me@box:2222", "closed", "box", "closed"]


@pytest.mark.parametrize("where", ["client", "host"])
async def test_each_unusable_engine_has_its_remedy(home, mock_engine, monkeypatch, where):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{home}/stale")
    await mock_engine("old", version="1.40")
    await mock_engine("odd", version="new")
    remedies = {
        "none": "no container engine.*install Docker",
        "stale": "does not answer.*systemctl start docker",
        "old": "API 1.40.*upgrade",
        "odd": "does not speak the Engine API",
    }
    for name, remedy in remedies.items():
        monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/{name}")
        with pytest.raises(EngineError, match=remedy):
            if where == "client":
                await Engine.from_client(None)
            else:
                await Engine.on_host(ProcessRunner(), "gpu1")


@pytest.mark.parametrize(
    "url", ["fd://", "tcp://127.0.0.1:port", "tcp://[", "ssh://", "ssh://me:hunter2@box"]
)
async def test_a_bad_address_is_explained(home, url):
    with pytest.raises(EngineError, match="not the address of an engine") as caught:
        await Engine.from_client(url)
    assert "hunter2" not in str(caught.value)


async def test_a_missing_context_or_a_broken_config_is_explained(home, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(home))
    (home / "config.json").write_text("{")
    with pytest.raises(EngineError, match=r"cannot read .*config\.json"):
        await Engine.from_client(None)
    monkeypatch.setenv("DOCKER_CONTEXT", "gone")
    with pytest.raises(EngineError, match="no Docker context gone"):
        await Engine.from_client(None)


async def test_a_dead_link_is_unreachable(docker_socket, home):
    with pytest.raises(UnreachableError, match="check the address"):
        await Engine.from_client(f"tcp://127.0.0.1:{free_port()}")
    tunnel = Tunnel(ProcessRunner(), docker_socket)
    url = f"tcp://127.0.0.1:{await tunnel.listen_tcp()}"
    async with closing(await Engine.from_client(url)) as engine:
        assert not engine.is_local
        await tunnel.close()
        with pytest.raises(UnreachableError, match=url):
            await engine.request("GET", "info")


@pytest.mark.parametrize(
    ("ending", "error", "said"),
    [
        (b'{"error": "no space left"}\n', EngineRefusal, "cannot pull app:1.*no space left"),
        (b"", EngineRefusal, "cannot pull app:1.*without the image"),
        (None, UnreachableError, "while pulling app:1"),
    ],
)
async def test_a_pull_that_stops_halfway_fails(mock_engine, ending, error, said):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        line = {"status": "Downloading", "id": "a", "progressDetail": {"current": 1, "total": 2}}
        await response.write(json.dumps(line).encode() + b"\r\n")
        if ending is None:
            request.transport.close()
        else:
            await response.write(ending)
        return response

    url = await mock_engine("mock", pull=answer)
    async with closing(await Engine.from_client(url)) as engine:
        with pytest.raises(error, match=said):
            await pull(engine, "app:1", lambda done, total: None)


@pytest.fixture
def tls_front(docker_socket, home):
    """The engine behind TLS with client certificates, which are in `home / "certs"`."""
    certs = home / "certs"
    certs.mkdir()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=certs, check=True, capture_output=True)
    (certs / "ca.pem").write_bytes((certs / "cert.pem").read_bytes())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certs / "ca.pem")
    context.load_cert_chain(certs / "cert.pem", certs / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED

    def forward(connection, *_):
        with (
            contextlib.suppress(OSError),
            context.wrap_socket(connection, server_side=True) as client,
            socket.socket(socket.AF_UNIX) as engine,
        ):
            engine.connect(docker_socket)
            peers = {client: engine, engine: client}
            while engine in peers:
                for ready in select.select(list(peers), [], [])[0]:
                    if data := ready.recv(65536):
                        peers[ready].sendall(data)
                    elif peers.pop(ready) is engine:
                        engine.shutdown(socket.SHUT_WR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"tcp://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.mark.parametrize("source", ["variables", "context"])
async def test_tls_carries_an_exec(start_container, home, tls_front, monkeypatch, source):
    name = start_container()
    with monkeypatch.context() as patch:
        if source == "variables":
            patch.setenv("DOCKER_HOST", tls_front)
            patch.setenv("DOCKER_TLS_VERIFY", "1")
            with pytest.raises(UnreachableError, match="certificate"):
                await Engine.from_client(None)
            patch.setenv("DOCKER_CERT_PATH", str(home / "certs"))
        else:
            folder = add_context(home / ".docker", "far", tls_front)
            folder.parent.mkdir(parents=True)
            folder.symlink_to(home / "certs")
            patch.setenv("DOCKER_CONTEXT", "far")
        engine = await Engine.from_client(None)
    async with closing(engine):
        runner = ContainerRunner(engine, name, "node")
        async with asyncio.timeout(30):
            assert await run(runner, "wc -c", bytes(3_000_000)) == (0, b"3000000\n", b"")
