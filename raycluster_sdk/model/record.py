"""What a node remembers of the changes made to it, and the stored form of that."""

from __future__ import annotations

import json
from collections.abc import Mapping

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.handover import Handover
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.python_env import Pins
from raycluster_sdk.model.secrets import HIDDEN, Redactor
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.volume import Volume

FORMAT_VERSION = 1
_STORED_EPOCH = "life"
# What the engine and Ray show to anyone. A variable with the same value does not hide them.
PUBLIC_FIELDS = ("role", "group", "image", "container_name", "python_env", "port_range")


@attrs.frozen
class Item:
    """One part of a setting: a command, a variable, a flag. Only digests are compared."""

    shown: str
    digest: str


Fields = Mapping[str, tuple[Item, ...]]


@attrs.frozen
class Versions:
    """What a node runs. All nodes of a cluster need the same.

    Attributes:
        ray: Ray's version, such as `2.61.0`.
        python: Python's version, with its patch level.
    """

    ray: str
    python: str


@attrs.frozen
class Member:
    name: str
    login: Login | None = None


@attrs.frozen
class JobRun:
    """One call of `run_job`."""

    id: str
    job: str
    # Whether it has asked that the cluster stay.
    keep: bool
    # Rises to show that the call is alive.
    renewals: int = 0


@attrs.frozen
class Temporary:
    """Marks a cluster that `run_job` made, and that the last of its `runs` takes down."""

    runs: tuple[JobRun, ...]
    # The jobs of earlier runs, and of hooks. What they have left running goes with the cluster.
    own_jobs: tuple[str, ...] = ()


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
    # Idle hosts that keep volumes until `down`. They are not members.
    parked: tuple[Member, ...] = ()
    # Workers that are out of service until `uncordon`.
    cordoned: tuple[str, ...] = ()
    # Members that were the head, and were not seen to stop.
    former_heads: tuple[str, ...] = ()
    # `down` has begun. That is final for the `cluster_id`, whatever the generation.
    down: bool = False
    # By node: the image's name and the build that it had when a change last ran to its end.
    builds: Mapping[str, tuple[str, str]] = attrs.field(factory=dict)
    temporary: Temporary | None = None
    # How often the live head has changed sides. It is even on side a, and odd on side b.
    turn: int = 0
    handover: Handover | None = None
    # What the present and the last few `python_env` sections were resolved to, the newest first.
    pins: tuple[Pins, ...] = ()
    # Who has changed the cluster lately. A release that keeps no config leaves this empty.
    users: tuple[str, ...] = ()
    # A pool's hosts, by which any member leads to the others.
    pool: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Record:
    """What a node remembers of the changes made to it. A provider stores it as a whole.

    Attributes:
        roster: The cluster's members, or those that know them all.
        fields: The node's settings as digests, in force once nothing is `pending`. Without any,
            the node only keeps the roster.
        mounts: The digest of each mount's content, by target.
        pending: The steps that have not succeeded yet.
        finished: How many commands of a pending step have succeeded.
        engines: The engines on which the node may have a container or volumes.
        container_id: The container that was set up.
        gcs_epoch: The id of the GCS state that the head holds, or that the worker joined. Each
            start of the head without its old state begins a new epoch.
        address: The node's address at its last start.
        ports: The ports chosen for the last start, by purpose.
        gcs_port: Where the head's GCS really listened; a user's commands need not heed `ports`.
        has_dashboard: Whether the head's last start brought up a dashboard.
        versions: The versions that Ray last started with.
        build: The image's name and the id of the build that Ray last started in.
        serving: A change is pending, but the head that ran before it has not been stopped.
        volumes: The volumes that the node has or has inherited.
        drain_reason: Why Ray's latest start here was drained, which cannot be taken back.
        mount_source: A digest of the machine and the folders that the mounts were last sent from.
        awaited_replicas: None, unless the cluster has not been seen healthy since a rollout
            changed this node. Then the replicas that each Serve deployment had before.
        cluster: The cluster's name; empty in records of release 0.1.
        node: The node's name, likewise.
    """

    roster: Roster
    fields: Fields = attrs.field(factory=dict)
    mounts: Mapping[str, str] = attrs.field(factory=dict)
    pending: tuple[Step, ...] = ()
    finished: Mapping[Step, int] = attrs.field(factory=dict)
    engines: tuple[str, ...] = ()
    container_id: str | None = None
    gcs_epoch: str | None = None
    address: str | None = None
    ports: Mapping[str, int] = attrs.field(factory=dict)
    gcs_port: int | None = None
    has_dashboard: bool = False
    versions: Versions | None = None
    build: tuple[str, str] | None = None
    serving: bool = False
    volumes: tuple[Volume, ...] = ()
    drain_reason: str = ""
    mount_source: str = ""
    awaited_replicas: Mapping[str, int] | None = None
    cluster: str = ""
    node: str = ""

    @property
    def is_half_started(self) -> bool:
        """Whether any Ray on the node comes from a start that never finished."""
        return Step.START in self.pending and not self.serving

    def shown(self, field: str) -> str | None:
        """A setting as it is displayed. Secrets in it are hidden, so it must decide nothing.

        Args:
            field: The name of a field of `Settings`.

        Returns:
            Its first item; None if it has its default.
        """
        items = self.fields.get(field)
        return items[0].shown if items else None


def _without_values(record: Record) -> Record:
    """Records of 0.1 show the values of variables that did not look like secrets."""
    pairs = [item.shown.partition("=")[::2] for item in record.fields.get("env", ())]
    shown = [(name, value) for name, value in pairs if value != HIDDEN]
    if not shown:
        return record
    redact = Redactor(variables=shown)

    def mended(field: str, text: str) -> str:
        if field == "env":
            return f"{text.partition('=')[0]}={HIDDEN}"
        return text if field in PUBLIC_FIELDS else redact(text)

    fields = {
        field: tuple(Item(mended(field, item.shown), item.digest) for item in items)
        for field, items in record.fields.items()
    }
    return attrs.evolve(record, fields=fields)


def encode(record: Record) -> bytes:
    """Turn a record into its stored form.

    Args:
        record: What `NodeDriver.save` was given.

    Returns:
        JSON with a format version and a checksum.
    """
    body = attrs.asdict(record)
    for key in ("turn", "handover"):
        if not body["roster"][key]:
            del body["roster"][key]
    body[_STORED_EPOCH] = body.pop("gcs_epoch")
    return json.dumps(
        {"format_version": FORMAT_VERSION, "checksum": digest(body), "record": body}
    ).encode()


def decode(data: bytes, node: str) -> Record | None:
    """Read a record from its stored form.

    Args:
        data: What `encode_record` returned, in this release or an earlier one.
        node: The node's name, for errors.

    Returns:
        The record, or None if it is damaged.

    Raises:
        FormatError: The record is whole, but comes from a later release.
    """
    try:
        stored = json.loads(data)
        if stored["format_version"] > FORMAT_VERSION:
            raise FormatError(
                f"{node}: its record has format {stored['format_version']}, and this release reads"
                f" up to {FORMAT_VERSION}. Upgrade raycluster_sdk; nothing was changed."
            )
        if stored["checksum"] != digest(stored["record"]):
            return None
        body = {**stored["record"]}
        body["gcs_epoch"] = body.pop(_STORED_EPOCH, None)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    # cattrs is slow to import.
    from raycluster_sdk.model.stored import structure

    try:
        return _without_values(structure(body, Record))
    except ValueError as error:
        raise FormatError(
            f"{node}: its record is whole, but this release cannot read it ({error}). Upgrade"
            " raycluster_sdk; nothing was changed."
        ) from None
