"""Starting Ray on a node, up to the moment that Ray lists it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from raycluster_sdk.concurrency import Ticks, alongside, deadline, gather
from raycluster_sdk.errors import CommandError, ConfigError, DeadlineError, NotRunningError
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.node.steps import Stop
from raycluster_sdk.updater.decide.token import missing_token
from raycluster_sdk.updater.execute.checks import check_joined, explain_by_install, launch_checked
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.head import is_serving
from raycluster_sdk.updater.execute.perform import perform
from raycluster_sdk.updater.execute.versions import explain_failed_start, has_own_folder
from raycluster_sdk.updater.observe.versions import ask_versions

# How long a start command that has put Ray in the background may take to bring it up.
_BACKGROUND_GRACE_S = 60
Launch = Callable[[], Coroutine[Any, Any, None]]


async def start_head(context: ApplyContext, name: str, launch: Launch) -> None:
    head = context.head

    async def watch_for_raylet() -> None:
        # Workers that start sooner only poll for it, and give up on a slow head.
        await asyncio.sleep(2)
        # Each look takes time from a head that is busy starting.
        async for _ in Ticks(0.8, 0.8):
            head.learn_running(await context.refresh(name))
            if head.running.is_set():
                return

    try:
        if len(context.diff.selection.wanted) > 1:
            await alongside(launch(), watch_for_raylet())
        else:
            await launch()
    except CommandError:
        await explain_by_install(context, name)
        raise
    async with _ready_deadline(context, name, "ready for jobs"):
        head.learn_running(await _serving(context, name))

        async def learn_versions() -> None:
            head.versions = await context.provider.driver(head.node).versions("running")

        await gather(_listed(context, name, as_head=True), learn_versions())
    # The user's own commands can get round the start hook, which refuses this sooner.
    if head.versions and (problem := missing_token(head.spec.settings, head.versions.ray)):
        await perform(context, name, Stop(graceful=False))
        raise ConfigError(f"{name}: {problem}")


async def start_worker(context: ApplyContext, name: str, launch: Launch) -> Versions | None:
    """Return the versions that it runs."""
    head = context.head
    try:
        async with await _turn_on_machine(context, name):
            await launch_checked(context, name, launch)
    except CommandError:
        await head.wait(head.ready)
        await explain_by_install(context, name)
        await explain_failed_start(context, name)
        raise
    async with _ready_deadline(context, name, "seen running"):
        await _running(context, name)
    versions = await ask_versions(context.provider, context.node(name), "running")
    await head.wait(head.ready)
    async with _ready_deadline(context, name, "listed by Ray"):
        await _listed(context, name, as_head=False)
    await check_joined(context, name)
    return versions


async def _turn_on_machine(context: ApplyContext, name: str) -> AbstractAsyncContextManager[None]:
    """Older Rays put all of a machine's nodes in one folder, and race for names in it."""
    state = context.states[name]
    turn = context.shared_machines.get(state.machine)
    if turn is None or state.container or await has_own_folder(context, name):
        return nullcontext()
    return turn


async def await_rejoined(context: ApplyContext, name: str) -> None:
    """Wait for a node that the apply did not start, such as after the head came back."""
    async with _ready_deadline(context, name, "listed by Ray"):
        await _listed(context, name, as_head=False)


def _ready_deadline(
    context: ApplyContext, name: str, goal: str
) -> AbstractAsyncContextManager[None]:
    seconds = context.limits.ready_timeout_s
    return deadline(
        seconds,
        lambda: DeadlineError(f"{name} was not {goal} within ready_timeout_s ({seconds:g} s)"),
    )


async def _running(context: ApplyContext, name: str) -> NodeState:
    spec = context.snapshot.specs[name]
    patience = context.elapsed() + (_BACKGROUND_GRACE_S if spec.settings.start_commands else 0)
    async for _ in Ticks(0.2):
        state = await context.refresh(name)
        if state.raylet and (state.head or not spec.is_head):
            break
        if not state.starting or context.elapsed() > patience:
            what = "Ray head" if spec.is_head else "Ray"
            cause = (
                f". If it started and died: {context.redact(state.death)}" if state.death else ""
            )
            raise NotRunningError(
                f"{name}: the start commands succeeded, but left no {what} running. They must"
                " start it as this user and keep their environment (no sudo, `env -i` or service)"
                + cause
            )
    return state


async def _serving(context: ApplyContext, name: str) -> NodeState:
    # `ray start` gives up on a slow dashboard, and after a kept state does not wait for it at all.
    async for _ in Ticks(0.2):
        state = await _running(context, name)
        if is_serving(state):
            break
        if not (state.head and state.head.dashboard_starting):
            raise NotRunningError(
                f"{name}: Ray started, but its dashboard did not, so it can take no jobs. Is the"
                f" dashboard's port in use? See dashboard.log in {state.logs}"
            )
    return state


async def _listed(context: ApplyContext, name: str, *, as_head: bool) -> None:
    state, api = context.states[name], await context.api()
    logs = state.logs
    async for _ in Ticks(0.1):
        if state.raylet is None:
            cause = f" ({context.redact(state.death)})" if state.death else ""
            raise NotRunningError(f"{name}: Ray ended before it had joined{cause}; see {logs}")
        node_id = state.raylet.node_id
        if api is None or (
            await api.nodes(node_id) and (not as_head or await api.accepts_jobs(node_id))
        ):
            return
        state = await context.refresh(name)
