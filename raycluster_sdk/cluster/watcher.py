"""Looking for drift, and mending it with ordinary plans."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import attrs

from raycluster_sdk.cluster.polling import Duty, Loop, check_interval
from raycluster_sdk.concurrency import compute
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ApplyError,
    ClusterBusyError,
    ConfigError,
    RayClusterError,
    StalePlanError,
    some,
)
from raycluster_sdk.handover.calls import needs_tending
from raycluster_sdk.model.plan import Action, Plan
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Mend
from raycluster_sdk.updater.decide.mending import Triage, triage
from raycluster_sdk.updater.decide.resolve import LocalFiles
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.staleness import with_basis
from raycluster_sdk.updater.observe.local_files import (
    mount_source,
    read_what_is_there,
    with_serve_document,
    with_stand_ins,
)
from raycluster_sdk.updater.observe.source_code import scan_source
from raycluster_sdk.updater.planner import make_diff


@contextlib.asynccontextmanager
async def watching(loop: Loop, interval: float) -> AsyncIterator[None]:
    check_interval(interval)
    await loop.handle.layout()
    files, _ = await read_what_is_there(loop.handle.config, loop.handle.session.scanner)
    async with loop.running(Watcher(loop, interval, files)):
        yield


class Watcher(Duty):
    activity = "watching"
    seeks_drift = True

    def __init__(self, loop: Loop, interval: float, files: LocalFiles) -> None:
        super().__init__(loop, interval)
        # The nodes whose latest mending had files to send, and failed.
        self._failed_copies: set[str] = set()
        # What was last read without a fault, and for which config.
        self._last_read: tuple[ClusterConfig, LocalFiles] | None = None
        # Digests that our sources have had since the nodes last matched them.
        self._ours = _digests(files)
        # The nodes and the sources as they were when there last was nothing to do.
        self._calm: tuple[Snapshot, frozenset[str]] | None = None
        # The folders of editable code, which are mounts too.
        self._editables: set[Path] = set()
        self._handover_due = False

    def reset(self) -> None:
        self._calm = None

    async def act(self, snapshot: Snapshot) -> None:
        session, config = self.handle.session, snapshot.layout.config
        # A caller that waits for the handover is quicker, so it gets one round to go on by itself.
        was_due, self._handover_due = (
            self._handover_due,
            await needs_tending(session.provider, snapshot),
        )
        if snapshot.handover:
            # The live head's answer says nothing about the other side.
            self.loop.look_again()
        if was_due and self._handover_due and not self.loop.is_overtaken(config):
            async with self.changing:
                await self.handle.tend_handover()
            return
        files, problems = await read_what_is_there(config, session.scanner)
        if problems:
            self.loop.notice(f"watching goes on without a source: {ConfigError(problems)}")
            files = with_stand_ins(files, snapshot)
        # Taken, so that a folder that has left the project fails one round at most.
        folders, self._editables = self._editables, set()
        code = [await scan_source(each, config, session.scanner) for each in folders]
        self._editables = folders
        sources = _digests(files) | {tree.digest for tree in code}
        self._ours |= sources
        if self._calm and self._calm[0] is snapshot and self._calm[1] == sources:
            return
        wanted = await self._wanted(snapshot, files)
        found = await self._triage(wanted)
        if self.loop.is_overtaken(config):
            return
        self._report(found)
        self._calm = None if found.intent else (snapshot, sources)
        recorded = (state.record for state in snapshot.states.values() if state.record)
        still_there = {digest for record in recorded for digest in record.mounts.values()}
        self._ours = sources | _digests(wanted.layout.files) | (self._ours & still_there)
        if found.intent is not None:
            self.loop.look_again()
            await self._mend(found.intent)

    async def _wanted(self, snapshot: Snapshot, files: LocalFiles) -> Snapshot:
        """Add Serve's file and the Python environments; if need be, as they last were."""
        config = snapshot.layout.config
        try:
            whole = await with_serve_document(files, config)
            snapshot = await compute(len(snapshot.specs), snapshot.with_files, whole)
            snapshot = await self.handle.session.pin_python_envs(snapshot)
        except ConfigError as error:
            if self._last_read is None or self._last_read[0] is not config:
                raise
            self.loop.notice(f"watching goes on with what it last read: {error}")
            files = attrs.evolve(self._last_read[1], trees=files.trees, token=files.token)
            return await compute(len(snapshot.specs), snapshot.with_files, files)
        self._last_read = config, snapshot.layout.files
        self._editables = {tree.source for tree in _code(snapshot.layout.files)}
        self._ours |= _digests(snapshot.layout.files)
        return snapshot

    async def _triage(self, snapshot: Snapshot) -> Triage:
        def decide() -> Triage:
            others = set(self._with_others_files(snapshot))
            return triage(snapshot, others, self._failed_copies, self._is_paused)

        return await compute(len(snapshot.specs), decide)

    def _is_paused(self, action: Action) -> bool:
        return self.loop.backoff.holds(_pause_of(action))

    def _with_others_files(self, snapshot: Snapshot) -> Iterable[str]:
        for name, state in snapshot.states.items():
            record, spec = state.record, snapshot.specs[name]
            if record is None or name in snapshot.cordoned or not snapshot.layout.allows(name):
                continue
            there = {record.mounts[x] for x in spec.settings.file_mounts if x in record.mounts}
            if not there <= self._ours and record.mount_source != mount_source(spec):
                yield name

    def _report(self, found: Triage) -> None:
        nodes: dict[str, list[str]] = {}
        for name, why in sorted(found.waiting.items()):
            nodes.setdefault(why, []).append(name)
        for why, names in nodes.items():
            each = " For each:" if len(names) > 1 else " The reason:"
            self.loop.notice(
                f"watching leaves {some(names)} alone and waits.{each} {why}", names[0]
            )

    async def _mend(self, first: Mend) -> None:
        """Plan as `up` would. If anything moves before the lock is taken, the plan is stale."""
        handle = self.handle
        operation = handle.operation()
        snapshot = await self.loop.with_ray(await operation.look(first))
        intent = (await self._triage(snapshot)).intent
        if intent is None or intent.images != first.images:
            return
        diff = await make_diff(handle.provider, snapshot, intent)
        if diff.plan:
            plan = await asyncio.to_thread(with_basis, diff)
            await self._apply(operation.config, plan, intent)

    async def _apply(self, config: ClusterConfig, plan: Plan, intent: Mend) -> None:
        actions, failed = {action.node: action for action in plan.actions}, list[str]()
        # A node that dies again soon is held back too, though its start succeeded.
        pausing = [action.node for action in plan.actions if Step.START in action.steps]
        try:
            if not await self.change(config, intent, "watch", Consent(reviewed=plan)):
                return
        except StalePlanError:
            return
        except ClusterBusyError as error:
            self.loop.notice(f"watching waits: {error}")
            return
        except RayClusterError as error:
            failed = list(error.failed if isinstance(error, ApplyError) else actions)
            # The workers may yet be mended without the head.
            pausing = [self.loop.head] if self.loop.head in failed else failed
            self.loop.notice(
                f"watching could not mend {some(pausing)}, and will try again: {error}"
            )
        self._failed_copies.difference_update(actions)
        self._failed_copies.update(
            name for name in failed if name in actions and Step.FILES in actions[name].steps
        )
        for name in pausing:
            pause = _pause_of(actions[name]) if name in actions else name
            self.loop.backoff.add(pause, 2 * self.interval)


def _pause_of(action: Action) -> str:
    """A node that has just started still gets edits, and a failed copy holds up no start."""
    return action.node if Step.START in action.steps else f"{action.node}, while it runs"


def _code(files: LocalFiles) -> list[Tree]:
    present = (each for each in files.python_envs.values() if not each.lacking)
    return [tree for each in present for tree in each.mounts.values()]


def _digests(files: LocalFiles) -> frozenset[str]:
    return frozenset(tree.digest for tree in (*files.trees.values(), *_code(files)))
