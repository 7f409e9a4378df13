"""The keys to offer a host, each read and decrypted once."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import copy
import inspect
import os
import re
from collections.abc import AsyncIterator, Callable, Sequence

import asyncssh
import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.config.model import Password, Secret
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.ssh.config import Target

_DEFAULT_FILES = tuple(
    f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa", "ed25519_sk", "ecdsa_sk")
)
_AGENT_TIMEOUT_S = 5
# Hosts that connect together share one wrong passphrase; a later call asks for it again.
_FAILURE_KEPT_S = 2
_UNREADABLE = (OSError, ValueError)


async def reveal(secret: Password, setting: str, subject: str, *more: str) -> str:
    """A secret's text. A plain callback runs in a thread, since it may well wait for something."""
    if isinstance(secret, str):
        return secret
    try:
        callback: Callable[..., object] = secret
        answer = await asyncio.to_thread(callback, subject, *more)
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
    """`public` is known even where the private half is locked, or is only in an agent."""

    path: str
    stamp: tuple[int, int]
    public: bytes | None
    encrypted: bool = False
    pairs: Sequence[asyncssh.SSHKeyPair] = ()
    failure: tuple[Secret, float, ConfigError] | None = attrs.field(default=None, repr=False)


class Keyring:
    """The key files that a pool has read, or that the `first` keyring has."""

    def __init__(self, first: Keyring | None = None) -> None:
        self._files: dict[str, _KeyFile] = first._files if first else {}
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def offer(
        self, target: Target, key: str | None, passphrase: Secret | None, *, required: bool
    ) -> AsyncIterator[list[asyncssh.SSHKeyPair]]:
        """The keys in the order to try them. Named ones come first, as sshd allows six tries.

        If `required`, a `key` that cannot be used raises `ConfigError`.
        """
        own = [os.path.expanduser(key)] if key else []
        named = own + target.identity_files if required else target.identity_files + own
        use_defaults = not (target.settings.value("identityfile") or (key and required))
        defaults = map(os.path.expanduser, _DEFAULT_FILES if use_defaults else ())
        paths = list(dict.fromkeys([*named, *defaults]))
        async with _agent_keys(target.agent) as held:
            pairs: list[asyncssh.SSHKeyPair] = []
            for path in paths:
                try:
                    pairs += await self._pairs(path, held, passphrase)
                except ConfigError:
                    if required and path in own:
                        raise
            if not target.settings.is_on("identitiesonly"):
                pairs = [*pairs, *held] if named else [*held, *pairs]
            beside = [f"{re.sub(r'(-cert)?[.]pub$', '', path)}-cert.pub" for path in paths]
            # Read at each login, because certificates are often renewed within hours.
            certificates = await asyncio.to_thread(_certificates, target.certificate_files + beside)
            pairs = _certified(certificates, pairs, held) + pairs
            # Copies, because a connection sets the signature algorithm on the pair.
            yield [copy.copy(pair) for pair in {p.public_data: p for p in pairs}.values()]

    async def _pairs(
        self, path: str, held: Sequence[asyncssh.SSHKeyPair], passphrase: Secret | None
    ) -> Sequence[asyncssh.SSHKeyPair]:
        async with self._lock:
            file = self._files[path] = await asyncio.to_thread(_read, path, self._files.get(path))
            in_agent = [pair for pair in held if _plain_key(pair) == file.public]
            # A security key's file holds only a handle, and it is the agent that has the device.
            if in_agent and (not file.pairs or file.pairs[0].algorithm.startswith(b"sk-")):
                return in_agent
            if file.pairs:
                return file.pairs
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
    if file.failure and file.failure[0] == passphrase and now() < file.failure[1]:
        raise file.failure[2]
    try:
        text = await reveal(passphrase, "ssh_passphrase", file.path)
        with contextlib.suppress(*_UNREADABLE):
            file.pairs = await asyncio.to_thread(_parse, file.path, text)
            return file.pairs
        raise ConfigError(f"auth.ssh_passphrase does not open the SSH key {file.path}")
    except ConfigError as error:
        file.failure = passphrase, now() + _FAILURE_KEPT_S, error
        raise


def _read(path: str, cached: _KeyFile | None) -> _KeyFile:
    # As for ssh, the public half alone will do when an agent has the key.
    if not os.path.exists(path) and os.path.exists(f"{path}.pub"):
        path += ".pub"
    try:
        status = os.stat(path)
        stamp = status.st_mtime_ns, status.st_size
        if cached is not None and cached.stamp == stamp:
            return cached
        file = _KeyFile(path, stamp, None)
        try:
            file.pairs = _parse(path, None)
            file.public = file.pairs[0].key_public_data
        except ValueError as error:
            file.encrypted = "passphrase" in str(error).lower()
    except FileNotFoundError:
        raise ConfigError(f"the SSH key {path} does not exist; check ssh_private_key") from None
    except OSError as error:
        raise ConfigError(f"cannot read the SSH key {path}: {error.strerror}") from None
    for source in (path, f"{path}.pub"):
        with contextlib.suppress(*_UNREADABLE):
            file.public = file.public or asyncssh.read_public_key(source).public_data
    with contextlib.suppress(*_UNREADABLE):
        file.public = file.public or asyncssh.read_certificate(path).key.public_data
    return file


def _parse(path: str, passphrase: str | None) -> Sequence[asyncssh.SSHKeyPair]:
    # Proving that the user's own RSA key is sound would hold the interpreter for a long time.
    key = asyncssh.read_private_key(path, passphrase, unsafe_skip_rsa_key_validation=True)
    return asyncssh.load_keypairs([key])


def _plain_key(pair: asyncssh.SSHKeyPair) -> bytes:
    """The public key of an agent's entry, which may be a certificate for it."""
    with contextlib.suppress(*_UNREADABLE):
        if pair.has_cert:
            line = pair.algorithm + b" " + base64.b64encode(pair.public_data)
            return asyncssh.import_certificate(line).key.public_data
    return pair.key_public_data


def _certificates(files: Sequence[str]) -> list[asyncssh.SSHCertificate]:
    found = []
    for file in files:
        with contextlib.suppress(*_UNREADABLE):
            found.append(asyncssh.read_certificate(file))
    return found


def _certified(
    certificates: Sequence[asyncssh.SSHCertificate],
    pairs: Sequence[asyncssh.SSHKeyPair],
    held: Sequence[asyncssh.SSHKeyPair],
) -> list[asyncssh.SSHKeyPair]:
    """Each certificate with a key that can sign for it, from a file or from the agent."""
    found = []
    for certificate in certificates:
        for pair in (*pairs, *held):
            if pair.key_public_data == certificate.key.public_data:
                found.append(copy.copy(pair))
                found[-1].set_certificate(certificate)
                break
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
