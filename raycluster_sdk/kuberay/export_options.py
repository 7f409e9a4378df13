"""A node's run options, as fields of a pod and of its container."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import attrs

from raycluster_sdk.config.model import EnvValue
from raycluster_sdk.config.run_options import values
from raycluster_sdk.config.run_options.translation import portable_body


@attrs.define(repr=False)
class PodDraft:
    """A pod's spec and Ray's container in it, while they are being filled in."""

    spec: dict[str, Any] = attrs.Factory(dict)
    container: dict[str, Any] = attrs.Factory(dict)
    env: dict[str, EnvValue] = attrs.Factory(dict)
    secret_env: set[str] = attrs.Factory(set)
    # Claims that have to exist.
    claims: list[str] = attrs.Factory(list)

    def mount(self, path: str, source: dict[str, Any], **more: object) -> None:
        volumes = self.spec.setdefault("volumes", [])
        name = f"volume-{len(volumes)}"
        volumes.append({"name": name, **source})
        given = {key: value for key, value in more.items() if value}
        mounts = self.container.setdefault("volumeMounts", [])
        mounts.append({"name": name, "mountPath": path, **given})


def apply_run_options(pod: PodDraft, items: Sequence[str]) -> list[str]:
    """Returns the options that have no counterpart, by their flags or their names in the API."""
    body, left = portable_body(items)
    host = body.pop("HostConfig", {})
    left += _limits(pod, host)
    left += _mounts(pod, body, host)
    left += _security(pod, body, host)
    left += _network(pod, body, host)
    pod.env |= {name: value for name, _, value in (x.partition("=") for x in body.pop("Env", ()))}
    if folder := body.pop("WorkingDir", None):
        pod.container["workingDir"] = folder
    return list(dict.fromkeys((*left, *body, *host)))


def _bytes(amount: int) -> str:
    for unit, size in (("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if amount % size == 0:
            return f"{amount // size}{unit}"
    return str(amount)


def _limits(pod: PodDraft, host: dict[str, Any]) -> list[str]:
    limits, left = {}, []
    quota = host.pop("CpuQuota", 0) * 1000 / (host.pop("CpuPeriod", 0) or 100_000)
    if (millis := math.ceil(host.pop("NanoCpus", 0) / 10**6 or quota)) > 0:
        limits["cpu"] = f"{millis}m" if millis % 1000 else str(millis // 1000)
    if memory := host.pop("Memory", 0):
        limits["memory"] = _bytes(memory)
    for request in host.pop("DeviceRequests", ()):
        count = request.get("Count") or len(request.get("DeviceIDs", ()))
        if request["Driver"] == "cdi":
            left.append("--device")
        elif count > 0:
            limits["nvidia.com/gpu"] = str(count)
            left += ["the choice of GPUs"] * ("DeviceIDs" in request)
        else:
            left.append("--gpus without a count")
    if limits:
        pod.container["resources"] = {"limits": limits}
    return left


def _mounts(pod: PodDraft, body: dict[str, Any], host: dict[str, Any]) -> list[str]:
    def in_memory(size: int | None) -> dict[str, Any]:
        limit = {"sizeLimit": _bytes(size)} if size else {}
        return {"emptyDir": {"medium": "Memory", **limit}}

    def attach(source: str, path: str, read_only: bool, part: str = "") -> None:
        volume: dict[str, Any] = {"hostPath": {"path": source}}
        if not source.startswith("/"):
            pod.claims.append(claim := source.lower().replace("_", "-"))
            volume = {"persistentVolumeClaim": {"claimName": claim}}
        pod.mount(path, volume, readOnly=read_only, subPath=part)

    left = []
    if size := host.pop("ShmSize", 0):
        pod.mount("/dev/shm", in_memory(size))
    for bind in host.pop("Binds", ()):
        source, path, *rest = bind.split(":")
        flags = set(",".join(rest).split(",")) - {"", "rw"}
        attach(source, path, "ro" in flags)
        left += [f"the mount option {flag}" for flag in sorted(flags - {"ro"})]
    for path, text in host.pop("Tmpfs", {}).items():
        limit = re.search(r"(?:^|,)size=([0-9]{1,9}[kmgKMG]|[0-9]{1,18})(?:,|$)", text)
        pod.mount(path, in_memory(values.size(limit[1]) if limit else None))
    for path in body.pop("Volumes", ()):
        pod.mount(path, {"emptyDir": {}})
    for mount in host.pop("Mounts", ()):
        if mount["Type"] == "tmpfs":
            pod.mount(mount["Target"], in_memory(mount.get("TmpfsOptions", {}).get("SizeBytes")))
        elif mount["Type"] == "image":
            left.append("--mount type=image")
        elif "Source" in mount:
            part = mount.get("VolumeOptions", {}).get("Subpath", "")
            attach(mount["Source"], mount["Target"], mount.get("ReadOnly", False), part)
        else:
            pod.mount(mount["Target"], {"emptyDir": {}})
    return left


def _security(pod: PodDraft, body: dict[str, Any], host: dict[str, Any]) -> list[str]:
    own: dict[str, Any] = {}
    pods: dict[str, Any] = {}
    left = []
    ids = body.pop("User", "").split(":")
    if all(map(_is_id, ids)):
        own |= dict(zip(("runAsUser", "runAsGroup"), map(int, ids), strict=False))
    elif any(ids):
        left.append("--user by name")
    groups = host.pop("GroupAdd", [])
    left += ["--group-add by name"] * (not all(map(_is_id, groups)))
    if numbers := [int(each) for each in groups if _is_id(each)]:
        pods["supplementalGroups"] = numbers
    if sysctls := host.pop("Sysctls", {}):
        pods["sysctls"] = [{"name": name, "value": value} for name, value in sysctls.items()]
    for key, theirs in (("Privileged", "privileged"), ("ReadonlyRootfs", "readOnlyRootFilesystem")):
        if host.pop(key, False):
            own[theirs] = True
    for key, theirs in (("CapAdd", "add"), ("CapDrop", "drop")):
        if names := [name.removeprefix("CAP_") for name in host.pop(key, ())]:
            own.setdefault("capabilities", {})[theirs] = names
    for option in host.pop("SecurityOpt", ()):
        if option == "no-new-privileges":
            own["allowPrivilegeEscalation"] = False
        elif option == "seccomp=unconfined":
            own["seccompProfile"] = {"type": "Unconfined"}
        else:
            left.append("--security-opt")
    for key, theirs in (("IpcMode", "hostIPC"), ("PidMode", "hostPID")):
        if host.get(key) == "host":
            pod.spec[theirs] = bool(host.pop(key))
    for target, context in ((pod.container, own), (pod.spec, pods)):
        target |= {"securityContext": context} if context else {}
    return left


def _network(pod: PodDraft, body: dict[str, Any], host: dict[str, Any]) -> list[str]:
    entries = [entry.split(":", 1) for entry in host.pop("ExtraHosts", ())]
    fixed = [{"ip": ip, "hostnames": [name]} for name, ip in entries if ip != "host-gateway"]
    if fixed:
        pod.spec["hostAliases"] = fixed
    left = ["--add-host with host-gateway"] * (len(fixed) < len(entries))
    # Declaring one port of the head would take the usual ones away from its Service.
    published = [body.pop("ExposedPorts", None), host.pop("PortBindings", None)]
    return left + ["--publish and --expose"] * any(published)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
