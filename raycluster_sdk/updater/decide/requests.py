"""Checking the nodes that a caller names: to restart, set up again, or take out of service."""

from __future__ import annotations

from collections.abc import Collection

from raycluster_sdk.errors import ConfigError, NotRunningError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.updater.decide.intent import Converge, Intent
from raycluster_sdk.updater.decide.select import Selection
from raycluster_sdk.updater.decide.snapshot import Snapshot, where_head_is

_MOST_NAMES = 20


def requested(
    snapshot: Snapshot, intent: Intent, selection: Selection
) -> list[tuple[str, ActionKind]]:
    """The intent's requests, with `head` resolved."""
    layout, wanted, found = snapshot.layout, set(selection.wanted), []
    for given, kind in intent.requests if isinstance(intent, Converge) else ():
        name = layout.head if given == HEAD and HEAD not in layout.logins else given
        if name in selection.cordoned:
            raise ConfigError(
                f"cannot {kind} {name}: it is cordoned; call uncordon({name!r}) first"
            )
        if name not in wanted:
            known = (*selection.wanted, *selection.cordoned)
            raise ConfigError(f"cannot {kind} {name!r}: {_no_such('node', known)}")
        found.append((name, kind))
    return found


def check_worker(snapshot: Snapshot, name: str, verb: str) -> None:
    """Only a worker of a cluster that has been brought up can be cordoned."""
    layout = snapshot.layout
    workers = list(filter(layout.group_of, {**layout.logins, **dict.fromkeys(snapshot.members)}))
    if name in (HEAD, layout.head) and name not in workers:
        advice = "" if layout.counted else "; to free its host, move it with provider.head_ip"
        raise ConfigError(f"cannot {verb} the head, which the cluster cannot do without{advice}")
    if snapshot.roster is None:
        raise NotRunningError(f"cluster {layout.config.cluster_name} is not running; call up()")
    if snapshot.roster.head != layout.head:
        raise NotRunningError(where_head_is(layout, snapshot.roster))
    if name not in workers and name not in snapshot.cordoned:
        raise ConfigError(f"cannot {verb} {name!r}: {_no_such('worker', sorted(workers))}")


def _no_such(noun: str, names: Collection[str]) -> str:
    listed = ", ".join(list(names)[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
    return f"the cluster has no such {noun}; it has {listed or 'none'}"
