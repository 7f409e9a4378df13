"""Keeping the list of members on the nodes, so that any client can find them all."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection, Iterable, Mapping

import attrs

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.config.hosts import standing_hosts, target_of
from raycluster_sdk.errors import RayClusterError, UnreachableError
from raycluster_sdk.model.handover import Handover
from raycluster_sdk.model.python_env import Environment
from raycluster_sdk.model.record import Record, Roster, Temporary
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.builds import builds_in_use
from raycluster_sdk.updater.decide.python_env import pins_to_keep
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.volumes import is_parked

# Workers that keep the whole roster beside the head. On all nodes, the cost would be quadratic.
_SPARE_KEEPERS = 2
_MOST_USERS = 5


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
            cluster_id=secrets.token_hex(8),
            generation=0,
            head=head,
            members=(),
            turn=int(snapshot.layout.side == "b"),
        )
        # The nodes whose record outlives their removal, to say that the cluster is down.
        self.witnesses: set[str] = set()

    async def mark_down(self, names: Collection[str]) -> None:
        """Write that the cluster is down, before any node stops, so that nothing starts it again.

        A member that cannot be told may come back. A watch then asks the head; if it is the head
        that was missed, it asks the workers.
        """
        snapshot, marked = self._snapshot, set[str]()
        missed = set(snapshot.members).intersection(snapshot.unreachable)
        self.roster = attrs.evolve(self.roster, down=True)
        self._pointer = attrs.evolve(self._pointer, down=True)

        async def mark(name: str) -> None:
            if (record := self.states[name].record) is None:
                return
            record = attrs.evolve(record, roster=attrs.evolve(record.roster, down=True))
            try:
                await self._write(name, record)
                marked.add(name)
            except Exception as error:
                # A full disk must not stand in the way of `down`.
                missed.update([name] if isinstance(error, UnreachableError) else [])

        await for_each(names, mark)
        heads = {self.roster.head, *self.roster.former_heads}
        if missed:
            # A machine that is given back is never looked at again.
            kept = heads if heads <= marked else marked
            self.witnesses = {name for name in kept if self.states[name].lease is None}

    async def leave_word(self, name: str) -> None:
        """A witness that has been removed keeps its roster, and nothing else."""
        if name in self.witnesses and (record := self._snapshot.states[name].record):
            with contextlib.suppress(RayClusterError):
                await self._write(name, Record(roster=attrs.evolve(record.roster, down=True)))

    def begin_anew(self) -> None:
        """For `up` after a `down` that has left something. Its marks then no longer count."""
        if (old := self.roster).down:
            self.roster = attrs.evolve(
                old, cluster_id=secrets.token_hex(8), generation=old.generation + 1, down=False
            )

    def revise(
        self,
        *,
        add: Iterable[str] = (),
        strike: Collection[str] = (),
        targets: Mapping[str, int] | None = None,
        cordoned: Iterable[str] | None = None,
        python_envs: Iterable[Environment] = (),
        stopped: Collection[str] = (),
        settled: Collection[str] = (),
    ) -> None:
        """The builds of the `settled` nodes become what a later rollback goes back to."""
        snapshot, old = self._snapshot, self.roster
        members = {member.name: member for member in old.members if member.name not in strike}
        parked = {member.name: member for member in old.parked if member.name not in strike}
        for name, state in self.states.items():
            if is_parked(state) and name != snapshot.layout.head:
                members.pop(name, None)
                parked[name] = snapshot.layout.member(snapshot.specs[name])
        members |= {name: snapshot.layout.member(snapshot.specs[name]) for name in add}
        former_heads = tuple(
            name
            for name in dict.fromkeys((*old.former_heads, old.head))
            if name in members and name != snapshot.layout.head and name not in stopped
            if name not in snapshot.states or snapshot.states[name].head
        )
        builds = {**builds_in_use(snapshot, self.states)}
        builds |= {name: build for name, build in old.builds.items() if name not in settled}
        new = attrs.evolve(
            old,
            builds={name: builds[name] for name in members if name in builds},
            former_heads=former_heads,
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
            self.roster, members=keepers, parked=(), pins=(), builds={}, complete=False
        )

    @property
    def keepers(self) -> list[str]:
        """The nodes that keep the whole roster, the head first."""
        return self._keepers

    def mark_user(self, user: str) -> None:
        old, config = self.roster, self._snapshot.layout.config
        users = tuple(dict.fromkeys((*old.users, user)))[-_MOST_USERS:]
        pool = tuple(map(target_of, standing_hosts(config))) if config.provider.hosts else ()
        if (users, pool) != (old.users, old.pool):
            self.roster = attrs.evolve(old, users=users, pool=pool, generation=old.generation + 1)
            self.revise()

    def mark_temporary(self, temporary: Temporary | None) -> None:
        if temporary != (old := self.roster).temporary:
            self.roster = attrs.evolve(old, temporary=temporary, generation=old.generation + 1)
            self.revise()

    def mark_handover(self, handover: Handover | None, *, overtaking: Roster | None = None) -> None:
        """To overtake the other side's roster makes this side the live one, with its wishes."""
        new = attrs.evolve(self.roster, handover=handover, generation=self.roster.generation + 1)
        if old := overtaking:
            new = attrs.evolve(
                new, targets=old.targets, cordoned=old.cordoned, temporary=old.temporary
            )
            generation = max(new.generation, old.generation + 1)
            new = attrs.evolve(new, turn=old.turn + 1, generation=generation)
        self.roster = new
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
        records = {name: state.record for name, state in self.states.items() if state.record}
        marked = [x for x, record in records.items() if record.roster.down and not self.roster.down]
        await for_each([x for x in dict.fromkeys((*spares, *marked)) if x != head], offer)
        record = self.states[head].record
        if record is None or record.roster != self.roster:
            await self.save(head, record or Record(roster=self.roster))

    async def save(self, name: str, record: Record) -> None:
        await self._write(name, self.signed(name, record))

    async def _write(self, name: str, record: Record) -> None:
        state = self.states[name]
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
