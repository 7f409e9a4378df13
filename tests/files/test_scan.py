import asyncio
import copy
import os
import random
import shutil
import socket
import subprocess

import attrs
import pytest

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files import scan
from raycluster_sdk.files.scan import Scanner
from tests.files.helpers import SEEDS, contents, write
from tests.support.needs import require


def names(tree):
    return {os.fsdecode(entry.name[2:]) for entry in tree.entries}


@pytest.fixture
def reads(monkeypatch):
    """The base names of the files hashed."""
    seen, real = [], scan.hash_file

    def spy(path, stop):
        seen.append(os.path.basename(path).decode())
        return real(path, stop)

    monkeypatch.setattr(scan, "hash_file", spy)
    return seen


async def test_the_digest_ignores_place_and_time(source, tmp_path):
    twin = shutil.copytree(source, tmp_path / "elsewhere")
    os.utime(twin / "a", (1, 1))
    assert await Scanner().scan(twin) == await Scanner().scan(source)
    assert await Scanner().scan(twin / "a") == await Scanner().scan(source / "a")
    assert (await Scanner().scan(source)).size == 11


async def test_every_other_change_moves_the_digest(source):
    scanner, digests = Scanner(), set()
    changes = [
        lambda: None,
        lambda: write(source, {"a": "ONE"}),
        lambda: (source / "a").chmod(0o700),
        lambda: (source / "sub").chmod(0o700),
        lambda: (source / "a").rename(source / "b"),
        lambda: write(source, {"empty/": ""}),
        lambda: write(source, {"link": "-> b"}),
        lambda: (source / "link").unlink() or write(source, {"link": "-> c"}),
        lambda: (source / "link").unlink() or write(source, {"link": "c"}),
    ]
    for change in changes:
        change()
        digests.add((await scanner.scan(source)).digest)
    assert len(digests) == len(changes)


async def test_only_settled_files_are_taken_from_the_cache(source, reads, monkeypatch):
    for tick in ("_FINE_TICK_NS", "_COARSE_TICK_NS"):
        monkeypatch.setattr(scan, tick, 3600 * 10**9)
    scanner = Scanner()
    await scanner.scan(source)
    await scanner.scan(source)
    assert sorted(reads) == ["a", "a", "b", "b", "c", "c"]

    for tick in ("_FINE_TICK_NS", "_COARSE_TICK_NS"):
        monkeypatch.setattr(scan, tick, 0)
    await scanner.scan(source)
    reads.clear()
    await asyncio.sleep(0.02)
    before = (source / "a").stat()
    write(source, {"a": "ONE"})
    os.utime(source / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    await scanner.scan(source)
    assert reads == ["a"]


async def test_a_scan_without_hashing_reads_nothing_and_spoils_no_other(source, reads):
    scanner = Scanner()
    bare = await scanner.scan(source, hashed=False)
    assert (bare.size, reads) == (11, [])
    full = await scanner.scan(source)
    assert names(bare) == names(full)
    assert full == await Scanner().scan(source)


async def test_excluded_and_special_files_are_not_read(source, reads, monkeypatch):
    os.mkfifo(source / "pipe")
    os.mkfifo(source / ".ignore")
    monkeypatch.chdir(source)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert names(await Scanner().scan(source, ["sub/"], [".ignore"])) == {"a"}
    assert reads == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
async def test_a_filter_file_as_editors_save_it(tmp_path, encoding):
    source = write(tmp_path / "app", dict.fromkeys([".env", "clé", "kept"], ""))
    (source / ".ignore").write_text(".env\r\nclé\r\n", encoding)
    assert names(await Scanner().scan(source, [], [".ignore"])) == {".ignore", "kept"}


async def test_sources_that_cannot_be_used(source, monkeypatch):
    os.mkfifo(source / "pipe")
    with pytest.raises(ConfigError, match="pipe is neither a file nor a folder"):
        await Scanner().scan(source / "pipe")
    with pytest.raises(ConfigError, match="absent: No such file"):
        await Scanner().scan(source / "absent")
    with pytest.raises(ConfigError, match="null"):
        await Scanner().scan(source / "a\0")

    def refuse(path, stop):
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(scan, "hash_file", refuse)
    with pytest.raises(ConfigError, match=r"source/a: Permission denied.*exclude"):
        await Scanner().scan(source)


async def test_cancelling_stops_the_reading(tmp_path, reads):
    with open(tmp_path / "endless", "wb") as file:
        file.truncate(2**40)
    task = asyncio.create_task(Scanner().scan(tmp_path))
    while not reads:
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    (tmp_path / "endless").unlink()
    assert task.cancelled()


async def test_a_tree_prints_short(source):
    tree = await Scanner().scan(source)
    assert repr(tree) == f"Tree(digest='{tree.digest}')"
    assert copy.deepcopy(tree) == tree
    assert hash(tree) == hash(attrs.evolve(tree, entries=()))


PIECES = ["a", "b", "ab", "*", "**", "***", "?", "*.c", "a*", "**b", "[ab]", "[!a]*", "[a-c].c"]
PIECES += ["[[:upper:]]", "\\*", "a\\b", "[", "[]a]", "é", "??", "a b", "[^[:alpha:]]", "[b-a]"]


@pytest.mark.parametrize("seed", SEEDS)
async def test_patterns_mean_what_they_do_to_rsync(tmp_path, seed):
    require(shutil.which("rsync"), "needs rsync to compare with")
    leaves = ["ab", "a.c", "B", "*", "a\\b", "[", "]", "é", "a b"]
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/ab.c/", "a/b/a/"]
    top = write(tmp_path / "top", {folder + leaf: "" for folder in folders for leaf in leaves})
    write(top, {"b/a": "-> ../a", "b/b": ""})
    everything = sorted(name.rstrip("/") for name in contents(top))
    rng = random.Random(seed)

    def pattern(prefixes):
        middle = "/".join(rng.choices(PIECES[: rng.choice([6, 99])], k=rng.choice([1, 1, 2, 3])))
        return rng.choice(prefixes) + rng.choice(["", "", "/"]) + middle + rng.choice(["", "", "/"])

    for _ in range(50):
        excludes = [pattern(["", "", "", "+ ", "- "]) for _ in range(rng.randrange(3))]
        filters = {
            f"{folder}.rules": "\r\n".join(pattern(["", "", "#", "!", "+ "]) for _ in range(2))
            for folder in ("a/", "a/b/")
        }
        write(top, filters)
        options = [f"--exclude={each}" for each in excludes] + ["--filter=dir-merge,- .rules"]
        command = ["rsync", "-an8", "--out-format=%n", *options, f"{top}/", tmp_path / "copy"]
        listed = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        expected = {line.rstrip("/") for line in listed.splitlines()}.intersection(everything)
        tree = await Scanner().scan(top, excludes, [".rules"])
        assert names(tree).intersection(everything) == expected, (excludes, filters)
