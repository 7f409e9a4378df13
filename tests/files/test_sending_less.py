"""Compression, and lists that are sent as patches."""

import asyncio
import os
import random
import shutil

import pytest

from raycluster_sdk.files import compression
from raycluster_sdk.files.preview import preview
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.files.transfer import upload
from raycluster_sdk.runners.streams import chunks
from tests.files.helpers import Node, Runner, contents, write

TEXT = b"".join(b"step %d: loss went down\n" % n for n in range(250_000))
_TOOLS = """
    bash sh find xargs tar sed flock base64 cat chmod cksum comm cut head ln mkdir mktemp mv rm
    rmdir sha256sum sort stat tr
"""
NOISE = random.Random(0).randbytes(3 * 2**20)


@pytest.mark.parametrize(("fast_link", "least", "most"), [(1e99, 0, 0.3), (0, 0.4, 0.7)])
@pytest.mark.parametrize("way", ["mount", "upload"])
async def test_text_is_compressed_for_a_slow_link(
    node, tmp_path, monkeypatch, way, fast_link, least, most
):
    monkeypatch.setattr(compression, "_FAST_LINK", fast_link)
    (tmp_path / "log").write_bytes(TEXT)
    if way == "mount":
        await node.sync({"~/log": tmp_path / "log"})
    else:
        await upload(node.site, await Scanner().scan(tmp_path / "log"), "~/log")
    assert (node.home / "log").read_bytes() == TEXT
    assert os.listdir(node.home) == ["log"]
    assert least < node.runner.sent / len(TEXT) < most


@pytest.mark.parametrize("blocks", [1, 3])
async def test_random_data_does_not_grow(blocks):
    parts = [NOISE[n * 2**20 :][: 2**20] for n in range(blocks)]
    stream = compression.compressed(chunks(*parts), lambda: asyncio.sleep(0.05))
    assert sum([len(chunk) async for chunk in stream]) < 1.001 * blocks * 2**20


async def test_a_node_without_gzip(tmp_path):
    tools = write(tmp_path / "bin", {})
    for name in _TOOLS.split():
        (tools / name).symlink_to(shutil.which(name))
    node = Node(write(tmp_path / "home", {}), tmp_path / "state", Runner(["env", f"PATH={tools}"]))
    source = write(tmp_path / "source", {f"file{n}": "text " * 100 for n in range(400)})
    assert len((await node.preview({"~/app": source}))["~/app"]["added"]) == 10
    await node.sync({"~/app": source})
    await upload(node.site, node.trees["~/app"], "~/copy")
    assert contents(node.home / "app") == contents(node.home / "copy") == contents(source)


async def test_an_edit_does_not_send_the_whole_list(node, tmp_path):
    source = write(tmp_path / "source", {f"file{n}": str(n) for n in range(1000)})
    scanner = Scanner()

    async def sync(found):
        node.runner.sent = node.runner.calls = 0
        node.trees = {"~/app": await scanner.scan(source)}
        states = await preview(node.site, str(node.state), node.trees, found)
        await node.send(node.trees, found=found)
        assert contents(node.home / "app") == contents(source)
        return states["~/app"].changes, node.runner.sent, node.runner.calls

    _, whole, _ = await sync({})
    first = await node.check()
    write(source, {"file1": "edited", "new": "new"})
    await scanner.scan(source)
    (source / "file2").unlink()
    changes, patched, calls = await sync(first)
    names = changes.changed.first, changes.added.first, changes.deleted.first
    assert (names, calls) == ((("file1",), ("new",), ("file2",)), 2)
    assert patched < whole / 2
    await node.assert_settled()

    # The node no longer holds what this check found, and asks for the whole list.
    write(source, {"file1": "again", "file2": "2", "more": "3"})
    (source / "new").unlink()
    changes, _, calls = await sync(first)
    assert (changes.changed.first, changes.deleted.first, calls) == (("file1",), ("new",), 4)
    await node.assert_settled()
