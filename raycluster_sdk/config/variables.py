"""The values of `env`: text, or a reference to a variable of the caller's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from raycluster_sdk.config.findings import Finding, KeyPath
from raycluster_sdk.config.model import ClusterConfig, EnvValue, FromEnv
from raycluster_sdk.config.redaction import suggests_secret
from raycluster_sdk.config.scalars import is_placeholder, is_sample

_BRACED = re.compile(r"\$\{(?:env:|oc\.env:)?([A-Za-z_]\w*)(?::?[-?=][^}]*)?\}")
_BARE = re.compile(r"\$([A-Z][A-Z0-9_]+)")
_OF_A_TEMPLATE = re.compile(r"\$?\{\{ ?[\w.]+ ?\}\}")
_AS_TEXT = 'If this very text is meant, write {text: "..."}'


class Verbatim(str):
    """Text that looks like a slip, and that its author has said is meant."""

    __slots__ = ()


def verbatim(env: Mapping[str, EnvValue]) -> dict[str, EnvValue]:
    """For variables that come from elsewhere, and are to be taken as they are."""
    return {name: Verbatim(x) if _slip(name, x) else x for name, x in env.items()}


def slips(env: Mapping[str, EnvValue]) -> Iterator[Finding]:
    """The values whose author seems to expect that something is substituted."""
    for name, value in env.items():
        if not isinstance(value, Verbatim) and (message := _slip(name, value)):
            yield Finding((name,), f"{message}. {_AS_TEXT}")


def _slip(name: str, value: object) -> str | None:
    if not isinstance(value, str):
        return None
    braced = _BRACED.fullmatch(value.strip())
    if (
        braced
        or value == f"${name}"
        or (suggests_secret(name) and (_BARE.fullmatch(value) or _OF_A_TEMPLATE.fullmatch(value)))
        or (name == "RAY_AUTH_TOKEN" and (is_sample(value) or _is_stand_in(value)))
    ):
        source = braced[1] if braced else "NAME"
        return f"nothing is substituted; for the caller's variable, write {{from_env: {source}}}"
    if {f"${name}", f"${{{name}}}"} & {*value.split(":")}:
        return "nothing is substituted; to extend the node's own value, export it in activate"
    return None


def _is_stand_in(value: str) -> bool:
    return value[:1] in "$<{%" and value[-1:] in ")>}s" and is_placeholder(value)


def env_of(config: ClusterConfig, group: str | None) -> dict[str, EnvValue]:
    """As it is written for a worker of `group` or, given None, for the head."""
    own = config.head if group is None else config.worker_groups.get(group)
    return {**config.env, **(own.env if own else {})}


def values_of(env: Mapping[str, EnvValue]) -> dict[str, str]:
    """Each variable's text, without those whose source the caller lacks."""
    found = {name: _value(value) for name, value in env.items()}
    return {name: text for name, text in found.items() if text is not None}


def lacking(config: ClusterConfig, group: str | None) -> dict[str, Finding]:
    """The variables of a node whose source the caller lacks, each with what to say about it."""
    section: KeyPath = ("head",) if group is None else ("worker_groups", group)
    return {
        name: Finding(
            (*(() if config.env.get(name) is value else section), "env", name),
            f"this change needs the caller's variable {value.from_env}, which is not set, or is"
            " not UTF-8; set it, and call again",
        )
        for name, value in env_of(config, group).items()
        if isinstance(value, FromEnv) and _value(value) is None
    }


def _value(value: EnvValue) -> str | None:
    if isinstance(value, str):
        return str.__str__(value)
    text = os.environ.get(value.from_env)
    return None if text is None or re.search("[\ud800-\udfff]", text) else text
