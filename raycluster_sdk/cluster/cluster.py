"""One cluster: its life cycle, commands, files and jobs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from raycluster_sdk.cluster.commands import (
    MAX_OUTPUT,
    CommandResult,
    OutputHandler,
    Request,
    run_on,
    run_on_all,
)
from raycluster_sdk.cluster.jobs import Job, persistently
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ApplyError,
    ConfigError,
    JobError,
    LockLostError,
    NotRunningError,
    RayClusterError,
)
from raycluster_sdk.events import EventStream, Listener
from raycluster_sdk.model.names import join_address
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.requests import Where
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.status import ClusterStatus
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.providers.registry import provider_for
from raycluster_sdk.updater.updater import Updater, check_config, check_plan

if TYPE_CHECKING:
    from raycluster_sdk.autoscale import Policy

LocalPath = str | os.PathLike[str]


class Cluster:
    """A handle that connects on first use. Leaving or closing it only disconnects."""

    def __init__(
        self,
        config: ClusterConfig,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> None:
        from raycluster_sdk.cluster.access import Access

        check_config(config)
        self._updater = Updater(
            provider_for(config) if provider is None else provider, on_event=on_event
        )
        self._access = Access(self._updater._session, config)
        if progress:
            from raycluster_sdk.display.progress import progress_listener

            self._access.session.hub.add(progress_listener())

    @property
    def config(self) -> ClusterConfig:
        return self._access.config

    @property
    def provider(self) -> Provider:
        return self._access.provider

    def __repr__(self) -> str:
        return f"<Cluster {self.config.cluster_name} ({self.config.provider.type})>"

    async def __aenter__(self) -> Self:
        await self._access.session.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Disconnect, and end forwards and event streams. The next call connects again."""
        self._access.forget()
        await self._updater.close()

    def events(self) -> EventStream:
        """An async iterator over the events from now on."""
        return self._updater.events()

    async def plan(self, config: ClusterConfig | None = None) -> Plan:
        """What it would take to match this cluster's config, or the given one. Only reads."""
        return await self._updater.plan(self._same_cluster(config))

    async def apply(self, plan: Plan, *, force: bool = False) -> ApplyResult:
        """Carry out a plan, whose config is then this cluster's. See `up` for `force`."""
        check_plan(plan)
        with self._changing_to(plan.config) as config:
            return await self._updater.apply(plan, config=config, force=force)

    async def up(self, config: ClusterConfig | None = None, *, force: bool = False) -> ApplyResult:
        """Plan and apply. `force` allows killing jobs on the head and taking over from others."""
        with self._changing_to(config) as config:
            return await self._updater.up(config, force=force)

    async def scale(self, count: int, *, group: str | None = None) -> ApplyResult:
        """Set a group's number of workers. The cluster remembers it."""
        with self._changing_to(None) as config:
            return await self._updater.scale(config, count, group=group)

    def autoscale(
        self, *, policy: Policy | None = None, interval: float = 2
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Follow Ray's demand for as long as the `async with` block runs."""
        from raycluster_sdk.cluster.autoscaler import autoscaling

        return autoscaling(self._updater, self._access, policy, interval)

    async def down(self) -> ApplyResult:
        """Stop and clean every node. Safe to repeat."""
        with self._changing_to(None) as config:
            return await self._updater.down(config)

    async def forget(self, host: str) -> None:
        """Give up on cleaning a removed host that is down."""
        await self._updater.forget(self.config, host)

    async def status(self) -> ClusterStatus:
        from raycluster_sdk.cluster.status import read_status

        return await read_status(self._access)

    async def wait_for(
        self, *, resources: Mapping[str, float] | None = None, timeout: float | None = None
    ) -> ClusterStatus:
        """Wait until Ray has these resources in all or, given none, until the cluster is ready.

        The default time-out is `update.ready_timeout_s`.
        """
        from raycluster_sdk.cluster.status import wait_for

        return await wait_for(self._access, resources, timeout)

    async def run(
        self,
        command: str | Sequence[str],
        node: str = "head",
        *,
        check: bool = True,
        env: Mapping[str, str] | None = None,
        where: Where = "auto",
        timeout: float | None = None,
        on_output: OutputHandler | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> CommandResult:
        """Run shell code, or a list of exact arguments. Cancelling kills all that it started."""
        request = Request(command, check, env, where, timeout, on_output, max_output)
        return await run_on(self._access, await self._access.node(node), request)

    async def run_all(
        self,
        command: str | Sequence[str],
        *,
        check: bool = True,
        env: Mapping[str, str] | None = None,
        where: Where = "auto",
        timeout: float | None = None,
        on_output: OutputHandler | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> dict[str, CommandResult]:
        """Run on every node at once. Without `check`, an unreachable node has exit code 255."""
        request = Request(command, check, env, where, timeout, on_output, max_output)
        return await run_on_all(self._access, request)

    async def upload(
        self,
        source: LocalPath,
        target: LocalPath,
        node: str = "head",
        *,
        excludes: Sequence[str] = (),
    ) -> None:
        """Copy a file, or a folder's contents, to a node."""
        tree = await self._access.session.scanner.scan(_local(source), excludes, hashed=False)
        await self.provider.upload(await self._access.node(node), tree, os.fspath(target))

    async def download(self, source: LocalPath, target: LocalPath, node: str = "head") -> None:
        """Copy a file, or a folder's contents, from a node."""
        found, into = await self._access.node(node), os.fspath(target).endswith("/")
        await self.provider.download(found, os.fspath(source), _local(target), into=into)

    async def download_logs(self, target: LocalPath, node: str = "head") -> None:
        """Copy Ray's logs of a node's latest start into a local folder."""
        found = await self._access.node(node)
        if not found.state.logs:
            raise NotRunningError(f"Ray has left no logs on {found.name}")
        await self.provider.download(found, found.state.logs, _local(target), into=False)

    async def forward(
        self, port: int, node: str = "head", *, host: str = "127.0.0.1", local_port: int = 0
    ) -> tuple[str, int]:
        """A host and port on this machine that lead to `host:port` as the node sees it."""
        if port not in range(1, 2**16) or local_port not in range(2**16):
            raise ConfigError(f"ports go from 1 to 65535; got {port!r} and {local_port!r}")
        return await self.provider.forward(await self._access.node(node), (host, port), local_port)

    async def dashboard_url(self) -> str:
        """Usable from this machine while connected. The dashboard asks for `auth_token()`."""
        head = await self._access.head_with_dashboard()
        assert head.head.dashboard is not None
        return f"http://{join_address(*await self.provider.forward(head, head.head.dashboard, 0))}"

    async def client_address(self) -> str:
        """The `ray://` address for `ray.init` on this machine, while connected."""
        head = await self._access.running_head()
        if head.head.client_port is None:
            raise NotRunningError(f"{head.name} runs no Ray Client server; it needs ray[default]")
        local = await self.provider.forward(head, (head.head.ip, head.head.client_port), 0)
        return f"ray://{join_address(*local)}"

    async def auth_token(self) -> str | None:
        """The secret for Ray's own clients, as RAY_AUTH_TOKEN; None if authentication is off."""
        return (await self._access.running_head()).head.token

    async def submit(
        self,
        entrypoint: str | Sequence[str],
        *,
        working_dir: LocalPath | None = None,
        excludes: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        job_id: str | None = None,
        metadata: Mapping[str, str] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: int | None = None,
        resources: Mapping[str, float] | None = None,
        submitter: str | None = None,
    ) -> Job:
        """Start a job, or attach to the same job if `job_id` was submitted before."""
        from raycluster_sdk.cluster.submission import Submission, submit

        given = Submission(
            entrypoint=entrypoint,
            working_dir=working_dir,
            excludes=excludes,
            env=env,
            runtime_env=runtime_env,
            job_id=job_id,
            metadata=metadata,
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            memory=memory,
            resources=resources,
            submitter=submitter,
        )
        return await submit(self._access, given)

    async def job(self, job_id: str) -> Job:
        info = await persistently(self._access, lambda api: api.job(job_id))
        if info is None:
            raise JobError(f"cluster {self.config.cluster_name} has no job {job_id!r}")
        head = await self._access.running_head()
        return Job(self._access, info, self._access.redactor(head.head))

    async def jobs(self) -> list[Job]:
        """All submitted jobs, oldest first."""
        found = await persistently(self._access, lambda api: api.jobs())
        redact = self._access.redactor((await self._access.running_head()).head)
        return [Job(self._access, info, redact) for info in found]

    def _same_cluster(self, config: ClusterConfig | None) -> ClusterConfig:
        old = self.config
        if config is None:
            return old
        check_config(config)
        if (config.cluster_name, config.provider.type) != (old.cluster_name, old.provider.type):
            raise ConfigError(
                f"this config is for another cluster ({config.cluster_name}, provider"
                f" {config.provider.type}) than {old.cluster_name}; give it a Cluster of its own"
            )
        return config

    @contextlib.contextmanager
    def _changing_to(self, config: ClusterConfig | None) -> Iterator[ClusterConfig]:
        """A new config takes the old one's place, unless it is refused before anything changes."""
        old, new = self.config, self._same_cluster(config)
        self._access.use(new)
        try:
            yield new
        except RayClusterError as error:
            if self.config is new and not isinstance(error, ApplyError | LockLostError):
                self._access.use(old)
            raise
        finally:
            self._access.forget()


def _local(path: LocalPath) -> Path:
    return Path(os.path.expanduser(path)).absolute()
