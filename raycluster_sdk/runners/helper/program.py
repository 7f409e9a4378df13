"""The helper: it starts processes and connects to sockets, as channels of one stream.

`stdio` serves one caller on its standard streams, and ends with them. `serve JOB` is the main
process of a Slurm job, and `bridge JOB` joins the standard streams of a step to that.

Its text is sent to hosts, so it must run on Python 3.6 with the standard library alone.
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

# Importing `typing` would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A frame is its kind, its channel and its length, then the data, and a newline that flushes it.
HEADER = struct.Struct("!BII")
# From the caller: RUN or DIAL opens a channel, DATA and EOF are its input, and CLOSE gives it up.
RUN, DIAL, DATA, EOF, CLOSE = range(5)
# To the caller: DATA and ERROR are a channel's output, and EXIT or REFUSED its end.
# Both sides TAKE each frame of data, and pause while WINDOW bytes of theirs are untaken.
ERROR, EXIT, REFUSED, TAKEN = range(5, 9)
# A CLAIM with a token goes before a RUN that may be sent again over a new connection. While one
# helper holds the token, others answer CLAIMED and do not run it. The holder answers CLAIM, and
# keeps the token until a second CLAIM tells it that the caller has heard.
CLAIM, CLAIMED = range(9, 11)
CLAIM_KEPT_S = 30
WINDOW, LARGEST = 1024 * 1024, 65536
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

    def __init__(self, kind: int, request: "Any") -> None:
        self.process: "Any" = None
        if kind == RUN:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(
                [word.encode(errors="surrogateescape") for word in request],
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=_environment(),
                start_new_session=True,
            )
            self.input: "Any" = self.process.stdin
            self.outputs = {self.process.stdout: DATA, self.process.stderr: ERROR}
        else:
            self.input = _connect(request)
            self.outputs = {self.input.dup(): DATA}
        os.set_blocking(self.input.fileno(), False)
        # None stands for the end of the input.
        self.waiting: "collections.deque[bytes | None]" = collections.deque()
        self.untaken: "collections.deque[int]" = collections.deque()
        self.room = WINDOW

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
    """The channels of one stream. They all close when it does."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing
        self._buffer = bytearray()
        self._channels: "dict[int, Channel]" = {}
        # None stands for a token that another helper holds.
        self.claims: "dict[int, socket.socket | None]" = {}

    def serve(self) -> None:
        with contextlib.suppress(OSError):
            self._write(GREETING)
            while self._turn():
                pass
        for channel in self._channels.values():
            channel.close()

    def _turn(self) -> bool:
        poll = select.poll()
        poll.register(self._reading, select.POLLIN)
        for channel in self._channels.values():
            for end in channel.outputs if channel.room > 0 else ():
                poll.register(end, select.POLLIN)
            if channel.waiting:
                poll.register(channel.input, select.POLLOUT)
        exiting = any(not channel.outputs for channel in self._channels.values())
        ready = dict(poll.poll(10 if exiting else None))
        for number, channel in list(self._channels.items()):
            self._advance(number, channel, ready)
        if self._reading not in ready:
            return True
        data = os.read(self._reading, 4 * LARGEST)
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
                channel.untaken.append(len(data))
                channel.room -= len(data)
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
        if kind in (CLAIM, CLOSE) and number in self.claims:
            claim = self.claims.pop(number)
            if claim is not None:
                claim.close()
        if kind == CLAIM:
            if data:
                self.claims[number] = _claim(data.decode())
                self._send(CLAIM if self.claims[number] else CLAIMED, number)
        elif kind in (RUN, DIAL):
            if self.claims.get(number, True) is None:
                return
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
            channel.room += channel.untaken.popleft()
        else:
            channel.waiting.append(data if kind == DATA else None)

    def _send(self, kind: int, number: int, data: bytes = b"") -> None:
        self._write(frame(kind, number, data))

    def _write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._writing, data) :]


def _environment() -> "dict[bytes, bytes]":
    """As it was given to this process, since Python adds a locale to its own."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


def _claim(token: str) -> "socket.socket | None":
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as claim:
        claim.bind(_address(token))
        return claim.dup()
    return None


def _connect(address: "Any") -> socket.socket:
    if not isinstance(address, str):
        link = socket.create_connection((address[0], address[1]), 10)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        return link.dup()


def _address(name: str) -> str:
    """An abstract socket, which needs no folder and no cleaning. Anyone can reach one."""
    return f"\0raycluster-{os.getuid()}-{name}"


def _is_our_user(link: socket.socket) -> bool:
    peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", peer)[1] == os.getuid())


def stdio() -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("raycluster")
    for stream in (0, 1):
        os.set_blocking(stream, True)
    caller = Caller(0, 1)
    caller.serve()
    if any(caller.claims.values()):
        time.sleep(CLAIM_KEPT_S)


def serve(job: str) -> None:
    def attend(link: socket.socket) -> None:
        with link:
            if _is_our_user(link):
                Caller(link.fileno(), link.fileno()).serve()

    # A shell has what it starts with `&` ignore these, and all commands would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(_address(job))
        server.listen(64)
        while True:
            threading.Thread(target=attend, args=(server.accept()[0],), daemon=True).start()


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
    modes: "Any" = {"stdio": stdio, "serve": serve, "bridge": bridge}
    modes[sys.argv[1]](*sys.argv[2:])
