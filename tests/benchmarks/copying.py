"""Copying files, beside rsync."""

import asyncio
import contextlib
import filecmp
import random
import shlex

from raycluster_sdk import ActionKind, Cluster
from tests.benchmarks.figures import in_turn, loop_watch, output_of, probe, timed
from tests.support.rack import Rack

_FOLDERS = _FILES_EACH = 100
_EDITS = 3
_MEBIBYTE = 2**20


async def small_files(figures, folder):
    """Ours is a whole `up` on a running cluster: lock, plan, copy and record."""
    source, empty = folder / "source", folder / "empty"
    empty.mkdir()
    _write_small_files(source)
    with Rack(3) as rack:
        bare, full = (rack.config(file_mounts={"~/ours": str(each)}) for each in (empty, source))
        for run in range(figures.runs):
            async with Cluster(bare) as cluster:
                await cluster.up()
            for copy in in_turn(run, _sync_small, _rsync_small):
                await copy(figures, rack, full, source)
            # Moved, because some file systems are slow to reuse what was just deleted.
            for host in rack:
                host.run(f"mkdir old{run}; mv ours rsync old{run}")


async def _sync_small(figures, rack, config, source):
    async def sync(row, cluster):
        async with loop_watch() as watch:
            result = asyncio.ensure_future(cluster.up())
            figures.add(row, ours=await timed(result))
        assert [each.kind for each in result.result().plan.actions] == [ActionKind.SYNC] * 3
        figures.add("small files", **watch)

    async with Cluster(config) as cluster:
        await sync("first copy", cluster)
        for _ in range(_EDITS):
            _edit(source)
            await sync("edit", cluster)
    _edit(source)
    async with Cluster(config) as cluster:
        await sync("edit anew", cluster)
    await _compare(rack, source, "~/ours")


async def _rsync_small(figures, rack, _config, source):
    async def to_all(*options):
        copies = (_rsync(rack, f"{source}/", f"{host.ip}:rsync", *options) for host in rack)
        await asyncio.gather(*copies)

    figures.add("first copy", floor=await timed(to_all()))
    async with _kept_connections(rack, source.parent) as options:
        for _ in range(_EDITS):
            _edit(source)
            figures.add("edit", floor=await timed(to_all(*options)))
    _edit(source)
    figures.add("edit anew", floor=await timed(to_all()))
    await _compare(rack, source, "~/rsync")


async def big_file(figures, folder):
    """Up and down again. Each side makes a new connection."""
    source, back = folder / "big", folder / "back"
    block = random.Random(0).randbytes(_MEBIBYTE + 1)
    with source.open("wb") as file:
        file.writelines(block for _ in range(1024))
        file.truncate(1024 * _MEBIBYTE)

    async def ours(row, origin, target):
        config = rack.config_dict(workers=())
        figures.add(row, **await probe("copy", config=config, way=row, paths=[origin, target]))

    async def rsync(row, origin, target):
        paths = [f"{rack[0].ip}:{each}" if each == "big" else each for each in (origin, target)]
        figures.add(row, floor=await timed(_rsync(rack, *paths)))

    with Rack(1) as rack:
        for run in range(figures.runs):
            for copy in in_turn(run, ours, rsync):
                await copy("upload", str(source), "big")
                await copy("download", "big", str(back))
                assert filecmp.cmp(source, back, shallow=False)
                back.unlink()
                rack[0].path("~/big").unlink()


def _write_small_files(source):
    chance = random.Random(0)
    for number in range(_FOLDERS):
        folder = source / f"package{number}"
        folder.mkdir(parents=True)
        for index in range(_FILES_EACH):
            (folder / f"module{index}.py").write_bytes(chance.randbytes(chance.randrange(4096)))


def _edit(source):
    with (source / "package50/module50.py").open("a") as file:
        file.write("edited\n")


async def _compare(rack, source, target):
    for host in rack:
        await output_of("diff", "-rq", source, host.path(target))


def _ssh(rack, *options):
    settings = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")
    flags = [f"-o{each}" for each in (*settings, "IdentitiesOnly=yes", *options)]
    return ["ssh", "-F", "/dev/null", "-i", rack.key, "-l", rack.user, *flags]


async def _rsync(rack, origin, target, *options):
    await output_of("rsync", "-a", "-e", shlex.join(_ssh(rack, *options)), origin, target)


@contextlib.asynccontextmanager
async def _kept_connections(rack, folder):
    options = ("ControlMaster=auto", f"ControlPath={folder}/%h", "ControlPersist=60")
    for host in rack:
        await output_of(*_ssh(rack, *options), host.ip, "true")
    try:
        yield options
    finally:
        for host in rack:
            await output_of(*_ssh(rack, *options), "-q", "-O", "exit", host.ip)
