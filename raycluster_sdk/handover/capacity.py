"""How much of Serve's applications fits on some nodes, and which workers can move next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from raycluster_sdk.model.ray_api import Resources
from raycluster_sdk.model.serve import Application, Deployment

# Sums of fractions are not exact.
_SLACK = 1e-6


def deployments_of(applications: Iterable[Application]) -> list[Deployment]:
    return [each for application in applications for each in application.deployments]


def replicas_at(deployment: Deployment, percent: float) -> int:
    """Serve rounds half up, and only a capacity of 0 leaves a deployment without a replica."""
    if not (percent and deployment.full):
        return 0
    return max(1, int(deployment.full * percent / 100 + 0.5))


def highest_capacity(
    deployments: Sequence[Deployment], rooms: Iterable[Resources], ceiling: float = 100
) -> float:
    """The highest `target_capacity` at which all replicas have room; 0 if one of each has none."""
    rooms, tried = list(rooms), None
    for percent in (ceiling, *range(int(ceiling), 0, -1)):
        counts = [replicas_at(each, percent) for each in deployments]
        if counts != tried and _fit(deployments, counts, rooms):
            return percent
        tried = counts
    return 0


def next_batch(
    workers: Sequence[str], rooms: Mapping[str, Resources], needed: Sequence[Deployment], size: int
) -> list[str]:
    """Up to `size` workers without which one replica of each `needed` deployment still has room."""
    batch: list[str] = []
    for name in workers:
        left = (room for other, room in rooms.items() if other != name and other not in batch)
        if len(batch) < size and highest_capacity(needed, left, 1):
            batch.append(name)
    return batch


def fits_twice(
    deployments: Sequence[Deployment],
    head: str,
    rooms: Mapping[str, Resources],
    spare: Iterable[Resources],
) -> bool:
    """Whether the new side can serve before the old one has to stop serving."""
    old, new = dict(rooms), [without_gpus(rooms.get(head, {})), *spare]
    while not highest_capacity(deployments, new, 1):
        if not (batch := next_batch([x for x in old if x != head], old, deployments, 1)):
            return False
        new.append(old.pop(batch[0]))
    return True


def without_gpus(room: Resources) -> Resources:
    """Those of a new head are reserved for as long as the old head runs."""
    return {name: amount for name, amount in room.items() if name != "GPU"}


def _fit(
    deployments: Sequence[Deployment], counts: Sequence[int], rooms: Sequence[Resources]
) -> bool:
    """First fit, the largest replicas first. A placement group may span the nodes."""
    free = [dict(room) for room in rooms]
    ranked = sorted(
        zip(deployments, counts, strict=True),
        key=lambda pair: (
            pair[0].bundled,
            -pair[0].resources.get("GPU", 0),
            -len(pair[0].resources),
        ),
    )
    for deployment, count in ranked:
        if deployment.bundled:
            free = [{name: sum(x.get(name, 0) for x in free) for room in free for name in room}]
        needs = deployment.resources.items()
        for room in free:
            fitting = min([count, *(int(room.get(x, 0) / n + _SLACK) for x, n in needs)])
            room.update({name: room.get(name, 0) - fitting * amount for name, amount in needs})
            count -= fitting
        if count:
            return False
    return True
