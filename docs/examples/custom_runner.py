"""A runner for any program that runs a command elsewhere, such as `lxc exec NAME --`."""

import asyncio
import json
import sys
from collections.abc import AsyncIterable, Sequence

from raycluster_sdk import UnreachableError
from raycluster_sdk.extending import Address, ProcessRunner, Sink
from raycluster_sdk.testing import check_runner

# Runs on the machine, and joins its own input and output to a socket there.
CONNECT = """
import json, os, socket, sys, threading
address = json.loads(sys.argv[1])
if isinstance(address, str):
    link = socket.socket(socket.AF_UNIX)
    link.connect(address)
else:
    link = socket.create_connection(tuple(address))
def send():
    while chunk := os.read(0, 65536):
        link.sendall(chunk)
    link.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
while chunk := link.recv(65536):
    sys.stdout.buffer.write(chunk)
    sys.stdout.flush()
"""


class PrefixRunner:
    def __init__(self, name: str, prefix: Sequence[str], python: str = "python3") -> None:
        self._name, self._prefix, self._python = name, prefix, python
        self._here = ProcessRunner(name)

    async def open(self, *, fresh: bool = False) -> None:
        """Each command is a login of its own."""

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        return await self._here.execute([*self._prefix, *argv], stdin, stdout, stderr)

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        said = bytearray()

        async def keep(chunk: bytes) -> None:
            said.extend(chunk)

        argv = [self._python, "-c", CONNECT, json.dumps(address)]
        if await self.execute(argv, incoming, outgoing, keep):
            reason = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise UnreachableError(self._name, f"{address}: {reason}")

    async def close(self) -> None:
        """Nothing stays connected."""


async def main() -> None:
    # `env` runs the command on this machine, so the example needs no other.
    runner = PrefixRunner("here", ["env"], sys.executable)
    report = await check_runner(runner, python=sys.executable)
    print(report)
    report.raise_for_failures()


if __name__ == "__main__":
    asyncio.run(main())
