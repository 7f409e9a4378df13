"""Making a node's services match its settings."""

from __future__ import annotations

from raycluster_sdk.errors import ConflictError
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.node.steps import SyncServices
from raycluster_sdk.updater.decide.services import launcher_for, why_no_return
from raycluster_sdk.updater.execute import supervising
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform


async def sync_services(context: ApplyContext, name: str) -> None:
    node = context.node(name)
    if why := why_no_return(node):
        raise ConflictError(f"{name}: {why}", nodes=[name])
    wanted = [await _completed(context, name, each) for each in node.spec.settings.services]
    step = SyncServices(
        run=tuple((each, launcher_for(each, node) or Launcher.PROCESS) for each in wanted),
        remove=tuple(node.state.services.keys() - {each.name for each in wanted}),
    )
    await perform(context, name, step)
    if node.spec.is_head:
        context.head.has_services.set()


async def _completed(context: ApplyContext, name: str, service: Service) -> Service:
    """With what only an apply knows."""
    if isinstance(service, Supervisor):
        return await supervising.completed(context, name, service)
    return service
