import asyncio
import os
import shutil
import subprocess

import pytest

from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.archives import read_file
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.engine.pulling import registry_digest
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.streams import Buffer, chunks
from tests.support.containers import closing, free_port, never, run, serving, small_system
from tests.support.needs import require


@pytest.fixture
def podman(home):
    """A service with a store of its own, which holds `localhost/small`."""
    require(shutil.which("podman") and os.geteuid() == 0, "needs podman, and root")
    command = ["podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs"]
    command += [f"--{name}={home}/{name}" for name in ("root", "runroot", "tmpdir")]
    importing = [*command, "import", "--change", "ENV PATH=/bin", "-", "localhost/small"]
    subprocess.run(importing, input=small_system(), check=True, capture_output=True)
    (home / "podman").mkdir()
    path = f"{home}/podman/podman.sock"
    with serving([*command, "system", "service", "--time=0", f"unix://{path}"], path):
        yield
        subprocess.run([*command, "rm", "-af", "--time=0"], check=True, capture_output=True)


async def test_podman_runs_commands_and_relays(podman):
    host = ProcessRunner()
    options = ["--net host --ulimit nofile=1024 --ulimit nproc=1024 -e A=b"]
    body = await expand_run_options(host, "host", options)
    body |= {"Image": "localhost/small", "Cmd": ["sleep", "infinity"]}

    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.close()

    async with closing(await Engine.on_host(host, "host", podman=True)) as engine:
        await engine.request("POST", "containers/create", params={"name": "node"}, body=body)
        await engine.request("POST", "containers/node/start")
        runner, data, out = ContainerRunner(engine, "node", "node"), bytes(5_000_000), Buffer()
        script = "cat; echo $A >&2; echo hi >/tmp/a; ln -s a /tmp/link; exit 3"
        assert await run(runner, script, data) == (3, data, b"b\n")
        async with await asyncio.start_server(shout, "127.0.0.1", 0) as server:
            await runner.relay(server.sockets[0].getsockname(), chunks(b"ping"), out)
        assert out.data == b"PING"
        with pytest.raises(UnreachableError, match="refused"):
            await runner.relay(("127.0.0.1", free_port()), never(), out)
        assert await registry_digest(engine, f"127.0.0.1:{free_port()}/app") is None
        await engine.request("POST", "containers/node/stop", params={"t": 0})
        found = [await read_file(engine, "node", f"/tmp/{name}") for name in ("a", "link", "none")]
        assert found == [b"hi\n", b"hi\n", None]
        with pytest.raises(UnreachableError):
            await run(runner, ":")
