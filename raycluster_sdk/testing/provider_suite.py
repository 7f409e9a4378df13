"""The order of the provider checks, and the cluster's removal however they end."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from pathlib import Path

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConflictError
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.testing import provider_checks as checks
from raycluster_sdk.testing.life import Life
from raycluster_sdk.testing.report import Check, CheckResult, Report, attempt, passing
from raycluster_sdk.testing.scripts import TIDY

_WHILE_UP: tuple[Check[Life], ...] = (
    checks.observing,
    checks.discovering,
    checks.records,
    checks.versions,
    checks.steps,
    checks.cancelling_steps,
    checks.commands,
    checks.cancelling_commands,
    checks.files,
    checks.forwarding,
    checks.ray_nodes,
    checks.jobs,
    checks.stopping_jobs,
    checks.reopening,
    checks.stopping,
)


async def check_provider(
    provider: Provider, config: ClusterConfig, *, simulated: bool = False, timeout: float = 300
) -> Report:
    """Try each promise of the protocol, within `timeout` seconds, on one life of a cluster.

    `config` describes a head and one worker that do not exist yet; they are removed at the end.
    A `simulated` provider must act out `SCRIPTS`, and nothing connects to its addresses.
    """
    with tempfile.TemporaryDirectory(prefix="raycluster-kit-") as scratch:
        life = await asyncio.to_thread(Life, provider, config, Path(scratch))
        async with life.updater:
            return Report(tuple(await _live(life, simulated, timeout)))


async def _live(life: Life, simulated: bool, timeout: float) -> list[CheckResult]:
    def skip(check: Check[Life], reason: str) -> CheckResult:
        return attrs.evolve(passing(check), skipped=reason)

    results = [await attempt(checks.absence, life, timeout)]
    if isinstance(results[0].error, ConflictError):
        raise results[0].error
    if results[0].error:
        rest = (checks.locking, checks.starting, *_WHILE_UP, checks.cleaning)
        return [*results, *(skip(check, "the nodes are not known to be free") for check in rest)]
    results.append(await attempt(checks.locking, life, timeout))
    try:
        results.append(started := await attempt(checks.starting, life, timeout))
        for check in _WHILE_UP:
            if started.error:
                results.append(skip(check, "the cluster did not start"))
            elif simulated and check is checks.forwarding:
                results.append(skip(check, "the provider is simulated"))
            else:
                results.append(await attempt(check, life, timeout))
    finally:
        await attempt(_tidy, life, timeout)
        results.append(await attempt(checks.cleaning, life, timeout))
    return results


async def _tidy(life: Life) -> None:
    for node in await life.nodes():
        with contextlib.suppress(Exception):
            await life.expect(node, TIDY)
