"""What `squeue` and our notes say of a cluster's jobs. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping

import attrs

from raycluster_sdk.config.machines import sbatch_options
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.names import HEAD, digest, slug

_ENDINGS = {
    "BOOT_FAIL": "its node failed to boot",
    "CANCELLED": "it was cancelled",
    "COMPLETED": "its script ended",
    "COMPLETING": "it is ending",
    "DEADLINE": "it could not start before its deadline",
    "FAILED": "its script failed",
    "NODE_FAIL": "its node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    "PREEMPTED": "it was preempted",
    "REVOKED": "it was revoked",
    "STAGE_OUT": "it is ending",
    "TIMEOUT": "it reached its time limit",
}
_STARTED = ("RUNNING", "SIGNALING", "RESIZING")
_PAUSED = ("SUSPENDED", "STOPPED")
_OVER_TIME_LIMIT = (
    "PartitionTimeLimit",
    "QOSMaxWallDurationPerJobLimit",
    "AssocMaxWallDurationPerJobLimit",
)
_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
# Even a drain that waits for nothing needs a moment.
_SHORTEST_DRAIN_S = 30
_LONGEST_DRAIN_S = 10**8


@attrs.frozen
class Job:
    id: int
    node: str
    state: str
    reason: str
    host: str
    seconds_left: int | None
    limit: int | None

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def is_paused(self) -> bool:
        return self.state in _PAUSED

    @property
    def pending(self) -> str:
        """A state that we do not know is taken for a wait."""
        if self.has_ended or self.is_paused or self.state in _STARTED:
            return ""
        reason = "" if self.reason == "None" else self.reason
        return reason or ("not yet scheduled" if self.state == "PENDING" else self.state)


@attrs.frozen
class Note:
    """What was written down when a node's job was submitted."""

    job: int
    options: str
    drain_s: int
    # The last line that the job's script printed.
    said: str

    def is_near_limit(self, job: Job) -> bool:
        """By the same rule as in job.sh."""
        if job.seconds_left is None or job.limit is None:
            return False
        return job.seconds_left <= min(self.drain_s, job.limit // 3)


@attrs.frozen
class Queue:
    # The oldest first.
    jobs: tuple[Job, ...]
    notes: dict[str, Note]

    def living(self) -> dict[str, Job]:
        """By node. A second job of one node gets another name, so that a plan removes it."""
        found: dict[str, Job] = {}
        for job in self.jobs:
            if not job.has_ended:
                found[f"{job.node}@{job.id}" if job.node in found else job.node] = job
        return found

    def job(self, number: int) -> Job | None:
        return next((job for job in self.jobs if job.id == number), None)


def name_prefix(config: ClusterConfig) -> str:
    """A job's name is this and its node's. No slug has a colon."""
    return f"ray:{slug(config.cluster_name)}:"


def options_digest(config: ClusterConfig, node: str) -> str:
    return digest(sbatch_options(config, _group(node)), 12)


def why_blocked(config: ClusterConfig, job: Job) -> str:
    """Why a pending job can never start. With several partitions, the reason is only one's."""
    partitions = str(sbatch_options(config, _group(job.node)).get("partition", ""))
    if job.pending not in _OVER_TIME_LIMIT or "," in partitions:
        return ""
    return f"its time is above Slurm's limit ({job.pending}); lower `time` in sbatch and call up()"


def why_too_long(options: Mapping[str, object], said: str) -> str:
    """Most sites take a job over its partition's limit, and keep it queued. See try_out.sh."""
    limit = re.search(r"(?m)^limit (\S+) of (.+)$", said)
    may_exceed = any(options.get(name) for name in ("qos", "reservation", "time-min"))
    if not limit or may_exceed or "," in str(options.get("partition")):
        return ""
    wanted, most = _asked_seconds(str(options.get("time"))), _seconds(limit[1])
    if wanted is None or most is None or wanted <= most:
        return ""
    return (
        f"its time, {options['time']}, is above the {limit[1]} that partition {limit[2]} allows."
        " Lower `time` in sbatch, or name a `qos` that lifts the limit"
    )


def _group(node: str) -> str | None:
    return None if node == HEAD else node.rpartition("-")[0]


def drain_seconds(config: ClusterConfig) -> int:
    return int(min(max(config.update.drain_timeout_s, _SHORTEST_DRAIN_S), _LONGEST_DRAIN_S))


def ending(state: str, said: str = "") -> str:
    """`state` is a word of `squeue`, or such as `CANCELLED by 1000` from `sacct`."""
    word = state.partition(" ")[0]
    if word not in _ENDINGS:
        return "it has ended, and Slurm no longer says why"
    return f"{_ENDINGS[word]}, {state}" + (f": {said}" if word == "FAILED" and said else "")


def parse_queue(config: ClusterConfig, output: str) -> Queue:
    name = re.escape(name_prefix(config))
    rows = re.findall(
        rf"(?m)^job\|(\d+)\|(\w+)\|([^|\n]*)\|([^|\n]*)\|([^|\n]*)\|([^|\n]*)\|{name}([\w.-]+)$",
        output,
    )
    jobs = [
        Job(int(number), node, state, reason, host, _seconds(left), _seconds(limit))
        for number, state, reason, host, left, limit, node in rows
    ]
    notes = {
        node: Note(int(number), options, int(drain_s), said)
        for node, number, options, drain_s, said in re.findall(
            r"(?m)^note\|([\w.-]+)\|(\d+)\|(\w+)\|(\d+)\|(.*)$", output
        )
    }
    return Queue(tuple(sorted(jobs, key=lambda job: job.id)), notes)


def _seconds(text: str) -> int | None:
    """None for a word such as UNLIMITED."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _asked_seconds(text: str) -> int | None:
    """To `sbatch`, a lone number is minutes, and what follows the days starts with hours."""
    if match := re.fullmatch(r"(\d+-\d+)(:\d+)?", text):
        return _seconds(f"{match[1]}{match[2] or ':0'}:0")
    return _seconds(f"{text}:0" if text.isdecimal() else text)
