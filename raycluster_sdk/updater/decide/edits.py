"""What a plan comes to in the cluster's history: a summary, and the settings that it changes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from raycluster_sdk.errors import some
from raycluster_sdk.model.history import Edit
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.plan import ActionKind, Change, Plan
from raycluster_sdk.model.record import Fields
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.diff import Diff

_MOST_EDITS = 30
_LONGEST_REASON = 100
# Their items are written `name=value`, and change one by one.
_MAPPINGS = ("env", "labels", "resources", "start_params", "sbatch", "machine")


def summary_of(plan: Plan) -> str:
    nodes: dict[ActionKind, list[str]] = {}
    for action in plan.actions:
        nodes.setdefault(action.kind, []).append(action.node)
    done = "; ".join(f"{kind} {some(names)}" for kind, names in nodes.items())
    return f"{done} ({why})" if (why := reasons_of(plan)) else done


def reasons_of(plan: Plan) -> str:
    reasons = dict.fromkeys(x for each in plan.actions for x in each.reasons if x.field != "node")
    return some([shortened(_brief(each), _LONGEST_REASON) for each in reasons], 4)


def _brief(reason: Change) -> str:
    """A mount by its last name, so that there is room to say which files changed."""
    mount = re.fullmatch(r"file_mounts\[(.*)\]", reason.field)
    if mount and (files := (reason.after or "").partition(": ")[2]):
        return f"files of {PurePosixPath(mount[1]).name or mount[1]}: {files}"
    return str(reason)


def shortened(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 3]}..."


def edits_of(diff: Diff) -> tuple[Edit, ...]:
    """Making a cluster is no edit, since nobody's config can be older than that."""
    if diff.snapshot.roster is None or not diff.fields:
        return ()
    found = dict.fromkeys(_edits(diff))
    return tuple(sorted(found, key=lambda each: each.key.startswith("node ")))[:_MOST_EDITS]


def _edits(diff: Diff) -> Iterator[Edit]:
    snapshot, compared = diff.snapshot, list[tuple[Fields, Fields]]()
    for action in diff.plan.actions:
        name, state = action.node, snapshot.states.get(action.node)
        record = state and state.record
        if action.kind is ActionKind.REMOVE:
            yield Edit(f"node {name}", "member", "")
        elif name not in snapshot.members:
            yield Edit(f"node {name}", "", "member")
        if not (record and record.fields and name in diff.fields):
            continue
        if (pair := (record.fields, diff.fields[name])) not in compared:
            compared.append(pair)
            old, new = map(_values, pair)
            keys = (key for key in old | new if old.get(key) != new.get(key))
            yield from (Edit(key, old.get(key, ""), new.get(key, "")) for key in keys)
        for target, mount in snapshot.specs[name].settings.file_mounts.items():
            before, after = record.mounts.get(target), mount.tree.digest
            if (
                Step.FILES in action.steps
                and not mount.tree.lacking
                and before not in (None, after)
            ):
                yield Edit(f"file_mounts[{target}]", digest(before, 8), digest(after, 8))


def _values(fields: Fields) -> dict[str, str]:
    values: dict[str, str] = {}
    for field, items in fields.items():
        if field in _MAPPINGS:
            values |= {f"{field}.{x.shown.partition('=')[0]}": x.digest[:8] for x in items}
        else:
            values[field] = digest([item.digest for item in items], 8)
    return values
