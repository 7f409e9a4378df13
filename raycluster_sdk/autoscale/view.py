"""What a policy is shown, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from raycluster_sdk.model.ray_api import Resources


@attrs.frozen(kw_only=True)
class NodeView:
    """A node that Ray lists. The head, and any node that cannot be released, has no group."""

    name: str
    group: str | None = None
    resources: Resources = attrs.field(factory=dict)
    used: Resources = attrs.field(factory=dict)
    # For how long it has had no task, actor, bundle or object; None while it has one.
    idle_s: float | None = None


@attrs.frozen(kw_only=True)
class GroupView:
    """A group of workers. Its bounds leave out hosts that have just failed."""

    running: int = 0
    min_workers: int = 0
    max_workers: int
    # What one more worker would bring. An amount that only starting one can tell is infinite.
    resources: Resources = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class View:
    """The cluster as of Ray's latest report. Each shape is what a task, actor or bundle needs."""

    nodes: Sequence[NodeView] = ()
    groups: Mapping[str, GroupView] = attrs.field(factory=dict)
    pending: Sequence[Resources] = ()
    # Each has a strategy, such as STRICT_SPREAD, and bundles.
    placement_groups: Sequence[tuple[str, Sequence[Resources]]] = ()
    # From `request_resources`: a size to keep, whether it is used or not.
    requested: Sequence[Resources] = ()
    idle_timeout_s: float = 300
    upscaling_speed: float = 1


@attrs.frozen
class Decision:
    """The number of workers for each group; one that is left out stays as it is."""

    counts: Mapping[str, int] = attrs.field(factory=dict)
    # The workers to give up first where a count falls. After them go the longest idle.
    release: Collection[str] = attrs.field(default=(), kw_only=True)
    # Shapes to report in an `UnmetDemand` event.
    unmet: Sequence[Resources] = attrs.field(default=(), kw_only=True)


Policy = Callable[[View], Decision]
