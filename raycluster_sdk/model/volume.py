"""A volume that holds a mounted folder of a node's container."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

# The target of the volume that holds our own files, such as the lists of mounted files.
STATE_TARGET = ""
# Where Train and Tune write by default.
RESULTS_TARGET = "~/ray_results"
# Files that were set aside in a container get a volume of their own when their node goes.
KEPT_TARGET = "its mounts or jobs"


@attrs.frozen(kw_only=True)
class Volume:
    """A named volume on a container engine. It outlives the node's containers.

    Attributes:
        name: Its name on the engine.
        engine: `docker` or `podman`.
        target: The key of `file_mounts` that it last served; empty for the library's own files,
            and None if unknown.
        path: Where it was last mounted in the container; None if unknown.
        size: Its size in bytes; None unless it was measured.
        image: The id of the image that last used it, with which it can be looked into.
    """

    name: str
    engine: str = "docker"
    target: str | None = None
    path: str | None = None
    size: int | None = None
    image: str | None = None

    @property
    def holds_user_files(self) -> bool:
        """Whether jobs may have written to it."""
        return self.target != STATE_TARGET

    @property
    def holds_a_mount(self) -> bool:
        """Whether it saves a copy when its node is needed again."""
        return self.target not in (STATE_TARGET, RESULTS_TARGET, KEPT_TARGET)

    @property
    def shown(self) -> str:
        """What it is for, as far as that is known."""
        return KEPT_TARGET if self.target == STATE_TARGET else self.target or self.path or self.name


def merge_volumes(*sources: Iterable[Volume]) -> tuple[Volume, ...]:
    """Each volume once, as the first source that knows its place describes it."""
    volumes = [volume for source in sources for volume in source]
    merged: dict[tuple[str, str], Volume] = {}
    for volume in sorted(volumes, key=lambda each: each.path is None):
        merged.setdefault((volume.engine, volume.name), volume)
    return tuple(merged.values())
