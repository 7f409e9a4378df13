"""The side of a node that an upload or a download is for: its container, or its host."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.errors import ConfigError, NotRunningError
from raycluster_sdk.model.requests import Where

if TYPE_CHECKING:
    from raycluster_sdk.model.state import Node


def check_where(where: object) -> None:
    if where not in ("auto", "host", "container"):
        raise ConfigError(f"where must be auto, host or container, not {where!r}")


def place(node: Node, where: Where) -> Node:
    """Providers copy to where Ray runs, so they get a host as a node without a container."""
    check_where(where)
    spec, state = node.spec, node.state
    inside = bool(state.container and state.container.running)
    if where == "container" and not inside:
        lack = "has no running container"
        if not (state.container or spec.settings.image):
            lack = "has no image, so it runs in no container"
        remedy = '; where="host" reaches its host' if state.home else ""
        raise NotRunningError(f"{node.name} {lack}{remedy}")
    if where != "host" or not (state.container or spec.settings.image):
        return node
    home = state.host_home if inside else state.home
    if not home:
        raise NotRunningError(f"{node.name} is a container of the docker provider, with no host")
    bare = attrs.evolve(spec, settings=attrs.evolve(spec.settings, image=None))
    host = attrs.evolve(state, container=None, home=home, owner=None)
    return attrs.evolve(node, spec=bare, state=host)
