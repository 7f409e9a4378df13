"""Reading what a `python_env` asks for: its list, its requirements file or its locked project."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import attrs
from packaging.requirements import InvalidRequirement, Requirement

from raycluster_sdk.config.python_env import check_requirement
from raycluster_sdk.config.textfile import NOT_UTF_8, UNDECODED, decode
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.python_env import Sources, package_name

# The flags that take an address, with the variable that uv reads in the place of each.
_ADDRESSES = {
    "--index": "UV_INDEX",
    "--extra-index-url": "UV_EXTRA_INDEX_URL",
    "--default-index": "UV_DEFAULT_INDEX",
    "--index-url": "UV_INDEX_URL",
    "-i": "UV_INDEX_URL",
    "--find-links": "UV_FIND_LINKS",
    "-f": "UV_FIND_LINKS",
}
_SEPARATORS = {"UV_INDEX": " ", "UV_EXTRA_INDEX_URL": " ", "UV_FIND_LINKS": ","}
# The flags that choose among a project's dependencies.
_CHOICES = ("--extra", "--group", "--package", "--no-extra", "--no-group")
_CHOICES_OF_ALL = ("--all-extras", "--all-groups", "--all-packages")
# Lines of a requirements file that `uv pip compile` does not take as flags.
_PIP_ONLY = ("--require-hashes", "--prefer-binary")
_INCLUDE = re.compile(r"(-r|-c|--requirement\b|--constraint\b)[ =]*(.+)")
_HASH = re.compile(r"\s+--hash[= ](\S+)")
_MOST_INCLUDES = 20


@attrs.define
class Wanted:
    """What a list, a file or a project asks for.

    Attributes:
        requirements: One requirement each, without its hashes.
        constraints: Bounds for packages that may or may not be needed.
        hashes: The hashes that a package's files may have, by its name.
        flags: Flags for uv that the files bring.
    """

    requirements: list[str] = attrs.field(factory=list)
    constraints: list[str] = attrs.field(factory=list)
    hashes: dict[str, list[str]] = attrs.field(factory=dict)
    flags: list[str] = attrs.field(factory=list)

    def read(
        self, path: Path, env: Mapping[str, str], *, bounds: bool = False, depth: int = 0
    ) -> None:
        """Add a requirements file and those that it includes. `${NAME}` comes from `env`."""
        if depth > _MOST_INCLUDES:
            raise ConfigError(f"{path} includes itself")
        for number, written in _lines(_text(path)):
            line = re.sub(r"\$\{(\w+)}", lambda found: env.get(found[1], found[0]), written)
            if include := _INCLUDE.fullmatch(line):
                if "://" in include[2]:
                    raise ConfigError(f"{path}, line {number}: only files can be included, no URL")
                as_bounds = bounds or include[1] in ("-c", "--constraint")
                self.read(path.parent / include[2], env, bounds=as_bounds, depth=depth + 1)
            elif line.startswith("-") and not line.startswith(("-e", "--editable")):
                flags = re.split(r"\s+(?=-)", re.sub("[\"']", "", line))
                words = [flag for flag in flags if flag not in _PIP_ONLY]
                self.flags += _with_folders_from(path.parent, words)
            else:
                self.add(line, f"{path}, line {number}", bounds=bounds)

    def add(self, line: str, place: str, *, bounds: bool = False) -> None:
        """Add a requirement that may be followed by hashes. `place` is for errors."""
        requirement = re.sub(r"^(-e|--editable)[ =]*", "", _HASH.sub("", line))
        for problem in check_requirement(requirement):
            raise ConfigError(f"{place}: the requirement {problem}")
        (self.constraints if bounds else self.requirements).append(requirement)
        self.hashes.setdefault(package_name(requirement), []).extend(_HASH.findall(line))


@attrs.frozen
class Project:
    """A project's `pyproject.toml` and `uv.lock`, parsed."""

    folder: Path
    settings: Mapping[str, Any]
    lock: Mapping[str, Any]
    python: str | None

    @classmethod
    def read(cls, path: Path) -> Project:
        folder = path.parent if path.name == "pyproject.toml" else path
        settings = _toml(folder / "pyproject.toml")
        if not (folder / "uv.lock").exists():
            raise ConfigError(f"{folder} has no uv.lock; run `uv lock` there")
        version_file = folder / ".python-version"
        written = _text(version_file) if version_file.exists() else ""
        python = re.search(r"(?m)^\s*(?:cpython[@-])?(3\.\d+(?:\.\d+)?)\b", written)
        project = cls(folder, settings, _toml(folder / "uv.lock"), python[1] if python else None)
        project._check_lock()
        return project

    @property
    def flags(self) -> list[str]:
        """The flags that lead uv to where the locked packages are."""
        own = self.settings.get("tool", {}).get("uv", {})
        flags = ["--no-index"] if own.get("no-index") else []
        for key in ("find-links", "index-url", "extra-index-url"):
            given = own.get(key, [])
            for address in given if isinstance(given, list) else [given]:
                flags += [f"--{key}", str(address)]
        for index in own.get("index", ()):
            url = index.get("url", "")
            named = f"{index['name']}={url}" if "name" in index else url
            if index.get("format") == "flat":
                flags += ["--find-links", url]
            elif "://" in url:
                flags += ["--default-index" if index.get("default") else "--index", named]
        registries = (each.get("source", {}).get("registry") for each in self._packages)
        for folder in dict.fromkeys(each for each in registries if each and "://" not in each):
            flags += ["--find-links", folder]
        return _with_folders_from(self.folder, flags)

    @property
    def _packages(self) -> list[Mapping[str, Any]]:
        return list(self.lock.get("package", ()))

    def _check_lock(self) -> None:
        """`uv lock --check` would need the indexes, and the settings that made the lock."""
        for text in self.settings.get("project", {}).get("dependencies", ()):
            try:
                wanted = Requirement(text)
            except InvalidRequirement:
                continue  # uv reports it.
            name = package_name(text)
            locked = [each.get("version") for each in self._packages if each.get("name") == name]
            fits = (x is None or wanted.specifier.contains(x, prereleases=True) for x in locked)
            if not wanted.marker and not any(fits):
                raise ConfigError(
                    f"uv.lock lacks {name}{wanted.specifier}, which pyproject.toml asks for; run"
                    f" `uv lock` in {self.folder}"
                )


def read_export(text: str, python: str, architecture: str) -> Wanted:
    """The lines of `uv export` that apply to Linux nodes with this Python and these processors."""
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
    wanted = Wanted()
    for _, line in _lines(text):
        pin, _, marker = _HASH.sub("", line).partition(" ; ")
        applies = Requirement(f"any ; {marker}").marker if marker else None
        if applies is None or applies.evaluate(node):
            hashes = "".join(f" --hash={each}" for each in _HASH.findall(line))
            wanted.add(pin + hashes, f"uv.lock, at {without_logins(pin)}")
    return wanted


def split_flags(flags: Iterable[str], base: Path) -> tuple[Sources, list[str]]:
    """The sources that uv's flags name, and the flags that choose a project's dependencies."""
    args, choices, folders = list[str](), list[str](), list[str]()
    addresses: dict[str, list[str]] = {}
    words = iter(_with_folders_from(base, flags))
    for word in words:
        if word in _CHOICES_OF_ALL:
            choices.append(word)
        elif word in _CHOICES or word in _ADDRESSES:
            if (value := next(words, None)) is None:
                raise ConfigError(f"uv's flag {word} needs a value")
            if word in _CHOICES:
                choices += [word, value]
            elif _ADDRESSES[word] == "UV_FIND_LINKS" and "://" not in value:
                folders.append(value)
            else:
                addresses.setdefault(_ADDRESSES[word], []).append(value)
        elif word == "--offline":
            # As a variable, it also keeps uv from trying to download a Python.
            addresses["UV_OFFLINE"] = ["1"]
        elif word != "--no-index" or word not in args:
            # uv refuses it twice, and both a file and uv_args may have it.
            args.append(word)
    variables = {
        name: _SEPARATORS[name].join(values) if name in _SEPARATORS else values[-1]
        for name, values in addresses.items()
    }
    sources = Sources(args=tuple(args), variables=variables, folders=tuple(dict.fromkeys(folders)))
    return sources, choices


def without_logins(text: str) -> str:
    """The text without the logins and the queries of its URLs, where secrets go."""
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^?#\s]*)(?:\?[^#\s]*)?", r"\1\2", text)


def with_logins(pin: str, requirements: Iterable[str]) -> str:
    """Give a pinned URL the login and the query that its requirement has now."""
    name, _, url = pin.partition(" @ ")
    for text in requirements if url else ():
        if package_name(text) == name and (written := Requirement(text).url):
            own = urlsplit(written)
            return f"{name} @ {urlsplit(url)._replace(netloc=own.netloc, query=own.query).geturl()}"
    return pin


def _with_folders_from(base: Path, flags: Iterable[str]) -> list[str]:
    """One word for each flag and each value, with the folders of `--find-links` made absolute."""
    words: list[str] = []
    for flag in flags:
        joined = re.fullmatch(r"(--?[\w-]+)(?:=| +)(.*)", flag, re.DOTALL)
        for word in joined.groups() if joined else [flag]:
            if words[-1:] in (["-f"], ["--find-links"]):
                word = url2pathname(urlsplit(word).path) if word.startswith("file:") else word
                if "://" not in word:
                    word = os.path.abspath(base / os.path.expanduser(word))
            words.append(word)
    return words


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines of a requirements file with their numbers, joined and without comments."""
    begun = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        begun += line.removesuffix("\\")
        if not line.endswith("\\"):
            if begun.strip():
                yield number, begun.strip()
            begun = ""


def _text(path: Path) -> str:
    try:
        # PowerShell writes `pip freeze > requirements.txt` as UTF-16.
        text = decode(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    for number, line in enumerate(text.splitlines(), 1):
        if UNDECODED in line.partition("#")[0]:
            raise ConfigError([Problem(NOT_UTF_8, file=str(path), line=number)])
    return text


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
