"""The provider that runs each node as a Slurm job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import Ticks, now
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import DeadlineError
from raycluster_sdk.model.lease import TAKEN_DOWN, Forecast
from raycluster_sdk.model.names import HEAD, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.machine import Connect, Machine
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.providers.slurm.commands import LoginNode, LoginNodes, read_allocation
from raycluster_sdk.providers.slurm.queue import (
    Job,
    JobId,
    Note,
    Queue,
    ending,
    name_prefix,
    options_digest,
    why_blocked,
)
from raycluster_sdk.providers.slurm.runner import JobRunner
from raycluster_sdk.providers.sourced import ByCluster, SourceProvider
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import script_with

# A cancelled job stays COMPLETING for as long as its node's epilog takes, or the node is down.
_COMPLETING_S = 45
_CANCEL_S = 120
_OUTDATED = "it was submitted with other sbatch options"


class SlurmProvider(SourceProvider):
    """The provider for `provider.type: slurm`: one job for each node, through a login node.

    `Cluster` makes this provider by itself, so construct one only to share connections.
    """

    def __init__(self) -> None:
        self._compose(lambda connections: Slurm(connections.runner))


class Slurm:
    """The `HostSource` of Slurm. Jobs are found by their names."""

    def __init__(self, connect: Connect) -> None:
        self._connect, self._logins = connect, LoginNodes()
        self._queues = ByCluster(lambda config: self._login(config).read_queue())
        # By login node and job: how it ended, why it cannot answer, and its node's address.
        self._endings: dict[tuple[str, JobId], str] = {}
        self._obstacles: dict[tuple[str, JobId], str] = {}
        self._addresses: dict[tuple[str, JobId], str] = {}

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        login, queue = self._login(config), await self._queues.of(config).get()
        living = queue.living()
        await self._learn_addresses(login, living.values())
        found = {node: self._machine(login, node, job, queue) for node, job in living.items()}
        for node, note in queue.notes.items():
            if node not in found:
                found[node] = Machine(
                    id=str(note.job),
                    lost=note.given_back
                    or await self._cause(login, note, queue.job(node, note.job.number)),
                    outdated=_OUTDATED * (note.options != options_digest(config, node)),
                    released=note.released,
                    given_back=note.given_back,
                    saved_logs=f"{queue.logs}/{node}",
                )
        ended = TAKEN_DOWN * queue.is_down
        return {
            node: attrs.evolve(machine, ended=ended, set_down=login.set_down)
            for node, machine in found.items()
        }

    async def forecast(self, specs: Sequence[NodeSpec]) -> Forecast:
        config = specs[0].config
        queue = await self._queues.of(config).get(max_age=5)
        queued = {node for node, job in queue.living().items() if job.pending}
        alike: dict[str, list[NodeSpec]] = {}
        for spec in specs:
            options, note = options_digest(config, spec.name), queue.notes.get(spec.name)
            # Trying a queued job again could only fail on a limit that it fills itself.
            if spec.name not in queued or (note and note.options != options):
                alike.setdefault(options, []).append(spec)
        notes = []
        for first, *others in alike.values():
            if delay := await self._login(config).try_out(first):
                more = f" and {len(others)} more" if others else ""
                notes.append(f"{first.name}{more} may have to wait: {delay}")
        return Forecast(notes=tuple(notes))

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        """The head is queued first, so that it starts first."""
        for spec in sorted(specs, key=lambda spec: not spec.is_head):
            await self._login(spec.config).submit(spec)

    async def release(self, spec: NodeSpec) -> None:
        login, queues = self._login(spec.config), self._queues.of(spec.config)
        queue = await queues.get()
        note = queue.notes.get(spec.name)
        noted = queue.job(spec.name, note.job.number) if note else None
        job = queue.living().get(spec.name, noted)
        began = now()
        if job:
            await login.cancel(spec.name, job.id)
        async for _ in Ticks(0.5, 5):
            if job is None or (job.has_ended and job.state != "COMPLETING"):
                break
            waited = now() - began
            if job.has_ended and waited > _COMPLETING_S:
                break
            if waited > _CANCEL_S:
                state = job.obstacle or f"{job.id} is still {job.state}"
                raise DeadlineError(f"{spec.name}: {state}, {_CANCEL_S} s after scancel")
            job = (await queues.get(max_age=0.4)).job(job.node, job.id.number)
        await login.clean_up(spec)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """In the home folder, since callers may come through different login nodes."""
        shell = NodeShell(spec, self._login(spec.config).runner)
        await hold_lock(shell, holder, acquired, in_home=True)

    def _login(self, config: ClusterConfig) -> LoginNode:
        return self._logins.of(config, self._connect)

    async def _learn_addresses(self, login: LoginNode, jobs: Iterable[Job]) -> None:
        new = [job for job in jobs if job.host and (login.name, job.id) not in self._addresses]
        for cluster in {job.id.cluster for job in new}:
            there = [job for job in new if job.id.cluster == cluster]
            found = await login.addresses(cluster, {job.host for job in there})
            self._addresses |= {(login.name, job.id): found[job.host] for job in there}

    def _machine(self, login: LoginNode, node: str, job: Job, queue: Queue) -> Machine:
        key, note = (login.name, job.id), queue.notes.get(node)
        note = note if note and note.job.number == job.id.number else None
        outdated = _OUTDATED if note and note.options != options_digest(login.config, node) else ""
        released = bool(note and note.released)
        if job.pending:
            return Machine(
                id=str(job.id),
                pending=job.pending,
                outdated=outdated,
                blocked="" if outdated else why_blocked(login.config, job),
                released=released,
            )
        self._obstacles[key] = job.obstacle
        expiring = "its time limit is near" if note and note.is_near_limit(job) else ""

        def reach(connect: Connect) -> CommandRunner:
            bridge = functools.partial(self._logins.of(login.config, connect).bridge, job.id)
            return JobRunner(node, bridge, lambda: self._obstacles[key])

        return Machine(
            id=str(job.id),
            host=Login(name=node, address=self._addresses.get(key, node)),
            outdated=outdated,
            expiring="it is being preempted" if job.is_preempted else expiring,
            seconds_left=job.seconds_left,
            released=released,
            connect_via=reach,
            measure=functools.partial(read_allocation, job),
            disposable=True,
            is_job=True,
            release_command=_leaving(login.config, node),
        )

    async def _cause(self, login: LoginNode, note: Note, job: Job | None) -> str:
        key = login.name, note.job
        if job is not None and job.state == "COMPLETING":
            return ending(job.state)
        if job is not None and job.state != "REVOKED":
            self._endings[key] = job.state
        elif key not in self._endings:
            self._endings[key] = await login.final_state(note.job)
        return ending(self._endings[key], note.said)


def _leaving(config: ClusterConfig, node: str) -> str:
    names = {"cluster": slug(config.cluster_name), "prefix": name_prefix(config), "node": node}
    return script_with("providers.slurm", "leave", **names, is_head="1" * (node == HEAD))
