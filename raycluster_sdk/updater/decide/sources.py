"""Planning for an attached caller, who may lack what the config names on another machine."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.snapshot import Snapshot


def needs_no_build(spec: NodeSpec, state: NodeState, steps: Iterable[Step]) -> bool:
    """Whether the node goes on with the environment that it has, as it cannot be built here."""
    wanted, record = spec.settings.python_env, state.record
    if not (wanted and wanted.lacking and record) or Step.START in record.pending:
        return False
    is_there = state.has_python_env or bool(state.container and not state.container.running)
    same = f"python {wanted.pins.python}" == record.shown("python_env")
    return is_there and same and {Step.CONTAINER, Step.ACQUIRE}.isdisjoint(steps)


def require_sources(snapshot: Snapshot, actions: Iterable[Action]) -> None:
    """Raise `ConfigError` if one of the actions would send what the caller lacks."""
    if not (sources := snapshot.layout.files.lacking):
        return
    needy: dict[str, str] = {}
    for action in actions:
        state = snapshot.states.get(action.node, NodeState())
        for key in _needed(action, snapshot.specs[action.node], state):
            needy.setdefault(key, action.node)
    if needy:
        raise ConfigError(
            Problem(
                f"{node} needs {sources[key]}, which this caller lacks. Nothing was changed. Call"
                " from a copy of it, or write its path on this machine into the config",
                key,
            )
            for key, node in needy.items()
        )


def source_notes(snapshot: Snapshot) -> list[str]:
    lacking = snapshot.layout.files.lacking
    return [f"{key} stays as it is, since this caller lacks {x}" for key, x in lacking.items()]


def _needed(action: Action, spec: NodeSpec, state: NodeState) -> Iterator[str]:
    settings, steps, record = spec.settings, set(action.steps), state.record
    if settings.python_env and settings.python_env.lacking and steps & {Step.BUILD, Step.TRIAL}:
        yield settings.python_env.lacking
    if not steps & {Step.FILES, Step.TRIAL}:
        return
    anew = bool(steps & {Step.CONTAINER, Step.ACQUIRE, Step.TRIAL})
    sent = [_path(x, state) for x, mount in settings.file_mounts.items() if not mount.tree.lacking]
    for target, mount in settings.file_mounts.items():
        if not mount.tree.lacking:
            continue
        if state.mounts is None:
            is_whole = record is not None and Step.FILES not in record.pending
        else:
            is_whole = target in state.mounts and bool(state.mounts[target].digest)
        # Which of two nested mounts supplies a file cannot be told from one of them.
        path = _path(target, state)
        nested = any(path.is_relative_to(x) or x.is_relative_to(path) for x in sent)
        if anew or nested or not (is_whole and record and target in record.mounts):
            yield mount.tree.lacking


def _path(target: str, state: NodeState) -> PurePosixPath:
    relative = f".{target[1:]}" if target.startswith("~") else target
    return PurePosixPath(posixpath.normpath(posixpath.join(state.home or "/~", relative)))
