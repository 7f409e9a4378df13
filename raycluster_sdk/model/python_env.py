"""A Python environment: the versions that it was resolved to, and what it takes to build it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import attrs

from raycluster_sdk.model.names import digest
from raycluster_sdk.model.tree import Tree

# uv's flags that name a file. The first kind only steers resolving.
RESOLVING_FILE_FLAGS = re.compile(r"-c|--(constraint|override|exclude)s?")
FILE_FLAGS = re.compile(
    rf"{RESOLVING_FILE_FLAGS.pattern}|-b|--build-constraints?|--config-file|--cert"
)


@attrs.frozen(kw_only=True)
class Pins:
    """What a `python_env` was resolved to. The roster keeps it, so it holds no secret.

    Attributes:
        group: The worker group whose `python_env` it is; None for the top-level one.
        request: A digest of what the config asked for.
        python: Python's version, perhaps without its patch level.
        packages: Every package, as `name==version` or `name @ url`.
        architecture: The processors that they are for. Releases before 0.2.0 left it empty, and
            gave all nodes the same pins.
        files: For a project, a digest of the files that are installed and of how they are built.
            It is empty in pins from before 0.2.0, which leave out the default groups.
    """

    group: str | None
    request: str
    python: str
    packages: tuple[str, ...]
    architecture: str = ""
    files: str = ""

    @property
    def name(self) -> str:
        """Equal for environments with the same content."""
        return digest([self.python, self.packages, *filter(None, [self.files])], 12)

    @property
    def by_name(self) -> dict[str, str]:
        return {package_name(pin): pin for pin in self.packages}

    @property
    def ray(self) -> str | None:
        """Ray's version; None if it comes from a URL."""
        return self.by_name.get("ray", "").partition("==")[2] or None


@attrs.frozen(kw_only=True)
class Sources:
    """Where uv gets packages, and how.

    Attributes:
        args: Flags for uv. No address is among them, since one may hold a login.
        variables: uv's variables, in place of the flags that take an address.
        folders: The `--find-links` that are folders on the calling machine.
        files: The content of each file that `args` name, by its path on the calling machine.
    """

    args: tuple[str, ...] = ()
    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    folders: tuple[str, ...] = ()
    files: Mapping[str, str] = attrs.field(factory=dict, repr=False)


@attrs.frozen
class Editable:
    """Code that runs from the mount at `target`, to which its `place` in the project leads."""

    place: str
    target: str


@attrs.frozen(kw_only=True)
class Project:
    """A copy of a locked project with all that `uv sync` reads. Each part goes by its place in it.

    Attributes:
        source: The project's folder on the calling machine.
        folder: Where uv runs.
        args: The flags that choose what it installs.
        builds: Whether it may build a package from source.
        texts: The lock and the settings.
        absolute: The absolute paths in those, whose places are below `ABSOLUTE`.
        indexes: The local folders of packages.
        files: The local wheels and archives.
        trees: The source of local packages.
        editables: Those of the trees that are also mounts.
    """

    ABSOLUTE: ClassVar[str] = "absolute"

    source: Path
    folder: str
    args: tuple[str, ...]
    builds: bool
    texts: Mapping[str, str] = attrs.field(repr=False)
    absolute: tuple[str, ...]
    indexes: tuple[str, ...]
    files: Mapping[str, Path]
    trees: Mapping[str, Tree]
    editables: tuple[Editable, ...]


@attrs.frozen(kw_only=True)
class Environment:
    """What a node builds.

    Attributes:
        pins: Its packages.
        sources: Where uv gets them.
        requirements: The pins with their hashes and logins, unless it is a project's.
        project: The project that uv installs.
        variants: The same section for each kind of processor that it has been worked out for.
        lacking: Its key in the config, if this caller lacks what it is built from.
        editable: In that case, the code that stays as the nodes have it, by its path there.
    """

    pins: Pins
    sources: Sources
    requirements: str = attrs.field(default="", repr=False)
    project: Project | None = None
    variants: Mapping[str, Environment] = attrs.field(factory=dict, repr=False)
    lacking: str = ""
    editable: Mapping[str, Tree] = attrs.field(factory=dict, repr=False)

    def on(self, architecture: str) -> Environment:
        """The variant for a node's processors, or else this one."""
        return attrs.evolve(self.variants.get(architecture, self), variants=self.variants)

    @property
    def mounts(self) -> dict[str, Tree]:
        """The editable code, by its path on the nodes."""
        if self.project is None:
            return dict(self.editable)
        return {each.target: self.project.trees[each.place] for each in self.project.editables}


@attrs.frozen(kw_only=True)
class Unresolved:
    """Requirements that are to be pinned.

    Attributes:
        requirements: One requirement each.
        constraints: Bounds for packages that may or may not be needed.
        preferred: Pins to stay with wherever they still fit.
        python: The version of Python on the nodes.
        architecture: That of the nodes' processors, such as `x86_64`.
        glibc: The minor version of the oldest C library among them; 0 if not known.
        sources: Where the packages are.
    """

    requirements: tuple[str, ...] = attrs.field(repr=False)
    constraints: tuple[str, ...] = attrs.field(repr=False)
    preferred: tuple[str, ...]
    python: str
    architecture: str
    glibc: int
    sources: Sources


def package_name(requirement: str) -> str:
    """The normalized name at the start of a requirement."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement, maxsplit=1)[0]).lower()


def is_within(version: str, wanted: str) -> bool:
    """Whether a Python version, such as 3.12.4, is a `wanted` one, such as 3.12."""
    return f"{version}.".startswith(f"{wanted}.")
