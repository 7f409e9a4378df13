"""Reading and writing a real node's memory, and what Ray has left of jobs in its log folders."""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import re
import shlex
import tarfile
from collections.abc import AsyncIterator, Collection, Iterator, Sequence

from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.kept_jobs import LOG_BYTES, MOST_JOBS, LogFile, Traces
from raycluster_sdk.model.memory import LASTING, MOST_LINES, Writes
from raycluster_sdk.model.ray_api import JobInfo, JobStatus
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.runners.script import run_script

_BLOCK = 2**18
# Each file goes after its size, and is opened first, since it may be replaced or grow meanwhile.
_SEND = r"""
send() {
    local size
    if { size=$(stat -Lc %s /dev/fd/3) && ((size = size < $2 ? size : $2, 1)) && echo "$size" &&
        { tail -c "$size" <&3; head -c "$size" /dev/zero; } | head -c "$size"; } 2>/dev/null 3<"$1"
    then return; fi
    [[ ! -e $1 ]] && echo none || { echo "cannot read $1" >&2; exit 1; }
}
"""


def environment_script(environment: NodeEnvironment) -> str:
    """Bash that notes it in the node's folder. A full disk must not stop what follows."""
    text, draft = shlex.quote(environment.encode()), '"$state/environment.$$"'
    moving = f'printf %s {text} >{draft} && mv -f {draft} "$state/environment"'
    return f"(umask 077; {moving} || rm -f {draft}) 2>/dev/null\n"


async def recall(shell: NodeShell, names: Collection[str]) -> dict[str, bytes]:
    found = await _read(shell, "reading its memory", list(map(_path, names)), 2**40)
    return {name: data for name, data in zip(names, found, strict=True) if data is not None}


async def remember(shell: NodeShell, writes: Writes) -> None:
    contents, lines = list[bytes](), list[str]()
    for verb, files in (("replace", writes.replace), ("append", writes.append)):
        for name, content in files.items():
            if content is None:
                lines.append(f"rm -f -- {_path(name)}")
            else:
                lines.append(f"{verb} {len(contents)} {_path(name)}")
                contents.append(content)

    async def archive() -> AsyncIterator[bytes]:
        data = await asyncio.to_thread(_archive, contents)
        for start in range(0, len(data), _BLOCK):
            yield data[start : start + _BLOCK]

    script = shell.preamble + node_script("remember", most_lines=MOST_LINES)
    script += "".join(f"{line} || exit\n" for line in ("begin", *lines))
    await run_script(shell.runner, shell.spec.name, "writing its memory", script, archive())


async def forget(shell: NodeShell) -> None:
    """For a host that keeps a cluster's memory, and has no node of it."""
    script = node_script("bootstrap_file", home="")
    await shell.script("cleaning up", script + node_script("remove"))


async def job_traces(shell: NodeShell, latest: str, job: str, *, earlier: bool) -> Traces:
    script = node_script(
        "job_traces", latest=latest, job=job, earlier="1" * earlier, most=MOST_JOBS
    )
    parts = (await shell.script("looking for jobs", script)).split(b"\0")
    jobs = await asyncio.to_thread(lambda: list(_jobs(b"\n".join(parts[::2]))))
    listing = b"".join(parts[1::2])
    exits = re.findall(r"(?m)^Job (\S+) .* code (\d+)$", listing.decode(errors="replace"))
    return Traces(
        [x for x in jobs if job in ("", x.id)],
        [x for x in _logs(listing) if job in ("", x.job)],
        # From 128 on, a signal has ended it, which may have been ours.
        {name: int(code) for name, code in exits if job in ("", name) and int(code) < 128},
    )


async def job_logs(shell: NodeShell, logs: Sequence[LogFile]) -> list[bytes | None]:
    return await _read(shell, "reading jobs' logs", [shlex.quote(x.path) for x in logs], LOG_BYTES)


def _path(name: str) -> str:
    folder = "$node_folder" if name.startswith(LASTING) else "$state"
    return f'"{folder}"/{shlex.quote(name)}'


async def _read(
    shell: NodeShell, purpose: str, paths: Sequence[str], limit: int
) -> list[bytes | None]:
    """The end of each file; None for one that is missing. `paths` are words of bash."""
    script = _SEND + "".join(f"send {path} {limit}\n" for path in paths)
    stream = io.BytesIO(await shell.script(purpose, script))
    sizes = (stream.readline().strip() for _ in paths)
    return [stream.read(int(size)) if size.isdigit() else None for size in sizes]


def _archive(contents: Sequence[bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:") as tar:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(str(number))
            member.size, member.mode = len(content), 0o600
            tar.addfile(member, io.BytesIO(content))
        # Without the padding to a whole record, which is 10 kB.
        size = tar.offset + 2 * tarfile.BLOCKSIZE
    return archive.getvalue()[:size]


def _jobs(events: bytes) -> Iterator[JobInfo]:
    for line in events.splitlines():
        # A crash may have cut a line short.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            event = json.loads(line)["event_data"]
            runtime_env = json.loads(event.get("runtime_env_json") or "null") or {}
            yield JobInfo(
                id=event["submission_job_id"],
                entrypoint=event["entrypoint"],
                status=JobStatus(event["status"]),
                message=event.get("message", ""),
                exit_code=event.get("driver_exit_code"),
                metadata=event.get("metadata", {}),
                env=runtime_env.get("env_vars") or {},
                started=int(event.get("start_time", 0)),
            )


def _logs(listing: bytes) -> Iterator[LogFile]:
    for line in listing.decode(errors="surrogateescape").split("\n"):
        with contextlib.suppress(ValueError):
            written, size, path = line.split(" ", 2)
            job = path.rpartition("/")[2].removeprefix("job-driver-").removesuffix(".log")
            yield LogFile(job=job, path=path, size=int(size), written=int(float(written) * 1000))
