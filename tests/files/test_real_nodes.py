"""The file layer over OpenSSH and in a container."""

import contextlib
import secrets
import subprocess
from pathlib import Path

import pytest

from raycluster_sdk.config.hosts import logins
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.files.local import BLOCK
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.files.transfer import download, upload
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.ssh.pool import SshPool
from tests.files.helpers import Node, odd_tree, snapshot, write


@pytest.fixture
async def hosts(rack):
    config, pool, home = rack.config(workers=[1]), SshPool(), Path("/home", rack.user)
    nodes = [Node(home, home / "state", pool.runner(each, config.auth)) for each in logins(config)]
    for node in nodes:
        node.kept_dir = home / "kept"
    yield nodes
    await pool.close()


async def test_over_ssh(rack, hosts, tmp_path):
    source, (first, second) = odd_tree(tmp_path / "odd"), hosts
    rack[0].run("echo 'echo a banner' >.bashrc")
    await first.sync({"~/app": source})
    assert snapshot(rack[0].path("~/app")) == snapshot(source)
    await first.assert_settled()
    rack[0].run("echo edited >app/run.sh")
    assert (await first.check())["~/app"].drifted == ("run.sh",)
    assert await first.sync({"~/app": source}) == len("#!/bin/sh")
    assert rack[0].run(f"cat {first.kept[0].location}/run.sh") == "edited\n"

    await second.copy_from(first, ["app"])
    await download(second.site, "app", tmp_path / "back", excludes=["no-such-name"])
    assert snapshot(tmp_path / "back") == snapshot(source)

    write(source, {"big": "x" * 64 * BLOCK})
    dropped = []

    def drop(sent, total):
        if sent > 16 * BLOCK and not dropped:
            dropped.append(rack[0].drop_ssh())

    with pytest.raises(UnreachableError):
        await first.sync({"~/app": source}, on_progress=drop)
    assert (await first.check())["~/app"].digest is None
    assert not rack[0].path("~/app/big").exists()
    await first.sync({"~/app": source})
    assert snapshot(rack[0].path("~/app")) == snapshot(source)


async def test_the_hosts_own_files_outlive_a_mount(rack, hosts, tmp_path):
    node, host = hosts[0], rack[0]
    host.run("mkdir data; echo original >data/train.csv")
    await download(node.site, "~/data", tmp_path / "data")
    await download(node.site, "~/.ssh/authorized_keys", tmp_path / "home/.ssh/authorized_keys")
    (tmp_path / "home/.ssh").chmod(0o700)
    app = write(tmp_path / "app", {"results.csv": "header\n", "main.py": "pass"})
    await node.sync({"~/data": tmp_path / "data", "~": tmp_path / "home", "~/app": app})
    host.run("echo row >>app/results.csv")
    assert await node.preview({}) == {
        "~/data": {"kept": ["train.csv"]},
        "~": {"kept": [".ssh/authorized_keys"]},
        "~/app": {"deleted": ["main.py"], "kept": ["results.csv"]},
    }
    await node.sync({})
    await node.runner.open(fresh=True)
    said = await node.run("cd; cat data/train.csv app/results.csv; ls app")
    assert said == b"original\nheader\nrow\nresults.csv\n"


@contextlib.contextmanager
def container(image, volume, *options):
    name = f"raycluster-test-{secrets.token_hex(5)}"
    options = ["--name", name, "--network=none", *options]
    options += [f"--volume={volume}:/home/ray/app"] if volume else []
    subprocess.run(["docker", "run", "-d", *options, image, "sleep", "600"], check=True)
    try:
        yield name
    finally:
        subprocess.run(["docker", "rm", "-f", name], check=True)


async def test_an_images_own_files_outlive_a_mount_that_hid_them(images, source, tmp_path):
    volume, state = write(tmp_path / "volume", {}), write(tmp_path / "state", {})
    engine = await Engine.from_client(None)

    def node(name):
        root = ContainerRunner(engine, name, "node-a", "0")
        return Node(Path("/home/ray"), Path("/state"), root, "1000:100")

    try:
        with container(images.nonroot, volume, f"--volume={state}:/state") as name:
            await node(name).sync({"~/app": source})
            assert (await node(name).preview({}))["~/app"].keys() == {"deleted"}
        with container(images.nonroot, None, f"--volume={state}:/state") as name:
            await upload(node(name).site, await Scanner().scan(source), "~/app")
            await node(name).sync({})
            assert await node(name).run("cat /home/ray/app/{a,sub/b}") == b"onetwo"
    finally:
        await engine.close()


async def test_in_a_container_that_is_replaced(images, tmp_path):
    source, volume = odd_tree(tmp_path / "odd"), write(tmp_path / "volume", {})
    mounts = {"~/app": source, "~/.cache/models/run.sh": source / "run.sh"}
    engine, sent = await Engine.from_client(None), []
    try:
        for _ in range(2):
            with container(images.nonroot, volume) as name:
                root = ContainerRunner(engine, name, "node-a", "0")
                node = Node(Path("/home/ray"), Path("/home/ray/app/.state"), root, "1000:100")
                user = Node(node.home, node.state, ContainerRunner(engine, name, "node-a"))
                lacking = await node.preview(mounts)
                assert lacking["~/.cache/models/run.sh"] == {"added": ["run.sh"]}
                assert ("~/app" in lacking) == (not sent)
                sent.append(await node.sync(mounts))
                await node.assert_settled()
                await upload(node.site, node.trees["~/app"], "up/loaded")
                await upload(node.site, node.trees["~/.cache/models/run.sh"], "~/.local/bin/")
                assert await user.run("cd; find . -name .state -prune -o ! -user ray -print") == b""
                await download(user.site, "up/loaded", tmp_path / "back")
                assert snapshot(tmp_path / "back") == snapshot(source)
    finally:
        await engine.close()
    # The volume kept the folder; only the single file went with the first container.
    assert sent[1] == len("#!/bin/sh") < sent[0]
