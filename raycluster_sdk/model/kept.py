"""What is kept because it may be the only copy."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Literal

import attrs

from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.names import compact_json
from raycluster_sdk.model.record import Member
from raycluster_sdk.model.volume import Volume

FORMAT_VERSION = 1


@attrs.frozen
class Kept:
    """Files that we did not put on a node, and that a change would otherwise have destroyed.

    They stay until you delete them, or call `down(volumes=True)`.

    Attributes:
        node: The node that had them.
        kind: `files` that were set aside, or a container's whole `volume`.
        target: The mount's target, `~/ray_results` or `working_dir`.
        location: Where they now lie: a folder on the node, or the name of a volume on its engine.
            It is empty in a plan.
        size: Their size in bytes; None in a plan, and where it could not be measured.
        detail: How many files there are, with the first few names.
        machine: The machine that the node had, where that is not named by the node, as in a pool.
            It is empty in a plan.
    """

    node: str
    kind: Literal["files", "volume"]
    target: str
    location: str = ""
    size: int | None = None
    detail: str = ""
    machine: str = ""

    def __str__(self) -> str:
        if not self.location:
            return f"files from {self.target} on {self.node}: {self.detail}"
        place = f"the volume {self.location}" if self.kind == "volume" else self.location
        amount = f"{size_text(self.size)}, {self.detail}"
        node = f"{self.node} ({self.machine})" if self.machine else self.node
        return f"files from {self.target} on {node}, in {place}: {amount}"


@attrs.frozen
class Notes:
    """What a host remembers after its nodes have gone, for `down(volumes=True)`.

    Attributes:
        volumes: The volumes that were kept on this host.
        hosts: Other hosts on which something was kept.
    """

    volumes: tuple[Volume, ...] = ()
    hosts: tuple[Member, ...] = ()

    def __add__(self, other: Notes) -> Notes:
        volumes, hosts = self.volumes + other.volumes, self.hosts + other.hosts
        return Notes(tuple(dict.fromkeys(volumes)), tuple(dict.fromkeys(hosts)))


def encode_notes(notes: Notes) -> str:
    """One line of JSON. Such lines are only ever added to a file."""
    return compact_json({"format_version": FORMAT_VERSION, **attrs.asdict(notes)})


def decode_notes(lines: Iterable[bytes], node: str) -> Notes:
    """Join stored lines. One that was cut short is passed over."""
    notes = Notes()
    for line in lines:
        # cattrs is slow to import.
        from raycluster_sdk.model.stored import structure

        try:
            stored = json.loads(line)
            if stored["format_version"] > FORMAT_VERSION:
                raise FormatError(
                    f"{node}: its notes of kept files have format {stored['format_version']}, and"
                    f" this release reads up to {FORMAT_VERSION}. Upgrade raycluster_sdk."
                )
            notes += structure(stored, Notes)
        except (ValueError, LookupError, TypeError):
            continue
    return notes


def size_text(size: float | None) -> str:
    if size is None:
        return "size unknown"
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"
