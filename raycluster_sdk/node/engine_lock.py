"""A cluster's lock on an engine, as a lease that needs no image and no process.

Creating a volume is atomic, and for a taken name the engine answers with the existing one's labels.
So the lease is a numbered volume: its holder renews it by making the next number, and another
caller may make that number once the newest one is old.
"""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import secrets
from collections.abc import Callable
from typing import Any

from raycluster_sdk.errors import ClusterBusyError, RayClusterError
from raycluster_sdk.model.names import digest
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.objects import (
    create_volume,
    delete_volume,
    engine_info,
    list_volumes,
)

_RENEW_S = 3
_EXPIRY_S = 15
_OF, _NUMBER, _HOLDER, _CLAIM = (f"raycluster.lock.{each}" for each in ("of", "n", "by", "claim"))


async def hold_engine_lock(
    engine: Engine, cluster: str, holder: str, acquired: Callable[[], None]
) -> None:
    """Take the lease, call `acquired`, and renew it until cancelled. Return if it is lost."""
    ours = {_OF: cluster, _HOLDER: holder, _CLAIM: secrets.token_hex(8)}

    async def leases() -> list[Any]:
        found = await list_volumes(engine, {_OF: cluster})
        return sorted(found, key=lambda volume: int(volume["Labels"][_NUMBER]))

    async def claim(number: int, known: set[str]) -> Any:
        """Make this number, and return a rival's lease if one has appeared."""
        name = f"raycluster-lock-{digest(cluster, 12)}-{number}"
        await create_volume(engine, name, {**ours, _NUMBER: str(number)}, timeout=_RENEW_S * 3)
        present = await leases()
        for volume in present:
            labels = volume["Labels"]
            if labels[_CLAIM] != ours[_CLAIM] and labels[_CLAIM] + volume["Name"] not in known:
                return volume
        for volume in present[:-1]:
            await delete_volume(engine, volume["Name"])
        return None

    found = await leases()
    if found and await _age(engine, found[-1]) < _EXPIRY_S:
        raise ClusterBusyError(cluster, found[-1]["Labels"][_HOLDER])
    number = int(found[-1]["Labels"][_NUMBER]) + 1 if found else 0
    try:
        expired = {volume["Labels"][_CLAIM] + volume["Name"] for volume in found}
        if rival := await claim(number, expired):
            raise ClusterBusyError(cluster, rival["Labels"][_HOLDER])
        acquired()
        while True:
            await asyncio.sleep(_RENEW_S)
            number += 1
            still_ours = any(each["Labels"][_CLAIM] == ours[_CLAIM] for each in await leases())
            if not still_ours or await claim(number, set()):
                return
    finally:
        with contextlib.suppress(RayClusterError, TimeoutError):
            async with asyncio.timeout(_EXPIRY_S):
                for volume in await list_volumes(engine, {_CLAIM: ours[_CLAIM]}):
                    await delete_volume(engine, volume["Name"])


async def _age(engine: Engine, volume: Any) -> float:
    """Seconds since the volume was made, by the engine's own clock."""
    now = (await engine_info(engine))["SystemTime"]
    parse = datetime.datetime.fromisoformat
    return (parse(now) - parse(volume["CreatedAt"])).total_seconds()
