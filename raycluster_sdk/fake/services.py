"""Services on the nodes of the fake."""

from __future__ import annotations

from raycluster_sdk.model.service import Launcher, Service, ServiceState


class FakeService:
    """One that only runs. A kind that does something is a subclass."""

    def __init__(self, service: Service, launcher: Launcher) -> None:
        self.service, self.launcher = service, launcher
        self.is_running = True

    def state(self) -> ServiceState:
        return ServiceState(running=self.is_running, launcher=self.launcher)

    def resume(self) -> None:
        """Go on with any timer, on the loop that runs now."""

    def hold_back(self) -> None:
        """Ray is about to be stopped on purpose."""

    def reboot(self) -> None:
        self.is_running &= self.launcher is not Launcher.PROCESS
