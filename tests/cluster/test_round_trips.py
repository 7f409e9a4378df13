"""How many round trips the everyday calls take, over real SSH."""

import asyncio
import contextlib
import secrets

import pytest

from raycluster_sdk import Cluster
from tests.benchmarks.relay import Relays

# Longer than the library waits before it takes a link for slow.
QUIET_S = 0.25


class Turnstile(Relays):
    """Holds back what the caller sends, and lets it through in rounds.

    No answer can lead to another within one round, so a count is never too low. It is too high if
    a busy machine splits a round, which is why the best of a few counts is taken.
    """

    def __init__(self, rack):
        super().__init__(rack)
        self._held, self._moved = None, asyncio.Event()

    async def rounds(self, call):
        self._held, count = [], 0
        task = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([task], timeout=QUIET_S))[0]:
                if self._held and not self._moved.is_set():
                    count += 1
                    self._let_through()
                self._moved.clear()
        finally:
            self._let_through()
            self._held = None
        task.result()
        return count

    def _let_through(self):
        for writer, data in self._held:
            writer.write(data)
        self._held.clear()

    async def _carry(self, reader, writer):
        is_outward = writer.get_extra_info("peername")[1] == 22
        with contextlib.suppress(OSError):
            while data := await reader.read(2**18):
                self._moved.set()
                if is_outward and self._held is not None:
                    self._held.append((writer, data))
                else:
                    writer.write(data)
        writer.close()


@pytest.mark.ray
async def test_everyday_calls_stay_within_their_round_trips(rack, tmp_path):
    (tmp_path / "main.py").write_text("first")
    config = rack.config(workers=(1,), file_mounts={"~/app": str(tmp_path)})

    async def edit():
        (tmp_path / "main.py").write_text(secrets.token_hex())
        await cluster.up()

    async with Turnstile(rack) as turnstile, Cluster(config) as cluster:
        await cluster.up()
        calls = {"run": lambda: cluster.run("true"), "status": cluster.status, "up": cluster.up}
        most, found = {"run": 1, "status": 2, "up": 3, "edit": 5}, {}
        for name, call in (calls | {"edit": edit}).items():
            await call()
            for _ in range(4):
                found.setdefault(name, []).append(await turnstile.rounds(call()))
                if found[name][-1] <= most[name]:
                    break
        assert all(0 < min(found[name]) <= most[name] for name in most), found
        assert rack[1].path("~/app/main.py").read_text() == (tmp_path / "main.py").read_text()
        assert not await cluster.plan()
