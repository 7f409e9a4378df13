"""The config classes. Field names are the YAML keys."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import attrs

from raycluster_sdk.config.showing import as_call, shown_fields

DEFAULT_GROUP = "worker"

# A callback is given the host's name (password) or the key's path (passphrase).
Secret = str | Callable[[str], str | Awaitable[str]]
Port = int | Literal["auto"]
ParamValue = bool | int | float | str | Mapping[str, Any]
OnChange = Literal["sync", "restart", "reinit"]


class _LeftOut(int):
    """A default that a constructor can tell from the same number given on purpose."""


USUAL_DASHBOARD_PORT: int = _LeftOut(8265)


class _Section:
    """Checks what a constructor was given, and replaces it with its immutable form.

    A subclass turns off the `repr` and the pickling that attrs would give it, to get these.
    """

    __slots__ = ()

    def __attrs_post_init__(self) -> None:
        from raycluster_sdk.config.structure import settle

        settle(self)

    def __repr__(self) -> str:
        return as_call(self, shown_fields(self))

    def __rich_repr__(self) -> Iterable[tuple[str, object]]:
        # rich would otherwise read the fields itself.
        return shown_fields(self).items()

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(cast("attrs.AttrsInstance", self), recurse=False)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        from raycluster_sdk.config.structure import restore

        restore(self, state)


# These tell type checkers what a constructor accepts. `_Section` does the converting, because
# it can report every problem at once.
def _texts(value: Sequence[str]) -> tuple[str, ...]:
    return cast("tuple[str, ...]", value)


def _hosts(value: Sequence[str | Host]) -> tuple[str | Host, ...]:
    return cast("tuple[str | Host, ...]", value)


def _path(value: str | os.PathLike[str]) -> str:
    return cast("str", value)


def _mounts(value: Mapping[str, FileMount | str | os.PathLike[str]]) -> Mapping[str, FileMount]:
    return cast("Mapping[str, FileMount]", value)


@attrs.frozen(repr=False, getstate_setstate=False)
class Host(_Section):
    """A host with settings of its own. `host` is `[user@]host[:port]` or an SSH alias."""

    host: str
    ssh_user: str | None = None
    ssh_port: int | None = None
    ssh_private_key: str | None = None
    ray_ip: str | None = None
    group: str | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class ProviderConfig(_Section):
    """Where the nodes come from: listed hosts, or a count of containers."""

    type: str = "local"
    head_ip: str | Host | None = None
    worker_ips: tuple[str | Host, ...] = attrs.field(default=(), converter=_hosts)
    external_head_ip: str | None = None
    use_internal_ips: bool = False
    use_external_head_ip: bool = False
    host: str | None = None
    internal_network: bool = False
    options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class AuthConfig(_Section):
    """How to log in to hosts. What is left out comes from `~/.ssh/config`."""

    ssh_user: str | None = None
    ssh_port: int | None = None
    ssh_private_key: str | None = None
    ssh_passphrase: Secret | None = attrs.field(default=None, repr=False)
    ssh_password: Secret | None = attrs.field(default=None, repr=False)
    ssh_proxy_command: str | None = None
    jump_host: str | None = None
    host_key_policy: Literal["accept-new", "strict", "off"] = "accept-new"
    connect_timeout_s: float = 8


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class DockerConfig(_Section):
    """The containers that Ray runs in."""

    image: str | None = None
    container_name: str | None = None
    head_image: str | None = None
    worker_image: str | None = None
    pull_before_run: bool = True
    run_options: tuple[str, ...] = attrs.field(default=(), converter=_texts, repr=False)
    head_run_options: tuple[str, ...] = attrs.field(default=(), converter=_texts, repr=False)
    worker_run_options: tuple[str, ...] = attrs.field(default=(), converter=_texts, repr=False)
    engine_options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    disable_shm_size_detection: bool = False
    disable_automatic_runtime_detection: bool = False
    use_podman: bool = False
    sudo: bool = False


@attrs.frozen(repr=False, getstate_setstate=False)
class FileMount(_Section):
    """A local file or folder to put on every node, and what a change in it leads to."""

    source: str = attrs.field(converter=_path)
    on_change: OnChange | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class RayConfig(_Section):
    """What goes into the generated `ray start` commands."""

    port: Port = 6379
    dashboard_port: Port = USUAL_DASHBOARD_PORT
    dashboard_host: str | None = None
    head_start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    worker_start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    persist_head: bool = False
    usage_stats: bool = False
    port_range: str | None = None
    interface: str | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class WorkerGroup(_Section):
    """Workers that differ from the rest."""

    image: str | None = None
    run_options: tuple[str, ...] = attrs.field(default=(), converter=_texts, repr=False)
    resources: Mapping[str, float] = attrs.field(factory=dict)
    labels: Mapping[str, str] = attrs.field(factory=dict)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    setup_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    min_workers: int | None = None
    max_workers: int | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class Hooks(_Section):
    """Commands to run at points in a node's life."""

    post_start: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    on_ready: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    pre_stop: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    health_check: tuple[str, ...] = attrs.field(default=(), converter=_texts)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class UpdateConfig(_Section):
    """The pace and the deadlines of a change."""

    batch_size: int = 1
    drain_timeout_s: float = 300
    ready_timeout_s: float = 600
    command_timeout_s: float = 21600
    pre_stop_timeout_s: float = 20
    lock_timeout_s: float = 60
    min_ready: int | None = None
    rollback: bool = False


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class ClusterConfig(_Section):
    """What a cluster should be. Immutable: make a changed copy with `attrs.evolve`."""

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
    file_mounts: Mapping[str, FileMount] = attrs.field(factory=dict, converter=_mounts)
    cluster_synced_files: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    rsync_exclude: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    rsync_filter: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    initialization_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    setup_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    head_setup_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    worker_setup_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    head_start_ray_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    worker_start_ray_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    ray: RayConfig = attrs.field(factory=RayConfig)
    worker_groups: Mapping[str, WorkerGroup] = attrs.field(factory=dict)
    hooks: Hooks = attrs.field(factory=Hooks)
    update: UpdateConfig = attrs.field(factory=UpdateConfig)
    # The folder of the YAML file: where a relative path is tried after the working directory.
    base_dir: str | None = attrs.field(default=None, eq=False, repr=False)

    @staticmethod
    def from_yaml(path: str | os.PathLike[str]) -> ClusterConfig:
        """Load a file of ours or of Ray's launcher. One ConfigError lists all that is wrong."""
        from raycluster_sdk.config.loading import load_file

        return load_file(path)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> ClusterConfig:
        """Load the keys of a config file from a mapping, which is left unchanged."""
        from raycluster_sdk.config.loading import load_dict

        return load_dict(data)

    @staticmethod
    def local(
        name: str = "default", workers: int = 0, *, max_workers: int | None = None, **keys: Any
    ) -> ClusterConfig:
        """A cluster on this machine, with no SSH or Docker. `keys` are further top-level keys."""
        from raycluster_sdk.config.this_machine import local_config

        return local_config(name, workers, max_workers, keys)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `from_dict` turns into an equal config. Secrets are included."""
        from raycluster_sdk.config.writing import to_dict

        return to_dict(self)

    def to_yaml(self, path: str | os.PathLike[str] | None = None) -> str:
        """The YAML form of `to_dict`, also written to `path` if one is given."""
        from raycluster_sdk.config.writing import to_yaml

        return to_yaml(self, path)
