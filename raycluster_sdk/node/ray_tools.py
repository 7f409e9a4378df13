"""Asking things of the Ray that is installed on a node."""

from __future__ import annotations

import re
import shlex
from importlib.resources import files

from raycluster_sdk.errors import CommandError
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.requests import discard
from raycluster_sdk.model.state import Node, Raylet
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.processes import FUNCTIONS
from raycluster_sdk.runners.streams import Buffer

# Reads the version instead of loading Ray, which takes a second.
_PRINT_VERSIONS = r"""
import importlib.util, os, re, sys
folder = os.path.dirname(importlib.util.find_spec("ray").origin)
found = re.search("(?m)^version = .([^\"']+)", open(folder + "/_version.py").read())
print("versions", found[1], "%d.%d.%d" % sys.version_info[:3])
"""


def drain_command(node: Node, raylet: Raylet, seconds: float | None = None) -> str:
    """Ray has no stable way to drain a node. This is the only use of its hidden command.

    The raylet's own Python is used, since `ray` may be on no PATH but that of a start command.
    """
    seconds = max(1, round(seconds or node.spec.config.update.drain_timeout_s))
    return "cd / && " + shlex.join(
        [
            *(raylet.python, "-m", "ray.scripts.scripts", "drain-node"),
            *("--address", raylet.gcs_address),
            *("--node-id", raylet.node_id),
            *("--reason", "DRAIN_NODE_REASON_PREEMPTION"),
            *("--reason-message", "raycluster_sdk is changing this node"),
            *("--deadline-remaining-seconds", str(seconds)),
        ]
    )


def reserve_command(raylet: Raylet, reserved: bool) -> str:
    program = (files("raycluster_sdk.node") / "scripts/reserve_gpus.py").read_text()
    verb = "reserve" if reserved else "free"
    return "cd / && " + shlex.join([raylet.python, "-c", program, verb])


async def ask_versions(shell: NodeShell, node: Node, python: str | None = None) -> Versions | None:
    """The versions of this Python, or of the one behind the `ray` on the PATH."""
    find = f"set -- {shlex.quote(python)}" if python else node_script("find_python")
    command = f'{find}\ncd / && "$@" -c {shlex.quote(_PRINT_VERSIONS)}'
    output = Buffer(1000)
    try:
        await invoke(shell, invocation(node, command), output, discard)
    except CommandError:
        return None
    return _parse_versions(output.text())


async def running_versions(shell: NodeShell, raylet: Raylet) -> Versions | None:
    """A running raylet's versions, without the cost of a login shell."""
    script = node_script("running_versions", node_id=raylet.node_id, python=raylet.python)
    output = await shell.script("asking for versions", FUNCTIONS + script)
    return _parse_versions(output.decode(errors="replace"))


def _parse_versions(output: str) -> Versions | None:
    found = re.search(r"(?m)^versions (\S+) (\S+)$", output)
    return Versions(found[1], found[2]) if found else None
