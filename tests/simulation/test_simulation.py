"""A sample of the seeds that `nox -s simulation` runs, and proof that they can find a fault."""

import asyncio

import pytest

from raycluster_sdk.providers.pool.lock import PoolLock
from raycluster_sdk.providers.pool.placement import Placement
from raycluster_sdk.updater.decide.snapshot import Snapshot
from tests.simulation import rules
from tests.simulation.run import run


@pytest.mark.parametrize("seed", range(24))
def test_no_rule_is_broken(seed):
    site = run(seed)
    assert not site.rules.broken, "\n".join(site.story)


def test_a_seed_repeats_itself():
    assert run(1).story == run(1).story


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "rule"),
    [
        (Placement, "_may_hold", lambda *_: False, rules.ONE_HEAD),
        (PoolLock, "_hold", lambda _, host, held: _never_excludes(held), rules.ONE_HOLDER),
        (Snapshot, "why_down", "", rules.STAYS_DOWN),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, fault, rule):
    monkeypatch.setattr(owner, name, fault)
    assert any(rule in run(seed).rules.broken for seed in range(300))


async def _never_excludes(held):
    held.set()
    await asyncio.Event().wait()
