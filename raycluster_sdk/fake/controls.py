"""What a test does to the fake provider's model: faults, scripts, work and releases."""

from __future__ import annotations

import math
import secrets
from collections.abc import Container, Mapping, Sequence
from typing import Literal

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.errors import NotRunningError
from raycluster_sdk.fake.door import status_at
from raycluster_sdk.fake.faults import Fault, Faults
from raycluster_sdk.fake.node import FakeNode
from raycluster_sdk.fake.ray import Scripted
from raycluster_sdk.fake.serve import Script
from raycluster_sdk.fake.world import VERSIONS, World
from raycluster_sdk.model.ray_api import Load, Resources, Work
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.service import Launcher


class FakeControls:
    def __init__(self, world: World) -> None:
        self._world, self._faults = world, Faults()
        self.calls = self._faults.calls

    def fail(
        self,
        node: str | None = None,
        step: str | None = None,
        *,
        times: float = 1,
        error: Exception | None = None,
        cluster: str | None = None,
    ) -> None:
        """Make the next matching calls raise.

        Args:
            node: The node's name; by default, any.
            step: A `Step`, or the name of another call; by default, any.
            times: How many calls fail.
            error: What they raise; by default, a `CommandError`.
            cluster: The cluster's name; by default, any.
        """
        self._faults.rules.append(Fault(node, step, cluster, times, fails=True, error=error))

    def delay(
        self,
        node: str | None = None,
        step: str | None = None,
        *,
        seconds: float,
        times: float = math.inf,
        cluster: str | None = None,
    ) -> None:
        """Make matching calls wait before they act.

        Args:
            node: The node's name; by default, any.
            step: A `Step`, or the name of another call; by default, any.
            seconds: How long they wait.
            times: How many calls wait; by default, all.
            cluster: The cluster's name; by default, any.
        """
        self._faults.rules.append(Fault(node, step, cluster, times, seconds))

    def outage(self, node: str, *, cluster: str | None = None) -> None:
        """Cut the link to a node, whose processes run on. Calls in flight fail too.

        Args:
            node: The name of the node, or of a pool's host.
            cluster: The cluster's name; by default, any.
        """
        self._faults.cut(Fault(node, None, cluster))

    def block(
        self, node: str, ports: int | Container[int] | None = None, *, source: str | None = None
    ) -> None:
        """Drop connections to a node's Ray ports, as a firewall would, until `heal`.

        `check` reports it, and `up` fails for a worker that it cuts off. The provider's own calls
        still get through; `outage` cuts those.

        Args:
            node: The node's name, or "head".
            ports: A port, or a range or set of them. By default, all.
            source: The only node whose connections are dropped. By default, every node's are.
        """
        self._world.blocks.append((node, (ports,) if isinstance(ports, int) else ports, source))

    def unshare(self, node: str) -> None:
        """Give a node a folder of its own at the path of `shared_storage`, until `heal`.

        Args:
            node: The node's name, or "head".
        """
        self._world.unshared.add(node)

    def heal(self, node: str | None = None) -> None:
        """Take back failures, delays, outages, blocks and `unshare`.

        Args:
            node: Only those that name this node; by default, all.
        """
        self._faults.heal(node)
        self._world.unshared = {each for each in self._world.unshared if node not in (None, each)}
        self._world.blocks[:] = [each for each in self._world.blocks if node not in (None, each[0])]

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
        self._world.commands.append(Scripted(pattern, exit_code, stdout, stderr, seconds))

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
            files: Files that appear on the head at its end, by path. A relative path starts at
                the job's `working_dir`, if it has one.
        """
        self._world.jobs.append(Scripted(pattern, exit_code, logs, "", seconds, dict(files or {})))

    def publish_image(
        self, name: str, *, ray: str = VERSIONS.ray, python: str = VERSIONS.python
    ) -> None:
        """Point an image's name at a new build.

        Args:
            name: The image's name.
            ray: The version of Ray in it.
            python: The version of Python in it.
        """
        self._world.builds[name] = f"sha256:{secrets.token_hex(32)}"
        self._world.versions[self._world.builds[name]] = Versions(ray, python)

    def publish_package(self, name: str, version: str) -> None:
        """Add a release to the index that `python_env` is resolved against.

        A package that was never published has whichever version is asked for.

        Args:
            name: The package's name.
            version: The release's version.
        """
        self._world.index.publish(name, version)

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
        model.ray.placed[work] = now() + seconds, resources or usual

    def place_group(
        self, nodes: Sequence[str], *, seconds: float = math.inf, cluster: str | None = None
    ) -> None:
        """Run a placement group with an actor on each of some nodes, as Ray Train does.

        Args:
            nodes: The nodes' names.
            seconds: How long the actors last; by default, until their nodes stop.
            cluster: The cluster's name.

        Raises:
            NotRunningError: Not exactly one running node has one of the names.
        """
        ray = self._running("head", cluster).ray
        assert ray is not None
        ray.placement_groups.append({self._running(node, cluster).node_id for node in nodes})
        for node in nodes:
            self.place_work(node, "actor", seconds=seconds, cluster=cluster)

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

    def on_application(self, name: str, *, error: str = "", load_seconds: float = 0) -> None:
        """Script how the replicas of an application of `serve.config` start from now on.

        Those that run go on. Each replica needs room on a node: one CPU, unless its deployment's
        `ray_actor_options` say otherwise.

        Args:
            name: The application's name.
            error: What each fails with. By default, they start.
            load_seconds: How long each takes to start.
        """
        self._world.applications[name] = Script(error, load_seconds)

    def request(
        self, path: str = "/", *, seconds: float = 0, cluster: str | None = None
    ) -> dict[str, int]:
        """Send a request through the front door to each head that it gives any.

        Args:
            path: The request's path.
            seconds: How long the requests stay open.
            cluster: The cluster's name.

        Returns:
            Each one's status, by the side that answers: 200, 404 without a route, 408 without a
            replica, or 503 without Serve.

        Raises:
            NotRunningError: Not exactly one front door is running.
        """
        doors = [
            (host, name, door)
            for host in self._world.hosts.values()
            for name, door in host.doors.items()
            if door.running and cluster in (None, name)
        ]
        if len(doors) != 1:
            raise NotRunningError(f"{len(doors)} front doors are running; expected one")
        ((host, name, door),) = doors
        chosen = [each for each in door.backends if each.weight]
        host.requests += [(name, each.side, now() + seconds) for each in chosen if seconds]
        return {x.side: status_at(self._world, host, x.address, path) or 503 for x in chosen}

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
        for service in model.services.values():
            service.reboot()
        doors = self._world.by_address[model.address].doors
        if (door := doors.get(model.cluster)) and door.launcher is Launcher.PROCESS:
            doors[model.cluster] = attrs.evolve(door, running=False)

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
        self._world.queue.delay(cluster, node, seconds, reason)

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
        owner, request = self._world.queue.find(cluster, node)
        if warn:
            request.expiring = reason
        else:
            request.lost = reason
            for model in self._world.host(request.host).take(owner, node):
                model.stop()

    def _running(self, node: str, cluster: str | None) -> FakeNode:
        found = [
            model
            for model in self._world.nodes(cluster)
            if model.is_running and (model.name == node or (node == "head" and model.head))
        ]
        if len({(each.cluster, each.name) for each in found}) == 1:
            # Of a handover's two heads, the live one.
            return max(found, key=lambda each: each.record.roster.turn if each.record else 0)
        raise NotRunningError(f"{len(found)} running nodes are called {node!r}; expected one")
