"""Telling a provider which nodes still need files or an image, so that they can share them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from raycluster_sdk.model.requests import Peers
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.execute.ports import PortChooser

SHARED_STEPS = (Step.PULL, Step.FILES)


class PeerGroups:
    """One group for each of `SHARED_STEPS`. It lasts over all stages of an apply."""

    def __init__(self, diff: Diff, ports: PortChooser) -> None:
        specs, actions = diff.snapshot.specs, diff.plan.actions
        self._ports = ports
        self._starting = {each.node for each in actions if Step.START in each.steps}
        self._waiting = {
            step: {each.node: specs[each.node] for each in actions if step in each.steps}
            for step in SHARED_STEPS
        }
        self._shared: dict[Step, dict[object, object]] = {step: {} for step in SHARED_STEPS}
        self._cleanup = {step: contextlib.AsyncExitStack() for step in SHARED_STEPS}

    @contextlib.asynccontextmanager
    async def taking(self, name: str, step: Step) -> AsyncIterator[Peers]:
        waiting, cleanup = self._waiting[step], self._cleanup[step]
        try:
            yield Peers(
                waiting=waiting,
                ports=lambda: self._ports.spare(name, starts=name in self._starting),
                shared=self._shared[step],
                cleanup=cleanup,
            )
        finally:
            waiting.pop(name, None)
        if not waiting:
            await cleanup.aclose()

    async def aclose(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for each in self._cleanup.values():
                stack.push_async_exit(each)
