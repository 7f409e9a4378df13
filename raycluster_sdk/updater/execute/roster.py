"""Keeping the list of members on the nodes, so that any client can find them all."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection, Iterable, Mapping

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.model.python_env import Environment
from raycluster_sdk.model.record import Record, Roster, Temporary
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.python_env import pins_to_keep
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.volumes import is_parked

# Workers that keep the whole roster beside the head. On all nodes, the cost would be quadratic.
_SPARE_KEEPERS = 2


class RecordWriter:
    """Writes records, each with the roster that it should carry. It owns the nodes' `states`, as
    they change from those of the snapshot."""

    def __init__(self, provider: Provider, snapshot: Snapshot, staying: Iterable[str]) -> None:
        self._provider = provider
        self._snapshot = snapshot
        self.states = dict(snapshot.states)
        head = snapshot.layout.head
        workers = [name for name in staying if name != head and name in snapshot.states]
        last_head = [snapshot.roster.head] if snapshot.roster else []
        keepers = (head, *last_head, *workers[:_SPARE_KEEPERS])
        self._keepers = [name for name in dict.fromkeys(keepers) if name in snapshot.states]
        self.roster = self._pointer = snapshot.roster or Roster(
            cluster_id=secrets.token_hex(8), generation=0, head=head, members=()
        )

    def revise(
        self,
        *,
        add: Iterable[str] = (),
        strike: Collection[str] = (),
        targets: Mapping[str, int] | None = None,
        cordoned: Iterable[str] | None = None,
        python_envs: Iterable[Environment] = (),
    ) -> None:
        snapshot, old = self._snapshot, self.roster
        members = {member.name: member for member in old.members if member.name not in strike}
        parked = {member.name: member for member in old.parked if member.name not in strike}
        for name, state in self.states.items():
            if is_parked(state) and name != snapshot.layout.head:
                members.pop(name, None)
                parked[name] = snapshot.layout.member(snapshot.specs[name])
        members |= {name: snapshot.layout.member(snapshot.specs[name]) for name in add}
        new = attrs.evolve(
            old,
            head=snapshot.layout.head,
            members=tuple(members.values()),
            parked=tuple(member for name, member in parked.items() if name not in members),
            complete=True,
            targets=old.targets if targets is None else targets,
            cordoned=old.cordoned if cordoned is None else tuple(cordoned),
            pins=pins_to_keep(python_envs, old.pins),
        )
        self.roster = new if new == old else attrs.evolve(new, generation=old.generation + 1)
        keepers = tuple(members[name] for name in self._keepers if name in members)
        self._pointer = attrs.evolve(
            self.roster, members=keepers, parked=(), pins=(), complete=False
        )

    def mark_temporary(self, temporary: Temporary | None) -> None:
        if temporary != (old := self.roster).temporary:
            self.roster = attrs.evolve(old, temporary=temporary, generation=old.generation + 1)
            self.revise()

    async def publish(self) -> None:
        """The head must take the roster. A spare keeper that cannot is no reason to stop."""

        async def offer(name: str) -> None:
            record = self.states[name].record
            if record is None or record.roster == self.roster:
                return
            taken_over = record.roster.cluster_id == self.roster.cluster_id
            if taken_over or not self._snapshot.is_foreign(name):
                with contextlib.suppress(Exception):
                    await self.save(name, record)

        # The head comes last: if it is new, the others must know of it before it is touched.
        head, *spares = self._keepers
        await gather(*map(offer, spares))
        record = self.states[head].record
        if record is None or record.roster != self.roster:
            await self.save(head, record or Record(roster=self.roster))

    async def save(self, name: str, record: Record) -> None:
        record, state = self.signed(name, record), self.states[name]
        # Without a machine it waits, as each write is of the whole.
        if not state.lacks_machine:
            await self._provider.driver(Node(self._snapshot.specs[name], state, Head())).save(
                record
            )
        self.note(name, record)

    def signed(self, name: str, record: Record) -> Record:
        """The record as the node is to store it."""
        roster = self.roster if name in self._keepers else self._pointer
        if record.roster is roster and record.node == name:
            return record
        cluster = self._snapshot.layout.config.cluster_name
        return attrs.evolve(record, roster=roster, cluster=cluster, node=name)

    def note(self, name: str, record: Record) -> None:
        """Take it that the node has this record."""
        self.states[name] = attrs.evolve(self.states[name], record=record, damaged=False)
