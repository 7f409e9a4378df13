"""The Serve config of a RayService, read and written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config import scalars
from raycluster_sdk.config.document import parse_all
from raycluster_sdk.config.findings import Finding, Invalid
from raycluster_sdk.config.limits import check_size
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.redaction import is_secret, redact, suggests_secret
from raycluster_sdk.config.serve import door_port, read_document
from raycluster_sdk.config.writing import plain
from raycluster_sdk.kuberay.fields import Field

_KUBERNETES_ONLY = """
    serveService excludeHeadPodFromServeSvc rayClusterDeletionDelaySeconds
    serviceUnhealthySecondThreshold deploymentUnhealthySecondThreshold
"""
_USERS = ("args", "user_config")


def read_serve(spec: Field) -> dict[str, Any] | None:
    """The `serve` section. Variables are replaced after parsing, as in the rest of the file."""
    spec.ignore(*_KUBERNETES_ONLY.split())
    if spec["serveConfig"]:
        spec["serveConfig"].fail("this older form is not read; write it as serveConfigV2")
        return None
    field = spec["serveConfigV2"].required()

    def filled(value: object, as_text: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: filled(x, as_text or key == "env_vars") for key, x in value.items()}
        if isinstance(value, list):
            return [filled(each) for each in value]
        if value is None or not isinstance(text := scalars.untyped(value), str):
            return scalars.text(value) if as_text and value is not None else value
        given = attrs.evolve(field, value=text).raw()
        return int(given) if given != text and given.isdecimal() and not as_text else given

    try:
        faults: list[Finding] = []
        documents = [x for _, x in parse_all(scalars.text(field.value or ""), faults, [])]
        if faults:
            raise Invalid(faults)
        check_size(documents)
        if len(documents) != 1 or not isinstance(documents[0], dict):
            raise Invalid("expected Serve's config, with `applications`")
        return {"config": filled(documents[0])}
    except Invalid as invalid:
        field.fail(invalid.findings[0].message)
        return None


class ServeExport:
    """Serve's config without its secrets.

    Attributes:
        variables: Secret `env_vars`, which the pods are to give their replicas instead.
        left: The secrets that have no such way.
    """

    def __init__(self, config: ClusterConfig) -> None:
        document = plain(read_document(config))
        self.port: int = door_port(config, document)
        self.variables: dict[str, str] = {}
        self.left: list[str] = []
        groups = (name for group in config.worker_groups.values() for name in group.env)
        self._taken = {*config.env, *config.head.env, *groups}
        self.document = self._public(document, "serve.config", is_users=False)
        # The door is what listened there, and a Service has to reach Serve at the pod's address.
        http = {**(document.get("http_options") or {}), "host": "0.0.0.0", "port": self.port}
        self.document["http_options"] = http

    def _public(self, value: Any, path: str, *, is_users: bool) -> Any:
        if isinstance(value, list):
            found = (
                self._public(x, f"{path}[{i}]", is_users=is_users) for i, x in enumerate(value)
            )
            return [x for i, x in enumerate(found) if not self._leaves(x, f"{path}[{i}]")]
        if not isinstance(value, Mapping):
            return value
        kept = {}
        for key, each in value.items():
            place, is_text = f"{path}.{key}", isinstance(each, str)
            if path.endswith(".env_vars") and is_text and is_secret(key, each):
                if key in self._taken or self.variables.setdefault(key, each) != each:
                    self.left.append(f"{place}, a secret whose name has another value too")
            elif not self._leaves(each, place, is_named=is_users and suggests_secret(key)):
                kept[key] = self._public(each, place, is_users=is_users or key in _USERS)
        return kept

    def _leaves(self, value: object, path: str, *, is_named: bool = False) -> bool:
        leaves = isinstance(value, str) and (is_named or redact(value, ()) != value)
        self.left += [f"{path}, which holds a secret as text"] * leaves
        return leaves
