"""Shared by the tests of engines and containers."""

import asyncio
import contextlib
import io
import os
import re
import secrets
import shutil
import socket
import subprocess
import tarfile
import time

from raycluster_sdk.runners.streams import Buffer, chunks
from tests.support.needs import require

PROGRAMS = "bash cat cp grep head id ln mkdir mv perl setsid sha256sum sleep wc yes"
_REGISTRY = """
version: 0.1
storage: {filesystem: {rootdirectory: /var/tmp/registry}}
http: {addr: 127.0.0.1:5000}
"""


def docker(*args, **options):
    done = subprocess.run(["docker", *args], capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def unique(prefix="raycluster-test"):
    return f"{prefix}-{secrets.token_hex(5)}"


def archive_of(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


def small_system():
    """A root file system of a few megabytes, from this machine's own programs."""
    programs = {f"bin/{name}": shutil.which(name) for name in PROGRAMS.split()}
    script = 'print "$_\n" for values %INC, @DynaLoader::dl_shared_objects'
    modules = subprocess.check_output(["perl", "-MSocket", "-e", script], text=True)
    libraries = subprocess.check_output(["ldd", *programs.values()], text=True)
    paths = modules.split() + re.findall(r"(/\S+) \(", libraries)
    files = {"etc/passwd": b"root:x:0:0::/:/bin/bash\nray:x:1000:1000::/home/ray:/bin/bash\n"}
    for name, path in (programs | {path[1:]: path for path in paths}).items():
        with open(path, "rb") as file:
            files[name] = file.read()
    return archive_of(files | {"tmp/.keep": b"", "etc/group": b"root:x:0:\n"})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(argv, address):
    """Runs a server until the block ends."""
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, **quiet) as server:
        try:
            while True:
                with socket.socket(family) as probe:
                    if probe.connect_ex(address) == 0:
                        break
                assert server.poll() is None, f"{argv[0]} did not start"
                time.sleep(0.02)
            yield
        finally:
            server.terminate()


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    os.chmod(path, 0o755)


async def run(runner, script, *parts):
    stdout, stderr = Buffer(), Buffer()
    status = await runner.execute(["bash", "-c", script], chunks(*parts), stdout, stderr)
    return status, bytes(stdout.data), bytes(stderr.data)


async def eventually(check):
    async with asyncio.timeout(30):
        while not await check():
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def closing(engine):
    try:
        yield engine
    finally:
        await engine.close()


async def never():
    await asyncio.Event().wait()
    yield b""


async def serve_registry(host):
    """Starts a registry at 127.0.0.1:5000 on a host of a rack."""
    require(host.run("command -v docker-registry", check=False), "needs docker-registry")
    host.path("/var/tmp/registry.yml").write_text(_REGISTRY)
    host.run("docker-registry serve /var/tmp/registry.yml >/dev/null 2>&1 &", "root")
    await eventually(lambda: asyncio.to_thread(host.run, "ss -Hltn sport = 5000"))
