"""What `~/.ssh/config` and the known_hosts files say about a host. Reads files, so not async."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Any

import asyncssh
import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.known_hosts import KnownHost, look_up

_USER_FILES = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_GLOBAL_FILES = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")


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
    try:
        options = asyncssh.SSHClientConnectionOptions(
            config=[file] if os.access(file, os.R_OK) else None,
            host=address,
            port=port or (),
            username=user or (),
            # Keys are loaded elsewhere, once for all hosts.
            client_keys=None,
            agent_identities=None,
            x509_trusted_certs=None,
            x509_trusted_cert_paths=None,
            proxy_command=None,
        )
        if options.config.has_match_final():
            options.update(reload=True, final=True)
    except (ValueError, OSError) as error:
        raise ConfigError(f"cannot use the SSH settings for {address} ({file}): {error}") from None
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
