"""What an apply tells a node's supervisor, and when."""

from __future__ import annotations

import asyncio
import contextlib

import attrs

from raycluster_sdk.errors import CommandError, ConflictError
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.node.steps import SyncServices
from raycluster_sdk.updater.decide.services import launcher_for, why_no_return
from raycluster_sdk.updater.decide.supervising import inherited_age
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform

# A worker's supervisor starts without the head's if that takes longer, as behind a trial.
_HEADS_TURN_S = 10


async def supervise_new_machine(context: ApplyContext, name: str) -> None:
    """Give a machine its deadline before its setup, so that a caller who dies leaks nothing."""
    node = context.node(name)
    wanted, lease = node.spec.settings.supervise, node.state.lease
    if wanted is None or lease is None:
        return
    if not node.spec.settings.initialization_commands and (why := why_no_return(node)):
        raise ConflictError(f"{name}: {why}", nodes=[name])
    if wanted.can_end and lease.release_command and (lease.disposable or lease.is_job):
        launcher = launcher_for(wanted, node) or Launcher.PROCESS
        early = await completed(context, name, wanted) if node.spec.is_head else wanted
        # The setup may be what brings its Python.
        with contextlib.suppress(CommandError):
            await perform(context, name, SyncServices(run=((early, launcher),)))


async def completed(context: ApplyContext, name: str, service: Supervisor) -> Supervisor:
    """With what only an apply knows."""
    head = context.head
    if name == head.spec.name:
        await context.lock.show_supervisor(context.node(name))
        age = inherited_age(context.snapshot)
        return attrs.evolve(service, age_s=age and age + context.elapsed())
    # What it saves names the head's ports.
    await head.wait(head.ready)
    planned = (x.steps for x in context.diff.plan.actions if x.node == head.spec.name)
    if Step.SERVICES in next(planned, ()):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(head.has_services.wait(), _HEADS_TURN_S)
        return attrs.evolve(service, awaits_head=head.has_services.is_set())
    theirs = head.state.services.get(service.name)
    return attrs.evolve(service, awaits_head=bool(theirs and theirs.running))
