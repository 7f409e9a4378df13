"""What `squeue` and our notes say of a cluster's jobs. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import attrs

from raycluster_sdk.config.hosts import worker_bounds
from raycluster_sdk.config.machines import sbatch_options
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.names import HEAD, digest, slug
from raycluster_sdk.model.supervisor import ending_of

# A job's sbatch options, by their full names.
Options = Mapping[str, str]
# What list.sh asks `squeue` for, in the order in which `_job` takes it.
FIELDS = (
    *("JobID", "State", "Reason", "NodeList", "TimeLeft", "TimeLimit", "EndTime", "PreemptTime"),
    *("tres-alloc", "Cluster", "Origin", "SiblingsActive", "Name"),
)
# The options whose values we read.
_READ = (
    *("clusters", "constraint", "cpus-per-gpu", "cpus-per-task", "exclude", "gpus", "gres"),
    *("gpus-per-node", "gpus-per-task", "mem", "mem-per-cpu", "mem-per-gpu", "mincpus", "qos"),
    *("nodelist", "ntasks", "ntasks-per-node", "partition", "reservation", "time", "time-min"),
)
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
# Ours, for a job that its federation has passed to a cluster that does not answer.
_UNSEEN = "UNSEEN"
_PAUSED = ("SUSPENDED", "STOPPED", _UNSEEN)
_OVER_TIME_LIMIT = (
    "PartitionTimeLimit",
    "QOSMaxWallDurationPerJobLimit",
    "AssocMaxWallDurationPerJobLimit",
)
_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
# Even a drain that waits for nothing needs a moment.
_SHORTEST_DRAIN_S = 30
_LONGEST_DRAIN_S = 10**8
# A site that does not count memory gives its nodes 1 MB.
_LEAST_MEGABYTES = 100


@attrs.frozen
class JobId:
    """Each of a site's clusters numbers its own jobs. No `cluster` means the login node's."""

    number: int
    cluster: str = ""

    @property
    def where(self) -> list[str]:
        """The arguments that lead one of Slurm's commands there."""
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def __str__(self) -> str:
        return f"job {self.number}" + (f" on {self.cluster}" if self.cluster else "")


@attrs.frozen
class Job:
    id: JobId
    node: str
    state: str
    reason: str
    host: str
    seconds_left: int | None
    limit: int | None
    # Whether it runs on its grace time.
    is_preempted: bool
    # 0 if Slurm does not say.
    megabytes: int

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def obstacle(self) -> str:
        """Why a job that has started cannot answer for now."""
        if self.state == _UNSEEN:
            return f"Slurm's cluster {self.id.cluster} has the job, and does not answer"
        return f"Slurm has suspended {self.id}" if self.state in _PAUSED else ""

    @property
    def pending(self) -> str:
        """A state that we do not know is taken for a wait."""
        if self.has_ended or self.obstacle or self.state in _STARTED:
            return ""
        reason = "" if self.reason == "None" else self.reason
        return reason or ("not yet scheduled" if self.state == "PENDING" else self.state)


@attrs.frozen
class Note:
    """What was written down when a node's job was submitted."""

    job: JobId
    options: str
    drain_s: int
    # The last line that the job's script printed.
    said: str
    # Whether we have begun to give the job back.
    released: bool
    # When and why its supervisor did that.
    given_back: str = ""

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
    # On the login node, the folder to which jobs copy Ray's logs as they end.
    logs: str = ""
    # Whether `down` has begun.
    is_down: bool = False

    def living(self) -> dict[str, Job]:
        """By node. A second job of one node gets another name, so that a plan removes it."""
        found: dict[str, Job] = {}
        for job in self.jobs:
            if not job.has_ended:
                found[f"{job.node}@{job.id.number}" if job.node in found else job.node] = job
        return found

    def job(self, node: str, number: int) -> Job | None:
        """The cluster is not compared, since a federation moves jobs."""
        return next((x for x in self.jobs if (x.node, x.id.number) == (node, number)), None)


def name_prefix(config: ClusterConfig) -> str:
    """A job's name is this and its node's. No slug has a colon."""
    return f"ray:{slug(config.cluster_name)}:"


def options_digest(config: ClusterConfig, node: str) -> str:
    return digest(sbatch_options(config, _group(node)), 12)


def options_of(config: ClusterConfig, group: str | None) -> Options:
    """Those that we read. sbatch takes any abbreviation that fits one option alone."""
    found = {}
    for name, value in sbatch_options(config, group).items():
        fitting = [name] if name in _READ else [x for x in _READ if x.startswith(name)]
        if len(fitting) == 1 and value is not False:
            found[fitting[0]] = str(value)
    return found


def clusters_asked(config: ClusterConfig) -> set[str]:
    """As list.sh takes them."""
    groups = (None, *worker_bounds(config))
    return {options_of(config, group).get("clusters") or "." for group in groups}


def why_blocked(config: ClusterConfig, job: Job) -> str:
    """Why a pending job can never start. With several partitions, the reason is only one's."""
    partitions = options_of(config, _group(job.node)).get("partition", "")
    if job.pending not in _OVER_TIME_LIMIT or "," in partitions:
        return ""
    return f"its time is above Slurm's limit ({job.pending}); lower `time` in sbatch and call up()"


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
    """From the output of list.sh."""
    now = int(re.findall(r"(?m)^now\|(\d+)$", output)[-1])
    row = rf"(?m)^job\|([^|\n]+)\|(\d+)\|((?:[^|\n]*\|){{{len(FIELDS) - 2}}})"
    rows = re.findall(rf"{row}{re.escape(name_prefix(config))}([\w.-]+)\|?$", output)
    # A job may be listed under two names of its cluster, and by each cluster of a federation.
    jobs: dict[tuple[str, str], Job] = {}
    for place, number, rest, node in sorted(rows):
        *fields, cluster, origin, siblings, _ = rest.split("|")
        is_federated = origin not in ("NA", "N/A", "")
        job = _job(JobId(int(number), cluster * (is_federated or place != ".")), node, fields, now)
        if job.state == "REVOKED" and cluster == origin and job.seconds_left != 0:
            job = attrs.evolve(job, id=JobId(job.id.number, siblings), state=_UNSEEN)
        key = number, "" if is_federated else cluster
        jobs[key] = min(jobs.get(key, job), job, key=_vagueness)
    released = re.findall(r"(?m)^released\|(.+)$", output)
    reports = dict(re.findall(r"(?m)^report\|([\w.-]+)\|(.*)$", output))
    notes = {
        node: Note(
            JobId(int(number), cluster),
            options,
            int(drain_s),
            said,
            node in released,
            ending_of(reports.get(node, "")),
        )
        for node, number, cluster, options, drain_s, said in re.findall(
            r"(?m)^note\|([\w.-]+)\|(\d+)(?:;([\w.-]+))?\|(\w+)\|(\d+)\|(.*)$", output
        )
    }
    ordered = tuple(sorted(jobs.values(), key=lambda job: job.id.number))
    logs = "".join(re.findall(r"(?m)^logs\|(.+)$", output)[-1:])
    return Queue(ordered, notes, logs, is_down="down|" in output.splitlines())


def _job(job_id: JobId, node: str, fields: Sequence[str], now: int) -> Job:
    state, reason, host, time_left, limit, end, preempted, allocated = fields
    left = seconds(time_left)
    # A preemption moves only the end. So does the end of a job that a sibling ran.
    if end.isdecimal() and (preempted.isdecimal() or state == "REVOKED"):
        left = max(int(end) - now, 0)
    memory = megabytes("".join(re.findall(r"(?:^|,)mem=([^,]+)", allocated)))
    memory = memory if memory >= _LEAST_MEGABYTES else 0
    return Job(
        job_id, node, state, reason, host, left, seconds(limit), preempted.isdecimal(), memory
    )


def _vagueness(job: Job) -> tuple[bool, ...]:
    """Of a federation's copies of a job, the one that ran tells the most."""
    return job.state == "REVOKED", job.state == _UNSEEN, job.state == "PENDING"


def megabytes(text: str) -> int:
    """0 for what is no size."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)B?", text.upper())):
        return 0
    return int(float(match[1]) * 1024.0 ** ("KMGTP".index(match[2] or "M") - 1))


def seconds(text: str) -> int | None:
    """None for a word such as UNLIMITED."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest
