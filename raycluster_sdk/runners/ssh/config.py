"""What `ssh -G` and the known_hosts files say about a host, in the form a login needs."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import getpass
import hashlib
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import asyncssh
import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.platform import kill_with_children
from raycluster_sdk.runners.process import watch_exit
from raycluster_sdk.runners.ssh.known_hosts import KnownHost, look_up

_USER_FILES = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_GLOBAL_FILES = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
# The settings whose values asyncssh reads and applies by itself.
_FOR_ASYNCSSH = re.compile(
    "addressfamily|bindaddress|ciphers|compression|enablesshkeysign|gssapi.*|macs|rekeylimit"
    "|sendenv|tcpkeepalive|.*algorithms|.*authentications?"
)
# ssh prints several files on one line, without quotes.
_NEXT_FILE = re.compile(r" (?=[/~%$]|\w:[\\/]|__PROGRAMDATA__)")
_AT_ONCE = 16
_TIMEOUT_S = 120

Printed = dict[str, list[str]]


@attrs.frozen
class HostSettings:
    """`changed` holds the lines of `ssh -G` that differ from ssh's defaults, by keyword."""

    alias: str
    hostname: str
    user: str
    port: int
    changed: Mapping[str, list[str]] = attrs.field(factory=dict, repr=False)

    def value(self, keyword: str, default: str = "") -> str:
        return self.changed.get(keyword, [default])[0]

    def is_on(self, keyword: str) -> bool:
        return self.value(keyword) in ("yes", "true")

    def paths(self, keyword: str) -> list[str]:
        """For the settings that ssh prints as they were written."""
        paths = (self.fill(text) for text in self.changed.get(keyword, ()) if text != "none")
        return [os.path.expanduser(os.path.expandvars(path)) for path in paths]

    def command(self, text: str) -> str:
        """Fill in the tokens of a shell command. Its variables are left to the shell."""
        return self.fill(text, quoted="" if sys.platform == "win32" else "hknr")

    def fill(self, text: str, quoted: str = "") -> str:
        if "%" not in text:
            return text
        here = socket.gethostname()
        tokens = {
            "%": "%",
            "d": str(Path.home()),
            "h": self.hostname,
            "i": "0" if sys.platform == "win32" else str(os.getuid()),
            "j": re.sub(r".*[,@]|:\d+$|[][]", "", self.value("proxyjump")),
            "k": self.value("hostkeyalias", self.alias),
            "L": here.partition(".")[0],
            "l": here,
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
            "u": _local_user() if "%u" in text else "",
        }
        connection = "".join(tokens[token] for token in "lhprj").encode(errors="replace")
        tokens["C"] = hashlib.sha1(connection, usedforsecurity=False).hexdigest()
        tokens |= {token: shlex.quote(tokens[token]) for token in quoted}
        return re.sub("%(.)", lambda found: tokens.get(found[1], found[0]), text)


@attrs.frozen
class Target:
    """A host with everything resolved. For an agent, None is no agent and "" is Windows' own."""

    settings: HostSettings
    options: asyncssh.SSHClientConnectionOptions
    known_host: KnownHost
    user_known_hosts: list[Path]
    identity_files: list[str]
    certificate_files: list[str]
    agent: str | None
    forwarded_agent: str | None

    def __str__(self) -> str:
        return f"{self.options.host} port {self.options.port}"


class Resolver:
    """Asks `ssh -G` about hosts, if the user has an SSH config."""

    def __init__(self) -> None:
        # One thread at a time: each busy one takes the interpreter from the event loop in turn.
        self._reading = asyncio.Lock()
        self._running = asyncio.Semaphore(_AT_ONCE)
        self._defaults: Printed = {}

    async def resolve(
        self, address: str, user: str | None, port: int | None, default_user: str | None = None
    ) -> Target:
        """`default_user` applies where neither `user` nor the file names one."""
        file = Path.home() / ".ssh" / "config"
        try:
            if os.access(file, os.R_OK):
                settings = await self._read(file, address, user, port, default_user)
            else:
                user = user or default_user or _local_user()
                settings = HostSettings(address, address.lower(), user, port or 22)
            async with self._reading:
                return await asyncio.to_thread(_target, settings)
        except (ValueError, OSError) as error:
            raise ConfigError(f"cannot use {file} for {address}: {error}") from None

    async def _read(
        self, file: Path, address: str, user: str | None, port: int | None, default_user: str | None
    ) -> HostSettings:
        async with self._reading:
            self._defaults = self._defaults or await _ask_ssh(Path(os.devnull), "host")
        given = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
        async with self._running:
            said = await _ask_ssh(file, address, *given)
            if not user and default_user and said["user"] == self._defaults["user"]:
                # Whether the file names that user shows only once a last line names another.
                with tempfile.TemporaryDirectory(prefix="raycluster-") as folder:
                    last = f'\nHost *\nUser "{default_user}"\n'.encode()
                    (copy := Path(folder, "config")).write_bytes(file.read_bytes() + last)
                    said = await _ask_ssh(copy, address, *given)
        changed = {key: lines for key, lines in said.items() if lines != self._defaults.get(key)}
        hostname, user, number = (said[key][0] for key in ("hostname", "user", "port"))
        return HostSettings(address, hostname, user, int(number), changed)


def user_shell() -> str | None:
    """The shell that ssh would give the config's commands to; None for the system's own."""
    shell = os.environ.get("SHELL", "")
    # A service account's shell runs nothing.
    usable = os.access(shell, os.X_OK) and Path(shell).name not in ("nologin", "false")
    return shell if usable and sys.platform != "win32" else None


async def _ask_ssh(file: Path, address: str, *options: str) -> Printed:
    # Files, since what a `Match exec` leaves in the background would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                ["ssh", "-GT", "-F", file, *options, "--", address],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**os.environ, "SHELL": user_shell() or "/bin/sh"},
                start_new_session=True,
            )
        except FileNotFoundError:
            raise ValueError(
                "it takes the `ssh` program to read it, and there is none on the PATH; install "
                "OpenSSH's client, or move the file away and put its settings under `auth`"
            ) from None
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await watch_exit(process).wait()
        except TimeoutError:
            raise ValueError(f"`ssh -G` ran for over {_TIMEOUT_S} s; see its Match exec") from None
        finally:
            kill_with_children(process)
        stream = errors if process.returncode else output
        stream.seek(0)
        lines = os.fsdecode(stream.read()).splitlines()
    if process.returncode:
        if file.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):
            lines.append("save it as UTF-8 without a byte order mark")
        raise ValueError(f"ssh says: {'; '.join(lines[-5:])}")
    printed: Printed = {}
    for keyword, _, value in (line.partition(" ") for line in lines):
        printed.setdefault(keyword, []).append(value)
    return printed


def _target(settings: HostSettings) -> Target:
    def files(keyword: str, default: tuple[str, ...]) -> list[Path]:
        names = _NEXT_FILE.split(text) if (text := settings.value(keyword)) else default
        return [Path(_at_home(name)) for name in names if name != "none"]

    own = files("userknownhostsfile", _USER_FILES)
    every = own + files("globalknownhostsfile", _GLOBAL_FILES)
    alias = settings.value("hostkeyalias")
    known = look_up(every, alias, 22) if alias else look_up(every, settings.hostname, settings.port)
    agent = _agent(settings.value("identityagent", "SSH_AUTH_SOCK"))
    forwarded = settings.value("forwardagent", "none")
    return Target(
        settings,
        _options(settings),
        known,
        own,
        identity_files=settings.paths("identityfile"),
        certificate_files=settings.paths("certificatefile"),
        agent=agent,
        forwarded_agent=agent if settings.is_on("forwardagent") else _agent(forwarded),
    )


def _at_home(path: str) -> str:
    """For a path that ssh has filled in. It takes the home from the user database, not $HOME."""
    if sys.platform != "win32" and not os.path.exists(path):
        import pwd

        with contextlib.suppress(KeyError, ValueError):
            theirs = Path(pwd.getpwuid(os.getuid()).pw_dir)
            if not Path.home().is_relative_to(theirs):
                return str(Path.home() / Path(path).relative_to(theirs))
    return os.path.expanduser(path)


def _agent(value: str) -> str | None:
    if value == "SSH_AUTH_SOCK":
        return os.environ.get(value) or ("" if sys.platform == "win32" else None)
    if re.fullmatch(r"\$(\w+|\{\w+\})", value):
        return os.environ.get(value.strip("${}")) or None
    return None if value == "none" else _at_home(value)


def _options(settings: HostSettings) -> asyncssh.SSHClientConnectionOptions:
    text = "".join(
        f"{keyword} {value}\n"
        for keyword, values in settings.changed.items()
        if _FOR_ASYNCSSH.fullmatch(keyword)
        for value in values
    )
    if not text:
        return _parse(settings, None)
    # Only from a file does asyncssh skip the algorithms that it lacks.
    with tempfile.TemporaryDirectory(prefix="raycluster-") as folder:
        (file := Path(folder, "config")).write_text(text, errors="replace")
        return _parse(settings, file)


def _parse(settings: HostSettings, file: Path | None) -> asyncssh.SSHClientConnectionOptions:
    return asyncssh.SSHClientConnectionOptions(
        config=[file] if file else None,
        host=settings.hostname,
        port=settings.port,
        username=settings.user,
        env=settings.changed.get("setenv", ()),
        # Keys are loaded elsewhere, once for all hosts.
        client_keys=None,
        client_certs=[],
        agent_identities=None,
        x509_trusted_certs=None,
        x509_trusted_cert_paths=None,
    )


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise ValueError("this process has no user name; set the variable USER") from None
