"""The fake provider's answers to the library's checks, and the faults that they can find."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Container, Iterator, Mapping

from raycluster_sdk.model.requests import Command
from raycluster_sdk.model.state import Node
from raycluster_sdk.providers.fake.faults import FakeFaults
from raycluster_sdk.providers.fake.node import FakeNode

_ROOM_KIB = 64 * 2**20


class FakeChecks(FakeFaults):
    """Nodes pass every check until told otherwise. Checks are not listed in `calls`."""

    def __init__(self) -> None:
        super().__init__()
        # The node that is dialled, its ports, and the node that dials. None matches any.
        self._blocks: list[tuple[str, Container[int] | None, str | None]] = []

    def block(
        self, node: str, ports: int | Container[int] | None = None, *, source: str | None = None
    ) -> None:
        """Drop connections to a node's Ray ports, as a firewall would, until `heal`.

        `check` reports it, and `up` fails for a worker that it cuts off. The provider's own calls
        still get through; `outage` cuts those.

        Args:
            node: The node's name, or "head".
            ports: A port, or a range or set of them. By default, all.
            source: The only node whose connections are dropped. By default, every node's are.
        """
        self._blocks.append((node, (ports,) if isinstance(ports, int) else ports, source))

    def heal(self, node: str | None = None) -> None:
        """Take back failures, delays, outages and blocks.

        Args:
            node: Only those that name this node; by default, all.
        """
        super().heal(node)
        self._blocks = [each for each in self._blocks if node not in (None, each[0])]

    async def _answer(self, node: Node, command: Command, nodes: Mapping[str, FakeNode]) -> int:
        probe = command.probe
        assert probe is not None
        lines: list[str] = []
        if probe.kind == "host":
            lines = list(_host_lines(node))
        elif probe.kind == "listen":
            lines = [f"listening {ip}/{port}" for ip, port in probe.targets]
        elif probe.kind == "dial":
            lines = [
                f"dial {ip}/{port} {'silent' if self._drops(node, ip, port, nodes) else 'open'}"
                for ip, port in probe.targets
            ]
        await command.stdout("".join(f"probe {line}\n" for line in (*lines, "done")).encode())
        if probe.kind == "listen":
            await asyncio.Event().wait()
        return 0

    def _drops(self, dialler: Node, ip: str, port: int, nodes: Mapping[str, FakeNode]) -> bool:
        sources = (None, dialler.name, "head" if dialler.spec.is_head else None)
        return any(
            # Workers only ever dial the head.
            (name == "head" and not dialler.spec.is_head)
            or (name in nodes and nodes[name].address == ip)
            for name, ports, source in self._blocks
            if source in sources and (ports is None or port in ports)
        )


def _host_lines(node: Node) -> Iterator[str]:
    settings = node.spec.settings
    yield from (f"{key} {_ROOM_KIB}" for key in ("disk_home", "disk_temp", "memory"))
    yield from (f"shm {_ROOM_KIB * 64}", f"time {time.time():.0f}", "open_files 1048576")
    gpus = settings.resources.get("GPU", settings.start_params.get("num-gpus", 0))
    yield from (f"gpu GPU {index}: fake" for index in range(int(float(str(gpus)))))
