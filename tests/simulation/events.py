"""What callers do, and what befalls them. A function here is all that a new event takes."""

import asyncio
import math

from raycluster_sdk.concurrency import now
from raycluster_sdk.fake.ray import FakeApi, Scripted
from raycluster_sdk.model.ray_api import JobRequest
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.updater.decide.resolve import Layout

# Each event, with its weight.
EVENTS = {}


def event(weight):
    def register(function):
        EVENTS[function] = weight
        return function

    return register


def later(site, undo, least=5):
    """Faults last from a few seconds to most of the run."""
    seconds = least + site.rng.choice([1, 20, 60, 200, 600]) * site.rng.random()
    asyncio.get_running_loop().call_later(seconds, undo)


async def free_caller(site):
    """If all are busy, one is killed."""
    idle = [each for each in site.callers if not each.is_busy]
    caller = site.rng.choice(idle or site.callers)
    if caller.is_busy or site.rng.random() < 0.3:
        await caller.kill()
    return caller


def a_worker(site, caller):
    return site.rng.choice(caller.hosts[1:] if site.kind == "listed" else ["worker-0", "worker-1"])


@event(6)
async def up(site):
    caller = await free_caller(site)
    keys = site.rng.choices(
        [{}, {"force": True}, {"reinit": [a_worker(site, caller)]}, {"replace": ["head"]}],
        [6, 1, 2, 1],
    )[0]
    caller.start("up", **keys)


@event(1.5)
async def race(site):
    for caller in site.callers:
        if not caller.is_busy:
            caller.start("up", reinit=[a_worker(site, caller)] if site.heads() else [])


@event(2)
async def down(site):
    (await free_caller(site)).start("down")


@event(4)
async def watch(site):
    if sum(each.is_busy and each.is_watching for each in site.callers) < 2:
        (await free_caller(site)).start("watch")


@event(1)
async def scale(site):
    (await free_caller(site)).start("scale", site.rng.randint(1, 3))


@event(1.5)
async def cordon(site):
    caller = await free_caller(site)
    caller.start(site.rng.choice(["drain", "drain", "uncordon"]), a_worker(site, caller))


@event(0.5)
async def forget(site):
    """The user gives up on a host that the caller cannot reach, rightly or not."""
    caller = await free_caller(site)
    if silent := [each for each in site.hosts if not caller.reaches(each)]:
        site.rules.may_have_two_heads = True
        caller.start("forget", site.rng.choice(silent))


@event(2)
async def rival(site):
    for caller in site.rivals:
        if not caller.is_busy:
            caller.start("down") if site.rng.random() < 0.3 else caller.start("up", force=True)


@event(3)
async def submit(site):
    for host, node in site.heads():
        name = f"job-{len(site.rules.jobs)}"
        site.log(f"{name} begins on {host.name}")
        site.world.jobs[:] = [Scripted("*", seconds=site.rng.choice([60, math.inf]))]
        head = Node(Layout(site.callers[0].config).spec("head"), NodeState(), Head())
        await FakeApi(lambda ray=node.ray: ray, head).submit(JobRequest(id=name, entrypoint="work"))
        site.rules.jobs[name] = now()


@event(6)
async def hide(site):
    """A partition on one side: the hosts still reach each other, and the other callers."""
    rng = site.rng
    caller = rng.choice(site.everyone)
    members = [host.name for host, _ in site.nodes()]
    heads = [host.name for host, _ in site.heads()]
    some = rng.sample(site.hosts, rng.randint(1, len(site.hosts) - 1))
    hosts = set(rng.choice([some, some, some[:1], members, members[:3], heads])) - caller.hidden
    site.log(f"{caller.name} loses sight of {sorted(hosts)}")
    caller.hidden |= hosts
    for host in hosts:
        caller.drop_link(host)

    def show():
        site.log(f"{caller.name} sees {sorted(hosts)} again")
        caller.hidden -= hosts

    later(site, show)


@event(3)
async def reboot(site):
    name = site.rng.choice(site.hosts)
    if name in site.off:
        return
    site.log(f"{name} goes off")
    site.switch_off(name)

    def boot():
        site.log(f"{name} is back")
        site.switch_on(name)

    later(site, boot, least=20)


@event(3)
async def crash(site):
    if running := [(host, node) for host, node in site.nodes() if node.ray]:
        host, node = site.rng.choice(running)
        site.log(f"Ray dies on {host.name}")
        node.stop()


@event(0.5)
async def fill_a_disk(site):
    name = site.rng.choice(site.hosts)
    site.log(f"the disk of {name} is full")
    site.full.add(name)
    for caller in site.everyone:
        caller.lose_sight(name)
    later(site, lambda: site.full.discard(name))


@event(3)
async def kill(site):
    if busy := [each for each in site.everyone if each.is_busy]:
        caller = site.rng.choice(busy)
        site.log(f"{caller.name} is killed")
        await caller.kill()


@event(1.5)
async def pause(site):
    if busy := [each for each in site.everyone if each.is_busy and each.paused_until < now()]:
        caller, seconds = site.rng.choice(busy), site.rng.choice([5, 25, 45, 100])
        site.log(f"{caller.name} is paused for {seconds} s")
        caller.pause(seconds)
