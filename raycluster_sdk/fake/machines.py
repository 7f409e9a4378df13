"""The fake's model of machines that are slow to come, never come, or go away."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.errors import NotRunningError
from raycluster_sdk.model.lease import TAKEN_DOWN
from raycluster_sdk.node.machine import Machine


@attrs.define
class Request:
    # The host that it was given.
    host: str
    made: float = attrs.field(factory=now)
    arrived: bool = False
    lost: str = ""
    expiring: str = ""
    given_back: bool = False
    ended: str = ""


class Queue:
    """What becomes of the requests for machines, whichever source took them."""

    def __init__(self) -> None:
        # By cluster and node.
        self.requests: dict[tuple[str, str], Request] = {}
        self.count = 0
        # By cluster and node, of which None matches any: how long the wait is, and why.
        self._waits: dict[tuple[str | None, str | None], tuple[float, str]] = {}

    def delay(self, cluster: str | None, node: str | None, seconds: float, reason: str) -> None:
        self._waits.pop((cluster, node), None)
        self._waits[cluster, node] = seconds, reason

    def find(self, cluster: str | None, node: str) -> tuple[str, Request]:
        """The one request of a node of this name, with its cluster."""
        found = [key for key in self.requests if key[1] == node and cluster in (None, key[0])]
        if len(found) != 1:
            raise NotRunningError(
                f"{len(found)} nodes called {node!r} have a machine; expected one"
            )
        return found[0][0], self.requests[found[0]]

    def made_for(self, cluster: str, *, as_jobs: bool) -> dict[str, Machine]:
        """The machines of a source that makes a new one for each request."""
        requests = {node: each for (owner, node), each in self.requests.items() if owner == cluster}

        async def set_down(down: bool) -> None:
            for each in requests.values():
                each.ended = TAKEN_DOWN * down

        return {
            node: Machine(
                id=request.host.replace("-", " "),
                host=request.host,
                is_job=as_jobs,
                release_command="scancel" * as_jobs,
                released=request.given_back,
                given_back=request.lost * request.given_back,
                saved_logs=f"/saved/{request.host}" * request.given_back,
                ended=request.ended,
                set_down=set_down,
            )
            for node, request in requests.items()
        }

    def with_fates(self, cluster: str, machines: Mapping[str, Machine]) -> dict[str, Machine]:
        found = dict(machines)
        for name, machine in machines.items():
            if request := self.requests.get((cluster, name)):
                seconds, reason = self._wait(cluster, name)
                request.arrived |= now() >= request.made + seconds
                found[name] = attrs.evolve(
                    machine,
                    pending="" if request.arrived or request.lost else reason,
                    lost=machine.lost or request.lost,
                    expiring=request.expiring or machine.expiring,
                )
        return found

    def _wait(self, cluster: str, node: str) -> tuple[float, str]:
        matching = (
            wait
            for (of_cluster, of_node), wait in reversed(self._waits.items())
            if of_cluster in (None, cluster) and of_node in (None, node)
        )
        return next(matching, (-math.inf, ""))
