"""The checks' questions on a real node: the scripts, and the reading of their answers."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import re
from collections.abc import AsyncIterator, Callable, Collection

import attrs

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.facts import HostFacts, RayInstall, StoredRecord, Target
from raycluster_sdk.model.record import decode
from raycluster_sdk.model.requests import discard
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell, node_script

# The values of a script's `probe KEY VALUE` lines, by key.
_Lines = collections.defaultdict[str, list[str]]

_TOOLS = (
    "cat find flock grep head ls mktemp readlink sed sha256sum sleep sort stat tar timeout xargs"
)
# A listener ends with its caller. This is for a runner that loses track of it.
_LISTEN_S = 1800


async def host_facts(shell: NodeShell, node: Node) -> HostFacts:
    lines = await ask(shell, node, node_script("probe_host", tools=_TOOLS))

    def number(key: str, unit: int = 1) -> int | None:
        text = "".join(lines[key][:1])
        return int(text) * unit if text.isdecimal() else None

    ports = re.fullmatch(r"(\d+)\s+(\d+)", "".join(lines["kernel_ports"]))
    return HostFacts(
        missing_tools=tuple(lines["missing"]),
        free_in_home=number("disk_home", 1024),
        free_in_temp=number("disk_temp", 1024),
        free_shm=number("shm", 1024),
        free_memory=number("memory", 1024),
        open_files=math.inf if lines["open_files"] == ["unlimited"] else number("open_files"),
        kernel_ports=range(int(ports[1]), int(ports[2]) + 1) if ports else None,
        cpus=number("cpus") or 0,
        gpus=tuple(line.partition(": ")[2].partition(" (UUID")[0] for line in lines["gpu"]),
        gpu_error="".join(lines["gpu_error"][:1]),
        time=number("time"),
    )


async def ray_install(shell: NodeShell, node: Node, *, activate: bool) -> RayInstall:
    lines = await ask(shell, node, node_script("probe_ray"), activate=activate)
    path = "".join(lines["no_ray"])
    return RayInstall(
        found=not lines["no_ray"],
        path=path,
        lacks=tuple(lines["lacks"]),
        version=next(iter(lines["version"]), None),
    )


async def dial(
    shell: NodeShell, node: Node, targets: Collection[Target], seconds: float
) -> dict[Target, str]:
    named = _named(targets)
    script = node_script("probe_dial", targets=" ".join(named), seconds=seconds)
    outcomes = (line.partition(" ") for line in (await ask(shell, node, script))["dial"])
    return {named[name]: outcome for name, _, outcome in outcomes}


@contextlib.asynccontextmanager
async def listen(
    shell: NodeShell, node: Node, targets: Collection[Target]
) -> AsyncIterator[list[Target]]:
    named, held, begun = _named(targets), list[Target](), asyncio.Event()

    def on_done(lines: _Lines) -> None:
        held.extend(named[name] for name in lines["listening"])
        begun.set()

    script = node_script("probe_listen", targets=" ".join(named), seconds=_LISTEN_S)
    task = asyncio.create_task(ask(shell, node, script, on_done=on_done))
    task.add_done_callback(lambda _: begun.set())
    try:
        await begun.wait()
        yield held
    finally:
        await cancel(task)


async def stored_records(shell: NodeShell, node: Node) -> list[StoredRecord]:
    lines = await ask(shell, node, node_script("probe_records"))
    return [
        StoredRecord(cluster, name, record)
        for cluster, name, text in (line.split(" ", 2) for line in lines["record"])
        if (record := decode(text.encode(), node.name))
    ]


def _named(targets: Collection[Target]) -> dict[str, Target]:
    return {f"{ip}/{port}": (ip, port) for ip, port in targets}


async def ask(
    shell: NodeShell,
    node: Node,
    script: str,
    *,
    # Only the question about Ray depends on it, and a broken one must not hide the rest.
    activate: bool = False,
    on_done: Callable[[_Lines], None] = lambda lines: None,
) -> _Lines:
    """Run a script in a login shell, whose PATH and limits are those that Ray gets."""
    lines: _Lines = collections.defaultdict(list)
    unfinished = b""

    async def take(chunk: bytes) -> None:
        nonlocal unfinished
        *whole, unfinished = (unfinished + chunk).split(b"\n")
        for line in whole:
            if found := re.fullmatch(r"probe (\w+) ?(.*)", line.decode(errors="replace")):
                lines[found[1]].append(found[2])
                if found[1] == "done":
                    on_done(lines)

    # Given a token, the command would leave it on the node.
    node = attrs.evolve(node, head=attrs.evolve(node.head, token=None))
    status = await invoke(shell, invocation(node, script, activate=activate), take, discard)
    if not lines["done"]:
        raise RayClusterError(f"the probe ended with status {status} before it had answered")
    return lines
