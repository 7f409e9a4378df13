"""The plan: what an apply will do, in what order, and why."""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.handover import HandoverStatus
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.plan_texts import fold, unfold
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.steps import Step

FORMAT_VERSION = 2
# Every saved plan has these. Keys that were added later may be missing.
_REQUIRED_KEYS = (
    *("cluster", "actions", "stages", "loses_state", "at_risk", "killed_jobs", "conflicts"),
    *("unreachable", "idle", "basis"),
)


class ActionKind(enum.StrEnum):
    """What is done to a node, from the mildest to the strongest.

    Attributes:
        HOOK: Run hooks; Ray keeps running.
        SYNC: Copy mounted files; Ray keeps running.
        SERVICE: Start, change or remove a process beside Ray, such as the supervisor; Ray keeps
            running.
        DEPLOY: Change Serve's applications or its front door; Ray keeps running.
        RESTART: Stop and start Ray.
        REINIT: Stop Ray, copy files, run the setup commands and start Ray.
        REPLACE: The same, in a new container or on a new machine.
        CREATE: Set up a new node.
        REMOVE: Stop Ray and clean the node.
        STOP: Drain a cordoned worker and stop Ray. The node stays set up.
    """

    HOOK = "hook"
    SYNC = "sync"
    SERVICE = "service"
    DEPLOY = "deploy"
    RESTART = "restart"
    REINIT = "reinit"
    REPLACE = "replace"
    CREATE = "create"
    REMOVE = "remove"
    STOP = "stop"


@attrs.frozen
class Change:
    """One reason for an action. Its texts are for people, and have secrets hidden.

    A reason that is no difference, such as `asked for`, has only a `field`.

    Attributes:
        field: The setting or the fact that differs.
        before: How it is; None if it is not there.
        after: How it should be; None if it should not be there.
    """

    field: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        if self.before is None and self.after is None:
            return self.field
        return f"{self.field}: {self.before or '(none)'} -> {self.after or '(none)'}"


@attrs.frozen
class Action:
    """What a plan does to one node.

    Attributes:
        kind: The strongest action that any of its reasons needs.
        node: The node's name.
        reasons: Every difference that was found.
        steps: The steps to take, in order.
        ports: The ports that Ray will start with, by purpose. Empty if it does not start, or
            if the node has no machine yet.
        resume: Steps that go on where they stopped, with the number of commands to skip.
        deferred: Steps that are due, but wait for the end of a handover.
        volumes_kept_by: For a removal that leaves the volumes, the node that keeps them: this
            one, or the new name of its host.
    """

    kind: ActionKind
    node: str
    reasons: tuple[Change, ...] = ()
    steps: tuple[Step, ...] = attrs.field(default=(), kw_only=True)
    ports: Mapping[str, int] = attrs.field(factory=dict, kw_only=True, hash=False, repr=False)
    resume: tuple[tuple[Step, int], ...] = attrs.field(default=(), kw_only=True, repr=False)
    deferred: tuple[Step, ...] = attrs.field(default=(), kw_only=True, repr=False)
    volumes_kept_by: str | None = attrs.field(default=None, kw_only=True, repr=False)


class Phase(enum.StrEnum):
    """The parts of an apply, in order."""

    # Nothing stops, and the plan can still be refused afterwards.
    PREPARE = "prepare"
    # A changed setup is proven while the head still runs.
    TRIAL = "trial"
    CHANGE = "change"
    # Only once Ray lists the wanted nodes.
    READY = "ready"


class Gate(enum.StrEnum):
    """What must hold before an apply goes on. No consent waives one."""

    # The nodes that will start have Ray, their ports, and a way to each other.
    HOSTS = "hosts"
    # The front door can be installed.
    DOOR = "door"
    # All nodes will run the same Ray and Python.
    VERSIONS = "versions"
    # No work is in the way that the caller has not given up.
    WORK = "work"
    # Serve has no replica still loading, as after a rollout that was cut short.
    REPLICAS = "replicas"
    # Ray lists the wanted nodes, also those that the apply did not start.
    JOINED = "joined"


class Health(enum.StrEnum):
    """What a stage waits for at its end. `hooks.health_check` must pass too."""

    # Serve has no replica that is still loading. The cluster has shrunk, so some may not fit.
    SETTLED = "settled"
    # Besides, each deployment runs as many replicas as before the stage.
    RESTORED = "restored"


# The name of a batch that exceeds `batch_size`, so as to interrupt a placement group only once.
WHOLE_GROUP = "placement group"


@attrs.frozen
class Stage:
    """Nodes that take their next steps together, or a gate.

    Attributes:
        name: A label for people.
        nodes: The nodes.
        until: The last step to take; by default, all but `serve` and `on_ready`.
        phase: The part of the apply that the stage belongs to.
        rolling: Whether it changes running workers. Losing one of them then halts the rollout,
            since the change may be the cause.
        health: What to wait for before the next stage, if anything.
        gate: What is checked, in a stage that has no nodes.
    """

    name: str
    nodes: tuple[str, ...]
    until: Step | None = None
    phase: Phase = attrs.field(default=Phase.CHANGE, kw_only=True, repr=False)
    rolling: bool = attrs.field(default=False, kw_only=True, repr=False)
    health: Health | None = attrs.field(default=None, kw_only=True, repr=False)
    gate: Gate | None = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen
class Deletion:
    """Stored data that an apply deletes.

    Attributes:
        node: The node that holds it.
        kind: `files` that a mount put there or, with `down(volumes=True)`, a container's `volume`
            or files that were `kept`. Plans that 0.1 saved also have files to be `overwritten`.
        target: The mount's target, or the folder of kept files.
        detail: How much it is: a count of files with the first few names, or a size.
    """

    node: str
    kind: Literal["files", "volume", "kept", "overwritten"]
    target: str
    detail: str

    @property
    def what(self) -> str:
        """Its kind in words."""
        words = {"files": "mounted files", "volume": "the volume", "kept": "kept files"}
        return words.get(self.kind, "the node's own files")

    def __str__(self) -> str:
        return f"{self.what} at {self.target} on {self.node} ({self.detail})"


@attrs.frozen
class Conflict:
    """Something of someone else's that is in a node's way.

    Attributes:
        node: The node that is blocked.
        message: What is in the way.
        forceable: Whether `force=True` goes ahead.
    """

    node: str
    message: str
    forceable: bool


class Origin:
    """Holds a plan's config, with its secrets, where no copy of the plan takes it along."""

    def __init__(self, config: ClusterConfig | None = None) -> None:
        self.config = config

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, ()


@attrs.frozen(kw_only=True)
class Plan:
    """What an apply will do, and what it will end or delete. False when there is nothing to do.

    Print it, or show it in a notebook. It holds no secret.

    Attributes:
        cluster: The cluster's name.
        actions: One action for each node that changes.
        stages: The order in which nodes take their steps.
        loses_state: Whether Ray's state ends, and with it all jobs, actors and objects.
        at_risk: The jobs, Serve applications, actors and objects on nodes that stop.
        killed_jobs: The jobs, drivers, Serve applications and detached actors that the head's
            restart ends. With any, applying needs `force`.
        conflicts: What belongs to someone else and is in the way.
        unreachable: The nodes whose state is unknown, each with the reason.
        idle: Listed hosts that the worker counts leave unused.
        basis: Salted digests of what the plan saw, to tell later whether it still holds. Only a
            plan from `plan()` has them.
        deletions: The files and volumes that are deleted.
        kept: What is kept, since it may be the only copy. The result has the places and sizes.
        work_unknown: Why `at_risk` may be incomplete, if nodes stop and Ray could not be asked.
        requests: The nodes that `restart`, `reinit` and `replace` named, each with its action.
        left_behind: Removed nodes that keep Python environments, each with their folder.
        notes: What else is worth knowing, such as other clusters on the same hosts.
        handover: The handover that the plan begins or goes on with, if any.
        origin: Holds the config; see `config`.
    """

    cluster: str
    actions: tuple[Action, ...] = ()
    stages: tuple[Stage, ...] = ()
    loses_state: bool = False
    at_risk: tuple[Work, ...] = ()
    killed_jobs: tuple[Work, ...] = ()
    conflicts: tuple[Conflict, ...] = ()
    unreachable: tuple[tuple[str, str], ...] = ()
    idle: tuple[str, ...] = ()
    basis: Mapping[str, str] = attrs.field(factory=dict, eq=False, repr=False)
    deletions: tuple[Deletion, ...] = ()
    kept: tuple[Kept, ...] = ()
    work_unknown: str = ""
    requests: tuple[tuple[str, ActionKind], ...] = attrs.field(default=(), repr=False)
    left_behind: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    handover: HandoverStatus | None = None
    _origin: Origin = attrs.field(factory=Origin, eq=False, repr=False)

    @property
    def config(self) -> ClusterConfig | None:
        """The config that the plan was made for; None once it has been saved or pickled."""
        return self._origin.config

    def __bool__(self) -> bool:
        return bool(self.actions or self.handover)

    def __str__(self) -> str:
        from raycluster_sdk.display.text import plan_text

        return plan_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import plan_html

        return plan_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def to_json(self) -> str:
        """Save the plan, to be reviewed and applied later.

        Returns:
            JSON with a `format_version`, and without the config. A long text that several nodes
            share is stored once.
        """
        body = attrs.asdict(self, filter=attrs.filters.exclude(Origin))
        fold(body)
        return json.dumps({"format_version": FORMAT_VERSION, **body}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Load a saved plan.

        Args:
            text: What `to_json` returned, in this release or an earlier one.

        Returns:
            The plan. Apply it through a `Cluster` with the config that it was made for.

        Raises:
            FormatError: The text is not a saved plan, or comes from a later release.
        """
        # cattrs is slow to import.
        from raycluster_sdk.model.stored import structure

        what = "a saved plan"
        try:
            body = json.loads(text)
            version = body["format_version"]
            if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
                raise FormatError(
                    f"the plan has format {version!r:.40}, and this release reads formats 1 to"
                    f" {FORMAT_VERSION}; upgrade raycluster_sdk, or plan again"
                )
            if version > 1:
                what += f" of format {version}"
                unfold(body)
            return structure(body | {key: body[key] for key in _REQUIRED_KEYS}, cls)
        except KeyError as error:
            raise FormatError(f"this is not {what}: it lacks {error}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"this is not {what}: {error}") from None
