"""What a look at all of a pool's hosts means for one cluster. Nothing here does I/O."""

from __future__ import annotations

import collections
import functools
import re
import time
from collections.abc import Collection, Mapping, Sequence

import attrs

from raycluster_sdk.config.hosts import Login, login_to, shared_hosts
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.names import HEAD, digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.pool.claims import Claim, HostState, host_name

# The node's name under which a cluster's lock is kept, whichever hosts hold it.
LOCK_NAME = "pool"
_MOST_LISTED = 20


@attrs.frozen(slots=False)
class Survey:
    config: ClusterConfig
    # By the host's name, in the config's order. A machine with two names is here once.
    seen: Mapping[str, HostState]
    unreachable: Mapping[str, str]
    # Where this process last saw the cluster's nodes.
    remembered: Mapping[str, Login] = attrs.field(factory=dict)

    @functools.cached_property
    def ours(self) -> dict[str, HostState]:
        """By node. If a host was away while its node was made anew, it gets another name."""
        claimed = [(each, each.claim) for each in self.seen.values() if each.claim]
        found: dict[str, HostState] = {}
        for each, claim in sorted(claimed, key=lambda pair: -pair[1].since):
            if each.is_our_users and claim.cluster == self.config.cluster_name:
                found[f"{claim.node}@{each.name}" if claim.node in found else claim.node] = each
        return found

    @functools.cached_property
    def newest(self) -> Claim:
        """The claim that knows best where the cluster's nodes are."""
        claims = [each.claim for each in self.ours.values() if each.claim]
        return max(claims, key=lambda each: each.generation, default=Claim(places=self.remembered))

    @functools.cached_property
    def places(self) -> dict[str, Login]:
        """The host of each node. What does not answer counts as there, while it is listed."""
        listed = {host_name(each): each for each in listed_hosts(self.config)}
        silent = {
            node: listed[name]
            for node, login in self.newest.places.items()
            if (name := host_name(login)) in self.unreachable and name in listed
        }
        return silent | {node: each.login for node, each in self.ours.items()}

    def machines(self) -> dict[str, Machine]:
        found = {}
        for node, login in self.newest.places.items() if self.ours else ():
            if (host := self.seen.get(host_name(login))) and node not in self.places:
                # Short enough for one line of a plan.
                cause = f"it was taken over: {self._holder(host)}" if host.claim else ""
                found[node] = Machine(id=host.name, lost=cause or "its claim was removed")
        allowed = functools.cache(self._allowed)
        for node, login in self.places.items():
            group = None if node == HEAD else node.rpartition("-")[0]
            fits = host_name(login) in allowed(group)
            outdated = "" if fits else "provider.hosts no longer offers it to this node"
            found[node] = Machine(id=host_name(login), host=login, outdated=outdated)
        return found

    def assign(
        self, specs: Sequence[NodeSpec], *, force: bool, avoid: Collection[str] = ()
    ) -> dict[str, HostState]:
        """A host for as many of the nodes as possible. Those with the least choice pick first."""
        leaving = {self.ours[spec.name].name for spec in specs if spec.name in self.ours}
        usable = [x for x in self.seen.values() if self._is_free(x) or x.name in leaving]
        # A node that has just left a host would rather not have it back.
        usable.sort(key=lambda host: host.name in leaving or host.name in avoid)
        usable += [x for x in self.seen.values() if force and self.is_abandoned(x)]
        allowed = functools.cache(self._allowed)
        chosen = {}
        for spec in sorted(specs, key=lambda x: (len(allowed(x.settings.group)), not x.is_head)):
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
        groups = {spec.settings.group for spec in short}
        names = set().union(*map(self._allowed, groups))
        lines = [
            f"{name}: {self._describe(host)}"
            for name, host in self.seen.items()
            if name in names and not self._is_free(host)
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
        return (
            *(f"{host.name}: {self._describe(host)}" for host in abandoned),
            *(f"{name} is passed over: {why}" for name, why in self.unreachable.items()),
        )

    def is_abandoned(self, host: HostState) -> bool:
        """Whether the claim's cluster runs no Ray on its hosts, and nobody is changing it."""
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
            or any(
                host.hides_processes
                or (slug(cluster) in host.rays if host.login.direct else host.rays)
                for host in hosts
            )
        }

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
