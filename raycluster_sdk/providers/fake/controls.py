"""What a test does to the fake provider's model: scripts, work, releases and crashes."""

from __future__ import annotations

import collections
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Literal

import attrs

from raycluster_sdk.errors import NotRunningError
from raycluster_sdk.model.ray_api import Load, Resources, Work
from raycluster_sdk.model.record import Versions
from raycluster_sdk.providers.fake.check import FakeChecks
from raycluster_sdk.providers.fake.machines import FakeMachines
from raycluster_sdk.providers.fake.node import FakeNode
from raycluster_sdk.providers.fake.packages import FakeIndex
from raycluster_sdk.providers.fake.ray import Outcome

VERSIONS = Versions("2.61.0", "3.11.0")


class FakeControls(FakeChecks):
    def __init__(self) -> None:
        super().__init__()
        self._clusters: dict[str, dict[str, FakeNode]] = collections.defaultdict(dict)
        self._builds: dict[str, str] = {}
        self._versions: dict[str, Versions] = {}
        self._index = FakeIndex(VERSIONS.ray)
        self._commands: list[Outcome] = []
        self._jobs: list[Outcome] = []
        self._machines = FakeMachines()

    def on_command(
        self,
        pattern: str,
        *,
        exit_code: int = 0,
        stdout: str = "",
        stderr: str = "",
        seconds: float = 0,
    ) -> None:
        """Script the commands that match a pattern. The latest matching script counts.

        Args:
            pattern: A glob pattern for the command's whole text.
            exit_code: The status that it ends with.
            stdout: What it prints.
            stderr: What it prints as errors.
            seconds: How long it takes.
        """
        self._commands.append(Outcome(pattern, exit_code, stdout, stderr, seconds))

    def on_job(
        self,
        pattern: str,
        *,
        exit_code: int = 0,
        logs: str = "",
        seconds: float = 0,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Script the jobs that match a pattern. The latest matching script counts.

        Args:
            pattern: A glob pattern for the whole entrypoint. A list is joined as by `shlex.join`.
            exit_code: The status that it ends with.
            logs: What it prints.
            seconds: How long it runs.
            files: Files that appear on the head at its end, by path.
        """
        self._jobs.append(Outcome(pattern, exit_code, logs, "", seconds, dict(files or {})))

    def publish_image(
        self, name: str, *, ray: str = VERSIONS.ray, python: str = VERSIONS.python
    ) -> None:
        """Point an image's name at a new build.

        Args:
            name: The image's name.
            ray: The version of Ray in it.
            python: The version of Python in it.
        """
        self._builds[name] = f"sha256:{secrets.token_hex(32)}"
        self._versions[self._builds[name]] = Versions(ray, python)

    def publish_package(self, name: str, version: str) -> None:
        """Add a release to the index that `python_env` is resolved against.

        A package that was never published has whichever version is asked for.

        Args:
            name: The package's name.
            version: The release's version.
        """
        self._index.publish(name, version)

    def place_work(
        self,
        node: str,
        kind: Literal["task", "actor", "objects"] = "task",
        *,
        seconds: float = math.inf,
        resources: Resources | None = None,
        cluster: str | None = None,
    ) -> None:
        """Keep a running node busy.

        Args:
            node: The node's name.
            kind: What to put there.
            seconds: How long it lasts; by default, until the node stops.
            resources: What it holds; by default one CPU, and nothing for objects.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one running node has that name.
        """
        model = self._running(node, cluster)
        assert model.ray is not None
        work = Work(kind, secrets.token_hex(4), "", model.node_id)
        usual = {} if kind == "objects" else {"CPU": 1}
        model.ray.placed[work] = time.monotonic() + seconds, resources or usual

    def deploy(
        self,
        application: str,
        replicas: int,
        *,
        load_seconds: float = 0,
        cluster: str | None = None,
    ) -> None:
        """Run a Ray Serve application with at most one replica on each worker.

        Its first replicas run at once. One that is lost starts again on a worker that has none.

        Args:
            application: The application's name. Deploying it again changes its numbers.
            replicas: How many replicas Serve aims for.
            load_seconds: How long a later replica takes to start.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one cluster is running.
        """
        ray = self._running("head", cluster).ray
        assert ray is not None
        ray.deploy(application, replicas, load_seconds)

    def set_demand(
        self,
        pending: Sequence[Resources] = (),
        *,
        placement_groups: Sequence[tuple[str, Sequence[Resources]]] = (),
        requested: Sequence[Resources] = (),
        cluster: str | None = None,
    ) -> None:
        """Set what Ray reports as waiting, until the next call.

        Args:
            pending: What each waiting task or actor needs.
            placement_groups: The strategy and the bundles of each waiting placement group.
            requested: The bundles of `request_resources`.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one cluster is running.
        """
        ray = self._running("head", cluster).ray
        assert ray is not None
        groups = tuple((strategy, tuple(bundles)) for strategy, bundles in placement_groups)
        ray.demand = Load(
            pending=tuple(pending), placement_groups=groups, requested=tuple(requested)
        )

    def crash(self, node: str, *, cluster: str | None = None) -> None:
        """End a node's Ray and stop its container, as a reboot does.

        Args:
            node: The node's name.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one running node has that name.
        """
        model = self._running(node, cluster)
        model.stop()
        model.container = model.container and attrs.evolve(model.container, running=False)

    def kill(
        self, node: str, process: Literal["raylet", "dashboard"], *, cluster: str | None = None
    ) -> None:
        """End one of a node's Ray processes. A head's GCS lives on, and so do its jobs.

        Args:
            node: The node's name.
            process: The process to end.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one running node has that name.
        """
        model = self._running(node, cluster)
        assert model.ray is not None
        if process == "raylet":
            model.ray.end_raylet(model.node_id)
        elif model.head is not None:
            model.head = attrs.evolve(model.head, dashboard=None)

    def queue(
        self,
        node: str | None = None,
        *,
        seconds: float = math.inf,
        reason: str = "Resources",
        cluster: str | None = None,
    ) -> None:
        """Keep machines pending. The latest matching call counts, also for those asked for already.

        Args:
            node: The node's name; by default, any.
            seconds: How long after its request a machine comes; by default, never.
            reason: What the status says meanwhile.
            cluster: The cluster's name; by default, any.
        """
        self._machines.queue(cluster, node, seconds, reason)

    def preempt(
        self,
        node: str,
        reason: str = "preempted",
        *,
        warn: bool = False,
        cluster: str | None = None,
    ) -> None:
        """Take a node's machine away, with all that is on it.

        Args:
            node: The node's name.
            reason: The cause that plans and the status give.
            warn: Only announce it, as a time limit that is near does. The node runs on.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one node of that name has a machine.
        """
        if warn:
            self._machines.mark(cluster, node, expiring=reason)
        elif model := self._clusters[self._machines.mark(cluster, node, lost=reason)].get(node):
            model.stop()

    def _running(self, node: str, cluster: str | None) -> FakeNode:
        found = [
            model
            for name, nodes in self._clusters.items()
            if cluster in (None, name)
            for model in nodes.values()
            if model.is_running and (model.name == node or (node == "head" and model.head))
        ]
        if len(found) != 1:
            raise NotRunningError(f"{len(found)} running nodes are called {node!r}; expected one")
        return found[0]
