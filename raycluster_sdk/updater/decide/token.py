"""An older Ray takes no token, and would let anyone in without a word."""

from __future__ import annotations

from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.facts import takes_token
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.spec import Settings


def missing_token(head: Settings, ray: str | None) -> str:
    """Why a head with this version of Ray would lack the token that it is to have, if so."""
    if ray is None or takes_token(ray) or head.auth_mode == "disabled":
        return ""
    return (
        f"Ray {ray} has no token authentication, so anyone who reaches its ports could run code"
        " there. Install Ray 2.52 or later or, on a network that you trust, write `auth_mode:"
        " disabled`"
    )


def check_running_token(head: Settings, record: Record | None) -> None:
    """For a head that an apply leaves running."""
    if record and record.versions and (problem := missing_token(head, record.versions.ray)):
        raise ConfigError([Problem(f"{problem}, which restarts nothing", "auth_mode")])


def ignores_token(record: Record) -> bool:
    """Whether the node's Ray is the same with a token and without one."""
    return record.versions is not None and not takes_token(record.versions.ray)
