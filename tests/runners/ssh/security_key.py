"""A FIDO key in software, with the agent that signs for it. sshd cannot tell it from a real one."""

import asyncio
import base64
import contextlib
import hashlib
import struct

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_TYPE, _APPLICATION = b"sk-ssh-ed25519@openssh.com", b"ssh:"
_FAILURE, _LIST, _LISTED, _SIGN, _SIGNED = (bytes([code]) for code in (5, 11, 12, 13, 14))
_TOUCHED, _ONE = b"\x01", struct.pack(">I", 1)


def _strings(*parts):
    return b"".join(struct.pack(">I", len(part)) + part for part in parts)


class SecurityKey:
    def __init__(self):
        self._secret = Ed25519PrivateKey.generate()
        self._blob = _strings(_TYPE, self._secret.public_key().public_bytes_raw(), _APPLICATION)
        self.public_line = f"{_TYPE.decode()} {base64.b64encode(self._blob).decode()}\n"

    def write(self, path):
        """The two files of `ssh-keygen -t ed25519-sk`. The private one holds only a handle."""
        private = bytes(8) + self._blob + _TOUCHED + _strings(b"handle", b"", b"")
        private += bytes(range(1, 1 + -len(private) % 8))
        body = b"openssh-key-v1\0" + _strings(b"none", b"none", b"") + _ONE
        text = base64.encodebytes(body + _strings(self._blob, private)).decode()
        edge = "-----{} OPENSSH PRIVATE KEY-----\n"
        path.write_text(edge.format("BEGIN") + text + edge.format("END"))
        path.chmod(0o600)
        path.with_name(f"{path.name}.pub").write_text(self.public_line)

    async def serve_agent(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                writer.write(_strings(self._answer(await reader.readexactly(size))))

    def _answer(self, request):
        if request == _LIST:
            return _LISTED + _ONE + _strings(self._blob, b"")
        asking = _SIGN + _strings(self._blob)
        if not request.startswith(asking):
            return _FAILURE
        data, state = request[len(asking) + 4 : -4], _TOUCHED + _ONE
        signed = hashlib.sha256(_APPLICATION).digest() + state + hashlib.sha256(data).digest()
        return _SIGNED + _strings(_strings(_TYPE, self._secret.sign(signed)) + state)
