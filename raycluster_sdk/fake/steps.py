"""Each step on a node of the fake, as a method with the step's name."""

from __future__ import annotations

import functools
import secrets

import attrs

from raycluster_sdk.errors import CommandError
from raycluster_sdk.fake.node import DASHBOARDS, HOME, FakeNode
from raycluster_sdk.fake.ray import FakeRay, play, scripted
from raycluster_sdk.fake.serve import FakeServe
from raycluster_sdk.fake.services import FakeService
from raycluster_sdk.fake.supervisor import FakeSupervisor
from raycluster_sdk.fake.world import VERSIONS, FakeHost, World
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.facts import takes_token
from raycluster_sdk.model.kept import Kept, Notes
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.state import Container, Head, Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.model.volume import RESULTS_TARGET
from raycluster_sdk.node import steps


@attrs.frozen
class FakeSteps:
    """The types in `node/steps.py` say what each must do. One out of turn is an error."""

    _node: Node
    _host: FakeHost
    _world: World
    _reporter: steps.Reporter

    @property
    def _model(self) -> FakeNode:
        return self._host.node(self._node.spec)

    async def evict(self, step: steps.Evict) -> None:
        """Every Ray of the fake is one of the library's, and those are never evicted."""

    async def initialize(self, step: steps.CommandStep) -> None:
        await self._run(step.name, step.command)

    pre_stop = health_check = initialize

    async def pull(self, step: steps.Pull) -> None:
        """Every image is everywhere."""

    async def build(self, step: steps.Build) -> str:
        model, spec = self._model, self._node.spec
        assert spec.settings.python_env is not None
        python = ".".join([*step.pythons[0].split("."), "0"][:3])
        model.built = Versions(spec.settings.python_env.pins.ray or VERSIONS.ray, python)
        if not spec.settings.image:
            model.python_envs = f"{HOME}/.local/share/raycluster_sdk/python_envs/{spec.cluster}"
        return python

    async def trial(self, step: steps.TryOut) -> Versions | None:
        for command in self._node.trial_commands:
            await self._run(step.name, command)
        built = self._model.built if self._node.spec.settings.python_env else None
        return built or self._world.versions.get(self._world.build(self._node.spec) or "", VERSIONS)

    async def drain(self, step: steps.Drain) -> None:
        if self._model.ray is not None:
            self._model.ray.draining.add(self._model.node_id)

    async def stop(self, step: steps.Stop) -> tuple[Kept, ...]:
        for service in self._model.services.values():
            service.hold_back()
        self._model.stop()
        return self._model.keep_job_files() if step.keeping else ()

    async def container(self, step: steps.NewContainer) -> tuple[Kept, ...]:
        model, build = self._model, self._world.build(self._node.spec)
        model.require(model.ray is None, "its container was discarded while Ray ran")
        kept = model.keep_job_files()
        model.container = None
        model.sessions = []
        for service in () if self._node.has_host else model.services.values():
            service.is_running = False
        if build:
            model.container = Container(id=secrets.token_hex(8), image_id=build, running=True)
            if not self._node.has_host:
                model.container = attrs.evolve(model.container, address=model.address)
            mounts = self._node.spec.settings.file_mounts
            folders = [target for target, mount in mounts.items() if mount.tree.is_dir]
            model.add_volumes([RESULTS_TARGET, *folders])
        return kept

    async def resume(self, step: steps.Resume) -> None:
        model = self._model
        model.container = model.container and attrs.evolve(model.container, running=True)

    async def files(self, step: steps.SyncFiles) -> tuple[Kept, ...]:
        self._require_place(step.name)
        model = self._model
        aside = model.mounts.sync(self._node.spec.settings.file_mounts, model.files)
        return tuple(model.set_aside(target, files) for target, files in aside.items())

    async def switch(self, step: steps.Switch) -> None:
        model = self._model
        model.require(model.built, "it switched to an environment that was never built")
        model.python_env = model.built

    async def setup(self, step: steps.CommandStep) -> None:
        self._require_place(step.name)
        if step.name in (Step.SETUP, Step.START):
            self._model.environment = NodeEnvironment.of(self._node.spec)
        await self._run(step.name, step.command)

    async def post_start(self, step: steps.CommandStep) -> None:
        self._model.require(self._model.ray, f"{step.name} came before Ray")
        await self.setup(step)

    on_ready = post_start

    async def serve(self, step: steps.KeepApplications) -> None:
        self._model.serve_document = step.document

    async def copy_from_head(self, step: steps.CopyFromHead) -> tuple[Kept, ...]:
        """What the user's commands write is not modelled."""
        return ()

    async def start(self, step: steps.Start) -> None:
        await self.setup(step)
        model, settings = self._model, self._node.spec.settings
        own = settings.start_commands
        if own and (step.command != own[-1] or model.ray is not None):
            return
        if not settings.python_env:
            model.python_env = None
        ray = self._world.installed(model).ray
        if self._node.head.token and not takes_token(ray):
            raise self._failure(
                f"Ray {ray} has no token authentication, so it was not started. Install Ray 2.52 or"
                " later or, on a network that you trust, write `auth_mode: disabled` in the config."
            )
        self._start_ray(step.gcs_epoch)

    async def services(self, step: steps.SyncServices) -> None:
        model = self._model
        model.require(model.record, "a service came before its record")
        for name in step.remove:
            model.services.pop(name, None)
        for service, launcher in step.run:
            model.services[service.name] = self._service(service, launcher)

    async def remove(self, step: steps.Remove) -> steps.Removed:
        model = self._model
        model.stop()
        model.require(not self._host.has_other_side(self._node.spec), "its other side was left")
        earlier = [each for each in model.kept() if each.kind == "files"]
        written = model.keep_job_files() if step.volumes != "deleted" else ()
        self._host.take(model.cluster, model.name)
        left = self._host.nodes[model.cluster, model.name] = model.remove(step)
        left.address = self._host.address
        volumes = [each for each in left.kept() if each.kind == "volume"]
        kept = (*volumes, *earlier, *(() if model.container else written))
        return steps.Removed(kept, self._host.notes.get(model.cluster, Notes()).hosts)

    async def save_files(self, step: steps.SaveFiles) -> None:
        self._model.saved_mounts = self._model.mounts.copy()

    async def restore_files(self, step: steps.RestoreFiles) -> tuple[Kept, ...]:
        model = self._model
        saved, model.saved_mounts = model.saved_mounts, None
        if saved is not None:
            model.mounts.become(saved)
        return ()

    async def reserve_gpus(self, step: steps.ReserveGpus) -> None:
        """The head is listed without them meanwhile."""
        model = self._model
        assert model.ray is not None
        listed = model.ray.alive[model.node_id]
        resources = {**listed.resources}
        gpus = resources.pop("GPU", 0) + model.reserved_gpus
        model.reserved_gpus = gpus if step.reserved else 0
        resources |= {} if step.reserved else {"GPU": gpus}
        model.ray.alive[model.node_id] = attrs.evolve(listed, resources=resources)

    async def retire(self, step: steps.Retire) -> tuple[Kept, ...]:
        self._model.require(self._model.ray is None, "it was retired while Ray ran")
        kept = self._model.keep_job_files()
        self._host.retire(self._node.spec)
        return kept

    def _service(self, service: Service, launcher: Launcher) -> FakeService:
        if isinstance(service, Supervisor):
            record = self._node.state.record
            start = functools.partial(self._start_ray, (record and record.gcs_epoch) or "")
            return FakeSupervisor(service, launcher, self._node, self._world, start)
        return FakeService(service, launcher)

    def _start_ray(self, epoch: str) -> None:
        if self._node.spec.is_head:
            self._start_head(epoch)
        else:
            self._join()

    def _start_head(self, epoch: str) -> None:
        node, model = self._node, self._model
        port, dashboard = node.head.gcs_port or 6379, node.head.dashboard or ("127.0.0.1", 8265)
        if taken := self._host.busy_ports(model.address) & {port, dashboard[1]}:
            raise self._failure(f"port {min(taken)}: Address already in use")
        ray = model.stores.get(epoch) or FakeRay(
            self._world.jobs, model.write, FakeServe(self._world.applications)
        )
        model.sessions = [*(each for each in model.sessions[-2:] if each is not ray), ray]
        model.join(node, ray, port, self._world.resources)
        model.stores = {epoch: ray} if node.spec.settings.keeps_gcs_state else {}
        ray.head_id = model.node_id
        model.write({f"{DASHBOARDS}/default_grafana_dashboard.json": b'{"panels": []}'})
        model.head = Head(
            ip=model.address,
            gcs_port=port,
            dashboard=dashboard,
            client_port=10001,
            token=node.head.token,
        )

    def _join(self) -> None:
        node, model, world = self._node, self._model, self._world
        there = world.by_address.get(node.head.ip)
        port = node.head.gcs_port or 6379
        heads = (
            x
            for x in (there.nodes.values() if there else ())
            if x.head and (x.address, x.gcs_port) == (node.head.ip, port)
        )
        head = next(heads, None)
        if head is None or head.head is None or head.ray is None:
            raise self._failure("no GCS answers")
        model.require(head.head.token == node.head.token, "it was given the wrong token")
        if world.installed(model) != world.installed(head):
            raise self._failure("Version mismatch")
        model.join(node, head.ray, port, world.resources)

    def _failure(self, said: str) -> CommandError:
        return CommandError(self._node.name, Step.START, "ray start", 1, said)

    def _require_place(self, step: Step) -> None:
        model = self._model
        model.require(model.record, f"{step} came before its record")
        inside = bool(model.container and model.container.running)
        model.require(inside == bool(self._node.spec.settings.image), f"{step} in the wrong place")

    async def _run(self, step: Step, command: str) -> None:
        if outcome := command and scripted(self._world.commands, command):
            await play(outcome, self._reporter.output, self._reporter.output)
            if outcome.exit_code:
                raise CommandError(self._node.name, step, command, outcome.exit_code, "")
