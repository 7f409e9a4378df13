"""`Cluster.check`: every check, on every node that the config allows."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator

import attrs

from raycluster_sdk.concurrency import compute, for_each
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.network import parse_port_range
from raycluster_sdk.config.python_env import has_python_env
from raycluster_sdk.errors import (
    CommandError,
    ConfigError,
    EngineError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.model.check import CheckReport, Finding
from raycluster_sdk.model.facts import HostFacts
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.requests import VersionSource
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.checks import hosts, links, software, storage
from raycluster_sdk.updater.checks.asking import Unchecked, ask, unchecked
from raycluster_sdk.updater.checks.machines import machine_finding, with_machines_foreseen
from raycluster_sdk.updater.checks.software import runs_commands_first
from raycluster_sdk.updater.decide.conflicts import conflicts
from raycluster_sdk.updater.decide.fields import recorded_image
from raycluster_sdk.updater.decide.intent import Converge
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.nodes import try_observe
from raycluster_sdk.updater.observe.versions import ask_versions

# Beside one for each CPU: drivers, job supervisors and actors that ask for no CPU.
_EXTRA_WORKER_PORTS = 8


async def check_cluster(
    provider: Provider,
    config: ClusterConfig,
    looking: Awaitable[Snapshot],
    pin: Callable[[Snapshot], Awaitable[Snapshot]],
) -> CheckReport:
    """`looking` gives the snapshot, and `pin` resolves its packages. A failure is a finding."""
    redact = Redactor.of(config)
    try:
        snapshot = await looking
    except (EngineError, UnreachableError) as error:
        findings = [Finding("head", False, "engine", str(error))]
    else:
        redact = redact.plus(snapshot.head_facts().token)
        findings = []
        try:
            await pin(snapshot)
        except RayClusterError as error:
            findings.append(Finding(snapshot.layout.head, False, "ray", str(error)))
        snapshot = await with_machines_foreseen(
            provider, await _with_idle_hosts(provider, snapshot)
        )
        findings += await _Check(provider, snapshot).run()

    def redacted() -> tuple[Finding, ...]:
        return tuple(attrs.evolve(each, message=redact(each.message)) for each in findings)

    return CheckReport(
        cluster=config.cluster_name, findings=await compute(len(findings) // 10, redacted)
    )


async def _with_idle_hosts(provider: Provider, snapshot: Snapshot) -> Snapshot:
    """A survey passes over the hosts that only scaling would use."""
    layout = snapshot.layout
    idle = {name: layout.spec(name) for name in layout.logins if name not in snapshot.specs}
    states, unreachable = dict(snapshot.states), dict(snapshot.unreachable)

    async def visit(name: str) -> None:
        found = await try_observe(provider, idle[name], None)
        if isinstance(found, RayClusterError):
            unreachable[name] = found
        else:
            states[name] = found

    await for_each(idle, visit)
    specs = {**snapshot.specs, **idle}
    return attrs.evolve(snapshot, specs=specs, states=states, unreachable=unreachable)


class _Check:
    def __init__(self, provider: Provider, snapshot: Snapshot) -> None:
        self._provider, self._snapshot = provider, snapshot
        self._head = snapshot.layout.head
        names = snapshot.layout.logins or select(snapshot, Converge()).wanted
        self._found: dict[str, list[Finding]] = {name: [] for name in names}
        head = snapshot.head_facts()
        self._nodes = {name: snapshot.node(name, head) for name in names if name in snapshot.states}
        self._chooser = PortChooser(snapshot)
        self._ports: dict[str, list[links.Port]] = {}
        self._versions: dict[str, Versions] = {}
        self._clocks: dict[str, tuple[float, float]] = {}
        # Counted nodes share an engine, so one of each group looks into its image for all.
        self._first_alike: dict[Hashable, str] = {}
        self._turns: dict[Hashable, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._software: dict[str, list[Finding]] = {}
        self._unusable_image: set[str] = set()

    async def run(self) -> list[Finding]:
        await for_each(self._found, self._check_node)
        await compute(len(self._found), self._compare)
        await self._check_network()
        await self._check_storage()
        await self._check_door()
        return [finding for findings in self._found.values() for finding in findings]

    async def _check_door(self) -> None:
        head = self._nodes.get(self._head)
        if head is None or head.spec.config.serve is None:
            return
        try:
            await self._provider.driver(head).door().check()
        except RayClusterError as error:
            self._found[head.name].append(Finding(head.name, False, "serve", str(error)))
        else:
            self._found[head.name].append(Finding(head.name, True, "serve", "the door has HAProxy"))

    async def _check_node(self, name: str) -> None:
        found = self._found[name]
        if name not in self._nodes:
            error = self._snapshot.unreachable[name]
            if name in self._snapshot.cordoned:
                found.append(unchecked(name, "login", f"it is cordoned, and may be off: {error}"))
            elif isinstance(error, EngineError):
                found.append(Finding(name, False, "engine", str(error)))
            elif "~/.bashrc" in str(error):
                # The host has answered, and the error has its own advice.
                found.append(Finding(name, False, "login", str(error)))
            else:
                advice = "Check that the host is on, and that `auth` lets `ssh` in without a prompt"
                found.append(Finding(name, False, "login", f"{str(error).rstrip('.')}. {advice}"))
            return
        node, answer = self._nodes[name], None
        if node.state.lacks_machine:
            found.append(machine_finding(self._snapshot, name))
            del self._nodes[name]
            return
        if name in self._snapshot.forecast.shortages:
            found.append(machine_finding(self._snapshot, name))
        if node.has_host or node.state.container_runs:
            asked = time.time()
            try:
                answer = await ask(node, self._provider.driver(node).host_facts())
            except Unchecked as error:
                if isinstance(error.cause, UnreachableError | CommandError | TimeoutError):
                    advice = "Check that ~/.profile and ~/.bashrc there end without waiting"
                    found.append(Finding(name, False, "login", f"{error}\n{advice}"))
                    return
                found.append(Finding(name, True, "login", "the node answers"))
                found.append(unchecked(name, "tools", error))
            else:
                found += [Finding(name, True, "login", "commands run"), hosts.tools(node, answer)]
                found += [hosts.gpus(node, answer), *hosts.room(node, answer)]
                found += hosts.kernel_ports(node, answer)
                if offset := hosts.clock_offset(answer, asked, time.time()):
                    self._clocks[name] = offset
        found += await self._shared_software(node)
        found += self._neighbours(node)
        found += self._address_and_ports(node, answer)

    async def _shared_software(self, node: Node) -> list[Finding]:
        alike = not node.has_host and not node.state.container_runs
        key = node.spec.settings if alike else node.name
        async with self._turns[key]:
            first = self._first_alike.setdefault(key, node.name)
            if first == node.name:
                self._software[first] = await self._check_software(node)
        if first in self._versions:
            self._versions[node.name] = self._versions[first]
        return [attrs.evolve(each, node=node.name) for each in self._software[first]]

    async def _check_software(self, node: Node) -> list[Finding]:
        """The engine, the image and Ray."""
        name, settings = node.name, node.spec.settings
        same_image = (
            node.state.container_runs and recorded_image(node.spec, node.state) == settings.image
        )
        in_image = bool(settings.image) and not same_image
        found: list[Finding] = []
        if settings.image:
            found, usable = await self._check_image(node, in_image)
            if not usable:
                self._unusable_image.add(name)
                return [*found, unchecked(name, "ray", "the image cannot be run there yet")]
        if has_python_env(node.spec.config, settings.group) and (
            in_image or not node.state.has_python_env
        ):
            why = "up() has yet to build python_env here, and to find or download its Python"
            return [*found, unchecked(name, "ray", why)]
        found += await software.check_ray(self._provider, node, _coming(node), in_image=in_image)
        running = node.state.raylet is not None
        source: VersionSource = "image" if in_image else "running" if running else "installed"
        with contextlib.suppress(RayClusterError):
            if versions := await ask_versions(self._provider, node, source):
                self._versions[name] = versions
        return found

    async def _check_image(self, node: Node, in_image: bool) -> tuple[list[Finding], bool]:
        """The findings, and whether commands can run in the image."""
        name, settings = node.name, node.spec.settings
        engine = Finding(name, True, "engine", f"{settings.engine} answers")
        image = Finding(name, True, "image", f"{settings.image} is there, and runs")
        if not in_image:
            return [engine, image], True
        try:
            answer = await ask(node, self._provider.driver(node).host_facts(in_image=True))
        except Unchecked as error:
            if isinstance(error.cause, NotRunningError):
                absent = f"{settings.image} is not there yet; up() will fetch it"
                return [engine, Finding(name, True, "image", absent)], False
            excused = bool(node.initializes_host and settings.initialization_commands)
            excuse = ". initialization_commands may yet see to it" if excused else ""
            if isinstance(error.cause, EngineError | UnreachableError):
                return [Finding(name, excused, "engine", f"{error}{excuse}")], False
            if isinstance(error.cause, ConfigError):
                return [engine, Finding(name, excused, "image", f"{error}{excuse}")], False
            if isinstance(error.cause, CommandError):
                advice = "The image needs bash, and run_options that it can start with"
                return [engine, Finding(name, False, "image", f"{error}\n{advice}")], False
            return [unchecked(name, "image", error)], False
        tools = hosts.tools(node, answer)
        if not tools.ok:
            image = Finding(name, False, "image", f"in {settings.image}, {tools.message}")
        return [engine, image], True

    def _neighbours(self, node: Node) -> Iterator[Finding]:
        name = node.name
        in_the_way = [] if node.state.raylet else list(conflicts(self._snapshot, name))
        for each in in_the_way:
            if each.forceable:
                advice = "Take that down, use another host, or go ahead with up(force=True)"
                yield Finding(name, False, "other clusters", f"{each.message}. {advice}")
            else:
                yield Finding(name, False, "ports", each.message)
        if not any(each.forceable for each in in_the_way):
            others = ", ".join(
                dict.fromkeys(
                    f"the cluster {each.cluster}" if each.cluster else f"a Ray (pid {each.pid})"
                    for each in node.state.strangers
                )
            )
            message = f"it shares the machine with {others}" if others else "no other Ray runs here"
            yield Finding(name, True, "other clusters", message)

    def _address_and_ports(self, node: Node, answer: HostFacts | None) -> Iterator[Finding]:
        name, state, settings = node.name, node.state, node.spec.settings
        yield from (addressed := hosts.address(node))
        if not all(each.ok for each in addressed):
            return
        record, raylet = state.record, state.raylet
        stays = raylet and record and record.shown("port_range") == settings.port_range
        try:
            chosen = record.ports if record and stays else self._chooser.ports(name)
        except ConfigError as error:
            yield Finding(name, False, "ports", str(error).removeprefix(f"{name}: "))
            return
        if state.address and (node.has_host or node.state.container_runs):
            ports = links.planned_ports(node, chosen, agents=True)
            if stays:
                # What the node really has counts, since the user's commands need not heed ours.
                extra = [] if settings.start_commands else ports
                ports = [*links.live_ports(node), *(each for each in extra if not each.sample)]
            self._ports[name] = list({each.target: each for each in reversed(ports)}.values())[::-1]
        if raylet and stays and settings.port_range and settings.start_commands:
            span = parse_port_range(settings.port_range)
            if raylet.first_worker_port not in span:
                message = "Ray runs outside ray.port_range. Start it with $RAY_START_COMMAND"
                yield Finding(name, False, "ports", message)
                return
        if chosen.get("min_worker") and (settings.port_range or not settings.start_commands):
            first, last = chosen["min_worker"], chosen["max_worker"]
            cpus = str(settings.start_params.get("num-cpus", answer.cpus if answer else 0))
            need = (int(cpus) if cpus.isdecimal() else 0) + _EXTRA_WORKER_PORTS
            ok = last - first + 1 >= need
            advice = "" if ok else f", and it needs {need} or more. Widen ray.port_range"
            yield Finding(name, ok, "ports", f"worker processes get ports {first}-{last}{advice}")

    def _compare(self) -> None:
        """What only shows between nodes: versions, clocks, and a host that is listed twice."""
        known = {name: self._versions[name] for name in self._nodes if name in self._versions}
        unsure = [x for x, node in self._nodes.items() if runs_commands_first(node, _coming(node))]
        for finding in software.compare_versions(self._snapshot.specs, known, unsure=unsure):
            self._found[finding.node].append(finding)
        hosts_seen: dict[str, str] = {}
        for name, node in self._nodes.items():
            found = self._found[name]
            if name in self._clocks and name != self._head and self._head in self._clocks:
                own, heads = self._clocks[name], self._clocks[self._head]
                found.append(hosts.clock(name, own, heads, "the head's"))
            elif name in self._clocks:
                found.append(hosts.clock(name, self._clocks[name], (0, 0), "the caller's"))
            identity = node.state.identity
            if identity and (first := hosts_seen.setdefault(identity, name)) != name:
                message = f"it is the same host as {first}; list it once"
                found.append(Finding(name, False, "address", message))

    async def _check_network(self) -> None:
        names = [name for name in self._nodes if name != self._head]
        ready = [self._nodes[name] for name in names if name in self._ports]
        tried = {}
        if self._head in self._ports:
            head = self._nodes[self._head]
            tried = await links.try_links(self._provider, head, ready, self._ports)
        for name in names:
            if name in tried:
                self._found[name] += (_link_finding(name, link) for link in tried[name])
            else:
                why = "it or the head does not run yet, or has a problem of its own"
                self._found[name].append(unchecked(name, "network", why))

    async def _check_storage(self) -> None:
        """Until a host has the image, the host itself shows whether the folder is shared."""
        if not self._snapshot.specs[self._head].settings.shared_folder:
            return
        nodes, in_image = [], set()
        for name, node in self._nodes.items():
            if any(each.subject == "login" and not each.ok for each in self._found[name]):
                continue
            if name not in self._unusable_image and storage.needs_new_container(node):
                in_image.add(name)
            elif node.state.container_runs and storage.needs_new_container(node):
                continue
            nodes.append(node)
        found = {}
        if nodes:
            found = await storage.prove_storage(
                self._provider, nodes[0], nodes[1:], in_image=in_image, keep_folder=False
            )
        for name, findings in self._found.items():
            why = "it has no machine or image yet, or has a problem of its own"
            finding = found.get(name) or unchecked(name, storage.SUBJECT, why)
            # The writer's commands may mount the folder, and so may the reader's own.
            pair = (nodes[0], self._nodes[name]) if not finding.ok else ()
            if any(map(storage.may_mount_later, pair)):
                finding = unchecked(
                    name, storage.SUBJECT, f"setup may yet mend this: {finding.message}"
                )
            findings.append(finding)


def _link_finding(worker: str, link: links.Link) -> Finding:
    if link.blocked:
        return Finding(worker, False, "network", link.problem())
    if link.unchecked or not link.outcomes:
        why = link.unchecked or "the start commands choose the worker's ports; up() checks them"
        return unchecked(worker, "network", why)
    way = "the head reaches it" if link.source.spec.is_head else "it reaches the head"
    parts = [f"{way} on {links.ports_text(link.open)}"] if link.open else []
    if unsure := [port for port in link.outcomes if port not in link.open]:
        parts.append(
            f"{links.ports_text(unsure)} of {link.target.name} could not be checked, since nothing"
            " could be made to listen there (that takes python3)"
        )
    return Finding(worker, True, "network", "; ".join(parts), checked=not unsure)


def _coming(node: Node) -> tuple[Step, ...]:
    """The steps that `up` would take before it starts the node."""
    return () if node.state.raylet else (Step.INITIALIZE, Step.FILES, Step.SETUP)
