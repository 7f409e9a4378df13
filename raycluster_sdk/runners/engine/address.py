"""Finding a container engine, from this machine or on a host."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from raycluster_sdk.errors import EngineError
from raycluster_sdk.runners.engine.login_shell import ask_login_shell
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.script import run_script

_DOCKER_SOCKET = "/var/run/docker.sock"
_PODMAN_SOCKET = "/run/podman/podman.sock"

_FIND = r"""
folder=${DOCKER_CONFIG:-$HOME/.docker} run=${XDG_RUNTIME_DIR:-/run/user/$UID} url=$DOCKER_HOST
if [ "$1" = podman ]; then
    [[ $url = *podman* ]] || url=
    url=${CONTAINER_HOST:-$url}
    set -- "$run/podman/podman.sock" "$3"
else
    if [ -z "$url" ] && { [ "$DOCKER_CONTEXT" ] || grep -qs currentContext "$folder/config.json"; }
    then
        url=$(command docker context inspect --format '{{.Endpoints.docker.Host}}')
    fi
    set -- "$run/docker.sock" "$2" "$HOME/.docker/run/docker.sock"
fi
[[ $url = unix://* ]] && set -- "${url#unix://}"
state=missing found=$1
for path; do
    if [ -S "$path" ] && [ -w "$path" ]; then state=open found=$path; break; fi
    if [ -S "$path" ]; then state=closed found=$path; fi
done
printf '%s\0' "$url" "$DOCKER_TLS_VERIFY" "$state" "$found" "$*" "$folder" "$(id -un)"
"""
_IS_LISTENING = r"""
if command -v perl >/dev/null; then
    perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0);
        print connect(S, pack_sockaddr_un($ARGV[0])) ? "yes" : "no"' "$1"
elif command -v python3 >/dev/null; then
    python3 -c 'import socket as s, sys
print("no" if s.socket(s.AF_UNIX).connect_ex(sys.argv[1]) else "yes", end="")' "$1"
fi || :
"""


@attrs.frozen
class Endpoint:
    address: Address
    tls: ssl.SSLContext | None = None


@attrs.frozen
class SshEndpoint:
    destination: str
    socket: str | None


def start_remedy(podman: bool) -> str:
    if podman:
        return (
            "install Podman and enable its socket (`systemctl --user enable --now podman.socket`, "
            "without --user for root)"
        )
    return "install Docker and start it (`sudo systemctl start docker`), or set docker.use_podman"


def _no_engine(name: str, looked_at: str, podman: bool) -> EngineError:
    return EngineError(f"no container engine on {name} (tried {looked_at}); {start_remedy(podman)}")


def _no_permission(name: str, path: str, user: str) -> EngineError:
    return EngineError(
        f"no permission to use {path} on {name}; add the user to the group that owns it "
        f"(`sudo usermod -aG docker {user}`) and log in again, or run a rootless engine"
    )


async def find_on_host(
    runner: CommandRunner, name: str, podman: bool, socket: str | None = None
) -> tuple[Address, str]:
    """The engine's address as the host sees it, and the folder of the host's `config.json`."""
    script = f"set -- {'podman' if podman else 'docker'} {_DOCKER_SOCKET} {_PODMAN_SOCKET}\n"
    if socket:
        script += f"{'CONTAINER' if podman else 'DOCKER'}_HOST=unix://{shlex.quote(socket)}\n"
    answer = await ask_login_shell(runner, name, "looking for a container engine", script + _FIND)
    url, tls, state, path, looked_at, folder, user = answer
    if url.startswith("tcp://") and not tls:
        return _tcp_address(url, tls=False), folder
    if url and not url.startswith("unix://"):
        raise EngineError(
            f"the login on {name} selects the engine at {_public(url)}, which cannot be reached "
            "through that host; set DOCKER_HOST there to the host's own unix:// socket"
        )
    if state == "missing":
        raise _no_engine(name, looked_at, podman)
    if state == "closed":
        raise _no_permission(name, path, user)
    return path, folder


async def explain_silence(
    runner: CommandRunner, name: str, address: Address, podman: bool
) -> EngineError:
    """Why a socket cannot be forwarded. sshd gives the same answer for every cause."""
    script = f"set -- {shlex.quote(address)}\n{_IS_LISTENING}" if isinstance(address, str) else ":"
    listening = await run_script(runner, name, "checking the engine's socket", script)
    place = address if isinstance(address, str) else f"{address[0]}:{address[1]}"
    stopped = f"nothing listens on {place}; {start_remedy(podman)}"
    forbidden = (
        f"sshd does not forward connections to {place}; set `AllowStreamLocalForwarding yes`, "
        "`AllowTcpForwarding yes` and `DisableForwarding no` in sshd_config, and let the key in "
        "authorized_keys forward ports"
    )
    causes = {b"yes": forbidden, b"no": stopped}
    cause = causes.get(listening, f"either {stopped}. Or {forbidden}")
    return EngineError(f"the container engine on {name} does not answer: {cause}")


def config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker").absolute()


def find_from_client(host: str | None, podman: bool) -> tuple[str, Endpoint | SshEndpoint]:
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
    if not url or url.startswith("unix://"):
        return "this machine", Endpoint(_local_socket(url.removeprefix("unix://"), podman))
    if url.startswith("ssh://"):
        destination, slash, path = url.removeprefix("ssh://").partition("/")
        if destination and ":" not in destination.rpartition("@")[0]:
            return destination, SshEndpoint(destination, slash + path if path else None)
        raise _bad_address(url)
    address = _tcp_address(url if "://" in url else f"tcp://{url}", tls=tls_folder is not None)
    return _public(url), Endpoint(address, _tls(tls_folder, verify) if tls_folder else None)


def _local_socket(given: str, podman: bool) -> str:
    run = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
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
        raise _no_permission("this machine", present[0], "$USER")
    raise _no_engine("this machine", " ".join(paths), podman)


def _public(url: str) -> str:
    scheme, separator, rest = url.rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _bad_address(url: str) -> EngineError:
    return EngineError(
        f"{_public(url)} is not the address of an engine; write unix:///PATH, tcp://HOST:PORT or "
        "ssh://USER@HOST:PORT, without a password"
    )


def _tcp_address(url: str, tls: bool) -> Address:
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
