"""What one pod template becomes."""

from __future__ import annotations

import shlex
from typing import Any

import attrs

from raycluster_sdk.kuberay.environment import Environment, Pod
from raycluster_sdk.kuberay.fields import Field


@attrs.define(repr=False)
class Role:
    """The settings of the head or of one group, filled in by the parts of the translation."""

    pod: Pod
    # The head's or the group's own section, and the container that Ray runs in.
    section: Field
    container: Field
    env: Environment
    image: str = ""
    pull_policy: str = ""
    run_options: list[str] = attrs.Factory(list)
    file_mounts: dict[str, Any] = attrs.Factory(dict)
    # The flags of `ray start`, as shell text and, where no shell is needed, as values.
    flags: dict[str, str] = attrs.Factory(dict)
    params: dict[str, Any] = attrs.Factory(dict)
    resources: dict[str, Any] = attrs.Factory(dict)
    labels: dict[str, str] = attrs.Factory(dict)
    setup_commands: list[str] = attrs.Factory(list)
    start_commands: list[str] = attrs.Factory(list)
    hooks: dict[str, list[str]] = attrs.Factory(dict)
    asks_for_gpus: bool = False

    def option(self, flag: str, value: object = None) -> None:
        self.run_options.append(flag if value is None else f"{flag} {shlex.quote(str(value))}")

    def default_flag(self, name: str, value: int) -> None:
        if name not in self.flags:
            self.flags[name], self.params[name] = f"--{name}={value}", value
