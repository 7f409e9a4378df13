"""From a RayCluster's spec to a `ClusterConfig`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from raycluster_sdk.config.findings import Finding, KeyPath, warn
from raycluster_sdk.config.loading import load_data
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.config.storage import STORAGE_VARIABLE
from raycluster_sdk.config.variables import verbatim
from raycluster_sdk.errors import Problem
from raycluster_sdk.kuberay import options
from raycluster_sdk.kuberay.commands import OVERWRITE, read_command
from raycluster_sdk.kuberay.environment import Pod, exports
from raycluster_sdk.kuberay.fields import Field
from raycluster_sdk.kuberay.manifest import Manifest
from raycluster_sdk.kuberay.pod import pass_odd_variables, read_pod
from raycluster_sdk.kuberay.role import Role
from raycluster_sdk.kuberay.service import read_serve

# KubeRay's default for maxReplicas.
NO_BOUND = 2**31 - 1
_GRACE_S = 30
_COUNTS = {"min_workers": "minReplicas", "max_workers": "maxReplicas", "initial_count": "replicas"}


class Translation:
    """The keys of a config, each with the field of the manifest that it comes from."""

    def __init__(self, manifest: Manifest, name: str) -> None:
        self.manifest, self.name = manifest, name
        self.autoscales = False
        self.roles: list[Role] = []
        self.data: dict[str, Any] = {"cluster_name": name, "provider": manifest.provider}
        self._origins: dict[KeyPath, Field] = {}

    def read(self, spec: Field, annotations: Field) -> None:
        """Read the spec into `roles`, the head first. `assemble` then makes keys of them."""
        self.autoscales = spec.required()["enableInTreeAutoscaling"].boolean()
        options.refuse_the_rest(spec)
        head = spec["headGroupSpec"].required()
        port = head["rayStartParams"].child("port").raw() or "6379"
        pod = Pod(self.manifest, self.name, "headgroup", True, head["template"].required())
        self.roles = [read_pod(pod, head, port)]
        groups: dict[str, dict[str, Any]] = {}
        for section in spec["workerGroupSpecs"].items():
            name = section["groupName"].required().text()
            if name in groups:
                section["groupName"].fail("another group has this name")
            counts = groups[name] = self._counts(section)
            many = counts["max_workers"] not in (0, 1) and self.manifest.on_one_engine
            pod = Pod(self.manifest, self.name, name, False, section["template"].required(), many)
            self.roles.append(read_pod(pod, section, port))
        self.data |= options.read_autoscaling(spec)
        self.data |= {"worker_groups": groups, "auth_mode": options.read_auth(spec, self.roles)}
        persist = options.read_fault_tolerance(spec, annotations, self.roles[0])
        self.data["ray"] = {**options.take_head_ports(self.roles[0]), "persist_head": persist}
        for role in self.roles:
            marks = (annotations, role.pod.template["metadata"].child("annotations"))
            overwrite = any(each.child(OVERWRITE).raw().lower() == "true" for each in marks)
            read_command(role, overwrite=overwrite)
            pass_odd_variables(role)
        self._origins[()] = spec

    def read_service(self, spec: Field) -> None:
        """Read what a RayService has beside its cluster."""
        self.data["serve"] = read_serve(spec)
        upgrade = spec["upgradeStrategy"]
        upgrade.ignore("clusterUpgradeOptions")
        kind = upgrade["type"].choice("NewCluster", "NewClusterWithIncrementalUpgrade", "None")
        self.data["update"] = {"strategy": "in_place" if kind == "None" else "handover"}
        self._origins[("serve", "config")] = spec.child("serveConfigV2")

    def _counts(self, section: Field) -> dict[str, Any]:
        least, most = section["minReplicas"].integer(), section["maxReplicas"].integer(NO_BOUND)
        replicas = section["replicas"].integer()
        first = max(least, min(replicas, most))
        if replicas > most:
            section["replicas"].warn(f"{replicas} is more than maxReplicas, so {most} is used")
        hosts = section["numOfHosts"].integer(1)
        section.accept("idleTimeoutSeconds")
        if least > most and not section["maxReplicas"].failed:
            section["minReplicas"].fail(f"{least} is more than maxReplicas ({most})")
        if hosts > 1 and self.autoscales:
            section["numOfHosts"].fail(
                "the autoscaler adds single nodes, and would split a replica"
            )
        elif hosts > 1:
            section["numOfHosts"].warn(f"each replica is {hosts} workers, and scale() counts those")
        if section["suspend"].boolean():
            hosts = 0
        # The autoscaler wants a number.
        unbounded = most >= NO_BOUND and hosts and not self.autoscales
        return {
            "min_workers": least * hosts,
            "max_workers": None if unbounded else min(most * hosts, NO_BOUND),
            "initial_count": first * hosts if first * hosts != least * hosts else None,
        }

    def assemble(self) -> None:
        """What every role has goes to the top level, and the rest to the head and the groups."""
        data, roles = self.data, self.roles
        head = roles[0]
        activate = _activate(roles)
        env = _common(verbatim(role.env.known_now()) for role in roles)
        mounts = _common(role.file_mounts for role in roles)
        hooks = _common(role.hooks for role in roles)
        alike = all(role.run_options == head.run_options for role in roles)
        data |= {"env": env, "file_mounts": mounts, "hooks": hooks, "activate": activate}
        data["secret_env"] = sorted({name for role in roles for name in role.env.secret})
        # A volume alone does not say what it is for, and jobs need the variable on Kubernetes too.
        if STORAGE_VARIABLE in env and STORAGE_VARIABLE not in data["secret_env"]:
            data["env"] = _without(env, {STORAGE_VARIABLE: None})
            data["shared_storage"] = str.__str__(env[STORAGE_VARIABLE])
        data["docker"] = {
            "image": head.image,
            **_pulling(roles),
            "run_options" if alike else "head_run_options": head.run_options,
            # Otherwise a container that asks for no GPU would see them all.
            "disable_automatic_runtime_detection": any(role.asks_for_gpus for role in roles),
        }
        graces = [
            role.pod.spec["terminationGracePeriodSeconds"].integer(_GRACE_S)
            * bool(role.hooks.get("pre_stop"))
            for role in roles
        ]
        data.setdefault("update", {})["pre_stop_timeout_s"] = max(graces) or None
        for role in roles:
            own = {
                "env": _without(verbatim(role.env.known_now()), env),
                "file_mounts": _without(role.file_mounts, mounts),
                "hooks": _without(role.hooks, hooks),
                "resources": role.resources,
                "labels": role.labels,
            }
            params = {} if role.start_commands else role.params
            if role is head:
                data["head"], data["ray"]["head_start_params"] = own, params
                data["head_setup_commands"] = role.setup_commands
                data["head_start_ray_commands"] = role.start_commands
            else:
                data["worker_groups"][role.pod.group] |= own | {
                    "image": None if role.image == head.image else role.image,
                    "run_options": [] if alike else role.run_options,
                    "start_params": params,
                    "setup_commands": role.setup_commands,
                    "start_ray_commands": role.start_commands,
                }
            self._note_origins(role)
        self._place_groups()

    def finish(self) -> ClusterConfig:
        """Check the keys as those of any config, and give the warnings."""
        config = load_data(self.data, self._problem)
        warn(self.manifest.notices())
        return config

    def _place_groups(self) -> None:
        """Give the groups their hosts, and the default group the counts that it has."""
        groups, provider = self.data["worker_groups"], self.data["provider"]
        hosts = provider.get("worker_ips") or []
        if provider.get("head_ip") and isinstance(hosts, list | tuple):
            marks = [_group_of(host) for host in hosts]
            if len(groups) == 1 and not any(marks) and DEFAULT_GROUP not in groups:
                marks = [*groups] * len(hosts)
                provider["worker_ips"] = [_marked(host, marks[0]) for host in hosts]
            marks = [mark or DEFAULT_GROUP for mark in marks]
            for role in self.roles[1:]:
                name, counts = role.pod.group, groups[role.pod.group]
                if (counts["initial_count"] or counts["min_workers"]) and name not in marks:
                    role.section["groupName"].fail(
                        f"no host has this group; list one as {{'host': ..., 'group': {name!r}}}"
                    )
                if (counts["max_workers"] or 0) > marks.count(name) >= counts["min_workers"]:
                    # The hosts are the bound, and that needs no warning.
                    counts["max_workers"] = None
        default = groups.get(DEFAULT_GROUP, {"max_workers": 0})
        self.data |= {key: default.pop(key, None) for key in _COUNTS}

    def _note_origins(self, role: Role) -> None:
        section, container = role.section, role.container
        own: KeyPath = ("head",) if role.pod.is_head else ("worker_groups", role.pod.group)
        params = section.child("rayStartParams")
        fields = {
            "image": container.child("image"),
            "env": container.child("env"),
            "file_mounts": container.child("volumeMounts"),
            "run_options": container,
            "labels": section.child("labels"),
            "resources": section.child("resources") or params.child("resources"),
            "start_params": params,
            **{key: section.child(theirs) for key, theirs in _COUNTS.items()},
        }
        origins = self._origins
        origins[own] = section if role.pod.is_head else section.child("groupName")
        origins |= {(*own, key): field for key, field in fields.items()}
        if role.pod.is_head:
            origins |= {(key,): fields[key] for key in ("env", "file_mounts")}
            origins |= {("docker",): container, ("docker", "image"): fields["image"]}
            origins |= {("ray",): params, ("shared_storage",): fields["env"]}
        elif role.pod.group == DEFAULT_GROUP:
            origins |= {(key,): fields[key] for key in _COUNTS}

    def _problem(self, finding: Finding) -> Problem:
        path = finding.path
        known = (path[:end] for end in range(len(path), -1, -1) if path[:end] in self._origins)
        found = next(known, None)
        if found is None or path[:1] in (("provider",), ("cluster_name",)):
            return finding.problem()
        rest = Finding(path[len(found) :], finding.message).problem()
        return self._origins[found].finding(str(rest)).problem(self.manifest.file)


def _common(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = mappings
    return {k: v for k, v in first.items() if all(k in each and each[k] == v for each in others)}


def _without(own: Mapping[str, Any], common: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in own.items() if key not in common}


def _activate(roles: list[Role]) -> str | None:
    """Shell code that sets the variables whose values only the node knows."""
    common = _common(role.env.known_later() for role in roles)
    lines = [exports(common)] if common else []
    for role in roles:
        if own := _without(role.env.known_later(), common):
            group = role.env.values["RAY_NODE_TYPE_NAME"] = role.pod.group
            test = f"[[ $RAY_NODE_TYPE_NAME == {shlex.quote(group)} ]]"
            lines.append(f"if {test}; then {exports(own)}; fi")
    return "\n".join(lines) or None


def _pulling(roles: list[Role]) -> dict[str, object]:
    """Never wins, since a registry may hold a stranger's image under a local one's name."""
    policies = {role.pull_policy for role in roles}
    policy = next(each for each in ("Never", "Always", "IfNotPresent") if each in policies)
    for role in roles:
        at = role.container.child("imagePullPolicy")
        if role.pull_policy != policy and (at or policy == "Never"):
            at.warn(f"a cluster has one policy, so another container's {policy} holds here too")
    source = "engine" if policy == "Never" else "registry"
    return {"pull_before_run": policy == "Always", "image_source": source}


def _group_of(host: object) -> object:
    return host.get("group") if isinstance(host, Mapping) else None


def _marked(host: object, group: object) -> object:
    return {**host, "group": group} if isinstance(host, Mapping) else {"host": host, "group": group}
