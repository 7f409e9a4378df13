"""A second look at a real node, for what a sync of its mounts would do."""

from __future__ import annotations

import attrs

from raycluster_sdk.files.preview import preview
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.node_shell import NodeShell


async def with_mount_changes(shell: NodeShell, state: NodeState) -> NodeState:
    """Fill in each mount's changes. `shell` is where the files will go, and `state` is fresh."""
    there = state
    if state.mounts is None or (state.container is not None and not shell.in_container):
        # The first look missed these files: the node is leaving its container, for example.
        there = await read_facts(shell, with_files=True)
    wanted = shell.spec.settings.file_mounts
    trees = {target: mount.tree for target, mount in wanted.items() if not mount.tree.lacking}
    folder = shell.shared.folder(there.own_home)
    mounts = await preview(shell.filesystem(there), folder, trees, there.mounts or {})
    return attrs.evolve(state, mounts=mounts)
