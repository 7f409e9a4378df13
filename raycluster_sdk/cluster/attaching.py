"""Finding a cluster's config from one of its hosts."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.config.hosts import standing_hosts, target_of
from raycluster_sdk.config.model import AuthConfig, ClusterConfig, Host
from raycluster_sdk.errors import (
    ConfigError,
    EngineError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
    some,
)
from raycluster_sdk.model.applied import Applied
from raycluster_sdk.model.facts import StoredRecord
from raycluster_sdk.model.memory import APPLIED
from raycluster_sdk.model.names import HEAD, slug
from raycluster_sdk.model.record import Roster
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.providers.protocol import Provider, check_provider
from raycluster_sdk.providers.registry import built_in
from raycluster_sdk.updater.checks.asking import Unchecked, ask
from raycluster_sdk.updater.decide.intent import Look
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.sides import side_of_roster
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.memory.keepers import LOGIN, keepers, newest_applied, recall_each
from raycluster_sdk.updater.observe.sides import survey_side

_MOST_ASKED = 4


class Search:
    """Any copy of the config will do to reach the cluster, which then tells the newest."""

    def __init__(
        self,
        host: str | Host,
        name: str | None,
        auth: AuthConfig | Mapping[str, Any] | None,
        provider: Provider | None,
    ) -> None:
        check_provider(provider)
        if not isinstance(host, str | Host):
            raise ConfigError(
                f"host must be one of the cluster's hosts, not a {type(host).__name__}"
            )
        self._name, self._provider = name, provider
        self._keys: dict[str, Any] = {"auth": auth or {}}
        self._keys |= {} if name is None else {"cluster_name": name}
        self._host, self._login = host, None
        self._engine = host if isinstance(host, str) and "://" in host else None
        self._stub = self._on_engine() if self._engine else self._stub_of(head_ip=host)
        if not self._engine:
            self._login = standing_hosts(self._stub)[0]
        self._where = self._login.name if self._login else "the engine"
        self._applied: Applied | None = None
        self.roster: Roster | None = None

    async def first_config(self) -> ClusterConfig:
        if self._login:
            async with self._reaching("local") as provider:
                self._applied = await self._from_host(provider)
        if self._applied is None and self.roster is None:
            with contextlib.suppress(*([EngineError] if self._login else [])):
                async with self._reaching("docker") as provider:
                    self._applied = await self._from_engine(provider)
        if self._applied:
            return self._for_this_caller(self._applied)
        if self.roster:
            raise self._no_config()
        named = "" if self._name is None else f" named {self._name}"
        hint = "; if that host is in a pool, find_clusters(hosts) tells which others have one"
        raise NotRunningError(
            f"the login's user has no cluster{named} on {self._where}" + hint * bool(self._login)
        )

    async def newest_config(self, provider: Provider, snapshot: Snapshot) -> ClusterConfig | None:
        """None if the first one was the newest."""
        assert self._applied is not None
        roster = self.roster = snapshot.roster
        if roster is None:
            if error := next(iter(snapshot.unreachable.values()), None):
                raise error
            return None
        if not roster.users:
            raise self._no_config()
        nodes = keepers(snapshot)
        if {each.state.applied for each in nodes} <= {"", self._applied.digest}:
            return None
        newest = newest_applied(await recall_each(provider, nodes, [APPLIED]), roster.cluster_id)
        return self._for_this_caller(newest) if newest else None

    async def _from_host(self, provider: Provider) -> Applied | None:
        assert self._login is not None
        stored = self._of_one_cluster(await _records(provider, self._stub, self._login.name))
        if not stored and self._name is None:
            return None
        layout = Layout(self._stub_of(head_ip=self._host), side=side_of_roster(self.roster))
        here = layout.spec(layout.head)
        names = [_node_name(each) for each in stored[:_MOST_ASKED]]
        nodes = [Node(attrs.evolve(here, name=x), NodeState(), Head()) for x in (*names, LOGIN)]
        roster = self.roster
        if found := await self._newest(provider, nodes):
            return found
        if roster is None:
            return None
        members = sorted(roster.members, key=lambda each: each.name != roster.head)[:_MOST_ASKED]
        if listed := [layout.spec(x.name, x.login) for x in members if x.login]:
            return await self._newest(provider, [Node(x, NodeState(), Head()) for x in listed])
        if roster.pool:
            async with self._reaching("pool") as pool:
                return await self._ask_keepers(pool, self._stub_of(type="pool", hosts=roster.pool))
        if self._provider is None and not roster.users:
            return None
        if self._provider is None:
            raise NotRunningError(
                f"{self._where} does not keep the config of cluster {self._name}; attach through"
                " its head, or give its provider"
            )
        return await self._ask_keepers(provider, self._stub_of(type="custom"))

    async def _from_engine(self, provider: Provider) -> Applied | None:
        if self._login and not self._login.direct:
            self._engine = f"ssh://{target_of(self._login)}"
        if not self._of_one_cluster(await _records(provider, self._on_engine(), HEAD)):
            return None
        return await self._ask_keepers(provider, self._on_engine())

    async def _ask_keepers(self, provider: Provider, stub: ClusterConfig) -> Applied | None:
        snapshot = await survey_side(provider, Layout(stub), Look(), None, None)
        found = await self._newest(provider, keepers(snapshot))
        if found is None and HEAD in snapshot.unreachable:
            raise snapshot.unreachable[HEAD]
        return found

    async def _newest(self, provider: Provider, nodes: Sequence[Node]) -> Applied | None:
        wanted = self.roster.cluster_id if self.roster else ""
        copies = await recall_each(provider, nodes, [APPLIED])
        found = newest_applied(copies, wanted)
        if found is None and len(copies) < len(nodes):
            # The one that has it is among those that are silent.
            for node in nodes:
                await recall_each(provider, [node], [APPLIED])
        return found

    def _of_one_cluster(self, stored: Sequence[StoredRecord]) -> list[StoredRecord]:
        """Those of the wanted cluster, the best informed first. This settles the name."""
        stored = [x for x in stored if self._name is None or x.cluster_folder == slug(self._name)]
        names = sorted({each.record.cluster or each.cluster_folder for each in stored})
        if len({each.cluster_folder for each in stored}) > 1:
            raise ConfigError(f"{self._where} has several clusters; give name= {some(names, 20)}")
        if not stored:
            return []
        self._name = self._keys["cluster_name"] = self._name or names[0]
        # Hosts that share a home see each other's records.
        own = {x.record.roster.cluster_id for x in stored if _node_name(x) == self._where}
        stored = [x for x in stored if not own or x.record.roster.cluster_id in own]
        if len({each.record.roster.cluster_id for each in stored if each.record.fields}) > 1:
            raise ConfigError(
                f"the home folder on {self._where} has several clusters named {self._name}; write"
                f" the host as its config does: {some(sorted(map(_node_name, stored)), 20)}"
            )
        stored.sort(
            key=lambda x: (
                -x.record.roster.turn,
                not x.record.roster.complete,
                -x.record.roster.generation,
            )
        )
        self.roster = stored[0].record.roster
        return stored

    def _for_this_caller(self, applied: Applied) -> ClusterConfig:
        """With this caller's way in, and with what was the applier's own machine named."""
        config, login = applied.config(), self._login
        provider, ours = config.provider, self._stub.auth
        changes: dict[str, Any] = {
            key: tuple(map(_with_usable_key, hosts))
            for key in ("worker_ips", "hosts")
            if (hosts := getattr(provider, key))
        }
        changes |= {key: _with_usable_key(getattr(provider, key)) for key in ("head_ip", "login")}
        is_far = login is not None and not login.direct
        if provider.type == "slurm" and provider.login is None and is_far:
            changes["login"] = self._host
        elif provider.type == "docker":
            changes["host"] = self._engine
        user = ours.ssh_user or config.auth.ssh_user
        if login and any(x.user is None and not x.direct for x in standing_hosts(config)):
            user = user or login.user
        auth = attrs.evolve(ours, ssh_user=user, ssh_port=ours.ssh_port or config.auth.ssh_port)
        base_dir = applied.base_dir if applied.machine == socket.gethostname() else None
        replaced = {"provider": attrs.evolve(provider, **changes), "auth": auth}
        for key, value in {**replaced, "base_dir": base_dir}.items():
            object.__setattr__(config, key, value)
        if is_far and any(each.direct for each in standing_hosts(config)):
            raise ConfigError(
                f"cluster {config.cluster_name} was made on {applied.machine} with loopback"
                " addresses, which mean another machine here; attach to it there"
            )
        return config

    def _no_config(self) -> NotRunningError:
        is_old = self.roster is not None and not self.roster.users
        cause = "an earlier release made or changed it" if is_old else "no up() got that far"
        return NotRunningError(
            f"cluster {self._name} has not kept its config, since {cause}. Call up() once with"
            " its config" + ", which restarts nothing" * is_old
        )

    def _stub_of(self, **provider: Any) -> ClusterConfig:
        keys: dict[str, Any] = {**self._keys, "provider": provider}
        return ClusterConfig(**keys)

    def _on_engine(self) -> ClusterConfig:
        keys: dict[str, Any] = {"provider": {"type": "docker", "host": self._engine}}
        keys["docker"] = {"image": "unknown"}
        return ClusterConfig(**keys, **self._keys)

    @contextlib.asynccontextmanager
    async def _reaching(self, kind: str) -> AsyncIterator[Provider]:
        provider = self._provider or built_in(kind)()
        await provider.open()
        try:
            yield provider
        finally:
            await provider.close()


async def _records(provider: Provider, stub: ClusterConfig, name: str) -> Sequence[StoredRecord]:
    node = Node(Layout(stub).spec(name), NodeState(), Head())
    try:
        return await ask(node, provider.driver(node).stored_records())
    except Unchecked as error:
        known = isinstance(error.cause, RayClusterError)
        raise (error.cause if known else UnreachableError(name, str(error))) from None


def _node_name(stored: StoredRecord) -> str:
    return stored.record.node or stored.node_folder


def _with_usable_key(host: str | Host | None) -> str | Host | None:
    """The path of a host's own key was that on another machine."""
    if isinstance(host, Host) and not os.path.exists(
        os.path.expanduser(host.ssh_private_key or "~")
    ):
        return attrs.evolve(host, ssh_private_key=None)
    return host
