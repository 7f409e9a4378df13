"""From a config to what each node should be."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config.findings import KeyPath
from raycluster_sdk.config.hosts import Login, initial_counts, local_path, logins, worker_bounds
from raycluster_sdk.config.machines import machine_settings, sbatch_options
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig, DockerConfig, WorkerGroup
from raycluster_sdk.config.mounts import mounts_of
from raycluster_sdk.config.params import take_mapping
from raycluster_sdk.config.rules import flag_name
from raycluster_sdk.config.storage import normalized
from raycluster_sdk.config.variables import env_of, values_of
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.applied import Source
from raycluster_sdk.model.names import HEAD, Role, Side
from raycluster_sdk.model.python_env import Environment
from raycluster_sdk.model.record import Member
from raycluster_sdk.model.spec import Mount, NodeSpec, Settings
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.updater.decide.serve import serve_settings

_COUNTED_NAME = re.compile(r"(?P<group>.+)-(?P<index>0|[1-9][0-9]*)")


@attrs.frozen
class LocalFiles:
    """What the config's mounts hold now, and what its Python environments come to."""

    # By the mount's key in the config.
    trees: Mapping[KeyPath, Tree] = attrs.field(factory=dict)
    token: str | None = attrs.field(default=None, repr=False)
    # By worker group; the top-level one is under None.
    python_envs: Mapping[str | None, Environment] = attrs.field(factory=dict)
    # Of the nodes' processors, by name. Each gets the environment for its own.
    architectures: Mapping[str, str] = attrs.field(factory=dict)
    # Where each of these comes from, by its key in the config. The cluster keeps that.
    sources: Mapping[str, Source] = attrs.field(factory=dict)
    # Mounts that were another machine's. What is here counts only if the nodes have the same.
    borrowed: frozenset[KeyPath] = frozenset()

    @property
    def lacking(self) -> dict[str, str]:
        """By key, what an attached caller does not have, in words."""
        keys = [each.lacking for each in self.trees.values()]
        keys += [each.lacking for each in self.python_envs.values()]
        found = {key: self.sources[key] for key in keys if key}
        return {
            key: f"{each.path or 'the Python that it was pinned for'} (on {each.machine})"
            for key, each in found.items()
        }

    # Serve's config.
    serve: Mapping[str, Any] | None = attrs.field(default=None, repr=False)


class Layout:
    """The nodes that a config allows, and their specs."""

    def __init__(
        self,
        config: ClusterConfig,
        pinned_images: Mapping[str, tuple[str, str]] | None = None,
        files: LocalFiles | None = None,
        side: Side = "a",
    ) -> None:
        self.config = config
        self.side = side
        self.files = files or LocalFiles()
        self.bounds = worker_bounds(config)
        self.initial_counts = initial_counts(config)
        self.logins = {login.name: login for login in logins(config)}
        self.head = next(iter(self.logins), HEAD)
        self.pools: dict[str, list[str]] = {group: [] for group in self.bounds}
        for login in list(self.logins.values())[1:]:
            self.pools[login.group].append(login.name)
        self._pinned_images = pinned_images or {}
        self._settings: dict[tuple[str | None, str], Settings] = {}

    def with_files(self, files: LocalFiles) -> Layout:
        """The same nodes, with specs that have these mounts."""
        return Layout(self.config, self._pinned_images, files, self.side)

    def on(self, side: Side) -> Layout:
        """The same nodes, with specs of that side."""
        if side == self.side:
            return self
        return Layout(self.config, self._pinned_images, self.files, side)

    @property
    def counted(self) -> bool:
        return not self.logins

    def group_of(self, name: str) -> str | None:
        """The group of a worker that the config allows; None for any other node."""
        if name == self.head:
            return None
        if not self.counted:
            return self.logins[name].group if name in self.logins else None
        match = _COUNTED_NAME.fullmatch(name)
        return match["group"] if match and match["group"] in self.bounds else None

    def allows(self, name: str) -> bool:
        return name == self.head or self.group_of(name) is not None

    def spec(self, name: str, known: Login | None = None) -> NodeSpec:
        """`known` is how a roster says to log in, for a host that the config has dropped."""
        login = self.logins.get(name) or (known and self._with_local_credentials(known))
        group = None if name == self.head else self.group_of(name) or DEFAULT_GROUP
        kind = group, self.files.architectures.get(name, "")
        if kind not in self._settings:
            self._settings[kind] = _settings(self.config, self.files, *kind)
        settings = self._settings[kind]
        if login and login.ray_ip:
            settings = attrs.evolve(settings, ray_ip=login.ray_ip)
        image, image_id = self._pinned_images.get(name, (None, None))
        if image:
            settings = attrs.evolve(settings, image=image)
        return NodeSpec(
            name=name,
            login=login,
            settings=settings,
            config=self.config,
            image_id=image_id,
            side=self.side,
        )

    def _with_local_credentials(self, login: Login) -> Login:
        """The client that wrote the roster may have had other files and another way in."""
        auth = self.config.auth
        has_key = login.key is not None and os.path.exists(os.path.expanduser(login.key))
        ours = auth.ssh_private_key and str(local_path(self.config, auth.ssh_private_key))
        return attrs.evolve(
            login, key=login.key if has_key else ours, jump_host=auth.jump_host or login.jump_host
        )

    def member(self, spec: NodeSpec) -> Member:
        """A roster names a key only where the host has one of its own."""
        key = self.config.auth.ssh_private_key
        if spec.login and key and spec.login.key in (key, str(local_path(self.config, key))):
            return Member(spec.name, attrs.evolve(spec.login, key=None))
        return Member(spec.name, spec.login)


def _settings(
    config: ClusterConfig, files: LocalFiles, group_name: str | None, architecture: str
) -> Settings:
    role: Role = "head" if group_name is None else "worker"
    group = config.worker_groups.get(group_name or "", WorkerGroup())
    own = config.head if group_name is None else group
    ray, docker = config.ray, config.docker or DockerConfig()
    values: dict[str, Any]
    if role == "head":
        params = _flags(ray.head_start_params)
        values = {
            "image": docker.head_image or docker.image,
            "run_options": docker.run_options + docker.head_run_options,
            "setup_commands": config.setup_commands + config.head_setup_commands,
            "start_commands": config.head_start_ray_commands,
            "port": _port(params.pop("port", ray.port)),
            "dashboard_port": _port(params.pop("dashboard-port", ray.dashboard_port)),
            "dashboard_host": params.pop("dashboard-host", ray.dashboard_host),
            "usage_stats": ray.usage_stats,
            "on_ready": config.hooks.on_ready,
            **serve_settings(config, files.serve),
        }
    else:
        params = _flags(ray.worker_start_params) | _flags(group.start_params)
        setup = config.setup_commands + config.worker_setup_commands + group.setup_commands
        values = {
            "image": group.image or docker.worker_image or docker.image,
            "run_options": docker.run_options + docker.worker_run_options + group.run_options,
            "setup_commands": setup,
            "start_commands": group.start_ray_commands or config.worker_start_ray_commands,
            "cluster_synced_files": config.cluster_synced_files,
        }
    # These two travel in Ray's override variables, which also reach a user's own start command.
    resources = {**take_mapping(params, "resources"), **own.resources}
    labels = {**take_mapping(params, "labels"), **own.labels}
    env = values_of(env_of(config, group_name))
    heads_mode = values_of(config.head.env).get("RAY_AUTH_MODE", config.auth_mode)
    with_token = env.get("RAY_AUTH_MODE", heads_mode).lower() != "disabled"
    has_setup = bool(values["setup_commands"])
    mounts = {
        target: Mount(files.trees[key], mount.on_change or ("reinit" if has_setup else "sync"))
        for target, (key, mount) in mounts_of(config, group_name).items()
        if key in files.trees
    }
    if python_env := files.python_envs.get(group_name) or files.python_envs.get(None):
        python_env = python_env.on(architecture)
        mounts |= {target: Mount(tree, "sync") for target, tree in python_env.mounts.items()}
    supervise = attrs.asdict(config.supervise)
    return Settings(
        role=role,
        group=group_name,
        container_name=docker.container_name,
        engine_options=docker.engine_options,
        use_podman=docker.use_podman,
        internal_network=config.provider.internal_network,
        disable_shm_size_detection=docker.disable_shm_size_detection,
        disable_automatic_runtime_detection=docker.disable_automatic_runtime_detection,
        file_mounts=mounts,
        initialization_commands=config.initialization_commands,
        activate=config.activate,
        python_env=python_env,
        env=env,
        start_params=params,
        resources={name: float(amount) for name, amount in resources.items()},
        labels={name: str(text) for name, text in labels.items()},
        persist_head=ray.persist_head,
        port_range=ray.port_range,
        interface=ray.interface,
        auth_mode="token" if with_token else "disabled",
        auth_token=(env.get("RAY_AUTH_TOKEN") or files.token) if with_token else None,
        post_start=config.hooks.post_start + own.hooks.post_start,
        pre_stop=config.hooks.pre_stop + own.hooks.pre_stop,
        shared_storage=normalized(config.shared_storage),
        sbatch=sbatch_options(config, group_name),
        machine=machine_settings(config, group_name),
        supervise=Supervisor(**supervise) if any(supervise.values()) else None,
        **values,
    )


def _flags(params: Mapping[str, Any]) -> dict[str, Any]:
    return {flag_name(name): value for name, value in params.items()}


def _port(value: object) -> int | str:
    text = str(value)
    if text in ("auto", "0"):
        return "auto"
    if not text.isdecimal() or int(text) > 65535:
        raise ConfigError([Problem(f"{value!r} is not a port", "ray.head_start_params")])
    return int(text)
