"""Ending the processes that we started, and no others.

All that we run carries markers in its environment. Ray rewrites that memory in some of its
processes, so the children and session mates of marked processes count too. A Ray that a step's
command ran through `sudo` has lost the markers, and is found by the command's session.
"""

from __future__ import annotations

from collections.abc import Iterable

from raycluster_sdk.errors import CommandError
from raycluster_sdk.model.state import ForeignRaylet
from raycluster_sdk.node.node_shell import NodeShell, node_script

# Each is set to the node's folder: for every command, and for those that end when Ray stops.
# RAYCLUSTER_COMMAND, in the scripts, is set to a new id for each command.
NODE_MARKER = "RAYCLUSTER_NODE"
RAY_MARKER = "RAYCLUSTER_RAY"
# By these a supervisor knows that somebody uses the node; see signs_of_use.sh.
RUN_MARKER = "RAYCLUSTER_RUN"
NOTE_USE = ': 2>/dev/null >|"$state/used"'

FUNCTIONS = node_script("processes")
# For a shell on a host that is about to start what must outlive our connection.
OUTLIVE_LOGIN = node_script("linger") + node_script("outlive_login")
_GRACE_TICKS = 20


def end_script(marker: str, *, graceful: bool) -> str:
    """Bash that ends the processes with a marker, and exits with an error if Ray is left."""
    stop = node_script("stop", marker=marker, grace=_GRACE_TICKS * graceful)
    return f"{FUNCTIONS}{node_script('unmarked')}{stop}:\n"


async def stop_ray(shell: NodeShell, *, graceful: bool, all_of_it: bool = False) -> None:
    """A supervisor does not start it again. With `all_of_it`, the supervisor ends too."""
    script = FUNCTIONS + node_script("hold_back", entirely="1" * all_of_it)
    script += end_script(RAY_MARKER, graceful=graceful).removeprefix(FUNCTIONS)
    try:
        await shell.script("stopping Ray", script)
    except CommandError:
        if not shell.in_container:
            raise
        await shell.script("stopping Ray", script, root=True)


async def evict(shell: NodeShell, strangers: Iterable[ForeignRaylet]) -> None:
    raylets = " ".join(str(stranger.pid) for stranger in strangers)
    if raylets:
        await shell.script("taking over", FUNCTIONS + node_script("evict", raylets=raylets))
