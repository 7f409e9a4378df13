"""The rules between the sections of a config."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence

from raycluster_sdk.config.findings import Finding, KeyPath, closest
from raycluster_sdk.config.hosts import (
    pool_sizes,
    split_target,
    written_counts,
    written_initial_counts,
)
from raycluster_sdk.config.limits import MAX_WORKERS
from raycluster_sdk.config.machines import check_machines, choose_free_ports
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig, DockerConfig, Host, RayConfig
from raycluster_sdk.config.rules import MACHINE_PROVIDERS, is_built_in
from raycluster_sdk.config.sizes import oversized_nodes
from raycluster_sdk.config.storage import storage_clashes

_HOST_KEYS = ("head_ip", "worker_ips", "external_head_ip")
_ADDRESS_SWITCHES = ("use_internal_ips", "use_external_head_ip")
_ENGINE_KEYS = ("host", "internal_network")
_HEAD_FLAGS = ("port", "dashboard_port", "dashboard_host")


def check_cluster(config: ClusterConfig, faults: list[Finding]) -> list[Finding]:
    """Add to `faults` and finish a config that is being built. Returns what to warn of."""
    checks = _Checks(config, faults)
    if config.docker == DockerConfig():
        object.__setattr__(config, "docker", None)
    faults += checks.start_commands()
    faults += checks.docker()
    faults += [fault for fault in oversized_nodes(config) if checks.is_valid(*fault.path)]
    if config.shared_storage and checks.is_valid("shared_storage"):
        faults += [fault for fault in storage_clashes(config) if checks.is_valid(*fault.path)]
    if not checks.is_valid("provider", "type"):
        return []
    faults += checks.provider()
    faults += [fault for fault in check_machines(config) if checks.is_valid(*fault.path)]
    if checks.is_valid("ray"):
        choose_free_ports(config)
    faults += checks.door()
    faults += checks.groups()
    notices = _drop_repeats(config, faults) if checks.is_valid("provider") else []
    faults += checks.counts()
    faults += checks.initial_counts()
    faults += checks.total_count()
    return notices


def counts_path(group: str) -> KeyPath:
    return () if group == DEFAULT_GROUP else ("worker_groups", group)


class _Checks:
    def __init__(self, config: ClusterConfig, faults: Sequence[Finding]) -> None:
        self.config = config
        self.faulty = {fault.path for fault in faults if fault.path}
        self.faulty |= {(*fault.path[:-1], fault.meant) for fault in faults if fault.meant}
        self.above_faulty = {path[:end] for path in self.faulty for end in range(len(path))}

    def is_valid(self, *path: str | int) -> bool:
        """Whether a key was read as written. If not, a rule about it would only mislead."""
        around = (path[: end + 1] for end in range(len(path)))
        return path not in self.above_faulty and self.faulty.isdisjoint(around)

    def provider(self) -> Iterator[Finding]:
        provider = self.config.provider
        built_in = is_built_in(provider.type)
        counted = built_in and provider.type in ("docker", *MACHINE_PROVIDERS)
        if built_in:
            foreign = [*_HOST_KEYS, *_ADDRESS_SWITCHES] if counted else []
            foreign += _ENGINE_KEYS * (provider.type != "docker")
            foreign += ["options"] * (provider.type != "custom")
            for key in filter(lambda key: getattr(provider, key), foreign):
                remedy = "remove it"
                if key in _HOST_KEYS:
                    remedy = "set min_workers instead, or use type: local for your own hosts"
                yield Finding(
                    ("provider", key), f"has no meaning for type: {provider.type}; {remedy}"
                )
        needs_head = provider.type == "local" or provider.worker_ips or provider.external_head_ip
        if (
            needs_head
            and not counted
            and provider.head_ip is None
            and self.is_valid("provider", "head_ip")
        ):
            yield Finding(("provider", "head_ip"), "this key is required; name the head's host")

    def groups(self) -> Iterator[Finding]:
        provider = self.config.provider
        if isinstance(provider.head_ip, Host) and provider.head_ip.group:
            yield Finding(("provider", "head_ip", "group"), "only workers have a group; remove it")
        if "worker_groups" not in (path[0] for path in self.faulty if len(path) == 1):
            names = {DEFAULT_GROUP, *self.config.worker_groups}
            for index, host in enumerate(provider.worker_ips):
                if isinstance(host, Host) and host.group and host.group not in names:
                    meant = closest(host.group, names) if len(names) < 100 else None
                    remedy = f"did you mean {meant!r}?" if meant else "add it there"
                    yield Finding(
                        ("provider", "worker_ips", index, "group"),
                        f"{host.group[:80]!r} is not in worker_groups; {remedy}",
                    )
        default = self.config.worker_groups.get(DEFAULT_GROUP)
        for key in ("min_workers", "max_workers", "initial_count"):
            if default and getattr(default, key) is not None:
                yield Finding(
                    ("worker_groups", DEFAULT_GROUP, key),
                    f"the default group is bounded by the top-level {key}; move it there",
                )

    def counts(self) -> Iterator[Finding]:
        pools = pool_sizes(self.config) if self.is_valid("provider") else None
        for group, (least, most) in written_counts(self.config).items():
            # As in Ray, counts are cut to the number of hosts before they are compared.
            if least is None or most is None or (pools is not None and pools[group] <= most):
                continue
            if least > most >= 0:
                yield Finding(
                    (*counts_path(group), "min_workers"),
                    f"{least} is more than max_workers ({most}); lower it or raise max_workers",
                )

    def initial_counts(self) -> Iterator[Finding]:
        pools = pool_sizes(self.config) if self.is_valid("provider") else None
        bounds = written_counts(self.config)
        for group, first in written_initial_counts(self.config).items():
            least, most = bounds[group]
            path = (*counts_path(group), "initial_count")
            hosts = math.inf if pools is None else pools[group]
            if least is not None and 0 <= first < min(least, hosts):
                yield Finding(path, f"{first} is less than min_workers ({least}); raise it")
            elif most is not None and 0 <= most < min(first, hosts):
                yield Finding(path, f"{first} is more than max_workers ({most}); lower it")

    def total_count(self) -> Iterator[Finding]:
        # Listed hosts bound the counts themselves, and a huge maximum only means "no bound".
        if not self.is_valid("provider") or pool_sizes(self.config) is not None:
            return
        least = {group: count or 0 for group, (count, _) in written_counts(self.config).items()}
        first = written_initial_counts(self.config)
        sizes = {group: max(count, first.get(group, 0)) for group, count in least.items()}
        if (total := sum(sizes.values())) > MAX_WORKERS:
            largest = max(sizes, key=sizes.__getitem__)
            key = "initial_count" if sizes[largest] > least[largest] else "min_workers"
            yield Finding(
                (*counts_path(largest), key),
                f"the groups start {total:,} workers in all, and the limit is {MAX_WORKERS:,}",
            )

    def start_commands(self) -> Iterator[Finding]:
        config, ray, usual = self.config, self.config.ray, RayConfig()
        changed = [key for key in _HEAD_FLAGS if getattr(ray, key) != getattr(usual, key)]
        # Ports are allowed beside the commands, since they shape $RAY_START_COMMAND.
        given: dict[str, list[KeyPath]] = {"head": [], "worker": []}
        for role, paths in given.items():
            if getattr(ray, f"{role}_start_params"):
                paths.append(("ray", f"{role}_start_params"))
        for name, group in config.worker_groups.items():
            if group and group.start_params and group.start_ray_commands:
                yield Finding(
                    ("worker_groups", name, "start_params"), _beside("start_ray_commands")
                )
            elif group and group.start_params:
                given["worker"].append(("worker_groups", name, "start_params"))
        for role, paths in given.items():
            for path in paths if getattr(config, f"{role}_start_ray_commands") else ():
                yield Finding(path, _beside(f"{role}_start_ray_commands"))
        for key in changed:
            if (flag := key.replace("_", "-")) in ray.head_start_params:
                yield Finding(("ray", "head_start_params", flag), f"repeats ray.{key}; keep one")
        if ray.port == ray.dashboard_port != "auto":
            yield Finding(("ray", "dashboard_port"), "is the same as ray.port; choose another")

    def door(self) -> Iterator[Finding]:
        serve, ray = self.config.serve, self.config.ray
        # With the docker provider, the door has a container and ports of its own.
        if self.config.provider.type == "docker" or not (serve and self.is_valid("ray")):
            return
        for key in ("port", "dashboard_port"):
            if serve.port == getattr(ray, key):
                yield Finding(("serve", "port"), f"is the same as ray.{key}; choose another")

    def docker(self) -> Iterator[Finding]:
        config, docker = self.config, self.config.docker
        needed = docker or (self.is_valid("provider", "type") and config.provider.type == "docker")
        named = docker and (docker.image or (docker.head_image and docker.worker_image))
        images = ("image", "head_image", "worker_image")
        if needed and not named and all(self.is_valid("docker", key) for key in images):
            yield Finding(
                ("docker", "image"),
                "containers need an image; set it, or both head_image and worker_image",
            )
        if docker:
            yield from self._run_options(docker)
        elif not needed and self.is_valid("docker"):
            for name, group in config.worker_groups.items():
                for key in ("image", "run_options"):
                    if group and getattr(group, key):
                        yield Finding(
                            ("worker_groups", name, key),
                            "needs Docker, which is not in use; set docker.image or remove this",
                        )

    def _run_options(self, docker: DockerConfig) -> Iterator[Finding]:
        from raycluster_sdk.config.run_options.translation import check_run_options

        common: KeyPath = ("docker", "run_options")
        lists: dict[KeyPath, tuple[str, ...]] = {
            ("docker", "head_run_options"): docker.head_run_options,
            ("docker", "worker_run_options"): docker.worker_run_options,
        }
        groups = {
            ("worker_groups", name, "run_options"): group.run_options
            for name, group in self.config.worker_groups.items()
            if group and group.run_options
        }
        if not self.is_valid(*common):
            return
        # An item may be half of an option, so only what a node would get is judged.
        in_common = set(check_run_options(docker.run_options))
        reported: set[Finding] = set()
        for path, own in (*lists.items(), *groups.items()):
            for message in (
                check_run_options(docker.run_options + own) if self.is_valid(*path) else ()
            ):
                finding = Finding(common if message in in_common else path, message)
                if finding not in reported:
                    reported.add(finding)
                    yield finding


def _beside(commands: str) -> str:
    return (
        f"cannot be combined with {commands}, which run as written; "
        "put the flags in those commands, or remove the commands"
    )


def _drop_repeats(config: ClusterConfig, faults: list[Finding]) -> list[Finding]:
    provider = config.provider
    if provider.head_ip is None:
        return []
    seen = dict.fromkeys(_identities(config, provider.head_ip), "the head")
    kept, notices, groups = [], [], dict[str, str]()
    for index, host in enumerate(provider.worker_ips):
        identities = _identities(config, host)
        name, group = (host, None) if isinstance(host, str) else (host.host, host.group)
        group = group or DEFAULT_GROUP
        if first := next((seen[each] for each in identities if each in seen), None):
            path, said = ("provider", "worker_ips", index), f"{name} is already listed as {first}"
            if groups.get(first, group) == group:
                notices.append(Finding(path, f"{said}; this repeat was dropped"))
            else:
                faults.append(Finding(path, f"{said}, in another group; keep one of the two"))
        else:
            groups[f"worker_ips[{index}]"] = group
            seen.update(dict.fromkeys(identities, f"worker_ips[{index}]"))
            kept.append(host)
    if notices:
        # The caller may still hold the provider section that it passed in.
        provider = copy.copy(provider)
        object.__setattr__(provider, "worker_ips", tuple(kept))
        object.__setattr__(config, "provider", provider)
    return notices


def _identities(config: ClusterConfig, host: str | Host) -> list[tuple[object, ...]]:
    """Two entries are one node if they would share a name, or a machine and a Ray address."""
    name, own_port, ray_ip = (
        (host, None, None) if isinstance(host, str) else (host.host, host.ssh_port, host.ray_ip)
    )
    _, address, port = split_target(name)
    port = port or own_port or config.auth.ssh_port or 22
    return [(name, port), (address.lower(), port, (ray_ip or address).lower())]
