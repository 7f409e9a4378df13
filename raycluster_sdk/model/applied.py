"""The config that a cluster keeps, and the stored form of that."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.serve import document_secrets
from raycluster_sdk.config.showing import secrets_in
from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.memory import decode_line, encode_line
from raycluster_sdk.model.names import digest

# The rest of `auth` is a secret, or one caller's way in.
_SHARED_AUTH = ("ssh_user", "ssh_port")
SERVE_FILE = "serve.config"


@attrs.frozen(kw_only=True)
class Source:
    """Something on a caller's machine that a config names, as it was when that was applied.

    Attributes:
        written: A digest of what the config says of it.
        machine: The caller's host name.
        path: Its absolute path there.
        is_dir: Whether it is a folder.
        digest: That of a mount's content.
        has_token: Whether Ray's token came from it.
        mounts: For a project, the targets of its editable code.
        text: The content of a file that is a part of the config.
    """

    written: str
    machine: str = ""
    path: str = ""
    is_dir: bool = False
    digest: str = ""
    has_token: bool = False
    mounts: tuple[str, ...] = ()
    text: str | None = attrs.field(default=None, repr=False)


@attrs.frozen
class Sources:
    """By their keys in the config, such as `file_mounts.~/app`."""

    by_key: Mapping[str, Source] = attrs.field(factory=dict)

    @classmethod
    def of(cls, config: ClusterConfig) -> Sources:
        """Those that a config from `attach` has brought along; any other has none."""
        text = config.applied_sources
        return (decode_line(text.encode(), cls, "the config") if text else None) or cls()

    def unchanged(self, key: str, written: object) -> Source | None:
        """The source of a key that still says what it said."""
        source = self.by_key.get(key)
        return source if source and source.written == digest(written) else None


@attrs.frozen(kw_only=True)
class Applied:
    """The last config that `up` accepted. It holds whatever secrets that spells out."""

    cluster_id: str
    # That of the roster, and the caller's time since 1970. Together they tell the newer of two.
    generation: int
    microseconds: int
    # JSON, with the keys of a config file.
    document: str = attrs.field(repr=False)
    sources: Sources = attrs.field(factory=Sources)
    machine: str = ""
    base_dir: str | None = None

    @functools.cached_property
    def digest(self) -> str:
        """Callers who differ only in their ways in have the same config."""
        keys = json.loads(self.document)
        return digest([self.cluster_id, keys | {"auth": None}])

    def config(self) -> ClusterConfig:
        """Nothing is checked again, so that what was valid when it was applied still opens."""
        from raycluster_sdk.config.structure import structure

        config, faults = structure(json.loads(self.document))
        if faults:
            said = "; ".join(str(each.problem()) for each in faults[:3])
            raise FormatError(
                f"this release cannot read the cluster's config ({said}). Upgrade raycluster_sdk"
            )
        object.__setattr__(config, "applied_sources", encode_line(self.sources).decode())
        return config

    def has_secrets_of_some_nodes(self) -> bool:
        """Whether a worker would learn from it what is meant for the head, or for other workers."""
        config = self.config()
        sections = (config.head, *config.worker_groups.values())
        found = (x for each in sections for x in secrets_in(each, config.secret_env))
        file = self.sources.by_key.get(SERVE_FILE)
        serve = (
            json.loads(file.text) if file and file.text else config.serve and config.serve.config
        )
        return any(document_secrets(serve)) or any(
            json.dumps(x)[1:-1] in self.document for x in found
        )

    def encode(self, *, whole: bool = True) -> bytes:
        """The first line is all that a look at the node reads."""
        return f"{self.digest}\n".encode() + (encode_line(self) if whole else b"")

    @classmethod
    def decode(cls, data: bytes) -> Applied | None:
        return decode_line(data.partition(b"\n")[2], cls, "the cluster's config")


def document_of(config: ClusterConfig) -> str:
    # cattrs is slow to import.
    from raycluster_sdk.config.writing import plain

    keys: dict[str, Any] = {**plain(config), "cluster_name": config.cluster_name}
    keys["auth"] = {key: x for key, x in keys.get("auth", {}).items() if key in _SHARED_AUTH}
    return json.dumps(keys, separators=(",", ":"))
