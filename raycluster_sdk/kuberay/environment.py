"""A container's variables, and Kubernetes' `$(NAME)` in its values and commands.

Some values, such as a pod's address, are known only on the node. Text holds each of those as a
shell variable's name between two NULs, which no manifest can contain.
"""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping

import attrs

from raycluster_sdk.config.scalars import is_text
from raycluster_sdk.kuberay.fields import VARIABLE, Field
from raycluster_sdk.kuberay.manifest import Manifest

_REFERENCE = re.compile(r"\$\$|\$\(([^()$]{1,256})\)")
SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Set by any shell, or by the library for every command.
ALWAYS_SET = re.compile(
    "HOME|HOSTNAME|PATH|PWD|UID|USER|KUBERAY_GEN_RAY_START_CMD"
    "|RAY_(ADDRESS|CLUSTER_NAME|HEAD_IP|NODE_IP|DASHBOARD_ADDRESS|JOB_SUBMISSION_ID)"
)


def late(variable: str) -> str:
    return f"\0{variable}\0"


def is_late(text: str) -> bool:
    return "\0" in text


def as_word(text: str) -> str:
    """One shell word that stands for the text."""
    parts = enumerate(text.split("\0"))
    return "".join(f'"${x}"' if n % 2 else x and shlex.quote(x) for n, x in parts) or "''"


def as_code(text: str) -> str:
    """For text that is shell code already."""
    return re.sub("\0(\\w+)\0", r"${\1}", text)


@attrs.frozen
class Pod:
    """What the pods of one template have in common."""

    manifest: Manifest
    cluster: str
    # The operator's name for it, which is `headgroup` for the head.
    group: str
    is_head: bool
    template: Field
    # Whether several of them may run on one machine.
    share_machine: bool = False

    @property
    def spec(self) -> Field:
        return self.template["spec"]

    @property
    def service(self) -> re.Pattern[str]:
        """Matches the name that the head has in Kubernetes' DNS."""
        return re.compile(rf"{re.escape(self.cluster)}-head-svc(?:\.[\w-]+)*")

    def field(self, selector: Field) -> str:
        """The value of a `fieldRef`."""
        selector.accept("apiVersion")
        path = selector["fieldPath"].required().text()
        if match := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
            operators = {
                "ray.io/cluster": self.cluster,
                "ray.io/group": self.group,
                "ray.io/node-type": "head" if self.is_head else "worker",
            }
            written = self.template["metadata"].child(match[1]).child(match[2])
            return operators.get(match[2]) or written.data()
        if path in ("metadata.name", "metadata.uid"):
            return f"{self.cluster}-{late('HOSTNAME')}"
        if path == "metadata.namespace":
            return self.manifest.namespace.text("default")
        if path == "spec.nodeName":
            return late("HOSTNAME")
        if path == "spec.serviceAccountName":
            return self.spec.child("serviceAccountName").text("default")
        if not re.fullmatch(r"status\.(pod|host)IPs?", path):
            selector["fieldPath"].fail("is not a field that a pod can read of itself")
        return late("RAY_NODE_IP")


def resource_field(selector: Field, container: Field) -> str:
    """The value of a `resourceFieldRef`."""
    selector.accept("containerName")
    side, _, name = selector["resource"].required().text().partition(".")
    resources = container.child("resources")
    amount = resources.child(side).child(name) or resources.child("limits").child(name)
    if not amount and side != "requests":
        selector["resource"].fail("the container has no such limit; set one")
    return str(math.ceil(amount.quantity() / (selector["divisor"].quantity() or 1)))


@attrs.define(repr=False)
class Environment:
    """Variables in the order in which they are defined."""

    pod: Pod
    values: dict[str, str] = attrs.Factory(dict)
    secret: set[str] = attrs.Factory(set)

    @classmethod
    def of(cls, pod: Pod, container: Field) -> Environment:
        env = cls(pod)
        for source in container["envFrom"].items():
            prefix = source["prefix"].text()
            for kind, key in (("ConfigMap", "configMapRef"), ("Secret", "secretRef")):
                if reference := source[key]:
                    optional = reference["optional"].boolean()
                    found = pod.manifest.content(kind, reference["name"], optional=optional)
                    for name, data in found.items():
                        env._set(prefix + name, _decode(reference, name, data), kind == "Secret")
        for entry in container["env"].items():
            name = entry["name"].required().text()
            if "=" in name:
                entry["name"].fail("a variable's name cannot hold =")
            env.define(name, entry, container)
        return env

    def define(self, name: str, entry: Field, container: Field) -> None:
        """Set a variable from the `value` or `valueFrom` of `entry`."""
        value, source = entry["value"], entry["valueFrom"]
        if not source:
            self._define_text(name, value)
        elif value:
            source.fail("cannot stand beside value; keep one")
        elif selector := source["fieldRef"]:
            self._set(name, self.pod.field(selector))
        elif selector := source["resourceFieldRef"]:
            self._set(name, resource_field(selector, container))
        elif selector := source["secretKeyRef"] or source["configMapKeyRef"]:
            kind = "Secret" if source["secretKeyRef"] else "ConfigMap"
            key, optional = selector["key"].required().text(), selector["optional"].boolean()
            self.take(name, kind, selector["name"], key, optional=optional)
        else:
            source.fail("expected secretKeyRef, configMapKeyRef, fieldRef or resourceFieldRef")

    def take(self, name: str, kind: str, of: Field, key: str, *, optional: bool = False) -> None:
        """Set a variable to one key of a ConfigMap or a Secret."""
        found = self.pod.manifest.content(kind, of, optional=optional, keys=[key])
        if key in found or not optional:
            self._set(name, _decode(of, key, found.get(key, b"")), kind == "Secret")

    def add_operators(self, port: str) -> None:
        """Add those of the operator's variables that the file uses and the library does not set."""
        pod = self.pod
        theirs = {
            "RAY_CLOUD_INSTANCE_ID": f"{pod.cluster}-{late('HOSTNAME')}",
            "RAY_NODE_TYPE_NAME": pod.group,
            "RAY_PORT": port,
            "FQ_RAY_IP": late("RAY_HEAD_IP"),
            "RAY_IP": late("RAY_HEAD_IP"),
        }
        if pod.manifest.names("RAY_CLUSTER_NAMESPACE"):
            theirs["RAY_CLUSTER_NAMESPACE"] = pod.manifest.namespace.text("default")
        for name, value in theirs.items():
            if pod.manifest.names(name):
                self.values.setdefault(name, value)

    def expand(self, text: str, *, for_command: bool = True) -> str:
        """Replace each `$(NAME)` that is defined. A command gets secrets by their names alone."""

        def replace(found: re.Match[str]) -> str:
            name = found[1]
            if name is None:
                return "$"
            if name not in self.values:
                is_ours = name.startswith(("RAY_", "KUBERAY_")) and ALWAYS_SET.fullmatch(name)
                return late(name) if for_command and is_ours else found[0]
            if for_command and name in self.secret:
                if SHELL_NAME.fullmatch(name):
                    return late(name)
                self.pod.spec["containers"].fail(
                    f"$({name}) would put a secret in a command; use a name that a shell can set"
                )
            self.pod.manifest.reading.spend(self.values[name])
            return self.values[name]

        return _REFERENCE.sub(replace, text)

    def words(self, container: Field) -> list[str]:
        """A container's `command` and `args`."""
        fields = [*container["command"].items(), *container["args"].items()]
        return [self.expand(self.code(field)) for field in fields]

    def code(self, field: Field) -> str:
        """Text for a shell, with a warning for what will not be there when it runs."""
        text = field.raw()
        braced = dict.fromkeys(found["braced"] for found in VARIABLE.finditer(text))
        words = re.findall(r"(?<![\w${])\w+", text)
        known = {*self.values, *words, *field.reading.variables}
        if unset := [x for x in braced if x and x not in known and not ALWAYS_SET.fullmatch(x)]:
            field.warn(
                f"{', '.join(unset[:10])} is left to the shell, and the manifest does not set it;"
                " pass variables= to fill it in"
            )
        if self.pod.service.search(text):
            field.warn("the head's Service has no name outside Kubernetes; write $FQ_RAY_IP")
        return text

    def known_now(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if not is_late(value)}

    def known_later(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if is_late(value)}

    def _define_text(self, name: str, field: Field) -> None:
        text = field.data()
        if self.pod.service.search(text):
            text = self.pod.service.sub(late("RAY_HEAD_IP"), text)
            field.warn("the head's address takes the place of its Service's name")
        value = self.expand(text, for_command=False)
        is_secret = not self.secret.isdisjoint(_REFERENCE.findall(text))
        self._set(name, self.expand(text) if is_late(value) else value, is_secret)

    def _set(self, name: str, value: str, is_secret: bool = False) -> None:
        self.values[name] = value
        (self.secret.add if is_secret else self.secret.discard)(name)


def exports(values: Mapping[str, str]) -> str:
    return "export " + " ".join(f"{name}={as_word(value)}" for name, value in values.items())


def _decode(at: Field, key: str, data: bytes) -> str:
    if is_text(data):
        return data.decode()
    at.fail(
        f"the value of {key!r} is not text, and so cannot be a variable."
        " In a Secret, data takes Base64 and stringData takes plain text"
    )
    return ""
