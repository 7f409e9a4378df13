"""One attempt to log in, and what to tell the user when it fails."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

import asyncssh

from raycluster_sdk.concurrency import now
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.ssh.channel import WINDOW
from raycluster_sdk.runners.ssh.config import Target
from raycluster_sdk.runners.ssh.connection import Connection
from raycluster_sdk.runners.ssh.host import refusal
from raycluster_sdk.runners.ssh.prompts import Answers
from raycluster_sdk.runners.ssh.proxy import Proxy, ProxyCommand
from raycluster_sdk.runners.ssh.trust import Trust

# A link is given up after 3 * (4 + 1) seconds of silence.
KEEPALIVE_INTERVAL_S = 3.0
KEEPALIVE_COUNT = 4
# Three times as fast as asyncssh's first choice. The others remain as fallbacks.
_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"
# What OpenSSH charges a source for a failed login; it blocks the source once 15 s accrue.
COOLDOWN_S = 5.0
# The answer to a prompt may only ask for a push, which the user then has to approve.
_APPROVAL_S = 90
_FOR_CODES = "make ssh_password a callback, or first open a ControlMaster connection with ssh"


class Dropped(Exception):
    """The connection closed before any credential was sent, so trying again is harmless."""


class Account:
    """What earlier logins to a host have shown, so that bad credentials do not lock it."""

    def __init__(self, name: str, auth: AuthConfig) -> None:
        self.name, self.auth = name, auth
        self.good_password: str | None = None
        self.needs_code = False
        self.bad_passwords: set[str] = set()
        self.refusals = 0
        self._last_refusal = 0.0, ""

    def refused(self, reason: str) -> None:
        self.refusals += 1
        self._last_refusal = now(), reason

    def check_cooldown(self) -> None:
        when, reason = self._last_refusal
        if self.refusals > 1 and now() < when + COOLDOWN_S:
            raise UnreachableError(self.name, reason)


class Handshake:
    """One attempt to connect and log in."""

    def __init__(self, account: Account, target: Target, trust: Trust) -> None:
        self._account, self._target, self._trust = account, target, trust
        self._auth = account.auth
        self._deadline = asyncio.timeout(self._auth.connect_timeout_s)
        self._answers = Answers(
            account.name, self._auth, account.good_password, account.bad_passwords
        )
        has_password = self._auth.ssh_password is not None
        self._connection = Connection(trust.accepts, self._answer if has_password else None)

    async def run(
        self,
        keys: Sequence[asyncssh.SSHKeyPair],
        via: Connection | None,
        command: ProxyCommand | None,
    ) -> Connection:
        connection, account = self._connection, self._account
        try:
            try:
                async with self._deadline:
                    await self._connect(keys, via, command)
            except (asyncssh.Error, OSError, ValueError) as error:
                raise await self._explain(error, keys, via) from None
            await self._trust.remember()
        except BaseException:
            await connection.close()
            raise
        account.refusals, account.good_password = 0, self._answers.password
        account.needs_code = self._answers.gave_code
        return connection

    async def _connect(
        self,
        keys: Sequence[asyncssh.SSHKeyPair],
        via: Connection | None,
        command: ProxyCommand | None,
    ) -> None:
        target, connection = self._target, self._connection
        sock = proxy_command = None
        if command is not None and sys.platform == "win32":
            # asyncssh runs it without a shell, as OpenSSH for Windows does.
            proxy_command = command.text
        elif command is not None:
            connection.proxy, sock = await Proxy.start(command)
        options: dict[str, Any] = {
            "proxy_command": proxy_command,
            "client_factory": lambda: connection,
            "client_keys": list(keys) or None,
            "agent_path": None,
            "agent_forwarding": target.forwarded_agent or False,
            "encryption_algs": () if target.settings.value("ciphers") else _CIPHERS,
            "gss_host": () if target.settings.is_on("gssapiauthentication") else None,
            "connect_timeout": None,
            "login_timeout": 0,
            "keepalive_interval": KEEPALIVE_INTERVAL_S,
            "keepalive_count_max": KEEPALIVE_COUNT,
            "request_pty": False,
            "x11_forwarding": False,
            **self._trust.options(),
        }
        try:
            await asyncssh.connect(
                target.options.host,
                target.options.port,
                tunnel=_Hop(via.ssh) if via else None,
                sock=sock,
                config=None,
                options=target.options,
                **options,
            )
        except BaseException:
            if sock is not None and not connection.reached:
                sock.close()
            raise

    async def _answer(self, prompt: str, preface: str) -> str | None:
        if self._deadline.expired():
            return None
        # The callback may take its time, and a host takes some to refuse a password.
        self._deadline.reschedule(None)
        answer = await self._answers.to(prompt, preface)
        wait_s = self._auth.connect_timeout_s + _APPROVAL_S * self._answers.gave_code
        self._deadline.reschedule(now() + wait_s)
        return answer

    async def _explain(
        self, error: Exception, keys: Sequence[asyncssh.SSHKeyPair], via: Connection | None
    ) -> Exception:
        connection, target = self._connection, self._target
        if connection.began_login:
            await self._trust.remember()
        if self._answers.error is not None:
            return self._answers.error
        if key_problem := self._trust.key_problem(error):
            reason = key_problem
        elif isinstance(error, asyncssh.PermissionDenied) or "authentication fail" in str(error):
            reason = self._refusal(error, keys)
        elif connection.proxy is not None and not connection.began_login:
            said = await connection.proxy.error_output() or self._fault(error)
            reason = f"the proxy command did not lead to sshd at {target}: {said}"
        elif via is not None and not via.alive and not via.keepalive_failed:
            return Dropped("the connection to the jump host was lost")
        elif isinstance(error, asyncssh.ChannelOpenError):
            reason = f"the jump host cannot connect to {target}: {refusal(error)}"
        elif isinstance(error, asyncssh.ConnectionLost | ConnectionResetError | BrokenPipeError):
            reason = f"{target} closed the connection before the login was done; see sshd's log"
            if not connection.began_login:
                return Dropped(f"{reason} and its MaxStartups, and check the port")
        else:
            reason = f"{target}: {self._fault(error)}"
        return UnreachableError(self._account.name, reason)

    def _refusal(self, error: Exception, keys: Sequence[asyncssh.SSHKeyPair]) -> str:
        account, answers = self._account, self._answers
        tried = f"{len(keys)} key{'' if len(keys) == 1 else 's'}"
        if answers.password is not None:
            account.good_password = None
            tried += " and a password"
            # Otherwise nothing says which of the two was wrong.
            if not (answers.gave_code or answers.unanswered):
                account.bad_passwords.add(answers.password)
        tried += " and a code" * answers.gave_code
        reason = (
            f"the login as {self._target.options.username} was refused (permission denied, with "
            f"{tried} to offer); check ssh_user and ssh_private_key or ssh_password, and the "
            "host's ~/.ssh/authorized_keys"
        )
        if answers.unanswered:
            reason += f". It asks {answers.unanswered.strip()!r}; {_FOR_CODES}"
        elif self._connection.offers_prompts and self._auth.ssh_password is None:
            reason += f". If it asks for a one-time code, {_FOR_CODES}"
        if absent := [path for path in self._target.identity_files if not os.path.exists(path)]:
            reason += f". The IdentityFile {', '.join(absent)} of the SSH config does not exist"
        if not isinstance(error, asyncssh.PermissionDenied):
            reason += ". sshd allows only a few tries, so name the right key"
        if any(key.algorithm.startswith(b"sk-") and key.get_key_type() != "agent" for key in keys):
            reason += ". A security key must be in your agent; add it with ssh-add"
        account.refused(reason)
        return reason

    def _fault(self, error: Exception) -> str:
        if self._deadline.expired():
            missing = "the login did not finish" if self._connection.began_login else "no answer"
            return (
                f"timed out, {missing} within {self._auth.connect_timeout_s:g} s; check the "
                "address and any firewall, or raise auth.connect_timeout_s"
            )
        if isinstance(error, socket.gaierror):
            return "the name does not resolve; check its spelling, DNS and ~/.ssh/config"
        if isinstance(error, ConnectionRefusedError):
            return "connection refused; check that sshd runs there, and the port"
        if isinstance(error, OSError):
            cause = os.strerror(error.errno) if error.errno else str(error)
            return f"{cause}; check the address, and that the host is up"
        return str(error)


class _Hop:
    """A jump host as asyncssh's `tunnel`, with a window that does not slow the inner link."""

    def __init__(self, ssh: asyncssh.SSHClientConnection) -> None:
        self._ssh = ssh

    def close(self) -> None:
        """The connection to the jump host is shared, and its link closes it."""

    async def wait_closed(self) -> None:
        """See `close`."""

    async def create_connection(
        self, session_factory: Any, remote_host: str, remote_port: int
    ) -> Any:
        # Cancelled halfway, asyncssh would leave the channel open on the shared connection.
        opening = asyncio.create_task(
            self._ssh.create_connection(session_factory, remote_host, remote_port, window=WINDOW)
        )
        try:
            await asyncio.wait([opening])
        except asyncio.CancelledError:
            opening.add_done_callback(_discard)
            raise
        return opening.result()


def _discard(opening: asyncio.Task[Any]) -> None:
    if not opening.cancelled() and opening.exception() is None:
        opening.result()[1].abort()
