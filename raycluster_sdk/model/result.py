"""What an apply did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.plan import Plan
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
    plan: Plan
    succeeded: tuple[str, ...] = ()
    # Workers that `min_ready` let the apply do without.
    failed: Mapping[str, RayClusterError] = attrs.field(factory=dict, hash=False)
    # What still ran on nodes when they were stopped.
    interrupted: tuple[Work, ...] = ()
    timings: tuple[Timing, ...] = attrs.field(default=(), repr=False)
    seconds: float = 0

    def __str__(self) -> str:
        from raycluster_sdk.display.text import result_text

        return result_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import result_html

        return result_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
