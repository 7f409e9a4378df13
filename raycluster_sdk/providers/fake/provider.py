"""A provider whose nodes are a model in memory, with faults on request."""

from __future__ import annotations

import asyncio
import ipaddress
import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.python_env import has_python_env
from raycluster_sdk.errors import (
    ClusterBusyError,
    CommandError,
    UnreachableError,
)
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.ray_api import JobRequest, RayApi
from raycluster_sdk.model.record import Record, Versions, encode
from raycluster_sdk.model.requests import Command, StepContext, VersionSource
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Container, Head, Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.providers.fake.controls import VERSIONS, FakeControls
from raycluster_sdk.providers.fake.node import HOME, FakeNode
from raycluster_sdk.providers.fake.ray import FakeApi, FakeRay, Outcome, scripted, unscripted
from raycluster_sdk.providers.protocol import Provider

# Set aside for benchmarks, so that nothing real has these addresses.
_FIRST_ADDRESS = ipaddress.IPv4Address("198.18.0.1")


class FakeProvider(FakeControls, Provider):
    """A provider whose nodes are a model in memory, for testing programs that use this library.

    Several `Cluster` objects may share one instance, as clients share real hosts.

    Commands of the config succeed unless scripted; `run` and jobs must be scripted. Where a method
    takes `cluster`, it may be left out while only one cluster has a node of that name.

    Given a config whose type is `pool`, `slurm` or `custom`, its nodes acquire and release
    machines, which come at once unless `queue` says otherwise.

    Args:
        resources: What each node has unless its settings say otherwise; by default, 4 CPUs.

    Attributes:
        calls: Every call so far, as `(cluster, node, step)`.
    """

    def __init__(self, *, resources: Mapping[str, float] | None = None) -> None:
        super().__init__()
        self._resources = {"CPU": 4.0} if resources is None else dict(resources)
        self._heads: dict[str, FakeNode] = {}
        self._addresses = (str(_FIRST_ADDRESS + offset) for offset in itertools.count())
        self._holders: dict[tuple[str, str], str] = {}

    async def open(self) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        """The model stays, as real nodes do."""

    async def discover(self, config: ClusterConfig) -> Sequence[str]:
        nodes = self._clusters.get(config.cluster_name, {}).values()
        counted = config.provider.head_ip is None
        found = [model.name for model in nodes if counted and (model.record or model.container)]
        return list(dict.fromkeys((*found, *self._machines.names(config))))

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        await self._begin(spec, "observe")
        model, lease = self._model(spec), self._machines.lease(spec)
        if lease and not lease.usable:
            return NodeState(lease=lease)
        state = model.state(
            thorough=thorough, image_id=self._build(spec), measure=spec.measure_volumes
        )
        if (spec.login or lease) and model.container:
            state = attrs.evolve(state, host_home=HOME)
        state = attrs.evolve(state, lease=lease) if lease else state
        in_place = model.container or not spec.settings.image
        if spec.observed and state.mounts is not None and in_place:
            mounts = model.mounts.preview(spec.settings.file_mounts, model.files)
            return attrs.evolve(state, mounts=mounts)
        return state

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        await self._begin(node.spec, "versions")
        model = self._model(node.spec)
        wanted = has_python_env(node.spec.config, node.spec.settings.group)
        if model.python_env and (source == "running" or (source == "installed" and wanted)):
            return model.python_env
        container = model.container
        held = container.image_id if container else None
        build = self._build(node.spec) if source == "image" else held
        return self._versions.get(build or "", VERSIONS)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        key = (spec.cluster, spec.name)
        await self._begin(spec, "hold")
        if key in self._holders:
            raise ClusterBusyError(spec.cluster, self._holders[key])
        self._holders[key] = holder
        try:
            acquired()
            await self._until_cut(spec)
        finally:
            del self._holders[key]

    async def save(self, node: Node, record: Record) -> None:
        await self._begin(node.spec, "save")
        if not node.state.lacks_machine:
            self._model(node.spec).record = record

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        spec, model = node.spec, self._model(node.spec)
        await self._begin(spec, step)
        lease = self._machines.lease(spec)
        if step in (Step.ACQUIRE, Step.RELEASE):
            model.require(lease, f"{step} is not for this type of provider")
        elif lease and not lease.usable and step not in (Step.REMOVE, Step.RESOLVE):
            raise UnreachableError(spec.name, lease.lost or "it has no machine")
        if step in (Step.FILES, Step.SETUP, Step.START, Step.POST_START, Step.ON_READY):
            model.require(model.record, f"{step} came before its record")
            placed = model.container and model.container.running
            model.require(bool(placed) == bool(spec.settings.image), f"{step} in the wrong place")
        if step in (Step.POST_START, Step.ON_READY):
            model.require(model.ray, f"{step} came before Ray")
        for text in spec.trial_commands if step is Step.TRIAL else (context.command,):
            if outcome := text and scripted(self._commands, text):
                await _play(outcome, Command(text="", stdout=context.output, stderr=context.output))
                if outcome.exit_code:
                    raise CommandError(spec.name, step, text, outcome.exit_code, "")
        self._change(model, node, step, context)

    def _change(self, model: FakeNode, node: Node, step: Step, context: StepContext) -> None:
        spec, settings = node.spec, node.spec.settings
        if step is Step.DRAIN and model.ray is not None:
            model.ray.draining.add(model.node_id)
        elif step is Step.STOP:
            model.stop()
        elif step is Step.CONTAINER:
            model.require(model.ray is None, "its container was discarded while Ray ran")
            build = self._build(spec)
            model.container = (
                Container(id=secrets.token_hex(8), image_id=build, running=True, offers_trial=True)
                if build
                else None
            )
            folders = (target for target, x in settings.file_mounts.items() if x.tree.is_dir)
            model.add_volumes(folders if build else ())
        elif step is Step.RESUME and model.container is not None:
            model.container = attrs.evolve(model.container, running=True)
        elif step is Step.RESOLVE and context.unresolved:
            context.pinned(list(self._index.resolve(context.unresolved)))
        elif step is Step.BUILD and settings.python_env:
            python = ".".join([*context.pythons[0].split("."), "0"][:3])
            model.built = Versions(settings.python_env.pins.ray or VERSIONS.ray, python)
            if not settings.image:
                model.python_envs = f"{HOME}/.local/share/raycluster_sdk/python_envs/{spec.cluster}"
            context.found_python(python)
        elif step is Step.SWITCH:
            model.require(model.built, "it switched to an environment that was never built")
            model.python_env = model.built
        elif step is Step.FILES:
            model.mounts.sync(settings.file_mounts, model.files)
        elif step is Step.START and context.command == (settings.start_commands or ("",))[-1]:
            if model.ray is None or not settings.start_commands:
                self._start(model, node, context.life)
        elif step is Step.ACQUIRE:
            self._machines.acquire(spec)
        elif step is Step.RELEASE:
            model.require(model.ray is None, "its machine was released while Ray ran")
            self._machines.release(spec)
            del self._clusters[spec.cluster][spec.name]
        elif step is Step.REMOVE:
            model.stop()
            self._clusters[spec.cluster][spec.name] = model.removed(
                keep_volumes=context.keep_volumes
            )

    def _start(self, model: FakeNode, node: Node, life: str) -> None:
        if not node.spec.settings.python_env:
            model.python_env = None
        if not node.spec.is_head:
            head = self._heads.get(node.head.ip)
            if head is None or head.head is None or head.ray is None:
                raise CommandError(node.name, Step.START, "ray start", 1, "no GCS answers")
            model.require(head.head.token == node.head.token, "it was given the wrong token")
            if self._installed(model) != self._installed(head):
                raise CommandError(node.name, Step.START, "ray start", 1, "Version mismatch")
            model.join(node, head.ray, self._resources)
            return
        ray = model.stores.get(life) or FakeRay(self._jobs, model.write)
        model.join(node, ray, self._resources)
        model.stores = {life: ray} if node.spec.settings.keeps_gcs_state else {}
        ray.head_id = model.node_id
        model.head = Head(
            ip=model.address,
            gcs_port=node.head.gcs_port or 6379,
            dashboard=node.head.dashboard or ("127.0.0.1", 8265),
            client_port=10001,
            token=node.head.token,
        )
        self._heads[model.address] = model

    async def run(self, node: Node, command: Command) -> int:
        if command.probe is not None:
            self._require_link(node.spec)
            if command.probe.kind == "records":
                return await self._list_records(node.name, command)
            nodes = self._clusters[node.spec.cluster]
            return await self._answer(node, command, nodes)
        await self._begin(node.spec, "run")
        outcome = scripted(self._commands, command.text)
        if outcome is None:
            raise unscripted("on_command", command.text, node, command.env)
        await _play(outcome, command)
        if outcome.exit_code == 0 and "RAY_JOB_SUBMISSION_ID" in command.env:
            job_id, text = command.env["RAY_JOB_SUBMISSION_ID"], command.env["RAY_JOB_ENTRYPOINT"]
            await (await self.ray_api(node)).submit(JobRequest(id=job_id, entrypoint=text))
        return outcome.exit_code

    async def _list_records(self, host: str, command: Command) -> int:
        for cluster, nodes in self._clusters.items():
            if host in nodes and (record := nodes[host].record):
                folders = f"probe record {slug(cluster)} {slug(host)} "
                await command.stdout(folders.encode() + encode(record) + b"\n")
        await command.stdout(b"probe done\n")
        return 0

    async def upload(self, node: Node, tree: Tree, target: str) -> None:
        await self._begin(node.spec, "upload")
        await asyncio.to_thread(self._model(node.spec).side(node).receive, tree, target)

    async def download(self, node: Node, source: str, target: Path, *, into: bool) -> None:
        await self._begin(node.spec, "download")
        model = self._model(node.spec)
        if model.ray is not None:
            model.ray.settle()
        await asyncio.to_thread(model.side(node).send, source, target, into)

    async def forward(self, node: Node, address: tuple[str, int], port: int) -> tuple[str, int]:
        # Nothing listens at the address, and its name never resolves.
        return "fake.invalid", port or address[1]

    async def ray_api(self, head: Node) -> RayApi:
        def reach() -> FakeRay:
            self._require_link(head.spec)
            model = self._model(head.spec)
            if model.head is None or model.ray is None:
                raise UnreachableError(head.name, "Ray's dashboard gave no answer")
            return model.ray

        return FakeApi(reach, head)

    def _model(self, spec: NodeSpec) -> FakeNode:
        nodes = self._clusters[spec.cluster]
        if spec.name not in nodes:
            nodes[spec.name] = FakeNode(spec.name, next(self._addresses))
        return nodes[spec.name]

    def _build(self, spec: NodeSpec) -> str | None:
        image = spec.settings.image
        if image and image not in self._builds:
            self._builds[image] = f"sha256:{digest(image, 64)}"
        return spec.image_id or self._builds.get(image or "")

    def _installed(self, model: FakeNode) -> Versions:
        image_id = model.container.image_id if model.container else ""
        return model.python_env or self._versions.get(image_id, VERSIONS)


async def _play(outcome: Outcome, command: Command) -> None:
    for sink, text in ((command.stdout, outcome.stdout), (command.stderr, outcome.stderr)):
        if text:
            await sink(text.encode())
    await asyncio.sleep(outcome.seconds)
