"""Whether the head and a worker reach each other on Ray's ports."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import for_each, gather
from raycluster_sdk.config.hosts import is_loopback
from raycluster_sdk.model.facts import OPEN, SILENT, Target
from raycluster_sdk.model.state import Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.checks.asking import Unchecked, ask

_REFUSED = "Connection refused"
_NO_ROUTE = ("Network is unreachable", "No route to host")
_BLOCKED = (SILENT, "Connection timed out", "Permission denied", "Operation not permitted")
# The second, longer try is for a lost packet or a busy host.
_TRIES_S = (2, 4)
_MOST_AT_ONCE = 100
_KERNEL_PORTS = range(32768, 61000)
_PURPOSES = {
    "gcs": "GCS",
    "node_manager": "raylet",
    "object_manager": "object manager",
    "min_worker": "worker processes",
    "max_worker": "worker processes",
    "agent": "dashboard agent",
    "agent_grpc": "dashboard agent",
}


@attrs.frozen
class Port:
    """One port of a node. A refusal shows a firewall only where something is `listening`."""

    ip: str
    number: int
    purpose: str
    listening: bool = False
    # It only stands for the ports that the kernel will choose.
    sample: bool = False

    @property
    def target(self) -> Target:
        return self.ip, self.number


@attrs.frozen
class Link:
    """What came of one node's connecting to the ports of another."""

    source: Node
    target: Node
    outcomes: Mapping[Port, str]
    # Why the ports could not be tried.
    unchecked: str = ""

    @property
    def blocked(self) -> list[Port]:
        return [
            port
            for port, outcome in self.outcomes.items()
            if outcome in (*_BLOCKED, *_NO_ROUTE) or (outcome == _REFUSED and port.listening)
        ]

    @property
    def open(self) -> list[Port]:
        return [port for port, outcome in self.outcomes.items() if outcome == OPEN]

    def problem(self) -> str:
        """Both hosts, the blocked ports, and what to do."""
        source, target, blocked = self.source, self.target, self.blocked
        ip, outcome = blocked[0].ip, self.outcomes[blocked[0]]
        at = "" if ip == target.name else f" at {ip}"
        what = (
            f"{_role(source)} {source.name} cannot connect to {_role(target)} {target.name}{at} on"
            f" {ports_text(blocked)}: {'no answer' if outcome == SILENT else outcome.lower()}."
        )
        if is_loopback(ip) and source.state.machine != target.state.machine:
            return (
                f"{what} That is a loopback address. Give {target.name} a ray_ip, or set"
                " ray.interface"
            )
        span = target.spec.settings.port_range
        rule = f"Allow TCP from {source.state.address} to {ip} on those ports"
        if span:
            rule += f" and on all of ray.port_range ({span})"
        else:
            rule += " and on Ray's others, or set ray.port_range to ports that are open"
        if outcome in _NO_ROUTE or not self.open:
            rule += ". If the hosts share another network, choose it with ray.interface or ray_ip"
        return f"{what} {rule}"


def ports_text(ports: Sequence[Port]) -> str:
    listed = ", ".join(f"{port.number} ({port.purpose})" for port in ports)
    return f"port{'s' if len(ports) > 1 else ''} {listed}"


def live_ports(node: Node) -> list[Port]:
    """The ports of a running node without which no task runs."""
    raylet, head = node.state.raylet, node.state.head
    if raylet is None:
        return []
    ports = [Port(raylet.ip, head.gcs_port, "GCS", True)] if head and head.gcs_port else []
    ports += [Port(raylet.ip, number, "raylet", True) for number in raylet.ports]
    if raylet.first_worker_port:
        ports.append(Port(raylet.ip, raylet.first_worker_port, _PURPOSES["min_worker"]))
    return ports


def planned_ports(node: Node, chosen: Mapping[str, int], *, agents: bool) -> list[Port]:
    """The ports that a node has been given; with `agents`, also those that only logs need."""
    ip, settings = node.state.address, node.spec.settings
    names = [name for name in _PURPOSES if not name.startswith("agent")]
    if agents and not node.spec.is_head:
        names += ["agent", "agent_grpc"]
    if settings.start_commands and not settings.port_range:
        # The user's commands may put the rest anywhere.
        names = ["gcs"]
    ports = [Port(ip, chosen[name], _PURPOSES[name]) for name in names if chosen.get(name)]
    if "node_manager" in names and not chosen.get("node_manager"):
        sample = random.SystemRandom().choice(_KERNEL_PORTS)
        ports.append(
            Port(ip, sample, "one of the random ports that the raylet may get", sample=True)
        )
    return ports


@attrs.define(eq=False)
class _Request:
    ports: Sequence[Port]
    outcomes: dict[Target, str] | None = None
    unchecked: str = ""


class Dialer:
    """Connects from one node. Requests that queue up share a command, which spares the head."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._turn = asyncio.Lock()
        self._waiting: list[_Request] = []

    async def link(self, source: Node, target: Node, ports: Sequence[Port]) -> Link:
        if not ports:
            return Link(source, target, {})
        request = _Request(ports)
        self._waiting.append(request)
        try:
            async with self._turn:
                if request.outcomes is None:
                    await self._serve(source, request)
        finally:
            self._waiting.remove(request)
        found = request.outcomes or {}
        outcomes = {port: found.get(port.target, "") for port in ports}
        return Link(source, target, outcomes, request.unchecked)

    async def _serve(self, source: Node, first: _Request) -> None:
        batch: list[_Request] = []
        targets: list[Target] = []
        for request in dict.fromkeys((first, *self._waiting)):
            if request.outcomes is None and len(targets) < _MOST_AT_ONCE:
                batch.append(request)
                targets += [port.target for port in request.ports]
        outcomes: dict[Target, str] = {}
        unchecked = ""
        try:
            outcomes = await self._dial(source, targets)
        except Unchecked as error:
            unchecked = str(error)
        for request in batch:
            request.outcomes, request.unchecked = outcomes, unchecked

    async def _dial(self, source: Node, targets: list[Target]) -> dict[Target, str]:
        outcomes: dict[Target, str] = {}
        for seconds in _TRIES_S:
            if left := [each for each in targets if outcomes.get(each) not in (OPEN, _REFUSED)]:
                outcomes |= await ask(source, self._provider.driver(source).dial(left, seconds))
        return outcomes


async def try_links(
    provider: Provider, head: Node, workers: Collection[Node], ports: Mapping[str, Sequence[Port]]
) -> dict[str, list[Link]]:
    """Both directions for each worker, with listeners standing in where Ray is not listening."""
    links: dict[str, list[Link]] = {}
    from_head = Dialer(provider)

    def closed(node: Node) -> list[Target]:
        return [port.target for port in ports[node.name] if not port.listening]

    def served(node: Node, held: Collection[Target]) -> list[Port]:
        return [
            attrs.evolve(port, listening=port.listening or port.target in held)
            for port in ports[node.name]
        ]

    async def try_worker(worker: Node) -> None:
        async with _listening(provider, worker, closed(worker)) as on_worker:
            links[worker.name] = await gather(
                Dialer(provider).link(worker, head, served(head, on_head)),
                from_head.link(head, worker, served(worker, on_worker)),
            )

    if workers:
        async with _listening(provider, head, closed(head)) as on_head:
            await for_each(workers, try_worker)
    return links


@contextlib.asynccontextmanager
async def _listening(
    provider: Provider, node: Node, targets: Sequence[Target]
) -> AsyncIterator[Collection[Target]]:
    async with contextlib.AsyncExitStack() as stack:
        held: Collection[Target] = ()
        if targets:
            with contextlib.suppress(Unchecked):
                holding = provider.driver(node).listen(targets)
                held = await ask(node, stack.enter_async_context(holding))
        yield held


def _role(node: Node) -> str:
    return "the head" if node.spec.is_head else "the worker"
