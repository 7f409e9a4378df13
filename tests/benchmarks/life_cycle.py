"""A head and three workers from start to end, by each contender in turn."""

import asyncio
import contextlib
import importlib
import secrets
import statistics
import time

import aiohttp

from tests.benchmarks.contenders import DASHBOARD_PORT, Floor, Launcher, Ours
from tests.benchmarks.figures import in_turn, timed
from tests.support.rack import Rack

ROWS = ("cold", "unchanged", "command", "swap", "down")
_WORKERS, _SWAPPED = (1, 2, 3), (1, 2, 4)
_POLL_S = 0.1
_PATIENCE_S = 300
_REPEATS = 5


async def measure(figures, _folder):
    # Otherwise the first run alone would pay for these.
    for module in ("runners.ssh.loading", "runners.ssh.connector", "ray_http.client"):
        importlib.import_module(f"raycluster_sdk.{module}")
    with Rack(6) as rack:
        for run in range(figures.runs):
            for kind in in_turn(run, Ours, Floor, Launcher):
                with rack.lent():
                    contender = kind(rack, secrets.token_hex(32))
                    try:
                        await _Life(figures, contender).live()
                    finally:
                        await contender.disconnect()


class _Life:
    def __init__(self, figures, contender):
        self._figures, self._contender, self._rack = figures, contender, contender.rack

    async def live(self):
        await self._until_listed("cold", self._contender.up, _WORKERS)
        steps = (self._unchanged, self._command, self._swap, self._down)
        for row, step in zip(ROWS[1:], steps, strict=True):
            if row in self._figures.chosen:
                await step()

    async def _unchanged(self):
        contender, before = self._contender, await self._alive()
        if contender.restarts:
            self._add("no-restart", await timed(contender.up(_WORKERS, "--no-restart")))
            await self._until_listed("unchanged", contender.up, _WORKERS)
            return
        samples = []
        for _ in range(_REPEATS):
            await contender.disconnect()
            samples.append(await timed(contender.up(_WORKERS)))
        assert await self._alive() == before, f"{contender.name} restarted a node"
        self._add("unchanged", statistics.median(samples))

    async def _command(self):
        assert "host0" in await self._contender.run("hostname")
        samples = [await timed(self._contender.run("true")) for _ in range(_REPEATS)]
        self._add("command", statistics.median(samples))

    async def _swap(self):
        await self._until_listed("swap", self._contender.swap, _SWAPPED)
        # Only we clean the host that left, and it must not slow the others' next row.
        self._rack[_WORKERS[-1]].reboot()

    async def _down(self):
        self._add("down", await timed(self._contender.down()))
        await self._contender.disconnect()
        # Time for the ends of SSH sessions.
        await asyncio.sleep(0.3)
        self._add("left", sum(len(host.processes()) for host in self._rack[:-1]))

    async def _until_listed(self, row, act, workers):
        """The time until Ray lists every node, and the time until the call returns."""
        wanted = {self._rack[index].ip for index in (0, *workers)}
        stale = await self._alive() if self._contender.restarts else {}
        began = time.perf_counter()
        async with asyncio.timeout(_PATIENCE_S), asyncio.TaskGroup() as tasks:
            call = tasks.create_task(timed(act(workers)))
            while wanted - {ip for node, ip in (await self._alive()).items() if node not in stale}:
                await asyncio.sleep(_POLL_S)
            self._add(row, time.perf_counter() - began)
        self._add(f"{row} returns", call.result())

    async def _alive(self):
        """Addresses by node id. Empty while the dashboard does not answer."""
        url = f"http://{self._rack[0].ip}:{DASHBOARD_PORT}/api/v0/nodes"
        headers = {"Authorization": f"Bearer {self._contender.token}"}
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as reply:
                nodes = (await reply.json())["data"]["result"]["result"]
            return {each["node_id"]: each["node_ip"] for each in nodes if each["state"] == "ALIVE"}
        return {}

    def _add(self, row, value):
        self._figures.add(row, **{self._contender.name: value})
