"""The options of a RayCluster as a whole: authentication, fault tolerance and autoscaling."""

from __future__ import annotations

import re
from typing import Any

from raycluster_sdk.kuberay.fields import Field
from raycluster_sdk.kuberay.params import set_param
from raycluster_sdk.kuberay.role import Role

FT_ENABLED = "ray.io/ft-enabled"
# What the operator gives Ray's autoscaler for the modes that have no cap.
UNCAPPED_SPEED = 1000
FIRST_RAY_WITH_TOKENS = (2, 52)
_SIDECAR = "args command env envFrom image imagePullPolicy resources securityContext volumeMounts"
_EVERY_ADDRESS = ("0.0.0.0", "::")


def read_auth(spec: Field, roles: list[Role]) -> str:
    """Returns the `auth_mode`."""
    options, version = spec["authOptions"], spec["rayVersion"].raw()
    secret = options["secretName"]
    if options["enableK8sTokenAuth"].boolean():
        options["enableK8sTokenAuth"].fail("needs Kubernetes; remove it to use a shared token")
    # KubeRay's default is none, but here no pod network shields the cluster.
    mode = options["mode"].choice("token", "disabled")
    if mode == "disabled":
        return mode
    numbers = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", version)
    if mode and numbers and tuple(map(int, numbers.groups())) < FIRST_RAY_WITH_TOKENS:
        options["mode"].fail("tokens need a rayVersion of 2.52 or later")
    for role in roles if secret else ():
        role.env.take("RAY_AUTH_TOKEN", "Secret", secret, "auth_token")
    return "token"


def read_fault_tolerance(spec: Field, annotations: Field, head: Role) -> bool:
    """Returns `persist_head`. Redis is a matter of the head's variables and flags."""
    options, env = spec["gcsFaultToleranceOptions"], head.env
    namespace = annotations.child("ray.io/external-storage-namespace").text()
    if options.value is not None:
        if annotations.child(FT_ENABLED):
            options.fail(f"KubeRay refuses this beside the annotation {FT_ENABLED}; keep one")
        if options["backend"].choice("redis", "rocksdb") == "rocksdb":
            options.ignore("storage")
            return True
        env.values["RAY_REDIS_ADDRESS"] = options["redisAddress"].required().text()
        namespace = options["externalStorageNamespace"].text(head.pod.cluster)
        for key, name in (("redisUsername", "username"), ("redisPassword", "password")):
            if options[key]:
                variable = f"REDIS_{name.upper()}"
                env.define(variable, options[key], head.container)
                set_param(head, f"redis-{name}", options[key], f'"${variable}"')
    if namespace:
        env.values["RAY_external_storage_namespace"] = namespace
    return False


def read_autoscaling(spec: Field) -> dict[str, Any]:
    """The top-level keys for the autoscaler."""
    options = spec["autoscalerOptions"]
    if not (spec["enableInTreeAutoscaling"].boolean() or options):
        return {}
    options.ignore("version", *_SIDECAR.split())
    mode = options["upscalingMode"].choice("Default", "Aggressive", "Conservative")
    # The library has one time-out, and the longest takes no worker away early.
    groups = [each["idleTimeoutSeconds"] for each in spec["workerGroupSpecs"].items()]
    usual = options["idleTimeoutSeconds"].integer(60)
    timeouts = {each.integer(usual) for each in groups} or {usual}
    if len(timeouts) > 1:
        next(filter(None, groups)).warn(f"every group gets the longest, {max(timeouts)} s")
    return {
        "upscaling_speed": 1.0 if mode == "Conservative" else UNCAPPED_SPEED,
        "idle_timeout_minutes": max(timeouts) / 60,
    }


def take_head_ports(head: Role) -> dict[str, Any]:
    """Move the flags that the `ray` section has keys for out of the head's own."""
    params, ray = head.section["rayStartParams"], {}
    for flag in ("port", "dashboard-port", "dashboard-host"):
        if head.flags.pop(flag, None) is None:
            continue
        value = head.params.pop(flag, None)
        if flag != "dashboard-host":
            if type(value) is not int:
                params.child(flag).fail("expected a port number that is known before the start")
            ray[flag.replace("-", "_")] = value or "auto"
        elif value is not None and value not in _EVERY_ADDRESS:
            ray["dashboard_host"] = str(value)
        elif not head.pod.manifest.on_one_engine:
            params.child(flag).warn(
                "the dashboard stays on loopback, since a host is not shielded as a pod is. Reach"
                " it with cluster.dashboard_url(), or open it with the config's ray.dashboard_host"
            )
    return ray


def refuse_the_rest(spec: Field) -> None:
    if spec["suspend"].boolean():
        spec["suspend"].fail("a suspended cluster has no nodes; set it to false, or call down()")
    if spec["tlsOptions"]["enabled"].boolean():
        spec["tlsOptions"].fail(
            "only the operator issues certificates; mount your own, and set RAY_USE_TLS"
        )
    if spec["networkPolicy"]:
        spec["networkPolicy"].warn("ignored: no traffic is filtered here; use the hosts' firewalls")
