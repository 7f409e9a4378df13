"""What one host of a pool stores: its claim, and a note of each cluster."""

from __future__ import annotations

import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.stored import structure
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script, script_with

# Local to the host, open to every user, and kept across a reboot.
FOLDER = "/var/tmp/raycluster-pool"


@attrs.frozen(kw_only=True)
class Claim:
    """Other users and later releases read this, so a key is never renamed."""

    cluster: str = ""
    node: str = ""
    by: str = ""
    since: int = 0
    # A few of a cluster's claims say where all of its nodes are, for when a host does not answer.
    # The others have no generation, and name only the head and themselves.
    places: Mapping[str, Login] = attrs.field(factory=dict)
    generation: int = 0


@attrs.frozen(kw_only=True)
class Note:
    """What every host is told of a cluster, so that any one of them leads to it. It is stored."""

    format_version: int = 1
    cluster: str
    generation: int = 0
    # The head, and the hosts that are yet to be cleaned.
    places: Mapping[str, Login] = attrs.field(factory=dict)
    # Whether `down` came later than `up`, and when that changed. No other write changes these.
    down: bool = False
    switched: int = 0
    # Silent hosts of which the user has said that they have no head.
    forgotten: tuple[str, ...] = ()
    # The cluster has a head, but nobody who answered knew where.
    unlocated: bool = False


@attrs.frozen(kw_only=True)
class HostState:
    """What one look at a host found."""

    login: Login
    # Equal for two names of one machine.
    machine: str
    token: str = ""
    claim: Claim | None = None
    owner: str = ""
    is_our_users: bool = False
    # The clusters whose Ray runs there, as slugs. An empty one is a Ray that bears no name.
    rays: frozenset[str] = frozenset()
    hides_processes: bool = False
    # The names of the lock files that are held there, by other users and by ours.
    locks: tuple[str, ...] = ()
    own_locks: tuple[str, ...] = ()
    # Those of other users, and of ours.
    notes: tuple[Note, ...] = ()
    own_notes: tuple[Note, ...] = ()
    # Claims of our user's that supervisors have given up. Their nodes' files are still there.
    left: tuple[Claim, ...] = ()
    # Why nothing can be written there.
    unwritable: str = ""

    @property
    def name(self) -> str:
        return host_name(self.login)

    @property
    def place(self) -> tuple[str, str]:
        return self.machine, _slot(self.login)

    def note_of(self, cluster: str) -> Note | None:
        return next((note for note in self.own_notes if note.cluster == cluster), None)


def host_name(login: Login) -> str:
    """Hosts behind one address differ only by their ports."""
    hidden_port = login.port not in (None, 22) and not login.name.endswith(f":{login.port}")
    return f"{login.name}:{login.port}" if hidden_port else login.name


class PoolHost(Protocol):
    """What the pool needs of one of its hosts."""

    async def read_claim(self) -> HostState: ...

    async def swap_claim(self, expected: str, token: str = "", claim: Claim | None = None) -> bool:
        """Write a claim, or remove it, if the host still has the `expected` token. Tell if so."""

    async def write_note(self, cluster: str, note: Note | None) -> None:
        """Replace our user's note of the cluster, or remove it."""

    async def drop_left(self, cluster: str, node: str) -> None:
        """Remove this one of `HostState.left`."""

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """Hold the lock that has the spec's cluster and name, as `HostSource.hold` does."""


@attrs.frozen
class RealHost:
    runner: CommandRunner
    login: Login

    async def read_claim(self) -> HostState:
        login = self.login
        script = script_with("providers.pool", "read_claim", folder=FOLDER, slot=_slot(login))
        output = await run_script(self.runner, login.name, "reading its claim", script)
        facts: dict[str, list[str]] = collections.defaultdict(list)
        for key, text in re.findall(r"(?m)^(\w+) (.*)$", output.decode(errors="surrogateescape")):
            facts[key].append(text)
        token = "".join(facts["token"])
        return HostState(
            login=login,
            machine=facts["machine"][0],
            token=token,
            claim=_parse("".join(facts["body"])) if token else None,
            owner="".join(facts["owner"]),
            is_our_users=bool(facts["ours"]),
            rays=frozenset(facts["ray"]),
            hides_processes=bool(facts["hidden"]),
            locks=tuple(facts["lock"]),
            own_locks=tuple(facts["own_lock"]),
            notes=tuple(_parse_notes(facts["note"])),
            own_notes=tuple(_parse_notes(facts["own_note"])),
            left=tuple(map(_parse, facts["left"])),
            unwritable=f"the disk of {facts['full'][0]} is full" if facts["full"] else "",
        )

    async def swap_claim(self, expected: str, token: str = "", claim: Claim | None = None) -> bool:
        new = f"{token}\n{json.dumps(attrs.asdict(claim))}" if claim else ""
        values = {"slot": _slot(self.login), "expected": expected, "new": new}
        return bool(await self._write("swap_claim", "writing its claim", values))

    async def write_note(self, cluster: str, note: Note | None) -> None:
        new = json.dumps(attrs.asdict(note)) if note else ""
        await self._write("write_note", "writing a note", {"key": digest(cluster, 12), "new": new})

    async def drop_left(self, cluster: str, node: str) -> None:
        key = _left_key(cluster, node, self.login)
        await self._write("drop_left", "removing an old claim", {"key": key})

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await hold_lock(NodeShell(spec, self.runner), holder, acquired)

    async def _write(self, name: str, purpose: str, values: Mapping[str, str]) -> bytes:
        script = script_with("providers.pool", "enter_folder", folder=FOLDER)
        script += script_with("providers.pool", name, **values)
        return await run_script(self.runner, self.login.name, purpose, script)


def hold_test(cluster: str, node: str, login: Login) -> str:
    ours = json.dumps({"cluster": cluster, "node": node}).removesuffix("}")
    return script_with("providers.pool", "own_claim", folder=FOLDER, slot=_slot(login), ours=ours)


def release_command(cluster: str, node: str, login: Login) -> str:
    """The claim is put aside, where it leads a caller to what the node has left."""
    script = script_with("providers.pool", "enter_folder", folder=FOLDER)
    move = f'mv -fT "$slot" "left-$UID-{_left_key(cluster, node, login)}"'
    return f"{script}if {hold_test(cluster, node, login)}then {move}; fi\n"


def _left_key(cluster: str, node: str, login: Login) -> str:
    return f"{digest([cluster, node], 12)}-{_slot(login)}"


def _slot(login: Login) -> str:
    """Each loopback address of the calling machine counts as a host."""
    return f"claim-{slug(login.address)}" if login.direct else "claim"


def _parse(body: str) -> Claim:
    """Anyone can write there, and what cannot be read is still somebody's claim."""
    try:
        claim = structure(json.loads(body), Claim)
    except (ValueError, RecursionError):
        return Claim()
    return claim if 0 <= claim.since < 2**35 else Claim()


def _parse_notes(bodies: Iterable[str]) -> Iterator[Note]:
    for body in bodies:
        with contextlib.suppress(ValueError, RecursionError):
            yield structure(json.loads(body), Note)
