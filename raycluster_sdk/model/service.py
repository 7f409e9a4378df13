"""Services: processes beside Ray that the plan observes, starts, stops and cleans."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import ClassVar

import attrs


class Launcher(enum.StrEnum):
    """What starts a service. Nodes store these names."""

    SYSTEMD = "systemd"
    CRON = "cron"
    ENGINE = "engine"
    # The only one that does not outlast a reboot.
    PROCESS = "process"

    @property
    def described(self) -> str:
        return {
            "systemd": "a systemd user unit",
            "cron": "a cron job",
            "engine": "started with its container",
            "process": "a detached process, until the machine goes down",
        }[self]


@attrs.frozen
class Service:
    """What a service should be. Each kind is a subclass, with the values that it is made from."""

    # That of its folder, and the one that plans show.
    name: ClassVar[str]

    @property
    def at_boot(self) -> bool:
        """Whether it gets the node's best launcher, instead of a detached process."""
        return False

    @property
    def needs_boot(self) -> bool:
        """Whether it is refused where nothing would start it after a reboot."""
        return False

    def recorded(self) -> Mapping[str, object]:
        """What records compare and plans show of it."""
        return attrs.asdict(self)


@attrs.frozen(kw_only=True)
class ServiceState:
    """A service that a node has.

    Attributes:
        running: Whether its process is there.
        launcher: What starts it.
        report: What it last wrote to the file `report` in its folder.
        seen: When it was looked at, by the node's clock.
    """

    running: bool
    launcher: Launcher = Launcher.PROCESS
    report: str = ""
    seen: float = attrs.field(default=0, eq=False)
