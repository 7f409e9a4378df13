"""A relay in front of each host's sshd, which gives the link a long round trip."""

import asyncio
import contextlib
import functools
import time
from pathlib import Path


class Relays:
    """`~/.ssh/config` leads the library through them. `round_trip_s` may change at any time."""

    def __init__(self, rack):
        self.round_trip_s = 0.0
        self.ports = {}
        self._rack, self._servers, self._links = rack, [], set()
        self._config = Path("~/.ssh/config").expanduser()

    async def __aenter__(self):
        for host in self._rack:
            server = await asyncio.start_server(functools.partial(self._link, host), "127.0.0.1")
            self._servers.append(server)
            self.ports[host.ip] = server.sockets[0].getsockname()[1]
        self._config.parent.mkdir(exist_ok=True)
        self._config.write_text(
            "".join(f"Host {ip}\nHostName 127.0.0.1\nPort {n}\n" for ip, n in self.ports.items())
        )
        return self

    async def __aexit__(self, *_):
        self._config.unlink()
        for server in self._servers:
            server.close()
        await asyncio.gather(*self._links)

    async def _link(self, host, reader, writer):
        self._links.add(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection(host.ip, 22)
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        """Each piece waits for half a round trip, and does not hold up the next."""
        under_way = asyncio.Queue()

        async def take():
            with contextlib.suppress(OSError):
                while data := await reader.read(2**18):
                    under_way.put_nowait((time.monotonic() + self.round_trip_s / 2, data))
            under_way.put_nowait(None)

        async def give():
            while piece := await under_way.get():
                await asyncio.sleep(piece[0] - time.monotonic())
                if not writer.is_closing():
                    writer.write(piece[1])
            writer.close()

        await asyncio.gather(take(), give())
