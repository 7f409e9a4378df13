"""The fake provider's model of a running Ray."""

from __future__ import annotations

import asyncio
import fnmatch
import itertools
import math
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.errors import JobError, RayClusterError
from raycluster_sdk.fake.serve import FakeServe
from raycluster_sdk.model import serve
from raycluster_sdk.model.ray_api import (
    Deployment,
    JobInfo,
    JobRequest,
    JobStatus,
    Load,
    RayNode,
    Work,
)
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.secrets import Redactor, secret_values
from raycluster_sdk.model.serve import Application, ServeState
from raycluster_sdk.model.state import Node

_TAIL_PAUSE_S = 0.02
HEAD_DIED = "the head died"
# Each job gets a moment of its own.
_MILLISECONDS = itertools.count(time.time_ns() // 10**6)


@attrs.frozen
class Scripted:
    pattern: str
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0
    files: Mapping[str, bytes] = attrs.field(factory=dict)


def scripted(outcomes: Sequence[Scripted], text: str) -> Scripted | None:
    """The latest script that matches. A list's program comes in quotes, which it may leave out."""
    forms = (text, re.sub(r"^'([\w@%+=:,./-]+)'(?= |$)", r"\1", text))
    return next(
        (
            each
            for each in reversed(outcomes)
            if any(each.pattern == x or fnmatch.fnmatchcase(x, each.pattern) for x in forms)
        ),
        None,
    )


async def play(outcome: Scripted, stdout: Sink, stderr: Sink) -> None:
    for sink, text in ((stdout, outcome.stdout), (stderr, outcome.stderr)):
        if text:
            await sink(text.encode())
    await asyncio.sleep(outcome.seconds)


def unscripted(method: str, text: str, node: Node, env: Mapping[str, str]) -> RayClusterError:
    redact = Redactor.of(node.spec.config, node.head.token, *secret_values(env))
    return RayClusterError(f"the fake has no {method}() script for: {redact(text)}")


@attrs.define
class _Job:
    info: JobInfo
    outcome: Scripted
    ends: float


@attrs.define
class _Application:
    target: int
    load_seconds: float
    # When each replica is ready, by its node's id.
    replicas: dict[str, float] = attrs.field(factory=dict)

    def application(self, name: str) -> Application:
        running = self.deployment(name).running
        state = serve.RUNNING if running == self.target else "DEPLOYING"
        counts = serve.Deployment(name, running, self.target, self.target)
        return Application(name, state, declared=False, route=f"/{name}", deployments=(counts,))

    def deployment(self, name: str) -> Deployment:
        running = sum(ready <= now() for ready in self.replicas.values())
        starting = len(self.replicas) - running
        return Deployment(
            application=name, name=name, running=running, starting=starting, target=self.target
        )


@attrs.define
class FakeRay:
    """One life of a Ray's state. Time passes when somebody looks."""

    job_scripts: Sequence[Scripted]
    # Takes the files that a finished job has written.
    write: Callable[[Mapping[str, bytes]], None]
    serve: FakeServe
    head_id: str = ""
    session: str = attrs.field(factory=lambda: secrets.token_hex(8))
    demand: Load = attrs.field(factory=Load)
    alive: dict[str, RayNode] = attrs.field(factory=dict)
    # Tasks and actors: when each ends, and what it holds.
    placed: dict[Work, tuple[float, Mapping[str, float]]] = attrs.field(factory=dict)
    placement_groups: list[set[str]] = attrs.field(factory=list)
    draining: set[str] = attrs.field(factory=set)
    packages: set[str] = attrs.field(factory=set)
    submitted: dict[str, _Job] = attrs.field(factory=dict)
    applications: dict[str, _Application] = attrs.field(factory=dict)

    @property
    def working_dir(self) -> str:
        return f"/tmp/ray/session_{self.session}/working_dir"

    def deploy(self, name: str, replicas: int, load_seconds: float) -> None:
        application = self.applications.setdefault(name, _Application(replicas, 0))
        application.target = replicas
        self.serve.port = self.serve.port or 8000
        self.settle()
        application.load_seconds = load_seconds

    def serve_work(self) -> list[Work]:
        deployments = tuple(each.deployment(name) for name, each in self.applications.items())
        deployments += tuple(
            Deployment(
                application=application.name,
                name=each.name,
                running=each.running,
                starting=self.serve.count(application.name, each.name) - each.running,
                target=each.wanted,
            )
            for application in self.serve.applications()
            for each in application.deployments
        )
        controller = Work(
            "actor", "serve", "ServeController", self.head_id, deployments=deployments
        )
        replicas = [
            Work("actor", f"{name}-{node_id}", name, node_id, application=name, class_name=name)
            for name, each in self.applications.items()
            for node_id in each.replicas
        ]
        replicas += [
            Work(
                "actor",
                x.id,
                x.deployment,
                x.node_id,
                application=x.application,
                class_name=x.deployment,
            )
            for x in self.serve.replicas
        ]
        return [controller, *replicas] if deployments else []

    def end_raylet(self, node_id: str) -> None:
        self.settle()
        self.alive.pop(node_id, None)
        self.draining.discard(node_id)
        self.placed = {work: use for work, use in self.placed.items() if work.node != node_id}

    def lose(self, node_id: str) -> None:
        self.end_raylet(node_id)
        for job in self.submitted.values() if node_id == self.head_id else ():
            if not job.info.status.is_terminal:
                job.info = attrs.evolve(job.info, status=JobStatus.FAILED, message=HEAD_DIED)

    def settle(self) -> None:
        moment = now()
        self.placed = {work: use for work, use in self.placed.items() if use[0] > moment}
        for node_id in self.draining - {work.node for work in self.placed}:
            self.alive.pop(node_id, None)
            self.draining.discard(node_id)
        for each in self.applications.values():
            # A replica leaves a draining node by itself, whether or not another node has room.
            usable = [x for x in self.alive if x != self.head_id and x not in self.draining]
            places = sorted(usable, key=lambda x: x not in each.replicas)[: each.target]
            each.replicas = {x: each.replicas.get(x, moment + each.load_seconds) for x in places}
        if self.serve.port:
            self.serve.settle(self._room())
        for job in self.submitted.values():
            if job.ends <= moment and not job.info.status.is_terminal:
                code = job.outcome.exit_code
                status = JobStatus.FAILED if code else JobStatus.SUCCEEDED
                message = f"the entrypoint ended with exit code {code}"
                job.info = attrs.evolve(job.info, status=status, exit_code=code, message=message)
                self.write(job.outcome.files)

    def _room(self) -> dict[str, dict[str, float]]:
        room = {key: dict(x.resources) for key, x in self.alive.items() if key not in self.draining}
        for work, (_, resources) in self.placed.items():
            for name, amount in resources.items() if work.node in room else ():
                room[work.node or ""][name] = room[work.node or ""].get(name, 0) - amount
        return room


@attrs.frozen
class FakeApi:
    """`reach` returns the Ray that the head runs now, or raises `UnreachableError`."""

    reach: Callable[[], FakeRay]
    # Its config tells which texts in an error are secrets.
    head: Node

    def _ray(self) -> FakeRay:
        ray = self.reach()
        ray.settle()
        return ray

    async def nodes(self, node_id: str | None = None) -> Sequence[RayNode]:
        alive = self._ray().alive
        if node_id is None:
            return list(alive.values())
        return [alive[node_id]] if node_id in alive else []

    async def accepts_jobs(self, head_id: str) -> bool:
        return head_id in self._ray().alive

    async def work(self, node_id: str | None = None) -> Sequence[Work]:
        ray = self._ray()
        running = [job.info for job in ray.submitted.values() if not job.info.status.is_terminal]
        jobs = [Work("job", job.id, job.entrypoint, ray.head_id) for job in running]
        return [x for x in (*jobs, *ray.placed, *ray.serve_work()) if node_id in (None, x.node)]

    async def placement_groups(self) -> Sequence[Collection[str]]:
        ray = self._ray()
        return [group & ray.alive.keys() for group in ray.placement_groups]

    async def metrics_ports(self) -> Mapping[str, int]:
        """Every node of the fake takes the port that it is given."""
        return {}

    async def load(self) -> Load | None:
        ray = self._ray()
        used: dict[str, dict[str, float]] = {node_id: {} for node_id in ray.alive}
        for work, (_, resources) in ray.placed.items():
            on_node = used[work.node or ""]
            for name, amount in resources.items():
                on_node[name] = on_node.get(name, 0) + amount
        return attrs.evolve(ray.demand, used=used, time=time.time())

    async def applications(self) -> Sequence[Application]:
        return (await self.serve()).applications

    async def serve(self) -> ServeState:
        ray = self._ray()
        by_hand = [each.application(name) for name, each in ray.applications.items()]
        return ServeState(
            applications=(*ray.serve.applications(), *by_hand),
            capacity=ray.serve.capacity,
            port=ray.serve.port,
        )

    async def deploy(self, document: Mapping[str, Any]) -> None:
        self._ray().serve.deploy(document)

    async def set_capacity(self, percent: float | None) -> None:
        self._ray().serve.capacity = percent

    async def has_package(self, name: str) -> bool:
        return name in self._ray().packages

    async def put_package(self, name: str, archive: bytes) -> None:
        self._ray().packages.add(name)

    async def submit(self, request: JobRequest) -> None:
        ray = self._ray()
        if request.id in ray.submitted:
            raise JobError(f"a job {request.id} already exists")
        outcome = scripted(ray.job_scripts, request.entrypoint)
        env = request.runtime_env.get("env_vars", {})
        if outcome is None:
            raise unscripted("on_job", request.entrypoint, self.head, env)
        if "working_dir" in request.runtime_env:
            files = {
                path if path.startswith(("/", "~")) else f"{ray.working_dir}/{path}": content
                for path, content in outcome.files.items()
            }
            outcome = attrs.evolve(outcome, files=files)
        info = JobInfo(
            id=request.id,
            entrypoint=request.entrypoint,
            status=JobStatus.RUNNING,
            metadata=request.metadata,
            env=env,
            started=next(_MILLISECONDS),
        )
        ray.submitted[request.id] = _Job(info, outcome, now() + outcome.seconds)

    async def job(self, job_id: str) -> JobInfo | None:
        job = self._ray().submitted.get(job_id)
        return job.info if job else None

    async def jobs(self) -> Sequence[JobInfo]:
        return [job.info for job in self._ray().submitted.values()]

    async def logs(self, job_id: str) -> str:
        job = self._ray().submitted.get(job_id)
        return job.outcome.stdout if job else ""

    async def tail(self, job_id: str) -> AsyncGenerator[str, None]:
        yield await self.logs(job_id)
        while (job := await self.job(job_id)) and not job.status.is_terminal:
            await asyncio.sleep(_TAIL_PAUSE_S)

    async def stop(self, job_id: str) -> None:
        job = self._ray().submitted[job_id]
        if not job.info.status.is_terminal:
            job.info, job.ends = attrs.evolve(job.info, status=JobStatus.STOPPED), math.inf
