"""The conformance suite for sources of machines."""

from __future__ import annotations

import asyncio
import contextlib

import attrs

from raycluster_sdk.concurrency import Ticks
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConflictError
from raycluster_sdk.model.requests import Command
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.providers.source import HostSource
from raycluster_sdk.providers.sourced import SourceProvider
from raycluster_sdk.runners.streams import Buffer
from raycluster_sdk.testing.locks import check_lock
from raycluster_sdk.testing.report import (
    CheckResult,
    Report,
    attempt,
    expect,
    expect_equal,
    passing,
)
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.observe.nodes import find


class _Subject:
    def __init__(self, source: HostSource, config: ClusterConfig) -> None:
        self.source, self.config = source, config
        layout = Layout(config)
        self.specs = [layout.spec(name) for name in ("head", "worker-0")]
        self.other = attrs.evolve(config, cluster_name=f"{config.cluster_name}-other")

    async def ids(self) -> dict[str, str]:
        return {name: each.id for name, each in (await self.source.machines(self.config)).items()}


async def check_source(
    source: HostSource, config: ClusterConfig, *, timeout: float = 300
) -> Report:
    """Check a source against the `HostSource` protocol, with two machines and no Ray.

    Args:
        source: The source to check.
        config: A cluster that does not exist yet. Its machines are released at the end.
        timeout: Seconds for each check, the wait for the machines included.

    Returns:
        A report. A failed check is recorded there, and not raised.

    Raises:
        ConflictError: A cluster of that name already has machines.
    """
    subject = _Subject(source, config)
    if held := await subject.ids():
        raise ConflictError(
            f"cluster {config.cluster_name} holds {', '.join(held.values())}, which the suite would"
            " release; take it down, or choose another cluster_name"
        )
    results: list[CheckResult] = []
    try:
        results += [await attempt(check, subject, timeout) for check in (locking, forecasting)]
        results.append(acquired := await attempt(acquiring, subject, timeout))
        if acquired.error:
            results.append(attrs.evolve(passing(reaching), skipped="no machines were acquired"))
        else:
            results.append(await attempt(reaching, subject, timeout))
        results.append(await attempt(releasing, subject, timeout))
    finally:
        for spec in subject.specs:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(source.release(spec), timeout)
    return Report(tuple(results))


async def locking(subject: _Subject) -> None:
    """The lock needs no machine, names its one holder, is one cluster's, and ends with its call."""
    await check_lock(subject.source, subject.specs[0])


async def forecasting(subject: _Subject) -> None:
    """A forecast acquires nothing."""
    await subject.source.forecast(subject.specs)
    expect_equal("the machines after a forecast", await subject.ids(), {})


async def acquiring(subject: _Subject) -> None:
    """Machines are listed as soon as they are asked for, each for one node of one cluster."""
    await subject.source.acquire(subject.specs, force=False)
    ids = await subject.ids()
    expect_equal("the nodes", sorted(ids), [spec.name for spec in subject.specs])
    expect(len(set(ids.values()) - {""}) == len(ids), f"each needs an id of its own: {ids}")
    expect_equal("the ids in a second list", await subject.ids(), ids)
    expect_equal("another cluster's nodes", list(await subject.source.machines(subject.other)), [])


async def reaching(subject: _Subject) -> None:
    """A machine stops being pending, and then commands run on it."""
    provider = SourceProvider(subject.source)
    await provider.open()
    try:
        for spec in subject.specs:
            async for _ in Ticks(1, 10):
                state = await find(provider, spec)
                if not (state.lease and state.lease.pending):
                    break
            said = Buffer()
            command = Command(text="echo reached", stdout=said, where="host", activate=False)
            await provider.driver(Node(spec, state, Head())).run(command)
            expect_equal(f"what {spec.name} printed", said.text(), "reached\n")
    finally:
        await provider.close()


async def releasing(subject: _Subject) -> None:
    """A release ends the listing of that node alone, and is safe to repeat."""
    left = await subject.ids()
    for spec in reversed(subject.specs):
        left.pop(spec.name, None)
        for _ in range(2):
            await subject.source.release(spec)
            expect_equal(f"the machines after releasing {spec.name}", await subject.ids(), left)
