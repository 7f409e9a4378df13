"""Which `python_env` applies to a node, and the rules that one must keep."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from raycluster_sdk.config.findings import Finding
from raycluster_sdk.config.model import ClusterConfig, PythonEnv

SOURCES = ("packages", "requirements", "project")


def python_envs(config: ClusterConfig) -> dict[str | None, PythonEnv]:
    """The sections by worker group. The top-level one comes first, under None."""
    own = [(name, group.python_env) for name, group in config.worker_groups.items()]
    return {name: env for name, env in [(None, config.python_env), *own] if env}


def has_python_env(config: ClusterConfig, group: str | None) -> bool:
    """Whether the nodes of a group, or the head, run in an environment of ours."""
    return not python_envs(config).keys().isdisjoint((None, group))


def check_python_env(section: PythonEnv) -> Iterator[Finding]:
    first, *others = [key for key in SOURCES if getattr(section, key)] or [""]
    for key in others:
        yield Finding((key,), f"cannot be combined with {first}; keep one of them")
    if section.editable and not section.project:
        yield Finding(("editable",), "installs a project's own code, so it needs `project`")


def check_requirement(text: str) -> Iterator[str]:
    from packaging.requirements import InvalidRequirement, Requirement

    remedy = "To install your own code, put its wheel in a folder that --find-links names"
    if text.lstrip().startswith("-"):
        yield f"is a flag, not a package; flags go in uv_args. {remedy}"
        return
    try:
        url = Requirement(text).url
    except InvalidRequirement:
        url = "" if "/" in text or text.startswith(".") else None
        if url is None:
            yield "is not a requirement such as torch, numpy>=2 or name @ https://..."
    if "\n" in text or "\r" in text:
        yield "spans lines; give each package an item of its own"
    elif url is not None and not re.match(r"(?!(git\+)?file:)[a-z+]+://", url):
        yield f"is a path or a bare URL; write a URL as name @ https://... {remedy}"


def logins_in(texts: Iterable[str]) -> Iterator[str]:
    """The passwords and tokens in any URLs of these texts."""
    for text in texts:
        for login in re.findall(r"https?://([^/\s]+)@", text):
            user, _, password = login.partition(":")
            yield from (password or user, unquote(password or user))


def without_logins(text: str) -> str:
    """The text without the logins and the queries of its URLs, where secrets go."""
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^?#\s]*)(?:\?[^#\s]*)?", r"\1\2", text)
