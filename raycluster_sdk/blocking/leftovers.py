"""The clusters that nobody closed: when they are dropped, at exit, and in a forked child."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
import weakref

from raycluster_sdk.background import background
from raycluster_sdk.cluster.cluster import Cluster

_AT_EXIT_S = 3
_watched: set[Cluster] = set()
# The owners whose forwards Ray Client uses. They are needed even if the program drops them.
serving_ray: set[object] = set()


def close_after(owner: object, cluster: Cluster) -> None:
    """Close `cluster` when `owner` is collected, or else when the program ends."""
    _watched.add(cluster)
    weakref.finalize(owner, _close_soon, cluster).atexit = False


def _close_soon(cluster: Cluster) -> None:
    _watched.discard(cluster)
    if (loop := background.loop) is not None:
        loop.tell(lambda: loop.spawn(cluster.close()))


# Registered on import, so that it runs after the handlers of those who import us.
@atexit.register
def _close_all() -> None:
    closed = threading.Event()

    async def close() -> None:
        await asyncio.gather(*(each.close() for each in _watched.copy()), return_exceptions=True)
        closed.set()

    if (loop := background.loop) is not None:
        loop.tell(lambda: loop.spawn(close()))
        closed.wait(_AT_EXIT_S)


def _start_afresh() -> None:
    """Providers drop the parent's connections here, whose finalizers would call them unclosed."""
    if (loop := background.parents_loop) is not None:
        loop.inherited += [dict(getattr(each.provider, "__dict__", {})) for each in _watched]


if os.name == "posix":
    os.register_at_fork(after_in_child=_start_afresh)
