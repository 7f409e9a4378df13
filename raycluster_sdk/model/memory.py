"""The files in which nodes keep a cluster's memory, and what their formats have in common."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from raycluster_sdk.errors import FormatError

T = TypeVar("T")
FORMAT_VERSION = 1
# These two belong to one side of a node.
APPLIED, SUPERVISED = "applied", "supervisor.jsonl"
# Names that begin with this belong to the whole cluster, and both sides share them.
LASTING = "memory/"
HISTORY, JOBS = f"{LASTING}history.jsonl", f"{LASTING}jobs.json"
MOST_LINES = 1000


@attrs.frozen
class Writes:
    """Changes to a node's memory, by the names of its files.

    Attributes:
        replace: New contents, each put in place all at once and in this order. None deletes.
        append: Lines to add. A file keeps its last `MOST_LINES`.
    """

    replace: Mapping[str, bytes | None] = attrs.field(factory=dict, repr=False)
    append: Mapping[str, bytes] = attrs.field(factory=dict, repr=False)


def encode_line(value: Any, **fields: object) -> bytes:
    body = {"format_version": FORMAT_VERSION, **attrs.asdict(value), **fields}
    return json.dumps(body, separators=(",", ":")).encode() + b"\n"


def decode_line(data: bytes, kind: type[T], what: str) -> T | None:
    """None if it is damaged. Raises `FormatError` if it comes from a later release."""
    # cattrs is slow to import.
    from raycluster_sdk.model.stored import structure

    try:
        body = json.loads(data)
        if body["format_version"] > FORMAT_VERSION:
            raise FormatError(
                f"{what} has format {body['format_version']}, and this release reads up to"
                f" {FORMAT_VERSION}. Upgrade raycluster_sdk"
            )
        return structure(body, kind)
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
