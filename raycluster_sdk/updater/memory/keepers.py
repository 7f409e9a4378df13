"""Where a cluster's memory lies, and reading its config and its history from there."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from raycluster_sdk.concurrency import answering, gather
from raycluster_sdk.config.hosts import standing_hosts
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.applied import Applied
from raycluster_sdk.model.history import Logged, decode_history
from raycluster_sdk.model.memory import APPLIED, HISTORY, SUPERVISED
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot

# No counted node can have this name.
LOGIN = "login"
_MOST_ASKED = 6


def login_node(layout: Layout) -> Node | None:
    """Slurm's, which keeps the memory too, since all jobs may end at once."""
    if layout.config.provider.type != "slurm":
        return None
    return Node(layout.spec(LOGIN, standing_hosts(layout.config)[0]), NodeState(), Head())


def keepers(snapshot: Snapshot) -> list[Node]:
    """Those that answer, and have had the memory. The head comes first."""
    roster, states = snapshot.roster, snapshot.states
    head = roster.head if roster else snapshot.layout.head
    whole = {
        name: state.record.roster.generation
        for name, state in states.items()
        if state.record and (state.applied or name == head) and not snapshot.is_foreign(name)
    }
    names = sorted(whole, key=lambda name: (name != head, -whole[name]))[:_MOST_ASKED]
    return [*map(snapshot.node, names), *filter(None, [login_node(snapshot.layout)])]


async def recall(provider: Provider, node: Node, names: Collection[str]) -> Mapping[str, bytes]:
    async with answering(node.name, "reading its memory"):
        return await provider.driver(node).recall(names)


async def recall_each(
    provider: Provider, nodes: Iterable[Node], names: Collection[str]
) -> list[Mapping[str, bytes]]:
    """From those that answer. If none does, the first one's error is raised."""
    errors: list[RayClusterError] = []

    async def ask(node: Node) -> Mapping[str, bytes] | None:
        try:
            return await recall(provider, node, names)
        except RayClusterError as error:
            errors.append(error)
            return None

    found = [each for each in await gather(*map(ask, nodes)) if each is not None]
    if errors and not found:
        raise errors[0]
    return found


def newest_applied(copies: Iterable[Mapping[str, bytes]], cluster_id: str = "") -> Applied | None:
    found = filter(None, (Applied.decode(each.get(APPLIED, b"")) for each in copies))
    ours = (each for each in found if cluster_id in ("", each.cluster_id))
    return max(ours, key=lambda each: (each.generation, each.microseconds), default=None)


async def applied_config(provider: Provider, node: Node) -> ClusterConfig | None:
    """The config that this head last accepted, without `auth` but for its user and port."""
    applied = newest_applied([await recall(provider, node, [APPLIED])])
    return applied.config() if applied else None


def history_of(copies: Collection[Mapping[str, bytes]]) -> list[Logged]:
    return decode_history(*([x.get(name, b"") for x in copies] for name in (HISTORY, SUPERVISED)))


async def read_history(provider: Provider, snapshot: Snapshot) -> list[Logged]:
    copies = await recall_each(provider, keepers(snapshot), [HISTORY, SUPERVISED])
    history = history_of(copies)
    if not history and (error := snapshot.unreachable.get(snapshot.layout.head)):
        raise error
    return history
