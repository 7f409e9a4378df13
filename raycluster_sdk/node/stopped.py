"""What can still be read from a stopped container: why it ended, and its files."""

from __future__ import annotations

import contextlib
import datetime
import tarfile
import tempfile
from pathlib import Path
from typing import IO, Any

import attrs

from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.files.local import BLOCK, Stop, explain, off_loop
from raycluster_sdk.files.unpack import BadArchiveError, Unpacker
from raycluster_sdk.model.service import ServiceState
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.facts import default_logs
from raycluster_sdk.node.node_shell import container_folder
from raycluster_sdk.node.ray_logs import last_telling_line, timestamp
from raycluster_sdk.runners.engine.archives import read_archive, read_file
from raycluster_sdk.runners.engine.client import EngineRefusal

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
