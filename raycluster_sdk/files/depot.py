"""One host that takes large streams from this machine once, and serves them to the others.

The depot is scripts/peer.py. It speaks TLS 1.3 with a key that is made for it alone, and that
travels on its standard input. Other hosts get only the certificate and a token.
"""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import functools
import hashlib
import json
import secrets
import struct
from collections.abc import AsyncGenerator, Callable, Hashable, Sequence
from importlib import resources

import attrs

from raycluster_sdk.concurrency import alongside, cancel
from raycluster_sdk.errors import CommandError, RayClusterError
from raycluster_sdk.files.compression import compressed
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.local import off_loop
from raycluster_sdk.files.pack import Changes
from raycluster_sdk.files.remote import Reply, assign, run_transfer, scripts
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.runners.streams import CHUNK

_END, _CONFIRM, _ALIVE = (struct.pack("!i", code) for code in (-1, -2, -3))
_HEARTBEAT_S = 20
_WIND_DOWN_S = 5
# The depot's host needs room for its own copy too, and an engine unpacks an image twice.
_ROOM_FACTOR = 3


@attrs.frozen(kw_only=True, eq=False)
class Parcel:
    """A stream that several nodes may need.

    Attributes:
        name: What it is, for people.
        key: Equal for parcels with the same content.
        size: Roughly how many bytes it has.
        is_for: Whether a node may want it.
        blocks: Makes the stream.
        changes: Filled by `blocks` with the files that are no longer as they were scanned.
    """

    name: str
    key: Hashable
    size: int
    is_for: Callable[[NodeSpec], bool]
    blocks: Callable[[], AsyncGenerator[bytes]]
    changes: Changes = attrs.Factory(Changes)


@attrs.define(eq=False)
class Upload:
    """A parcel on its way to the depot. Both events are set whatever happens."""

    parcel: Parcel
    number: int
    begun: asyncio.Event = attrs.Factory(asyncio.Event)
    ended: asyncio.Event = attrs.Factory(asyncio.Event)
    # The SHA-256 of what the depot was sent; empty unless that was all of it.
    digest: str = ""
    # Each is given the bytes that have been read so far.
    watchers: list[Callable[[int], None]] = attrs.Factory(list)


class Depot:
    """Starts at once. Parcels go up one after another, since they share the uplink.

    Attributes:
        problem: Why it has stopped serving, or never began; empty otherwise.
    """

    def __init__(self, site: RemoteFilesystem, address: str, ports: Sequence[int]) -> None:
        self.node, self.problem = site.node, ""
        self.uploads: dict[Hashable, Upload] = {}
        self._address, self._port, self._room = address, 0, 0
        self._token, self._certificate = secrets.token_hex(32), ""
        self._opened = asyncio.Event()
        self._reply = Reply()
        self._waiting: asyncio.Queue[Upload] = asyncio.Queue()
        # An empty frame ends the input.
        self._frames: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._task = asyncio.create_task(self._run(site, ports))

    async def take(self, parcel: Parcel) -> Upload | None:
        """The upload of this or an equal parcel; None if there is a `problem`, or no room."""
        await self._opened.wait()
        if self.problem:
            return None
        if parcel.key not in self.uploads and parcel.size * _ROOM_FACTOR <= self._room:
            self._room -= parcel.size * _ROOM_FACTOR
            self.uploads[parcel.key] = Upload(parcel, len(self.uploads))
            self._waiting.put_nowait(self.uploads[parcel.key])
        return self.uploads.get(parcel.key)

    def ticket(self, upload: Upload) -> bytes:
        """The settings with which a host fetches it."""
        where = {"address": self._address, "port": self._port, "number": upload.number}
        return _line({**where, "certificate": self._certificate, "token": self._token})

    async def close(self) -> None:
        """Wait a moment for it to go, so that no listener is left when an apply returns."""
        try:
            if not self._task.done():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WIND_DOWN_S):
                        await self._frames.put(b"")
                        await asyncio.wait([self._task])
        finally:
            await cancel(self._task)

    async def _run(self, site: RemoteFilesystem, ports: Sequence[int]) -> None:
        try:
            key, self._certificate = await off_loop(lambda _: _make_identity())
            secret = {"key": key, "certificate": self._certificate, "token": self._token}
            frames = self._input(_line({**secret, "address": self._address, "ports": ports}))
            script = peer_program() + scripts("depot")
            serving = run_transfer(
                site, "serving files", "", script, self._reply, frames, bulk=True
            )
            await alongside(serving, self._upload_all())
        except CommandError as error:
            self.problem = error.output.strip()
        except RayClusterError as error:
            self.problem = str(error)
        finally:
            self.problem = self.problem or "its server has ended"
            self._opened.set()
            for upload in self.uploads.values():
                upload.begun.set()
                upload.ended.set()

    async def _input(self, settings: bytes) -> AsyncGenerator[bytes]:
        frame = settings
        while frame:
            yield frame
            try:
                async with asyncio.timeout(_HEARTBEAT_S):
                    frame = await self._frames.get()
            except TimeoutError:
                frame = _ALIVE

    async def _upload_all(self) -> None:
        self._port, self._room = map(int, (await self._reply.wait())[:-1].split())
        self._opened.set()
        while True:
            upload = await self._waiting.get()
            # Each node then tries a copy of its own, and reports the fault.
            with contextlib.suppress(RayClusterError):
                await self._upload(upload)
            await self._frames.put(_END)
            upload.begun.set()
            upload.ended.set()

    async def _upload(self, upload: Upload) -> None:
        digest = hashlib.sha256()

        async def counted(blocks: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
            done = 0
            async for block in blocks:
                yield block
                done += len(block)
                for watcher in upload.watchers:
                    watcher(done)

        async def arrived() -> None:
            await self._frames.put(_CONFIRM)
            await self._reply.wait()
            # Not sooner, so that the hosts' start does not slow the trial.
            upload.begun.set()

        async with contextlib.aclosing(upload.parcel.blocks()) as blocks:
            async for chunk in compressed(counted(blocks), arrived):
                for start in range(0, len(chunk), CHUNK):
                    part = chunk[start : start + CHUNK]
                    digest.update(part)
                    await self._frames.put(struct.pack("!i", len(part)) + part)
        upload.digest = digest.hexdigest()


@functools.cache
def peer_program() -> str:
    """Bash that sets `peer` to the text of the program."""
    return assign(peer=(resources.files(__package__) / "scripts" / "peer.py").read_text())


def _line(settings: dict[str, object]) -> bytes:
    return json.dumps(settings).encode() + b"\n"


def _make_identity() -> tuple[str, str]:
    """A new key and its self-signed certificate, as PEM."""
    # These are slow to import.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "raycluster depot")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Hosts' clocks may be wrong, and the trust ends with the transfer anyway.
        not_valid_before=datetime.datetime(1970, 1, 2),
        not_valid_after=datetime.datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    return private.decode(), certificate.public_bytes(pem).decode()
