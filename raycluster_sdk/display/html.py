"""The HTML forms, for notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from raycluster_sdk.display import text
from raycluster_sdk.display.markup import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    YELLOW,
    Html,
    badge,
    block,
    card,
    code,
    folded,
    join,
    kind_badge,
    meter,
    muted,
    note,
    table,
    tag,
    unbroken,
)
from raycluster_sdk.display.status import (
    application_line,
    detail_of,
    end_of,
    fold_nodes,
    machine_of,
    node_table,
    ready_count,
    usage,
    why_not_ready,
)
from raycluster_sdk.display.timeline import timeline

if TYPE_CHECKING:
    from raycluster_sdk.model.plan import Action, Change, Plan
    from raycluster_sdk.model.ray_api import JobInfo
    from raycluster_sdk.model.result import ApplyResult
    from raycluster_sdk.model.status import ClusterStatus, NodeStatus

_MOST_NAMES = 4
_MOST_ROWS = 12
_MOST_MESSAGE_LINES = 40
_SIDE_BY_SIDE = "display:inline-block;vertical-align:top;margin:2px 16px 2px 0"
_EFFECTS = {
    "hook": "Runs hooks only; Ray keeps running",
    "sync": "Copies changed files; Ray keeps running",
    "service": "Starts, changes or removes a process beside Ray; Ray keeps running",
    "deploy": "Changes Serve's applications or its front door; Ray keeps running",
    "create": "Sets the node up and starts Ray",
    "restart": "Stops and starts Ray",
    "reinit": "Stops Ray, sets the node up again and starts Ray",
    "replace": "Stops Ray, discards the container and starts in a new one",
    "remove": "Stops Ray and cleans the node",
    "stop": "Drains the node and stops Ray; it stays set up",
}
_NOTES = {"danger": RED, "warning": YELLOW, "info": GREY}
_CONDITIONS = {
    "ready": GREEN,
    "unfinished": YELLOW,
    "draining": YELLOW,
    "pending": BLUE,
    "stopped": ORANGE,
    "unreachable": RED,
}
_JOB_STATES = {"RUNNING": BLUE, "SUCCEEDED": GREEN, "FAILED": RED, "STOPPED": ORANGE}


def plan_html(plan: Plan) -> str:
    rows = [
        (_kind(action.kind), join([_names(nodes), muted(text.role_of(action))]), _reasons(action))
        for action, nodes in text.fold(plan.actions)
    ]
    rest = rows[_MOST_ROWS:]
    notes = text.plan_notes(plan)
    unlisted = [
        ("at risk", [str(work) for work in plan.at_risk]),
        ("deletions", [str(each) for each in plan.deletions]),
        ("kept", [str(each) for each in plan.kept]),
        ("conflicts", [f"{each.node}: {each.message}" for each in plan.conflicts]),
        ("unreachable", [text.about(node, why) for node, why in plan.unreachable]),
        ("idle", list(plan.idle)),
    ]
    return card(
        f"Plan for cluster {plan.cluster}",
        muted(text.plan_summary(plan) if plan or plan.unreachable else "No changes."),
        table(rows[:_MOST_ROWS]) if rows else "",
        folded(f"{len(rest)} more", table(rest)) if rest else "",
        *(note([line for of, line in notes if of == level], _NOTES[level]) for level in _NOTES),
        *(
            folded(f"All {len(lines)} {what}", block(lines))
            for what, lines in unlisted
            if len(lines) > text.MOST_LISTED
        ),
    )


def result_html(result: ApplyResult) -> str:
    plan = result.plan
    if not (plan or result.failed or plan.unreachable or result.deleted):
        return card(f"Cluster {plan.cluster}", muted("No changes."))
    done = [
        tag("div", _kind(kind), " ", _names(nodes), style=_SIDE_BY_SIDE)
        for kind, nodes in text.done_by_kind(result).items()
    ]
    errors = [
        line for node, why in result.failed.items() for line in text.about(node, why).splitlines()
    ]
    return card(
        f"Applied to cluster {plan.cluster}",
        muted(f"in {text.duration(result.seconds)}"),
        *done,
        note(text.result_notes(result), YELLOW),
        folded("The errors in full", block(errors)) if errors else "",
        timeline(result),
    )


def status_html(status: ClusterStatus) -> str:
    header = ("node", "role", "state", "machine", "address", "image", "Ray", "Python", "in use")
    groups = fold_nodes(status.nodes)
    rows = [_node_row(nodes) for nodes in groups]
    filled = [index for index in range(len(header)) if any(row[index] for row in rows)]
    everyone = node_table([node] for node in status.nodes if len(groups) < len(status.nodes))
    return card(
        f"Cluster {status.cluster}",
        join(
            [
                badge("ready", GREEN) if status.ready else badge(why_not_ready(status), ORANGE),
                muted(ready_count(status)),
                muted(end) if (end := end_of(status)) else "",
                _dashboard(status.dashboard_url) if status.dashboard_url else "",
            ],
            Html("&ensp; "),
        ),
        table(([row[index] for index in filled] for row in rows), [header[i] for i in filled]),
        block(text.handover_lines(status.handover)) if status.handover else "",
        block(list(map(application_line, status.applications))) if status.applications else "",
        folded("Every node", block(everyone, wrap=False)) if everyone else "",
    )


def job_html(job: JobInfo) -> str:
    state = badge(job.status, _JOB_STATES.get(job.status, GREY))
    ending = "" if job.exit_code is None else muted(f" exit code {job.exit_code}")
    rows = [("entrypoint", job.entrypoint), *job.metadata.items()]
    message = job.message.splitlines()[-_MOST_MESSAGE_LINES:] if job.status == "FAILED" else []
    return card(
        f"Job {job.id}",
        join([state, ending]),
        table((muted(key), code(value)) for key, value in rows),
        note([block(message)], RED) if message else "",
    )


def _kind(kind: str) -> Html:
    return tag("span", kind_badge(kind, f"{text.sign(kind)} {kind}"), title=_EFFECTS[kind])


def _names(nodes: Sequence[str]) -> Html:
    listed = join(map(unbroken, nodes), ", ") if len(nodes) <= _MOST_NAMES else None
    return listed or tag(
        "div",
        folded(unbroken(text.span_of(nodes)), block([", ".join(nodes)])),
        style="display:inline-block;vertical-align:top;max-width:420px",
    )


def _reasons(action: Action) -> Html:
    lines = [_reason(change) for change in action.reasons if change.field != "node"]
    if hooks := text.hooks_of(action):
        lines.append(muted(f"runs hooks: {', '.join(hooks)}"))
    return join(tag("div", line) for line in lines)


def _reason(change: Change) -> Html:
    if not text.is_difference(change):
        return join([change.field])
    before, after = text.contrast(change.before, change.after)
    return join(
        [
            f"{change.field}: ",
            muted(before) if change.before is None else code(before, RED),
            " → ",
            muted(after) if change.after is None else code(after, GREEN),
        ]
    )


def _node_row(nodes: Sequence[NodeStatus]) -> tuple[str, ...]:
    first = nodes[0]
    state = badge(first.state, _CONDITIONS.get(first.state, GREY))
    detail = tag("div", muted(detail_of(nodes))) if first.detail else ""
    amounts = [
        tag("div", meter(share), " ", label, style="white-space:nowrap")
        for label, share in usage(nodes)
    ]
    return (
        unbroken(text.span_of([node.name for node in nodes])),
        first.group or first.role,
        join([state, "" if first.wanted else " to remove", detail]),
        machine_of(nodes),
        unbroken(first.address) if first.address and len(nodes) == 1 else "",
        code(first.image) if first.image else "",
        first.ray_version or "",
        first.python_version or "",
        join(amounts),
    )


def _dashboard(url: str) -> Html:
    if not url.startswith(("http://", "https://")):
        return join(["Dashboard: ", url])
    style = "color:inherit;text-decoration:underline"
    link = tag("a", url, href=url, target="_blank", rel="noopener noreferrer", style=style)
    return join(["Dashboard: ", link, " ", muted("(to sign in: dashboard_url(sign_in=True))")])
