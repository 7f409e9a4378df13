"""One SSH channel, to a process or a socket, with back-pressure in both directions."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterable, Callable
from typing import Any

import asyncssh
from asyncssh.channel import SSHChannel

from raycluster_sdk.concurrency import alongside, now
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.streams import CHUNK, feed

# A slow reader costs two windows of memory. The window also bounds the speed over a long link.
WINDOW = 4 * 1024 * 1024
PACKET = 128 * 1024
# Little enough that a hundred busy channels do not hold up the event loop.
_PER_TURN = 32 * 1024
# Sooner than this, a missing mark may well be on its way, and the command already running.
_SURELY_STUCK_S = 1


class Channel(asyncssh.SSHClientSession[bytes], asyncssh.SSHTCPSession[bytes]):
    """asyncssh's own streams make a lost link look like the end of the output."""

    def __init__(self, ssh: asyncssh.SSHClientConnection) -> None:
        self._ssh = ssh
        self.on_closed: Callable[[], None] = lambda: None
        self._channel: SSHChannel[bytes] | None = None
        self._received: deque[tuple[bool, bytes]] = deque()
        self._held = 0
        self._news = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._abandoned = self._closed = self._taking_backlog = False
        self.opened = False
        self.ended = False
        self.closed_by_peer = False
        self.status: int | None = None

    def factory(self) -> Any:
        """asyncssh wants a function that makes the session, and this channel is it."""
        return self

    async def copy(
        self, source: AsyncIterable[bytes], out: Sink, err: Sink, *, until_closed: bool
    ) -> None:
        """Copy both ways until the peer's output ends or, with `until_closed`, the channel does."""
        assert self._channel is not None
        await alongside(
            self._deliver(out, err, until_closed),
            feed(source, self._write, self._channel.write_eof),
        )

    def close(self) -> None:
        """Close the channel now, or as soon as it opens."""
        self._abandoned = True
        self._received.clear()
        if self._channel is not None and not self._closed:
            self._channel.abort()

    async def _deliver(self, out: Sink, err: Sink, until_closed: bool) -> None:
        assert self._channel is not None
        while True:
            while self._received:
                is_error, data = self._received.popleft()
                parts, size = [data], len(data)
                while self._received and self._received[0][0] == is_error and size < 2 * CHUNK:
                    parts.append(self._received.popleft()[1])
                    size += len(parts[-1])
                self._held -= size
                await (err if is_error else out)(b"".join(parts))
                if self._held < CHUNK and not self._closed:
                    self._take_backlog()
            if self._closed or self._abandoned or (self.ended and not until_closed):
                return
            self._news.clear()
            await self._news.wait()

    def _take_backlog(self) -> None:
        """All of it: asyncssh reopens the whole window for the first byte that it hands over."""
        assert self._channel is not None
        self._taking_backlog = True
        self._channel.resume_reading()
        self._taking_backlog = False
        self._pause_if_full()

    def _pause_if_full(self) -> None:
        assert self._channel is not None
        if self._held >= 2 * CHUNK and not self._taking_backlog:
            self._channel.pause_reading()

    async def _write(self, data: bytes) -> None:
        assert self._channel is not None
        for start in range(0, len(data), _PER_TURN):
            if start:
                await asyncio.sleep(0)
            self._channel.write(data[start : start + _PER_TURN])
            await self._writable.wait()

    def connection_made(self, chan: Any) -> None:
        self._channel, self.opened = chan, True
        chan.set_write_buffer_limits(0)
        if self._abandoned:
            chan.abort()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._received.append((datatype is not None, data))
        self._held += len(data)
        self._pause_if_full()
        self._news.set()

    def eof_received(self) -> bool:
        self.ended = True
        self._news.set()
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        # Only one turn later does the connection say whether it is what closed the channel.
        asyncio.get_running_loop().call_soon(self._finish, exc)

    def _finish(self, error: Exception | None) -> None:
        self._closed = True
        self.closed_by_peer = error is None and not self._ssh.is_closed()
        if isinstance(self._channel, asyncssh.SSHClientChannel):
            code = self._channel.get_returncode()
            self.status = code if code is None or code >= 0 else 128 - code
        self._news.set()
        self._writable.set()
        self.on_closed()


class CommandChannel(Channel):
    """A channel to a command, which sshd starts through the user's login shell.

    The shell prints `mark` once it is through its start-up files. A shell that hangs in them can
    only be ended from here, since a second command would hang as well.
    """

    def __init__(self, ssh: asyncssh.SSHClientConnection, timeout_s: float) -> None:
        super().__init__(ssh)
        self.mark = f"raycluster-{secrets.token_hex(8)}"
        self.shell_timed_out = False
        self._timeout_s = timeout_s
        self._timer: asyncio.TimerHandle | None = None
        self._waiting_since: float | None = None
        self._has_mark = False
        self._partial = b""

    def session_started(self) -> None:
        if not (self._has_mark or self._abandoned):
            self._waiting_since = now()
            self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._time_out)

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype is None and not self._has_mark:
            data = self._without_mark(self._partial + data)
        if data:
            super().data_received(data, datatype)

    def eof_received(self) -> bool:
        self._release_partial()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        # A channel may close with no EOF before it.
        self._release_partial()
        super().connection_lost(exc)

    def _release_partial(self) -> None:
        # A forced command, or a start-up file that exits, never prints the mark.
        partial, self._partial = self._partial, b""
        if partial:
            super().data_received(partial, None)

    def close(self) -> None:
        since = self._waiting_since
        self._stop_waiting()
        stuck = since is not None and now() > since + _SURELY_STUCK_S
        if (stuck or self.shell_timed_out) and isinstance(self._channel, asyncssh.SSHClientChannel):
            with contextlib.suppress(OSError):
                self._channel.kill()
        super().close()

    def _without_mark(self, data: bytes) -> bytes:
        line = f"{self.mark}\n".encode()
        before, found, after = data.partition(line)
        if found:
            self._has_mark, self._partial = True, b""
            self._stop_waiting()
            return before + after
        held = next((n for n in range(len(line), 0, -1) if data.endswith(line[:n])), 0)
        self._partial = line[:held]
        return data[: len(data) - held]

    def _stop_waiting(self) -> None:
        self._waiting_since = None
        if self._timer is not None:
            self._timer.cancel()

    def _time_out(self) -> None:
        self.shell_timed_out = True
        self.close()
        # Ends `copy` without waiting for sshd, which may not be able to signal the shell.
        self._news.set()
