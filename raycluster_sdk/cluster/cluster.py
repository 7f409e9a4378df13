"""One cluster: its life cycle, commands, files and jobs."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from raycluster_sdk.cluster.commands import (
    MAX_OUTPUT,
    CommandResult,
    OutputHandler,
    Request,
    run_on_all,
    run_on_named,
)
from raycluster_sdk.cluster.jobs import Job, persistently
from raycluster_sdk.cluster.places import check_place
from raycluster_sdk.cluster.updater import check_config, check_plan
from raycluster_sdk.config.model import AuthConfig, ClusterConfig, Host
from raycluster_sdk.errors import (
    ConfigError,
    JobError,
    NotRunningError,
)
from raycluster_sdk.events import EventStream, Listener
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.model.check import CheckReport
from raycluster_sdk.model.history import History
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.requests import Where
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.status import ClusterStatus
from raycluster_sdk.providers.protocol import Provider, check_provider
from raycluster_sdk.providers.registry import provider_for
from raycluster_sdk.updater.decide.consent import Consent, consent_to_up
from raycluster_sdk.updater.decide.intent import Converge, Teardown, cordoning, requesting, scaling

if TYPE_CHECKING:
    from raycluster_sdk.autoscale import Policy
    from raycluster_sdk.cluster.polling import Loop
    from raycluster_sdk.model.state import Node

LocalPath = str | os.PathLike[str]


@interruptible
class Cluster:
    """One Ray cluster: its life cycle, commands, files and jobs.

    It connects on first use. Closing it, or leaving its `async with` block, only disconnects.
    Any call that needs a node can raise `UnreachableError`, and any that changes the cluster can
    raise `ClusterBusyError` and `LockLostError`. All errors are `RayClusterError`s.

    Args:
        config: What the cluster should be.
        provider: What reaches the nodes; by default, the one that `provider.type` names.
        on_event: A function, async or not, that is given every event.
        progress: Show the progress of changes, in a terminal or a notebook.

    Raises:
        ConfigError: `config` is not a `ClusterConfig`, or its provider cannot be loaded.
    """

    def __init__(
        self,
        config: ClusterConfig,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> None:
        # The machinery is loaded on use, to keep the library's import quick.
        from raycluster_sdk.cluster.endpoints import Endpoints
        from raycluster_sdk.cluster.handle import ClusterHandle
        from raycluster_sdk.updater.session import Session

        check_config(config)
        check_provider(provider)
        self._session = Session(provider_for(config) if provider is None else provider, on_event)
        self._handle = ClusterHandle(self._session, config)
        self._endpoints = Endpoints(self._handle)
        if progress:
            from raycluster_sdk.display.progress import progress_listener

            self._session.hub.add(progress_listener())

    @classmethod
    async def attach(
        cls,
        host: str | Host,
        name: str | None = None,
        auth: AuthConfig | Mapping[str, Any] | None = None,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> Self:
        """Connect to a cluster with the config that it keeps. This changes nothing.

        Mounts and projects that this machine lacks stay as the nodes have them. A change that
        needs one, or the value of a `from_env`, raises `ConfigError` before anything stops.

        Args:
            host: Any member's host, written as in `provider.worker_ips`. For Slurm, a login node.
                For the docker provider, the engine's host, or its address as in `provider.host`.
            name: The `cluster_name`; by default, that of the only cluster there.
            auth: How to log in, as in a config's `auth`. The cluster keeps no key or password.
            provider: What reaches the nodes; by default, the one that the config names.
            on_event: A function, async or not, that is given every event.
            progress: Show the progress of changes, in a terminal or a notebook.

        Returns:
            The cluster, whose `config` is the last one that `up` or `apply` accepted. Close it
            when you are done.

        Raises:
            NotRunningError: The login's user has no such cluster there, or one that has not kept
                its config, as when an earlier release made it.
            ConfigError: There are several clusters and no `name`, or an argument is malformed.
            UnreachableError: The host does not answer, or none of those that keep the config.
        """
        from raycluster_sdk.cluster.attaching import Search

        search = Search(host, name, auth, provider)
        config = await search.first_config()
        cluster = cls(config, provider=provider, on_event=on_event, progress=progress)
        try:
            if newer := await search.newest_config(
                cluster.provider, await cluster._handle.snapshot()
            ):
                cluster._handle.adopt(newer)
        except BaseException:
            await cluster.close()
            raise
        return cluster

    @property
    def config(self) -> ClusterConfig:
        """The config that was given, or the last one that `up` or `apply` accepted."""
        return self._handle.config

    @property
    def provider(self) -> Provider:
        """The provider in use."""
        return self._session.provider

    def __repr__(self) -> str:
        return f"<Cluster {self.config.cluster_name} ({self.config.provider.type})>"

    async def __aenter__(self) -> Self:
        await self._session.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Disconnect, and end forwards and event streams. The next call connects again."""
        self._handle.forget()
        try:
            await self._endpoints.close()
        finally:
            await self._session.close()

    def events(self) -> EventStream:
        """Follow the cluster's events.

        Returns:
            An iterator over the events from now on. It ends when it or the cluster is closed.
        """
        return self._session.hub.stream()

    async def plan(
        self,
        config: ClusterConfig | None = None,
        *,
        restart: Collection[str] = (),
        reinit: Collection[str] = (),
        replace: Collection[str] = (),
    ) -> Plan:
        """Compare a config with what runs. This takes no lock and changes nothing.

        Args:
            config: A new config for this cluster; by default, its present one.
            restart: Nodes on which to stop and start Ray, even if nothing differs.
            reinit: Nodes on which to run the setup commands again too.
            replace: Nodes to give a new container. A bare host runs all of its commands again.

        Returns:
            The plan, which is false if there is nothing to do.

        Raises:
            ConfigError: The config is for another cluster, a file that it names is unusable, or a
                named node does not exist or is cordoned.
            UnreachableError: The head does not answer.
        """
        intent = requesting(restart, reinit, replace)
        return await self._handle.plan(self._same_cluster(config), intent)

    async def apply(self, plan: Plan, *, force: bool = False) -> ApplyResult:
        """Carry out a plan, if all that it saw still holds. Its config becomes the cluster's.

        Args:
            plan: From `plan`, or from `Plan.from_json` if it was made for the present config.
            force: End the work, and take over the things, that the plan names. It waives no check.

        Returns:
            What was done, ended and deleted.

        Raises:
            StalePlanError: The nodes, the config or the mounted files have changed.
            RayClusterError: Any error of `up`.
        """
        check_plan(plan)
        config, consent = self._same_cluster(plan.config), Consent(force=force, reviewed=plan)
        return await self._handle.converge(config, Converge(plan.requests), "apply", consent)

    async def up(
        self,
        config: ClusterConfig | None = None,
        *,
        force: bool = False,
        wait_for_idle: float | None = None,
        restart: Collection[str] = (),
        reinit: Collection[str] = (),
        replace: Collection[str] = (),
    ) -> ApplyResult:
        """Plan and apply, and return once Ray lists every node and the head can take a job.

        Args:
            config: A new config. It becomes the cluster's unless the plan is refused.
            force: End the work, and take over the things, that the plan names. It waives no check.
            wait_for_idle: Pull, build and check, and then wait up to so many seconds for the work
                in the way to end. With `force`, what is left after that is ended.
            restart: As for `plan`.
            reinit: As for `plan`.
            replace: As for `plan`.

        Returns:
            What was done, ended and deleted.

        Raises:
            ApplyError: Some nodes failed, or a worker's work outlasted its drain. It has each
                one's error; calling again goes on.
            DisruptionError: Running work would end with the head, or has outlasted
                `wait_for_idle`. It runs on.
            ConflictError: Something of someone else's is in the way. Nothing was changed.
            VersionMismatchError: Nodes would differ in their Ray or Python. Nothing was stopped.
            ConfigError: The config is for another cluster, or a file that it names is unusable.
            UnreachableError: The head does not answer.
        """
        intent, consent = requesting(restart, reinit, replace), consent_to_up(force, wait_for_idle)
        return await self._handle.converge(self._same_cluster(config), intent, "up", consent)

    async def scale(self, count: int, *, group: str | None = None) -> ApplyResult:
        """Set a group's number of workers, and change nothing else. The cluster remembers it.

        Idle workers go first, and busy ones are drained.

        Args:
            count: The number of workers, from `min_workers` to `max_workers`.
            group: The worker group; by default, the only one.

        Returns:
            What was done, ended and deleted.

        Raises:
            ConfigError: The group does not exist, or the count is out of its bounds.
            NotRunningError: The head is not running.
            ApplyError: Some workers failed, or are still busy after `update.drain_timeout_s`.
        """
        async with self._handle.changing() as operation:
            return await operation.change(scaling(operation.config, count, group), "scale")

    def autoscale(
        self, *, policy: Policy | None = None, interval: float = 2
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Follow Ray's demand for as long as the block runs. Trouble is reported as events.

        Args:
            policy: A function from a `View` to a `Decision`; see `raycluster_sdk.autoscale`.
            interval: The seconds between two looks at the demand.

        Returns:
            A context manager.

        Raises:
            ConfigError: On entering, if a group has no `max_workers`.
            NotRunningError: On entering, if the cluster or its dashboard is not running.
        """
        from raycluster_sdk.cluster.autoscaler import autoscaling

        return autoscaling(self._loop, policy, interval)

    def watch(self, interval: float = 10) -> contextlib.AbstractAsyncContextManager[None]:
        """Mend drift for as long as the block runs. What it does and waits for comes as events.

        It starts dead nodes again, the head too, and copies edited mounts that have
        `on_change: sync`. It never forces, and never changes a node's settings or the members.

        Args:
            interval: The seconds between two looks at the head.

        Returns:
            A context manager.

        Raises:
            ConfigError: On entering, if a mount's source cannot be read.
        """
        from raycluster_sdk.cluster.watcher import watching

        return watching(self._loop, interval)

    async def drain(self, node: str) -> ApplyResult:
        """Take a worker out of service: let its work end, and stop its Ray. It stays set up.

        The cluster remembers this until `uncordon`, whoever calls `up` meanwhile. The host may
        then be switched off.

        Args:
            node: A worker's name, as in the status.

        Returns:
            What was done. With `update.on_drain_timeout: stop`, work may have been `interrupted`.

        Raises:
            ConfigError: The node is the head, or does not exist.
            NotRunningError: The cluster has not been brought up.
            ApplyError: It could not be stopped, or is still busy after `update.drain_timeout_s`.
                It is cordoned all the same, and the next `drain` or `up` goes on.
        """
        async with self._handle.changing() as operation:
            return await operation.change(cordoning(node), "drain")

    async def uncordon(self, node: str) -> None:
        """Let the next `up`, or a `watch`, bring a drained worker back. Safe to repeat.

        Args:
            node: A worker's name, as in the status.

        Raises:
            ConfigError: The node is the head, or does not exist.
            NotRunningError: The cluster has not been brought up.
        """
        async with self._handle.changing() as operation:
            await operation.uncordon(node)

    async def down(self, *, if_idle: bool = False, volumes: bool = False) -> ApplyResult:
        """Stop and clean every node, also hosts that have left the config. Safe to repeat.

        Args:
            if_idle: Stop nothing while there are jobs, connected drivers, Serve applications or
                detached actors, or while they cannot be listed.
            volumes: Also delete the files and volumes that this call would keep, and those that
                earlier ones kept. That works on a cluster that is down, too.

        Returns:
            A result with the work that was `interrupted` and what was `kept` or `deleted`.

        Raises:
            DisruptionError: With `if_idle`, the cluster is not known to be idle.
            ApplyError: Some nodes could not be reached or cleaned; the others were.
        """
        async with self._handle.changing() as operation:
            return await operation.change(Teardown(if_idle=if_idle, volumes=volumes), "down")

    async def forget(self, host: str) -> None:
        """Say that a silent host is gone, so that no call waits for it any more.

        A listed host must have left the config. A pool's node gets another host, even the head.

        Args:
            host: The node's name, as in plans and in the status. In a pool, also its host's.

        Raises:
            ConfigError: The config still lists the host, or the pool's host answers.
            NotRunningError: The host is not a member of the cluster.
        """
        async with self._handle.changing() as operation:
            await operation.forget(host)

    async def check(self) -> CheckReport:
        """Check the hosts, and the network between the head and each worker, before or after `up`.

        It changes nothing that lasts. For a moment it listens on the ports that Ray will use, and
        runs a container of the image. A `python_env` is resolved as for a plan, but not built.

        Returns:
            The findings. A problem, such as a host that is down, raises nothing.
        """
        from raycluster_sdk.updater.checks.report import check_cluster

        return await check_cluster(
            self.provider, self.config, self._handle.snapshot(), self._session.pin_python_envs
        )

    async def status(self) -> ClusterStatus:
        """Look at every node. One that does not answer is reported, and raises nothing.

        Returns:
            Each node's state, versions and resources, and why it is down if it is.
        """
        from raycluster_sdk.cluster.status import read_status

        return await read_status(self._handle)

    async def history(self) -> History:
        """List the changes that any client, a watch or the supervisor has made, failed ones too.

        Returns:
            The last 500, oldest first. They last until `down`.

        Raises:
            UnreachableError: None of the nodes that keep it answers.
        """
        from raycluster_sdk.updater.memory.keepers import read_history

        logged = await read_history(self.provider, await self._handle.snapshot())
        return History(each.entry for each in logged)

    async def wait_for(
        self, *, resources: Mapping[str, float] | None = None, timeout: float | None = None
    ) -> ClusterStatus:
        """Wait until Ray has some resources in all or, given none, until the cluster is ready.

        Args:
            resources: The least total of each resource, such as `{"GPU": 4}`.
            timeout: The seconds to wait; by default, `update.ready_timeout_s`.

        Returns:
            The status at that moment.

        Raises:
            DeadlineError: The time is up. It says what is lacking.
        """
        from raycluster_sdk.cluster.status import wait_for

        return await wait_for(self._handle, resources, timeout)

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
        activate: bool = True,
    ) -> CommandResult:
        """Run a command on a node, in Ray's environment. Cancelling kills all that it started.

        Args:
            command: Shell code, or a list of a program and its exact arguments.
            node: `head`, or a name from the status.
            check: Raise if the exit status is not 0.
            env: Variables to add to the config's.
            where: `auto` is where Ray runs. `host`, which works before `up` too, and `container`
                choose one of them.
            timeout: The seconds after which the command is killed; by default, no limit.
            on_output: A function, async or not, that is given the node's name, `stdout` or
                `stderr`, and each piece of text as it comes.
            max_output: The bytes to keep of each stream, from its end.
            activate: Run the config's `activate` first. Turn this off to mend a broken one.

        Returns:
            The exit status and the output.

        Raises:
            CommandError: With `check`, the command failed.
            CommandTimeoutError: It ran out of time.
            NotRunningError: The cluster has no such node, or its container is not running.
        """
        request = Request(command, check, env, where, timeout, on_output, max_output, activate)
        return await run_on_named(self._handle, node, request)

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
        activate: bool = True,
    ) -> dict[str, CommandResult]:
        """Run a command on every node at once. All finish before any error is raised.

        Args:
            command: Shell code, or a list of a program and its exact arguments.
            check: Raise if any node fails. Without it, an unreachable node has exit code 255.
            env: As for `run`.
            where: As for `run`.
            timeout: As for `run`.
            on_output: As for `run`.
            max_output: As for `run`.
            activate: As for `run`.

        Returns:
            The results by node, the head first.

        Raises:
            CommandError: With `check`, the command failed on a node.
            CommandTimeoutError: It ran out of time on a node.
            NotRunningError: The cluster is not running, and `where` is not `host`.
        """
        request = Request(command, check, env, where, timeout, on_output, max_output, activate)
        return await run_on_all(self._handle, request)

    async def upload(
        self,
        source: LocalPath,
        target: LocalPath,
        node: str = "head",
        *,
        excludes: Sequence[str] = (),
        filter_files: Sequence[str] = (),
        where: Where = "auto",
    ) -> None:
        """Copy a file, or a folder's contents, to the place where Ray runs on a node.

        Args:
            source: The path on this machine.
            target: The path on the node. A file goes into it if it is a folder or ends in `/`.
            node: `head`, or a name from the status.
            excludes: Patterns to leave out, as in `rsync_exclude`.
            filter_files: Names of files with more such patterns, as in `rsync_filter`.
            where: `host` for the host of a node in a container, or `container` to insist on one.

        Raises:
            ConfigError: The source cannot be read.
            CommandError: The node cannot write the target.
        """
        scanner = self._session.scanner
        tree = await scanner.scan(_local(source), excludes, filter_files, hashed=False)
        found = await self._placed(node, where)
        await self.provider.driver(found).upload(tree, os.fspath(target), where)

    async def download(
        self, source: LocalPath, target: LocalPath, node: str = "head", *, where: Where = "auto"
    ) -> None:
        """Copy a file, or a folder's contents, from the place where Ray runs on a node.

        Args:
            source: The path on the node.
            target: The path on this machine. A file goes into it if it is a folder or ends in `/`.
            node: `head`, or a name from the status.
            where: `host` for the host of a node in a container, or `container` to insist on one.

        Raises:
            CommandError: The node cannot read the source.
        """
        found, into = await self._placed(node, where), os.fspath(target).endswith("/")
        driver = self.provider.driver(found)
        await driver.download(os.fspath(source), _local(target), where, into=into)

    async def download_logs(self, target: LocalPath, node: str = "head") -> None:
        """Copy Ray's logs of a node's latest start, also after Ray or its container has stopped.

        Args:
            target: A folder on this machine.
            node: `head`, or a name from the status.

        Raises:
            NotRunningError: Ray was never started there.
        """
        # Logs are wanted just when a node has died, so an earlier look at it will not do.
        self._handle.forget()
        found = await self._handle.node(node)
        if not found.state.logs:
            raise NotRunningError(f"Ray has left no logs on {found.name}")
        await self.provider.driver(found).download(found.state.logs, _local(target))

    async def prometheus_config(self) -> dict[str, Any]:
        """Describe how Prometheus is to scrape the cluster. A dead node stays a target.

        Returns:
            A Prometheus config with one job in `scrape_configs`. It has `static_configs` for each
            node, and holds the cluster's token in `authorization`.

        Raises:
            NotRunningError: The cluster has not been brought up.
        """
        from raycluster_sdk.cluster.metrics import prometheus_config

        return await prometheus_config(self._handle)

    async def download_dashboards(self, path: LocalPath) -> None:
        """Copy the Grafana dashboards of the Ray that runs, as JSON files.

        Args:
            path: A folder on this machine.

        Raises:
            NotRunningError: The cluster or its dashboard is not running.
        """
        from raycluster_sdk.cluster.metrics import download_dashboards

        await download_dashboards(self._handle, _local(path))

    async def forward(
        self, port: int, node: str = "head", *, host: str = "127.0.0.1", local_port: int = 0
    ) -> tuple[str, int]:
        """Make a port on a node reachable from this machine, until the cluster is closed.

        Args:
            port: The port on the node.
            node: `head`, or a name from the status.
            host: The address to connect to, as the node sees it.
            local_port: The port to listen on here; by default, any free one.

        Returns:
            The host and the port to connect to.

        Raises:
            ConflictError: `local_port` is in use.
        """
        if port not in range(1, 2**16) or local_port not in range(2**16):
            raise ConfigError(f"ports go from 1 to 65535; got {port!r} and {local_port!r}")
        driver = self.provider.driver(await self._handle.named_node(node))
        return await driver.forward((host, port), local_port)

    async def dashboard_url(self, *, sign_in: bool = False) -> str:
        """Open a way to Ray's dashboard, which will ask for `auth_token()`.

        Args:
            sign_in: Return a link that signs a browser in, so that it is not asked. The link does
                not contain the token, and works once, within two minutes.

        Returns:
            A URL that works on this machine until the cluster is closed.

        Raises:
            NotRunningError: The cluster or its dashboard is not running.
        """
        return await self._endpoints.dashboard_url(sign_in)

    async def serve_url(self) -> str:
        """Open a way to the front door of Serve's applications.

        Returns:
            A URL with no path, which works on this machine until the cluster is closed.

        Raises:
            ConfigError: The config has no `serve`.
            NotRunningError: The door is not running.
        """
        return await self._endpoints.serve_url()

    async def client_address(self) -> str:
        """Open a way to Ray Client's server.

        Returns:
            A `ray://` address for `ray.init` on this machine, until the cluster is closed.

        Raises:
            NotRunningError: The cluster is not running, or its head lacks `ray[default]`.
        """
        return await self._endpoints.client_address()

    async def init_ray(self, **options: Any) -> Any:
        """Connect Ray in this process to the cluster, until `ray.shutdown()` or `close()`.

        It calls `ray.init` for Ray Client, with the cluster's address and token. The same call
        again returns the same connection. On the fake it connects to nothing, and needs no Ray.

        Args:
            **options: Arguments for `ray.init`, such as `namespace` and `runtime_env`.

        Returns:
            Ray's `ClientContext`.

        Raises:
            VersionMismatchError: This process has another Ray or Python than the cluster.
            ConfigError: Ray is not installed here.
            ConflictError: This process is already connected to Ray in another way.
            NotRunningError: The cluster is not running, or its head lacks `ray[default]`.
        """
        return await self._endpoints.init_ray(options)

    async def auth_token(self) -> str | None:
        """Read the secret that Ray's own clients need, as `RAY_AUTH_TOKEN`.

        Returns:
            The token, or None if authentication is off.

        Raises:
            NotRunningError: The cluster is not running.
        """
        return (await self._handle.running_head()).head.token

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
        """Start a Ray job, or attach to the same job if `job_id` was submitted before.

        Args:
            entrypoint: Shell code, or a list of a program and its exact arguments.
            working_dir: A local folder to upload and run in, or a URI that Ray can fetch.
            excludes: Patterns to leave out of `working_dir`, besides `rsync_exclude`.
            env: Variables for the job, passed exactly.
            runtime_env: Ray's runtime environment, with the meaning it has in Ray's own client.
            job_id: The submission id, which makes a retry safe; by default, a random one.
            metadata: Strings to keep with the job.
            num_cpus: The CPUs to reserve for the entrypoint. With any reservation it may run on a
                worker; without, it runs on the head.
            num_gpus: The GPUs to reserve for it.
            memory: The bytes of memory to reserve for it.
            resources: The custom resources to reserve for it.
            submitter: A command of your own that submits the job from the head, with the id in
                `$RAY_JOB_SUBMISSION_ID`.

        Returns:
            The job, as soon as Ray has it.

        Raises:
            JobError: An argument is wrong, Ray refuses the job, or a different job has the id.
            NotRunningError: The cluster or its dashboard is not running.
            CommandError: The `submitter` failed.
        """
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
        return await submit(self._handle, given)

    async def job(self, job_id: str) -> Job:
        """Find a job that any client has submitted, also before the head's last start.

        Args:
            job_id: Its submission id.

        Returns:
            The job.

        Raises:
            JobError: Ray has no such job, and the cluster has kept none.
            NotRunningError: The cluster or its dashboard is not running.
        """
        self._handle.forget()
        info = await persistently(self._handle, lambda api: api.job(job_id))
        info = info or await self._handle.kept_jobs.find(job_id)
        if info is None:
            raise JobError(f"cluster {self.config.cluster_name} has no job {job_id!r}")
        head = await self._handle.running_head()
        return Job(self._handle, info, self._handle.redactor(head.head))

    async def jobs(self) -> list[Job]:
        """List the jobs that any client has submitted.

        Returns:
            Running and ended jobs, oldest first, with those that were kept from earlier heads.

        Raises:
            NotRunningError: The cluster or its dashboard is not running.
        """
        self._handle.forget()
        found = await persistently(self._handle, lambda api: api.jobs())
        known = {info.id for info in found}
        found = [*(x for x in await self._handle.kept_jobs.all() if x.id not in known), *found]
        redact = self._handle.redactor((await self._handle.running_head()).head)
        return [Job(self._handle, info, redact) for info in found]

    @functools.cached_property
    def _loop(self) -> Loop:
        from raycluster_sdk.cluster.polling import Loop

        return Loop(self._handle)

    async def _placed(self, name: str, where: Where) -> Node:
        node = await (self._handle.node if where == "host" else self._handle.named_node)(name)
        check_place(node, where)
        return node

    def _same_cluster(self, config: ClusterConfig | None) -> ClusterConfig | None:
        if config is None:
            return None
        check_config(config)
        old = self.config
        if (config.cluster_name, config.provider.type) != (old.cluster_name, old.provider.type):
            raise ConfigError(
                f"this config is for another cluster ({config.cluster_name}, provider"
                f" {config.provider.type}) than {old.cluster_name}; give it a Cluster of its own"
            )
        if (
            old.applied_sources
            and not config.applied_sources
            and config.base_dir in (None, old.base_dir)
        ):
            # It was made from ours by way of a dict, so its paths still mean the other machine.
            config = copy.copy(config)
            object.__setattr__(config, "applied_sources", old.applied_sources)
        return config


def _local(path: LocalPath) -> Path:
    return Path(os.path.expanduser(path)).absolute()
