"""Image names, and the logins that `docker login` has stored for their registries."""

from __future__ import annotations

import asyncio
import base64
import json
import logging
import re
import shlex
from collections.abc import AsyncIterator, Sequence
from typing import Any

import attrs

from raycluster_sdk.errors import CommandError
from raycluster_sdk.runners.engine.login_shell import ask_login_shell
from raycluster_sdk.runners.engine.replies import json_object
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script

_log = logging.getLogger("raycluster_sdk")

_HUB = "docker.io"
_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_TIMEOUT_S = 20
_PODMAN_FILES = (
    '"${REGISTRY_AUTH_FILE:-${XDG_RUNTIME_DIR:-/run/user/$UID}/containers/auth.json}" '
    '"/run/containers/$UID/auth.json" "${XDG_CONFIG_HOME:-$HOME/.config}/containers/auth.json"'
)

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


@attrs.frozen
class LoginStore:
    """One machine's `config.json`, in `folder`, and its credential helpers."""

    runner: CommandRunner
    name: str
    folder: str
    podman: bool = False
    # A host's helpers need the PATH and the variables of a login; the caller's have them already.
    needs_login_shell: bool = False

    async def find(self, registry: str) -> Login | None:
        files = f"{_PODMAN_FILES if self.podman else ''} {shlex.quote(self.folder)}/config.json"
        script = f"for file in {files}; do cat \"$file\" 2>/dev/null; printf '\\0'; done"
        output = await run_script(self.runner, self.name, "reading registry logins", script)
        for text in output.split(b"\0"):
            if login := await self._find_in(json_object(text), registry):
                return login | {"serveraddress": _HUB_SERVER if registry == _HUB else registry}
        return None

    async def _find_in(self, config: dict[str, Any], registry: str) -> Login | None:
        helper = _entry(config.get("credHelpers"), registry)
        if helper is None:
            helper = config.get("credsStore")
        login = await self._ask_helper(str(helper), registry) if helper else None
        return login or _stored_login(_entry(config.get("auths"), registry))

    async def _ask_helper(self, helper: str, registry: str) -> Login | None:
        server = shlex.quote(_HUB_SERVER if registry == _HUB else registry)
        program = shlex.quote(f"docker-credential-{helper}")
        script = f"printf %s {server} | {program} get 2>/dev/null; printf '\\0'"
        purpose = "asking a credential helper"
        try:
            async with asyncio.timeout(_HELPER_TIMEOUT_S):
                if self.needs_login_shell:
                    text = "".join(await ask_login_shell(self.runner, self.name, purpose, script))
                else:
                    output = await run_script(self.runner, self.name, purpose, script)
                    text = output[:-1].decode(errors="replace")
        except (TimeoutError, CommandError):
            text = ""
        match json_object(text):
            case {"Username": "<token>", "Secret": str(token)}:
                return {"identitytoken": token}
            case {"Username": str(user), "Secret": str(password)} if password:
                return {"username": user, "password": password}
        _log.debug("%s on %s gave no login for %s", program, self.name, registry)
        return None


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
