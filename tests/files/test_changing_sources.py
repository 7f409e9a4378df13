"""A file that changed while it was read never gets its final name."""

import itertools
import os

import pytest

from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.files import pack
from raycluster_sdk.files.local import BLOCK
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.files.transfer import download, upload
from tests.files.helpers import contents, write

SIZE = 2 * BLOCK


@pytest.fixture
def while_read(monkeypatch, source):
    """Has a function called in the middle of each reading of the file `big`."""

    def arrange(change):
        inode, read = (source / "big").stat().st_ino, os.read

        def reading(descriptor, count):
            is_big = os.fstat(descriptor).st_ino == inode
            if is_big and os.lseek(descriptor, 0, os.SEEK_CUR) == BLOCK:
                change()
            return read(descriptor, count)

        monkeypatch.setattr(os, "read", reading)

    write(source, {"big": "1" * SIZE})
    monkeypatch.setattr(pack, "_STILL_S", 0.02)
    return arrange


async def send(node, tree, way):
    await (node.send({"app": tree}) if way == "mount" else upload(node.site, tree, "app"))


@pytest.mark.parametrize("way", ["mount", "upload"])
@pytest.mark.parametrize("size", [SIZE, 10, 2 * SIZE])
async def test_a_file_that_is_rewritten_is_sent_again(node, source, while_read, way, size):
    tree, versions = await Scanner().scan(source, hashed=way == "mount"), [{"big": "2" * size}]
    while_read(lambda: versions and write(source, versions.pop()))
    await send(node, tree, way)
    assert contents(node.home / "app") == contents(source)
    if way == "mount":
        assert (await node.check())["app"].digest is None
        await node.sync({"app": write(source, {"big": "3"})})
        assert not node.kept


@pytest.mark.parametrize("way", ["mount", "upload"])
async def test_one_that_never_holds_still_is_an_error(node, source, while_read, way):
    write(node.home, {"app/big": "old"})
    tree, digits = await Scanner().scan(source), itertools.count(2)
    while_read(lambda: write(source, {"big": str(next(digits)) * SIZE}))
    with pytest.raises(ConfigError, match="big: it keeps changing"):
        await send(node, tree, way)
    assert (node.home / "app/big").read_text() == "old"


async def test_a_log_that_grows_holds_up_no_other_file(node, source, while_read):
    write(node.home, {"app/big": "old"})
    tree = await Scanner().scan(source)
    while_read(lambda: os.truncate(source / "big", (source / "big").stat().st_size + 1))
    await node.send({"app": tree})
    assert contents(node.home / "app") == {**contents(source), "big": "old"}
    assert (await node.check())["app"].digest is None
    (notice,) = node.notices
    assert "big grows all the time" in notice and not node.kept


@pytest.mark.parametrize("path", ["out", "out/big"])
@pytest.mark.parametrize("mode", ["r+", "a"])
async def test_a_download_takes_a_growing_log_but_no_rewritten_file(node, tmp_path, path, mode):
    write(node.home, {"out/big": "1" * SIZE})
    back, execute, edits = write(tmp_path / "back", {"big": "old"}), node.runner.execute, ["2"]

    async def disturbed(argv, stdin, stdout, stderr):
        async def sink(chunk):
            if b"1111" in chunk and edits:
                with (node.home / "out/big").open(mode) as file:
                    file.write(edits.pop() * SIZE)
            await stdout(chunk)

        return await execute(argv, stdin, sink, stderr)

    node.runner.execute = disturbed
    if mode == "a":
        await download(node.site, path, back)
    else:
        with pytest.raises(CommandError, match="big was rewritten"):
            await download(node.site, path, back)
    assert contents(back) == {"big": "1" * SIZE if mode == "a" else "old"}
