"""The plain-text forms, and the wording that the other forms share."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from raycluster_sdk import errors
from raycluster_sdk.model.handover import HandoverPhase, HandoverSide, HandoverStatus
from raycluster_sdk.model.plan import WHOLE_GROUP

if TYPE_CHECKING:
    from raycluster_sdk.model.kept import Kept
    from raycluster_sdk.model.plan import Action, Change, Deletion, Plan
    from raycluster_sdk.model.ray_api import JobInfo, Work
    from raycluster_sdk.model.result import ApplyResult

Level = Literal["danger", "warning", "info"]

MOST_LISTED = 10
_SIGNS = {"create": "+", "remove": "-", "stop": "-", "replace": "!", "reinit": "~", "restart": "~"}
_VERBS = {"hook": "run hooks on", "service": "change services on", "deploy": "deploy Serve on"}
_HOOKS = ("pre_stop", "post_start", "on_ready")
_LONGEST_VALUE = 160
# How much of what two long values have in common is shown before they differ.
_LEAD = 30


def plan_text(plan: Plan) -> str:
    lines = [f"Plan for cluster {plan.cluster}"] if plan else []
    for action, nodes in fold(plan.actions):
        lines.append(f"  {sign(action.kind)} {action.kind:<7}  {some(nodes)}{role_of(action)}")
        lines += [
            f"      {each.field}: {' -> '.join(contrast(each.before, each.after))}"
            if is_difference(each)
            else f"      {each}"
            for each in action.reasons
            if each.field != "node"
        ]
        if hooks := hooks_of(action):
            lines.append(f"      runs hooks: {', '.join(hooks)}")
    lines += [line for _, line in plan_notes(plan)]
    return "\n".join(map(printable, [*lines, plan_summary(plan)]))


def plan_notes(plan: Plan) -> list[tuple[Level, str]]:
    dangers = []
    if plan.loses_state:
        dangers.append("The head starts afresh: all jobs, actors and objects end.")
    if plan.at_risk:
        dangers += [f"At risk: {line}" for line in _capped(work_lines(plan.at_risk), "and")]
    if plan.work_unknown:
        dangers.append(f"Running work could not be listed: {plan.work_unknown}")
    dangers += _capped(deletion_lines(plan.deletions, "Deletes"), "Deletions")
    if plan.killed_jobs:
        what = "jobs" if all(each.kind == "job" for each in plan.killed_jobs) else "work"
        # Jobs end by themselves, which applications and detached actors do not.
        other = ", or a wait with up(wait_for_idle=seconds)" * (what == "jobs")
        dangers.append(f"Running {what} would be killed, so this needs force=True{other}.")
    conflicts = [
        f"Conflict on {each.node}: {each.message}"
        + (" (force=True goes ahead)" if each.forceable else "")
        for each in plan.conflicts
    ]
    dangers += _capped(conflicts, "Conflicts")
    unknown = [f"Unknown: {about(node, why)}" for node, why in plan.unreachable]
    notes: list[tuple[Level, str]] = [("danger", line) for line in dangers]
    notes += [("warning", line) for line in _capped(unknown, "Unknown")]
    notes += [("info", line) for line in handover_lines(plan.handover)]
    notes += [("info", line) for line in _capped(_keeping_lines(plan.kept), "Kept")]
    notes += [("info", line) for line in _left_lines(plan.left_behind, "Leaves")]
    notes += [("info", line) for line in _capped(list(plan.notes), "Notes")]
    if tried := [node for stage in plan.stages if stage.phase == "trial" for node in stage.nodes]:
        notes.append(("info", f"The setup is tried on {some(tried)} before the head stops."))
    together = [
        f"{some(stage.nodes)} share a placement group, so they go in one batch."
        for stage in plan.stages
        if stage.name == WHOLE_GROUP
    ]
    notes += [("info", line) for line in _capped(together, "Placement groups")]
    if plan.idle:
        notes.append(("info", f"Left idle: {some(plan.idle)}"))
    return notes


def plan_summary(plan: Plan) -> str:
    if not plan:
        caveat = ", as far as it could be reached" if plan.unreachable else ""
        return f"No changes to cluster {plan.cluster}{caveat}."
    counts = collections.Counter(action.kind for action in plan.actions)
    parts = [f"{count} to {_VERBS.get(kind, kind)}" for kind, count in counts.items()]
    return f"{', '.join(parts) or 'A handover to finish'}."


def handover_lines(handover: HandoverStatus | None) -> list[str]:
    if handover is None:
        return []
    if handover.phase is HandoverPhase.PLANNED:
        lines = ["Handover: a new head starts beside the old one, and takes all new jobs."]
        waits = "Workers move once this has ended"
    else:
        lines = [f"Handover: {handover.phase}"]
        lines += [f"  old: {_side_text(handover.old)}", f"  new: {_side_text(handover.new)}"]
        waits = "  waiting for"
    return lines + [f"{waits}: {some(handover.waiting_for)}"] * bool(handover.waiting_for)


def _side_text(side: HandoverSide) -> str:
    parts = (
        "head running" if side.running else "head not running",
        side.image,
        side.ray_version and f"Ray {side.ray_version}",
        f"workers {some(side.workers)}" if side.workers else "no workers",
        side.traffic is not None and f"{side.traffic}% of the requests",
    )
    return ", ".join(part for part in parts if part)


def result_text(result: ApplyResult) -> str:
    plan = result.plan
    if not (plan or result.failed or plan.unreachable or result.deleted):
        return printable(plan_summary(plan))
    lines = [f"Applied to cluster {plan.cluster} in {duration(result.seconds)}"]
    lines += [
        f"  {sign(kind)} {kind:<7}  {some(nodes)}" for kind, nodes in done_by_kind(result).items()
    ]
    return "\n".join(map(printable, lines + result_notes(result)))


def done_by_kind(result: ApplyResult) -> dict[str, list[str]]:
    done = set(result.succeeded)
    by_kind: dict[str, list[str]] = {}
    for action in result.plan.actions:
        if action.node in done:
            by_kind.setdefault(action.kind, []).append(action.node)
    return by_kind


def result_notes(result: ApplyResult) -> list[str]:
    failed = [
        f"Went on without {node}: {gist(str(error)).removeprefix(f'{node}: ')}"
        for node, error in result.failed.items()
    ]
    notes = ["The handover is over."] if result.plan.handover else []
    notes += _capped(failed, "Went on without")
    unseen = (each for each in result.plan.unreachable if each[0] not in result.failed)
    notes += _capped([f"Not reached: {about(*each)}" for each in unseen], "Not reached")
    if result.interrupted:
        notes += [f"Interrupted: {x}" for x in _capped(work_lines(result.interrupted), "and")]
    if result.plan.work_unknown:
        notes.append(f"Running work could not be listed: {result.plan.work_unknown}")
    if result.drain_timeouts:
        notes.append(f"Stopped at drain_timeout_s: {some(result.drain_timeouts)}")
    done = set(result.succeeded)
    notes += _left_lines((each for each in result.plan.left_behind if each[0] in done), "Left")
    notes += _capped([f"Kept {each}" for each in result.kept], "Kept")
    return notes + _capped(deletion_lines(result.deleted, "Deleted"), "Deletions")


def work_lines(work: Iterable[Work]) -> list[str]:
    """A line for each job and each Serve application, with its actors and tasks counted."""
    titles: dict[str, str] = {}
    parts: dict[str, dict[tuple[str, str], list[Work]]] = {}
    lines = []
    for each in work:
        if each.kind == "objects":
            lines.append(str(each))
        elif each.kind == "application":
            parts.setdefault(str(each), {})
        elif each.kind == "job":
            titles[f"job {each.id}"] = str(each)
            parts.setdefault(f"job {each.id}", {})
        else:
            owner = f"job {each.job}" if each.job and not each.detached else ""
            owner = f"Serve application {each.application}" if each.application else owner
            kind = "replica" if each.application else "detached " * each.detached + each.kind
            label = (each.class_name or each.name).rpartition(":")[2]
            parts.setdefault(owner, {}).setdefault((label, kind), []).append(each)

    def count(label: str, kind: str, alike: list[Work]) -> str:
        first = alike[0]
        if len(alike) == 1 and not (label or first.job):
            return str(first)
        nodes = list(dict.fromkeys(each.node for each in alike if each.node))
        is_named = len(alike) == 1 and kind.endswith("actor") and first.name != label
        name = f" named {first.name}" if is_named else ""
        where = f" on {some(nodes)}" if nodes else ""
        return counted(len(alike), f"{label} {kind}".strip()) + name + where

    def line(owner: str) -> str:
        listed = "; ".join(count(*key, alike) for key, alike in parts[owner].items())
        return ": ".join(filter(None, (titles.get(owner, owner), listed)))

    return [*map(line, parts), *lines]


def deletion_lines(deletions: Iterable[Deletion], verb: str) -> list[str]:
    """Alike deletions on several nodes share a line."""
    nodes: dict[tuple[str, str, str], list[str]] = {}
    for each in deletions:
        nodes.setdefault((each.what, each.target, each.detail), []).append(each.node)
    return [
        f"{verb} {what} at {target} on {some(names)}: {detail}"
        for (what, target, detail), names in nodes.items()
    ]


def _keeping_lines(kept: Iterable[Kept]) -> list[str]:
    nodes: dict[tuple[str, str], list[str]] = {}
    for each in kept:
        nodes.setdefault((each.target, each.detail), []).append(each.node)
    return [
        f"Keeps files from {target} on {some(names)}: {detail}"
        for (target, detail), names in nodes.items()
    ]


def _left_lines(left: Iterable[tuple[str, str]], verb: str) -> list[str]:
    nodes: dict[str, list[str]] = {}
    for node, folder in left:
        nodes.setdefault(folder, []).append(node)
    lines = [
        f"{verb} Python environments in {folder} on {some(names)}, and uv's cache"
        for folder, names in nodes.items()
    ]
    return _capped(lines, verb)


def job_text(job: JobInfo) -> str:
    code = "" if job.exit_code is None else f", exit code {job.exit_code}"
    lines = [f"Job {job.id}: {job.status}{code}", f"  {shorten(job.entrypoint)}"]
    if job.status == "FAILED":
        lines += [f"  | {line}" for line in job.message.splitlines()[-MOST_LISTED:]]
    return "\n".join(map(printable, lines))


def fold(actions: Iterable[Action]) -> list[tuple[Action, list[str]]]:
    """Alike actions as one of them, with all of their nodes."""
    groups: dict[object, tuple[Action, list[str]]] = {}
    for action in actions:
        key = (action.kind, action.reasons, hooks_of(action))
        groups.setdefault(key, (action, []))[1].append(action.node)
    return list(groups.values())


def is_difference(reason: Change) -> bool:
    return reason.before is not None or reason.after is not None


def role_of(action: Action) -> str:
    """What a node that comes or goes is, to follow its name."""
    roles = [each.before or each.after for each in action.reasons if each.field == "node"]
    return "".join(f" ({role})" for role in roles)


def hooks_of(action: Action) -> tuple[str, ...]:
    return tuple(step for step in action.steps if step in _HOOKS)


def contrast(before: str | None, after: str | None) -> tuple[str, str]:
    """Two values, shortened so that the place where they differ stays in view."""
    if before and after and max(len(before), len(after)) > _LONGEST_VALUE:
        same = itertools.takewhile(bool, map(str.__eq__, before, after))
        skipped = sum(same) - _LEAD
        if skipped > _LEAD:
            before, after = f"...{before[skipped:]}", f"...{after[skipped:]}"
    return _value(before), _value(after)


def sign(kind: str) -> str:
    return _SIGNS.get(kind, ".")


def some(names: Sequence[str]) -> str:
    return errors.some(names, MOST_LISTED)


def span_of(names: Sequence[str]) -> str:
    return errors.some(names, 1)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def about(node: str, message: object) -> str:
    """Most messages name their node already."""
    said = str(message)
    return said if said.startswith((f"{node}: ", f"cannot reach {node}: ")) else f"{node}: {said}"


def gist(message: str) -> str:
    """An error's first line, and its last, where a command's output tends to give the cause."""
    lines = [line.strip().removeprefix("| ") for line in message.splitlines() if line.strip(" |")]
    return " | ".join(shorten(line, 2 * _LONGEST_VALUE) for line in lines[:1] + lines[1:][-1:])


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s"


def shorten(text: str, length: int = _LONGEST_VALUE) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def printable(text: str) -> str:
    """Users' text must not move the cursor or start a line of its own."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _capped(lines: list[str], label: str) -> list[str]:
    rest = len(lines) - MOST_LISTED
    return lines[:MOST_LISTED] + ([f"{label}: {rest} more"] if rest > 0 else [])


def _value(text: str | None) -> str:
    return "(none)" if text is None else shorten(text) or '""'
