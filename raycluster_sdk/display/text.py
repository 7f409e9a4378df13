"""The plain-text forms."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raycluster_sdk.model.ray_api import JobInfo
    from raycluster_sdk.updater.plan import Action, Plan
    from raycluster_sdk.updater.result import ApplyResult
    from raycluster_sdk.updater.status import ClusterStatus

_SIGNS = {"create": "+", "remove": "-", "replace": "!", "reinit": "~", "restart": "~"}
_HOOKS = ("pre_stop", "post_start", "on_ready")
_MOST_LISTED = 10
_LONGEST_VALUE = 160


def plan_text(plan: Plan) -> str:
    lines = [f"Plan for cluster {plan.cluster}"] if plan else []
    for action, nodes in fold(plan.actions):
        role = "".join(f" ({c.before or c.after})" for c in action.reasons if c.field == "node")
        lines.append(f"  {_SIGNS.get(action.kind, '.')} {action.kind:<7}  {some(nodes)}{role}")
        lines += [
            f"      {each.field}: {_value(each.before)} -> {_value(each.after)}"
            for each in action.reasons
            if each.field != "node"
        ]
        if hooks := hooks_of(action):
            lines.append(f"      runs hooks: {', '.join(hooks)}")
    lines += plan_notes(plan)
    return "\n".join(map(printable, [*lines, plan_summary(plan)]))


def plan_notes(plan: Plan) -> list[str]:
    notes = []
    if plan.loses_state:
        notes.append("The head starts afresh: all jobs, actors and objects end.")
    if plan.at_risk:
        notes.append(f"At risk: {some([str(work) for work in plan.at_risk])}")
    if plan.killed_jobs:
        notes.append("Running jobs would be killed, so this needs force=True.")
    for conflict in plan.conflicts[:_MOST_LISTED]:
        remedy = " (force=True takes it over)" if conflict.forceable else ""
        notes.append(f"Conflict on {conflict.node}: {conflict.message}{remedy}")
    notes += [f"Unknown: {why}" for _, why in plan.unreachable[:_MOST_LISTED]]
    if len(plan.unreachable) > _MOST_LISTED:
        notes.append(f"Unknown: {len(plan.unreachable) - _MOST_LISTED} more nodes")
    if plan.idle:
        notes.append(f"Left idle: {some(plan.idle)}")
    return notes


def plan_summary(plan: Plan) -> str:
    if not plan:
        return f"No changes to cluster {plan.cluster}."
    counts = collections.Counter(action.kind for action in plan.actions)
    parts = [
        f"{count} to run hooks on" if kind == "hook" else f"{count} to {kind}"
        for kind, count in counts.items()
    ]
    return f"{', '.join(parts)}."


def result_text(result: ApplyResult) -> str:
    plan, done = result.plan, set(result.succeeded)
    if not plan and not result.failed:
        return printable(plan_summary(plan))
    lines = [f"Applied to cluster {plan.cluster} in {result.seconds:.1f} s"]
    by_kind = collections.defaultdict(list)
    for action in plan.actions:
        if action.node in done:
            by_kind[action.kind].append(action.node)
    lines += [f"  {kind:<7}  {some(nodes)}" for kind, nodes in by_kind.items()]
    lines += [f"Went on without: {error}" for error in list(result.failed.values())[:_MOST_LISTED]]
    if result.interrupted:
        lines.append(f"Interrupted: {some([str(work) for work in result.interrupted])}")
    return "\n".join(map(printable, lines))


def status_text(status: ClusterStatus) -> str:
    rows = [("node", "role", "state", "address", "image", "in use", "")]
    rows += [
        (
            node.name,
            node.group or node.role,
            node.state + ("" if node.wanted else ", to remove"),
            node.address or "",
            node.image or "",
            usage(node.resources, node.used),
            node.detail,
        )
        for node in status.nodes
    ]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(width) for cell in each] for each in columns for width in [_width(each)]]
    lines = [f"Cluster {status.cluster}: {'ready' if status.ready else 'not ready'}"]
    lines += ["  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    if status.dashboard_url:
        lines.append(f"Dashboard: {status.dashboard_url}")
    return "\n".join(map(printable, lines))


def job_text(job: JobInfo) -> str:
    code = "" if job.exit_code is None else f", exit code {job.exit_code}"
    lines = [f"Job {job.id}: {job.status}{code}", f"  {_value(job.entrypoint)}"]
    if job.status == "FAILED":
        lines += [f"  | {line}" for line in job.message.splitlines()[-_MOST_LISTED:]]
    return "\n".join(map(printable, lines))


def fold(actions: Iterable[Action]) -> list[tuple[Action, list[str]]]:
    """Alike actions as one of them, with all of their nodes."""
    groups: dict[object, tuple[Action, list[str]]] = {}
    for action in actions:
        key = (action.kind, action.reasons, hooks_of(action))
        groups.setdefault(key, (action, []))[1].append(action.node)
    return list(groups.values())


def hooks_of(action: Action) -> tuple[str, ...]:
    return tuple(step for step in action.steps if step in _HOOKS)


def usage(total: Mapping[str, float], used: Mapping[str, float]) -> str:
    return ", ".join(
        f"{used.get(name, 0):g}/{amount:g} {name}"
        for name, amount in sorted(total.items())
        if "memory" not in name and "_group_" not in name
    )


def some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def printable(text: str) -> str:
    """Users' text must not move the cursor or start a line of its own."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _width(column: Sequence[str]) -> int:
    return max(map(len, column))


def _value(text: str | None) -> str:
    if text is None:
        return "(none)"
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
