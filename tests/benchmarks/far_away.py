"""A caller behind a slow uplink, or a long round trip. Ours is an `up` on a running cluster."""

import asyncio
import filecmp
import random
import secrets
import sysconfig
from pathlib import Path

from raycluster_sdk import Cluster
from tests.benchmarks.contenders import Launcher
from tests.benchmarks.copying import edit_one, write_small_files
from tests.benchmarks.figures import in_turn, timed
from tests.benchmarks.relay import Relays
from tests.benchmarks.rsync import kept_connections, rsync
from tests.support.rack import Rack
from tests.support.uplink import bytes_sent, slow_uplink

MEGABITS = 100
_MEBIBYTE = 2**20
_ROUND_TRIP_S = 1.0


async def bytes_to_five_hosts(figures, folder):
    """One file of 24 MiB. The figures are multiples of its size, with all headers."""
    size, source = 24 * _MEBIBYTE, folder / "source"
    source.mkdir()
    kinds = {"random bytes": _noise(size), "text bytes": _text(size)}
    with Rack(6) as rack:
        hosts, desk = rack[:5], rack[5]
        config = rack.config(workers=range(1, 5), file_mounts={"~/ours": str(source)})

        async def sent_by(*work):
            before = bytes_sent(rack)
            await asyncio.gather(*work)
            return (bytes_sent(rack) - before) / size

        async with Cluster(config) as cluster:
            await cluster.up()
            with slow_uplink(rack, MEGABITS):
                for row, content in kinds.items():
                    (source / "file").write_bytes(content)
                    figures.add(row, ours=await sent_by(cluster.up()))
                    _compare(hosts, source / "file", "~/ours/file")
                    copies = (rsync(rack, source, f"{x.ip}:{row[0]}", flags="-az") for x in hosts)
                    figures.add(row, floor=await sent_by(*copies))
            await cluster.down()

        # The launcher's head passes the files on, so workers would add nothing to the count.
        launcher = Launcher(rack, secrets.token_hex(32))
        await launcher.up(())
        for row, content in kinds.items():
            desk.path(f"~/{row[0]}").write_bytes(content)
            launcher.mounts = {f"~/launcher-{row[0]}": f"~/{row[0]}"}
            before = _sent_by_host(desk)
            await launcher.up((), "--no-restart")
            figures.add(row, launcher=(_sent_by_host(desk) - before) / size)


async def fan_out(figures, folder):
    """256 MiB to eight hosts, beside one rsync to one host."""
    source = folder / "source"
    source.mkdir()

    async def ours():
        figures.add("fan-out", ours=await timed(cluster.up()))
        _compare(rack, source / "file", "~/ours/file")

    async def floor():
        figures.add("fan-out", floor=await timed(rsync(rack, source / "file", f"{rack[0].ip}:")))
        rack[0].path("~/file").unlink()

    with Rack(8) as rack:
        config = rack.config(workers=range(1, 8), file_mounts={"~/ours": str(source)})
        async with Cluster(config) as cluster:
            await cluster.up()
            with slow_uplink(rack, MEGABITS):
                for run in range(figures.runs):
                    (source / "file").write_bytes(_noise(256 * _MEBIBYTE, run))
                    for copy in in_turn(run, ours, floor):
                        await copy()


async def fast_link(figures, folder):
    """What deciding against compression costs: an upload of text, beside one of random data."""
    size = 256 * _MEBIBYTE
    (folder / "ours").write_bytes(_text(size))
    (folder / "floor").write_bytes(_noise(size))
    with Rack(1) as rack:
        async with Cluster(rack.config(workers=())) as cluster:
            await cluster.upload(folder / "floor", "file")
            for run in range(figures.runs):
                for column in in_turn(run, "ours", "floor"):
                    rack[0].path("~/file").unlink()
                    seconds = await timed(cluster.upload(folder / column, "file"))
                    figures.add("fast text", **{column: seconds})


async def round_trips(figures, folder):
    """How much longer each call takes behind a delay, in units of that delay."""
    source = folder / "source"
    write_small_files(source)

    async def count(row, column, call):
        seconds = []
        for relays.round_trip_s in (0, _ROUND_TRIP_S):
            # Whatever a call leaves under way would be counted for the next.
            await asyncio.sleep(2 * _ROUND_TRIP_S)
            before = bytes_sent(rack)
            seconds.append(await timed(call()))
        figures.add(row, **{column: (seconds[1] - seconds[0]) / _ROUND_TRIP_S})
        figures.add(f"{row} bytes", **{column: bytes_sent(rack) - before})

    async def edited(copy):
        edit_one(source)
        await copy()

    with Rack(2) as rack:
        config = rack.config(workers=(1,), file_mounts={"~/ours": str(source)})
        head = rack[0]
        async with Relays(rack) as relays, Cluster(config) as cluster:
            await cluster.up()
            route = ("HostName=127.0.0.1", f"Port={relays.ports[head.ip]}")
            async with kept_connections(rack, folder, *route, hosts=[head]) as options:

                def to_head():
                    return rsync(rack, f"{source}/", f"{head.ip}:rsync", *options)

                await to_head()
                for _ in range(figures.runs):
                    await count("trips run", "ours", lambda: cluster.run("true"))
                    await count("trips status", "ours", cluster.status)
                    await count("trips up", "ours", cluster.up)
                    await count("trips edit", "floor", lambda: edited(to_head))
                    await count("trips edit", "ours", lambda: edited(cluster.up))
                relays.round_trip_s = 0


def _noise(size, seed=0):
    chance = random.Random(seed)
    return b"".join(chance.randbytes(_MEBIBYTE) for _ in range(size // _MEBIBYTE))


def _text(size):
    """The source of Python's standard library. It repeats too far apart for gzip to notice."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(path.read_bytes() for path in paths)
    return (text * (size // len(text) + 1))[:size]


def _compare(hosts, source, target):
    for host in hosts:
        assert filecmp.cmp(source, host.path(target), shallow=False), host


def _sent_by_host(host):
    rows = map(str.split, host.run("cat /proc/net/dev").splitlines()[2:])
    return sum(int(row[9]) for row in rows if row[0] != "lo:")
