"""One host's claim: reading it, and replacing it atomically."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Mapping

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.stored import structure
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
class Sighting:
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


async def read_claim(runner: CommandRunner, login: Login) -> Sighting:
    script = script_with("providers.pool", "read_claim", folder=FOLDER, slot=_slot(login))
    output = await run_script(runner, login.name, "reading its claim", script)
    facts: dict[str, list[str]] = collections.defaultdict(list)
    for key, text in re.findall(r"(?m)^(\w+) (.*)$", output.decode(errors="surrogateescape")):
        facts[key].append(text)
    token = "".join(facts["token"])
    return Sighting(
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


async def swap_claim(
    runner: CommandRunner, login: Login, expected: str, token: str = "", claim: Claim | None = None
) -> bool:
    """Write a claim, or remove it, if the host still has the `expected` token. Tell if it had."""
    new = f"{token}\n{json.dumps(attrs.asdict(claim))}" if claim else ""
    script = script_with(
        "providers.pool", "swap_claim", folder=FOLDER, slot=_slot(login), expected=expected, new=new
    )
    return bool(await run_script(runner, login.name, "writing its claim", script))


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
