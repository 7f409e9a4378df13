"""Reading what a `python_env` asks for: its list, its requirements file and its flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import attrs
from packaging.requirements import Requirement

from raycluster_sdk.config.python_env import check_requirement, logins_in
from raycluster_sdk.config.textfile import NOT_UTF_8, UNDECODED, decode
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.python_env import FILE_FLAGS, Sources, package_name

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
# The flags that choose among a project's dependencies, with a value and without one.
_CHOICES = re.compile(r"--((no-)?extra|(no-|only-)?group|package|no-install-package)")
_PLAIN_CHOICES = re.compile(
    r"--(all-(extras|groups|packages)|(no-|only-)?dev|no-default-groups"
    r"|no-install-(project|workspace|local))"
)
# Lines of a requirements file that `uv pip compile` does not take as flags.
_PIP_ONLY = ("--require-hashes", "--prefer-binary")
_INCLUDE = re.compile(r"(-r|-c|--requirement\b|--constraint\b)[ =]*(.+)")
HASH = re.compile(r"\s+--hash[= ](\S+)")
_MOST_INCLUDES = 20


@attrs.define
class Wanted:
    """What a list or a file asks for.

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
        for number, written in lines_of(read_text(path)):
            line = re.sub(r"\$\{(\w+)}", lambda found: env.get(found[1], found[0]), written)
            if include := _INCLUDE.fullmatch(line):
                if "://" in include[2]:
                    raise ConfigError(f"{path}, line {number}: only files can be included, no URL")
                as_bounds = bounds or include[1] in ("-c", "--constraint")
                self.read(path.parent / include[2], env, bounds=as_bounds, depth=depth + 1)
            elif line.startswith("-") and not line.startswith(("-e", "--editable")):
                flags = re.split(r"\s+(?=-)", re.sub("[\"']", "", line))
                words = [flag for flag in flags if flag not in _PIP_ONLY]
                self.flags += _with_folders_from([path.parent], words)
            else:
                self.add(line, f"{path}, line {number}", bounds=bounds)

    def add(self, line: str, place: str, *, bounds: bool = False) -> None:
        """Add a requirement that may be followed by hashes. `place` is for errors."""
        requirement = re.sub(r"^(-e|--editable)[ =]*", "", HASH.sub("", line))
        for problem in check_requirement(requirement):
            raise ConfigError(f"{place}: the requirement {problem}")
        (self.constraints if bounds else self.requirements).append(requirement)
        self.hashes.setdefault(package_name(requirement), []).extend(HASH.findall(line))


def split_flags(flags: Iterable[str], bases: Sequence[Path]) -> tuple[Sources, list[str]]:
    """The sources that uv's flags name, and the flags that choose a project's dependencies."""
    args, choices, folders = list[str](), list[str](), list[str]()
    files: dict[str, str] = {}
    addresses: dict[str, list[str]] = {}
    words = iter(_with_folders_from(bases, flags))
    for word in words:
        if _PLAIN_CHOICES.fullmatch(word):
            choices.append(word)
        elif _CHOICES.fullmatch(word) or word in _ADDRESSES or FILE_FLAGS.fullmatch(word):
            if (value := next(words, None)) is None:
                raise ConfigError(f"uv's flag {word} needs a value")
            if _CHOICES.fullmatch(word):
                choices += [word, value]
            elif word not in _ADDRESSES:
                if any(logins_in([value])):
                    raise ConfigError(f"{word} would put a login on uv's command line; name a file")
                args += [word, value]
                files |= {} if "://" in value else {value: read_text(Path(value))}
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
    sources = Sources(
        args=tuple(args), variables=variables, folders=tuple(dict.fromkeys(folders)), files=files
    )
    return sources, choices


def with_logins(pin: str, requirements: Iterable[str]) -> str:
    """Give a pinned URL the login and the query that its requirement has now."""
    name, _, url = pin.partition(" @ ")
    for text in requirements if url else ():
        if package_name(text) == name and (written := Requirement(text).url):
            own = urlsplit(written)
            return f"{name} @ {urlsplit(url)._replace(netloc=own.netloc, query=own.query).geturl()}"
    return pin


def _with_folders_from(bases: Sequence[Path], flags: Iterable[str]) -> list[str]:
    """One word for each flag and each value, with the paths among them made absolute."""
    words: list[str] = []
    for flag in flags:
        joined = re.fullmatch(r"(--?[\w-]+)(?:=| +)(.*)", flag, re.DOTALL)
        for word in joined.groups() if joined else [flag]:
            if words and (words[-1] in ("-f", "--find-links") or FILE_FLAGS.fullmatch(words[-1])):
                word = url2pathname(urlsplit(word).path) if word.startswith("file:") else word
                if "://" not in word:
                    paths = [os.path.abspath(base / os.path.expanduser(word)) for base in bases]
                    word = next(filter(os.path.exists, paths), paths[-1])
            words.append(word)
    return words


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """The lines of a requirements file with their numbers, joined and without comments."""
    begun = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        begun += line.removesuffix("\\")
        if not line.endswith("\\"):
            if begun.strip():
                yield number, begun.strip()
            begun = ""


def read_text(path: Path) -> str:
    try:
        # PowerShell writes `pip freeze > requirements.txt` as UTF-16.
        text = decode(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    for number, line in enumerate(text.splitlines(), 1):
        if UNDECODED in line.partition("#")[0]:
            raise ConfigError([Problem(NOT_UTF_8, file=str(path), line=number)])
    return text
