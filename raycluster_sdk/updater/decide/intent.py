"""What the caller is after."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.model.plan import Change


@attrs.frozen(kw_only=True)
class Intent:
    """By default, to make the whole cluster match its config."""

    teardown: bool = False
    # Only to find the nodes, and perhaps without visiting one of them.
    glance: bool = False
    skip: str | None = None
    # Resize this group to `count`, leave the rest alone, and let go of `release` first.
    group: str | None = None
    count: int = 0
    release: frozenset[str] = frozenset()
    # What rules out keeping Ray's state, and was known only once an image or a node was asked.
    state_lost: Change | None = None
    # A rollback: image names and ids by node, and the only nodes to change.
    pinned_images: Mapping[str, tuple[str, str]] = attrs.field(factory=dict)
    only: frozenset[str] | None = None

    @property
    def thorough(self) -> bool:
        """Whether files and images matter."""
        return not (self.teardown or self.glance)
