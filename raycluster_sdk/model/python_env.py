"""A Python environment: the versions that it was resolved to, and what it takes to build it."""

from __future__ import annotations

import re
from collections.abc import Mapping

import attrs

from raycluster_sdk.model.names import digest


@attrs.frozen(kw_only=True)
class Pins:
    """What a `python_env` was resolved to. The roster keeps it, so it holds no secret.

    Attributes:
        group: The worker group whose `python_env` it is; None for the top-level one.
        request: A digest of what the config asked for.
        python: Python's version, perhaps without its patch level.
        packages: Every package, as `name==version` or `name @ url`.
    """

    group: str | None
    request: str
    python: str
    packages: tuple[str, ...]

    @property
    def name(self) -> str:
        """Equal for environments with the same content."""
        return digest([self.python, self.packages], 12)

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
    """

    args: tuple[str, ...] = ()
    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    folders: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Environment:
    """What a node builds. `requirements` are the pins with their hashes and logins."""

    pins: Pins
    requirements: str = attrs.field(repr=False)
    sources: Sources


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
