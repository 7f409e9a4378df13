"""GPUs on Podman, whose Docker-compatible API takes them only as CDI devices.

It accepts `--gpus` and `--runtime nvidia` without a word, and starts a container with no GPU.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from raycluster_sdk.errors import ConfigError, Problem

CDI_REMEDY = "run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` on the host"
OLDEST_PODMAN_WITH_CDI = (5, 4)
ALL_GPUS = "nvidia.com/gpu=all"


def asks_for_gpus(options: Mapping[str, Any]) -> bool:
    """Whether a create body says itself which GPUs it wants, if any."""
    host = options.get("HostConfig", {})
    return bool(host.get("DeviceRequests") or host.get("Runtime"))


def cdi_devices(options: Mapping[str, Any]) -> list[str]:
    """The CDI names of the devices that a create body asks for, in any of Docker's ways."""
    host = options.get("HostConfig", {})
    names: list[str] = []
    for request in host.get("DeviceRequests") or ():
        ids, count = request.get("DeviceIDs") or [], request.get("Count", 0)
        if request.get("Driver") == "cdi":
            names += ids
        else:
            names += _nvidia(ids or (["all"] if count < 0 else map(str, range(count))))
    if not names and host.get("Runtime") == "nvidia":
        env = dict(each.partition("=")[::2] for each in options.get("Env", ()))
        visible = env.get("NVIDIA_VISIBLE_DEVICES", "all").split(",")
        names = _nvidia(each for each in visible if each not in ("", "none", "void"))
    return list(dict.fromkeys(names))


def with_cdi_devices(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The create body with these devices in the place of its own requests."""
    requests = [{"Driver": "cdi", "DeviceIDs": list(names)}]
    return {**options, "HostConfig": {**options.get("HostConfig", {}), "DeviceRequests": requests}}


def require_cdi(node: str, podman: tuple[int, ...], names: Iterable[str]) -> None:
    """Raise `ConfigError` if this version of Podman would ignore the devices."""
    if podman < OLDEST_PODMAN_WITH_CDI:
        message = (
            f"{node} has Podman {'.'.join(map(str, podman))}, whose API would start the container"
            f" without {', '.join(names)}. Upgrade to Podman 5.4, use Docker, or take --gpus,"
            " --runtime nvidia and CDI names out of the run options"
        )
        raise ConfigError([Problem(message, "docker.run_options")])


def _nvidia(ids: Iterable[str]) -> list[str]:
    return [f"nvidia.com/gpu={each}" for each in ids]
