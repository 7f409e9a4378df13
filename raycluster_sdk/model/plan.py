"""The plan: what an apply will do, in what order, and why."""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.steps import Step

FORMAT_VERSION = 1


class ActionKind(enum.StrEnum):
    """From the mildest to the strongest."""

    HOOK = "hook"
    SYNC = "sync"
    RESTART = "restart"
    REINIT = "reinit"
    REPLACE = "replace"
    CREATE = "create"
    REMOVE = "remove"


@attrs.frozen
class Change:
    """One reason: how something is, and how it should be. None means that it is not there."""

    field: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.field}: {self.before or '(none)'} -> {self.after or '(none)'}"


@attrs.frozen
class Action:
    kind: ActionKind
    node: str
    reasons: tuple[Change, ...] = ()
    steps: tuple[Step, ...] = attrs.field(default=(), kw_only=True)
    # Steps that go on where they stopped, with the number of their commands that need no rerun.
    resume: tuple[tuple[Step, int], ...] = attrs.field(default=(), kw_only=True, repr=False)


@attrs.frozen
class Stage:
    """Nodes that take their next steps together: through `until`, or all but `on_ready`."""

    name: str
    nodes: tuple[str, ...]
    until: Step | None = None


@attrs.frozen
class Deletion:
    """Stored data that an apply deletes or overwrites.

    Attributes:
        node: The node that holds it.
        kind: `files` that a mount put there, the host's own files that are `overwritten`, or a
            container's `volume`.
        target: The mount's target.
        detail: How much it is: a count of files with the first few names, or a size.
    """

    node: str
    kind: Literal["files", "overwritten", "volume"]
    target: str
    detail: str


@attrs.frozen
class Conflict:
    """Something of someone else's that is in a node's way."""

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
    """False when there is nothing to do."""

    cluster: str
    actions: tuple[Action, ...] = ()
    stages: tuple[Stage, ...] = ()
    # Ray's state ends: all jobs, actors and objects.
    loses_state: bool = False
    # Jobs and actors on nodes that stop, and the jobs among them that the head's restart kills.
    at_risk: tuple[Work, ...] = ()
    killed_jobs: tuple[Work, ...] = ()
    conflicts: tuple[Conflict, ...] = ()
    # Nodes whose state is unknown, each with the reason.
    unreachable: tuple[tuple[str, str], ...] = ()
    # Listed hosts that the worker counts leave unused.
    idle: tuple[str, ...] = ()
    # Digests of what the plan saw, to tell later whether it still holds.
    basis: Mapping[str, str] = attrs.field(factory=dict, hash=False, repr=False)
    _origin: Origin = attrs.field(factory=Origin, eq=False, repr=False)

    @property
    def config(self) -> ClusterConfig | None:
        """What the plan was made for; None once it has been saved or pickled."""
        return self._origin.config

    def __bool__(self) -> bool:
        return bool(self.actions)

    def __str__(self) -> str:
        from raycluster_sdk.display.text import plan_text

        return plan_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import plan_html

        return plan_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def to_json(self) -> str:
        body = attrs.asdict(self, filter=attrs.filters.exclude(Origin))
        return json.dumps({"format_version": FORMAT_VERSION, **body}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            body = json.loads(text)
            version = body["format_version"]
            if version != FORMAT_VERSION:
                raise FormatError(
                    f"the plan has format {version!r}, and this release reads format"
                    f" {FORMAT_VERSION}; upgrade raycluster_sdk, or plan again"
                )
            return cls(
                cluster=body["cluster"],
                actions=tuple(map(_action, body["actions"])),
                stages=tuple(
                    Stage(each["name"], tuple(each["nodes"]), each["until"] and Step(each["until"]))
                    for each in body["stages"]
                ),
                loses_state=body["loses_state"],
                at_risk=tuple(Work(**each) for each in body["at_risk"]),
                killed_jobs=tuple(Work(**each) for each in body["killed_jobs"]),
                conflicts=tuple(Conflict(**each) for each in body["conflicts"]),
                unreachable=tuple((node, why) for node, why in body["unreachable"]),
                idle=tuple(body["idle"]),
                basis=dict(body["basis"]),
            )
        except KeyError as error:
            raise FormatError(f"this is not a saved plan: it lacks {error}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"this is not a saved plan: {error}") from None


def _action(body: dict[str, Any]) -> Action:
    return Action(
        ActionKind(body["kind"]),
        body["node"],
        tuple(Change(**each) for each in body["reasons"]),
        steps=tuple(map(Step, body["steps"])),
        resume=tuple((Step(step), count) for step, count in body["resume"]),
    )
