"""What can still be read from a stopped container: why it ended, and its files."""

from __future__ import annotations

import contextlib
import datetime
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import attrs

from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.files.local import BLOCK, Stop, explain, off_loop
from raycluster_sdk.files.unpack import BadArchiveError, Unpacker
from raycluster_sdk.model.facts import StoredRecord
from raycluster_sdk.model.memory import LASTING
from raycluster_sdk.model.names import HEAD, slug
from raycluster_sdk.model.record import decode
from raycluster_sdk.model.service import ServiceState
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.facts import default_logs
from raycluster_sdk.node.home import RECORD_FILE
from raycluster_sdk.node.labels import NODE_LABEL, SIDE_LABEL
from raycluster_sdk.node.node_shell import container_folder, state_volume_path
from raycluster_sdk.node.ray_logs import last_telling_line, timestamp
from raycluster_sdk.runners.engine.archives import read_archive, read_file
from raycluster_sdk.runners.engine.client import EngineRefusal
from raycluster_sdk.runners.engine.objects import list_containers

# The engine can only send a file whole, and a status should stay quick.
_LARGEST_LOG = 4 * 1024 * 1024
# A container that ended this soon before its host came up went down with the host.
_SHUTDOWN_S = 600
# What Docker gives a container that it finds dead when it starts.
_FOUND_DEAD = 255
# By Linux's numbers, whatever the caller runs.
_SIGNALS = {1: "SIGHUP", 2: "SIGINT", 6: "SIGABRT", 9: "SIGKILL", 11: "SIGSEGV", 15: "SIGTERM"}


async def observe_stopped(box: NodeContainer, state: NodeState, details: Any) -> NodeState:
    """Add the `logs` and the `death` of a container that the engine describes with `details`."""
    logs, line = "", ""
    # A container that the engine is removing, or cannot mount, has nothing to read.
    with contextlib.suppress(EngineRefusal):
        folder, engine = container_folder(box.spec), box.engine
        path = f"{folder}/services/{Supervisor.name}/report"
        if box.spec.login is None and (report := await read_file(engine, details["Id"], path)):
            found = ServiceState(running=False, report=report.decode(errors="replace"))
            state = attrs.evolve(state, services={Supervisor.name: found})
        noted = await read_file(engine, details["Id"], f"{folder}/logs") or b""
        logs = noted.decode(errors="replace").strip() or default_logs(state.record, folder)
        if logs:
            log = await read_file(engine, details["Id"], f"{logs}/raylet.out", limit=_LARGEST_LOG)
            line = last_telling_line((log or b"")[-65536:].decode(errors="replace"))
    how = how_it_ended(details["State"], state.booted)
    return attrs.evolve(state, logs=logs, death=f"{how}: {line}" if how and line else how)


def how_it_ended(state: Any, booted: float | None) -> str:
    """One line from a container's `State`, and the time at which its host came up."""
    if state.get("Paused"):
        return "the container is paused"
    began, ended = (_unix_time(state.get(key)) for key in ("StartedAt", "FinishedAt"))
    if began <= 0:
        return ""
    code = state["ExitCode"]
    if booted and began < booted and (ended < began or ended > booted - _SHUTDOWN_S):
        return f"the host rebooted at {timestamp(booted)}"
    if state.get("OOMKilled"):
        what = f"the container ran out of memory, and ended with exit code {code}"
    elif code == _FOUND_DEAD:
        what = f"the container ended with exit code {code}, as when its engine or host goes down,"
    elif name := _SIGNALS.get(code - 128):
        what = f"the container was killed by {name} (exit code {code})"
    else:
        what = f"the container ended with exit code {code}"
    return f"{what} at {timestamp(ended)}"


async def read_stopped(
    box: NodeContainer, container: str, names: Collection[str]
) -> dict[str, bytes]:
    """Files of the memory of a node that has no host."""
    found = {}
    for name in names:
        folder = state_volume_path if name.startswith(LASTING) else container_folder
        found[name] = await read_file(box.engine, container, f"{folder(box.spec)}/{name}")
    return {name: data for name, data in found.items() if data is not None}


async def records_on(box: NodeContainer) -> list[StoredRecord]:
    """Those of the docker provider's containers on an engine, running or not."""
    found: list[StoredRecord] = []
    for each in await list_containers(box.engine, {"raycluster.provider": "docker"}):
        cluster, node = each["Labels"]["raycluster.cluster"], each["Labels"].get(NODE_LABEL, "")
        if node != HEAD and any(x.cluster_folder == slug(cluster) for x in found):
            continue
        config = attrs.evolve(box.spec.config, cluster_name=cluster)
        side = each["Labels"].get(SIDE_LABEL, "a")
        folder = container_folder(attrs.evolve(box.spec, name=node, config=config, side=side))
        with contextlib.suppress(EngineRefusal):
            data = await read_file(box.engine, each["Id"], f"{folder}/{RECORD_FILE}")
            if record := decode(data or b"", node):
                found.append(StoredRecord(slug(cluster), slug(node), record))
    return found


async def download_stopped(box: NodeContainer, container: str, source: str, target: Path) -> None:
    """Copy the contents of a folder out of a container in which no command can run."""
    node = box.spec.name
    try:
        with tempfile.TemporaryFile() as archive:
            if not await read_archive(box.engine, container, source, archive):
                reason = f"{source} does not exist in the stopped container"
                raise CommandError(node, "download", source, 1, reason)
            await off_loop(lambda stop: _unpack(archive, target, stop))
    except (BadArchiveError, tarfile.TarError) as error:
        raise CommandError(node, "download", source, 1, f"refused: {error}") from None
    except OSError as error:
        raise ConfigError(
            f"cannot download {source} to {target}: {explain(error, target)}. Make room, or choose"
            " another target"
        ) from None


def _unpack(archive: IO[bytes], target: Path, stop: Stop) -> None:
    """The engine's tar has the folder itself at its top, and headers that `Unpacker` refuses."""
    archive.seek(0)
    with (
        tarfile.open(fileobj=archive, mode="r:") as tar,
        contextlib.closing(Unpacker(target, None)) as unpacker,
    ):
        for member in tar:
            name = member.name.lstrip("/").partition("/")[2]
            if not name or not (member.isfile() or member.isdir() or member.issym()):
                continue
            member.name = name
            unpacker.feed(member.tobuf(tarfile.GNU_FORMAT))
            content = tar.extractfile(member) if member.isfile() else None
            while content and (block := content.read(BLOCK)):
                stop.check()
                unpacker.feed(block)
            unpacker.feed(bytes(-member.size % tarfile.BLOCKSIZE))
        unpacker.commit()


def _unix_time(text: str | None) -> float:
    return datetime.datetime.fromisoformat(text).timestamp() if text else 0
