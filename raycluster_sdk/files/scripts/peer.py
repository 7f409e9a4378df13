"""Both ends of a copy from host to host. This runs on nodes, with any Python from 3.7.

`serve` keeps the parcels that come on its input, and gives them over TLS to whoever has the token.
`fetch` prints one of them. Each reads its settings from the first line of its input, and ends when
that input does. No file of theirs has a name, so nothing outlasts them.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import shutil
import signal
import socket
import ssl
import struct
import sys
import tempfile
import threading
from typing import Any

# A frame is its length and so many bytes, or one of these in the place of the length.
END, CONFIRM, ALIVE = -1, -2, -3
CHUNK = 256 * 1024
CONNECT_S = 5
SILENCE_S = 120
# /tmp is often held in memory.
SPOOL = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None


class Shelf:
    """Parcels by number. The last one is still growing."""

    def __init__(self) -> None:
        self._files = [tempfile.TemporaryFile(dir=SPOOL)]  # noqa: SIM115
        self._sizes = [0]
        self._news = threading.Condition()

    def add(self, data: bytes) -> None:
        self._files[-1].write(data)
        self._files[-1].flush()
        with self._news:
            self._sizes[-1] += len(data)
            self._news.notify_all()

    def end(self) -> None:
        with self._news:
            self._files.append(tempfile.TemporaryFile(dir=SPOOL))  # noqa: SIM115
            self._sizes.append(0)
            self._news.notify_all()

    def read(self, number: int, offset: int) -> bytes:
        """Wait for what follows `offset`. It is empty at the parcel's end."""
        with self._news:
            while self._sizes[number:] in ([], [offset]):
                self._news.wait()
            size = min(self._sizes[number] - offset, CHUNK)
        return os.pread(self._files[number].fileno(), size, offset)


def serve(settings: dict[str, Any]) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as pem:
        pem.write((settings["key"] + settings["certificate"]).encode())
        pem.flush()
        context.load_cert_chain(f"/proc/self/fd/{pem.fileno()}")
    listener, shelf = listen(settings["address"], settings["ports"]), Shelf()
    token = settings["token"].encode()

    def give(plain: socket.socket) -> None:
        plain.settimeout(SILENCE_S)
        with contextlib.suppress(OSError), context.wrap_socket(plain, server_side=True) as peer:
            with peer.makefile("rb") as request:
                if not hmac.compare_digest(request.read(len(token)), token):
                    return
                number, offset = int(request.readline()), 0
            while True:
                data = shelf.read(number, offset)
                if not data:
                    break
                peer.sendall(data)
                offset += len(data)
            peer.unwrap().close()

    def accept() -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=give, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    say(listener.getsockname()[1], shutil.disk_usage(SPOOL or tempfile.gettempdir()).free)
    while True:
        # The client's link may die unnoticed.
        signal.alarm(SILENCE_S)
        header = sys.stdin.buffer.read(4)
        if len(header) < 4:
            return
        (length,) = struct.unpack("!i", header)
        if length == END:
            shelf.end()
        elif length == CONFIRM:
            say("arrived")
        elif length != ALIVE:
            shelf.add(sys.stdin.buffer.read(length))


def listen(address: str, ports: list[int]) -> socket.socket:
    problem = OSError("no port is free")
    for port in ports:
        listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((address, port))
            listener.listen(1024)
        except OSError as error:
            listener.close()
            problem = error
        else:
            return listener
    raise problem


def fetch(settings: dict[str, Any]) -> None:
    """The next line of input is the parcel's SHA-256, which the client knows only at its end."""
    expected, told = [], threading.Event()

    def read_input() -> None:
        expected.append(sys.stdin.buffer.readline().strip().decode())
        told.set()
        # Without a checksum the parcel is lost, and a depot that is cut off would never say so.
        if expected[0]:
            sys.stdin.buffer.read()
        os._exit(1)

    threading.Thread(target=read_input, daemon=True).start()
    # It trusts this one certificate and no other, so there is no name to check.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=settings["certificate"])
    plain = socket.create_connection((settings["address"], settings["port"]), CONNECT_S)
    plain.settimeout(SILENCE_S)
    digest = hashlib.sha256()
    with context.wrap_socket(plain) as depot:
        depot.sendall(f"{settings['token']}{settings['number']}\n".encode())
        for data in iter(lambda: depot.recv(CHUNK), b""):
            digest.update(data)
            sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
    if not told.wait(SILENCE_S) or expected != [digest.hexdigest()]:
        raise OSError("what arrived is not what was sent")


def say(*words: object) -> None:
    os.write(1, " ".join(map(str, words)).encode() + b"\0end\0")


if __name__ == "__main__":
    status = 0
    try:
        {"serve": serve, "fetch": fetch}[sys.argv[1]](json.loads(sys.stdin.buffer.readline()))
    except Exception as error:
        os.write(2, f"{error}\n".encode())
        status = 1
    # A thread may still be reading.
    os._exit(status)
