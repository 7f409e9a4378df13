"""A Docker or Podman engine: on this machine, over TCP, or on a host behind a runner."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import io
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from raycluster_sdk.errors import EngineError, UnreachableError
from raycluster_sdk.runners.engine.address import (
    Endpoint,
    SshEndpoint,
    SudoEndpoint,
    find_from_client,
    start_remedy,
)
from raycluster_sdk.runners.engine.batching import Batcher
from raycluster_sdk.runners.engine.on_host import reach_on_host
from raycluster_sdk.runners.engine.registry import (
    CallerLogins,
    LoginStore,
)
from raycluster_sdk.runners.engine.replies import (
    json_object,
    podman_version,
)
from raycluster_sdk.runners.engine.socket import EngineSocket
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.tunnel import Tunnel

if TYPE_CHECKING:
    import aiodocker
    import aiohttp

_OLDEST_API = (1, 41)
_CONNECT_TIMEOUT_S = 30


class EngineRefusal(EngineError):
    """The engine answered with an error. `reason` is its own wording."""

    def __init__(self, message: str, status: int, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason or message


class Engine:
    """A connection to a container engine. After a broken link, the next call connects again.

    Make one with `on_host` or `from_client`. Requests go through aiodocker, by `api`.
    The other methods do what its public API cannot, and each says why. All of them raise
    `EngineRefusal` for an error that the engine reports, and `UnreachableError` for no answer.

    Attributes:
        name: The engine's host or address, for errors.
        podman_version: Podman's major and minor version; None for Docker.
        batcher: Joins the equal requests of nodes that share this engine.
        logins: Where to look for a registry's login, in order.
        cli: For `on_host`, the command with which the host reaches this engine.
    """

    _docker: aiodocker.Docker

    def __init__(self, name: str, endpoint: Endpoint, podman: bool) -> None:
        self.name = name
        self.podman_version: tuple[int, ...] | None = None
        self.batcher = Batcher()
        self.cli: tuple[str, ...] = ()
        self._endpoint = endpoint
        self._tunnel: Tunnel | None = None
        self.logins: list[LoginStore] = [CallerLogins(podman)]
        self._resources = contextlib.AsyncExitStack()

    @classmethod
    async def on_host(
        cls, runner: CommandRunner, name: str, *, podman: bool = False, sudo: bool = False
    ) -> Engine:
        """The engine of the runner's machine. The runner stays the caller's to close."""
        return await cls._through(runner, name, podman, None, sudo)

    @classmethod
    async def from_client(
        cls,
        host: str | None,
        *,
        podman: bool = False,
        ssh: Callable[[str], CommandRunner] | None = None,
        sudo: bool = False,
    ) -> Engine:
        """The engine at `host`, or the one that the Docker CLI would use.

        `ssh` makes the runner for the `user@host:port` of an `ssh://` address, which the engine
        then owns.
        """
        name, endpoint = await asyncio.to_thread(find_from_client, host, podman, sudo)
        if isinstance(endpoint, SudoEndpoint):
            return await cls._through(ProcessRunner(), name, podman, endpoint.socket, sudo)
        if isinstance(endpoint, SshEndpoint):
            if ssh is None:
                raise EngineError(f"no SSH login is set up for {name}; use unix:// or tcp://")
            async with contextlib.AsyncExitStack() as owned:
                runner = ssh(endpoint.destination)
                owned.push_async_callback(runner.close)
                engine = await cls._through(runner, name, podman, endpoint.socket, sudo)
                owned.push_async_exit(engine._resources)
                engine._resources = owned.pop_all()
            return engine
        engine = cls(name, endpoint, podman)
        try:
            await engine._connect()
        except UnreachableError as error:
            if engine.is_local:
                raise EngineError(
                    f"the container engine at {endpoint.address} does not answer "
                    f"({error.reason}); {start_remedy(podman)}"
                ) from None
            remedy = "check the address, DOCKER_TLS_VERIFY and DOCKER_CERT_PATH"
            raise UnreachableError(name, f"{error.reason}; {remedy}") from None
        return engine

    @classmethod
    async def _through(
        cls, runner: CommandRunner, name: str, podman: bool, socket: str | None, sudo: bool
    ) -> Engine:
        found = await reach_on_host(runner, name, podman, socket, sudo)
        tunnel = Tunnel(found.sudo or found.runner, found.address)
        engine = cls(name, Endpoint(await tunnel.listen_unix()), podman)
        engine._tunnel, engine.cli = tunnel, found.cli
        engine._resources.push_async_callback(tunnel.close)
        engine.logins.insert(0, found.logins)
        try:
            await engine._connect()
        except UnreachableError as error:
            if isinstance(error.__context__, TimeoutError):
                raise
            raise await found.explain_silence() from None
        return engine

    @property
    def is_local(self) -> bool:
        """Whether `from_client` found a Unix socket on this machine."""
        return self._tunnel is None and isinstance(self._endpoint.address, str)

    @contextlib.asynccontextmanager
    async def api(
        self, purpose: str, *, missing_ok: bool = False, timeout: float = 60
    ) -> AsyncIterator[aiodocker.Docker]:
        """aiodocker's client, with a deadline and our errors.

        Args:
            purpose: Completes "the engine refused", as in "to start ray".
            missing_ok: End the block quietly if the engine has no such thing.
            timeout: Seconds for the whole block.
        """
        with self._our_errors(purpose, missing_ok):
            async with asyncio.timeout(timeout):
                yield self._docker

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        missing_ok: bool = False,
    ) -> Any:
        """Call an endpoint, or pass a parameter, for which aiodocker has no method.

        Returns the parsed reply; None if it has no JSON, or if `missing_ok` and nothing is there.
        `path` has no leading slash, version or quoting. A mapping in `params` is sent as JSON.
        """
        try:
            async with self.response(method, path, params, body, headers=headers) as response:
                content = await response.read()
        except EngineRefusal as refusal:
            if missing_ok and refusal.status == 404:
                return None
            raise
        if not content.strip() or response.content_type != "application/json":
            return None
        try:
            return json.loads(content)
        except ValueError:
            raise self._not_an_engine() from None

    async def attach(self, path: str, body: Any) -> EngineSocket:
        """POST a request that turns its connection into a stream. The caller closes it.

        aiodocker's streams cannot end their input and go on reading.
        """
        content = json.dumps(body)
        request = (
            f"POST /{self._docker.api_version}/{quote(path)} HTTP/1.1\r\nHost: localhost\r\n"
            "Connection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n\r\n{content}"
        )
        with contextlib.ExitStack() as on_failure:
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_S * 2):
                    link = await EngineSocket.connect(self._endpoint)
                    on_failure.callback(link.close)
                    await link.write(request.encode())
                    head = (await link.read_until(b"\r\n\r\n")).decode(errors="replace")
                    if re.match(r"HTTP/1\.. (101|200)", head):
                        on_failure.pop_all()
                        return link
                    status = re.match(r"HTTP/1\.. (\d+)", head)
                    length = re.search(r"(?im)^content-length: (\d{1,5})\s", head)
                    said = await link.read(int(length[1])) if length else b""
            except OSError as error:
                raise self._unreachable(error) from None
        reason = said.decode(errors="replace") or head.partition("\r")[0]
        raise self._refusal(f"POST {path}", int(status[1]) if status else 500, reason)

    async def close(self) -> None:
        """Disconnect. Safe to repeat."""
        await self._resources.aclose()

    async def _connect(self) -> None:
        try:
            await asyncio.to_thread(importlib.import_module, "aiodocker")
            self._docker = self._client()
            await self._agree_on_version()
        except BaseException:
            await self.close()
            raise

    def _client(self) -> aiodocker.Docker:
        import aiodocker
        import aiohttp

        address, tls = self._endpoint.address, self._endpoint.tls
        connector: aiohttp.BaseConnector
        if isinstance(address, str):
            url, connector = "http://localhost", aiohttp.UnixConnector(address, limit=0)
        else:
            host = f"[{address[0]}]" if ":" in address[0] else address[0]
            url = f"{'https' if tls else 'http'}://{host}:{address[1]}"
            connector = aiohttp.TCPConnector(ssl=tls or True, limit=0)
        docker = aiodocker.Docker(url, connector)
        self._resources.push_async_callback(connector.close)
        self._resources.push_async_callback(docker.close)
        return docker

    async def _agree_on_version(self) -> None:
        # No one version is accepted by every engine, so aiodocker speaks to each in its own.
        try:
            async with self.api("to tell its version", timeout=_CONNECT_TIMEOUT_S) as docker:
                reply = await docker.version()
            version = reply["ApiVersion"]
        except (TypeError, ValueError, KeyError):
            raise self._not_an_engine() from None
        if not re.fullmatch(r"[0-9]+\.[0-9]+", str(version)):
            raise self._not_an_engine()
        if tuple(map(int, str(version).split("."))) < _OLDEST_API:
            raise EngineError(
                f"the container engine on {self.name} speaks API {version}, and 1.41 or newer is "
                "needed; upgrade to Docker 20.10 or Podman 4.3, or later"
            )
        self.podman_version = podman_version(reply)

    @contextlib.asynccontextmanager
    async def response(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None = None,
        body: Any = None,
        *,
        stream: AsyncIterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 60,
        silence: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A plain request, on aiodocker's session. It sends `body` as JSON, or else `stream`."""
        import aiohttp

        docker, request = self._docker, f"{method} {path}"
        query = {
            key: json.dumps(value) if isinstance(value, Mapping) else value
            for key, value in (params or {}).items()
            if value is not None
        }
        with self._our_errors(request):
            async with docker.session.request(
                method,
                f"{docker.docker_host}/{docker.api_version}/{quote(path, safe='/:@')}",
                params=query,
                data=stream if body is None else io.BytesIO(json.dumps(body).encode()),
                headers={"Content-Type": "application/json", **(headers or {})},
                timeout=aiohttp.ClientTimeout(total=timeout, sock_read=silence),
            ) as response:
                if not response.ok:
                    said = await response.text(errors="replace")
                    raise self._refusal(request, response.status, said)
                yield response

    @contextlib.contextmanager
    def _our_errors(self, request: str, missing_ok: bool = False) -> Iterator[None]:
        import aiodocker
        import aiohttp

        if self._docker.session.closed:
            raise UnreachableError(self.name, "the connection to its engine has been closed")
        try:
            yield
        except aiodocker.DockerError as error:
            if error.status == 900:
                raise self._unreachable(error.__context__ or error) from None
            if not (missing_ok and error.status == 404):
                raise self._refusal(request, error.status, error.message) from None
        except aiohttp.ClientResponseError:
            # Its text would include the request's headers, and so a login.
            raise self._not_an_engine() from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None

    def _refusal(self, request: str, status: int, said: str) -> EngineRefusal:
        match json_object(said):
            case {"message": str(message)}:
                said = message
        reason = said.strip()[:2000]
        return EngineRefusal(
            f"the engine on {self.name} refused {request}: {reason}", status, reason
        )

    def _not_an_engine(self) -> EngineError:
        return EngineError(
            f"what answers on {self.name} does not speak the Engine API; check DOCKER_HOST, and "
            "whether it needs TLS"
        )

    def _unreachable(self, error: BaseException) -> UnreachableError:
        if isinstance(error, TimeoutError):
            return UnreachableError(self.name, "its container engine did not answer in time")
        reason = f"the link to its container engine failed: {error}"
        if self._tunnel is not None and self._tunnel.last_error is not None:
            cause, self._tunnel.last_error = self._tunnel.last_error, None
            reason = cause.reason if isinstance(cause, UnreachableError) else str(cause)
        return UnreachableError(self.name, reason)
