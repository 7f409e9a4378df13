"""The config classes. Field names are the YAML keys."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import attrs

DEFAULT_GROUP = "worker"

# A callback is given the host's name (password) or the key's path (passphrase).
Secret = str | Callable[[str], str | Awaitable[str]]
Password = Secret | Callable[[str, str], str | Awaitable[str]]
Port = int | Literal["auto"]
ParamValue = bool | int | float | str | Mapping[str, Any]
ServeDocument = str | Mapping[str, Any]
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
        from raycluster_sdk.config.structure import validate_and_freeze

        validate_and_freeze(self)

    def __repr__(self) -> str:
        from raycluster_sdk.config.showing import as_call, shown_fields

        return as_call(self, shown_fields(self))

    def __rich_repr__(self) -> Iterable[tuple[str, object]]:
        from raycluster_sdk.config.showing import shown_fields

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


def _optional_path(value: str | os.PathLike[str] | None) -> str | None:
    return cast("str | None", value)


def _document(value: ServeDocument | os.PathLike[str]) -> ServeDocument:
    return cast("ServeDocument", value)


def _mounts(value: Mapping[str, FileMount | str | os.PathLike[str]]) -> Mapping[str, FileMount]:
    return cast("Mapping[str, FileMount]", value)


@attrs.frozen(repr=False, getstate_setstate=False)
class FromEnv(_Section):
    """A value of `env` that is read from the caller's environment at each call, and never stored.

    Attributes:
        from_env: The name of the caller's variable. Only a change that needs the value fails if it
            is not set.
    """

    from_env: str


EnvValue = str | FromEnv


def _variables(value: Mapping[str, EnvValue | Mapping[str, str]]) -> Mapping[str, EnvValue]:
    return cast("Mapping[str, EnvValue]", value)


@attrs.frozen(repr=False, getstate_setstate=False)
class Host(_Section):
    """A listed host with settings of its own.

    Attributes:
        host: `[user@]host[:port]`, or an alias from `~/.ssh/config`.
        ssh_user: Overrides `auth.ssh_user`.
        ssh_port: Overrides `auth.ssh_port`.
        ssh_private_key: Overrides `auth.ssh_private_key`.
        ray_ip: The address that Ray uses, where it differs from the SSH address.
        group: A name in `worker_groups`. None is the default group, `worker`.
    """

    host: str
    ssh_user: str | None = None
    ssh_port: int | None = None
    ssh_private_key: str | None = None
    ray_ip: str | None = None
    group: str | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class ProviderConfig(_Section):
    """Where the nodes come from: listed hosts, containers, a shared pool of hosts, or Slurm.

    Attributes:
        type: `local` (listed hosts), `docker` (containers on one engine), `pool` (hosts that
            clusters share), `slurm`, `fake` (in memory), `custom` (an instance that is given to
            `Cluster`), or an entry point in the group `raycluster_sdk.providers`.
        head_ip: The head's host. Required for `local`.
        worker_ips: The workers' hosts. The head or a repeat is dropped with a warning.
        external_head_ip: Where this machine logs in to the head, through which it then reaches the
            workers. They still use `head_ip`.
        use_internal_ips: Ignores `external_head_ip`.
        use_external_head_ip: Cancels `use_internal_ips`.
        host: The engine of type `docker`. None is the one that the Docker CLI would use.
        internal_network: Gives the network of type `docker` no route out.
        options: The settings of a third-party type, or of `custom`.
        hosts: The hosts of type `pool`, written as in `worker_ips`.
        login: The login node of type `slurm`. None is this machine.
        sbatch: Options of `sbatch` for every node of type `slurm`, by their long names.
    """

    type: str = "local"
    head_ip: str | Host | None = None
    worker_ips: tuple[str | Host, ...] = attrs.field(default=(), converter=_hosts)
    external_head_ip: str | None = None
    use_internal_ips: bool = False
    use_external_head_ip: bool = False
    host: str | None = None
    internal_network: bool = False
    options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    hosts: tuple[str | Host, ...] = attrs.field(default=(), converter=_hosts)
    login: str | Host | None = None
    sbatch: Mapping[str, ParamValue] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class AuthConfig(_Section):
    """How to log in to hosts. What is left out comes from `~/.ssh/config`.

    Attributes:
        ssh_user: The login name.
        ssh_port: The SSH port.
        ssh_private_key: The key's path. The key is never copied to a node.
        ssh_passphrase: Text, or a plain or async callback that is given the key's path.
        ssh_password: Text, or a plain or async callback that is given the host's name. One with a
            second parameter is given the host's prompt too, such as that for a one-time code.
        ssh_proxy_command: As OpenSSH's `ProxyCommand`. One without `%h` or `%n` leads to the head,
            and workers are reached through that.
        jump_host: `[user@]host[:port]` of a host to connect through.
        host_key_policy: `accept-new` saves unknown host keys and refuses changed ones, `strict`
            refuses both, and `off` checks nothing. If None, it is `strict` where the SSH config has
            `StrictHostKeyChecking yes`, and otherwise `accept-new`.
        connect_timeout_s: Seconds to connect and log in, after which a host is unreachable.
    """

    ssh_user: str | None = None
    ssh_port: int | None = None
    ssh_private_key: str | None = None
    ssh_passphrase: Secret | None = attrs.field(default=None, repr=False)
    ssh_password: Password | None = attrs.field(default=None, repr=False)
    ssh_proxy_command: str | None = None
    jump_host: str | None = None
    host_key_policy: Literal["accept-new", "strict", "off"] | None = None
    connect_timeout_s: float = 8

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "version": 2}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # An unversioned pickle holds `accept-new` whether or not anybody asked for it.
        unasked = "version" not in state and state.get("host_key_policy") == "accept-new"
        super().__setstate__({**state, "host_key_policy": None} if unasked else state)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class DockerConfig(_Section):
    """The containers that Ray runs in.

    Attributes:
        image: Every node's image. Required unless both of the roles' images are given.
        container_name: The container's name on each host. If None, one is chosen.
        head_image: Overrides `image` on the head.
        worker_image: Overrides `image` on workers.
        pull_before_run: False pulls only an image that is missing.
        run_options: `docker run` flags. Items are joined with spaces.
        head_run_options: Follow `run_options` on the head.
        worker_run_options: Follow `run_options` on workers.
        engine_options: A raw mapping for the Engine API's create body, merged last.
        disable_shm_size_detection: Does not size `/dev/shm` from the host's memory.
        disable_automatic_runtime_detection: Does not choose the NVIDIA runtime by itself.
        use_podman: Uses Podman as the engine.
        sudo: Reaches each host's engine through `sudo -n`.
        image_source: Where an engine gets its image: from a `registry`, or from the engine of the
            `caller`. With `engine`, it must have the image already.
    """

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
    image_source: Literal["registry", "caller", "engine"] = "registry"


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class PythonEnv(_Section):
    """A Python environment that is built on each node with uv. It always has Ray.

    Give at most one of `packages`, `requirements` and `project`.

    Attributes:
        python: Python's version, such as `"3.12"` or `"3.12.4"`. None is the project's, or else the
            minor version of whoever first brings the environment up.
        packages: Requirements such as `numpy>=2`.
        requirements: The path of a requirements file.
        project: The folder with a `pyproject.toml` and its `uv.lock`.
        match_caller: Pins Python and Ray to those of the calling process, for Ray Client.
        uv_args: Flags for uv, such as those for a private index or a folder of wheels.
        editable: Also installs the project's own code and its workspace members, which are kept in
            step like a mount with `on_change: sync`.
    """

    python: str | None = None
    packages: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    requirements: str | None = attrs.field(default=None, converter=_optional_path)
    project: str | None = attrs.field(default=None, converter=_optional_path)
    match_caller: bool = False
    uv_args: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    editable: bool = False


@attrs.frozen(repr=False, getstate_setstate=False)
class InlineFile(_Section):
    """A file whose content is in the config, and is never written on the calling machine.

    Attributes:
        text: The content.
        base64: Whether `text` is the Base64 form of the content.
        mode: The permissions, as three octal digits.
        secret: Hides the text wherever it would be shown.
    """

    text: str = attrs.field(repr=False)
    base64: bool = False
    mode: str = "644"
    secret: bool = False


@attrs.frozen(repr=False, getstate_setstate=False)
class FileMount(_Section):
    """A file or folder to put on nodes.

    Attributes:
        source: The local path. A relative one starts from the working directory or, where nothing
            is there, from the config file's folder.
        on_change: What changed content leads to: `sync`, `restart` or `reinit`. None means `reinit`
            where there are setup commands, and `sync` otherwise.
        files: In place of `source`, the folder's files by their relative paths. The one name `.`
            makes the target itself a file.
    """

    source: str = attrs.field(default="", converter=_path)
    on_change: OnChange | None = None
    files: Mapping[str, InlineFile] | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class RayConfig(_Section):
    """What goes into the generated `ray start` commands.

    Attributes:
        port: The GCS port on the head, or `auto` for a free one.
        dashboard_port: The dashboard's port, or `auto`. Left out beside `port_range`, it is `auto`.
        dashboard_host: Where the dashboard listens. None is loopback or, with the docker provider,
            the container's own address.
        head_start_params: Flags of the head's `ray start`, such as `{"num-cpus": 0}`.
        worker_start_params: Flags of the workers' `ray start`.
        persist_head: Keeps the GCS state across restarts of the head.
        usage_stats: Lets Ray send usage statistics.
        port_range: `LOW-HIGH`. Every port of every node lies in it, apart from `port` and those set
            by name.
        interface: An interface's name or a subnet, which picks Ray's address on each host that has
            no `ray_ip`.
    """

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
class Hooks(_Section):
    """Commands to run as nodes start, change and stop.

    Attributes:
        post_start: Run on each node, after it has joined.
        on_ready: Run on the head, once the cluster is ready.
        pre_stop: Run on each node, before Ray is stopped.
        health_check: Run on the head between the batches of a rollout, and tried again until they
            pass.
    """

    post_start: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    on_ready: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    pre_stop: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    health_check: tuple[str, ...] = attrs.field(default=(), converter=_texts)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class WorkerGroup(_Section):
    """Workers that differ from the rest.

    Attributes:
        image: Overrides the workers' image.
        run_options: Further `docker run` flags.
        resources: Ray resources of each worker, in whole amounts.
        labels: Ray labels of each worker.
        env: Variables on top of the top-level `env`.
        setup_commands: Further setup commands.
        start_params: Flags on top of `ray.worker_start_params`.
        min_workers: The fewest workers in this group.
        max_workers: The most workers in this group.
        file_mounts: Mounts on top of the top-level `file_mounts`.
        initial_count: The size of this group before any `scale`. None means `min_workers`.
        start_ray_commands: Take the place of `worker_start_ray_commands`.
        hooks: `post_start` and `pre_stop` hooks, which run after the top-level ones.
        python_env: The group's own packages, in place of those of the top-level `python_env`.
        sbatch: Options on top of `provider.sbatch`.
        machine: Settings on top of the top-level `machine`.
    """

    image: str | None = None
    run_options: tuple[str, ...] = attrs.field(default=(), converter=_texts, repr=False)
    resources: Mapping[str, float] = attrs.field(factory=dict)
    labels: Mapping[str, str] = attrs.field(factory=dict)
    env: Mapping[str, EnvValue] = attrs.field(factory=dict, converter=_variables)
    setup_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    start_params: Mapping[str, ParamValue] = attrs.field(factory=dict)
    min_workers: int | None = None
    max_workers: int | None = None
    file_mounts: Mapping[str, FileMount] = attrs.field(factory=dict, converter=_mounts)
    initial_count: int | None = None
    start_ray_commands: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    hooks: Hooks = attrs.field(factory=Hooks)
    python_env: PythonEnv | None = None
    sbatch: Mapping[str, ParamValue] = attrs.field(factory=dict)
    machine: Mapping[str, Any] = attrs.field(factory=dict, repr=False)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class HeadConfig(_Section):
    """Settings for the head alone.

    Attributes:
        env: Variables on top of the top-level `env`.
        resources: Ray resources of the head, in whole amounts.
        labels: Ray labels of the head.
        file_mounts: Mounts on top of the top-level `file_mounts`.
        hooks: `post_start` and `pre_stop` hooks, which run after the top-level ones.
        sbatch: Options on top of `provider.sbatch`.
        machine: Settings on top of the top-level `machine`.
    """

    env: Mapping[str, EnvValue] = attrs.field(factory=dict, converter=_variables)
    resources: Mapping[str, float] = attrs.field(factory=dict)
    labels: Mapping[str, str] = attrs.field(factory=dict)
    file_mounts: Mapping[str, FileMount] = attrs.field(factory=dict, converter=_mounts)
    hooks: Hooks = attrs.field(factory=Hooks)
    sbatch: Mapping[str, ParamValue] = attrs.field(factory=dict)
    machine: Mapping[str, Any] = attrs.field(factory=dict, repr=False)


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class UpdateConfig(_Section):
    """The batch size and the time-outs of a change.

    Attributes:
        strategy: How a change that needs a new head is made. `in_place` restarts the head, which
            ends all work. `handover` starts a new one beside it, and moves the workers over.
        batch_size: Running workers that are changed at a time.
        drain_timeout_s: Seconds that a worker gets to finish its work.
        ready_timeout_s: Seconds to wait for nodes to join.
        command_timeout_s: Seconds for each initialization, setup, start or hook command, and
            for resolving a `python_env`.
        pre_stop_timeout_s: Seconds for `pre_stop` hooks.
        lock_timeout_s: Seconds that a second caller waits before `ClusterBusyError`.
        min_ready: The number of workers that lets `up` succeed. None means all of them.
        rollback: Undoes a change of image that fails.
        health_timeout_s: Seconds for `hooks.health_check` to pass.
        on_drain_timeout: What happens to a worker that is still busy after `drain_timeout_s`.
            `halt` kills nothing, and ends the rollout with an error; `stop` stops it.
        acquire_timeout_s: Seconds that a node waits for its machine. None means an hour, and no
            wait at all for a pool.
    """

    strategy: Literal["in_place", "handover"] = "in_place"
    batch_size: int = 1
    drain_timeout_s: float = 300
    ready_timeout_s: float = 600
    command_timeout_s: float = 21600
    pre_stop_timeout_s: float = 20
    lock_timeout_s: float = 60
    min_ready: int | None = None
    rollback: bool = False
    health_timeout_s: float = 600
    on_drain_timeout: Literal["stop", "halt"] = "halt"
    acquire_timeout_s: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "version": 2}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # An unversioned pickle holds `stop` whether or not anybody asked for it.
        super().__setstate__(state if "version" in state else {**state, "on_drain_timeout": "halt"})


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class SuperviseConfig(_Section):
    """What the cluster does by itself. With any of these, a small process stays on each node.

    Attributes:
        restart: Each node starts its own Ray again after a crash or a reboot.
        idle_minutes: The cluster ends itself after so long without work.
        max_hours: The cluster ends itself at this age, whatever runs.
    """

    restart: bool = False
    idle_minutes: float | None = None
    max_hours: float | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class ServeConfig(_Section):
    """The Ray Serve applications to run, and the front door that takes their requests.

    Attributes:
        config: The path of Serve's own config file, or its content as a mapping.
        host: The address at which the door listens on the head's host.
        port: The door's port. None is `http_options.port` of `config`, or else 8000.
    """

    config: ServeDocument = attrs.field(converter=_document, repr=False)
    host: str = "127.0.0.1"
    port: int | None = None


@attrs.frozen(kw_only=True, repr=False, getstate_setstate=False)
class ClusterConfig(_Section):
    """What a cluster should be. It is immutable: make a changed copy with `attrs.evolve`.

    A dict can stand for any section. Each section is checked as it is built, and its `repr` hides
    secrets.

    Attributes:
        cluster_name: Tells clusters on the same hosts apart.
        provider: Where the nodes come from.
        auth: How to log in to hosts.
        auth_mode: Ray's own authentication, `token` or `disabled`.
        min_workers: The fewest workers in the default group. None means `initial_count` or the
            maximum for listed hosts, and 0 for counted nodes.
        max_workers: The most workers in the default group. None means all listed hosts, or no
            bound.
        upscaling_speed: How fast autoscaling adds workers, as a multiple of those running.
        idle_timeout_minutes: Idle time before autoscaling releases a worker above the minimum.
        docker: The containers that Ray runs in, or None to run it on the hosts themselves.
        activate: Shell text put before every command where Ray runs.
        env: Environment variables of every node. Each value is text or a `FromEnv`.
        file_mounts: Maps a path on the nodes to a local path or a `FileMount`.
        cluster_synced_files: Paths copied from the head to the same place on workers.
        rsync_exclude: Patterns of files to leave out of mounts.
        rsync_filter: Names of files, such as `.gitignore`, whose lines are such patterns.
        initialization_commands: Run on each host, before any container starts.
        setup_commands: Run on each node, before Ray starts.
        head_setup_commands: Run on the head, after `setup_commands`.
        worker_setup_commands: Run on workers, after `setup_commands`.
        head_start_ray_commands: Start Ray on the head. If empty, the command is generated from
            `ray`.
        worker_start_ray_commands: The same for workers.
        ray: What goes into the generated commands.
        worker_groups: Maps a name to a `WorkerGroup`.
        hooks: Commands to run as nodes start, change and stop.
        update: The batch size and the time-outs of a change.
        head: Settings for the head alone.
        initial_count: The size of the default group before any `scale`. None means `min_workers`.
        secret_env: Names of variables whose values are secrets, whatever they look like.
        python_env: The Python and the packages to install on every node, or None if they have Ray.
        machine: What each node asks of a `HostSource` of your own. A change replaces the machine.
        shared_storage: The full path of a folder that all hosts share, or a URI. Jobs, commands and
            hooks get it as `RAY_SHARED_STORAGE`.
        supervise: Whether the cluster restarts and ends itself while no caller is there.
        serve: The Ray Serve applications to run behind a front door, if any.
        base_dir: The folder of the YAML file, where a relative path is tried after the working
            directory. It is no key of the file, and does not count in comparisons.
        applied_sources: In a config from `Cluster.attach`, where its local paths led on the machine
            that applied it. It is no key either, and does not count in comparisons.

    Raises:
        ConfigError: A value has the wrong type or form. Every problem is listed.
    """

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
    env: Mapping[str, EnvValue] = attrs.field(factory=dict, converter=_variables)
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
    head: HeadConfig = attrs.field(factory=HeadConfig)
    initial_count: int | None = None
    secret_env: tuple[str, ...] = attrs.field(default=(), converter=_texts)
    python_env: PythonEnv | None = None
    machine: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    shared_storage: str | None = attrs.field(default=None, converter=_optional_path)
    supervise: SuperviseConfig = attrs.field(factory=SuperviseConfig)
    serve: ServeConfig | None = None
    base_dir: str | None = attrs.field(default=None, eq=False, repr=False)
    applied_sources: str | None = attrs.field(default=None, eq=False, repr=False)

    @staticmethod
    def from_yaml(path: str | os.PathLike[str]) -> ClusterConfig:
        """Load a YAML file of this library or of Ray's launcher.

        Only the file is read: a missing key file, mount source or host is reported when planning.
        Anything that is adjusted or ignored gives a `ConfigWarning`.

        Args:
            path: The file's path, which may start with `~`.

        Returns:
            The config, with `base_dir` set to the file's folder.

        Raises:
            ConfigError: The file cannot be read, or is not a valid config. Every problem is listed
                with its line.
        """
        from raycluster_sdk.config.loading import load_file

        return load_file(path)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> ClusterConfig:
        """Load the keys of a config file from a mapping.

        Args:
            data: The top-level keys. It is copied, and left unchanged.

        Returns:
            The config.

        Raises:
            ConfigError: A value has the wrong type or form. Every problem is listed.
        """
        from raycluster_sdk.config.loading import load_dict

        return load_dict(data)

    @staticmethod
    def local(
        name: str = "default", workers: int = 0, *, max_workers: int | None = None, **keys: Any
    ) -> ClusterConfig:
        """Describe a cluster on this machine, with no SSH or Docker.

        Nodes get loopback addresses, free ports, small object stores and this Python's scripts.

        Args:
            name: The cluster's name.
            workers: Workers to start.
            max_workers: The most workers that scaling may reach. None means `workers`.
            **keys: Further top-level keys, such as `env`.

        Returns:
            The config.

        Raises:
            ConfigError: A key is invalid or is set by this method, or there are over 10,000
                workers.
        """
        from raycluster_sdk.config.this_machine import local_config

        return local_config(name, workers, max_workers, keys)

    def to_dict(self) -> dict[str, Any]:
        """Write the config as plain values, without the keys that are at their defaults.

        Returns:
            A dict that `from_dict` turns into an equal config. Secrets are included, apart from
            the values of `from_env`.

        Raises:
            ConfigError: A password or a passphrase is a callback.
        """
        from raycluster_sdk.config.writing import to_dict

        return to_dict(self)

    def to_yaml(self, path: str | os.PathLike[str] | None = None) -> str:
        """Write the config as YAML. Secrets are included, apart from the values of `from_env`.

        Args:
            path: A file to replace with the text. A new one gets mode 0600.

        Returns:
            The YAML form of `to_dict()`.

        Raises:
            ConfigError: A password or a passphrase is a callback, or the file cannot be written.
        """
        from raycluster_sdk.config.writing import to_yaml

        return to_yaml(self, path)
