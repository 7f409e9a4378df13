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
from raycluster_sdk.testing.kit_cluster import KitCluster
from raycluster_sdk.testing.report import Check, CheckResult, Report, attempt, passing
from raycluster_sdk.testing.scripts import TIDY

_WHILE_UP: tuple[Check[KitCluster], ...] = (
    checks.observing,
    checks.discovering,
    checks.records,
    checks.versions,
    checks.steps,
    checks.records_with_steps,
    checks.questions,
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
    """Check a provider against the `Provider` protocol, by starting and using one cluster.

    Args:
        provider: The provider to check.
        config: A head and one worker that do not exist yet. They are removed at the end.
        simulated: The provider only pretends. It must act out `SCRIPTS`, and nothing connects to
            its addresses.
        timeout: Seconds for each check.

    Returns:
        A report. A failed check is recorded there, and not raised.

    Raises:
        ConfigError: The config does not have exactly one worker.
        ConflictError: A cluster of that name already exists.
    """
    with tempfile.TemporaryDirectory(prefix="raycluster-kit-") as scratch:
        cluster = await asyncio.to_thread(KitCluster, provider, config, Path(scratch))
        async with cluster.updater:
            return Report(tuple(await _run_checks(cluster, simulated, timeout)))


async def _run_checks(cluster: KitCluster, simulated: bool, timeout: float) -> list[CheckResult]:
    def skip(check: Check[KitCluster], reason: str) -> CheckResult:
        return attrs.evolve(passing(check), skipped=reason)

    results = [await attempt(checks.absence, cluster, timeout)]
    if isinstance(results[0].error, ConflictError):
        raise results[0].error
    if results[0].error:
        rest = (checks.locking, checks.starting, *_WHILE_UP, checks.cleaning)
        return [*results, *(skip(check, "the nodes are not known to be free") for check in rest)]
    results.append(await attempt(checks.locking, cluster, timeout))
    try:
        results.append(started := await attempt(checks.starting, cluster, timeout))
        for check in _WHILE_UP:
            if started.error:
                results.append(skip(check, "the cluster did not start"))
            elif simulated and check is checks.forwarding:
                results.append(skip(check, "the provider is simulated"))
            else:
                results.append(await attempt(check, cluster, timeout))
    finally:
        await attempt(_tidy, cluster, timeout)
        results.append(await attempt(checks.cleaning, cluster, timeout))
    return results


async def _tidy(cluster: KitCluster) -> None:
    for node in await cluster.nodes():
        with contextlib.suppress(Exception):
            await cluster.expect(node, TIDY)
