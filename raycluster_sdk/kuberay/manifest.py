"""A file's documents, and the ConfigMaps, Secrets and volumes that they or the caller supply."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raycluster_sdk.config import scalars
from raycluster_sdk.config.document import parse_all
from raycluster_sdk.config.findings import Finding, Invalid, KeyPath, closest
from raycluster_sdk.config.limits import MAX_BYTES, check_size
from raycluster_sdk.config.model import ProviderConfig
from raycluster_sdk.config.textfile import read_text
from raycluster_sdk.config.writing import plain
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.kuberay.fields import Field, Reading

_VERSIONS = ("ray.io/v1", "ray.io/v1alpha1")
_READ = ("RayCluster", "RayJob", "RayService", "ConfigMap", "Secret", "PersistentVolumeClaim")
_ARGUMENTS = {"ConfigMap": "volumes", "Secret": "secrets"}
# A local path, or the content of each key.
Supply = str | os.PathLike[str] | Mapping[str, str | bytes]


class Manifest:
    """One file with the arguments of its load."""

    def __init__(
        self, path: object, provider: object, volumes: object, secrets: object, variables: object
    ) -> None:
        if not isinstance(path, str | os.PathLike) or "\n" in os.fsdecode(path):
            raise ConfigError("expected the path of a manifest; write YAML text to a file first")
        self.file = os.fsdecode(path)
        self.provider = _provider(provider)
        self._given = {
            "volumes": _argument("volumes", volumes),
            "secrets": _argument("secrets", secrets),
        }
        # The names that were looked up in each.
        self._sought: dict[str, set[str]] = {argument: set() for argument in self._given}
        self.reading = Reading(_argument("variables", variables), [])
        self.namespace = Field(self.reading, None, 0)
        self._documents: list[Field] = []
        self._objects: dict[tuple[str, str], list[Field]] = {}
        self._named: set[str] = set()

    @property
    def on_one_engine(self) -> bool:
        """Whether nodes are containers on a network of their own, rather than on real hosts."""
        kind = self.provider.get("type")
        return kind == "docker" or (kind == "fake" and not self.provider.get("head_ip"))

    @contextlib.contextmanager
    def read(self) -> Iterator[None]:
        """Parse the file, and afterwards raise one error for all that the block has found."""
        reading = self.reading
        try:
            self._parse()
            yield
            reading.finish()
            reading.faults += [Finding((), text) for text, is_slip in self._unused() if is_slip]
        except Invalid as invalid:
            reading.faults += invalid.findings
        if reading.faults:
            faults = sorted(dict.fromkeys(reading.faults), key=lambda fault: fault.line or 0)
            raise ConfigError(fault.problem(self.file) for fault in faults)

    def notices(self) -> list[Problem]:
        """The same remark about several groups is made once."""
        first: dict[tuple[KeyPath, str], Finding] = {}
        for notice in sorted(self.reading.notices, key=lambda notice: notice.line or 0):
            first.setdefault((notice.path[-1:], notice.message), notice)
        found = [notice.problem(self.file) for notice in first.values()]
        found += [Problem(text, file=self.file) for text, _ in self._unused()]
        if names := ", ".join(self.reading.ignored):
            found.append(Problem(f"ignored, as only Kubernetes uses them: {names}", file=self.file))
        return found

    def _unused(self) -> Iterator[tuple[str, bool]]:
        """What to say of each supply that nothing asked for, and whether it is misspelt."""
        for argument, given in self._given.items():
            sought = self._sought[argument]
            for name in (each for each in given if each not in sought):
                said = f"{name!r} in {argument}= matches nothing that is loaded"
                # One that the file has is meant for another of its resources.
                is_known = any((kind, name) in self._objects for kind in _ARGUMENTS)
                if not is_known and (meant := closest(name, sought - given.keys())):
                    yield f"{said}; did you mean {meant!r}?", True
                else:
                    yield f"ignored: {said}", False

    def resources(self, kind: str) -> list[Field]:
        return [each for each in self._documents if each.value.get("kind") == kind]

    def choose(self, candidates: list[Field], name: str | None) -> tuple[Field, str]:
        """The resource to load, and its name. `name` picks among several, or renames one."""
        if len(candidates) == 1:
            (chosen,) = candidates
        else:
            names = [each.child("metadata").child("name").raw() for each in candidates]
            if names.count(name or "") != 1 or not name:
                listed = ", ".join(map(repr, names[:20]))
                kind = candidates[0].value["kind"]
                raise Invalid(
                    f"the file has several of kind {kind}; pass name= with one of {listed}"
                )
            chosen = candidates[names.index(name)]
        chosen["apiVersion"].required().choice(*_VERSIONS)
        chosen.accept("kind", "status")
        metadata = chosen["metadata"]
        metadata.accept("*")
        self.namespace = metadata["namespace"]
        written = metadata["name"] or metadata["generateName"] or metadata["name"]
        return chosen, name or written.required().text().rstrip("-")

    def names(self, variable: str) -> bool:
        """Whether some text in the file seems to use this variable."""
        return variable in self._named

    def supplied(self, kind: str, name: str) -> Supply | None:
        """What the caller gave for a ConfigMap or a Secret, through either argument."""
        order = ("secrets", "volumes") if kind == "Secret" else ("volumes", "secrets")
        for argument in order:
            self._sought[argument].add(name)
        return next((self._given[each][name] for each in order if name in self._given[each]), None)

    def volume(self, *names: str) -> Supply | None:
        """What the caller gave in `volumes` for the first of these names that it has."""
        self._sought["volumes"].update(names)
        given = self._given["volumes"]
        return next((given[name] for name in names if name in given), None)

    def misspelt(self, kind: str) -> Field | None:
        """The `kind` of a document that seems to be meant as one of this kind."""
        kinds = (each.child("kind") for each in self._documents)
        return next((each for each in kinds if closest(each.value, [kind])), None)

    def content(
        self, kind: str, name: Field, *, optional: bool, keys: list[str] | None = None
    ) -> dict[str, bytes]:
        """The keys of a ConfigMap or a Secret: these, or all. The caller's win over the file's."""
        wanted = name.required().text()
        given, known = self.supplied(kind, wanted), list[str]()
        if isinstance(given, Mapping):
            found = {k: v.encode() if isinstance(v, str) else v for k, v in given.items()}
        elif given is not None:
            found = _read_files(name, Path(os.path.expanduser(given)), keys)
        elif document := self._object(kind, wanted):
            found = _content(document, keys)
            known = [key for part in _parts(kind) for key in document[part].entries()]
        else:
            what = f"the {kind} {wanted!r} is not in the file"
            if not optional:
                self.reading.miss(name, what, _ARGUMENTS[kind], wanted, keys or ())
            return {}
        if not optional and (lacking := [key for key in keys or () if key not in found]):
            meant = closest(lacking[0], {*found, *known})
            what = f"the {kind} {wanted!r} lacks a key" + f" (did you mean {meant!r}?)" * bool(
                meant
            )
            self.reading.miss(name, what, _ARGUMENTS[kind], wanted, lacking)
        found = {key: data for key, data in found.items() if keys is None or key in keys}
        for data in found.values():
            self.reading.spend(data)
        return found

    def _object(self, kind: str, name: str) -> Field | None:
        """Namespaces only tell apart objects of one name."""
        found = self._objects.get((kind, name), [])
        ours = self.namespace.value
        near = [each for each in found if each.child("metadata").child("namespace").value == ours]
        return (near or found)[-1] if found else None

    def _parse(self) -> None:
        reading = self.reading
        parsed = parse_all(read_text(Path(self.file)), reading.faults, reading.notices)
        check_size([value for _, value in parsed])
        for number, (line, value) in enumerate(parsed):
            self._named.update(_variables_in(value))
            top = Field(reading, value, number, line=line)
            is_list = isinstance(value, dict) and value.get("kind") == "List"
            for each in top.child("items").items() if is_list else [top]:
                kind = each.child("kind").value
                if not isinstance(kind, str):
                    reading.strays.append(each)
                    continue
                self._documents.append(each)
                if kind in _ARGUMENTS:
                    name = each.child("metadata").child("name").raw()
                    self._objects.setdefault((kind, name), []).append(each)
                elif kind not in _READ:
                    reading.ignored[f"kind {kind[:80]}"] = None


def _variables_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from re.findall(r"""[$({"']((?:FQ_|KUBE)?RAY_\w+)""", value)
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _variables_in(part)


def _parts(kind: str) -> tuple[str, str]:
    """The keys under which an object holds Base64, and plain text."""
    return ("data", "stringData") if kind == "Secret" else ("binaryData", "data")


def _content(document: Field, keys: list[str] | None) -> dict[str, bytes]:
    document.accept("apiVersion", "kind", "metadata", "immutable", "type")
    encoded, readable = _parts(document.value["kind"])
    found = {}
    for key, field in document[encoded].entries().items():
        if keys is None or key in keys:
            try:
                found[key] = scalars.from_base64(field.text())
            except ValueError:
                found[key] = b""
                field.fail(f"is not Base64; plain text belongs under {readable}")
    for key, field in document[readable].entries().items():
        if keys is None or key in keys:
            # A script has variables of its own, whereas a value that is one is a placeholder.
            is_placeholder = re.fullmatch(r"\$\{\w+\}", str(field.value))
            found[key] = (field.data() if is_placeholder else field.raw()).encode()
    return found


def _read_files(at: Field, path: Path, keys: list[str] | None) -> dict[str, bytes]:
    """As `kubectl create configmap --from-file` does, with a key for each file."""
    found = {}
    try:
        for file in sorted(path.iterdir()) if not path.is_file() else [path]:
            if file.is_file() and (keys is None or file.name in keys):
                with file.open("rb") as stream:
                    found[file.name] = stream.read(MAX_BYTES + 1)
                at.reading.spend(found[file.name])
    except OSError as error:
        # The text may be a secret that was passed in the place of a path.
        at.fail(f"cannot read the path that was passed for it: {error.strerror}")
    return found


def _provider(given: object) -> dict[str, Any]:
    if given is None or isinstance(given, str):
        return {"type": given or "docker"}
    if not isinstance(given, Mapping | ProviderConfig):
        raise ConfigError(
            "provider takes a config's provider section, as a mapping or a ProviderConfig, not"
            f" {scalars.describe(given)}; a Provider object goes to Cluster() or run()"
        )
    try:
        check_size(given)
    except Invalid as invalid:
        raise ConfigError([invalid.findings[0].under("provider").problem()]) from None
    # A list of hosts may hold `Host` objects.
    return {k: plain(tuple(v) if isinstance(v, list) else v) for k, v in plain(given).items()}


def _argument(argument: str, given: object) -> dict[str, Any]:
    def read(value: object) -> object:
        if argument == "variables":
            is_number = isinstance(value, int | float)
            return str(value).lower() if is_number else scalars.text(value)
        if not isinstance(value, Mapping):
            if not scalars.text(value):
                raise Invalid("a path cannot be empty")
            return value
        return {
            scalars.text(key): data if isinstance(data, bytes) else scalars.text(data)
            for key, data in value.items()
        }

    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"{argument} must be a mapping, not {scalars.describe(given)}")
    checked, problems = {}, []
    for name, value in (given or {}).items():
        try:
            checked[scalars.text(name)] = read(value)
        except Invalid as invalid:
            problems.append(invalid.findings[0].under(str(name)).under(argument).problem())
    if problems:
        raise ConfigError(problems)
    return checked
