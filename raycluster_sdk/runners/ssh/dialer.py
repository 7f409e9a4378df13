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
from raycluster_sdk.runners.ssh.keys import Keyring
from raycluster_sdk.runners.ssh.link import Link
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


class Dialer:
    """Makes the links of one pool, which share jump hosts, keys and a limit on logins.

    Given a `first` dialer, it calls no callback, and logs in with what that one has been told.
    """

    def __init__(self, first: Dialer | None = None) -> None:
        self._may_ask = first is None
        self._keyring: Keyring = Keyring(first._keyring if first else None)
        self._unsaved_keys: dict[str, asyncssh.SSHKey] = first._unsaved_keys if first else {}
        self._passwords: dict[Login, str | None] = first._passwords if first else {}
        self._jumps: list[tuple[_Route, Link]] = []
        self._turns = asyncio.Semaphore(_LOGINS_AT_ONCE)
        self._resolver = Resolver()
        self._servers: defaultdict[object, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LOGINS_PER_SERVER)
        )

    def link(self, login: Login, auth: AuthConfig) -> Link:
        return self._link(_Route(login, auth, auth.ssh_proxy_command))

    async def close(self) -> None:
        await gather(*(link.close() for _, link in self._jumps))

    def _link(self, route: _Route) -> Link:
        account = Account(route.login.name, route.auth)
        return Link(
            route.login.name, lambda: self._dial(route, account), route.auth.connect_timeout_s
        )

    async def _dial(self, route: _Route, account: Account) -> Connection:
        login, auth = route.login, route.auth
        if not self._may_ask:
            password = self._passwords.get(login)
            auth = account.auth = attrs.evolve(auth, ssh_password=password, ssh_passphrase=None)
        account.check_cooldown()
        target = await self._resolver.resolve(
            login.address, login.user, login.port, route.default_user
        )
        jump, proxy_command = self._first_hop(route, target)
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
                        self._passwords[login] = account.good_password
                    return made
                except Dropped as dropped:
                    if not pauses:
                        raise UnreachableError(login.name, str(dropped)) from None
                await asyncio.sleep(pauses.pop(0) * random.SystemRandom().uniform(0.7, 1.3))

    def _first_hop(self, route: _Route, target: Target) -> tuple[Link | None, ProxyCommand | None]:
        """The jump host or the proxy command. The cluster's config beats `~/.ssh/config`."""
        login = route.login
        if login.jump_host:
            return self._jump(
                route, login.jump_host, route.auth.ssh_user or route.default_user
            ), None
        if route.proxy_command:
            return None, ProxyCommand(target.settings.command(route.proxy_command))
        chain, command = target.settings.proxy()
        if command:
            return None, ProxyCommand(command, user_shell())
        return self._jump(route, chain, None) if chain else None, None

    def _jump(self, beyond: _Route, chain: str, default_user: str | None) -> Link:
        """The shared link to the last host of `chain`."""
        earlier, _, last = (part.strip() for part in chain.rpartition(","))
        try:
            user, address, port = split_target(last.removeprefix("ssh://"))
        except ValueError as error:
            raise ConfigError(f"the jump host of {beyond.login.name}: {error}") from None
        login = Login(name=last, address=address, user=user, port=port, jump_host=earlier or None)
        route = _Route(login, beyond.auth, beyond.proxy_command, default_user, beyond.jumps + 1)
        for known, link in self._jumps:
            if known == route:
                return link
        if route.jumps > _MOST_JUMPS:
            raise ConfigError(
                f"the jump host {last} is reached through itself; give it `ProxyJump none` in "
                "~/.ssh/config"
            )
        key = beyond.auth.ssh_private_key or beyond.login.key
        link = self._link(attrs.evolve(route, login=attrs.evolve(login, key=key)))
        self._jumps.append((route, link))
        return link

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            timer = asyncio.get_running_loop().call_later(_TURN_S, turn.close)
            turn.callback(timer.cancel)
            yield


async def _through(jump: Link | None, name: str) -> Connection | None:
    try:
        return await jump.connection() if jump else None
    except UnreachableError as error:
        raise UnreachableError(name, f"jump host {error.node}: {error.reason}") from None
