"""The flags of `ray start`: `rayStartParams`, a group's resources, and the container's limits."""

from __future__ import annotations

import contextlib
import json
import math
import re
from typing import Any

from raycluster_sdk.config.run_options.values import LEAST_MEMORY
from raycluster_sdk.config.run_options.words import split_words
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.kuberay.environment import ALWAYS_SET, as_code, is_late
from raycluster_sdk.kuberay.fields import VARIABLE, Field
from raycluster_sdk.kuberay.role import Role

# The operator writes these out with their `true` or `false`.
_VALUED = ("log-color", "include-dashboard", "include-log-monitor")
_ACCELERATORS = {"google.com/tpu": "TPU", "aws.amazon.com/neuroncore": "neuron_cores"}
# What ROCm opens: the compute interface, and the folder of the cards.
AMD_DEVICES = ("/dev/kfd", "/dev/dri")
_ONE_VARIABLE = re.compile(r'("?)\$(?:(\w+)|\{(\w+)\})\1')
_RESOURCES_FORM = r"""expected JSON inside a second pair of quotes, as in '"{\"A\": 1}"'"""
# The period in which the kubelet measures CPU time.
_RESOURCE = re.compile("cpu|memory|ephemeral-storage|hugepages-.+|.+/.+")
_PERIOD_US = 100_000


def read_params(role: Role) -> None:
    for name, field in role.section["rayStartParams"].entries().items():
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*", name):
            field.fail("is not the name of a `ray start` flag")
        elif name == "labels":
            field.fail("KubeRay refuses this param; use the group's labels")
        elif name == "address":
            field.warn("ignored: workers join the head of this cluster")
        elif name not in ("block", "head"):
            set_param(role, name, field, role.env.expand(field.raw()))
    if "resources" in role.params:
        role.resources = role.params.pop("resources")
        del role.flags["resources"]
    _group_resources(role)
    role.labels = {name: field.text() for name, field in role.section["labels"].entries().items()}


def set_param(role: Role, name: str, at: Field, text: str) -> None:
    """`text` is pasted into a shell. If only a shell can tell its value, it stays text."""
    text = as_code(text)
    if text.lower() in ("true", "false"):
        is_on = text.lower() == "true"
        role.flags[name] = f"--{name}={text.lower()}" if name in _VALUED else f"--{name}" * is_on
        role.params[name] = text.lower() if name == "log-color" else is_on
        return
    role.flags[name] = f"--{name}={text}"
    role.params.pop(name, None)
    try:
        words = split_words([f"={text}"])
    except ConfigError:
        at.fail("is pasted into a shell, and has an open quote or a bare ; & | < > or #; quote it")
        return
    one = _ONE_VARIABLE.fullmatch(text)
    known = role.env.values.get(one[2] or one[3]) if one else None
    if known is not None and not is_late(known):
        role.params[name] = known if name.startswith("redis-") else _typed(known)
    elif any(word.expands for word in words):
        _require_variables(role, at, text)
        return
    elif len(words) == 1:
        role.params[name] = _typed(words[0].text[1:])
    if name == "resources" and not isinstance(role.params.get(name), dict):
        role.params.pop(name, None)
        at.fail(_RESOURCES_FORM)


def read_limits(role: Role) -> int:
    """Limit the container, and fill in the flags that are missing. Returns its memory in bytes."""
    resources = role.container["resources"]
    limits, requests = resources["limits"].entries(), resources["requests"].entries()
    for name, field in (*limits.items(), *requests.items()):
        if not (_RESOURCE.fullmatch(name) or _is_gpu(name)):
            field.fail("unknown resource; write cpu, memory, or a name such as nvidia.com/gpu")
    if cpus := limits["cpu"].quantity() if "cpu" in limits else 0:
        # Unlike --cpus, a quota may be more than the machine has, as it may in Kubernetes.
        role.option("--cpu-period", _PERIOD_US)
        role.option("--cpu-quota", max(1000, math.ceil(cpus * _PERIOD_US)))
    if cpus := cpus or (requests["cpu"].quantity() if "cpu" in requests else 0):
        role.default_flag("num-cpus", math.ceil(cpus))
    requested = requests["memory"].size() if "memory" in requests else 0
    if memory := limits["memory"].size() if "memory" in limits else 0:
        if memory < LEAST_MEMORY:
            limits["memory"].fail(f"{memory} bytes is too little; write a unit, as in 4Gi")
        else:
            role.option("--memory", memory)
        role.default_flag("memory", memory)
    for name, field in sorted(limits.items()):
        if name == "ephemeral-storage":
            field.reading.ignored[name] = None
        elif name not in ("cpu", "memory") and (count := math.ceil(field.quantity())):
            _device(role, name, field, count)
    for claims in (resources["claims"], role.pod.spec["resourceClaims"]):
        if claims:
            claims.warn("no device is passed to the container for this; add --device run options")
    return memory or requested


def _device(role: Role, name: str, field: Field, count: int) -> None:
    if _is_gpu(name):
        role.default_flag("num-gpus", count)
    if name in _ACCELERATORS:
        role.resources.setdefault(_ACCELERATORS[name], count)
    if name == "nvidia.com/gpu":
        role.option("--gpus", count)
        role.asks_for_gpus = True
    elif name == "amd.com/gpu":
        for device in AMD_DEVICES:
            role.option("--device", device)
    else:
        field.warn("no device is passed to the container for this; add --device run options")


def _is_gpu(name: str) -> bool:
    return name.lower().endswith("gpu") or name.startswith("nvidia.com/mig-")


def _group_resources(role: Role) -> None:
    section = role.section["resources"]
    params = role.section["rayStartParams"]
    if section and any(map(params.child, ("num-cpus", "num-gpus", "memory", "resources"))):
        section.fail("KubeRay refuses this beside params that set resources; keep one of them")
    for name, field in section.entries().items():
        amount = field.size() if name.lower() == "memory" else math.ceil(field.quantity())
        flags = {"cpu": "num-cpus", "memory": "memory"}
        if flag := "num-gpus" if _is_gpu(name) else flags.get(name.lower()):
            role.default_flag(flag, amount)
        else:
            role.resources[name] = amount


def _require_variables(role: Role, at: Field, text: str) -> None:
    """A flag whose variable nothing sets would be empty."""
    if "$(" in text or "`" in text:
        return
    for found in VARIABLE.finditer(text):
        name = found["braced"] or found["bare"] or "HOME"
        is_set = name in role.env.values or ALWAYS_SET.fullmatch(name)
        if not is_set and name not in at.reading.variables:
            at.reading.miss(at, f"the variable {name} has no value", "variables", name)


def _typed(text: str) -> Any:
    """A number or a mapping where that is what the text is, as a config would have it."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        is_number = type(value) in (int, float) and str(value) == text and abs(value) < 2**63
        if is_number or isinstance(value, dict):
            return value
    return text
