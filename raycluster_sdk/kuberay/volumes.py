"""A container's volume mounts, as file mounts and run options."""

from __future__ import annotations

import base64
import csv
import io
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from raycluster_sdk.config.findings import closest
from raycluster_sdk.config.scalars import is_text
from raycluster_sdk.kuberay.environment import Pod, is_late, late, resource_field
from raycluster_sdk.kuberay.fields import Field
from raycluster_sdk.kuberay.role import Role

_VOLUME_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]+")
_MUST_EXIST = ("Directory", "File", "Socket", "CharDevice", "BlockDevice")
_HELD = ("configMap", "secret", "downwardAPI", "projected")
_KINDS = (*_HELD, "emptyDir", "hostPath", "persistentVolumeClaim")
_RAY_FOLDER = "/tmp/ray"


def read_mounts(role: Role, shm_bytes: int) -> None:
    """`shm_bytes` is the size of /dev/shm, unless a volume says otherwise; 0 leaves it open."""
    volumes = {each.child("name").text(): each for each in role.pod.spec["volumes"].items()}
    mounts: dict[str, _Mount] = {}
    for field in role.container["volumeMounts"].items():
        path = posixpath.normpath("/" + field["mountPath"].required().data().lstrip("/"))
        volume = volumes.get(field["name"].required().text())
        if volume is None:
            field["name"].fail("the pod has no volume of this name")
            field.accept("*")
        elif path == "/" or path in mounts:
            field["mountPath"].fail("must be a path below / that no other mount has")
            field.accept("*")
        else:
            mounts[path] = _Mount(role, field, volume, path, shm_bytes)
    if shm_bytes and "/dev/shm" not in mounts:
        role.option("--shm-size", shm_bytes)
    scratch: dict[str, list[str]] = {}
    # In one order, so that moving a mount in the list replaces no container.
    for path in sorted(mounts, key=lambda path: (path != "/dev/shm", path)):
        mounts[path].translate(scratch)
    if devices := role.container["volumeDevices"]:
        devices.fail("a block volume cannot be attached here; use a --device run option")


class _Mount:
    def __init__(self, role: Role, field: Field, volume: Field, path: str, shm_bytes: int) -> None:
        self.role, self.field, self.volume, self.path = role, field, volume, path
        self.manifest = role.pod.manifest
        self.shm_bytes = shm_bytes
        self.read_only = field["readOnly"].boolean()
        self.part = self._sub_path()

    def translate(self, scratch: dict[str, list[str]]) -> None:
        """`scratch` collects the parts of each emptyDir that are mounted."""
        volume = self.volume
        volume.accept("*")
        name = volume["name"].text()
        kind = next((key for key in volume.entries() if key != "name"), "emptyDir")
        source = volume[kind]
        if kind not in _KINDS and (meant := closest(kind, _KINDS)):
            source.fail(f"unknown key; did you mean {meant!r}?")
        elif kind in _HELD:
            self._files(kind, source)
        elif kind == "persistentVolumeClaim":
            self.read_only |= source["readOnly"].boolean()
            self._supplied(source["claimName"], "the claim {!r} needs a folder or a volume", name)
        elif self.manifest.volume(name) is not None or kind not in ("emptyDir", "hostPath"):
            what = "the volume {!r} needs a folder or a volume, as only Kubernetes can attach it"
            self._supplied(volume["name"], what, name)
        elif kind == "hostPath":
            folder = source["path"].required().data()
            if not folder.startswith("/"):
                source["path"].fail("must be an absolute path")
            self._bind(folder, must_exist=source["type"].text() in _MUST_EXIST)
        else:
            parts = scratch.setdefault(name, [])
            own = posixpath.join(self.part, "")
            if any(own.startswith(each) or each.startswith(own) for each in parts):
                self.field.fail("an emptyDir cannot be seen at two paths here; mount it once")
            parts.append(own)
            self._empty(source)

    def _sub_path(self) -> str:
        pod, expression = self.role.pod, self.field["subPathExpr"]
        part = self.field["subPath"].data()
        if expression:
            part = self.role.env.expand(expression.data(), for_command=False)
        if is_late(part):
            part = part.replace(late("HOSTNAME"), pod.group)
            if is_late(part) or (pod.share_machine and self.path != _RAY_FOLDER):
                expression.fail("differs from pod to pod, and a group's nodes get the same mounts")
            expression.warn("the group's name stands in for the pod's")
        if part.startswith("/") or ".." in part.split("/"):
            (expression or self.field["subPath"]).fail("must be a path inside the volume")
        return posixpath.normpath(part) if part.strip("./") else ""

    def _empty(self, source: Field) -> None:
        medium = source["medium"]
        in_memory = medium.text().startswith("HugePages") or bool(medium.choice("Memory"))
        if self.path == "/dev/shm":
            if size := source["sizeLimit"].size() or self.shm_bytes:
                self.role.option("--shm-size", size)
        elif in_memory:
            size = source["sizeLimit"].size()
            if ":" in self.path:
                self.field["mountPath"].fail("the engine takes no colon in the path of a tmpfs")
            self.role.option(
                "--tmpfs", f"{self.path}:exec,mode=1777" + f",size={size}" * bool(size)
            )
        else:
            source.ignore("sizeLimit")
            # Unlike an anonymous volume, this belongs to the container's user.
            self.role.file_mounts[self.path] = {"files": {}, "on_change": "sync"}

    def _supplied(self, at: Field, what: str, alias: str) -> None:
        name = at.required().text()
        given = self.manifest.volume(name, alias)
        if given is None:
            at.reading.miss(at, what.format(name), "volumes", name)
        elif isinstance(given, Mapping):
            at.fail(f"volumes[{name!r}] must be a path or the name of an engine's volume")
        elif isinstance(given, str) and _VOLUME_NAME.fullmatch(given):
            self._attach("volume", given, {"volume-subpath": self.part} if self.part else {})
        elif self.manifest.on_one_engine and not self.manifest.provider.get("host"):
            self._bind(os.path.abspath(os.path.expanduser(given)))
        else:
            # The engine's options start a relative path from the login's home.
            self._bind(posixpath.join(".", os.fspath(given).removeprefix("~/")))

    def _bind(self, folder: str, *, must_exist: bool = False) -> None:
        source = posixpath.join(folder, self.part) if self.part else folder
        if self.path == _RAY_FOLDER and "temp-dir" not in self.role.flags:
            self.field.warn(f"Ray's logs go here only with the start param temp-dir: {_RAY_FOLDER}")
        if (must_exist and not self.part) or ":" in source + self.path:
            self._attach("bind", source, {})
        else:
            self.role.option("-v", f"{source}:{self.path}" + ":ro" * self.read_only)

    def _attach(self, kind: str, source: str, more: Mapping[str, str]) -> None:
        fields = {"type": kind, "source": source, "target": self.path, **more}
        row = io.StringIO()
        pairs = [f"{key}={value}" for key, value in fields.items()]
        csv.writer(row, lineterminator="").writerow(pairs + ["readonly"] * self.read_only)
        self.role.option("--mount", row.getvalue())

    def _files(self, kind: str, source: Field) -> None:
        mode = source["defaultMode"].mode()
        files: dict[str, dict[str, Any]] = {}
        if kind != "projected":
            files = self._project(kind, source, mode, alone=True)
        sources = source["sources"].items() if kind == "projected" else []
        for each in sources:
            for key, inner in each.entries().items():
                if key in _HELD[:3]:
                    files |= self._project(key, inner, mode, alone=len(sources) == 1)
                else:
                    inner.fail("only Kubernetes can issue this; mount a Secret in its place")
        if self.part:
            inside = {
                posixpath.relpath("/" + name, "/" + self.part): file
                for name, file in files.items()
                if (name + "/").startswith(self.part + "/")
            }
            if files and not inside and "." not in files:
                self.field["subPath"].fail("the volume has no such file")
            files = inside or {name: file for name, file in files.items() if name == "."}
        self._place(files)

    def _place(self, files: Mapping[str, dict[str, Any]]) -> None:
        """Files of this machine are mounts of their own, so they are read when planning."""
        mounts, held = self.role.file_mounts, {k: v for k, v in files.items() if "text" in v}
        mounts[self.path] = {"files": held, "on_change": "sync"}
        for name in sorted(files.keys() - held.keys()):
            target = posixpath.normpath(posixpath.join(self.path, name))
            mounts[target] = {**files[name], "on_change": "sync"}

    def _project(
        self, key: str, source: Field, mode: str, *, alone: bool
    ) -> dict[str, dict[str, Any]]:
        """The files by their paths in the volume, each inline or with a local `source`.

        Unless the source is `alone` in the volume, the `subPath` may be in another.
        """
        items = {_inner_path(item["path"]): item for item in source["items"].items()}
        if key == "downwardAPI":
            return {
                path: {"text": _downward(self.role.pod, item, self.role.container)}
                | {"mode": item["mode"].mode(mode)}
                for path, item in items.items()
            }
        kind = "Secret" if key == "secret" else "ConfigMap"
        is_projected = source.parent is not self.volume
        name = source["secretName" if key == "secret" and not is_projected else "name"]
        keys = {path: item["key"].required().text() for path, item in items.items()}
        modes = {path: item["mode"].mode(mode) for path, item in items.items()}
        optional = source["optional"].boolean()
        given = self.manifest.supplied(kind, name.text())
        if given is not None and not isinstance(given, Mapping):
            local = os.path.abspath(os.path.expanduser(given))
            if kind == "Secret" and not os.path.exists(local):
                # It may be the secret itself, which planning would quote as a missing source.
                name.fail(
                    "what was passed for it is not a local path; pass {key: value} or a folder"
                )
            if self.part and not (alone or keys) and os.path.exists(local):
                # Each file keeps its name, so that only the right source supplies the part.
                keys = {each: each for each in _names_in(local, name)}
                return self._local(local, keys) if keys else {}
            return self._local(local, keys)
        wanted = list(keys.values()) or ([self.part] if self.part and alone else None)
        found = self.manifest.content(kind, name, optional=optional, keys=wanted)
        return {
            path: _inline(found[key]) | {"mode": modes.get(path, mode), "secret": kind == "Secret"}
            for path, key in (keys or {key: key for key in found}).items()
            if key in found
        }

    def _local(self, path: str, keys: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        keys = keys or ({self.part: self.part} if self.part else {})
        if os.path.isfile(path) and len(keys) <= 1:
            return {next(iter(keys), os.path.basename(path)): {"source": path}}
        whole = {".": {"source": path}}
        return {name: {"source": os.path.join(path, key)} for name, key in keys.items()} or whole


def _inner_path(field: Field) -> str:
    path = posixpath.normpath(field.required().data())
    if path.startswith("/") or path.split("/")[0] in (".", ".."):
        field.fail("must be a path inside the volume")
    return path


def _downward(pod: Pod, item: Field, container: Field) -> str:
    if selector := item["resourceFieldRef"]:
        return resource_field(selector, container)
    if is_late(text := pod.field(item["fieldRef"])):
        item["fieldRef"].fail("differs from pod to pod; read it from a variable instead")
    return text


def _inline(data: bytes) -> dict[str, Any]:
    if is_text(data):
        return {"text": data.decode()}
    return {"text": base64.b64encode(data).decode(), "base64": True}


def _names_in(path: str, at: Field) -> list[str]:
    try:
        return os.listdir(path) if os.path.isdir(path) else [os.path.basename(path)]
    except OSError as error:
        at.fail(f"cannot read the path that was passed for it: {error.strerror}")
        return []
