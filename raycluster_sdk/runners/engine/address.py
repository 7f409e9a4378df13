"""Finding the container engine that the caller's own `docker` would use."""

from __future__ import annotations

import hashlib
import json
import os
import ssl
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from raycluster_sdk.errors import EngineError
from raycluster_sdk.runners.platform import require_posix
from raycluster_sdk.runners.protocol import Address

_DOCKER_SOCKET = "/var/run/docker.sock"
_PODMAN_SOCKET = "/run/podman/podman.sock"


@attrs.frozen
class Endpoint:
    """An engine that the caller connects to directly."""

    address: Address
    tls: ssl.SSLContext | None = None


@attrs.frozen
class SshEndpoint:
    """An engine behind `ssh://destination`. Without `socket`, the host's login chooses it."""

    destination: str
    socket: str | None


@attrs.frozen
class SudoEndpoint:
    """The caller's own engine, through `sudo -n`. Without `socket`, it is root's default."""

    socket: str | None


def start_remedy(podman: bool) -> str:
    if podman:
        return (
            "install Podman and enable its socket (`systemctl --user enable --now podman.socket`, "
            "without --user for root)"
        )
    return "install Docker and start it (`sudo systemctl start docker`), or set docker.use_podman"


def no_engine(name: str, looked_at: str, podman: bool) -> EngineError:
    return EngineError(f"no container engine on {name} (tried {looked_at}); {start_remedy(podman)}")


def no_permission(name: str, path: str, user: str) -> EngineError:
    return EngineError(
        f"no permission to use {path} on {name}; add the user to the group that owns it "
        f"(`sudo usermod -aG docker {user}`) and log in again, set `docker.sudo: true` if "
        "`sudo` runs the engine's command without a password, or run a rootless engine"
    )


def runtime_folder() -> str:
    """Where a rootless engine keeps its socket and its logins."""
    uid = 0 if sys.platform == "win32" else os.getuid()
    return os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}"


def config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker").absolute()


def find_from_client(
    host: str | None, podman: bool, sudo: bool = False
) -> tuple[str, Endpoint | SshEndpoint | SudoEndpoint]:
    """The engine that the Docker CLI would use, and a name for it. Reads files."""
    url = os.environ.get("DOCKER_HOST", "")
    if podman:
        url = os.environ.get("CONTAINER_HOST") or (url if "podman" in url else "")
    url = host or url
    tls_folder, verify = None, bool(os.environ.get("DOCKER_TLS_VERIFY"))
    if verify or os.environ.get("DOCKER_TLS"):
        tls_folder = Path(os.environ.get("DOCKER_CERT_PATH") or config_folder())
    if not url and not podman and (context := _context_name()) != "default":
        url, tls_folder, verify = _read_context(context)
    if not url or url.startswith(("unix://", "npipe://")):
        require_posix("Using this machine's container engine")
    if not url or url.startswith("unix://"):
        path = url.removeprefix("unix://")
        endpoint = SudoEndpoint(path or None) if sudo else Endpoint(_local_socket(path, podman))
        return "this machine", endpoint
    if url.startswith("ssh://"):
        destination, slash, path = url.removeprefix("ssh://").partition("/")
        if destination and ":" not in destination.rpartition("@")[0]:
            return destination, SshEndpoint(destination, slash + path if path else None)
        raise _bad_address(url)
    address = tcp_address(url if "://" in url else f"tcp://{url}", tls=tls_folder is not None)
    return without_login(url), Endpoint(address, _tls(tls_folder, verify) if tls_folder else None)


def _local_socket(given: str, podman: bool) -> str:
    run = runtime_folder()
    if given:
        paths = [given]
    elif podman:
        paths = [f"{run}/podman/podman.sock", _PODMAN_SOCKET]
    else:
        paths = [_DOCKER_SOCKET, f"{run}/docker.sock", f"{Path.home()}/.docker/run/docker.sock"]
    present = [path for path in paths if os.path.exists(path)]
    for path in present:
        if os.access(path, os.W_OK):
            return path
    if present:
        raise no_permission("this machine", present[0], "$USER")
    raise no_engine("this machine", " ".join(paths), podman)


def without_login(url: str) -> str:
    scheme, separator, rest = url.rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _bad_address(url: str) -> EngineError:
    return EngineError(
        f"{without_login(url)} is not the address of an engine; write unix:///PATH, "
        "tcp://HOST:PORT or ssh://USER@HOST:PORT, without a password"
    )


def tcp_address(url: str, tls: bool) -> Address:
    try:
        parts = urlsplit(url)
        if parts.scheme == "tcp" and not parts.path.strip("/") and "@" not in parts.netloc:
            host = (parts.hostname or "localhost").encode("idna").decode()
            return host, parts.port or (2376 if tls else 2375)
    except ValueError:
        raise _bad_address(url) from None
    raise _bad_address(url)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes().strip() or b"{}")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise EngineError(f"cannot read {path} ({error}); repair or remove it") from None
    return content if isinstance(content, dict) else {}


def _context_name() -> str:
    name = os.environ.get("DOCKER_CONTEXT")
    return str(
        name or _read_json(config_folder() / "config.json").get("currentContext") or "default"
    )


def _read_context(name: str) -> tuple[str, Path | None, bool]:
    contexts, key = config_folder() / "contexts", hashlib.sha256(os.fsencode(name)).hexdigest()
    match _read_json(contexts / "meta" / key / "meta.json"):
        case {"Endpoints": {"docker": {"Host": str(url)} as endpoint}}:
            folder, verify = contexts / "tls" / key / "docker", not endpoint.get("SkipTLSVerify")
            return url, folder if folder.is_dir() or not verify else None, verify
    raise EngineError(
        f"there is no Docker context {name} in {contexts}; choose one with `docker context use` "
        "or DOCKER_CONTEXT, or set provider.host"
    )


def _tls(folder: Path, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif (folder / "ca.pem").exists():
            context.load_verify_locations(folder / "ca.pem")
        else:
            context.load_default_certs()
        if (folder / "cert.pem").exists():
            # Without a password, OpenSSL would prompt for that of an encrypted key.
            context.load_cert_chain(folder / "cert.pem", folder / "key.pem", password="")
    except OSError as error:
        raise EngineError(
            f"cannot use the TLS files in {folder} ({error}); it needs ca.pem, cert.pem and an "
            "unencrypted key.pem"
        ) from None
    return context
