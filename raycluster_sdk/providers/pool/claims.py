"""One host's claim: reading it, and replacing it atomically."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Callable, Mapping
from typing import Protocol

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.stored import structure
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.processes import stop_ray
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
    places: Mapping[str, Login] = attrs.field(factory=dict)
    generation: int = 0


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

    @property
    def name(self) -> str:
        return host_name(self.login)

    @property
    def place(self) -> tuple[str, str]:
        return self.machine, _slot(self.login)


def host_name(login: Login) -> str:
    """Hosts behind one address differ only by their ports."""
    hidden_port = login.port not in (None, 22) and not login.name.endswith(f":{login.port}")
    return f"{login.name}:{login.port}" if hidden_port else login.name


class PoolHost(Protocol):
    """What the pool needs of one of its hosts."""

    async def read_claim(self) -> HostState: ...

    async def swap_claim(self, expected: str, token: str = "", claim: Claim | None = None) -> bool:
        """Write a claim, or remove it, if the host still has the `expected` token. Tell if so."""

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """Hold the lock that has the spec's cluster and name, as `HostSource.hold` does."""

    async def stop_ray(self, spec: NodeSpec) -> None: ...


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
        )

    async def swap_claim(self, expected: str, token: str = "", claim: Claim | None = None) -> bool:
        new = f"{token}\n{json.dumps(attrs.asdict(claim))}" if claim else ""
        place = {"folder": FOLDER, "slot": _slot(self.login)}
        script = script_with("providers.pool", "swap_claim", **place, expected=expected, new=new)
        return bool(await run_script(self.runner, self.login.name, "writing its claim", script))

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await hold_lock(NodeShell(spec, self.runner), holder, acquired)

    async def stop_ray(self, spec: NodeSpec) -> None:
        await stop_ray(NodeShell(spec, self.runner), graceful=True)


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
