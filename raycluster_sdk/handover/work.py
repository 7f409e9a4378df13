"""What a handover does about the work on the side that is to end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from raycluster_sdk.errors import DisruptionError, UnreachableError
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.serve import Application
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.consent import Consent, listed
from raycluster_sdk.updater.decide.risk import guarding
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.ray import api_of, with_work


@attrs.frozen
class OldWork:
    # Jobs and drivers, which end by themselves.
    awaited: tuple[Work, ...] = ()
    # What neither ends nor moves: detached actors, and applications that no config of ours has.
    unmovable: tuple[Work, ...] = ()
    # The applications of `serve.config`.
    moving: tuple[Application, ...] = ()


async def old_work(provider: Provider, side: Snapshot) -> OldWork:
    head = side.gcs_node
    if head is None or (side.work is None and not side.why_work_is_unknown()):
        return OldWork()
    if (api := await api_of(provider, head)) is None:
        raise UnreachableError(head.name, "the old head's dashboard is not running")
    work = side.work if side.work is not None else (await with_work(provider, side)).work
    has_serve = any(each.kind == "application" for each in work or ())
    return sort_out(work or (), await api.applications() if has_serve else ())


def sort_out(work: Iterable[Work], applications: Sequence[Application]) -> OldWork:
    moving = tuple(each for each in applications if each.declared and each.code)
    names, awaited, unmovable = {each.name for each in moving}, list[Work](), list[Work]()
    for each in guarding(work):
        if each.kind == "application" and each.id not in names:
            unmovable.append(each)
        elif not each.application:
            (awaited if each.kind == "job" else unmovable).append(each)
    return OldWork(tuple(awaited), tuple(unmovable), moving)


def check_unmovable(consent: Consent, unmovable: Iterable[Work]) -> None:
    if spared := [each for each in unmovable if not consent.covers(each)]:
        raise DisruptionError(
            "a handover cannot move detached actors, applications that are not in serve.config, or"
            " ones whose replicas do not fit twice. This work was left running. End it, or give it"
            f" up with force=True.{listed(spared)}"
        )
