"""What a node could never be started with, because Linux limits a process's arguments."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raycluster_sdk.config.findings import Finding, KeyPath
from raycluster_sdk.config.limits import MAX_ARGUMENT, MAX_ENVIRONMENT, MAX_JOINED
from raycluster_sdk.config.model import ClusterConfig

_USE_A_FILE = "put bulky data in a mounted file"
# Each variable also costs a pointer, an equals sign and a NUL.
_PER_VARIABLE = 10


def long_variables(env: Mapping[str, object]) -> Iterator[Finding]:
    for name, value in env.items():
        if (size := _bytes(f"{name}={value}")) >= MAX_ARGUMENT:
            yield Finding(
                (name,),
                f"takes {size:,} bytes with its name, and Linux starts no process with a variable"
                f" of {MAX_ARGUMENT // 1024} KiB or more; {_USE_A_FILE}",
            )


def large_environment(
    env: Mapping[str, str], base: Mapping[str, object] | None = None
) -> Iterator[str]:
    size = sum(_variable(*entry) for entry in {**(base or {}), **env}.items())
    if size > MAX_ENVIRONMENT:
        yield _too_large("a process's variables", size, MAX_ENVIRONMENT)


def long_as_json(value: Mapping[str, Any]) -> Iterator[str]:
    """For resources, labels and a job's variables, which Ray gets as one argument."""
    if (size := len(json.dumps(value, separators=(",", ":")))) > MAX_JOINED:
        yield _too_large("these travel as one argument, and", size, MAX_JOINED)


def long_word(text: str) -> Iterator[str]:
    if len(text) >= MAX_ARGUMENT // 4 and any(
        _bytes(word) >= MAX_ARGUMENT for word in re.split(r"\s", text)
    ):
        yield f"holds a word of {MAX_ARGUMENT // 1024} KiB or more; {_USE_A_FILE}"


def oversized_nodes(config: ClusterConfig) -> Iterator[Finding]:
    """The totals of a node, whose group's entries go on top of those that all nodes share."""
    groups = {name: group for name, group in config.worker_groups.items() if group}
    flags = "the flags of `ray start`"
    yield from _totals(
        (("env",), config.env),
        {("head", "env"): config.head.env}
        | {("worker_groups", name, "env"): group.env for name, group in groups.items()},
        _variable,
        "a node's variables",
        MAX_ENVIRONMENT,
    )
    # The generated command is also one variable, $RAY_START_COMMAND.
    head = ("ray", "head_start_params"), config.ray.head_start_params
    yield from _totals(head, {}, _flag, flags, MAX_JOINED)
    yield from _totals(
        (("ray", "worker_start_params"), config.ray.worker_start_params),
        {("worker_groups", name, "start_params"): g.start_params for name, g in groups.items()},
        _flag,
        flags,
        MAX_JOINED,
    )


def _totals(
    shared: tuple[KeyPath, Mapping[str, Any]],
    on_top: Mapping[KeyPath, Mapping[str, Any]],
    size_of: Callable[[str, Any], int],
    what: str,
    limit: int,
) -> Iterator[Finding]:
    sizes = {name: size_of(name, value) for name, value in shared[1].items()}
    if (base := sum(sizes.values())) > limit:
        yield Finding(shared[0], _too_large(what, base, limit))
        return
    for path, own in on_top.items():
        size = base + sum(size_of(name, value) - sizes.get(name, 0) for name, value in own.items())
        if size > limit:
            yield Finding(path, _too_large(f"with the shared ones, {what}", size, limit))


def _too_large(what: str, size: int, limit: int) -> str:
    return f"{what} take {size:,} bytes, above the limit of {limit // 1024:,} KiB; {_USE_A_FILE}"


def _variable(name: str, value: object) -> int:
    return _bytes(name) + _bytes(value if isinstance(value, str) else "") + _PER_VARIABLE


def _flag(name: str, value: object) -> int:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return _bytes(shlex.quote(f"--{name}={text}")) + 1


def _bytes(text: str) -> int:
    return len(text.encode())
