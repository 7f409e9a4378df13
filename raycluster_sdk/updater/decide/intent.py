"""What the caller is after."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.config.hosts import worker_bounds
from raycluster_sdk.config.limits import MAX_WORKERS
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.plan import Change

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
    # A rollback: image names and ids by node, and the only nodes to change.
    pinned_images: Mapping[str, tuple[str, str]] = attrs.field(factory=dict)
    only: frozenset[str] | None = None

    @property
    def thorough(self) -> bool:
        """Whether files and images matter."""
        return not (self.teardown or self.glance)

    def concerns(self, layout: Layout, name: str) -> bool:
        """Whether the node may be changed."""
        if self.group is not None:
            return layout.group_of(name) == self.group
        return self.only is None or name in self.only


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
    if type(count) is not int or count < least or (most is not None and count > most):
        upper = "" if most is None else f" and at most {most} (max_workers, or the hosts listed)"
        raise ConfigError(
            f"cannot scale {group} to {count!r}: the count must be a whole number, at least"
            f" {least} (min_workers){upper}"
        )
    return Intent(group=group, count=count, release=frozenset(release))
