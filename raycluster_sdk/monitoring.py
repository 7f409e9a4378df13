"""Reading a cluster's status, and waiting for one."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.access import Access
from raycluster_sdk.errors import DeadlineError, UnreachableError
from raycluster_sdk.model.names import join_address
from raycluster_sdk.updater.concurrency import compute, deadline, ticks
from raycluster_sdk.updater.observe import api_of, ask_for_nodes
from raycluster_sdk.updater.status import ClusterStatus, NodeCondition, status_of


async def read_status(access: Access) -> ClusterStatus:
    snapshot, provider = await access.snapshot(), access.provider
    head = snapshot.running_head()
    load, url, trouble = None, None, ""
    try:
        await ask_for_nodes(provider, snapshot)
        if head and head.head.dashboard and (api := await api_of(provider, head)):
            load = await api.load()
            url = f"http://{join_address(*await provider.forward(head, head.head.dashboard, 0))}"
    except UnreachableError as error:
        trouble = error.reason
    return await compute(len(snapshot.specs), status_of, snapshot, load, url, trouble)


async def wait_for(
    access: Access, resources: Mapping[str, float] | None, timeout: float | None
) -> ClusterStatus:
    seconds = access.config.update.ready_timeout_s if timeout is None else timeout
    lacking = ["an answer"]

    def too_slow() -> DeadlineError:
        name = access.config.cluster_name
        return DeadlineError(f"after {seconds:g} s, cluster {name} lacks {', '.join(lacking[:10])}")

    async with deadline(seconds, too_slow):
        async for _ in ticks(0.2, 2):
            status = await read_status(access)
            lacking = _lacking(status, resources)
            if not lacking:
                break
    return status


def _lacking(status: ClusterStatus, resources: Mapping[str, float] | None) -> list[str]:
    if resources is None:
        unready = (node for node in status.nodes if node.state is not NodeCondition.READY)
        return [f"{node.name} ({node.state})" for node in unready if node.wanted]
    total = status.resources
    return [
        f"{name} (it has {total.get(name, 0):g} of {amount:g})"
        for name, amount in resources.items()
        if total.get(name, 0) < amount
    ]
