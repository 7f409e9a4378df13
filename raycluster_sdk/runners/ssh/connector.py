"""Finding the way to a host, through jump hosts or a proxy command, and pacing the logins."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections import defaultdict
from collections.abc import AsyncIterator

import asyncssh
import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.hosts import Login, split_target
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.errors import ConfigError, UnreachableError
from raycluster_sdk.runners.ssh.config import Resolver, Target, user_shell
from raycluster_sdk.runners.ssh.connection import Connection
from raycluster_sdk.runners.ssh.control import SharingHost, find_master, jump_command
from raycluster_sdk.runners.ssh.host import SshHost
from raycluster_sdk.runners.ssh.keys import Keyring
from raycluster_sdk.runners.ssh.login import Account, Dropped, Handshake
from raycluster_sdk.runners.ssh.proxy import ProxyCommand
from raycluster_sdk.runners.ssh.trust import Trust

# Key exchanges that fall into one turn of the event loop hold it up together.
_LOGINS_AT_ONCE = 8
# A silent host must not keep the others waiting.
_TURN_S = 0.2
# sshd's default MaxStartups begins to drop connections at 10.
_LOGINS_PER_SERVER = 8
_RETRY_DELAYS_S = (0.1, 0.3, 0.6, 1.2)
_MOST_JUMPS = 10
# sshd's default MaxAuthTries is 6, and one try is kept for the password.
_KEYS_BEFORE_PASSWORD = 5


@attrs.frozen
class _Route:
    """`jumps` counts the hosts that lie beyond this one, and is 0 for a node."""

    login: Login
    auth: AuthConfig
    proxy_command: str | None
    default_user: str | None = None
    jumps: int = 0


@attrs.define
class _Way:
    """`target` is left by a look for a master, for the login that follows it."""

    route: _Route
    host: SshHost
    target: Target | None = None


class Connector:
    """Makes the runners of one pool, which share jump hosts, keys and a limit on logins.

    Given a `first` connector, it calls no callback, and logs in with what that one has been told.
    """

    def __init__(self, first: Connector | None = None) -> None:
        self._may_ask = first is None
        self._keyring: Keyring = Keyring(first._keyring if first else None)
        self._unsaved_keys: dict[str, asyncssh.SSHKey] = first._unsaved_keys if first else {}
        self._accounts: dict[Login, Account] = first._accounts if first else {}
        self._jumps: list[tuple[_Route, _Way]] = []
        self._turns = asyncio.Semaphore(_LOGINS_AT_ONCE)
        self._resolver = Resolver()
        self._servers: defaultdict[object, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LOGINS_PER_SERVER)
        )

    def runner(self, login: Login, auth: AuthConfig) -> SharingHost:
        way = self._way(_Route(login, auth, auth.ssh_proxy_command))
        return SharingHost(login.name, lambda: self._master(way), way.host)

    async def close(self) -> None:
        await gather(*(way.host.close() for _, way in self._jumps))

    def _way(self, route: _Route) -> _Way:
        name, account = route.login.name, Account(route.login.name, route.auth)
        host = SshHost(name, lambda: self._dial(way, account), route.auth.connect_timeout_s)
        way: _Way = _Way(route, host)
        return way

    async def _resolve(self, route: _Route) -> Target:
        login = route.login
        return await self._resolver.resolve(
            login.address, login.user, login.port, route.default_user
        )

    async def _master(self, way: _Way) -> list[str] | None:
        # By a route that ssh knows nothing of, the address may be another machine's.
        if way.host.connected or way.route.login.jump_host or way.route.proxy_command:
            return None
        target = await self._resolve(way.route)
        master = await find_master(target)
        way.target = None if master or way.host.connected else target
        return master

    async def _dial(self, way: _Way, account: Account) -> Connection:
        route, target, way.target = way.route, way.target, None
        login, auth = route.login, route.auth
        if not self._may_ask:
            first = self._accounts.get(login, account)
            if first.needs_code:
                raise UnreachableError(login.name, "each login takes a one-time code")
            auth = attrs.evolve(auth, ssh_password=first.good_password, ssh_passphrase=None)
            account.auth = auth
        account.check_cooldown()
        target = target or await self._resolve(route)
        hop, proxy_command = self._first_hop(route, target)
        jump = hop.host if hop else None
        if hop and (master := await self._master(hop)):
            jump, proxy_command = None, jump_command(master, target)
        async with self._keyring.offer(
            target, login.key, auth.ssh_passphrase, required=not route.jumps
        ) as keys:
            if auth.ssh_password is not None:
                keys = keys[:_KEYS_BEFORE_PASSWORD]
            pauses = list(_RETRY_DELAYS_S)
            while True:
                via = await _through(jump, login.name)
                trust = Trust(target, auth.host_key_policy, self._unsaved_keys)
                try:
                    async with self._servers[jump, str(target)], self._turn():
                        made = await Handshake(account, target, trust).run(keys, via, proxy_command)
                    if self._may_ask:
                        self._accounts[login] = account
                    return made
                except Dropped as dropped:
                    if not pauses:
                        raise UnreachableError(login.name, str(dropped)) from None
                await asyncio.sleep(pauses.pop(0) * random.SystemRandom().uniform(0.7, 1.3))

    def _first_hop(self, route: _Route, target: Target) -> tuple[_Way | None, ProxyCommand | None]:
        """The jump host or the proxy command. The cluster's config beats `~/.ssh/config`."""
        login = route.login
        if login.jump_host:
            return self._jump(
                route, login.jump_host, route.auth.ssh_user or route.default_user
            ), None
        if route.proxy_command:
            return None, ProxyCommand(target.settings.command(route.proxy_command))
        if command := target.settings.value("proxycommand"):
            return None, ProxyCommand(target.settings.command(command), user_shell())
        chain = target.settings.fill(target.settings.value("proxyjump"))
        return self._jump(route, chain, None) if chain else None, None

    def _jump(self, beyond: _Route, chain: str, default_user: str | None) -> _Way:
        """The shared way to the last host of `chain`."""
        earlier, _, last = (part.strip() for part in chain.rpartition(","))
        try:
            user, address, port = split_target(last.removeprefix("ssh://"))
        except ValueError as error:
            raise ConfigError(f"the jump host of {beyond.login.name}: {error}") from None
        login = Login(name=last, address=address, user=user, port=port, jump_host=earlier or None)
        route = _Route(login, beyond.auth, beyond.proxy_command, default_user, beyond.jumps + 1)
        for known, way in self._jumps:
            if known == route:
                return way
        if route.jumps > _MOST_JUMPS:
            raise ConfigError(
                f"the jump host {last} is reached through itself; give it `ProxyJump none` in "
                "~/.ssh/config"
            )
        key = beyond.auth.ssh_private_key or beyond.login.key
        way = self._way(attrs.evolve(route, login=attrs.evolve(login, key=key)))
        self._jumps.append((route, way))
        return way

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            timer = asyncio.get_running_loop().call_later(_TURN_S, turn.close)
            turn.callback(timer.cancel)
            yield


async def _through(jump: SshHost | None, name: str) -> Connection | None:
    try:
        return await jump.connection() if jump else None
    except UnreachableError as error:
        raise UnreachableError(name, f"jump host {error.node}: {error.reason}") from None
