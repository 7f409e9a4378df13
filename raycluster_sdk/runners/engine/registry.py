"""Image names, and the logins that `docker login` has stored for their registries."""

from __future__ import annotations

import abc
import asyncio
import base64
import contextlib
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from raycluster_sdk.errors import CommandError
from raycluster_sdk.runners.engine.address import config_folder, runtime_folder
from raycluster_sdk.runners.engine.login_shell import ask_login_shell
from raycluster_sdk.runners.engine.replies import json_object
from raycluster_sdk.runners.process import capture
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import load_script, run_script

_log = logging.getLogger("raycluster_sdk")

_HUB = "docker.io"
_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_TIMEOUT_S = 20

Login = dict[str, str]


def split_image(image: str) -> tuple[str, str]:
    """The repository, and the digest or tag. Without one, the engine would pull every tag."""
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:
        repository, tag = name, "latest"
    return repository, digest or tag


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    return _host(first) if slash and (first == "localhost" or re.search("[.:A-Z]", first)) else _HUB


def _host(server: str) -> str:
    host = server.rpartition("://")[2].partition("/")[0]
    return _HUB if host in ("index.docker.io", "registry-1.docker.io") else host


class LoginStore(abc.ABC):
    """One machine's registry logins: its `config.json` files and its credential helpers."""

    async def find(self, registry: str) -> Login | None:
        """The login for `registry`, in the form of the Engine API, or None."""
        server = _HUB_SERVER if registry == _HUB else registry
        for text in await self._read_files():
            config = json_object(text)
            helper = _entry(config.get("credHelpers"), registry)
            if helper is None:
                helper = config.get("credsStore")
            login = await self._ask(f"docker-credential-{helper}", server) if helper else None
            if login := login or _stored_login(_entry(config.get("auths"), registry)):
                return login | {"serveraddress": server}
        return None

    @abc.abstractmethod
    async def _read_files(self) -> Sequence[bytes]: ...

    @abc.abstractmethod
    async def _run_helper(self, program: str, server: str) -> str: ...

    async def _ask(self, program: str, server: str) -> Login | None:
        text = ""
        with contextlib.suppress(OSError, ValueError, CommandError):
            async with asyncio.timeout(_HELPER_TIMEOUT_S):
                text = await self._run_helper(program, server)
        match json_object(text):
            case {"Username": "<token>", "Secret": str(token)}:
                return {"identitytoken": token}
            case {"Username": str(user), "Secret": str(password)} if password:
                return {"username": user, "password": password}
        _log.debug("%s gave no login for %s", program, server)
        return None


@attrs.frozen
class CallerLogins(LoginStore):
    """The logins of the calling machine, which need not have a shell."""

    podman: bool = False

    async def _read_files(self) -> Sequence[bytes]:
        return await asyncio.to_thread(lambda: [_read_or_empty(path) for path in self._paths()])

    def _paths(self) -> list[Path]:
        docker = config_folder() / "config.json"
        if not self.podman:
            return [docker]
        settings = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        uid = 0 if sys.platform == "win32" else os.getuid()
        return [
            Path(
                os.environ.get("REGISTRY_AUTH_FILE") or f"{runtime_folder()}/containers/auth.json"
            ),
            Path(f"/run/containers/{uid}/auth.json"),
            Path(settings, "containers", "auth.json"),
            docker,
        ]

    async def _run_helper(self, program: str, server: str) -> str:
        return (await capture([program, "get"], server.encode())).stdout.decode(errors="replace")


@attrs.frozen
class HostLogins(LoginStore):
    """The logins of a host's user, whose `config.json` is in `folder`; with `sudo`, root's too."""

    runner: CommandRunner
    name: str
    folder: str
    podman: bool = False
    sudo: bool = False

    async def _read_files(self) -> Sequence[bytes]:
        words = ["podman" if self.podman else "docker", self.folder, "sudo" if self.sudo else ""]
        script = f"set -- {shlex.join(words)}\n{load_script('runners', 'read_logins')}"
        output = await run_script(self.runner, self.name, "reading registry logins", script)
        return output.split(b"\0")

    async def _run_helper(self, program: str, server: str) -> str:
        script = f"printf %s {shlex.quote(server)} | {shlex.quote(program)} get; printf '\\0'"
        # A helper needs the PATH and the variables of a login.
        answer = await ask_login_shell(self.runner, self.name, "asking a credential helper", script)
        return "".join(answer)


def _read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


async def auth_headers(stores: Sequence[LoginStore], image: str) -> AsyncIterator[dict[str, str]]:
    """Request headers to try in turn: each store's login, then none, as a login may be stale."""
    tried = []
    for store in stores:
        login = await store.find(registry_of(image))
        if login and login not in tried:
            tried.append(login)
            yield {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(login).encode()).decode()}
    yield {}


def _entry(by_server: object, registry: str) -> Any:
    if not isinstance(by_server, dict):
        return None
    similar = (entry for server, entry in by_server.items() if _host(server) == registry)
    return by_server.get(registry, next(similar, None))


def _stored_login(entry: object) -> Login | None:
    if not isinstance(entry, dict):
        return None
    keys = ("username", "password", "identitytoken", "registrytoken")
    login = {key: str(entry[key]) for key in keys if entry.get(key)}
    if entry.get("auth"):
        try:
            login["username"], login["password"] = (
                base64.b64decode(str(entry["auth"])).decode().split(":", 1)
            )
        except ValueError:
            return None
    return login or None
