"""What `~/.ssh/config` and the known_hosts files say about a host. Reads files, so not async."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
import socket
import tempfile
from pathlib import Path
from typing import Any

import asyncssh
import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.ssh.known_hosts import KnownHost, look_up

_USER_FILES = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_GLOBAL_FILES = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
_COMMAND = re.compile(r"\s*\w+Command\b", re.IGNORECASE)
_INCLUDE = re.compile(r"\s*Include[\s=]+(.*)", re.IGNORECASE)
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^"'])*?(?=\s#)""")
_DEEPEST_INCLUDE = 16


@attrs.frozen
class Target:
    alias: str
    options: asyncssh.SSHClientConnectionOptions
    known_host: KnownHost
    user_known_hosts: list[Path]

    def __str__(self) -> str:
        return f"{self.options.host} port {self.options.port}"

    def setting(self, name: str, default: object = None) -> Any:
        return self.options.config.get(name, default)

    def way_in(self) -> tuple[str | None, str | None]:
        """The ProxyJump and the ProxyCommand. As in ssh, only the one set first counts."""
        for name, value in self.options.config.get_options(False).items():
            if name in ("ProxyJump", "ProxyCommand"):
                text = str(value).lstrip("= \t") if value else None
                return (text, None) if name == "ProxyJump" else (None, text)
        return None, None

    def agent_path(self) -> str | None:
        path = self.setting("IdentityAgent", "SSH_AUTH_SOCK")
        if path and (path == "SSH_AUTH_SOCK" or path.startswith("$")):
            path = os.environ.get(path.removeprefix("$"))
        return os.path.expanduser(path) if path else None

    def expand(self, command: str) -> str:
        """Fill in the tokens of a proxy command."""
        options = self.options
        words = {"h": options.host, "p": options.port, "r": options.username, "n": self.alias}
        tokens = {"%": "%"} | {token: shlex.quote(str(word)) for token, word in words.items()}
        return re.sub("%(.)", lambda found: tokens.get(found[1], found[0]), command)


def resolve(address: str, user: str | None, port: int | None, usual_user: str | None) -> Target:
    """`usual_user` applies where neither `user` nor the file names one."""
    file = Path.home() / ".ssh" / "config"
    originals: dict[str, Path] = {}
    try:
        with contextlib.ExitStack() as copies:
            readable = os.access(file, os.R_OK)
            options = asyncssh.SSHClientConnectionOptions(
                config=[_tidy_copy(file, copies, originals)] if readable else None,
                host=address,
                port=port or (),
                username=user or (),
                # Keys are loaded elsewhere, once for all hosts.
                client_keys=None,
                client_certs=[],
                agent_identities=None,
                x509_trusted_certs=None,
                x509_trusted_cert_paths=None,
                proxy_command=None,
            )
            final = options.config.has_match_final()
            if (full_name := _canonical_name(options)) or final:
                host = full_name or address
                options.update(host=host, reload=True, canonical=bool(full_name), final=final)
    except (ValueError, OSError) as error:
        problem = str(error)
        for copy, original in originals.items():
            problem = problem.replace(copy, str(original))
        raise ConfigError(f"cannot use {file} for {address}: {problem}") from None
    config = options.config
    if usual_user and not config.get("User"):
        return resolve(address, usual_user, port, None)

    def paths(setting: str, default: tuple[str, ...]) -> list[Path]:
        names: Any = config.get(setting, default)
        return [Path(os.path.expanduser(name)) for name in names]

    own = paths("UserKnownHostsFile", _USER_FILES)
    files = own + paths("GlobalKnownHostsFile", _GLOBAL_FILES)
    alias = options.host_key_alias
    known = look_up(files, alias, 22) if alias else look_up(files, options.host, options.port)
    return Target(address, options, known, own)


def _tidy_copy(
    file: Path, copies: contextlib.ExitStack, originals: dict[str, Path], depth: int = 0
) -> str:
    """A copy for asyncssh, which trips over trailing comments and includes files in any order."""
    if depth > _DEEPEST_INCLUDE:
        raise ValueError(f"{file} includes itself")
    lines = []
    for line in file.read_text(errors="replace").splitlines():
        if not _COMMAND.match(line) and (setting := _BEFORE_COMMENT.match(line)):
            line = setting[0]
        if include := _INCLUDE.match(line):
            patterns = (
                Path.home() / ".ssh" / os.path.expanduser(p) for p in shlex.split(include[1])
            )
            found = (Path(path) for pattern in patterns for path in sorted(glob.glob(str(pattern))))
            parts = [_tidy_copy(p, copies, originals, depth + 1) for p in found if p.is_file()]
            line = shlex.join(["Include", *parts]) if parts else ""
        lines.append(line)
    descriptor, copy = tempfile.mkstemp(prefix="raycluster-")
    copies.callback(os.unlink, copy)
    with open(descriptor, "w", errors="replace") as stream:
        stream.write("\n".join(lines))
    originals[copy] = file
    return copy


def _canonical_name(options: asyncssh.SSHClientConnectionOptions) -> str | None:
    host, wanted = options.host, options.canonicalize_hostname
    proxied = options.tunnel or options.config.get("ProxyCommand")
    if not wanted or (proxied and wanted != "always"):
        return None
    if ":" in host or host.count(".") > options.canonicalize_max_dots:
        return None
    for domain in options.canonical_domains:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(f"{host}.{domain}", None)
            return f"{host}.{domain}"
    return None
