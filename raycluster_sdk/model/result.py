"""What an apply did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.plan import Deletion, Plan
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.steps import Step


@attrs.frozen
class Timing:
    """When a step ran, in seconds from the start of the apply."""

    node: str
    step: Step
    start: float
    end: float


@attrs.frozen(kw_only=True)
class ApplyResult:
    """What an apply or a teardown did. Print it, or show it in a notebook for a timeline.

    Attributes:
        plan: The plan that was carried out.
        succeeded: The nodes whose actions were completed.
        failed: The workers that `update.min_ready` let the apply do without, with their errors.
        interrupted: The jobs, actors, tasks and objects that were ended.
        timings: When each step ran.
        seconds: How long it all took.
        deleted: The files and volumes that were deleted.
        kept: The files that were set aside, and the volumes that outlast their nodes.
        drain_timeouts: The nodes that were stopped because their drain ran out of time.
    """

    plan: Plan
    succeeded: tuple[str, ...] = ()
    failed: Mapping[str, RayClusterError] = attrs.field(factory=dict, hash=False)
    interrupted: tuple[Work, ...] = ()
    timings: tuple[Timing, ...] = attrs.field(default=(), repr=False)
    seconds: float = 0
    deleted: tuple[Deletion, ...] = ()
    kept: tuple[Kept, ...] = ()
    drain_timeouts: tuple[str, ...] = ()

    def __str__(self) -> str:
        from raycluster_sdk.display.text import result_text

        return result_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import result_html

        return result_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
