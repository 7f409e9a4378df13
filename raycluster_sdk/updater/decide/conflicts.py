"""What belongs to someone else and stands in a node's way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.plan import Conflict
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import ForeignRaylet, NodeState
from raycluster_sdk.updater.decide.snapshot import Snapshot


def check_distinct(snapshot: Snapshot, wanted: Iterable[str]) -> None:
    first: dict[str, str] = {}
    problems = []
    for name in wanted:
        state = snapshot.states.get(name)
        if state and state.identity and first.setdefault(state.identity, name) != name:
            message = f"{first[state.identity]} and {name} are the same host; list it once"
            problems.append(Problem(message, "provider.worker_ips"))
    if problems:
        raise ConfigError(problems)


def evictees(snapshot: Snapshot, name: str) -> tuple[ForeignRaylet, ...]:
    """The Ray nodes whose place this node would take: the launcher's, or any on our port."""
    port = snapshot.specs[snapshot.layout.head].settings.port
    state = snapshot.states[name]
    # A node that already runs beside a stranger has shown that it can.
    if state.raylet is not None:
        return ()
    return tuple(
        stranger
        for stranger in state.strangers
        if stranger.cluster is None
        and (
            stranger.gcs_port == port or (stranger.from_launcher and _has_own_host(snapshot, name))
        )
    )


def conflicts(snapshot: Snapshot, name: str) -> Iterator[Conflict]:
    """For a node on which Ray is about to start."""
    spec, state = snapshot.specs[name], snapshot.states[name]
    if state.record and snapshot.is_foreign(name):
        head = state.record.roster.head
        yield Conflict(name, f"it runs for another cluster of this name, with head {head}", True)
    if state.foreign_container:
        yield Conflict(name, f"the container {state.foreign_container} is not ours", True)
    if evicted := evictees(snapshot, name):
        who = "`ray up`" if any(each.from_launcher for each in evicted) else "someone else"
        yield Conflict(name, f"it runs a Ray that {who} started", True)
    # The user's own start commands usually begin with `ray stop`, which spares nobody that it can
    # see: not even a cluster that has come since the node's last start.
    stops_others = bool(spec.settings.start_commands) and not spec.settings.image
    if (state.raylet is None or stops_others) and _has_own_host(snapshot, name):
        port = snapshot.specs[snapshot.layout.head].settings.port
        for stranger in state.strangers:
            if stranger not in evicted and (
                stranger.gcs_port == port or spec.settings.start_commands
            ):
                owner = f"the cluster {stranger.cluster}" if stranger.cluster else "another Ray"
                yield Conflict(name, f"the host is in use by {owner}", True)
    if spec.is_head and not evicted and not state.foreign_container:
        yield from _port_conflicts(snapshot, spec, state)


def neighbours(snapshot: Snapshot, names: Iterable[str]) -> Iterator[str]:
    """A line for each other cluster that runs on these nodes' hosts."""
    hosts: dict[str, dict[str, None]] = {}
    for name in names:
        if name in snapshot.states and _has_own_host(snapshot, name):
            for each in snapshot.states[name].strangers:
                other = f"The cluster {each.cluster}" if each.cluster else "Another Ray"
                hosts.setdefault(other, {})[name] = None
    for other, shared in hosts.items():
        yield f"{other} also runs on {', '.join(shared)}, and shares the GPUs, CPUs and memory."


def _port_conflicts(snapshot: Snapshot, spec: NodeSpec, state: NodeState) -> Iterator[Conflict]:
    if spec.settings.start_commands or not state.busy_ports:
        return
    ours: set[int | None] = set()
    for other in (*snapshot.states.values(), *filter(None, [snapshot.twin(spec.name)])):
        if other.machine == state.machine and other.starting:
            ours.update(other.record.ports.values() if other.record else ())
            if other.head:
                ours.update((other.head.gcs_port, other.head.dashboard and other.head.dashboard[1]))
    ports = {"port": spec.settings.port, "dashboard_port": spec.settings.dashboard_port}
    for key, port in ports.items():
        if port in state.busy_ports and port not in ours:
            owner = next((each.cluster for each in state.strangers if each.gcs_port == port), None)
            user = f" by the cluster {owner}" if owner else ""
            message = f"port {port} is in use{user}; set ray.{key} to another port, or to auto"
            yield Conflict(spec.name, message, False)


def _has_own_host(snapshot: Snapshot, name: str) -> bool:
    login = snapshot.node(name).login
    return login is not None and not login.direct
