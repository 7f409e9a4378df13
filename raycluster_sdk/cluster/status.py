"""Reading a cluster's status, and waiting for one."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.cluster.handle import ClusterHandle
from raycluster_sdk.concurrency import Ticks, compute, deadline, gather
from raycluster_sdk.errors import (
    CommandError,
    ConfigError,
    DeadlineError,
    EngineError,
    NotRunningError,
    UnreachableError,
    some,
)
from raycluster_sdk.handover.status import handover_status
from raycluster_sdk.model.names import join_address
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.serve import Application
from raycluster_sdk.model.status import ClusterStatus, NodeCondition
from raycluster_sdk.updater.decide.status import status_of
from raycluster_sdk.updater.observe.ray import api_of, with_nodes


async def read_status(handle: ClusterHandle) -> ClusterStatus:
    snapshot, provider = await handle.snapshot(), handle.provider
    head = snapshot.running_head()
    load, url, applications = None, None, list[Application]()
    try:
        if head and head.head.dashboard and (api := await api_of(provider, head)):
            found: list[Any] = await gather(
                with_nodes(provider, snapshot), api.load(), _applications(api)
            )
            snapshot, load, applications = found
            address = await provider.driver(head).forward(head.head.dashboard)
            url = f"http://{join_address(*address)}"
    except UnreachableError as error:
        snapshot = attrs.evolve(snapshot, dashboard_error=error.reason)
    if snapshot.other and snapshot.handover and not any(each.running for each in applications):
        # It is the other side that answers the requests.
        other = await api_of(provider, snapshot.other.gcs_node)
        applications = [*(await _applications(other) if other else ())] or applications
    status = await compute(len(snapshot.specs), status_of, snapshot, load, url)
    redact = Redactor.of(handle.config, snapshot.kept_token())
    shown = (attrs.evolve(each, message=redact(each.message)) for each in applications)
    handover = await handover_status(provider, snapshot)
    return attrs.evolve(status, applications=tuple(shown), handover=handover)


async def _applications(api: RayApi) -> Sequence[Application]:
    """A Serve that gives no answer says nothing about the nodes."""
    try:
        return await api.applications()
    except UnreachableError:
        return ()


async def wait_for(
    handle: ClusterHandle, resources: Mapping[str, float] | None, timeout: float | None
) -> ClusterStatus:
    _check(resources, timeout)
    seconds = handle.config.update.ready_timeout_s if timeout is None else timeout
    lacking = ["an answer"]

    def too_slow() -> DeadlineError:
        name = handle.config.cluster_name
        return DeadlineError(f"after {seconds:g} s, cluster {name} lacks {some(lacking, 10)}")

    async with deadline(seconds, too_slow):
        async for _ in Ticks(0.2, 2):
            # Ray alone can say "not yet", whereas a status visits every node.
            if resources and (short := await _ask_ray(handle, resources)):
                lacking = short
                continue
            status = await read_status(handle)
            lacking = _unready(status) if resources is None else _short(status.resources, resources)
            if not lacking:
                break
    return status


def _check(resources: object, timeout: object) -> None:
    def is_amount(value: object) -> bool:
        return isinstance(value, numbers.Real) and float(value) >= 0

    if timeout is not None and not is_amount(timeout):
        raise ConfigError(f"timeout must be a number of seconds, not {timeout!r}")
    if resources is not None and not (
        isinstance(resources, Mapping)
        and all(isinstance(name, str) and is_amount(n) for name, n in resources.items())
    ):
        raise ConfigError(f'resources must map names to amounts, as {{"CPU": 4}}: {resources!r}')


async def _ask_ray(handle: ClusterHandle, resources: Mapping[str, float]) -> list[str]:
    try:
        nodes = await (await handle.api()).nodes()
    except (UnreachableError, NotRunningError) as error:
        handle.forget()
        return [f"an answer from Ray ({error})"]
    except (CommandError, EngineError):
        # A status takes these for an unreachable head, so the wait goes on.
        return []
    total = {name: sum(node.resources.get(name, 0) for node in nodes) for name in resources}
    return _short(total, resources)


def _unready(status: ClusterStatus) -> list[str]:
    as_wanted = (NodeCondition.READY, NodeCondition.CORDONED)
    unready = (node for node in status.nodes if node.state not in as_wanted)
    return [f"{node.name} ({node.state})" for node in unready if node.wanted]


def _short(total: Mapping[str, float], resources: Mapping[str, float]) -> list[str]:
    return [
        f"{name} (it has {total.get(name, 0):g} of {float(amount):g})"
        for name, amount in resources.items()
        if total.get(name, 0) < amount
    ]
