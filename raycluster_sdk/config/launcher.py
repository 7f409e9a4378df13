"""The keys of Ray launcher files that have no field here. None is dropped without a word."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from raycluster_sdk.config import scalars
from raycluster_sdk.config.findings import Finding, Invalid, KeyPath, closest
from raycluster_sdk.config.machines import OWN_KEYS
from raycluster_sdk.config.model import DockerConfig, ProviderConfig
from raycluster_sdk.config.rules import is_built_in, third_party_providers
from raycluster_sdk.config.structure import homes, keys_of, unknown_key

CONFIG_VERSION = 1

_FOR_CLOUDS = "it describes cloud machines; use worker_groups for hosts that differ"
IGNORED: Mapping[KeyPath, str] = {
    ("target_utilization_fraction",): "Ray dropped it; upscaling_speed sets the rate of growth",
    ("autoscaling_mode",): "Ray dropped it; upscaling_speed sets the rate of growth",
    ("initial_workers",): "Ray dropped it; min_workers sets the starting size",
    ("head_node",): _FOR_CLOUDS,
    ("worker_nodes",): _FOR_CLOUDS,
    ("head_node_type",): "the head is the host in provider.head_ip",
    ("metadata",): "it has no meaning to Ray either",
    ("no_restart",): "the plan decides what restarts",
    ("auth", "ssh_public_key"): "only the private key is needed",
    ("auth", "ssh_proxy_use_node_id"): "the proxy command always gets the host as it is written",
    ("provider", "disable_node_updaters"): "workers are always set up by this library",
}
_PREPARED_TYPE = "local.cluster.node"
_NEEDED = ("type", "head_ip", "worker_ips")
# Files for Ray have keys of their own making, so only a near miss counts as a misspelling.
_NEAR = 0.85


def refuse_other_formats(data: object) -> Mapping[Any, Any]:
    """Stop at a document whose keys are not ours to judge."""
    if not isinstance(data, Mapping):
        raise scalars.mismatch("a mapping of config keys, such as provider", data)
    if "apiVersion" in data and "kind" in data:
        raise Invalid(
            "this is a Kubernetes or KubeRay manifest, not a cluster config; read a RayCluster "
            "with raycluster_sdk.kuberay.load, and a RayJob with kuberay.load_job"
        )
    if data.get("config_version") is None:
        return data
    try:
        version = scalars.integer(data["config_version"])
    except Invalid as invalid:
        raise Invalid([finding.under("config_version") for finding in invalid.findings]) from None
    if version != CONFIG_VERSION:
        remedy = (
            "it is newer, so upgrade raycluster-sdk" if version > CONFIG_VERSION else "use that"
        )
        message = f"is {version}, but this release reads version {CONFIG_VERSION}; {remedy}"
        raise Invalid([Finding(("config_version",), message)])
    return data


class Translation:
    """`data` is a copy of the input with only our own keys, and those that are simply wrong."""

    def __init__(self, written: Mapping[Any, Any]) -> None:
        self.faults: list[Finding] = []
        self.notices: list[Finding] = []
        self.data = dict(written)
        self.data.pop("config_version", None)
        for name in ("provider", "auth"):
            if isinstance(self.data.get(name), Mapping):
                self.data[name] = dict(self.data[name])
        self._cluster_name()
        self._drop_ignored()
        self._continuous_sync()
        self._node_types()
        self._docker_switched_off()
        if isinstance(self.data.get("provider"), dict):
            self._provider(self.data["provider"])

    def _cluster_name(self) -> None:
        """A slip here would lead to another cluster."""
        key, name = "cluster_name", self.data.get("cluster_name")
        if isinstance(name, Mapping) and list(name) == ["text"]:
            self.data[key] = name["text"]
        elif isinstance(name, str) and scalars.is_template(name):
            message = f'{scalars.UNFILLED}. If it is the name, write {{text: "..."}}'
            self.faults.append(Finding((key,), message))
        elif name is None:
            message = (
                "is indented, so the cluster would be the one called default; move it to the top"
                " level or, if it is meant here, give the cluster's name there too"
            )
            self.faults += [Finding(path, message) for path in places_of(key, self.data)]

    def _drop_ignored(self) -> None:
        for path, reason in IGNORED.items():
            section = self.data if len(path) == 1 else self.data.get(path[0])
            if isinstance(section, dict) and section.pop(path[-1], None) is not None:
                self.notices.append(Finding(path, f"ignored: {reason}"))

    def _continuous_sync(self) -> None:
        key = "file_mounts_sync_continuously"
        value = self.data.pop(key, None)
        try:
            if value is not None and scalars.boolean(value):
                message = "ignored: for continuous sync, use on_change: sync and cluster.watch()"
                self.notices.append(Finding((key,), message))
        except Invalid as invalid:
            self.faults += [finding.under(key) for finding in invalid.findings]

    def _node_types(self) -> None:
        key = "available_node_types"
        types = self.data.pop(key, None)
        if types is None:
            return
        if isinstance(types, Mapping) and not types:
            self.notices.append(Finding((key,), "ignored: worker_groups takes its place"))
        elif isinstance(types, Mapping) and isinstance(types.get(_PREPARED_TYPE), Mapping):
            # Ray writes this form itself, with the counts moved inside.
            for count in ("min_workers", "max_workers"):
                if self.data.get(count) is None:
                    self.data[count] = types[_PREPARED_TYPE].get(count)
            message = (
                f"only the worker counts of {_PREPARED_TYPE} are used, where the top level has "
                "none; put resources and labels in worker_groups"
            )
            self.notices.append(Finding((key,), message))
        else:
            message = "is not supported; use worker_groups, and give each host its group"
            self.faults.append(Finding((key,), message))

    def _docker_switched_off(self) -> None:
        docker = self.data.get("docker")
        if not isinstance(docker, Mapping):
            return
        names = ("image", "container_name", "head_image", "worker_image")
        given = [docker[name] for name in names if docker.get(name) is not None]
        if not given or any(value != "" for value in given):
            if docker.get("container_name") == "":
                message = "is empty, but an image is set, so Docker is used with a name of our own"
                self.notices.append(Finding(("docker", "container_name"), message))
            return
        known = keys_of(DockerConfig)
        self.data["docker"] = {key: value for key, value in docker.items() if key not in known}
        for key in known:
            if docker.get(key) and key.endswith("_options"):
                message = "ignored: with no image and no container name, Docker is not used"
                self.notices.append(Finding(("docker", key), message))

    def _provider(self, provider: dict[Any, Any]) -> None:
        # To any other type, the keys of a pool or of Slurm are like those that we do not know.
        known = set(keys_of(ProviderConfig)) - OWN_KEYS.keys()
        extra = [key for key in provider if isinstance(key, str) and key not in known]
        kind = "local" if provider.get("type") is None else provider["type"]
        if kind == "local":
            self._local_extras(provider, extra)
        elif not is_built_in(kind):
            values = {key: provider.pop(key) for key in extra}
            # Under an unknown type, the type is the one problem worth naming.
            if kind in third_party_providers():
                self._into_options(provider, values)

    def _into_options(self, provider: dict[Any, Any], values: Mapping[str, Any]) -> None:
        options = {} if provider.get("options") is None else provider["options"]
        if isinstance(options, Mapping):
            given = {key: value for key, value in values.items() if value is not None}
            for key in filter(options.__contains__, given):
                self.faults.append(Finding(("provider", key), "is also in options; keep one"))
            provider["options"] = {**options, **given}

    def _local_extras(self, provider: dict[Any, Any], extra: list[str]) -> None:
        for key in extra:
            unknown = unknown_key(key, ProviderConfig).under("provider")
            if key == "coordinator_address":
                if provider.pop(key) is not None:
                    message = (
                        "no coordinator is needed: share hosts with `type: pool` and `hosts: [...]`"
                        " (see docs/pool.md), or give head_ip and worker_ips"
                    )
                    self.faults.append(Finding(unknown.path, message, meant="head_ip"))
            elif not self._is_slip(provider, key, unknown.meant):
                # Ray lets any key pass here.
                del provider[key]
                reason = f"it is for type: {OWN_KEYS[key]}" if key in OWN_KEYS else unknown.message
                self.notices.append(Finding(unknown.path, f"ignored: {reason}"))

    def _is_slip(self, provider: Mapping[Any, Any], key: str, meant: str | None) -> bool:
        """Whether the key stands for one of ours, which would have changed the cluster."""
        value = provider[key]
        if meant in _NEEDED and meant not in provider:
            return True
        if value in (None, "", [], {}):
            return False
        if key in OWN_KEYS:
            return True
        if near := closest(key, keys_of(ProviderConfig), _NEAR):
            return bool(provider.get(near) != value)
        near = closest(key, homes(), _NEAR)
        if near is None:
            return False
        sections = (self.data.get(home) if home else self.data for home in homes()[near])
        return not any(isinstance(each, Mapping) and each.get(near) == value for each in sections)


def places_of(key: str, section: Mapping[Any, Any], path: KeyPath = ()) -> Iterator[KeyPath]:
    for name, value in section.items():
        if name == key and path and value is not None:
            yield (*path, key)
        elif isinstance(value, Mapping) and isinstance(name, str):
            yield from places_of(key, value, (*path, name))
