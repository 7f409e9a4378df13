"""What the caller is after."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.config.hosts import worker_bounds, written_counts
from raycluster_sdk.config.limits import MAX_WORKERS
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.plan import ActionKind, Change

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.resolve import Layout


@attrs.frozen(kw_only=True)
class Intent:
    """By default, to make the whole cluster match its config."""

    teardown: bool = False
    # Refuse a teardown while jobs run.
    if_idle: bool = False
    # Wait for someone else's lock, up to `lock_timeout_s`.
    patient: bool = True
    # Only to find the nodes, and perhaps without visiting one of them.
    glance: bool = False
    skip: str | None = None
    # Resize this group to `count`, leave the rest alone, and let go of `release` first.
    group: str | None = None
    count: int = 0
    release: frozenset[str] = frozenset()
    # What rules out keeping Ray's state, and was known only once an image or a node was asked.
    state_lost: Change | None = None
    # For a rollback or a mend: image names and ids by node, and the only nodes to change.
    pinned_images: Mapping[str, tuple[str, str]] = attrs.field(factory=dict)
    only: frozenset[str] | None = None
    # Actions to take although nothing differs, by node as the caller named it.
    requests: tuple[tuple[str, ActionKind], ...] = ()
    # Take this worker out of service, and change no other.
    cordon: str | None = None
    # Only mend drift, and leave the mounted files of some nodes as they are.
    mends: bool = False
    keeps_files: frozenset[str] = frozenset()

    @property
    def thorough(self) -> bool:
        """Whether files and images matter."""
        return not (self.teardown or self.glance or self.cordon)

    @property
    def is_whole(self) -> bool:
        """Whether every node is to match the config."""
        return self.group is None and self.cordon is None and self.only is None

    @property
    def is_rollback(self) -> bool:
        return self.only is not None and not self.mends

    def concerns(self, layout: Layout, name: str) -> bool:
        """Whether the node may be changed."""
        if self.group is not None:
            return layout.group_of(name) == self.group
        if self.cordon is not None:
            return name == self.cordon
        return self.only is None or name in self.only


def requesting(
    restart: Collection[str], reinit: Collection[str], replace: Collection[str]
) -> Intent:
    """The intent of `plan` and `up`."""
    requests: list[tuple[str, ActionKind]] = []
    for kind, given in (
        (ActionKind.RESTART, restart),
        (ActionKind.REINIT, reinit),
        (ActionKind.REPLACE, replace),
    ):
        requests += [(name, kind) for name in sorted(_names(kind, given))]
    return Intent(requests=tuple(requests))


def cordoning(node: str) -> Intent:
    """The intent of `drain`."""
    return Intent(cordon=_name(node))


def skipping(node: str) -> Intent:
    """The intent of `uncordon` and `forget`, which do not contact their node."""
    return Intent(glance=True, skip=_name(node))


def scaling(
    config: ClusterConfig, count: int, group: str | None, release: Collection[str] = ()
) -> Intent:
    """The intent of `scale`, if the config allows that count."""
    bounds = worker_bounds(config)
    if group is None:
        # A config whose only workers are in one named group leaves no doubt.
        used = [name for name, (_, most) in bounds.items() if most != 0]
        group = used[0] if len(used) == 1 else DEFAULT_GROUP
    if group not in bounds:
        raise ConfigError(f"there is no worker group {group!r}; there is {', '.join(bounds)}")
    least, most = bounds[group]
    if type(count) is int and count > MAX_WORKERS:
        raise ConfigError(f"cannot scale {group} to {count}: the limit is {MAX_WORKERS:,} workers")
    if type(count) is int and 0 <= count < least and written_counts(config)[group][0] is None:
        key = "min_workers" if group == DEFAULT_GROUP else f"worker_groups.{group}.min_workers"
        raise ConfigError(
            f"cannot scale {group} to {count}: without {key}, all {least} listed hosts must run."
            f" Write `{key}: {count}` or less. The next up() then drains and removes the workers"
            f" above that number; to keep them until you call scale(), add"
            f" `initial_count: {least}` beside it"
        )
    if type(count) is not int or count < least or (most is not None and count > most):
        upper = "" if most is None else f" and at most {most} (max_workers, or the hosts listed)"
        raise ConfigError(
            f"cannot scale {group} to {count!r}: the count must be a whole number, at least"
            f" {least} (min_workers){upper}"
        )
    return Intent(group=group, count=count, release=_names("release", release))


def _name(given: object) -> str:
    if not (isinstance(given, str) and given):
        raise ConfigError(f"expected one node's name from status(), not {given!r}")
    return given


def _names(argument: str, given: object) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
        raise ConfigError(f"{argument} must be a list of node names, not {given!r}")
    return frozenset(names)
