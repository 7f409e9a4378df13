"""The provider that runs each node as a Slurm job."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence

from raycluster_sdk.concurrency import Ticks
from raycluster_sdk.config.hosts import Login, login_to
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError, DeadlineError
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.machine import Connect, Machine
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.providers.slurm.commands import LoginNode, read_allocation
from raycluster_sdk.providers.slurm.queue import (
    Job,
    Note,
    Queue,
    ending,
    options_digest,
    why_blocked,
)
from raycluster_sdk.providers.slurm.runner import KeeperRunner
from raycluster_sdk.providers.sourced import ByCluster, SourceProvider
from raycluster_sdk.runners.protocol import CommandRunner

_THIS_MACHINE = Login(name="this machine", address="localhost", direct=True)
# A cancelled job stays COMPLETING for as long as its node's epilog takes, or the node is down.
_COMPLETING_S = 45
_CANCEL_S = 120
# A machine's id is this and the number of its job.
_JOB = "job "


class SlurmProvider(SourceProvider):
    """The provider for `provider.type: slurm`: one job for each node, through a login node.

    `Cluster` makes this provider by itself, so construct one only to share connections.
    """

    def __init__(self) -> None:
        self._compose(lambda connections: Slurm(connections.runner))


class Slurm:
    """The `HostSource` of Slurm. Jobs are found by their names."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._queues = ByCluster(lambda config: self._login(config).read_queue())
        # By login node and job: how it ended, and whether it is suspended.
        self._endings: dict[tuple[str, int], str] = {}
        self._obstacles: dict[tuple[str, int], str] = {}

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        login, queue = self._login(config), await self._queues.of(config).get()
        found = {
            node: self._machine(login, node, job, queue) for node, job in queue.living().items()
        }
        for node, note in queue.notes.items():
            if node not in found:
                found[node] = Machine(
                    id=f"{_JOB}{note.job}", lost=await self._cause(login, note, queue)
                )
        return found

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
        job = queue.living().get(spec.name) or (queue.job(note.job) if note else None)
        began = time.monotonic()
        if job and not job.has_ended:
            await login.cancel(job.id)
        async for _ in Ticks(0.5, 5):
            if job is None or (job.has_ended and job.state != "COMPLETING"):
                break
            waited = time.monotonic() - began
            if job.has_ended and waited > _COMPLETING_S:
                break
            if waited > _CANCEL_S:
                raise DeadlineError(
                    f"{spec.name}: job {job.id} is still {job.state}, {_CANCEL_S} s after scancel"
                )
            job = (await queues.get(max_age=0.4)).job(job.id)
        await login.forget(spec)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """In the home folder, since callers may come through different login nodes."""
        shell = NodeShell(spec, self._login(spec.config).runner)
        await hold_lock(shell, holder, acquired, in_home=True)

    def _login(self, config: ClusterConfig) -> LoginNode:
        return _login_node(config, self._connect)

    def _machine(self, login: LoginNode, node: str, job: Job, queue: Queue) -> Machine:
        key, note = (login.name, job.id), queue.notes.get(node)
        note = note if note and note.job == job.id else None
        changed = note and note.options != options_digest(login.config, node)
        outdated = "it was submitted with other sbatch options" if changed else ""
        if job.pending:
            blocked = "" if outdated else why_blocked(login.config, job)
            return Machine(
                id=f"{_JOB}{job.id}", pending=job.pending, outdated=outdated, blocked=blocked
            )
        self._obstacles.pop(key, None)
        if job.is_paused:
            self._obstacles[key] = f"Slurm has suspended job {job.id}"

        def reach(connect: Connect) -> CommandRunner:
            bridge = functools.partial(_login_node(login.config, connect).bridge, job.id)
            return KeeperRunner(node, bridge, lambda: self._obstacles.get(key, ""))

        return Machine(
            id=f"{_JOB}{job.id}",
            host=Login(name=node, address=job.host),
            outdated=outdated,
            expiring="its time limit is near" if note and note.is_near_limit(job) else "",
            seconds_left=job.seconds_left,
            connect_via=reach,
            measure=functools.partial(read_allocation, node),
            disposable=True,
        )

    async def _cause(self, login: LoginNode, note: Note, queue: Queue) -> str:
        key, job = (login.name, note.job), queue.job(note.job)
        if job is not None and job.state == "COMPLETING":
            return ending(job.state)
        if job is not None:
            self._endings[key] = job.state
        elif key not in self._endings:
            self._endings[key] = await login.final_state(note.job)
        return ending(self._endings[key], note.said)


def _login_node(config: ClusterConfig, connect: Connect) -> LoginNode:
    if config.docker:
        raise ConfigError("containers are not supported on Slurm; remove `docker`")
    written = config.provider.login
    login = _THIS_MACHINE if written is None else login_to(config, written)
    return LoginNode(config, login.name, connect(login, config.auth))
