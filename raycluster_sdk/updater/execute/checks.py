"""The checks that an apply makes for the nodes that it starts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

import attrs

from raycluster_sdk.concurrency import Ticks, alongside, for_each, gather
from raycluster_sdk.config.hosts import is_loopback
from raycluster_sdk.errors import ConfigError, RayClusterError, UnreachableError
from raycluster_sdk.model.check import Finding
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.steps import Stop
from raycluster_sdk.updater.checks import hosts, links, software
from raycluster_sdk.updater.decide.intent import Scale
from raycluster_sdk.updater.decide.machines import moves_later
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform
from raycluster_sdk.updater.execute.storage import prove_before_stopping

# The user's own start commands may first bring up the network that Ray needs.
_OWN_COMMANDS_GRACE_S = 15
# A start that ends sooner has reached the GCS.
_FIRST_DIAL_S = 0.5


async def check_before_start(context: ApplyContext) -> dict[str, RayClusterError]:
    """The nodes that could not start, each with its error. Call it before anything is stopped."""
    starting = {
        each.node: each
        for each in context.diff.plan.actions
        if Step.START in each.steps
        and not (moves_later(each) or context.states[each.node].lacks_machine)
    }
    failed: dict[str, RayClusterError] = {}
    for name in starting:
        try:
            context.ports.ports(name)
        except ConfigError as error:
            failed[name] = error
        node = context.node(name)
        if unfit := _refusal(context, node, hosts.address(node)):
            failed[name] = unfit
    failed |= await _check_installed(context, [starting[n] for n in starting if n not in failed])
    if context.head.spec.name not in failed:
        fit = {name: action for name, action in starting.items() if name not in failed}
        failed |= await prove_before_stopping(context, fit)
    if not failed:
        failed |= await _check_new_ports(context, starting)
    return failed


def can_do_without(context: ApplyContext, failed: Collection[str]) -> bool:
    """Whether the other nodes go ahead: in a scaling, or if `min_ready` can still be met."""
    head, *workers = context.diff.selection.wanted
    least = 0 if isinstance(context.diff.intent, Scale) else context.limits.min_ready
    left = sum(name not in failed for name in workers)
    return head not in failed and least is not None and left >= least


async def launch_checked(
    context: ApplyContext, name: str, launch: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Start a worker, but give up once the GCS proves out of its reach; Ray would take minutes."""
    worker, head = context.node(name), context.head.node
    own_commands = bool(worker.spec.settings.start_commands)
    patience = context.elapsed() + (_OWN_COMMANDS_GRACE_S if own_commands else 0)

    async def watch() -> None:
        # Without its head, `ray start` would go on trying for a quarter of an hour.
        await context.head.watch()
        await asyncio.sleep(_FIRST_DIAL_S)
        raylet = head.state.raylet
        ip = raylet.ip if raylet and own_commands else head.head.ip
        if not head.head.gcs_port or _same_host(head, worker):
            return
        gcs = [links.Port(ip, head.head.gcs_port, "GCS", listening=True)]
        async for _ in Ticks(1):
            link = await links.Dialer(context.provider).link(worker, head, gcs)
            if not link.blocked:
                return
            if context.elapsed() >= patience:
                raise _Blocked(link)

    try:
        await alongside(launch(), watch())
    except _Blocked as blocked:
        await _give_up(context, name, [blocked.link])


async def check_joined(context: ApplyContext, name: str) -> None:
    """Ray lists a worker that the head cannot reach, and marks it dead only a minute later."""
    worker, head = context.node(name), context.node(context.head.spec.name)
    if _same_host(head, worker):
        return
    # A raylet that was started in the background may have been seen before it listened.
    for node in (worker, head):
        if node.state.raylet and node.state.raylet.python and len(node.state.raylet.ports) < 2:
            await context.refresh(node.name)
    worker, head = context.node(name), context.node(head.name)
    both = await gather(
        context.dialer.link(head, worker, links.live_ports(worker)),
        links.Dialer(context.provider).link(worker, head, links.live_ports(head)),
    )
    if blocked := [link for link in both if link.blocked]:
        await _give_up(context, name, blocked)


async def explain_by_install(context: ApplyContext, name: str) -> None:
    """After a failed start of the generated command, which setup has not made possible."""
    node = context.node(name)
    if not node.spec.settings.start_commands:
        findings = await software.check_ray(context.provider, node, ())
        if error := _refusal(context, node, findings):
            raise error from None


def _refusal(context: ApplyContext, node: Node, findings: list[Finding]) -> ConfigError | None:
    stopping = (each.message for each in findings if software.stops_start(node, each))
    problem = next(stopping, "")
    return ConfigError(context.redact(f"{node.name}: {problem}")) if problem else None


@attrs.define
class _Blocked(Exception):
    link: links.Link


async def _give_up(context: ApplyContext, name: str, blocked: list[links.Link]) -> None:
    # A head that has failed refuses connections too, and its own error says more.
    await context.head.wait(context.head.ready)
    # Until Ray gave the worker up, it would place tasks there that hang.
    with contextlib.suppress(RayClusterError):
        await perform(context, name, Stop())
    raise _network_error(blocked) from None


def _network_error(blocked: list[links.Link]) -> UnreachableError:
    return UnreachableError(blocked[0].target.name, "; and ".join(e.problem() for e in blocked))


async def _check_installed(
    context: ApplyContext, actions: list[Action]
) -> dict[str, RayClusterError]:
    failed: dict[str, RayClusterError] = {}
    # A look into an image takes a container, so one good answer serves all that use it alike.
    good: set[object] = set()
    turns: dict[object, asyncio.Lock] = {}

    async def check(action: Action) -> None:
        node = context.node(action.node)
        settings = node.spec.settings
        if software.runs_commands_first(node, action.steps) or Step.BUILD in action.steps:
            return
        in_image = bool(settings.image) and not {Step.CONTAINER, Step.RESUME}.isdisjoint(
            action.steps
        )
        key = (settings.image, settings.run_options, node.spec.is_head) if in_image else node.name
        async with turns.setdefault(key, asyncio.Lock()):
            if key not in good and await is_fine(node, action, in_image):
                good.add(key)

    async def is_fine(node: Node, action: Action, in_image: bool) -> bool:
        findings = await software.check_ray(context.provider, node, action.steps, in_image=in_image)
        if error := _refusal(context, node, findings):
            failed[node.name] = error
        for each in () if error else findings:
            if not each.ok:
                context.notice(node.name, each.message)
        return all(each.ok for each in findings)

    await for_each(actions, check)
    return failed


async def _check_new_ports(
    context: ApplyContext, starting: Mapping[str, Action]
) -> dict[str, RayClusterError]:
    """A running node is not stopped for an address or ports that a firewall blocks."""
    head_name, snapshot = context.head.spec.name, context.snapshot
    moving: set[str] = set()
    ports: dict[str, list[links.Port]] = {}
    nodes = {name: context.node(name) for name in (head_name, *starting)}
    for name, node in nodes.items():
        ports[name] = links.live_ports(node)
        if name not in starting:
            continue
        planned = links.planned_ports(node, context.ports.ports(name), agents=False)
        planned = [port for port in planned if not port.sample]
        in_use = {port.target for port in ports[name]}
        if snapshot.is_running(name) and any(
            port.target not in in_use for port in planned if port.purpose in ("GCS", "raylet")
        ):
            moving.add(name)
        # A container of the docker provider may get another address.
        unknown = software.runs_commands_first(node, starting[name].steps) or not node.has_host
        ports[name] = [] if unknown else planned
    head = nodes.pop(head_name)
    if not ports[head_name]:
        return {}
    workers = [
        node
        for name, node in nodes.items()
        if snapshot.is_running(name) and moving & {name, head_name}
        if ports[name] and not _same_host(head, node)
    ]
    tried = await links.try_links(context.provider, head, workers, ports)
    blocked = {name: [link for link in both if link.blocked] for name, both in tried.items()}
    return {name: _network_error(found) for name, found in blocked.items() if found}


def _same_host(head: Node, worker: Node) -> bool:
    return head.state.machine == worker.state.machine and is_loopback(worker.state.address)
