"""A Docker or Podman engine: on this machine, over TCP, or on a host behind a runner."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import importlib
import io
import json
import posixpath
import re
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from raycluster_sdk.errors import EngineError, RayClusterError, UnreachableError
from raycluster_sdk.runners.engine.address import (
    Endpoint,
    SshEndpoint,
    SudoEndpoint,
    find_from_client,
    start_remedy,
)
from raycluster_sdk.runners.engine.on_host import reach_on_host
from raycluster_sdk.runners.engine.registry import (
    CallerLogins,
    LoginStore,
    auth_headers,
    registry_of,
    split_image,
)
from raycluster_sdk.runners.engine.replies import PullProgress, json_object, only_file
from raycluster_sdk.runners.engine.socket import EngineSocket
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.tunnel import Tunnel

if TYPE_CHECKING:
    import aiodocker
    import aiohttp

_OLDEST_API = (1, 41)
_CONNECT_TIMEOUT_S = 30
_DIGEST_TIMEOUT_S = 5
# Podman says nothing while it fetches a layer.
_PULL_SILENCE_S = 1800
_MOST_LINKS = 8
# Bits of Go's file mode.
_DIRECTORY, _SYMLINK = 1 << 31, 1 << 27
# Registries also answer "not found" to hide a private image.
_MAY_BE_LOGIN = re.compile(
    "auth|denied|forbidden|credential|login|not found|40[134]", re.IGNORECASE
)


class EngineRefusal(EngineError):
    """The engine answered with an error. `reason` is its own wording."""

    def __init__(self, message: str, status: int, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason or message


class Engine:
    """Made by `on_host` or `from_client`. After a broken link, the next call connects again."""

    _docker: aiodocker.Docker

    def __init__(self, name: str, endpoint: Endpoint, podman: bool) -> None:
        self.name = name
        self._endpoint = endpoint
        self._tunnel: Tunnel | None = None
        self._stores: list[LoginStore] = [CallerLogins(podman)]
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
        tunnel = Tunnel(found.runner, found.address)
        engine = cls(name, Endpoint(await tunnel.listen_unix()), podman)
        engine._tunnel = tunnel
        engine._resources.push_async_callback(tunnel.close)
        engine._stores.insert(0, found.logins)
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

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        body: Any = None,
        missing_ok: bool = False,
        timeout: float | None = 60,
    ) -> Any:
        """The parsed reply; None if it has no JSON, or if `missing_ok` and there is no such thing.

        `path` has no leading slash, version or quoting. A mapping in `params` is sent as JSON.
        """
        try:
            async with self._response(method, path, params, body, timeout=timeout) as response:
                return await self._parse(response)
        except EngineRefusal as refusal:
            if missing_ok and refusal.status == 404:
                return None
            raise

    async def read_file(self, container: str, path: str) -> bytes | None:
        """A file of a running or stopped container; None if either is missing."""
        archive = f"containers/{container}/archive"
        for _ in range(_MOST_LINKS):
            try:
                async with self._response("GET", archive, {"path": path}) as response:
                    header = response.headers["X-Docker-Container-Path-Stat"]
                    stat = json.loads(base64.urlsafe_b64decode(header))
                    if stat["mode"] & _DIRECTORY:
                        return None
                    if not stat["mode"] & _SYMLINK:
                        return await asyncio.to_thread(only_file, await response.read())
            except EngineRefusal as refusal:
                if refusal.status == 404 or "not a directory" in refusal.reason:
                    return None
                raise
            path = posixpath.join(posixpath.dirname(path), stat["linkTarget"])
        return None

    async def pull(self, image: str, on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` gets the bytes done and their total, which grows as layers start."""
        refusals: list[EngineRefusal] = []
        try:
            async for headers in auth_headers(self._stores, image):
                try:
                    await self._pull(image, headers, on_progress)
                    return
                except EngineRefusal as refusal:
                    refusals.append(refusal)
                    if not _MAY_BE_LOGIN.search(refusal.reason):
                        break
        except UnreachableError as error:
            raise UnreachableError(error.node, f"while pulling {image}: {error.reason}") from None
        reasons = "; then ".join(dict.fromkeys(refusal.reason for refusal in refusals))
        raise EngineRefusal(
            f"cannot pull {image} on {self.name}: {reasons}. Check the image's name; if it is "
            f"private, run `docker login {registry_of(image)}`",
            refusals[0].status,
            reasons,
        )

    async def registry_digest(self, image: str) -> str | None:
        """The digest that a pull would fetch, or None if it cannot be had in a few seconds."""
        with contextlib.suppress(TimeoutError, RayClusterError):
            async with asyncio.timeout(_DIGEST_TIMEOUT_S):
                async for headers in auth_headers(self._stores, image):
                    with contextlib.suppress(EngineRefusal):
                        path = f"distribution/{image}/json"
                        async with self._response("GET", path, headers=headers) as response:
                            match await self._parse(response):
                                case {"Descriptor": {"digest": str(digest)}}:
                                    return digest
        return None

    async def attach(self, path: str, body: Any) -> EngineSocket:
        """POST a request that turns its connection into a stream. The caller closes it."""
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
        """Safe to repeat."""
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
        asking = self._response("GET", "version", timeout=_CONNECT_TIMEOUT_S, versioned=False)
        async with asking as response:
            reply = await self._parse(response)
        version = reply.get("ApiVersion") if isinstance(reply, dict) else None
        if not re.fullmatch(r"[0-9]+\.[0-9]+", str(version)):
            raise self._not_an_engine()
        if tuple(map(int, str(version).split("."))) < _OLDEST_API:
            raise EngineError(
                f"the container engine on {self.name} speaks API {version}, and 1.41 or newer is "
                "needed; upgrade to Docker 20.10 or Podman 4.3, or later"
            )
        # No one version is accepted by every engine, so each is spoken to in its own.
        self._docker.api_version = f"v{version}"

    @contextlib.asynccontextmanager
    async def _response(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None = None,
        body: Any = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 60,
        silence: float | None = None,
        versioned: bool = True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        import aiodocker
        import aiohttp

        if self._docker.session.closed:
            raise UnreachableError(self.name, "the connection to its engine has been closed")
        query = {
            key: json.dumps(value) if isinstance(value, Mapping) else value
            for key, value in (params or {}).items()
            if value is not None
        }
        try:
            # aiodocker's public calls cover only part of the API, and leave replies open.
            async with (
                self._docker._query(
                    quote(path, safe="/:@"),
                    method,
                    params=query,
                    data=None if body is None else io.BytesIO(json.dumps(body).encode()),
                    headers=headers,
                    timeout=aiohttp.ClientTimeout(total=timeout, sock_read=silence),
                    versioned_api=versioned,
                ) as response,
                response,
            ):
                yield response
        except aiodocker.DockerError as error:
            if error.status == 900:
                raise self._unreachable(error.__context__ or error) from None
            raise self._refusal(f"{method} {path}", error.status, error.message) from None
        except aiohttp.ClientResponseError:
            # Its text would include the request's headers, and so a login.
            raise self._not_an_engine() from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None

    async def _parse(self, response: aiohttp.ClientResponse) -> Any:
        content = await response.read()
        if not content.strip() or response.content_type != "application/json":
            return None
        try:
            return json.loads(content)
        except ValueError:
            raise self._not_an_engine() from None

    async def _pull(
        self, image: str, headers: Mapping[str, str], on_progress: Callable[[int, int], None]
    ) -> None:
        repository, tag = split_image(image)
        params = {"fromImage": repository, "tag": tag}
        progress = PullProgress(on_progress)
        async with self._response(
            "POST", "images/create", params, headers=headers, timeout=None, silence=_PULL_SILENCE_S
        ) as response:
            async for line in response.content:
                message = json_object(line)
                match message:
                    case {"errorDetail": {"message": str(reason)}} | {"error": str(reason)}:
                        raise EngineRefusal(reason, 500)
                progress.note(message)
        if await self.request("GET", f"images/{image}/json", missing_ok=True) is None:
            raise EngineRefusal("the pull ended without the image", 500)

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


def repo_digests(image_inspect: Mapping[str, Any]) -> set[str]:
    """The digests, such as `sha256:...`, under which registries hold an inspected image."""
    return {name.rpartition("@")[2] for name in image_inspect.get("RepoDigests") or ()}
