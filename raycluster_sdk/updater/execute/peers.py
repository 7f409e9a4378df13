"""Which nodes still need files or an image, so that they can share them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from raycluster_sdk.concurrency import gather
from raycluster_sdk.files.courier import Peers
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.ports import PortChooser


class PeerGroups:
    """One group for the pull and one for the files. Each lasts over all stages of an apply."""

    def __init__(self, diff: Diff, ports: PortChooser) -> None:
        specs, actions = diff.snapshot.specs, diff.plan.actions
        starting = {each.node for each in actions if Step.START in each.steps}
        self._groups = {
            step: Peers(
                {each.node: specs[each.node] for each in actions if step in each.steps},
                lambda name: ports.spare(name, starts=name in starting),
            )
            for step in (Step.PULL, Step.FILES)
        }

    @contextlib.asynccontextmanager
    async def taking(self, name: str, step: Step) -> AsyncIterator[Peers]:
        peers = self._groups[step]
        try:
            yield peers
        finally:
            peers.waiting.pop(name, None)
        if not peers.waiting:
            await peers.close()

    async def aclose(self) -> None:
        await gather(*(each.close() for each in self._groups.values()))
