"""The things that a caller can want."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.config.hosts import worker_bounds, written_counts
from raycluster_sdk.config.limits import MAX_WORKERS
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.model.record import JobRun

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.resolve import Layout, LocalFiles

Images = Mapping[str, tuple[str, str]]
"""An image's name and its build's id, by node."""


@attrs.frozen
class Look:
    """Only to find the nodes, perhaps without contacting the one to `skip`."""

    skip: str | None = None


@attrs.frozen
class Converge:
    """To make the whole cluster match its config."""

    # Actions to take although nothing differs, by node as the caller named it.
    requests: tuple[tuple[str, ActionKind], ...] = ()
    # The `run_job` call that wants the cluster. Any other caller wants it to stay.
    run: JobRun | None = None
    # New workers that take the place of ones which still run for the other side.
    spare: frozenset[str] = frozenset()


@attrs.frozen
class Scale:
    """To resize one group, letting go of `release` first, and to leave the rest alone."""

    group: str
    count: int
    release: frozenset[str] = frozenset()
    # The autoscaler asks, and not the caller.
    automatic: bool = False


@attrs.frozen
class Cordon:
    """To take one worker out of service, and to change no other."""

    node: str


@attrs.frozen
class Leave:
    """To drain and stop workers on this side, so that they can run for the other."""

    nodes: frozenset[str]


@attrs.frozen
class Retire:
    """To remove this side of some nodes. One that has no other side goes whole."""

    nodes: frozenset[str]


@attrs.frozen(kw_only=True)
class Teardown:
    """To remove every node."""

    # Only if no work guards the head.
    if_idle: bool = False
    # For the last `run_job`: the jobs whose work holds nothing back.
    own_jobs: tuple[str, ...] = ()
    # Also delete what would be kept, and what was kept before.
    volumes: bool = False


@attrs.frozen(kw_only=True)
class Mend:
    """To undo drift on some nodes, which keep the image builds that they have."""

    nodes: frozenset[str]
    images: Images
    # Nodes whose mounted files are left as they are.
    keeps_files: frozenset[str]
    # The sources as they were read when this was decided. They may never hold still.
    files: LocalFiles


@attrs.frozen(kw_only=True)
class Rollback:
    """To bring some nodes back to the image builds that they ran."""

    nodes: frozenset[str]
    images: Images


Intent = Look | Converge | Scale | Cordon | Leave | Retire | Teardown | Mend | Rollback


def concerns(intent: Intent, layout: Layout, name: str) -> bool:
    """Whether the node may be changed."""
    match intent:
        case Scale(group=group):
            return layout.group_of(name) == group
        case Cordon(node=node):
            return name == node
        case Mend(nodes=nodes) | Rollback(nodes=nodes) | Leave(nodes=nodes) | Retire(nodes=nodes):
            return name in nodes
    return True


def starts_nodes(intent: Intent) -> bool:
    """Whether nodes may be set up, so that their files, images and packages matter."""
    return isinstance(intent, Converge | Scale | Mend | Rollback)


def is_background(intent: Intent) -> bool:
    """Whether a loop asks. It comes back anyway, so it waits for no lock and no machine."""
    return isinstance(intent, Mend) or (isinstance(intent, Scale) and intent.automatic)


def requesting(
    restart: Collection[str], reinit: Collection[str], replace: Collection[str]
) -> Converge:
    """The intent of `plan` and `up`."""
    requests: list[tuple[str, ActionKind]] = []
    for kind, given in (
        (ActionKind.RESTART, restart),
        (ActionKind.REINIT, reinit),
        (ActionKind.REPLACE, replace),
    ):
        requests += [(name, kind) for name in sorted(_names(kind, given))]
    return Converge(tuple(requests))


def cordoning(node: str) -> Cordon:
    """The intent of `drain`."""
    return Cordon(_name(node))


def skipping(node: str) -> Look:
    """The intent of `uncordon` and `forget`, which do not contact their node."""
    return Look(skip=_name(node))


def scaling(
    config: ClusterConfig, count: int, group: str | None, release: Collection[str] = ()
) -> Scale:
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
    return Scale(group, count, _names("release", release))


def _name(given: object) -> str:
    if not (isinstance(given, str) and given):
        raise ConfigError(f"expected one node's name from status(), not {given!r}")
    return given


def _names(argument: str, given: object) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
        raise ConfigError(f"{argument} must be a list of node names, not {given!r}")
    return frozenset(names)
