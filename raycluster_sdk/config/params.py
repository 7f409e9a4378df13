"""The start params that hold a mapping."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from raycluster_sdk.errors import ConfigError


def take_mapping(params: dict[str, Any], name: str) -> Mapping[str, Any]:
    """Remove a param that is a mapping, or the text that Ray's flag takes for one."""
    value = params.pop(name, {})
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if value.lstrip().startswith("{"):
                value = json.loads(value)
            elif name == "labels":
                value = dict(pair.split("=", 1) for pair in value.split(",") if pair)
    if isinstance(value, Mapping) and (
        name == "labels" or all(isinstance(amount, int | float) for amount in value.values())
    ):
        return value
    raise ConfigError(f"the start param {name} must be a mapping that Ray accepts, not {value!r}")
