"""The host key policy, applied to one attempt to connect."""

from __future__ import annotations

import asyncio
import logging
import shlex
from typing import Any

import asyncssh
from asyncssh.public_key import get_default_public_key_algs

from raycluster_sdk.runners.ssh import known_hosts
from raycluster_sdk.runners.ssh.config import Target

_log = logging.getLogger("raycluster_sdk")


class Trust:
    """`unsaved` holds the keys that the pool has accepted but that are in no file."""

    def __init__(
        self, target: Target, policy: str | None, unsaved: dict[str, asyncssh.SSHKey]
    ) -> None:
        # The SSH config can only make the default stricter.
        usual = "strict" if target.settings.is_on("stricthostkeychecking") else "accept-new"
        self._target, self._policy, self._unsaved = target, policy or usual, unsaved
        self._is_given = policy is not None
        self._known = target.known_host
        self._offered: asyncssh.SSHKey | None = None

    def options(self) -> dict[str, Any]:
        """The arguments for `asyncssh.connect`."""
        if self._policy == "off":
            return {"known_hosts": None}
        known = self._known
        chosen = self._target.settings.value("hostkeyalgorithms")
        # asyncssh asks only for the types of the keys that it is given. Another port may be another
        # sshd, so keys listed without the port are left to `accepts` where we can order the types.
        trusted = known.keys or (known.portless if chosen or known.authorities else [])
        options: dict[str, Any] = {"known_hosts": (trusted, known.authorities, known.revoked)}
        if not (chosen or trusted or known.authorities):
            usual = get_default_public_key_algs()
            listed = [name for key in known.portless for name in key.sig_algorithms]
            algorithms = dict.fromkeys([*listed, b"ssh-ed25519", *usual])
            options["server_host_key_algs"] = [
                each.decode() for each in algorithms if each in usual
            ]
        return options

    def accepts(self, key: asyncssh.SSHKey) -> bool:
        """Judge a key that asyncssh was not given."""
        if key in self._known.portless and not self._known.keys:
            return True
        self._offered = key
        if self._policy != "accept-new" or self._known.keys or self._known.authorities:
            return False
        return self._unsaved.get(self._known.name, key) == key

    async def remember(self) -> None:
        """Save a newly accepted key, once the host has proved that it holds it."""
        if self._offered is None:
            return
        name, files = self._known.name, self._target.user_known_hosts
        self._unsaved[name] = self._offered
        try:
            if files:
                await asyncio.to_thread(known_hosts.save, files[0], name, self._offered)
                self._unsaved.pop(name, None)
        except OSError as error:
            _log.info("the host key of %s was not saved: %s", name, error)

    def key_problem(self, error: Exception) -> str | None:
        """What to tell the user, if `error` is about the host's key."""
        known = self._known
        no_common_type = isinstance(error, asyncssh.KeyExchangeFailed) and "host key" in str(error)
        offered = str(error).rpartition("received ")[2]
        if no_common_type and "ssh-rsa" in offered.split(",") and "rsa-sha2" not in offered:
            return (
                "its RSA host key signs only with SHA-1; upgrade its sshd, or put "
                "`HostKeyAlgorithms +ssh-rsa` in ~/.ssh/config"
            )
        if no_common_type and self._policy != "off" and (known.keys or known.authorities):
            key = f"of type {offered}"
        elif not isinstance(error, asyncssh.HostKeyNotVerifiable):
            return None
        elif self._offered is None:
            return f"its host key was refused ({error.reason}); see your known_hosts file"
        else:
            key = self._offered.get_fingerprint()
        if known.file is not None:
            remedy = shlex.join(["ssh-keygen", "-R", known.name, "-f", str(known.file)])
            return (
                f"its host key has changed (it is now {key}). Someone may be intercepting the "
                f"connection. If the host was reinstalled, run: {remedy}"
            )
        if known.name in self._unsaved:
            return f"its host key has changed since the last connection (it is now {key})"
        if known.authorities:
            return (
                f"its host key {key} is not signed by the authority that known_hosts names for "
                "it; have it signed, or add it to known_hosts"
            )
        why = (
            "auth.host_key_policy is strict"
            if self._is_given
            else "~/.ssh/config has StrictHostKeyChecking yes"
        )
        return (
            f"its host key {key} is not in known_hosts, and {why}; check the key and add it to "
            "known_hosts, or set auth.host_key_policy to accept-new"
        )
