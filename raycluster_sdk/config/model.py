"""The config classes. Field names are the YAML keys."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import attrs

DEFAULT_GROUP = "worker"

# A callback is given the host's name (password) or the key's path (passphrase).
Secret = str | Callable[[str], str | Awaitable[str]]
Port = int | Literal["auto"]
ParamValue = bool | int | float | str | Mapping[str, Any]
OnChange = Literal["sync", "restart", "reinit"]


@attrs.frozen
class Host:
    host: str
    ssh_user: str | None = None
    ssh_port: int | None = None
    ssh_private_key: str | None = None
    ray_ip: str | None = None
    group: str | None = None


@attrs.frozen(kw_only=True)
class ProviderConfig:
    type: str = "local"
    head_ip: str | Host | None = None
    worker_ips: tuple[str | Host, ...] = ()
    external_head_ip: str | None = None
    use_internal_ips: bool = False
    use_external_head_ip: bool = False
    host: str | None = None
    internal_network: bool = False
    options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)


@attrs.frozen(kw_only=True)
class AuthConfig:
    ssh_user: str | None = None
    ssh_port: int | None = None
    ssh_private_key: str | None = None
    ssh_passphrase: Secret | None = attrs.field(default=None, repr=False)
    ssh_password: Secret | None = attrs.field(default=None, repr=False)
    ssh_proxy_command: str | None = None
    jump_host: str | None = None
    host_key_policy: Literal["accept-new", "strict", "off"] = "accept-new"
    connect_timeout_s: float = 8


@attrs.frozen(kw_only=True)
class DockerConfig:
    image: str | None = None
    container_name: str | None = None
    head_image: str | None = None
    worker_image: str | None = None
    pull_before_run: bool = True
    run_options: tuple[str, ...] = ()
    head_run_options: tuple[str, ...] = ()
    worker_run_options: tuple[str, ...] = ()
    engine_options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    disable_shm_size_detection: bool = False
    disable_automatic_runtime_detection: bool = False
    use_podman: bool = False


@attrs.frozen
class FileMount:
    source: str
    on_change: OnChange | None = None


@attrs.frozen(kw_only=True)
class RayConfig:
    port: Port = 6379
    dashboard_port: Port = 8265
    dashboard_host: str | None = None
    head_start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    worker_start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    persist_head: bool = False
    usage_stats: bool = False


@attrs.frozen(kw_only=True)
class WorkerGroup:
    image: str | None = None
    run_options: tuple[str, ...] = ()
    resources: Mapping[str, float] = attrs.field(factory=dict)
    labels: Mapping[str, str] = attrs.field(factory=dict)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    setup_commands: tuple[str, ...] = ()
    start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    min_workers: int | None = None
    max_workers: int | None = None


@attrs.frozen(kw_only=True)
class Hooks:
    post_start: tuple[str, ...] = ()
    on_ready: tuple[str, ...] = ()
    pre_stop: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class UpdateConfig:
    batch_size: int = 1
    drain_timeout_s: float = 300
    ready_timeout_s: float = 600
    command_timeout_s: float = 21600
    pre_stop_timeout_s: float = 20
    lock_timeout_s: float = 60
    min_ready: int | None = None
    rollback: bool = False


@attrs.frozen(kw_only=True)
class ClusterConfig:
    cluster_name: str = "default"
    provider: ProviderConfig
    auth: AuthConfig = attrs.field(factory=AuthConfig)
    auth_mode: Literal["token", "disabled"] = "token"
    min_workers: int | None = None
    max_workers: int | None = None
    upscaling_speed: float = 1.0
    idle_timeout_minutes: float = 5
    docker: DockerConfig | None = None
    activate: str | None = None
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    file_mounts: Mapping[str, FileMount] = attrs.field(factory=dict)
    cluster_synced_files: tuple[str, ...] = ()
    rsync_exclude: tuple[str, ...] = ()
    rsync_filter: tuple[str, ...] = ()
    initialization_commands: tuple[str, ...] = ()
    setup_commands: tuple[str, ...] = ()
    head_setup_commands: tuple[str, ...] = ()
    worker_setup_commands: tuple[str, ...] = ()
    head_start_ray_commands: tuple[str, ...] = ()
    worker_start_ray_commands: tuple[str, ...] = ()
    ray: RayConfig = attrs.field(factory=RayConfig)
    worker_groups: Mapping[str, WorkerGroup] = attrs.field(factory=dict)
    hooks: Hooks = attrs.field(factory=Hooks)
    update: UpdateConfig = attrs.field(factory=UpdateConfig)
    # The folder of the YAML file: where a relative path is tried after the working directory.
    base_dir: str | None = attrs.field(default=None, eq=False, repr=False)
