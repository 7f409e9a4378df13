"""Copying files, beside rsync."""

import asyncio
import filecmp
import random

from raycluster_sdk import ActionKind, Cluster
from tests.benchmarks.figures import in_turn, loop_watch, output_of, probe, timed
from tests.benchmarks.rsync import kept_connections, rsync
from tests.support.rack import Rack

_FOLDERS = _FILES_EACH = 100
_EDITS = 3
_MEBIBYTE = 2**20


async def small_files(figures, folder):
    """Ours is a whole `up` on a running cluster: lock, plan, copy and record."""
    source, empty = folder / "source", folder / "empty"
    empty.mkdir()
    write_small_files(source)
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
            edit_one(source)
            await sync("edit", cluster)
    edit_one(source)
    async with Cluster(config) as cluster:
        await sync("edit anew", cluster)
    await _compare(rack, source, "~/ours")


async def _rsync_small(figures, rack, _config, source):
    async def to_all(*options):
        copies = (rsync(rack, f"{source}/", f"{host.ip}:rsync", *options) for host in rack)
        await asyncio.gather(*copies)

    figures.add("first copy", floor=await timed(to_all()))
    async with kept_connections(rack, source.parent) as options:
        for _ in range(_EDITS):
            edit_one(source)
            figures.add("edit", floor=await timed(to_all(*options)))
    edit_one(source)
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

    async def floor(row, origin, target):
        paths = [f"{rack[0].ip}:{each}" if each == "big" else each for each in (origin, target)]
        figures.add(row, floor=await timed(rsync(rack, *paths)))

    with Rack(1) as rack:
        for run in range(figures.runs):
            for copy in in_turn(run, ours, floor):
                await copy("upload", str(source), "big")
                await copy("download", "big", str(back))
                assert filecmp.cmp(source, back, shallow=False)
                back.unlink()
                rack[0].path("~/big").unlink()


async def touched_files(figures, folder):
    """A plan must hash files that were touched on a node, until an `up` has noted them."""
    write_small_files(folder / "source", folders=1000, largest=512)
    with Rack(1) as rack:
        config = rack.config(workers=(), file_mounts={"~/ours": str(folder / "source")})
        async with Cluster(config) as cluster:
            await cluster.up()
            for _ in range(figures.runs):
                figures.add("touch", before=await timed(cluster.plan()))
                await asyncio.to_thread(rack[0].run, "find ours -type f -exec touch {} +")
                figures.add("touch", touched=await timed(cluster.plan()))
                assert not (await cluster.up()).plan
                figures.add("touch", ours=await timed(cluster.plan()))


def write_small_files(source, folders=_FOLDERS, largest=4096):
    chance = random.Random(0)
    for number in range(folders):
        folder = source / f"package{number}"
        folder.mkdir(parents=True)
        for index in range(_FILES_EACH):
            (folder / f"module{index}.py").write_bytes(chance.randbytes(chance.randrange(largest)))


def edit_one(source):
    with (source / "package50/module50.py").open("a") as file:
        file.write("edited\n")


async def _compare(rack, source, target):
    for host in rack:
        await output_of("diff", "-rq", source, host.path(target))
