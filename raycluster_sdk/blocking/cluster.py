"""A cluster without `await`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from raycluster_sdk.blocking.bridge import inside, on_loop, wait
from raycluster_sdk.blocking.callbacks import Listening, off_loop_output
from raycluster_sdk.blocking.docs import documented_like
from raycluster_sdk.blocking.events import EventStream
from raycluster_sdk.blocking.jobs import Job
from raycluster_sdk.blocking.leftovers import close_after, serving_ray
from raycluster_sdk.cluster import cluster
from raycluster_sdk.cluster.cluster import LocalPath
from raycluster_sdk.cluster.commands import MAX_OUTPUT, CommandResult, OutputHandler
from raycluster_sdk.config.model import AuthConfig, ClusterConfig, Host
from raycluster_sdk.events import Listener
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.model.check import CheckReport
from raycluster_sdk.model.history import History
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.requests import Where
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.status import ClusterStatus
from raycluster_sdk.providers.protocol import Provider

if TYPE_CHECKING:
    from raycluster_sdk.autoscale import Policy


@interruptible
@documented_like(cluster.Cluster)
class Cluster:
    """A handle that connects on first use. Leaving or closing it only disconnects.

    Any number of threads may share it. An interrupt cancels the call's work.
    """

    def __init__(
        self,
        config: ClusterConfig,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> None:
        self._listening = Listening(on_event)
        self._cluster = cluster.Cluster(
            config, provider=provider, on_event=self._listening.listener, progress=progress
        )
        close_after(self, self._cluster)

    @classmethod
    @documented_like(cluster.Cluster.attach)
    def attach(
        cls,
        host: str | Host,
        name: str | None = None,
        auth: AuthConfig | Mapping[str, Any] | None = None,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> Self:
        """Connect to a cluster with the config that it keeps. This changes nothing."""
        self = cls.__new__(cls)
        self._listening = Listening(on_event)
        listener = self._listening.listener
        self._cluster = wait(
            cluster.Cluster.attach(
                host, name, auth, provider=provider, on_event=listener, progress=progress
            )
        )
        close_after(self, self._cluster)
        return self

    @property
    def config(self) -> ClusterConfig:
        """The config that was given, or the last one that `up` or `apply` accepted."""
        return self._cluster.config

    @property
    def provider(self) -> Provider:
        """The provider in use."""
        return self._cluster.provider

    def __repr__(self) -> str:
        return repr(self._cluster)

    def __enter__(self) -> Self:
        wait(self._cluster.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, and end forwards and event streams. The next call connects again."""
        serving_ray.discard(self)
        self._listening.wait(self._cluster.close())

    def events(self) -> EventStream:
        """An iterator over the events from now on."""
        return EventStream(on_loop(self._cluster.events), self)

    def plan(
        self,
        config: ClusterConfig | None = None,
        *,
        restart: Collection[str] = (),
        reinit: Collection[str] = (),
        replace: Collection[str] = (),
    ) -> Plan:
        """What it would take to match this cluster's config, or the given one. Only reads."""
        return wait(self._cluster.plan(config, restart=restart, reinit=reinit, replace=replace))

    def apply(self, plan: Plan, *, force: bool = False) -> ApplyResult:
        """Carry out a plan, whose config is then this cluster's. See `up` for `force`."""
        return self._listening.wait(self._cluster.apply(plan, force=force))

    def up(
        self,
        config: ClusterConfig | None = None,
        *,
        force: bool = False,
        wait_for_idle: float | None = None,
        restart: Collection[str] = (),
        reinit: Collection[str] = (),
        replace: Collection[str] = (),
    ) -> ApplyResult:
        """Plan and apply. Work that is in the way is waited for, or ended, only if you ask."""
        return self._listening.wait(
            self._cluster.up(
                config,
                force=force,
                wait_for_idle=wait_for_idle,
                restart=restart,
                reinit=reinit,
                replace=replace,
            )
        )

    def scale(self, count: int, *, group: str | None = None) -> ApplyResult:
        """Set a group's number of workers. The cluster remembers it."""
        return self._listening.wait(self._cluster.scale(count, group=group))

    @contextlib.contextmanager
    def autoscale(self, *, policy: Policy | None = None, interval: float = 2) -> Iterator[None]:
        """Follow Ray's demand for as long as the `with` block runs."""
        with inside(lambda: self._cluster.autoscale(policy=policy, interval=interval)):
            yield
        self._listening.catch_up()

    @contextlib.contextmanager
    def watch(self, interval: float = 10) -> Iterator[None]:
        """Mend drift for as long as the `with` block runs."""
        with inside(lambda: self._cluster.watch(interval)):
            yield
        self._listening.catch_up()

    def drain(self, node: str) -> ApplyResult:
        """Take a worker out of service until `uncordon`. It stays set up."""
        return self._listening.wait(self._cluster.drain(node))

    def uncordon(self, node: str) -> None:
        """Let the next `up`, or a `watch`, bring a drained worker back."""
        self._listening.wait(self._cluster.uncordon(node))

    def down(self, *, if_idle: bool = False, volumes: bool = False) -> ApplyResult:
        """Stop and clean every node. Safe to repeat."""
        return self._listening.wait(self._cluster.down(if_idle=if_idle, volumes=volumes))

    def forget(self, host: str) -> None:
        """Give up on cleaning a removed host that is down."""
        self._listening.wait(self._cluster.forget(host))

    def check(self) -> CheckReport:
        """Check the hosts, and the network between the head and each worker."""
        return wait(self._cluster.check())

    def status(self) -> ClusterStatus:
        """Look at every node. One that does not answer is reported, and raises nothing."""
        return wait(self._cluster.status())

    def history(self) -> History:
        """The changes that were made to the cluster, oldest first."""
        return wait(self._cluster.history())

    def wait_for(
        self, *, resources: Mapping[str, float] | None = None, timeout: float | None = None
    ) -> ClusterStatus:
        """Wait until Ray has these resources in all or, given none, until the cluster is ready."""
        return wait(self._cluster.wait_for(resources=resources, timeout=timeout))

    def run(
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
        activate: bool = True,
    ) -> CommandResult:
        """Run shell code, or a list of exact arguments. An interrupt kills all that it started."""
        return wait(
            self._cluster.run(
                command,
                node,
                check=check,
                env=env,
                where=where,
                timeout=timeout,
                on_output=off_loop_output(on_output),
                max_output=max_output,
                activate=activate,
            )
        )

    def run_all(
        self,
        command: str | Sequence[str],
        *,
        check: bool = True,
        env: Mapping[str, str] | None = None,
        where: Where = "auto",
        timeout: float | None = None,
        on_output: OutputHandler | None = None,
        max_output: int = MAX_OUTPUT,
        activate: bool = True,
    ) -> dict[str, CommandResult]:
        """Run on every node at once. Without `check`, an unreachable node has exit code 255."""
        return wait(
            self._cluster.run_all(
                command,
                check=check,
                env=env,
                where=where,
                timeout=timeout,
                on_output=off_loop_output(on_output),
                max_output=max_output,
                activate=activate,
            )
        )

    def upload(
        self,
        source: LocalPath,
        target: LocalPath,
        node: str = "head",
        *,
        excludes: Sequence[str] = (),
        filter_files: Sequence[str] = (),
        where: Where = "auto",
    ) -> None:
        """Copy a file, or a folder's contents, to a node."""
        wait(
            self._cluster.upload(
                source, target, node, excludes=excludes, filter_files=filter_files, where=where
            )
        )

    def download(
        self, source: LocalPath, target: LocalPath, node: str = "head", *, where: Where = "auto"
    ) -> None:
        """Copy a file, or a folder's contents, from a node."""
        wait(self._cluster.download(source, target, node, where=where))

    def download_logs(self, target: LocalPath, node: str = "head") -> None:
        """Copy Ray's logs of a node's latest start into a local folder."""
        wait(self._cluster.download_logs(target, node))

    def prometheus_config(self) -> dict[str, Any]:
        """A Prometheus config that scrapes every node. It holds the cluster's token."""
        return wait(self._cluster.prometheus_config())

    def download_dashboards(self, path: LocalPath) -> None:
        """Copy the Grafana dashboards of the Ray that runs into a local folder."""
        wait(self._cluster.download_dashboards(path))

    def forward(
        self, port: int, node: str = "head", *, host: str = "127.0.0.1", local_port: int = 0
    ) -> tuple[str, int]:
        """A host and port on this machine that lead to `host:port` as the node sees it."""
        return wait(self._cluster.forward(port, node, host=host, local_port=local_port))

    def dashboard_url(self, *, sign_in: bool = False) -> str:
        """Open a way to Ray's dashboard, which will ask for `auth_token()`."""
        return wait(self._cluster.dashboard_url(sign_in=sign_in))

    def serve_url(self) -> str:
        """Open a way to the front door of Serve's applications."""
        return wait(self._cluster.serve_url())

    def client_address(self) -> str:
        """The `ray://` address for `ray.init` on this machine, while connected."""
        return wait(self._cluster.client_address())

    def init_ray(self, **options: Any) -> Any:
        """Connect Ray in this process to the cluster, until `ray.shutdown()` or `close()`."""
        context = self._listening.wait(self._cluster.init_ray(**options))
        serving_ray.add(self)
        return context

    def auth_token(self) -> str | None:
        """The secret for Ray's own clients, as RAY_AUTH_TOKEN; None if authentication is off."""
        return wait(self._cluster.auth_token())

    def submit(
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
        submitting = self._cluster.submit(
            entrypoint,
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
        return Job(wait(submitting), self)

    def job(self, job_id: str) -> Job:
        """Find a job that any client has submitted."""
        return Job(wait(self._cluster.job(job_id)), self)

    def jobs(self) -> list[Job]:
        """All submitted jobs, oldest first."""
        return [Job(job, self) for job in wait(self._cluster.jobs())]
