"""From a ClusterConfig back to plain values and YAML."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from raycluster_sdk.config.launcher import places_of
from raycluster_sdk.config.model import ClusterConfig, FileMount, ProviderConfig, RayConfig
from raycluster_sdk.config.scalars import is_template
from raycluster_sdk.config.structure import default_of, keys_of
from raycluster_sdk.config.textfile import UNDECODED
from raycluster_sdk.config.variables import Verbatim
from raycluster_sdk.errors import ConfigError, Problem


def to_dict(config: ClusterConfig) -> dict[str, Any]:
    message = "a callback cannot be written out; remove it first, and set it again after loading"
    secrets = ("ssh_passphrase", "ssh_password")
    if callbacks := [key for key in secrets if callable(getattr(config.auth, key))]:
        raise ConfigError(Problem(message, f"auth.{key}") for key in callbacks)
    written = dict(plain(config))
    if any(places_of("cluster_name", written)):
        # Without its own, a variable or a label of that name would be taken for a slip.
        written.setdefault("cluster_name", config.cluster_name)
    return written


def plain(value: Any) -> Any:
    """Dicts, lists and scalars that load as `value`, without the keys that are at their default."""
    kind: type = type(value)
    if isinstance(value, FileMount) and value.on_change is None and value.files is None:
        return value.source
    if isinstance(value, Verbatim):
        return {"text": str.__str__(value)}
    if attrs.has(kind):
        fields = attrs.fields_dict(kind)
        written: dict[str, Any] = {"type": value.type} if isinstance(value, ProviderConfig) else {}
        for key in keys_of(kind):
            if (item := getattr(value, key)) != default_of(fields[key]):
                written[key] = plain(item)
        if isinstance(value, ClusterConfig) and is_template(value.cluster_name):
            written["cluster_name"] = {"text": value.cluster_name}
        if isinstance(value, RayConfig) and value.port_range:
            # Left out, it would be read as auto.
            written["dashboard_port"] = value.dashboard_port
        return written
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def to_yaml(config: ClusterConfig, path: str | os.PathLike[str] | None) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_text(self, text: str) -> yaml.ScalarNode:
            # Only double quotes keep every odd line break and control character.
            odd = UNDECODED in text or not text.replace("\n", "").isprintable()
            style = '"' if odd else "|" if "\n" in text else None
            return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    Dumper.add_representer(str, Dumper.represent_text)
    text = yaml.dump(
        to_dict(config), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=2**30
    ).replace(UNDECODED, r"\uFFFD")
    if path is not None:
        try:
            _replace(Path(os.path.realpath(os.path.expanduser(path))), text)
        except OSError as error:
            problem = Problem(f"cannot write the file: {error.strerror}", file=os.fspath(path))
            raise ConfigError([problem]) from None
    return text


def _replace(path: Path, text: str) -> None:
    """Write all or nothing. A new file is private, since a config may hold secrets."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".config-")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
