"""Reading a locked uv project: what `uv sync` would install, and the local files that it takes."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import posixpath
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import attrs
from packaging.markers import Marker

from raycluster_sdk.config.python_env import without_logins
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.python_env import Editable, Project, Sources, package_name
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.node import uv
from raycluster_sdk.runners.process import capture
from raycluster_sdk.updater.observe.requirements import HASH, lines_of, read_text

_FOLDER_KINDS = ("editable", "directory", "virtual")
# Settings and flags that can make other files of the same locked sources.
_OF_BUILDING = re.compile(r"build|binary|config-setting|^-C$")
_FROM_GIT = re.compile("scm|vcs|dynamic-versioning")
_EDITABLE_METADATA = ("name", "version", "scripts", "gui-scripts", "entry-points")


@attrs.frozen
class Locked:
    """One package of `uv export`.

    Attributes:
        pin: As `Pins` lists it.
        marker: The systems that get it; None for all.
        origin: What tells its files from others under the same pin.
        folder: Its source folder as the lock writes it, if it is built from one.
        editable: Whether uv links to that folder by default.
        files: Its wheels and archives on this machine, as the lock leads to them.
    """

    pin: str
    marker: Marker | None
    origin: object
    folder: str | None = None
    editable: bool = False
    files: tuple[str, ...] = ()

    def applies(self, python: str, architecture: str) -> bool:
        node = {
            "sys_platform": "linux",
            "platform_system": "Linux",
            "os_name": "posix",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "platform_machine": architecture,
            "python_version": ".".join(python.split(".")[:2]),
            "python_full_version": python if python.count(".") == 2 else f"{python}.99",
        }
        return self.marker is None or self.marker.evaluate(node)


@attrs.frozen
class Workspace:
    """A project's files. Paths in them start at `root`, where the lock is.

    Attributes:
        root: The workspace's top folder.
        folder: The project's own, which is another for a member.
        lock: The parsed `uv.lock`.
        texts: All that uv reads of the project, by path.
        python: The version in `.python-version`, if there is one.
    """

    root: Path
    folder: Path
    lock: Mapping[str, Any]
    texts: Mapping[str, str] = attrs.field(repr=False)
    python: str | None

    @classmethod
    async def find(cls, path: Path) -> Workspace:
        folder = Path(os.path.realpath(path.parent if path.name == "pyproject.toml" else path))
        await asyncio.to_thread(read_text, folder / "pyproject.toml")
        return await asyncio.to_thread(cls._read, await uv.workspace_root(folder), folder)

    @classmethod
    def _read(cls, root: Path, folder: Path) -> Workspace:
        if not (root / "uv.lock").exists():
            raise ConfigError(f"{root} has no uv.lock; run `uv lock` there")
        texts = {"uv.lock": read_text(root / "uv.lock")}
        lock = _toml(texts["uv.lock"], root / "uv.lock")
        sources = [each.get("source", {}) for each in lock.get("package", ())]
        folders = [each[kind] for each in sources for kind in _FOLDER_KINDS if kind in each]
        folders += [".", _relative(folder, root)]
        for name in ("uv.toml", *(posixpath.join(each, "pyproject.toml") for each in folders)):
            if (root / name).is_file():
                texts[posixpath.normpath(name)] = read_text(root / name)
        files = (each / ".python-version" for each in (folder, root))
        written = next((read_text(each) for each in files if each.exists()), "")
        python = re.search(r"(?m)^\s*(?:cpython[@-])?(3\.\d+(?:\.\d+)?)\b", written)
        return cls(root, folder, lock, texts, python[1] if python else None)

    async def check_lock(self, sources: Sources, *, our_python: bool) -> None:
        """The flags that made the lock are not known, so its own indexes are taken as given."""
        registries = dict.fromkeys(each["source"].get("registry") for each in self._packages)
        remote = [each for each in registries if each and _local(each) is None]
        # In UV_INDEX, a flat one would be asked as an ordinary index, and have nothing.
        flat = {each.rstrip("/") for each in self._flat_indexes()}
        remote = [each for each in remote if each.rstrip("/") not in flat]
        local = [str(self.root / path) for each in registries if each and (path := _local(each))]
        indexes = " ".join([*sources.variables.get("UV_INDEX", "").split(), *remote])
        given = attrs.evolve(
            sources,
            variables={**sources.variables, **({"UV_INDEX": indexes} if indexes else {})},
            folders=tuple(filter(os.path.isdir, (*sources.folders, *local))),
        )
        await uv.check_lock(self.folder, given, our_python=our_python)

    def _flat_indexes(self) -> list[str]:
        """The pages of links that the project's own settings name, without their logins."""
        urls: list[str] = []
        for name in self.texts.keys() - {"uv.lock"}:
            # Of malformed settings, uv says what is wrong.
            with contextlib.suppress(ConfigError, AttributeError, KeyError, TypeError):
                found = _toml(self.texts[name], self.root / name)
                settings = found if name == "uv.toml" else found["tool"]["uv"]
                urls += settings.get("find-links", ())
                urls += [x["url"] for x in settings.get("index", ()) if x.get("format") == "flat"]
        return [re.sub(r"(?<=://)[^/]*@", "", str(each)) for each in urls]

    async def export(self, choices: Sequence[str], sources: Sources) -> list[Locked]:
        """What these flags choose of the lock, for any system."""
        exported = await uv.export(self.folder, choices, sources)
        return [self._locked(line) for _, line in lines_of(exported)]

    def building(self, args: Sequence[str]) -> object:
        """The settings and the flags that bear on how packages are built."""
        settings = {key: value for key, value in self._settings() if _OF_BUILDING.search(key)}
        flags = [
            [flag, "" if value.startswith("-") else value]
            for flag, value in itertools.pairwise([*args, ""])
            if flag.startswith("-") and _OF_BUILDING.search(flag)
        ]
        return [repr(sorted(settings.items())), flags]

    def packaging(self, folder: str) -> object:
        """What an editable package has to be installed anew for, unlike for its code."""
        settings = self._parsed(posixpath.join(folder, "pyproject.toml"))
        own, system = settings.get("project", {}), settings.get("build-system", {})
        backend = system.get("build-backend", "setuptools").replace("_", "-")
        tools = {key: each for key, each in settings.get("tool", {}).items() if key in backend}
        if "uv" in tools:
            tools["uv"] = tools["uv"].get("build-backend")
        scripts = (self.root / folder / name for name in ("setup.py", "setup.cfg"))
        parts = [system, tools, [own.get(key) for key in _EDITABLE_METADATA]]
        return [repr(parts), [read_text(each) for each in scripts if each.exists()]]

    async def with_versions(self, folders: Iterable[str]) -> Workspace:
        """Nodes get no history, so a version from git goes into PKG-INFO, as in an sdist."""
        texts = dict(self.texts)
        for folder in folders:
            settings = self._parsed(posixpath.join(folder, "pyproject.toml"))
            own, file = settings.get("project", {}), posixpath.normpath(f"{folder}/PKG-INFO")
            from_git = _FROM_GIT.search(
                repr([settings.get("build-system"), settings.get("tool", {}).get("pdm")])
            )
            if from_git and "version" in own.get("dynamic", ()) and not (self.root / file).exists():
                version = await _version_in_git(self.root / folder)
                texts[file] = f"Metadata-Version: 2.1\nName: {own['name']}\nVersion: {version}\n"
        return attrs.evolve(self, texts=texts)

    def for_nodes(
        self,
        packages: Sequence[Locked],
        args: Sequence[str],
        trees: Mapping[str, Tree],
        targets: Mapping[str, str],
    ) -> Project:
        """`trees` and the `targets` of editable ones go by the folder as the lock writes it."""
        indexes = list(dict.fromkeys(self._local_indexes()))
        files = {file for each in packages for file in each.files}
        # Building from source takes packages that the lock does not name.
        builds = bool(trees) or self._has_sources_only()
        if builds := builds or not all(each.endswith(".whl") for each in files):
            for index in indexes:
                found = (*(self.root / index).glob("*"), *(self.root / index).glob("*/*"))
                files |= {
                    posixpath.join(index, _relative(each, self.root / index))
                    for each in found
                    if each.name.endswith((".whl", ".tar.gz", ".zip", ".html"))
                }
        paths = [*self.texts, *indexes, *files, *trees]
        climbs = max(posixpath.normpath(each).split("/").count("..") for each in paths)

        def place(path: str) -> str:
            """The root lies so deep that no relative path leaves the copy."""
            above = Project.ABSOLUTE if os.path.isabs(path) else "/".join("_" * (climbs + 1))
            return posixpath.normpath(f"{above}/{path}")

        return Project(
            source=self.folder,
            folder=place(_relative(self.folder, self.root)),
            args=tuple(args),
            builds=builds,
            texts={place(path): text for path, text in self.texts.items()},
            absolute=tuple(sorted(filter(os.path.isabs, {*paths, *self._source_folders()}))),
            indexes=tuple(map(place, indexes)),
            files={place(path): Path(os.path.normpath(self.root / path)) for path in sorted(files)},
            trees={place(path): tree for path, tree in trees.items()},
            editables=tuple(Editable(place(path), target) for path, target in targets.items()),
        )

    @property
    def _packages(self) -> list[Mapping[str, Any]]:
        return [each for each in self.lock.get("package", ()) if "source" in each]

    def _source_folders(self) -> Iterator[str]:
        sources = (each["source"] for each in self._packages)
        return (each[kind] for each in sources for kind in _FOLDER_KINDS if kind in each)

    def _has_sources_only(self) -> bool:
        return any(not x.get("wheels") for x in self._packages if not _folder_of(x["source"]))

    def _locked(self, line: str) -> Locked:
        hashes = sorted(HASH.findall(line))
        pin, _, condition = HASH.sub("", line).partition(" ; ")
        marker = Marker(condition) if condition else None
        name, exact, version = pin.partition("==")
        if exact and " @ " not in pin and "/" not in pin:
            entries = [
                x for x in self._packages if (x["name"], x.get("version")) == (name, version)
            ]
            indexes = [without_logins(each["source"].get("registry", "")) for each in entries]
            files = tuple(file for each in entries for file in _files_of(each))
            return Locked(pin, marker, hashes or indexes, files=files)
        path = _local(pin.removeprefix("-e ").rpartition(" @ ")[2])
        for entry in self._packages if path else ():
            source = entry["source"]
            written = source.get("path") or _folder_of(source)
            if written and os.path.normpath(self.root / written) == self._full(path or ""):
                pin = f"{entry['name']} @ {written}"
                if "path" in source:
                    return Locked(pin, marker, hashes, files=(written,))
                return Locked(pin, marker, None, written, "editable" in source)
        return Locked(without_logins(pin), marker, hashes)

    def _full(self, path: str) -> str:
        return os.path.normpath(self.root / path)

    def _parsed(self, name: str) -> dict[str, Any]:
        return _toml(self.texts.get(posixpath.normpath(name), ""), self.root / name)

    def _settings(self) -> Iterator[tuple[str, Any]]:
        yield from self._parsed("pyproject.toml").get("tool", {}).get("uv", {}).items()
        yield from self._parsed("uv.toml").items()

    def _local_indexes(self) -> Iterator[str]:
        """The folders of packages that the settings or the lock name."""
        addresses = [each["source"].get("registry") for each in self._packages]
        for key, value in self._settings():
            if key in ("index", "index-url", "extra-index-url", "find-links"):
                for each in value if isinstance(value, list) else [value]:
                    addresses.append(each.get("url") if isinstance(each, dict) else each)
        for path in filter(None, (_local(str(each)) for each in addresses if each)):
            yield posixpath.normpath(path)


def outermost(packages: Sequence[Locked]) -> dict[str, str]:
    """The source folders that lie in no other one, each with its package's name."""
    names = {each.folder: package_name(each.pin) for each in packages if each.folder}

    def lies_in(inner: str, outer: str) -> bool:
        alike = inner != outer and os.path.isabs(inner) == os.path.isabs(outer)
        below = inner.removeprefix("" if outer == "." else f"{outer}/")
        return alike and (outer == "." or below != inner) and not below.startswith("..")

    return {x: name for x, name in names.items() if not any(lies_in(x, each) for each in names)}


async def _version_in_git(folder: Path) -> str:
    """The last tag's, and after that one with the commit in it."""
    try:
        said = (await capture(["git", "describe", "--tags", "--long"], cwd=folder)).stdout
    except OSError:
        said = b""
    found = re.search(
        r"(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?).*-(\d+)-(g\w+)$", said.decode(errors="replace")
    )
    if found is None:
        return "0+untagged"
    return found[1] if found[2] == "0" else f"{found[1]}.post{found[2]}+{found[3]}"


def _folder_of(source: Mapping[str, str]) -> str | None:
    return next((source[kind] for kind in _FOLDER_KINDS if kind in source), None)


def _files_of(entry: Mapping[str, Any]) -> Iterator[str]:
    index = _local(entry["source"].get("registry", "")) or ""
    for file in (*entry.get("wheels", ()), entry.get("sdist", {})):
        if path := file.get("path") or _local(file.get("url", "")):
            yield posixpath.normpath(posixpath.join(index, path))


def _local(address: str) -> str | None:
    """The path that an address stands for; None if it is on a server."""
    if address.startswith("file:"):
        return Path(url2pathname(urlsplit(address).path)).as_posix()
    return None if "://" in address else address


def _relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path, start)).as_posix()


def _toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
