"""Which hosts of a pool a cluster has, and which it could take. Nothing here does I/O."""

from __future__ import annotations

import collections
import functools
import re
import time
from collections.abc import Collection, Mapping, Sequence

import attrs

from raycluster_sdk.config.hosts import Login, login_to, shared_hosts
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.lease import TAKEN_DOWN
from raycluster_sdk.model.names import HEAD, digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.pool.claims import (
    HostState,
    Note,
    hold_test,
    host_name,
    release_command,
)
from raycluster_sdk.providers.pool.placement import Placement, role_of

# The node's name under which a cluster's lock is kept, whichever hosts hold it.
LOCK_NAME = "pool"
_MOST_LISTED = 20
_GIVEN_BACK = "its supervisor gave it back"


@attrs.frozen(slots=False)
class Survey:
    config: ClusterConfig
    placement: Placement

    @property
    def seen(self) -> Mapping[str, HostState]:
        return self.placement.seen

    @property
    def unreachable(self) -> Mapping[str, str]:
        return self.placement.silent

    @property
    def ours(self) -> Mapping[str, HostState]:
        return self.placement.ours

    @functools.cached_property
    def left(self) -> dict[str, HostState]:
        """The hosts that supervisors have given back, by node, until a change has cleaned them."""
        placement, found = self.placement, dict[str, HostState]()
        for name, host in self.seen.items():
            for node in (x.node for x in host.left if x.cluster == self.config.cluster_name):
                if self._is_ours(host) and host.claim and host.claim.node == node:
                    continue
                login = placement.places.get(node)
                is_elsewhere = node in found or (login and host_name(login) != name)
                found[f"{node}@{name}" if is_elsewhere else node] = host
        return found

    def without(self, unwritable: Mapping[str, str]) -> Survey:
        """With these hosts passed over, each for its reason."""
        seen = {
            name: attrs.evolve(host, unwritable=unwritable.get(name, host.unwritable))
            for name, host in self.seen.items()
        }
        return Survey(self.config, attrs.evolve(self.placement, seen=seen))

    def machines(self) -> dict[str, Machine]:
        placement, allowed = self.placement, functools.cache(self._allowed)
        found, cluster = {}, self.config.cluster_name
        for node, login in placement.places.items():
            name, role = host_name(login), role_of(node)
            group = None if role == HEAD else role.rpartition("-")[0]
            fits = name in allowed(group)
            outdated = "" if fits else "provider.hosts no longer offers it to this node"
            machine = Machine(
                id=name,
                host=login,
                outdated=outdated,
                runs_as=role,
                hold_test=hold_test(cluster, role, login),
                release_command=release_command(cluster, role, login),
            )
            if placement.was_dropped(node):
                machine = Machine(id=name, lost="it does not answer", outdated=outdated)
            elif name in self.unreachable:
                machine = attrs.evolve(machine, silent=self._why_silent(node, name))
            elif node not in self.ours:
                # Short enough for one line of a plan.
                host = self.seen[name]
                cause = f"it was taken over: {self._holder(host)}" if host.claim else ""
                machine = Machine(id=name, lost=cause or "its claim was removed")
            found[node] = machine
        for node, host in self.left.items():
            # A watch moves a worker whose machine is `expiring`, and only `up` moves a head.
            is_head = role_of(node) == HEAD
            found[node] = Machine(
                id=host.name,
                host=host.login,
                runs_as=role_of(node),
                released=True,
                outdated=_GIVEN_BACK * is_head,
                expiring=_GIVEN_BACK,
            )
        ended = TAKEN_DOWN if placement.note.down else ""
        if HEAD not in self.ours:
            ended = ended or "its head has no host"
        if doubt := placement.doubt:
            found[HEAD] = Machine(id="unknown", silent=doubt)
        return {node: attrs.evolve(machine, ended=ended) for node, machine in found.items()}

    def why_not_to_claim(self) -> str:
        """Empty unless the head is, or may be, on a host that has gone silent since the plan."""
        login = self.placement.places.get(HEAD)
        if login and host_name(login) in self.unreachable:
            return self._why_silent(HEAD, host_name(login))
        return self.placement.doubt

    def assign(
        self, specs: Sequence[NodeSpec], *, force: bool, avoid: Collection[str] = ()
    ) -> dict[str, HostState]:
        """A host for as many of the nodes as possible. Those with the least choice pick first."""
        leaving = {self.ours[spec.name].name for spec in specs if spec.name in self.ours}
        usable = [x for x in self.seen.values() if self._is_free(x) or x.name in leaving]
        # A node that has just left a host would rather not have it back.
        usable.sort(key=lambda host: host.name in leaving or host.name in avoid)
        # One that is yet to be cleaned may still have a container of the same name.
        uncleaned = {host.name for host in self.left.values()}
        usable.sort(key=lambda host: host.name in uncleaned)
        usable += [x for x in self.seen.values() if force and self.is_abandoned(x)]
        usable = [x for x in usable if not x.unwritable]
        allowed = functools.cache(self._allowed)
        chosen = {}
        for spec in sorted(specs, key=lambda x: (len(allowed(x.settings.group)), not x.is_head)):
            if spec.is_head and not self.placement.has_quorum():
                continue
            if host := next((x for x in usable if x.name in allowed(spec.settings.group)), None):
                chosen[spec.name] = host
                usable.remove(host)
        return chosen

    def too_small(self, specs: Sequence[NodeSpec]) -> str:
        """Why the nodes would not fit even if no other cluster held a host; empty if they might."""
        needs = collections.Counter(spec.settings.group for spec in specs)
        # The cluster's nodes of other groups may be about to leave, so they do not count.
        for node in self.ours.keys() - {spec.name for spec in specs}:
            group = None if node == HEAD else node.rpartition("-")[0]
            if "@" not in node and (group is None or group in needs):
                needs[group] += 1
        for groups in ([*needs], *([each] for each in needs)):
            hosts = len(set().union(*map(self._allowed, groups)))
            if (nodes := sum(needs[each] for each in groups)) > hosts:
                return (
                    f"the pool is too small: provider.hosts has {hosts} for the {nodes} nodes of"
                    f" {', '.join(x or HEAD for x in groups)}. List more hosts, or ask for fewer"
                    " workers"
                )
        return ""

    def shortage(self, specs: Sequence[NodeSpec], placed: Collection[str]) -> str:
        """Why some of the nodes get no host, with who holds which."""
        if why := self.too_small(specs):
            return why
        short = [spec for spec in specs if spec.name not in placed]
        if any(spec.is_head for spec in short) and not self.placement.has_quorum():
            return f"a new head needs more than half of the hosts, and {self.placement.silence}"
        groups = {spec.settings.group for spec in short}
        names = set().union(*map(self._allowed, groups))
        lines = [
            f"{name}: {self._describe(host)}"
            for name, host in self.seen.items()
            if name in names and (host.unwritable or not self._is_free(host))
        ]
        lines += [f"{name}: {why}" for name, why in self.unreachable.items() if name in names]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
        if not lines:
            lines = [f"provider.hosts has {len(names)} for {', '.join(x or HEAD for x in groups)}"]
        return (
            f"too few hosts are free ({len(placed)} of the {len(specs)} needed; set"
            f" update.acquire_timeout_s to wait). {'; '.join(lines)}"
        )

    def notes(self) -> tuple[str, ...]:
        abandoned = [x for x in self.seen.values() if self.is_abandoned(x)]
        full = [x for x in self.seen.values() if x.unwritable and self._is_free(x)]
        return (
            *(f"{host.name}: {self._describe(host)}" for host in abandoned),
            *(f"{name} is passed over: {why}" for name, why in self.unreachable.items()),
            *(f"{x.name} is passed over: {x.unwritable}" for x in full),
        )

    def is_abandoned(self, host: HostState) -> bool:
        """Whether all of the claim's cluster is seen to run no Ray, and nobody is changing it."""
        if host.claim is None or self._is_ours(host):
            return False
        return (host.owner, host.claim.cluster) not in self._living

    @functools.cached_property
    def _living(self) -> set[tuple[str, str]]:
        # Our own lock says nothing about another user's cluster of the same name.
        ours = digest([self.config.cluster_name, LOCK_NAME], 12)
        locks = " ".join(
            lock
            for host in self.seen.values()
            for lock in (*host.locks, *(each for each in host.own_locks if ours not in each))
        )
        holders: dict[tuple[str, str], list[HostState]] = collections.defaultdict(list)
        for host in self.seen.values():
            if host.claim:
                holders[host.owner, host.claim.cluster].append(host)
        return {
            (owner, cluster)
            for (owner, cluster), hosts in holders.items()
            if digest([cluster, LOCK_NAME], 12) in locks
            or self._is_partly_unseen(cluster, hosts)
            or any(
                host.hides_processes
                or (slug(cluster) in host.rays if host.login.direct else host.rays)
                for host in hosts
            )
        }

    def _is_partly_unseen(self, cluster: str, hosts: Sequence[HostState]) -> bool:
        """Whether another cluster, which holds these hosts, may have more that we do not see."""
        claims = [host.claim for host in hosts if host.claim]
        notes = (
            note
            for host in self.seen.values()
            for note in (host.own_notes if hosts[0].is_our_users else host.notes)
            if note.cluster == cluster
        )
        noted = max(notes, key=lambda note: note.generation, default=Note(cluster=cluster)).places
        fullest = max(claims, key=lambda claim: claim.generation).places
        # Its users may call a host by another name.
        here = {host_name(x.places[x.node]) for x in claims if x.node in x.places}
        here.update(self.seen)
        nodes = {claim.node for claim in claims if not claim.places}
        if not (noted or fullest):
            return bool(cluster) and HEAD not in nodes
        return any(
            node not in nodes and host_name(login) not in here
            for node, login in (*noted.items(), *fullest.items())
        )

    def _why_silent(self, node: str, host: str) -> str:
        return (
            f"{self.unreachable[host].rstrip('.')}. Its Ray may still run on {host}; if that host"
            f" is gone for good, call forget({node!r})"
        )

    def _allowed(self, group: str | None) -> set[str]:
        return set(map(host_name, shared_hosts(self.config, group)))

    def _is_ours(self, host: HostState) -> bool:
        cluster = host.claim.cluster if host.claim else None
        return host.is_our_users and cluster == self.config.cluster_name

    def _is_free(self, host: HostState) -> bool:
        return host.claim is None and (host.login.direct or not host.rays)

    def _holder(self, host: HostState) -> str:
        return re.split(r" \(.*\) since |, and abandoned", self._describe(host))[0]

    def _describe(self, host: HostState) -> str:
        claim = host.claim
        if self._is_free(host):
            return host.unwritable
        if claim is None:
            others = ", ".join(f"the cluster {name}" for name in sorted(host.rays) if name)
            return f"runs {others or 'a Ray'}, which does not use the pool"
        if self._is_ours(host):
            return f"is this cluster's {claim.node}"
        since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(claim.since))
        text = f"held by the cluster {claim.cluster} of {host.owner} ({claim.by}) since {since}"
        if not claim.cluster:
            text = f"has a claim of {host.owner} that cannot be read"
        if self.is_abandoned(host):
            text += ", and abandoned: no Ray runs for it, and up(force=True) takes it if needed"
        return "".join(each if each.isprintable() else "?" for each in text[:600])


def listed_hosts(config: ClusterConfig) -> list[Login]:
    return [login_to(config, host) for host in config.provider.hosts]
