"""Waiting for the work that is in a plan's way. The lock is free meanwhile, since that work may
need others to scale the cluster, and they must be able to take it down."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import attrs

from raycluster_sdk.concurrency import Ticks
from raycluster_sdk.display.text import work_lines
from raycluster_sdk.errors import DisruptionError, UnreachableError, some
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.consent import Consent, listed
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.observe.nodes import try_observe
from raycluster_sdk.updater.observe.ray import with_work

_MOST_NAMED = 5


class WorkInTheWay(Exception):
    """An apply has come as far as it can without ending work, and the caller will wait."""

    def __init__(self, diff: Diff, work: Sequence[Work]) -> None:
        super().__init__()
        self.diff = diff
        self.work = work


async def wait_for_work(
    provider: Provider, busy: WorkInTheWay, notice: Callable[[str], None]
) -> Consent:
    """Return when it is time to plan again, with the consent that is left for that."""
    diff, work, told = busy.diff, busy.work, ""
    consent, loop = diff.consent, asyncio.get_running_loop()
    if consent.awaited is None:
        consent = attrs.evolve(consent, awaited=frozenset(each.id for each in work))
    give_up = loop.time() + consent.wait_s
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(give_up):
            async for _ in Ticks(0.1, 5):
                if (what := some(work_lines(work), _MOST_NAMED)) != told:
                    told = what
                    notice(f"waiting up to {give_up - loop.time():.0f} s more for {what} to end")
                if not (work := await _still_there(provider, diff, consent, work)):
                    return attrs.evolve(consent, wait_s=max(0, give_up - loop.time()))
    stops_workers = diff.snapshot.layout.config.update.on_drain_timeout == "stop"
    if consent.force or stops_workers:
        # The next plan is refused if the head's work is still there, and is not to be ended.
        return attrs.evolve(consent, wait_s=0)
    raise DisruptionError(
        "wait_for_idle has run out, and the work in the way was left running. Call again to wait"
        f" longer, or end it with force=True.{listed(work)}"
    )


async def _still_there(
    provider: Provider, diff: Diff, consent: Consent, before: Sequence[Work]
) -> Sequence[Work]:
    snapshot = diff.snapshot
    try:
        now = await with_work(provider, snapshot)
    except UnreachableError:
        # A link that is down may come back. What has become of Ray is for the next plan to say.
        head = snapshot.gcs_node
        assert head is not None
        found = await try_observe(provider, head.spec, head.state.lease)
        return before if isinstance(found, Exception) else ()
    return consent.waits_for(diff.plan, now.work or (), diff.at_risk_in(now)[1])
