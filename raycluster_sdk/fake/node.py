"""The fake provider's model of one node. A step that a real node could not take is an error."""

from __future__ import annotations

import posixpath
import secrets
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from raycluster_sdk.errors import CommandError
from raycluster_sdk.fake.mounts import FakeMounts
from raycluster_sdk.fake.ray import FakeRay
from raycluster_sdk.fake.services import FakeService
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.memory import APPLIED
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.ray_api import RayNode
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.requests import Where
from raycluster_sdk.model.state import Container, Head, Node, NodeState, Raylet
from raycluster_sdk.model.tree import FileNames, Tree
from raycluster_sdk.model.volume import KEPT_TARGET, Volume
from raycluster_sdk.node.steps import Remove

HOME = "/home/fake"
LOGS = "/tmp/ray/logs"
DASHBOARDS = "/tmp/ray/metrics/grafana/dashboards"
_KEPT_IN_CONTAINER = "/var/lib/raycluster_sdk/kept"


@attrs.define
class FakeNode:
    name: str
    address: str
    cluster: str
    record: Record | None = None
    container: Container | None = None
    mounts: FakeMounts = attrs.field(factory=lambda: FakeMounts(_absolute))
    files: dict[str, bytes] = attrs.field(factory=dict)
    saved_mounts: FakeMounts | None = None
    reserved_gpus: float = 0
    token: str | None = None
    # The Ray that it has joined, its id there, and its services if it is the head.
    ray: FakeRay | None = None
    node_id: str = ""
    gcs_port: int | None = None
    head: Head | None = None
    stores: dict[str, FakeRay] = attrs.field(factory=dict)
    # By path. What they hold is in `files`.
    volumes: dict[str, Volume] = attrs.field(factory=dict)
    # Those that outlasted an earlier node of this name.
    kept_volumes: dict[str, Volume] = attrs.field(factory=dict)
    # The Python environments that were built last and that are in use, and their folder on a host.
    built: Versions | None = None
    python_env: Versions | None = None
    python_envs: str = ""
    # What a supervisor would deploy again.
    serve_document: Mapping[str, Any] | None = None
    # Holds the files of the host, where the node is a container on one.
    host: FakeNode | None = None
    # The files of its memory: this side's own, and those that both sides share.
    memory: dict[str, bytes] = attrs.field(factory=dict)
    lasting: dict[str, bytes] = attrs.field(factory=dict)
    environment: NodeEnvironment | None = None
    # The last few Rays whose head it was, for as long as it has their log folders.
    sessions: list[FakeRay] = attrs.field(factory=list)
    services: dict[str, FakeService] = attrs.field(factory=dict)
    supervisor_events: list[dict[str, Any]] = attrs.field(factory=list)
    # The calls of `run` that are under way, and all that there have been.
    commands_running: int = 0
    commands_begun: int = 0

    @property
    def is_running(self) -> bool:
        """A drained node's raylet has left by itself."""
        return self.ray is not None and self.node_id in self.ray.alive

    def state(
        self,
        *,
        with_files: bool,
        image_id: str | None,
        has_other_side: bool = False,
        **of_the_host: Any,
    ) -> NodeState:
        if self.ray is not None:
            self.ray.settle()
        can_look = self.container is None or self.container.running
        return NodeState(
            record=self.record,
            has_other_side=has_other_side,
            damaged=self.record is None
            and bool(self.container or (self.volumes and not has_other_side)),
            machine=self.address,
            identity=self.address,
            address=self.address,
            home=HOME,
            has_python_env=self.python_env is not None and can_look,
            python_envs=self.python_envs,
            raylet=self._raylet() if self.is_running else None,
            head=self.head,
            logs=LOGS if self.node_id else "",
            starting=self.ray is not None,
            token=self.token,
            stores=tuple(self.stores),
            container=self.container,
            volumes=tuple(self.volumes.values()),
            image_id=image_id if with_files and self.container else None,
            mounts=self.mounts.check(self.files) if with_files and can_look else None,
            applied=self.memory.get(APPLIED, b"").partition(b"\n")[0].decode(),
            environment=self.environment if can_look else None,
            services={name: each.state() for name, each in self.services.items()},
            **of_the_host,
        )

    def empty_side(self) -> FakeNode:
        """A side of this node that has nothing but what the sides share."""
        shared = ("mounts", "files", "volumes", "kept_volumes", "python_envs", "host", "lasting")
        return FakeNode(
            self.name, self.address, self.cluster, **{x: getattr(self, x) for x in shared}
        )

    def volume_sizes(self) -> dict[str, int]:
        return {
            x.name: sum(map(len, self._below(path).values())) for path, x in self.volumes.items()
        }

    def side(self, where: Where) -> FakeNode:
        """What holds the files that a copy is for."""
        if self.container is None or where != "host":
            return self
        self.host = self.host or FakeNode(self.name, self.address, self.cluster)
        return self.host

    def add_volumes(self, targets: Iterable[str]) -> None:
        """Those that were kept come back."""
        self.volumes |= self.kept_volumes | self.volumes
        self.kept_volumes.clear()
        for target in targets:
            path = _KEPT_IN_CONTAINER if target == KEPT_TARGET else _absolute(target)
            name = f"{self.name}-{digest(path, 8)}"
            self.volumes[path] = Volume(name=name, target=target, path=path)

    def set_aside(self, target: str, files: Mapping[str, bytes], above: str = "") -> Kept:
        if self.container:
            self.add_volumes([KEPT_TARGET])
        top = _KEPT_IN_CONTAINER if self.container else self.kept_folder
        above = above or posixpath.commonpath([_absolute(target), *map(posixpath.dirname, files)])
        folder = f"{top}/{secrets.token_hex(4)}"
        self.write({folder + path: content for path, content in files.items()})
        return self._kept("files", target, folder + above.rstrip("/"))

    def keep_job_files(self) -> tuple[Kept, ...]:
        kept = []
        for folder in (ray.working_dir for ray in self.sessions):
            names = self._below(folder)
            if files := {f"/working_dir/{x}": self.files.pop(f"{folder}/{x}") for x in names}:
                kept.append(self.set_aside("working_dir", files, "/working_dir"))
        return tuple(kept)

    @property
    def kept_folder(self) -> str:
        return f"{HOME}/.local/share/raycluster_sdk/kept/{self.cluster}/{self.name}"

    def remove(self, step: Remove) -> FakeNode:
        """Return what is left of the node."""
        left = FakeNode(self.name, self.address, self.cluster, python_envs=self.python_envs)
        self.mounts.delete_secrets(self.files)
        left.kept_volumes = self.kept_volumes
        if step.volumes == "whole":
            left.volumes, left.mounts = self.volumes, self.mounts
        elif step.volumes == "sorted":
            left.kept_volumes |= {path: x for path, x in self.volumes.items() if self._below(path)}
        inside = tuple(f"{x}/" for x in (*left.volumes, *left.kept_volumes, self.kept_folder))
        left.files = {path: x for path, x in self.files.items() if path.startswith(inside)}
        return left

    def kept(self) -> list[Kept]:
        """What a node that has gone has left behind."""
        volumes = (self.volumes | self.kept_volumes).items()
        found = [
            attrs.evolve(self._kept("volume", volume.shown, path), location=volume.name)
            for path, volume in volumes
            if self._below(path)
        ]
        if self._below(self.kept_folder):
            found.append(self._kept("files", KEPT_TARGET, self.kept_folder))
        return found

    def _kept(self, kind: Literal["files", "volume"], target: str, folder: str) -> Kept:
        files = self._below(folder)
        names = FileNames.of([f"./{name}".encode() for name in files])
        return Kept(self.name, kind, target, folder, sum(map(len, files.values())), str(names))

    def _raylet(self) -> Raylet:
        ports = self.record.ports if self.record else {}
        return Raylet(
            node_id=self.node_id,
            ip=self.address,
            ports=(ports.get("node_manager", 40001), ports.get("object_manager", 40002)),
            first_worker_port=ports.get("min_worker", 0),
        )

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise AssertionError(f"{self.name}: {what}")

    def join(self, node: Node, ray: FakeRay, gcs_port: int, resources: Mapping[str, float]) -> None:
        self.require(self.ray is None, "Ray was started without being stopped first")
        settings = node.spec.settings
        flags = {"CPU": "num-cpus", "GPU": "num-gpus"}
        given = {
            name: float(str(settings.start_params[flag]))
            for name, flag in flags.items()
            if flag in settings.start_params
        }
        total = {**resources, **given, **settings.resources}
        self.ray, self.node_id, self.token = ray, secrets.token_hex(14), node.head.token
        self.gcs_port = gcs_port
        ray.alive[self.node_id] = RayNode(self.node_id, {key: n for key, n in total.items() if n})
        self.write({f"{LOGS}/raylet.out": f"node {self.node_id} started\n".encode()})

    def stop(self) -> None:
        if self.ray is not None:
            self.ray.lose(self.node_id)
        self.ray = self.head = None

    def write(self, files: Mapping[str, bytes]) -> None:
        self.files |= {_absolute(path): content for path, content in files.items()}

    def receive(self, tree: Tree, target: str) -> None:
        if tree.is_dir:
            names = [entry.name.decode() for entry in tree.entries if stat.S_ISREG(entry.mode)]
            self.write({f"{target}/{name}": (tree.source / name).read_bytes() for name in names})
            return
        into = target.endswith("/") or target == "~" or self._below(_absolute(target))
        self.write({f"{target}/{tree.source.name}" if into else target: tree.source.read_bytes()})

    def send(self, source: str, target: Path, into: bool) -> None:
        path = _absolute(source)
        copies = {target / name: content for name, content in self._below(path).items()}
        if path in self.files:
            inside = into or target.is_dir()
            copies = {target / posixpath.basename(path) if inside else target: self.files[path]}
        if not copies:
            raise CommandError(self.name, "download", source, 1, f"{path}: no such file or folder")
        for local, content in copies.items():
            local.parent.mkdir(parents=True, exist_ok=True)
            local.write_bytes(content)

    def _below(self, folder: str) -> dict[str, bytes]:
        prefix = folder.rstrip("/") + "/"
        return {
            path.removeprefix(prefix): content
            for path, content in self.files.items()
            if path.startswith(prefix)
        }


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(HOME, "." + path[1:] if path[:1] == "~" else path))
