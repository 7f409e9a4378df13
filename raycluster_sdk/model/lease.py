"""What is known of machines that are obtained and given back."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import UnreachableError

TAKEN_DOWN = "it was taken down"


class SourceDownError(UnreachableError):
    """A scheduler does not answer, which says nothing of the machines that it has handed out."""


@attrs.frozen(kw_only=True)
class Lease:
    """A node's hold on a machine. `Lease()` is a node that has none, and has asked for none.

    `Machine`, which is the public form of this, describes the attributes.
    """

    id: str = ""
    pending: str = ""
    lost: str = ""
    outdated: str = ""
    expiring: str = ""
    seconds_left: float | None = None
    blocked: str = ""
    silent: str = ""
    ended: str = ""
    runs_as: str = ""
    host: str | Login | None = None
    disposable: bool = False
    released: bool = False
    is_job: bool = False
    given_back: str = ""
    saved_logs: str = ""
    release_command: str = attrs.field(default="", repr=False)
    hold_test: str = attrs.field(default="", repr=False)

    @property
    def usable(self) -> bool:
        """Whether there is a machine to run commands on."""
        return bool(self.id) and not (self.pending or self.lost)

    @property
    def shows_intent(self) -> bool:
        """Whether it alone tells that the node is meant to run, as a job that nobody gave back."""
        return bool(self.lost or self.pending or self.disposable) and not self.released


@attrs.frozen(kw_only=True)
class Forecast:
    """What would come of asking for machines now. `Forecast()` sees nothing in the way.

    Attributes:
        shortages: For each node that would get no machine because others hold them, who does.
        forceable: Whether `force=True` would get those nodes their machines.
        notes: Further lines for the plan, such as when a queue expects to start a job.
        hopeless: Whether no wait could end the shortages.
    """

    shortages: Mapping[str, str] = attrs.field(factory=dict)
    forceable: bool = False
    notes: tuple[str, ...] = ()
    hopeless: bool = False
