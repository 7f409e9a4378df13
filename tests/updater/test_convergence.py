"""Whatever is edited, and wherever the plug is pulled, the next `up` and `down` do their job."""

import asyncio
import contextlib
import itertools
import random

import pytest

from raycluster_sdk import Cluster, FakeProvider, Provider, RayClusterError, UnreachableError
from tests.support.clusters import counted, hosts, kinds, node_ids, only_declared, steps
from tests.support.drivers import intercept

FULL = {
    "initialization_commands": ["init"],
    "setup_commands": ["one", "two"],
    "hooks": {"post_start": ["warm"], "on_ready": ["serve"], "pre_stop": ["flush"]},
}
PERSIST = {"ray": {"persist_head": True}}
CHANGES = {
    "create": (None, hosts("a", **FULL)),
    "swap": (hosts("ab", **FULL), hosts("bc", **FULL)),
    "roll": (hosts(**FULL), hosts(**FULL, worker_setup_commands=["three"])),
    "move the head": (hosts("ab"), hosts("b", head="x")),
    "trade places": (hosts("a", **FULL), hosts("h", head="a", **FULL)),
    "into containers": (hosts("a", **FULL), hosts("a", **FULL, docker={"image": "app:1"})),
    "new image": (counted(1, **FULL), counted(1, "app:2", **FULL)),
    "keep the state": (counted(1, **PERSIST), counted(1, "app:2", **PERSIST)),
    "down": (hosts("abcd", **FULL), None),
}


class Unplugged(FakeProvider):
    """Stops its caller dead at one call, before or after that call takes effect."""

    def __init__(self):
        super().__init__()
        self.countdown, self.fault, self.after = None, None, False
        intercept(self, save=self._maybe, perform=self._perform)

    async def _maybe(self, method, node, *args):
        due = self.countdown is not None and next(self.countdown) == 0
        if due and not self.after:
            await self.fault(node)
        result = await method(*args)
        if due and self.after:
            await self.fault(node)
        return result

    async def _perform(self, method, node, *args, before=None, after=None):
        save = self.driver(node).save
        if before:
            await save(before)
        result = await self._maybe(method, node, *args)
        if after:
            await save(after)
        return result


def leftovers(fake):
    nodes = fake._world.nodes("demo")
    return [node.name for node in nodes if node.record or node.ray or node.container or node.token]


async def attempt(before, after, point, how, took_effect):
    """The fake after a change that was cut short; None if the change has no such point."""
    fake, hit = Unplugged(), []
    if before:
        async with Cluster(before, provider=fake) as cluster:
            await cluster.up()
        # Work that is not on a worker makes for drains that end at once.
        fake.place_work("head")

    async def fault(node):
        hit.append(node.name)
        if how == "link":
            raise UnreachableError(node.name, "cut")
        task.cancel()
        await asyncio.Event().wait()

    fake.countdown, fake.fault, fake.after = itertools.count(-point), fault, took_effect
    async with Cluster(after or hosts("d", **FULL), provider=fake) as cluster:
        task = asyncio.create_task(cluster.up() if after else cluster.down())
        with contextlib.suppress(RayClusterError, asyncio.CancelledError):
            await task
    fake.countdown = None
    return fake if hit else None


@pytest.mark.parametrize(
    ("how", "then"),
    [
        *[("cancel", "up"), ("link", "undo"), ("cancel", "down")],
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("link", "up"), ("cancel", "undo"), ("link", "down")]
        ),
    ],
)
@pytest.mark.parametrize("change", CHANGES)
async def test_every_point_of_failure(change, how, then):
    before, after = CHANGES[change]
    last = after or hosts("d", **FULL)
    config = (before if then == "undo" else after) or last
    for point, took_effect in ((n, each) for n in itertools.count() for each in (False, True)):
        fake = await attempt(before, after, point, how, took_effect)
        if fake is None:
            break
        async with Cluster(config, provider=fake) as cluster:
            if then != "down":
                await cluster.up()
                assert not await cluster.plan(), (point, took_effect)
                assert (await cluster.status()).ready, (point, took_effect)
                assert sorted(leftovers(fake)) == sorted(await node_ids(cluster)), point
            await cluster.down()
        assert leftovers(fake) == [], (point, took_effect)
    assert point >= 5


def random_config(rng, keys, folder):
    """Change one or two of the keys, and return the config that they make."""
    choices = {
        "nodes": lambda: rng.sample("abcdefg", rng.randint(1, 6)),
        "image": lambda: rng.choice([None, "app:1", "app:2"]),
        "env": lambda: {"A": rng.choice("12")},
        "activate": lambda: rng.choice([None, ". venv"]),
        "initialization_commands": lambda: rng.sample("xy", rng.randint(0, 2)),
        "head_setup_commands": lambda: rng.sample("xy", rng.randint(0, 2)),
        "worker_setup_commands": lambda: rng.sample("xy", rng.randint(0, 2)),
        "worker_start_ray_commands": lambda: rng.sample("xy", rng.randint(0, 2)),
        "ray": lambda: {"persist_head": rng.random() < 0.7, "port": rng.choice([6379, "auto"])},
        "hooks": lambda: {rng.choice(list(FULL["hooks"])): [rng.choice("xy")]},
        "file_mounts": lambda: {
            target: {"source": str(folder), "on_change": rng.choice(["sync", "restart", "reinit"])}
            for target in rng.sample(["~/a", "~/b"], rng.randint(0, 2))
        },
    }
    for key in rng.sample([*choices, "nodes", "nodes"], rng.randint(0, 2)):
        keys[key] = choices[key]()
    rest = {key: value for key, value in keys.items() if key not in ("nodes", "image")}
    head, *workers = keys["nodes"]
    return hosts(workers, head, docker=keys["image"] and {"image": keys["image"]}, **rest)


@pytest.mark.parametrize("seed", range(25))
async def test_random_edits(seed, tmp_path):
    rng, fake = random.Random(seed), FakeProvider()
    keys = {"nodes": list("abc"), "image": None}
    provider = only_declared(fake, Provider)
    async with Cluster(hosts(), provider=provider) as cluster:
        for _ in range(20):
            config = random_config(rng, keys, tmp_path)
            before = await node_ids(cluster)
            if rng.random() < 0.2:
                (tmp_path / "file").write_text(str(rng.random()))
            if rng.random() < 0.1:
                fake.publish_image("app:1")
            if before and rng.random() < 0.2:
                fake.crash(rng.choice(sorted(before)))
            plan = await cluster.plan(config)
            fake.calls.clear()
            # A dead head's kept state may have work waiting for it.
            await cluster.apply(plan, force=plan.work_unknown == "the head is down")
            assert {step.split()[0] for step in steps(fake)} <= set(kinds(plan))
            assert not await cluster.plan()
            after = await node_ids(cluster)
            assert sorted(after) == sorted(leftovers(fake)) == sorted(keys["nodes"])
            spared = [name for name in after if kinds(plan).get(name) in (None, "sync", "hook")]
            assert [after[name] for name in spared] == [before[name] for name in spared]
        await cluster.down()
    assert leftovers(fake) == []
