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
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from raycluster_sdk.errors import EngineError, RayClusterError, UnreachableError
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
    auth_headers,
    registry_of,
    split_image,
)
from raycluster_sdk.runners.engine.replies import (
    PullProgress,
    json_object,
    only_file,
    podman_version,
)
from raycluster_sdk.runners.engine.socket import EngineSocket
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.streams import CHUNK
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
_SYMLINK = 1 << 27
_DIRECTORY = 1 << 31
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
    """A connection to a container engine. After a broken link, the next call connects again.

    Make one with `on_host` or `from_client`. Requests go through aiodocker, by `api`.
    The other methods do what its public API cannot, and each says why. All of them raise
    `EngineRefusal` for an error that the engine reports, and `UnreachableError` for no answer.

    Attributes:
        name: The engine's host or address, for errors.
        podman_version: Podman's major and minor version; None for Docker.
        batcher: Joins the equal requests of nodes that share this engine.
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
        engine._tunnel, engine.cli = tunnel, found.cli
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
        missing_ok: bool = False,
        timeout: float | None = 60,
    ) -> Any:
        """Call an endpoint, or pass a parameter, for which aiodocker has no method.

        Returns the parsed reply; None if it has no JSON, or if `missing_ok` and nothing is there.
        `path` has no leading slash, version or quoting. A mapping in `params` is sent as JSON.
        """
        try:
            async with self.response(method, path, params, body, timeout=timeout) as response:
                return await self._parse(response)
        except EngineRefusal as refusal:
            if missing_ok and refusal.status == 404:
                return None
            raise

    async def read_file(self, container: str, path: str, *, limit: int = 2**26) -> bytes | None:
        """A file of a running or stopped container; None if it is missing, or over `limit`."""
        archive = io.BytesIO()

        def wanted(stat: Mapping[str, Any]) -> bool:
            return not stat["mode"] & _DIRECTORY and stat["size"] <= limit

        if await self.read_archive(container, path, archive, wanted):
            return await asyncio.to_thread(only_file, archive.getvalue())
        return None

    async def read_archive(
        self,
        container: str,
        path: str,
        archive: IO[bytes],
        wanted: Callable[[Mapping[str, Any]], bool] = lambda stat: True,
    ) -> bool:
        """Write a file or folder of a container to `archive`, as a tar. False if there is none.

        aiodocker's `get_archive` holds everything in memory, and hides the header with the stat.
        """
        url = f"containers/{container}/archive"
        for _ in range(_MOST_LINKS):
            try:
                async with self.response(
                    "GET", url, {"path": path}, timeout=None, silence=60
                ) as response:
                    header = response.headers["X-Docker-Container-Path-Stat"]
                    stat = json.loads(base64.urlsafe_b64decode(header))
                    if not stat["mode"] & _SYMLINK:
                        if not wanted(stat):
                            return False
                        async for chunk in response.content.iter_chunked(CHUNK):
                            await asyncio.to_thread(archive.write, chunk)
                        return True
            except EngineRefusal as refusal:
                if refusal.status == 404 or "not a directory" in refusal.reason:
                    return False
                raise
            path = posixpath.join(posixpath.dirname(path), stat["linkTarget"])
        return False

    async def pull(self, image: str, on_progress: Callable[[int, int], None]) -> None:
        """Pull an image, with each stored login in turn.

        `on_progress` gets the bytes done and their total, which grows as layers start.
        aiodocker's `pull` takes a broken stream for a finished one, leaves the pull running when
        it is cancelled, and refuses a login for a name without a registry.
        """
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
        """The digest that a pull would fetch, or None if it cannot be had in a few seconds.

        aiodocker has no call for this.
        """
        with contextlib.suppress(TimeoutError, RayClusterError):
            async with asyncio.timeout(_DIGEST_TIMEOUT_S):
                async for headers in auth_headers(self._stores, image):
                    with contextlib.suppress(EngineRefusal):
                        path = f"distribution/{image}/json"
                        async with self.response("GET", path, headers=headers) as response:
                            match await self._parse(response):
                                case {"Descriptor": {"digest": str(digest)}}:
                                    return digest
        return None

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
        async with self.response(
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
