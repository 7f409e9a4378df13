"""Reading what an engine sends, leniently, since it varies between versions."""

from __future__ import annotations

import io
import json
import re
import tarfile
from collections.abc import Callable, Mapping
from typing import Any


class PullProgress:
    """Adds up the layers of a pull. The bytes done never fall."""

    def __init__(self, report: Callable[[int, int], None]) -> None:
        self._report = report
        self._done: dict[str, int] = {}
        self._sizes: dict[str, int] = {}

    def note(self, message: Mapping[str, Any]) -> None:
        """Take one line of the pull's stream."""
        match message:
            case {
                "status": "Downloading" | "Extracting" as step,
                "id": str(layer),
                "progressDetail": {"current": int(done), "total": int(size)},
            } if size > 0:
                size = self._sizes.setdefault(layer, size)
                done = size if step == "Extracting" else min(done, size)
            case {"status": "Download complete", "id": str(layer)} if layer in self._sizes:
                done = self._sizes[layer]
            case _:
                return
        if done > self._done.get(layer, -1):
            self._done[layer] = done
            self._report(sum(self._done.values()), sum(self._sizes.values()))


def json_object(text: str | bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object."""
    try:
        content = json.loads(text)
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def error_in(message: Mapping[str, Any]) -> str | None:
    """The failure that one line of a pull's or a load's stream reports, if it does."""
    match message:
        case {"errorDetail": {"message": str(reason)}} | {"error": str(reason)}:
            return reason
    return None


def podman_version(version: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The major and minor version in the reply to `version`, if the engine is Podman."""
    for component in version.get("Components") or ():
        if component.get("Name") == "Podman Engine":
            return tuple(map(int, re.findall("[0-9]+", component["Version"])[:2]))
    return None


def only_file(archive: bytes) -> bytes | None:
    """The content of a tar's first member, if that is a plain file."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        member = tar.next()
        content = tar.extractfile(member) if member is not None and member.isfile() else None
        return None if content is None else content.read()
