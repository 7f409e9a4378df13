"""Where a cluster's nodes are, going by the hosts that answer. Nothing here does I/O.

A host's own claim is the truth about it. For a silent host, the notes and the other claims speak.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Iterator, Mapping

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import some
from raycluster_sdk.model.names import HEAD, slug
from raycluster_sdk.providers.pool.claims import Claim, HostState, Note, host_name

# So many claims say where all of the cluster's nodes are. On all, the cost would be quadratic.
_KEEPERS = 3


def role_of(node: str) -> str:
    """A host that was away while its node was made anew is a stray, named like `head@cpu1`."""
    return node.partition("@")[0]


@attrs.frozen(slots=False, kw_only=True)
class Placement:
    cluster: str
    # The names of the hosts in the caller's list.
    listed: Collection[str]
    # By the host's name, in the config's order. A machine with two names is here once.
    seen: Mapping[str, HostState]
    # Why each of the other hosts that were asked did not answer.
    silent: Mapping[str, str]
    # Where this process last saw the cluster's nodes.
    remembered: Mapping[str, Login] = attrs.field(factory=dict)
    # Hosts that are to be struck from the notes and claims. They count only if they show a claim.
    given_up: frozenset[str] = frozenset()
    # The user has just said that the head is not on these.
    forgetting: frozenset[str] | None = None

    @functools.cached_property
    def note(self) -> Note:
        """The newest one, and the latest word on whether the cluster is down."""
        if not self._notes:
            return Note(cluster=self.cluster, places={} if self._claims else self.remembered)
        # Every `up` tells the head's host, so no other need be believed that a `down` is over.
        heads = (self.seen[name] for name, claim in self._claims.items() if claim.node == HEAD)
        on_heads = [note for host in heads if (note := host.note_of(self.cluster))]
        counted = [*on_heads, *(x for x in self._notes if x.down or not on_heads)]
        latest = max(counted, key=lambda note: (note.switched, note.down))
        return attrs.evolve(self._notes[0], down=latest.down, switched=latest.switched)

    @functools.cached_property
    def leads(self) -> dict[str, Login]:
        """By name, the hosts that may have a node."""
        heads = (each.places[HEAD] for each in self._sources if HEAD in each.places)
        logins = (*heads, *self._written.values(), *self.remembered.values())
        return {host_name(login): login for login in logins}

    @functools.cached_property
    def places(self) -> dict[str, Login]:
        """The host of each node: one that shows its claim, is silent, or has lost its claim."""
        places: dict[str, Login] = {}
        taken: set[str] = set()
        for node, login in self._candidates():
            if (name := host_name(login)) not in taken:
                taken.add(name)
                places[f"{role_of(node)}@{name}" if node in places else node] = login
        if self.note.down and HEAD not in places:
            # What `down` could not reach must not stand in the way of the next `up`.
            places = {
                f"{role_of(node)}@{name}" if (name := host_name(x)) in self.silent else node: x
                for node, x in places.items()
            }
        for node, login in self._written.items() if self._present else ():
            name = host_name(login)
            if name in self.seen and not ("@" in node or name in taken or name in self.given_up):
                places.setdefault(node, login)
        return places

    @functools.cached_property
    def ours(self) -> dict[str, HostState]:
        """The nodes whose hosts answer, and are still the cluster's."""
        names = {node: host_name(login) for node, login in self.places.items()}
        return {node: self.seen[name] for node, name in names.items() if name in self._present}

    def was_dropped(self, node: str) -> bool:
        """Taking a worker's silent host out of the list gives up on it. A head needs `forget`."""
        name = host_name(self.places[node])
        return role_of(node) != HEAD and name in self.silent and name not in self.listed

    def has_quorum(self, without: Collection[str] = ()) -> bool:
        """Whether any other caller with this list, and a quorum, has a host in common with us."""
        missing = {*self.unheard, *without}.intersection(self.listed)
        has_the_first = min(self.listed) not in missing
        return 2 * len(missing) < len(self.listed) + has_the_first

    @functools.cached_property
    def unheard(self) -> list[str]:
        return [x for x in self.silent if x in self.listed and x not in self._forgotten]

    @property
    def silence(self) -> str:
        reason = self.silent[self.unheard[0]].rstrip(".")
        return f"{some(self.unheard)} of the pool's {len(self.listed)} did not answer ({reason})"

    @functools.cached_property
    def doubt(self) -> str:
        """Why the cluster may have a head, although no host is known to have it."""
        remedy = "If it has none, or that is gone for good, call forget('head')"
        if HEAD in self.places:
            return ""
        if not self.has_quorum() or (self._is_unlocated and self.unheard):
            return f"the cluster's head may be on a silent host: {self.silence}. {remedy}"
        running = [name for name in self._present if self.seen[name].rays]
        if self._is_unlocated and running:
            return (
                f"{some(running)} runs for this cluster, whose head is on no host in"
                f" provider.hosts. List that host too. {remedy}"
            )
        return ""

    def next_note(self, *, down: bool | None = None, head: Login | None = None) -> Note | None:
        """What every host should be told. `head` is a host that is about to be claimed for it."""
        old = self.note
        down = old.down if down is None else down
        places = {
            node: _shareable(login)
            for node, login in (self.places | ({HEAD: head} if head else {})).items()
            if node == HEAD or "@" in node or (down and host_name(login) in self.silent)
        }
        new = attrs.evolve(
            old,
            places=places,
            down=down,
            switched=_after(old.switched) if head or down != old.down else old.switched,
            forgotten=tuple(sorted(self._forgotten.difference(self.seen))),
            unlocated=self._is_unlocated and bool(self.doubt),
        )
        if not (head or self.places or new.forgotten or new.unlocated):
            return None
        is_same = new == old and old.generation
        return new if is_same else attrs.evolve(new, generation=_after(old.generation))

    def next_claims(self) -> dict[str, Claim]:
        """By host, what each of the cluster's claims should say."""
        if self._is_unlocated and self.doubt:
            return dict(self._claims)
        places = {node: _shareable(login) for node, login in self.places.items()}
        members = (node for node in self.ours if "@" not in node)
        keepers = sorted(members, key=lambda node: (node != HEAD, node))[:_KEEPERS]
        generation = max((claim.generation for claim in self._claims.values()), default=0)
        if self._fullest.places != places or self._fullest.generation < max(generation, 1):
            generation = _after(generation)
        claims = {}
        for node, host in self.ours.items():
            claim = host.claim or self.new_claim(role_of(node), host.login, "", None)
            claims[host.name] = attrs.evolve(
                claim,
                places=places if node in keepers else self._pointer(claim.node, host.login, None),
                generation=generation if node in keepers else 0,
            )
        return claims

    def new_claim(self, node: str, login: Login, by: str, head: Login | None) -> Claim:
        places = self._pointer(node, login, head)
        return Claim(cluster=self.cluster, node=node, by=by, since=int(time.time()), places=places)

    def _pointer(self, node: str, login: Login, head: Login | None) -> dict[str, Login]:
        places = {HEAD: head or self.places.get(HEAD), node: login}
        return {name: _shareable(each) for name, each in places.items() if each}

    def _candidates(self) -> Iterator[tuple[str, Login]]:
        """Of several for one node, the first is the node, and the rest are strays."""
        written = self._written
        names = {host_name(login): node for node, login in written.items() if "@" in node}
        names |= {host_name(login): node for node, login in written.items() if "@" not in node}
        expected, others = [], []
        for name, role in self._present.items():
            node = names[name] if role_of(names.get(name, "")) == role else None
            expected += [(node, self.seen[name].login)] if node == role else []
            others += [(node or role, self.seen[name].login)]
        noted = self.note.places.get(HEAD)
        if noted and self._may_hold(HEAD, noted):
            yield HEAD, noted
        yield from expected
        if all(node != HEAD for node, _ in others):
            # A note may be out of date, but the price of a mistake is a second head.
            for source in self._sources:
                for node, login in source.places.items():
                    if role_of(node) == HEAD and self._may_hold(node, login):
                        yield HEAD, login
        for node in sorted(written, key=lambda node: "@" in node):
            if node != HEAD and self._may_hold(node, written[node]):
                yield node, written[node]
        yield from others

    def _may_hold(self, node: str, login: Login) -> bool:
        """Whether the host is silent, and is not one that has answered under another name."""
        name, role = host_name(login), role_of(node)
        if name not in self.silent or name in self.given_up:
            return False
        own = (x.places.get(role) for x in self._claims.values() if x.node == role)
        is_forgotten = role == HEAD and name in self._forgotten
        return not is_forgotten and name not in map(host_name, filter(None, own))

    @functools.cached_property
    def _notes(self) -> list[Note]:
        """The newest first."""
        notes = (x for host in self.seen.values() for x in host.own_notes)
        return sorted((x for x in notes if x.cluster == self.cluster), key=lambda x: -x.generation)

    @functools.cached_property
    def _claims(self) -> dict[str, Claim]:
        """By host, the latest first."""
        claims = {
            name: host.claim
            for name, host in self.seen.items()
            if host.claim and host.is_our_users and host.claim.cluster == self.cluster
        }
        return dict(sorted(claims.items(), key=lambda pair: -pair[1].since))

    @functools.cached_property
    def _sources(self) -> list[Note | Claim]:
        return [self.note, *self._notes, *self._claims.values()]

    @functools.cached_property
    def _fullest(self) -> Claim:
        """The claim that knows best where the nodes are. Every change is made under the head's."""
        noted = self.note.places.get(HEAD)
        of_head = self._claims.get(host_name(noted)) if noted else None
        if of_head and of_head.generation:
            return of_head
        return max(self._claims.values(), key=lambda claim: claim.generation, default=Claim())

    @functools.cached_property
    def _written(self) -> dict[str, Login]:
        """The places as they were last written down."""
        noted = self.note.places
        places = {**noted, **self._fullest.places}
        return places | ({HEAD: noted[HEAD]} if HEAD in noted else {})

    @functools.cached_property
    def _present(self) -> dict[str, str]:
        """The node on each host that answers. Its Ray counts even if its claim was deleted."""
        present = {name: claim.node for name, claim in self._claims.items()}
        for node, login in self._written.items():
            host = self.seen.get(host_name(login))
            if host and not (host.claim or login.direct) and slug(self.cluster) in host.rays:
                present[host.name] = role_of(node)
        return present

    @functools.cached_property
    def _forgotten(self) -> frozenset[str]:
        return frozenset(self.note.forgotten).union(self.forgetting or ())

    @property
    def _is_unlocated(self) -> bool:
        """Most claims of 0.1 do not say where their head is, and it wrote no notes."""
        unsaid = bool(self._claims) and not self._notes and not self._fullest.places
        return self.forgetting is None and (unsaid or self.note.unlocated)


def _after(generation: int) -> int:
    """Later than what was seen and, as far as clocks agree, than what was not."""
    return max(generation + 1, int(time.time() * 1000))


def _shareable(login: Login) -> Login:
    """The way in differs from one caller to the next."""
    return attrs.evolve(login, key=None, jump_host=None)
