"""Stable short forms of names and values. Nodes store these, so they must never change."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Literal

Role = Literal["head", "worker"]
HEAD = "head"
# A handover moves a cluster from one side of its nodes to the other. Every cluster begins on "a".
Side = Literal["a", "b"]
_PLAIN = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?")


def digest(value: object, length: int = 20) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(compact_json(value).encode()).hexdigest()[:length]


def compact_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=_as_dict)


def slug(name: str) -> str:
    """A form of `name` that is safe in a path, a container's name and a Ray label."""
    if _PLAIN.fullmatch(name):
        return name
    words = re.findall(r"[A-Za-z0-9]+", name[:30])
    return "-".join([*words, digest(name, 8)])


def other_side(side: Side) -> Side:
    return "b" if side == "a" else "a"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int] | None:
    host, _, port = address.removeprefix("http://").rpartition(":")
    return (host.strip("[]"), int(port)) if host and port.isdecimal() else None


def _as_dict(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
