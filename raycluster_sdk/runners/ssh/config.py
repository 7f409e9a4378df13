"""What `~/.ssh/config` and the known_hosts files say about a host, in the form a login needs."""

from __future__ import annotations

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import asyncssh
import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.platform import kill_with_children
from raycluster_sdk.runners.process import watch_exit
from raycluster_sdk.runners.ssh.config_file import HostSettings
from raycluster_sdk.runners.ssh.known_hosts import KnownHost, look_up

_USER_FILES = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_GLOBAL_FILES = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
# The settings whose values asyncssh reads and applies by itself.
_FOR_ASYNCSSH = re.compile(
    "addressfamily|bindaddress|ciphers|compression|enablesshkeysign|gssapi.*|macs|rekeylimit"
    "|sendenv|setenv|tcpkeepalive|.*algorithms|.*authentications?"
)
_COMMANDS_AT_ONCE = 16
_COMMAND_TIMEOUT_S = 120
# Hosts that connect together share one run of a `Match exec` command.
_ANSWER_KEPT_S = 2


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


class _NeedsCommand(Exception):
    """Reading stops here until the command of a `Match exec` has been run."""


class Resolver:
    """Reads the files in a thread, and runs `Match exec` commands outside it, many at a time."""

    def __init__(self) -> None:
        # One thread at a time: each busy one takes the interpreter from the event loop in turn.
        self._reading = asyncio.Lock()
        self._running = asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._answers: dict[str, tuple[float, bool]] = {}

    async def resolve(
        self, address: str, user: str | None, port: int | None, default_user: str | None = None
    ) -> Target:
        """`default_user` applies where neither `user` nor the file names one."""
        file = Path.home() / ".ssh" / "config"
        answers: dict[str, bool] = {}
        began = time.monotonic()
        try:
            while True:
                try:
                    async with self._reading:
                        target = await asyncio.to_thread(_read, file, address, user, port, answers)
                except _NeedsCommand as needed:
                    answers[str(needed)] = await self._succeeds(str(needed), began)
                    continue
                if user or not default_user or target.settings.first("user"):
                    return target
                user = default_user
        except (ValueError, OSError) as error:
            raise ConfigError(f"cannot use {file} for {address}: {error}") from None

    async def _succeeds(self, command: str, since: float) -> bool:
        async with self._turns[command]:
            known = self._answers.get(command)
            if known is None or known[0] < since - _ANSWER_KEPT_S:
                async with self._running:
                    answer = await _run(command)
                known = self._answers[command] = time.monotonic(), answer
            return known[1]


def user_shell() -> str | None:
    """The shell that ssh would give the config's commands to; None for the system's own."""
    shell = os.environ.get("SHELL", "")
    # A service account's shell runs nothing.
    usable = os.access(shell, os.X_OK) and Path(shell).name not in ("nologin", "false")
    return shell if usable and sys.platform != "win32" else None


async def _run(command: str) -> bool:
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command,
        shell=True,
        executable=user_shell(),
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(_COMMAND_TIMEOUT_S):
            await watch_exit(process).wait()
    except TimeoutError:
        raise ValueError(f"a Match exec command ran for over {_COMMAND_TIMEOUT_S} s") from None
    finally:
        kill_with_children(process)
    return process.returncode == 0


def _read(
    file: Path, address: str, user: str | None, port: int | None, answers: Mapping[str, bool]
) -> Target:
    def succeeds(command: str) -> bool:
        if command not in answers:
            raise _NeedsCommand(command)
        return answers[command]

    settings = HostSettings(address, user, port, succeeds)
    settings.read(file if os.access(file, os.R_OK) else Path(os.devnull))

    def files(keyword: str, default: tuple[str, ...]) -> list[Path]:
        names = settings.paths(keyword) if settings.first(keyword) else default
        return [Path(os.path.expanduser(name)) for name in names]

    own = files("userknownhostsfile", _USER_FILES)
    every = own + files("globalknownhostsfile", _GLOBAL_FILES)
    alias = settings.value("hostkeyalias")
    known = look_up(every, alias, 22) if alias else look_up(every, settings.hostname, settings.port)
    agent = _agent(settings, "identityagent")
    forward = settings.value("forwardagent", "no").lower()
    if forward in ("yes", "true", "no", "false"):
        forwarded = agent if settings.is_on("forwardagent") else None
    else:
        forwarded = _agent(settings, "forwardagent")
    return Target(
        settings,
        _options(settings),
        known,
        own,
        identity_files=settings.paths("identityfile", every_line=True),
        certificate_files=settings.paths("certificatefile", every_line=True),
        agent=agent,
        forwarded_agent=forwarded,
    )


def _agent(settings: HostSettings, keyword: str) -> str | None:
    value = settings.value(keyword, "SSH_AUTH_SOCK")
    if value == "SSH_AUTH_SOCK":
        return os.environ.get(value) or ("" if sys.platform == "win32" else None)
    if re.fullmatch(r"\$(\w+|\{\w+\})", value):
        return os.environ.get(value.strip("${}")) or None
    return next(iter(settings.paths(keyword)), None)


def _options(settings: HostSettings) -> asyncssh.SSHClientConnectionOptions:
    lines = [line for line in settings.lines if _FOR_ASYNCSSH.fullmatch(line.keyword)]
    if not lines:
        return _parse(settings, None)
    # Only from a file does asyncssh skip the algorithms that it lacks.
    with tempfile.TemporaryDirectory(prefix="raycluster-") as folder:
        file = Path(folder, "config")
        file.write_text(
            "".join(f"{line.keyword} {line.text}\n" for line in lines), errors="replace"
        )
        try:
            return _parse(settings, file)
        except ValueError as error:
            if found := re.fullmatch(rf"{re.escape(str(file))} line (\d+): (.*)", str(error)):
                raise lines[int(found[1]) - 1].error(found[2]) from None
            raise


def _parse(settings: HostSettings, file: Path | None) -> asyncssh.SSHClientConnectionOptions:
    return asyncssh.SSHClientConnectionOptions(
        config=[file] if file else None,
        host=settings.hostname,
        port=settings.port,
        username=settings.user,
        # Keys are loaded elsewhere, once for all hosts.
        client_keys=None,
        client_certs=[],
        agent_identities=None,
        x509_trusted_certs=None,
        x509_trusted_cert_paths=None,
    )
