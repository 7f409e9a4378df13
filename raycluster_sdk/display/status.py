"""A cluster's status as plain text."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from raycluster_sdk.display.text import counted, duration, gist, handover_lines, printable, span_of
from raycluster_sdk.model.handover import HandoverPhase
from raycluster_sdk.model.serve import Application
from raycluster_sdk.model.status import ClusterStatus, NodeStatus

_MOST_NODES = 20


def status_text(status: ClusterStatus) -> str:
    state = "ready" if status.ready else f"{why_not_ready(status)} ({ready_count(status)})"
    lines = [f"Cluster {status.cluster}: {state}"]
    lines += [f"  {line}" for line in node_table(fold_nodes(status.nodes))]
    lines += filter(None, [end_of(status)])
    lines += handover_lines(status.handover)
    lines += map(application_line, status.applications)
    if status.dashboard_url:
        lines.append(f"Dashboard: {status.dashboard_url}")
    return "\n".join(map(printable, lines))


def end_of(status: ClusterStatus) -> str:
    if status.ended:
        return f"Not running: {status.ended}. up() starts it again."
    if status.seconds_left is None:
        return ""
    return f"It ends itself: {_time_left(status.seconds_left)}"


def application_line(application: Application) -> str:
    replicas = f"{application.running} of {counted(application.wanted, 'replica')}"
    cause = application.message.rpartition("\n")[2].strip()
    route = f" at {application.route}" if application.route else ""
    line = f"Application {application.name}{route}: {application.state}, {replicas}"
    return f"{line} ({cause})" if cause else line


def why_not_ready(status: ClusterStatus) -> str:
    """Two running heads are no outage, however few nodes the one that takes the jobs has yet."""
    handover = status.handover
    both_run = handover and handover.old.running and handover.new.running
    return "handing over" if both_run else "not ready"


def ready_count(status: ClusterStatus) -> str:
    ready = [
        node.state == "ready" for node in status.nodes if node.wanted and node.state != "cordoned"
    ]
    count = f"{sum(ready)} of {counted(len(ready), 'node')}"
    if status.handover is None:
        return f"{count} up"
    side = "new" if status.handover.phase is HandoverPhase.MOVING else "old"
    return f"{count} ready on the {side} side"


def node_table(groups: Iterable[Sequence[NodeStatus]]) -> list[str]:
    rows = [("node", "role", "state", "machine", "address", "image", "Ray", "Python", "in use", "")]
    rows += [
        (
            span_of([node.name for node in nodes]),
            first.group or first.role,
            first.state + ("" if first.wanted else ", to remove"),
            machine_of(nodes),
            (first.address or "") if len(nodes) == 1 else "",
            first.image or "",
            first.ray_version or "",
            first.python_version or "",
            ", ".join(label for label, _ in usage(nodes)),
            detail_of(nodes),
        )
        for nodes in groups
        for first in nodes[:1]
    ]
    columns = [list(map(printable, each)) for each in zip(*rows, strict=True) if any(each[1:])]
    padded = [[cell.ljust(width) for cell in each] for each in columns for width in [_width(each)]]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def fold_nodes(nodes: Sequence[NodeStatus]) -> list[list[NodeStatus]]:
    """A row for each node or, in a large cluster, for each set of many alike nodes."""
    if len(nodes) <= _MOST_NODES:
        return [[node] for node in nodes]
    groups: dict[object, list[NodeStatus]] = {}
    for node in nodes:
        key = (node.role, node.group, node.state, node.wanted, node.image, node.ray_version)
        groups.setdefault(key, []).append(node)
    rows: list[list[NodeStatus]] = []
    for group in groups.values():
        rows += [group] if len(group) > 3 else [[node] for node in group]
    return rows


def detail_of(nodes: Sequence[NodeStatus]) -> str:
    alike = all(node.detail == nodes[0].detail for node in nodes)
    return gist(nodes[0].detail) + ("" if alike or not nodes[0].detail else " (and others)")


def machine_of(nodes: Sequence[NodeStatus]) -> str:
    """The machine of one node, and the least time that any of them has left."""
    left = min((x.seconds_left for x in nodes if x.seconds_left is not None), default=None)
    name = nodes[0].machine if len(nodes) == 1 else None
    if left is None:
        return name or ""
    return ", ".join(filter(None, (name, _time_left(left))))


def _time_left(left: float) -> str:
    time = duration(left) if left < 3600 else f"{left // 3600:.0f} h {left % 3600 // 60:.0f} min"
    return f"{time} left"


def usage(nodes: Iterable[NodeStatus]) -> list[tuple[str, float]]:
    """For each resource of these nodes, how much is in use: in words, and as a share."""
    total: dict[str, float] = collections.defaultdict(float)
    used: dict[str, float] = collections.defaultdict(float)
    for node in nodes:
        for name, amount in node.resources.items():
            total[name] += amount
            used[name] += node.used.get(name, 0)
    found = []
    for name, amount in sorted(total.items()):
        # Placement groups add resources of their own, and memory only counts once it is reserved.
        is_memory = name in ("memory", "object_store_memory")
        if not amount or "_group_" in name or (is_memory and not used[name]):
            continue
        scale, unit = (2**30, " GiB") if is_memory else (1, "")
        label = f"{_number(used[name] / scale)}/{_number(amount / scale)}{unit} {name}"
        found.append((label, used[name] / amount))
    return found


def _number(amount: float) -> str:
    return f"{amount:.2f}".rstrip("0").rstrip(".")


def _width(column: Sequence[str]) -> int:
    return max(map(len, column))
