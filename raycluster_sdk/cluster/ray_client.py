"""Connecting this process to a cluster with Ray Client. The one module that imports Ray.

Ray's state is the process's, so the state here is too. These functions block.
"""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from raycluster_sdk.errors import (
    ConfigError,
    ConflictError,
    RayClusterError,
    UnreachableError,
    VersionMismatchError,
)
from raycluster_sdk.model.record import Versions

# On a head that began without our start hook, the child of Ray's proxy dies now and then. What the
# proxy then says depends on whether the child has been reaped when it looks.
_FLAKY = ("Starting Ray client server failed", "psutil.ZombieProcess", "psutil.NoSuchProcess")
_TRIES = 4
_UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


@attrs.frozen
class Server:
    """A head's Ray Client server. `start` is new each time that Ray starts there."""

    cluster: str
    node: str
    start: str | None
    address: str
    token: str | None = attrs.field(repr=False)
    versions: Versions | None


@attrs.frozen(eq=False)
class Connection:
    server: Server
    options: Mapping[str, Any] = attrs.field(repr=False)
    context: Any
    client: Any
    pid: int = attrs.field(factory=os.getpid)

    def close(self) -> None:
        """Safe to repeat, and leaves alone a connection that has since taken this one's place."""
        if self.pid != os.getpid():
            return
        from ray.util.client import ray as clients

        with _turn:
            if self in _open:
                # `context.disconnect` would do nothing for a client that has lost its server.
                before = clients.set_context(self.client)
                try:
                    clients.disconnect()
                finally:
                    clients.set_context(before)


_turn = threading.RLock()
_open: list[Connection] = []


def connect(server: Server, options: Mapping[str, Any]) -> tuple[Connection, bool]:
    """The connection, and whether it is a new one."""
    ray = _import_ray(server)
    _check_versions(server, Versions(ray.__version__, platform.python_version()))
    with _turn:
        if known := _reusable(server, options):
            return known, False
        if not (ray.is_initialized() or ray.util.client.num_connected_contexts()):
            _use_token(server.token)
        elif not options.get("allow_multiple"):
            raise ConflictError(
                "this process is already connected to Ray, with other arguments or to another"
                " cluster; call ray.shutdown() first"
            )
        elif not _has_token(server.token):
            raise ConflictError(
                "Ray has one token for the whole process, and that of cluster"
                f" {server.cluster} is another; give the clusters the same env.RAY_AUTH_TOKEN"
            )
        try:
            with _without_thread_warning(), _without_uv_hook():
                context = _init(ray, server, options)
        except BaseException:
            if not ray.util.client.num_connected_contexts():
                _reload_token()
            raise
        connection = Connection(server, options, context, context._context_to_restore)
        _track(connection)
        return connection, True


def _import_ray(server: Server) -> Any:
    try:
        import ray
        import ray.util.client.worker
    except ImportError as error:
        pin = f"=={server.versions.ray}" if server.versions else ""
        raise ConfigError(
            f"init_ray needs Ray and its client in this Python ({error});"
            f' run `pip install "ray[client]{pin}"`'
        ) from None
    return ray


def _check_versions(server: Server, ours: Versions) -> None:
    """Ray Client wants the same Ray, and the same Python but for its patch level."""
    theirs = server.versions
    if theirs is None or "RAY_IGNORE_VERSION_MISMATCH" in os.environ:
        return
    python, remedies = ".".join(theirs.python.split(".")[:2]), []
    if not ours.python.startswith(f"{python}."):
        remedies.append(f"use Python {python}")
    if ours.ray != theirs.ray:
        remedies.append(f'run `pip install "ray[client]=={theirs.ray}"` and restart Python')
    if remedies:
        raise VersionMismatchError(
            f"cluster {server.cluster} runs Ray {theirs.ray} on Python {theirs.python}, and this"
            f" process has Ray {ours.ray} on Python {ours.python}. Either set"
            " `python_env: {match_caller: true}` and call up(), or, on this machine,"
            f" {', '.join(remedies)}. Jobs from submit() need neither"
        )


def _reusable(server: Server, options: Mapping[str, Any]) -> Connection | None:
    """Running a cell again keeps its connection, or replaces one whose head has gone."""
    for each in list(_open):
        if not each.client.is_connected():
            each.close()
        elif each.server.start == server.start:
            several = options.get("allow_multiple") or each.options.get("allow_multiple")
            if not several and (each.options == options or options.get("ignore_reinit_error")):
                return each
        elif each.server.address == server.address:
            each.close()
    return None


def _init(ray: Any, server: Server, options: Mapping[str, Any]) -> Any:
    for _ in range(_TRIES):
        try:
            return ray.init(server.address, **options)
        except ConnectionAbortedError as error:
            if not any(sign in str(error) for sign in _FLAKY):
                raise RayClusterError(f"{server.node}: Ray refused the driver: {error}") from None
        except ConnectionError as error:
            reason = f"its Ray Client server gave no answer ({error})"
            raise UnreachableError(server.node, reason) from None
    advice = f". With {_UV_HOOK} set, the nodes need uv" if _wants_uv_hook() else ""
    raise UnreachableError(
        server.node,
        f"Ray failed {_TRIES} times to start a server for this client; see"
        f" ray_client_server*.err from download_logs(){advice}",
    )


def _wants_uv_hook() -> bool:
    return os.environ.get(_UV_HOOK, "").lower() in ("1", "true")


@contextlib.contextmanager
def _without_uv_hook() -> Iterator[None]:
    """Under `uv run`, Ray would upload this folder, and have the nodes `uv run` in it."""
    from ray._private import ray_constants

    before = getattr(ray_constants, _UV_HOOK, False)
    setattr(ray_constants, _UV_HOOK, before and _wants_uv_hook())
    try:
        yield
    finally:
        setattr(ray_constants, _UV_HOOK, before)


@contextlib.contextmanager
def _without_thread_warning() -> Iterator[None]:
    """Ray warns, here and from its server, that it sets no signal handler. We want none."""

    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("SIGTERM handler is not set")

    with contextlib.ExitStack() as stack:
        for name in ("ray._private.worker", "ray.util.client.logsclient"):
            logging.getLogger(name).addFilter(keep)
            stack.callback(logging.getLogger(name).removeFilter, keep)
        yield


def _track(connection: Connection) -> None:
    """Notice `ray.shutdown()` too, since a later `ray.init()` must get the caller's own token."""
    worker = connection.client.client_worker
    close = worker.close

    def close_and_forget() -> None:
        try:
            close()
        finally:
            with contextlib.suppress(ValueError):
                _open.remove(connection)
                if not _open:
                    _reload_token()

    _open.append(connection)
    worker.close = close_and_forget


def _use_token(token: str | None) -> None:
    """Ray reads the token from the environment once. Left there, it would reach every child
    process, and become the token of each cluster that this process creates."""
    wanted = {"RAY_AUTH_MODE": "token" if token else "disabled", "RAY_AUTH_TOKEN": token or ""}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        if (loader := _reload_token()) and token:
            loader.get_token_for_http_header()
    finally:
        for name in wanted.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _reload_token() -> Any:
    """Have Ray forget what it read of the environment, and return its token loader."""
    from ray._raylet import Config

    if loader := _loader():
        Config.initialize("")
        loader.reset_cache()
    return loader


def _has_token(token: str | None) -> bool:
    if (loader := _loader()) is None:
        return True
    held = loader.get_token_for_http_header().values() if loader.has_token() else ()
    return list(held) == ([f"Bearer {token}"] if token else [])


def _loader() -> Any:
    """None before Ray 2.52, which has no tokens."""
    from ray import _raylet

    kind = getattr(_raylet, "AuthenticationTokenLoader", None)
    return kind.instance() if kind else None
