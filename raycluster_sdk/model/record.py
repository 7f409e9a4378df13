"""What a node remembers of the changes made to it, and the stored form of that."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.steps import Step

T = TypeVar("T", bound=attrs.AttrsInstance)
FORMAT_VERSION = 1


@attrs.frozen
class Item:
    """One part of a setting: a command, a variable, a flag. Only digests are compared."""

    shown: str
    digest: str


Fields = Mapping[str, tuple[Item, ...]]


@attrs.frozen
class Versions:
    ray: str
    python: str


@attrs.frozen
class Member:
    name: str
    login: Login | None = None


@attrs.frozen(kw_only=True)
class Roster:
    """Who belongs to the cluster. A few nodes keep it `complete`; the rest only name those few."""

    cluster_id: str
    generation: int
    head: str
    members: tuple[Member, ...]
    complete: bool = True
    # Worker counts set by `scale`, by group.
    targets: Mapping[str, int] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Record:
    """`fields` and `mounts` are in force once nothing is `pending`. Without fields, the node only
    keeps the roster."""

    roster: Roster
    fields: Fields = attrs.field(factory=dict)
    mounts: Mapping[str, str] = attrs.field(factory=dict)
    pending: tuple[Step, ...] = ()
    # How many commands of a pending step have succeeded.
    finished: Mapping[Step, int] = attrs.field(factory=dict)
    # The engines on which the node may have a container or volumes.
    engines: tuple[str, ...] = ()
    container_id: str | None = None
    # See `gcs_epoch`.
    life: str | None = None
    address: str | None = None
    ports: Mapping[str, int] = attrs.field(factory=dict)
    # Where the head's last start really put the GCS; the user's commands need not heed `ports`.
    gcs_port: int | None = None
    has_dashboard: bool = False
    versions: Versions | None = None

    @property
    def gcs_epoch(self) -> str | None:
        """The id of the GCS state that the head holds or the worker joined, stored as `life`.

        Each start of the head without its old state begins a new epoch.
        """
        return self.life

    def shown(self, field: str) -> str | None:
        items = self.fields.get(field)
        return items[0].shown if items else None


def encode(record: Record) -> bytes:
    body = attrs.asdict(record)
    return json.dumps(
        {"format_version": FORMAT_VERSION, "checksum": digest(body), "record": body}
    ).encode()


def decode(data: bytes, node: str) -> Record | None:
    """The stored record, or None if it is damaged."""
    try:
        stored = json.loads(data)
        if stored["format_version"] > FORMAT_VERSION:
            raise FormatError(
                f"{node}: its record has format {stored['format_version']}, and this release reads"
                f" up to {FORMAT_VERSION}. Upgrade raycluster_sdk; nothing was changed."
            )
        if stored["checksum"] != digest(stored["record"]):
            return None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    try:
        return _record(stored["record"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(
            f"{node}: its record is whole, but this release cannot read it ({error!r}). Upgrade"
            " raycluster_sdk; nothing was changed."
        ) from None


def _record(body: dict[str, Any]) -> Record:
    members = tuple(
        _build(Member, member, login=member["login"] and _build(Login, member["login"]))
        for member in body["roster"]["members"]
    )
    return _build(
        Record,
        body,
        roster=_build(Roster, body["roster"], members=members),
        fields={
            name: tuple(_build(Item, item) for item in items)
            for name, items in body["fields"].items()
        },
        pending=tuple(map(Step, body["pending"])),
        finished={Step(step): count for step, count in body["finished"].items()},
        engines=tuple(body["engines"]),
        versions=body["versions"] and _build(Versions, body["versions"]),
    )


def _build(cls: type[T], stored: dict[str, Any], **typed: Any) -> T:
    """Keys that a later release has added within this format are passed over."""
    known = {field.name for field in attrs.fields(cls)}
    return cls(**{key: value for key, value in (stored | typed).items() if key in known})
