"""Runs inside a node's job, and starts the node's processes there.

`serve JOB` is the job's main process. `bridge JOB` runs in a step, and joins its standard streams
to it, so that one `srun` carries all of a caller's commands and connections as channels.

Its text is sent to compute nodes, so it must run on Python 3.6 with the standard library alone.
Jobs outlive upgrades of the library, so the frames must keep their meaning.
"""

# ruff: noqa: UP037
import collections
import contextlib
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from typing import Any

# A frame is its kind, its channel and its length, then the data, and a newline that flushes it.
HEADER = struct.Struct("!BII")
# From the caller: RUN or DIAL opens a channel, DATA and EOF are its input, and CLOSE gives it up.
RUN, DIAL, DATA, EOF, CLOSE = range(5)
# To the caller: DATA and ERROR are a channel's output, and EXIT or REFUSED its end.
# Both sides TAKE each frame of data, and leave at most WINDOW of them untaken.
ERROR, EXIT, REFUSED, TAKEN = range(5, 9)
WINDOW, LARGEST = 16, 65536
GREETING = b"raycluster keeper 1\n"
_PATIENCE_S = 30


def frame(kind: int, channel: int, data: bytes = b"") -> bytes:
    return HEADER.pack(kind, channel, len(data)) + data + b"\n"


def split(buffer: bytearray) -> "tuple[int, int, bytes] | None":
    """Remove the first frame from the buffer, if it is whole."""
    if len(buffer) < HEADER.size:
        return None
    kind, channel, size = HEADER.unpack_from(buffer)
    if len(buffer) <= HEADER.size + size:
        return None
    data = bytes(buffer[HEADER.size : HEADER.size + size])
    del buffer[: HEADER.size + size + 1]
    return kind, channel, data


class Channel:
    """A process or a connection."""

    def __init__(self, kind: int, request: Any) -> None:
        self.process: Any = None
        if kind == RUN:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(
                request, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
            self.input: Any = self.process.stdin
            self.outputs = {self.process.stdout: DATA, self.process.stderr: ERROR}
        else:
            self.input = _connect(request)
            self.outputs = {self.input.dup(): DATA}
        os.set_blocking(self.input.fileno(), False)
        # None stands for the end of the input.
        self.waiting: "collections.deque[bytes | None]" = collections.deque()
        self.credit = WINDOW

    def write(self) -> bool:
        """Pass on some of the input. Tell whether that finished a frame of it."""
        data = self.waiting.popleft()
        if data is None:
            if self.process is None:
                with contextlib.suppress(OSError):
                    self.input.shutdown(socket.SHUT_WR)
            self.input.close()
            return False
        try:
            rest = data[os.write(self.input.fileno(), data) :]
        except BlockingIOError:
            rest = data
        except OSError:
            rest = b""  # The other end is free to stop reading.
        if rest:
            self.waiting.appendleft(rest)
        return not rest

    def status(self) -> "int | None":
        if self.outputs:
            return None
        code = self.process.poll() if self.process else 0
        return code if code is None or code >= 0 else 128 - code

    def close(self) -> None:
        for end in (self.input, *self.outputs):
            end.close()


class Caller:
    """The channels of one bridge. They all close when it does."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._buffer = bytearray()
        self._channels: "dict[int, Channel]" = {}

    def serve(self) -> None:
        with self._link, contextlib.suppress(OSError):
            self._link.sendall(GREETING)
            while self._turn():
                pass
        for channel in self._channels.values():
            channel.close()

    def _turn(self) -> bool:
        poll = select.poll()
        poll.register(self._link, select.POLLIN)
        for channel in self._channels.values():
            for end in channel.outputs if channel.credit > 0 else ():
                poll.register(end, select.POLLIN)
            if channel.waiting:
                poll.register(channel.input, select.POLLOUT)
        exiting = any(not channel.outputs for channel in self._channels.values())
        ready = dict(poll.poll(10 if exiting else None))
        for number, channel in list(self._channels.items()):
            self._advance(number, channel, ready)
        if self._link.fileno() not in ready:
            return True
        data = self._link.recv(4 * LARGEST)
        self._buffer += data
        for kind, number, body in iter(lambda: split(self._buffer), None):
            self._take(kind, number, body)
        return bool(data)

    def _advance(self, number: int, channel: Channel, ready: "dict[int, int]") -> None:
        if channel.waiting and channel.input.fileno() in ready and channel.write():
            self._send(TAKEN, number)
        for end in [each for each in channel.outputs if each.fileno() in ready]:
            try:
                data = os.read(end.fileno(), LARGEST)
            except OSError:
                data = b""
            if data:
                channel.credit -= 1
                self._send(channel.outputs[end], number, data)
            else:
                del channel.outputs[end]
                end.close()
        status = channel.status()
        if status is not None:
            self._channels.pop(number).close()
            self._send(EXIT, number, b"%d" % status)

    def _take(self, kind: int, number: int, data: bytes) -> None:
        channel = self._channels.get(number)
        if kind in (RUN, DIAL):
            try:
                self._channels[number] = Channel(kind, json.loads(data.decode()))
            except (OSError, ValueError) as error:
                details = [
                    getattr(error, "errno", None),
                    getattr(error, "strerror", "") or str(error),
                ]
                self._send(REFUSED, number, json.dumps(details).encode())
        elif channel is None:
            return
        elif kind == CLOSE:
            self._channels.pop(number).close()
        elif kind == TAKEN:
            channel.credit += 1
        else:
            channel.waiting.append(data if kind == DATA else None)

    def _send(self, kind: int, number: int, data: bytes = b"") -> None:
        self._link.sendall(frame(kind, number, data))


def _connect(address: Any) -> socket.socket:
    if not isinstance(address, str):
        link = socket.create_connection((address[0], address[1]), 10)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        return link.dup()


def _address(job: str) -> str:
    """An abstract socket, which needs no folder and no cleaning. Anyone can reach one."""
    return f"\0raycluster-{os.getuid()}-{job}"


def _is_our_user(link: socket.socket) -> bool:
    peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", peer)[1] == os.getuid())


def serve(job: str) -> None:
    # A shell has what it starts with `&` ignore these, and all commands would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(_address(job))
        server.listen(64)
        while True:
            link = server.accept()[0]
            if _is_our_user(link):
                threading.Thread(target=Caller(link).serve, daemon=True).start()
            else:
                link.close()


def bridge(job: str) -> None:
    link, give_up = socket.socket(socket.AF_UNIX), time.monotonic() + _PATIENCE_S
    while link.connect_ex(_address(job)):
        if time.monotonic() > give_up:
            sys.exit("the job's script does not answer")
        time.sleep(0.1)
    if not _is_our_user(link):
        sys.exit("another user answers in the place of the job's script")

    def send() -> None:
        with contextlib.suppress(OSError):
            for data in iter(lambda: os.read(0, LARGEST), b""):
                link.sendall(data)
        link.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    for data in iter(lambda: link.recv(LARGEST), b""):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    {"serve": serve, "bridge": bridge}[sys.argv[1]](sys.argv[2])
