"""One seed: a storm of events, and then the calm in which the cluster must come right."""

import asyncio
import contextlib
import random
import secrets
import time
from unittest import mock

from raycluster_sdk.concurrency import now
from raycluster_sdk.fake.supervisor import FakeSupervisor
from tests.simulation.callers import LOCK_EXPIRY_S, SKEW
from tests.simulation.events import EVENTS, submit
from tests.simulation.rules import CONVERGES
from tests.simulation.site import Site
from tests.support.clock import simulate

KINDS = ("pool", "pool", "listed")
_EVENTS_PER_SEED = 30


def run(seed):
    """Return the site, whose `rules.broken` has the verdict and whose `story` tells how."""
    with _repeatable(seed):
        return simulate(_run(seed))


@contextlib.contextmanager
def _repeatable(seed):
    rng = random.Random(seed)
    with (
        mock.patch.object(time, "time", lambda: 1.8e9 + now() + SKEW.get()),
        mock.patch.object(time, "monotonic", lambda: asyncio.get_running_loop().time()),
        mock.patch.object(secrets, "token_hex", lambda size: rng.randbytes(size).hex()),
        mock.patch.object(random, "SystemRandom", lambda: rng),
    ):
        yield


async def _run(seed):
    site = Site(seed, KINDS[seed % len(KINDS)])
    with _observing_supervisors(site):
        await _storm(site)
        await _calm_down(site)
        if failure := await _converge(site):
            site.rules.breach(CONVERGES, failure)
    for caller in site.everyone:
        await caller.kill()
    for task in site.tasks:
        # Only the library's own errors are to be expected.
        if not task.cancelled() and task.exception():
            site.rules.breach(CONVERGES, f"a call raised {task.exception()!r}")
    return site


def _observing_supervisors(site):
    run_procedure = FakeSupervisor.run

    def observed(supervisor, procedure, is_wanted):
        site.rules.before_procedure(supervisor._host, supervisor._model, procedure)
        before = supervisor._host.claim
        run_procedure(supervisor, procedure, is_wanted)
        site.rules.after_procedure(supervisor._host, supervisor._model, before)

    return mock.patch.object(FakeSupervisor, "run", observed)


async def _storm(site):
    rng = site.rng
    if rng.random() < 0.8:
        await site.callers[0].start("up")
    site.is_stormy = True
    for happen in rng.choices(list(EVENTS), list(EVENTS.values()), k=_EVENTS_PER_SEED):
        await happen(site)
        await asyncio.sleep(rng.choice([0.3, 3, 10, 30, 60]) * rng.random())


async def _calm_down(site):
    site.log("the faults stop")
    site.is_stormy = False
    for caller in site.everyone:
        await caller.kill()
    for name in sorted(site.off):
        site.switch_on(name)
    for faults in (site.full, *(caller.hidden for caller in site.everyone)):
        faults.clear()
    await asyncio.sleep(LOCK_EXPIRY_S + 1)


async def _converge(site):
    """One `up` is enough, a watch or the supervisors keep it whole, and `down` leaves nothing.

    Return what is amiss.
    """
    caller = site.callers[0]
    for rival in site.rivals:
        await rival.start("down")
    if error := await caller.start("up", force=True):
        return f"up raised {error!r}"
    if not site.supervise:
        caller.start("watch")
    # It keeps a supervised cluster from ending itself.
    await submit(site)
    site.rng.choice([node for _, node in site.nodes() if node.ray]).stop()
    await asyncio.sleep(100)
    await caller.kill()
    # Listed hosts lead to another caller's head only if that was ever heard of.
    is_apart = site.kind == "listed" and site.rules.may_have_two_heads
    if (plan := await caller.cluster.plan()) or not (len(site.heads()) == 1 or is_apart):
        return f"{len(site.heads())} heads, and a watch left {plan}"
    if "idle_minutes" in (site.supervise or ()) and not is_apart:
        site.heads()[0][1].ray.submitted.clear()
        await asyncio.sleep(2 * 60 * site.supervise["idle_minutes"])
        # A cordoned worker may not know the present head, and then takes longer.
        serving = [(host, node) for host, node in site.nodes() if not node.record.drain_reason]
        held = [host.name for host, node in serving if node.ray or host.claim]
        if held or not (await caller.cluster.status()).ended:
            return f"an idle cluster has not ended on {held}"
    # Only a caller that lists a host can find what is on no other.
    for each in site.callers:
        if error := await each.start("down"):
            return f"down raised {error!r}"
    await asyncio.sleep(1)
    found = [(host, node) for host, node in site.nodes() if host not in site.rules.taken_over]
    left = [f"{node.name} on {host.name}" for host, node in found]
    for host in site.world.hosts.values():
        if (
            host.claim
            or host.left_claims
            or host.locks
            or (host.pool_notes and not site.rules.may_have_two_heads)
        ):
            left.append(f"a claim, a lock or a note on {host.name}")
    return f"down left {left}" if left else ""
