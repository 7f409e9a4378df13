"""The answers to the questions that checks put to a node."""

from __future__ import annotations

import re
from typing import Literal

import attrs

from raycluster_sdk.model.record import Record

Target = tuple[str, int]
# Two outcomes of dialling a target. Any other is the system's own error text.
OPEN, SILENT = "open", "silent"


@attrs.frozen(kw_only=True)
class HostFacts:
    """A node's tools, room and limits. Sizes are in bytes, and None is what could not be read."""

    missing_tools: tuple[str, ...] = ()
    free_in_home: int | None = None
    free_in_temp: int | None = None
    free_shm: int | None = None
    free_memory: int | None = None
    # The hard limit; infinite if there is none.
    open_files: float | None = None
    # Those that the kernel hands out.
    kernel_ports: range | None = None
    cpus: int = 0
    # The model of each NVIDIA GPU, or why they could not be listed.
    gpus: tuple[str, ...] = ()
    gpu_error: str = ""
    # Its clock, in whole seconds.
    time: int | None = None


@attrs.frozen(kw_only=True)
class RayInstall:
    """What the generated start command would find."""

    found: bool = True
    # Where it was looked for in vain.
    path: str = ""
    # The modules of `ray[default]` that are missing.
    lacks: tuple[str, ...] = ()
    # None if a shim hides it.
    version: str | None = None


@attrs.frozen
class StorageFault:
    """Why a node cannot use the shared folder."""

    # It does not see what another node wrote, or it cannot write.
    kind: Literal["unseen", "unwritable"]
    # How long it waited, or the system's error.
    detail: str


def release_of(ray: str) -> tuple[int, ...]:
    """The major and the minor number of a version of Ray."""
    return tuple(int(number) for number in re.findall(r"\d+", ray)[:2])


def takes_token(ray: str) -> bool:
    return release_of(ray) >= (2, 52)


@attrs.frozen
class StoredRecord:
    """A record of any cluster, with the names of the two folders that it lies in."""

    cluster_folder: str
    node_folder: str
    record: Record
