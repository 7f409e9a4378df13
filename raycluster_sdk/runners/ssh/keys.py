"""The keys to offer a host, each read and decrypted once."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import os
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import asyncssh
import attrs

from raycluster_sdk.config.model import Secret
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.ssh.config import Target

_DEFAULT_FILES = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_AGENT_TIMEOUT_S = 5
# Hosts that connect together share one wrong passphrase; a later call asks for it again.
_FAILURE_KEPT_S = 2
_UNREADABLE = (OSError, ValueError)


async def reveal(secret: Secret, subject: str, setting: str) -> str:
    """A secret's text. A plain callback runs in a thread, since it may well wait for something."""
    if isinstance(secret, str):
        return secret
    try:
        answer: object = await asyncio.to_thread(secret, subject)
        if inspect.isawaitable(answer):
            answer = await answer
    except Exception as error:
        problem = f"auth.{setting}: the callback raised {type(error).__name__} for {subject}"
        raise ConfigError(problem) from error
    if not isinstance(answer, str):
        raise ConfigError(f"auth.{setting}: the callback must return a string for {subject}")
    return answer


@attrs.define
class _KeyFile:
    path: str
    stamp: tuple[int, int]
    public: bytes | None
    encrypted: bool = False
    pairs: Sequence[asyncssh.SSHKeyPair] = ()
    failure: tuple[Secret, float, ConfigError] | None = attrs.field(default=None, repr=False)


class Keyring:
    def __init__(self) -> None:
        self._files: dict[str, _KeyFile] = {}
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def offer(
        self, target: Target, key: str | None, passphrase: Secret | None, *, required: bool
    ) -> AsyncIterator[list[asyncssh.SSHKeyPair]]:
        """The keys in the order to try them. Named ones come first, as sshd allows six tries."""
        named = [*([key] if key else ()), *target.setting("IdentityFile", ())]
        only_named = target.setting("IdentitiesOnly")
        async with _agent_keys(target.agent_path()) as held:
            pairs: list[asyncssh.SSHKeyPair] = []
            if named and not required and key == named[0]:
                named.append(named.pop(0))
            if not named and not only_named:
                pairs += held
            defaults = (
                () if target.setting("IdentityFile") or (key and required) else _DEFAULT_FILES
            )
            for name in dict.fromkeys([*named, *defaults]):
                try:
                    pairs += await self._pairs(os.path.expanduser(name), held, passphrase)
                except ConfigError:
                    if required and name == key:
                        raise
            if not only_named:
                pairs += held
            pairs = await _certified(pairs, target.setting("CertificateFile", ())) + pairs
            # Copies, because a connection sets the signature algorithm on the pair.
            yield [copy.copy(pair) for pair in {p.public_data: p for p in pairs}.values()]

    async def _pairs(
        self, path: str, held: Sequence[asyncssh.SSHKeyPair], passphrase: Secret | None
    ) -> Sequence[asyncssh.SSHKeyPair]:
        async with self._lock:
            file = self._files[path] = await asyncio.to_thread(_read, path, self._files.get(path))
            if file.pairs:
                return file.pairs
            if in_agent := [pair for pair in held if pair.key_public_data == file.public]:
                return in_agent
            if not file.encrypted:
                raise ConfigError(
                    f"the SSH key {path} is not a private key in OpenSSH or PEM format, and no "
                    "agent holds it; point ssh_private_key at the private half"
                )
            if passphrase is None:
                raise ConfigError(
                    f"the SSH key {path} is encrypted; set auth.ssh_passphrase, or add the key "
                    "to your agent with ssh-add"
                )
            return await _decrypt(file, passphrase)


async def _decrypt(file: _KeyFile, passphrase: Secret) -> Sequence[asyncssh.SSHKeyPair]:
    if file.failure and file.failure[0] == passphrase and time.monotonic() < file.failure[1]:
        raise file.failure[2]
    try:
        text = await reveal(passphrase, file.path, "ssh_passphrase")
        with contextlib.suppress(*_UNREADABLE):
            file.pairs = await asyncio.to_thread(_parse, file.path, text)
            return file.pairs
        raise ConfigError(f"auth.ssh_passphrase does not open the SSH key {file.path}")
    except ConfigError as error:
        file.failure = passphrase, time.monotonic() + _FAILURE_KEPT_S, error
        raise


def _read(path: str, cached: _KeyFile | None) -> _KeyFile:
    try:
        status = os.stat(path)
        stamp = status.st_mtime_ns, status.st_size
        if cached is not None and cached.stamp == stamp:
            return cached
        file = _KeyFile(path, stamp, None)
        try:
            file.pairs = _parse(path, None)
        except ValueError as error:
            file.encrypted = "passphrase" in str(error).lower()
    except FileNotFoundError:
        raise ConfigError(f"the SSH key {path} does not exist; check ssh_private_key") from None
    except OSError as error:
        raise ConfigError(f"cannot read the SSH key {path}: {error.strerror}") from None
    for source in (path, f"{path}.pub") if not file.pairs else ():
        with contextlib.suppress(*_UNREADABLE):
            file.public = file.public or asyncssh.read_public_key(source).public_data
    return file


def _parse(path: str, passphrase: str | None) -> Sequence[asyncssh.SSHKeyPair]:
    # Proving that the user's own RSA key is sound would hold the interpreter for a long time.
    return asyncssh.load_keypairs([Path(path)], passphrase, unsafe_skip_rsa_key_validation=True)


async def _certified(
    pairs: Sequence[asyncssh.SSHKeyPair], files: Sequence[str]
) -> list[asyncssh.SSHKeyPair]:
    found = []
    for file in files:
        with contextlib.suppress(*_UNREADABLE):
            certificate = await asyncio.to_thread(asyncssh.read_certificate, file)
            for pair in pairs:
                if pair.key_public_data == certificate.key.public_data:
                    found.append(copy.copy(pair))
                    found[-1].set_certificate(certificate)
    return found


@contextlib.asynccontextmanager
async def _agent_keys(path: str | None) -> AsyncIterator[Sequence[asyncssh.SSHKeyPair]]:
    if path is None:
        yield ()
        return
    agent = asyncssh.SSHAgentClient(path)
    try:
        keys: Sequence[asyncssh.SSHKeyPair] = ()
        # A stale SSH_AUTH_SOCK is common, and other keys may do.
        with contextlib.suppress(*_UNREADABLE, asyncssh.Error):
            async with asyncio.timeout(_AGENT_TIMEOUT_S):
                keys = await agent.get_keys()
        yield keys
    finally:
        agent.close()
