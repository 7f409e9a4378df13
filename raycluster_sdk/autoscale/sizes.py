"""What one more worker of a group would bring."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable

from raycluster_sdk.model.ray_api import Resources
from raycluster_sdk.model.spec import Settings

_FLAGS = {
    "num-cpus": "CPU",
    "num-gpus": "GPU",
    "memory": "memory",
    "object-store-memory": "object_store_memory",
}
# Ray finds these on a machine by itself.
_DETECTED = frozenset((*_FLAGS.values(), "TPU", "NPU", "HPU", "neuron_cores"))
_DETECTED_PREFIXES = ("accelerator_type:", "TPU-")
# Every node has one of each, unlisted. Serve limits its replicas per node with them.
_IMPLICIT = "node:__internal_implicit_resource_"


class Sizes:
    """Remembers each group's largest worker, for as long as the group's settings stay."""

    def __init__(self) -> None:
        self._learnt: dict[str | None, tuple[object, Resources]] = {}

    def learn(self, settings: Settings, seen: Iterable[Resources]) -> None:
        largest = max(filter(None, (*seen, self._recall(settings))), key=_rank, default=None)
        if largest is not None:
            size = {name: n for name, n in largest.items() if not name.startswith("node:")}
            self._learnt[settings.group] = _basis(settings), size

    def of(self, settings: Settings, in_demand: Collection[str]) -> Resources:
        size = self._recall(settings)
        if size is None:
            size = {name: math.inf for name in in_demand if _may_have(settings, name)}
            size |= _declared(settings)
        return {**size, **{name: 1 for name in in_demand if name.startswith(_IMPLICIT)}}

    def _recall(self, settings: Settings) -> Resources | None:
        basis, size = self._learnt.get(settings.group, (None, None))
        return size if basis == _basis(settings) else None


def _basis(settings: Settings) -> object:
    place = settings.image, settings.run_options, settings.engine_options, settings.env
    machine = settings.sbatch, settings.machine
    return place, machine, settings.start_commands, settings.start_params, settings.resources


def _rank(size: Resources) -> tuple[float, ...]:
    return tuple(size.get(name, 0) for name in ("GPU", "CPU", "memory"))


def _declared(settings: Settings) -> dict[str, float]:
    size = {}
    for flag, name in _FLAGS.items():
        with contextlib.suppress(KeyError, ValueError):
            size[name] = float(str(settings.start_params[flag]))
    return {**size, **settings.resources}


def _may_have(settings: Settings, name: str) -> bool:
    # A user's command is never searched, so it may declare anything.
    opaque = bool(settings.start_commands) or "RAY_OVERRIDE_RESOURCES" in settings.env
    detected = name in _DETECTED or name.startswith(_DETECTED_PREFIXES)
    return detected or (opaque and not name.startswith("node:"))
