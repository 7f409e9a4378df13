"""What a policy is shown, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from raycluster_sdk.model.ray_api import Resources


@attrs.frozen(kw_only=True)
class NodeView:
    """A node that Ray lists.

    Attributes:
        name: The node's name, or Ray's id for one that is not ours.
        group: Its worker group. None for the head, and for any node that cannot be released.
        resources: Its total resources.
        used: How much of them is in use.
        idle_s: For how long it has had no task, actor, bundle or object; None while it has one.
    """

    name: str
    group: str | None = None
    resources: Resources = attrs.field(factory=dict)
    used: Resources = attrs.field(factory=dict)
    idle_s: float | None = None


@attrs.frozen(kw_only=True)
class GroupView:
    """A group of workers. Its bounds leave out cordoned hosts, and those that have just failed.

    Attributes:
        running: The workers that Ray lists.
        min_workers: The fewest that it may have now.
        max_workers: The most that it may have now.
        resources: What one more worker would bring. An amount that only starting one can tell is
            infinite.
    """

    running: int = 0
    min_workers: int = 0
    max_workers: int
    resources: Resources = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class View:
    """The cluster as of Ray's latest report.

    Attributes:
        nodes: The nodes that Ray lists.
        groups: The worker groups, by name.
        pending: What each waiting task or actor needs.
        placement_groups: The strategy, such as `STRICT_SPREAD`, and bundles of each that waits.
        requested: The bundles of `request_resources`: a size to keep, whether it is used or not.
        idle_timeout_s: The config's `idle_timeout_minutes`, in seconds.
        upscaling_speed: The config's key of that name.
    """

    nodes: Sequence[NodeView] = ()
    groups: Mapping[str, GroupView] = attrs.field(factory=dict)
    pending: Sequence[Resources] = ()
    placement_groups: Sequence[tuple[str, Sequence[Resources]]] = ()
    requested: Sequence[Resources] = ()
    idle_timeout_s: float = 300
    upscaling_speed: float = 1


@attrs.frozen
class Decision:
    """What a policy wants done.

    Attributes:
        counts: The number of workers for each group; one that is left out stays as it is.
        release: The workers to give up first where a count falls. After them go the longest idle.
        unmet: The shapes to report in an `UnmetDemand` event.
    """

    counts: Mapping[str, int] = attrs.field(factory=dict)
    release: Collection[str] = attrs.field(default=(), kw_only=True)
    unmet: Sequence[Resources] = attrs.field(default=(), kw_only=True)


Policy = Callable[[View], Decision]
"""A function that chooses the groups' sizes. It should do no I/O."""
