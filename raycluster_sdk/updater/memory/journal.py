"""Writing one call's change into the cluster's memory."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable

import attrs

from raycluster_sdk.concurrency import answering, cancel, compute, for_each
from raycluster_sdk.errors import ApplyError, RayClusterError, StalePlanError
from raycluster_sdk.model.applied import Applied, Sources, document_of
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.history import Logged, encode_history
from raycluster_sdk.model.memory import APPLIED, HISTORY, SUPERVISED, Writes
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.platform import caller_name
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.edits import edits_of, reasons_of, shortened, summary_of
from raycluster_sdk.updater.decide.intent import Converge, Teardown, is_background
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.execute.roster import RecordWriter
from raycluster_sdk.updater.execute.waiting import WorkInTheWay
from raycluster_sdk.updater.memory.keepers import (
    history_of,
    keepers,
    login_node,
    newest_applied,
    recall,
    recall_each,
)

_LONGEST_SUMMARY, _LONGEST_ERROR = 600, 300
# What a node's stored environment is made from.
_OF_THE_ENVIRONMENT = ("env", "activate", "shared_storage")


class Journal:
    """Used under the lock. A memory that cannot be written fails no change.

    The nodes that keep the whole roster keep the config and the history too.
    """

    def __init__(
        self, provider: Provider, snapshot: Snapshot, operation: str, notice: Callable[[str], None]
    ) -> None:
        self._provider, self._snapshot, self._notice = provider, snapshot, notice
        self._entry = Logged(
            id=secrets.token_hex(6),
            microseconds=time.time_ns() // 1000,
            user=caller_name(),
            operation=operation,
            summary="",
            ended=False,
        )
        self._diff: Diff | None = None
        self._accepted = False
        # That of the latest attempt; None if the plan is refused.
        self.records: RecordWriter | None = None
        # What a new keeper takes over from the others.
        self._applied: Applied | None = None
        self._backlog = b""
        # The keepers that have that, each with its machine.
        self._caught_up: set[tuple[str, str]] = set()
        self._writing: asyncio.Task[object] | None = None

    async def note(self, summary: str, records: RecordWriter) -> None:
        """For a change that needed no plan."""
        self.records = records
        await self._write(attrs.evolve(self._entry, summary=summary, ok=True, ended=True))

    async def note_handover(self, diff: Diff) -> None:
        summary = shortened(f"handover: began ({reasons_of(diff.plan)})", _LONGEST_SUMMARY)
        entry = attrs.evolve(self._entry, summary=summary, edits=edits_of(diff))
        await self._write(attrs.evolve(entry, ok=True, ended=True))

    async def note_failed_handover(self, error: RayClusterError, redact: Redactor) -> None:
        summary = f"handover: failed; {_cause(error, redact)}"
        await self._write(attrs.evolve(self._entry, summary=summary, ok=False, ended=True))

    @contextlib.asynccontextmanager
    async def around(self, diff: Diff) -> AsyncIterator[None]:
        self._diff, plan = diff, diff.plan
        if plan:
            summary = await compute(len(plan.actions), summary_of, plan)
            self._entry = attrs.evolve(self._entry, summary=shortened(summary, _LONGEST_SUMMARY))
            await self._read_for_new_keepers(diff)
            await self._rescue_supervised(diff)
        try:
            yield
        except (WorkInTheWay, StalePlanError):
            raise
        except RayClusterError as error:
            # A loop that is turned away comes back every few seconds.
            if plan and (self.records or not is_background(diff.intent)):
                await self._finish(diff, _cause(error, diff.redact))
            raise
        else:
            await self._finish(diff, "")
        finally:
            await cancel(*filter(None, [self._writing]))

    def accept(self) -> None:
        """From now on the config is the cluster's, also if the caller is killed."""
        diff, was_accepted, self._accepted = self._diff, self._accepted, True
        if diff is None or was_accepted:
            return
        edits = edits_of(diff) if diff.plan else ()
        self._entry = attrs.evolve(self._entry, edits=edits)
        if any(each.kind is not ActionKind.SYNC for each in diff.plan.actions):
            self._writing = asyncio.create_task(self._write(self._entry))

    async def _finish(self, diff: Diff, failure: str) -> None:
        if self._writing:
            await asyncio.wait([self._writing])
        if isinstance(diff.intent, Teardown) and not failure:
            if login := login_node(self._snapshot.layout):
                await self._provider.driver(login).forget()
            return
        summary = self._entry.summary
        if wanted := await self._wanted():
            await self._note_environments(diff)
            had = self._snapshot.states[self._snapshot.layout.head].applied
            if not summary and had != wanted.digest:
                summary = "changed the config, and no node" if had else "began to keep the config"
        summary = f"{summary}; {failure}" if failure else summary
        entry = attrs.evolve(self._entry, summary=summary, ok=not failure, ended=True)
        if (error := await self._write(entry if summary else None)) and not failure:
            self._notice(diff.redact(f"the head has no note of this change: {error}"))

    async def _wanted(self) -> Applied | None:
        """The config of this call, if that is to become the cluster's."""
        diff, records = self._diff, self.records
        if not (diff and records and self._accepted and isinstance(diff.intent, Converge)):
            return None
        layout = self._snapshot.layout
        return Applied(
            cluster_id=records.roster.cluster_id,
            generation=records.roster.generation,
            microseconds=self._entry.microseconds,
            document=await compute(len(self._snapshot.specs), document_of, layout.config),
            sources=Sources(layout.files.sources),
            machine=socket.gethostname(),
            base_dir=layout.config.base_dir,
        )

    async def _read_for_new_keepers(self, diff: Diff) -> None:
        """This comes first, since the old ones may be about to go."""
        snapshot = self._snapshot
        if isinstance(diff.intent, Teardown):
            return
        coming = RecordWriter(self._provider, snapshot, diff.selection.wanted).keepers
        if all(map(self._has_memory, coming)):
            return
        old = [each for each in keepers(snapshot) if each.state.applied or not each.state.record]
        with contextlib.suppress(RayClusterError):
            copies = await recall_each(self._provider, old, [APPLIED, HISTORY, SUPERVISED])
            self._backlog = encode_history(history_of(copies))
            self._applied = newest_applied(copies)

    async def _rescue_supervised(self, diff: Diff) -> None:
        """What a supervisor has written goes with its side of the head."""
        head = self._snapshot.layout.head
        if any(each.node == head and Step.RETIRE in each.steps for each in diff.plan.actions):
            node = self._snapshot.node(head)
            with contextlib.suppress(RayClusterError):
                found = history_of([await recall(self._provider, node, [SUPERVISED])])
                if found:
                    lines = {HISTORY: encode_history(found)}
                    await self._provider.driver(node).remember(Writes(append=lines))

    def _carried(self) -> Applied | None:
        """A cluster that has lost all of its machines comes back with a new id."""
        applied, roster = self._applied, self.records and self.records.roster
        if applied and roster and self._snapshot.roster is None:
            return attrs.evolve(applied, cluster_id=roster.cluster_id, generation=0)
        return applied

    def _has_memory(self, name: str) -> bool:
        """Whether a keeper had it before this change, and still has."""
        state = self._snapshot.states.get(name)
        return bool(state and state.applied) and name not in self._leaving

    @functools.cached_property
    def _leaving(self) -> set[str]:
        actions = self._diff.plan.actions if self._diff else ()
        return {x.node for x in actions if not {Step.REMOVE, Step.RELEASE}.isdisjoint(x.steps)}

    def _keepers(self, *, at_the_end: bool) -> list[Node]:
        """Those that have a place for it. The head is among them unless it has none."""
        snapshot, records = self._snapshot, self.records
        if records is None:
            return keepers(snapshot) if snapshot.roster else []
        staying = {records.roster.head, *(member.name for member in records.roster.members)}
        nodes = [
            Node(snapshot.specs[name], state, Head())
            for name in records.keepers
            if name in staying and (at_the_end or name not in self._leaving)
            if (state := records.states[name]).record and not state.lacks_machine
            if not snapshot.is_foreign(name) or state.record.roster is records.roster
        ]
        nodes = [each for each in nodes if each.has_host or each.state.container_runs]
        has_machine = any(x.lease and x.lease.id for x in records.states.values())
        login = login_node(snapshot.layout)
        return [*nodes, login] if login and has_machine else nodes

    async def _write(self, entry: Logged | None) -> RayClusterError | None:
        """Return the head's error."""
        layout, errors = self._snapshot.layout, dict[str, RayClusterError]()
        wanted, at_the_end = await self._wanted(), entry is None or entry.ended
        applied = wanted or self._carried()
        # The sources may have changed, which the digest does not tell.
        resend = bool(self._diff and self._diff.plan)
        is_guarded = functools.cache(lambda: applied and applied.has_secrets_of_some_nodes())

        async def write(node: Node) -> None:
            is_login = node.state.record is None
            place = node.name, node.state.lease.id if node.state.lease else ""
            is_new = not (is_login or self._has_memory(node.name) or place in self._caught_up)
            had = self._snapshot.states.get(layout.head if is_login else node.name)
            differs = wanted and (resend or not had or had.applied != wanted.digest)
            lines = self._backlog * is_new + encode_history([entry] if entry else [])
            files = {}
            if applied and (is_new or differs or self._snapshot.roster is None):
                whole = is_login or node.name == layout.head or not is_guarded()
                files[APPLIED] = applied.encode(whole=whole)
            if files or lines:
                await send(node, Writes(files, {HISTORY: lines} if lines else {}))
                self._caught_up.update([] if node.name in errors else [place])

        async def send(node: Node, writes: Writes) -> None:
            try:
                async with answering(node.name, "writing its memory"):
                    await self._provider.driver(node).remember(writes)
            except RayClusterError as error:
                errors[node.name] = error

        nodes = self._keepers(at_the_end=at_the_end)
        await for_each(nodes, write)
        if wanted and at_the_end and self.records and layout.head not in errors:
            # An earlier config may have secrets that this one has dropped.
            names = {each.name for each in nodes}
            former = [
                Node(self._snapshot.specs[name], state, Head())
                for name, state in self.records.states.items()
                if state.applied and name not in names and not self._snapshot.is_foreign(name)
            ]
            await for_each(former, lambda node: send(node, Writes({APPLIED: None})))
        return errors.get(layout.head)

    async def _note_environments(self, diff: Diff) -> None:
        """For nodes that run as the config says, but were not started from it."""
        assert self.records is not None
        records, specs = self.records, self._snapshot.specs
        starting = {each.node for each in diff.plan.actions if Step.START in each.steps}
        wanted: dict[str | None, NodeEnvironment] = {}

        def is_due(name: str) -> bool:
            state, group = records.states.get(name), specs[name].settings.group
            if not (state and state.record and state.raylet) or name in starting:
                return False
            if group not in wanted:
                wanted[group] = NodeEnvironment.of(specs[name])
            has, wants = state.record.fields, diff.fields[name]
            same = all(has.get(key) == wants.get(key) for key in _OF_THE_ENVIRONMENT)
            return same and state.environment != wanted[group]

        async def note(name: str) -> None:
            state = records.states[name]
            assert state.record is not None
            with contextlib.suppress(RayClusterError):
                async with answering(name, "noting its environment"):
                    await self._provider.driver(Node(specs[name], state, Head())).note_environment()
                if not state.record.roster.users:
                    await records.save(name, state.record)

        await for_each(await compute(len(specs), lambda: list(filter(is_due, diff.fields))), note)


def _cause(error: RayClusterError, redact: Redactor) -> str:
    """Without a command's output, in which there may be secrets that nobody has declared."""
    first = next(iter(error.failed.values()), error) if isinstance(error, ApplyError) else error
    return shortened(redact(str(first)).partition("\n")[0], _LONGEST_ERROR) or type(error).__name__
