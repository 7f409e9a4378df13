"""The side of a node that an upload or a download is for: its container, or its host."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raycluster_sdk.errors import ConfigError, NotRunningError
from raycluster_sdk.model.requests import Where

if TYPE_CHECKING:
    from raycluster_sdk.model.state import Node


def check_where(where: object) -> None:
    if where not in ("auto", "host", "container"):
        raise ConfigError(f"where must be auto, host or container, not {where!r}")


def check_place(node: Node, where: Where) -> None:
    check_where(where)
    state = node.state
    if where == "container" and not state.container_runs:
        lack = "has no running container"
        if not (state.container or node.spec.settings.image):
            lack = "has no image, so it runs in no container"
        remedy = '; where="host" reaches its host' if node.has_host else ""
        raise NotRunningError(f"{node.name} {lack}{remedy}")
    if where == "host" and not node.has_host and (state.container or node.spec.settings.image):
        raise NotRunningError(f"{node.name} is a container of the docker provider, with no host")
