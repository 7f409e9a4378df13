"""Deploying `serve.config`, and leading the front door to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.concurrency import Ticks, now
from raycluster_sdk.config.model import UpdateConfig
from raycluster_sdk.errors import ConflictError, DeadlineError, ServeError, UnreachableError
from raycluster_sdk.model.door import Door, proxy_address, side_of
from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.serve import FAILED, RUNNING, Application, serve_document, with_grace
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.steps import KeepApplications
from raycluster_sdk.updater.decide.serve import (
    code_of,
    lack_of_room,
    wanted_door,
    with_backend,
    with_surge,
)
from raycluster_sdk.updater.decide.services import launcher_for
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform

# Serve's targets follow a new config with some delay.
_SURE_OF_NO_ROOM_S = 3
_ROUTES_TIMEOUT_S = 30
_SURGE_PATIENCE_S = 30
_NO_DEPLOYMENT = re.compile(r"Deployment '.*' does not exist")
_IMPORT_HINT = "\nFor code in a mount, put its folder in PYTHONPATH under `env`."


class _CannotSurge(Exception):
    """Other work has the spare room, or the new code no longer has one of the deployments."""


async def sync_serve(context: ApplyContext, name: str) -> None:
    node = context.node(name)
    door, wanted = context.provider.driver(node).door(), wanted_door(node.spec)
    api = await context.api() if node.spec.is_head else None

    def tell(message: str) -> None:
        context.notice(name, message)

    if wanted is None:
        await perform(context, name, KeepApplications(None))
        await leave_door(door, node.spec)
        if api and any(each.code for each in await api.applications()):
            await deploy(api, {"applications": []}, context.limits, tell)
        return
    if api is None:
        raise ServeError("serve needs Ray's dashboard, and the head runs without it")
    record = node.state.record
    assert record is not None
    port = (await api.serve()).port or record.ports.get("serve") or context.ports.for_serve(name)
    if port == wanted.port and node.has_host:
        raise ConflictError(
            f"Serve was started at port {port}, which the front door needs; call up() again",
            nodes=[name],
        )
    await context.records.save(name, attrs.evolve(record, ports={**record.ports, "serve": port}))
    address = proxy_address(node, port)
    backends = with_backend(await door.state(), side_of(node.spec), address)
    await door.open(wanted, launcher_for(wanted, node) or Launcher.PROCESS, backends)
    document = serve_document(node.spec.settings, code_of(context.snapshot.layout.files), address)
    document = await deploy(api, document, context.limits, tell)
    await _await_proxy(door, address, has_routes=_has_routes(document))
    await perform(context, name, KeepApplications(document))


async def leave_door(door: Door, spec: NodeSpec) -> None:
    """The door goes with the last head behind it."""
    state = await door.state()
    others = [each for each in (state.backends if state else ()) if each.side != side_of(spec)]
    await (door.set_backends(others) if others else door.remove())


async def deploy(
    api: RayApi, document: Mapping[str, Any], limits: UpdateConfig, tell: Callable[[str], None]
) -> dict[str, Any]:
    """Return once the applications run, with the document that Serve then has."""
    names = [each["name"] for each in document["applications"]]

    async def send(version: Mapping[str, Any], *, surges: bool = False) -> Sequence[Application]:
        await api.deploy(version)
        return await await_applications(api, names, limits.health_timeout_s, tell, surges=surges)

    # Deployments are only known once their code has been imported, so those that run stand in.
    sent: Mapping[str, Any] = with_surge(document, await api.applications(), await api.nodes())
    try:
        running = await send(sent, surges=sent != document)
    except _CannotSurge:
        running = await send(sent := document)
    longer = with_grace(document, running, limits.drain_timeout_s)
    if longer != sent:
        await send(longer)
    return longer


async def await_applications(
    api: RayApi,
    names: Collection[str],
    seconds: float,
    tell: Callable[[str], None],
    *,
    surges: bool = False,
) -> Sequence[Application]:
    """Wait until these run and the other declared ones are gone, or for `seconds` with no news.

    Raises `ServeError` as soon as one has failed, or cannot fit.
    """
    told, news, has_room, all_placed = set[str](), now(), now(), now()
    async for _ in Ticks(0.1, 1):
        try:
            applications = (await api.serve()).applications
            nodes = await api.nodes()
        except UnreachableError as error:
            if now() - news > seconds:
                raise
            problem, detail = error.reason, ""
        else:
            ours = {x.name: x for x in applications if x.name in names}
            late = [x for x in ours.values() if x.state != RUNNING]
            late += [x for x in applications if x.declared and x.name not in names]
            if not any(each.unplaced for x in late for each in x.deployments):
                all_placed = now()
            is_renamed = any(_NO_DEPLOYMENT.search(x.message) for x in late)
            if surges and (is_renamed or now() - all_placed > _SURGE_PATIENCE_S):
                raise _CannotSurge
            if failed := [x for x in late if x.state == FAILED or _gave_up(x)]:
                raise ServeError("\n".join(map(_failure, failed)))
            if not late and len(ours) == len(names):
                break
            if not (why := lack_of_room(ours.values(), nodes)):
                has_room = now()
            elif now() - has_room > _SURE_OF_NO_ROOM_S:
                raise ServeError(f"{why}. Add workers, or ask for less in serve.config")
            problem = ", ".join(map(_progress, late)) or "applications that Serve does not list"
            detail = "".join(f"\n{x.message}" for x in late if x.message)
        if problem not in told:
            told.add(problem)
            news = now()
            tell(f"waiting for {problem}")
        if now() - news > seconds:
            raise DeadlineError(
                f"Serve came no further within health_timeout_s ({seconds:g} s): {problem}{detail}"
            )
    return applications


async def _await_proxy(door: Door, address: Target, *, has_routes: bool) -> None:
    """Serve's proxy learns of the routes a moment after they run."""
    began = now()
    async for _ in Ticks(0.1, 1):
        answer = await door.ask(address, "/-/routes", _ROUTES_TIMEOUT_S)
        if answer.status is not None and (answer.status != 503 or not has_routes):
            return
        if now() - began > _ROUTES_TIMEOUT_S:
            raise ServeError(f"the front door cannot reach Serve's proxy: {answer.text[:200]}")


def _has_routes(document: Mapping[str, Any]) -> bool:
    return any(each.get("route_prefix", "/") for each in document["applications"])


def _gave_up(application: Application) -> bool:
    """After a rise in capacity, replicas that cannot start only make it unhealthy."""
    return application.state == "UNHEALTHY" and "deployment failed to start" in application.message


def _progress(application: Application) -> str:
    counts = f", {application.running} of {application.wanted} replicas" * bool(application.wanted)
    if (fresh := sum(each.fresh for each in application.deployments)) not in (
        0,
        application.running,
    ):
        counts += f", {fresh} of them new"
    return f"{application.name} ({application.state.lower()}{counts})"


def _failure(application: Application) -> str:
    hint = _IMPORT_HINT * ("ModuleNotFoundError" in application.message)
    return f"the Serve application {application.name} failed: {application.message}{hint}"
