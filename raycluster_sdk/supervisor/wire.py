"""A worker's call to the head's supervisor: one signed line each way.

The head listens on the first free one of a few ports, and speaks first, so that a worker which
tries the others tells a stranger nothing. Each side signs the other's nonce, against replays.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import threading
from typing import Any, Callable, Sequence

from raycluster_sdk.supervisor.rules import Message

_GREETING = b"raycluster supervisor 1 "
_TIMEOUT_S = 3
_LONGEST_LINE = 20_000
_THREADS = 4


def listen(address: str, ports: Sequence[int]) -> socket.socket | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server((address, port), family=family, backlog=512)
    return None


def serve(server: socket.socket, key: str, answer: Callable[[Message, str], Message]) -> None:
    def accept() -> None:
        while True:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                link, peer = server.accept()
                with link:
                    link.settimeout(_TIMEOUT_S)
                    nonce = os.urandom(16).hex().encode()
                    link.sendall(_GREETING + nonce + b"\n")
                    theirs, call = _opened(key, b"call" + nonce, _line(link))
                    link.sendall(_signed(key, b"reply" + theirs.encode(), answer(call, peer[0])))

    for _ in range(_THREADS):
        threading.Thread(target=accept, daemon=True).start()


class Caller:
    def __init__(self, address: str, ports: Sequence[int], key: str) -> None:
        self._address, self._ports, self._key = address, list(ports), key
        # The address that the head was last called from.
        self.own_address = ""

    def call(self, message: Message) -> Message | None:
        for port in self._ports:
            try:
                link = socket.create_connection((self._address, port), _TIMEOUT_S)
            except ConnectionRefusedError:
                continue
            except OSError:
                return None
            with link, contextlib.suppress(OSError, ValueError):
                reply = self._exchange(link, message)
                self._ports.sort(key=port.__ne__)
                return reply
        return None

    def _exchange(self, link: socket.socket, message: Message) -> Message:
        greeting, nonce = _line(link), os.urandom(16).hex()
        if not greeting.startswith(_GREETING):
            raise ValueError
        link.sendall(_signed(self._key, b"call" + greeting[len(_GREETING) :], [nonce, message]))
        reply: Message = _opened(self._key, b"reply" + nonce.encode(), _line(link))
        self.own_address = link.getsockname()[0]
        return reply


def is_awake(address: str, port: int) -> bool:
    """A host that refuses a connection is switched on."""
    try:
        socket.create_connection((address, port), _TIMEOUT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def _line(link: socket.socket) -> bytes:
    with link.makefile("rb") as stream:
        return stream.readline(_LONGEST_LINE).rstrip(b"\n")


def _mark(key: str, nonce: bytes, body: bytes) -> bytes:
    return hmac.new(key.encode(), nonce + b"\n" + body, "sha256").hexdigest().encode()


def _signed(key: str, nonce: bytes, value: object) -> bytes:
    body = json.dumps(value).encode()
    return _mark(key, nonce, body) + b" " + body + b"\n"


def _opened(key: str, nonce: bytes, line: bytes) -> Any:
    mark, _, body = line.partition(b" ")
    if not hmac.compare_digest(mark, _mark(key, nonce, body)):
        raise ValueError
    return json.loads(body)
