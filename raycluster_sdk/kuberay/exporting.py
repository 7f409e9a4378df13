"""From a `ClusterConfig` to a RayCluster."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import attrs

from raycluster_sdk.config.findings import Finding, KeyPath, warn
from raycluster_sdk.config.hosts import initial_counts, worker_bounds
from raycluster_sdk.config.model import (
    DEFAULT_GROUP,
    ClusterConfig,
    EnvValue,
    FileMount,
    FromEnv,
    HeadConfig,
    WorkerGroup,
)
from raycluster_sdk.config.mounts import mounts_of
from raycluster_sdk.config.params import take_mapping
from raycluster_sdk.config.redaction import is_secret, redact, searchable, secret_params
from raycluster_sdk.config.showing import secrets_in
from raycluster_sdk.config.storage import STORAGE_VARIABLE, folder_of, normalized
from raycluster_sdk.config.structure import default_of, keys_of
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.kuberay.cluster import NO_BOUND
from raycluster_sdk.kuberay.commands import EACH_HOOK
from raycluster_sdk.kuberay.export_options import PodDraft, apply_run_options
from raycluster_sdk.kuberay.options import FIRST_RAY_WITH_TOKENS, FT_ENABLED, UNCAPPED_SPEED
from raycluster_sdk.kuberay.service import ServeExport
from raycluster_sdk.kuberay.text import manifest_text

# The operator adds to the name, and more to that of a RayService.
_LONGEST_NAME, _LONGEST_SERVICE_NAME = 53, 47
# The keys that are translated. Any other that is set, also one of a later release, is named.
_OWN = "env resources labels file_mounts hooks"
_TRANSLATED: Mapping[str, str] = {
    "": "cluster_name provider auth_mode min_workers max_workers initial_count upscaling_speed"
    " idle_timeout_minutes docker env secret_env file_mounts ray worker_groups hooks update head"
    " shared_storage serve",
    "provider": "type",
    "docker": "image head_image worker_image pull_before_run run_options head_run_options"
    " worker_run_options disable_automatic_runtime_detection image_source",
    "ray": "port dashboard_port dashboard_host head_start_params worker_start_params persist_head",
    "hooks": "post_start pre_stop",
    "update": "pre_stop_timeout_s",
    "head": _OWN,
    "worker_groups": f"{_OWN} image run_options start_params min_workers max_workers initial_count",
}
_RESOURCE_FLAGS = {
    "CPU": "num-cpus",
    "GPU": "num-gpus",
    "memory": "memory",
    "object_store_memory": "object-store-memory",
}


def export_cluster(config: ClusterConfig) -> dict[str, Any]:
    if not isinstance(config, ClusterConfig):
        raise ConfigError(f"export takes a ClusterConfig, not a {type(config).__name__}")
    if config.docker is None:
        message = "a RayCluster runs in containers; name an image that has Ray"
        raise ConfigError([Problem(message, "docker.image")])
    export = _Export(config)
    manifest = export.manifest()
    warn(export.remarks())
    return manifest


class _Export:
    def __init__(self, config: ClusterConfig) -> None:
        assert config.docker is not None
        self.config, self.docker = config, config.docker
        self._secrets = searchable(secrets_in(config))
        self._left = dict.fromkeys(_untranslated(config, ()))
        self._notices: list[Finding] = []
        # The objects that the manifest refers to, each with its keys.
        self._needed: dict[str, dict[str, None]] = {}
        self._values: dict[str, EnvValue] = {}
        self._serve = ServeExport(config) if config.serve else None
        self._left |= dict.fromkeys(self._serve.left if self._serve else ())
        longest = _LONGEST_SERVICE_NAME if self._serve else _LONGEST_NAME
        self.name = self._dns_name(config.cluster_name, ("cluster_name",), longest)

    def manifest(self) -> dict[str, Any]:
        config, bounds = self.config, worker_bounds(self.config)
        first = initial_counts(config)
        # Beside named groups, a default group that nothing mentions is not meant to exist.
        counts = (config.min_workers, config.max_workers, config.initial_count)
        unused = counts == (None,) * 3 and bounds[DEFAULT_GROUP][1] is None and len(bounds) > 1
        if DEFAULT_GROUP not in config.worker_groups and (unused or bounds[DEFAULT_GROUP][1] == 0):
            del bounds[DEFAULT_GROUP]
        names = {group: self._dns_name(group, ("worker_groups", group)) for group in bounds}
        if len(set(names.values())) < len(names):
            raise ConfigError("two worker groups would get one name in Kubernetes; rename one")
        spec: dict[str, Any] = {"headGroupSpec": self._role(None, "head")}
        spec["workerGroupSpecs"] = [
            {
                "groupName": names[group],
                "replicas": first[group],
                "minReplicas": least,
                "maxReplicas": min(NO_BOUND if most is None else most, NO_BOUND),
                **self._role(group, names[group]),
            }
            for group, (least, most) in bounds.items()
        ]
        spec |= self._autoscaling(any(most and most > least for least, most in bounds.values()))
        spec |= self._ray_version()
        spec["authOptions"] = {"mode": config.auth_mode}
        metadata: dict[str, Any] = {"name": self.name}
        if config.ray.persist_head:
            spec["gcsFaultToleranceOptions"] = {"backend": "rocksdb"}
        elif "RAY_REDIS_ADDRESS" in {**config.env, **config.head.env}:
            metadata["annotations"] = {FT_ENABLED: "true"}
        if self._serve:
            spec = {"serveConfigV2": manifest_text(self._serve.document), "rayClusterConfig": spec}
            upgrade = "NewCluster" if config.update.strategy == "handover" else "None"
            spec["upgradeStrategy"] = {"type": upgrade}
            self._left.pop("update.strategy", None)
        kind = "RayService" if self._serve else "RayCluster"
        return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}

    def remarks(self) -> list[Problem]:
        found = [notice.problem() for notice in self._notices]
        if self._left:
            left = self._shown(", ".join(self._left))
            found.append(Problem(f"left out, as a RayCluster has no counterpart: {left}"))
        if self._needed:
            needed = (f"{x} ({', '.join(keys)})" if keys else x for x, keys in self._needed.items())
            found.append(Problem(f"create these before you apply it: {'; '.join(needed)}"))
        return found

    def _shown(self, text: str) -> str:
        return redact(text, self._secrets)

    def _dns_name(self, name: str, path: KeyPath, longest: int = _LONGEST_NAME) -> str:
        if len(name) <= longest and re.fullmatch("[a-z](?:[a-z0-9-]*[a-z0-9])?", name):
            return name
        fitting = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
        fitting = fitting if fitting[:1].isalpha() else f"ray-{fitting}"
        fitting = fitting[:longest].rstrip("-")
        self._notices.append(Finding(path, f"becomes {fitting}, a name that Kubernetes takes"))
        return fitting

    def _ray_version(self) -> dict[str, str]:
        """The operator uses `rayVersion` only to switch features on, tokens among them."""
        image = self.docker.head_image or self.docker.image or ""
        tagged = re.search(r"(?:^|/)ray[\w-]*:((2)\.([0-9]{1,3})\.[0-9]+)", image)
        if self.config.auth_mode != "token":
            return {"rayVersion": tagged[1]} if tagged else {}
        new_enough = tagged and (2, int(tagged[3])) >= FIRST_RAY_WITH_TOKENS
        return {"rayVersion": tagged[1] if tagged and new_enough else "2.52.0"}

    def _autoscaling(self, has_room: bool) -> dict[str, Any]:
        speed, minutes = self.config.upscaling_speed, self.config.idle_timeout_minutes
        if not has_room and (speed, minutes) == (1, 5):
            return {}
        if speed != 1 and speed < UNCAPPED_SPEED:
            self._left["the exact upscaling_speed"] = None
        options = {
            "idleTimeoutSeconds": min(round(minutes * 60), NO_BOUND),
            "upscalingMode": "Conservative" if speed <= 1 else "Default",
        }
        return {"enableInTreeAutoscaling": has_room, "autoscalerOptions": options}

    def _role(self, group: str | None, name: str) -> dict[str, Any]:
        config, docker, ray = self.config, self.docker, self.config.ray
        own: HeadConfig | WorkerGroup = config.head
        image, options, params = docker.head_image, docker.head_run_options, self._head_params()
        if group is not None:
            own = config.worker_groups.get(group, WorkerGroup())
            image, options = own.image or docker.worker_image, docker.worker_run_options
            options, params = (
                options + own.run_options,
                {**ray.worker_start_params, **own.start_params},
            )
        policy = "Always" if docker.pull_before_run else "IfNotPresent"
        if docker.image_source != "registry":
            policy = "Never"
        pod = PodDraft()
        pod.container = {
            "name": "ray-head" if group is None else "ray-worker",
            "image": image or docker.image,
            "imagePullPolicy": policy,
        }
        for option in apply_run_options(pod, docker.run_options + options):
            self._left[f"the run option {option}"] = None
        self._storage(pod)
        self._needed |= {f"PersistentVolumeClaim {claim}": {} for claim in pod.claims}
        for number, (target, (key, mount)) in enumerate(mounts_of(config, group).items()):
            owner = self.name if len(key) == 2 else f"{self.name}-{name}"
            self._mount(pod, target, mount, f"{owner}-files-{number}", key)
        labels = {**take_mapping(params, "labels"), **own.labels}
        resources = {**take_mapping(params, "resources"), **own.resources}
        resources = {key: int(n) if n == int(n) else n for key, n in resources.items()}
        params |= {flag: resources.pop(k) for k, flag in _RESOURCE_FLAGS.items() if k in resources}
        params |= {"resources": resources} if resources else {}
        pod.env |= {**config.env, **own.env, **(self._serve.variables if self._serve else {})}
        flags = {flag: self._flag(pod, flag, value) for flag, value in params.items()}
        self._env(pod, name)
        self._hooks(pod, own)
        if group is None:
            self._ports(pod, params)
        return {
            "rayStartParams": flags,
            **({"labels": {key: str(text) for key, text in labels.items()}} if labels else {}),
            "template": {"spec": {"containers": [pod.container], **pod.spec}},
        }

    def _storage(self, pod: PodDraft) -> None:
        """A folder becomes a claim, unless one of the config's own mounts holds it."""
        if not (storage := normalized(self.config.shared_storage)):
            return
        pod.env[STORAGE_VARIABLE] = storage
        mounted = (each["mountPath"] for each in pod.container.get("volumeMounts", ()))
        if folder_of(storage) and not any(map(PurePosixPath(storage).is_relative_to, mounted)):
            claim = f"{self.name}-shared"
            self._needed[f"PersistentVolumeClaim {claim}"] = {"ReadWriteMany": None}
            pod.mount(storage, {"persistentVolumeClaim": {"claimName": claim}})

    def _head_params(self) -> dict[str, Any]:
        ray = self.config.ray
        ports = {"port": (ray.port, 6379), "dashboard-port": (ray.dashboard_port, 8265)}
        # A pod has every port to itself, so any free one may be the usual one.
        params: dict[str, Any] = {
            k: n for k, (n, usual) in ports.items() if n not in (usual, "auto")
        }
        if ray.dashboard_host:
            params["dashboard-host"] = ray.dashboard_host
        return {**params, **ray.head_start_params}

    def _ports(self, pod: PodDraft, params: Mapping[str, Any]) -> None:
        """The head's Service gets the declared ports, or else the usual ones: so all, or none."""
        usual = {
            "gcs-server": ("port", 6379),
            "dashboard": ("dashboard-port", 8265),
            "client": ("ray-client-server-port", 10001),
            "metrics": ("metrics-export-port", 8080),
            "serve": ("", 8000),
        }
        given = {name: str(params.get(flag)) for name, (flag, _) in usual.items()}
        own = {name: int(x) for name, x in given.items() if re.fullmatch("[1-9][0-9]{0,4}", x)}
        own |= {"serve": self._serve.port} if self._serve else {}
        ports = {name: n for name, (_, n) in usual.items() if n not in own.values()} | own
        if own:
            pod.container["ports"] = [{"name": k, "containerPort": n} for k, n in ports.items()]

    def _flag(self, pod: PodDraft, name: str, value: object) -> str:
        """The operator pastes it into a shell, after Kubernetes has expanded `$(NAME)` in it."""
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        if not isinstance(value, bool) and (
            secret_params({name: value}) or self._shown(text) != text
        ):
            variable = name.upper().replace("-", "_")
            pod.env[variable] = text
            pod.secret_env.add(variable)
            return f'"${variable}"'
        return shlex.quote(text).replace("$", "$$")

    def _env(self, pod: PodDraft, role: str) -> None:
        secret, entries = f"{self.name}-env", []
        for name, value in pod.env.items():
            declared = name in self.config.secret_env or name in pod.secret_env
            entry: dict[str, Any]
            if (
                isinstance(value, FromEnv)
                or declared
                or is_secret(name, value)
                or self._shown(value) != value
            ):
                # The role tells apart two values of one variable.
                key = name if self._values.setdefault(name, value) == value else f"{role}.{name}"
                self._needed.setdefault(f"Secret {secret}", {})[key] = None
                entry = {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
            else:
                entry = {"name": name, "value": str.__str__(value).replace("$", "$$")}
            entries.append(entry)
        if entries:
            pod.container["env"] = entries

    def _hooks(self, pod: PodDraft, own: HeadConfig | WorkerGroup) -> None:
        for key, theirs in (("post_start", "postStart"), ("pre_stop", "preStop")):
            hooks = [*getattr(self.config.hooks, key), *getattr(own.hooks, key)]
            if any(self._shown(hook) != hook for hook in hooks):
                self._left[f"hooks.{key}, which holds a secret as text"] = None
            elif hooks:
                command = [*EACH_HOOK, *hooks] if hooks[1:] else ["/bin/bash", "-c", *hooks]
                pod.container.setdefault("lifecycle", {})[theirs] = {"exec": {"command": command}}
                if key == "pre_stop":
                    seconds = math.ceil(self.config.update.pre_stop_timeout_s)
                    pod.spec["terminationGracePeriodSeconds"] = seconds

    def _mount(self, pod: PodDraft, target: str, mount: FileMount, name: str, key: KeyPath) -> None:
        if mount.files is None or not target.startswith("/"):
            self._left[Finding(key, "").problem().path] = None
        elif not mount.files:
            pod.mount(target, {"emptyDir": {}})
        else:
            items = [
                {"key": _key(path, number), "path": _key(path, number) if path == "." else path}
                | {"mode": int(file.mode, 8)}
                for number, (path, file) in enumerate(mount.files.items())
            ]
            kind, source = "ConfigMap", {"configMap": {"name": name, "items": items}}
            if any(file.secret for file in mount.files.values()):
                kind, source = "Secret", {"secret": {"secretName": name, "items": items}}
            self._needed[f"{kind} {name}"] = dict.fromkeys(str(item["key"]) for item in items)
            pod.mount(target, source, subPath="file" * ("." in mount.files))


def _key(path: str, number: int) -> str:
    """The key of a file in its ConfigMap or Secret."""
    if path == ".":
        return "file"
    fitting = re.sub(r"[^A-Za-z0-9_.-]|^\.\.", "-", path)[:200]
    return path if fitting == path else f"{number}--{fitting}"


def _untranslated(section: Any, path: tuple[str, ...]) -> list[str]:
    kind: type = type(section)
    translated, fields = _TRANSLATED[path[0] if path else ""].split(), attrs.fields_dict(kind)
    left = []
    for key in keys_of(kind):
        value = getattr(section, key)
        if key not in translated:
            left += [".".join((*path, key))] * (value != default_of(fields[key]))
        elif key == "worker_groups":
            left += [x for name, group in value.items() for x in _untranslated(group, (key, name))]
        elif key in _TRANSLATED and not path:
            left += _untranslated(value, (key,))
    return left
