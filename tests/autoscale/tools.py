"""Watching an autoscaler at work, by its polls instead of by the clock."""

import asyncio

from raycluster_sdk import FakeProvider
from raycluster_sdk.events import Notice, Scaled
from raycluster_sdk.fake.ray import FakeApi
from tests.support.drivers import intercept

TICK = 0.002
# A whole node of the fake.
NODE = {"CPU": 4}
NO_CPU_ON_HEAD = {"head_start_params": {"num-cpus": 0}}


class WatchedFake(FakeProvider):
    """Counts the reads of Ray's report, which `edit_report` may change on their way."""

    def __init__(self):
        super().__init__()
        self.reads = 0
        self.edit_report = lambda load: load
        intercept(self, ray_api=self._ray_api)

    async def _ray_api(self, method, head):
        fake = self

        class Api(FakeApi):
            async def load(self):
                fake.reads += 1
                return fake.edit_report(await super().load())

        return Api((await method()).reach, head)

    async def polls(self, count=30):
        goal = self.reads + count
        await until(lambda: self.reads >= goal)

    def freeze_report(self):
        """From now on Ray repeats the next report. Returns a function that lets one more out."""
        held = []

        def repeat(load):
            if not held:
                held.append(load)
            return held[0]

        self.edit_report = repeat
        return held.clear


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(TICK)


async def workers(cluster):
    status = await cluster.status()
    return [node.name for node in status.nodes[1:] if node.resources]


def of_type(kind, events):
    return [event for event in events if isinstance(event, kind)]


def moves(events):
    return [(event.group, event.before, event.after) for event in of_type(Scaled, events)]


def notices(events, text=""):
    return [event for event in of_type(Notice, events) if text in event.message]
