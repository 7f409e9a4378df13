"""The move of a cluster from one head to the next: its stored record, and how it is shown."""

from __future__ import annotations

import enum

import attrs

FORMAT_VERSION = 1


class HandoverPhase(enum.StrEnum):
    """How far a handover has come.

    Attributes:
        PLANNED: It has not begun.
        STARTING: The new head is being started. The old one still takes all jobs and requests.
        MOVING: The new head takes the jobs, and gets the workers once the old work has ended.
        RETURNING: It is being undone. The old head takes the jobs, and gets its workers back.
    """

    PLANNED = "planned"
    STARTING = "starting"
    MOVING = "moving"
    RETURNING = "returning"


@attrs.frozen
class Handover:
    """In the rosters of both sides while one is under way. That of the live side counts."""

    phase: HandoverPhase
    format_version: int = attrs.field(
        default=FORMAT_VERSION, validator=attrs.validators.le(FORMAT_VERSION)
    )


@attrs.frozen(kw_only=True)
class HandoverSide:
    """One of the two clusters of a handover.

    Attributes:
        running: Whether its head runs.
        workers: The workers that run for it.
        image: The image of its head's container.
        ray_version: The version of Ray that its head started with.
        traffic: Its share of the front door's new requests, in percent; None without a door.
    """

    running: bool = False
    workers: tuple[str, ...] = ()
    image: str | None = None
    ray_version: str | None = None
    traffic: int | None = None


@attrs.frozen(kw_only=True)
class HandoverStatus:
    """A handover, as plans and statuses show it.

    Attributes:
        phase: How far it has come.
        old: The cluster that ran before it.
        new: The cluster that it starts.
        waiting_for: The work and the open requests that keep a side from ending.
    """

    phase: HandoverPhase
    old: HandoverSide
    new: HandoverSide
    waiting_for: tuple[str, ...] = ()
