"""Planning for a caller who lacks a variable that the config takes from the caller."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from raycluster_sdk.config.variables import lacking
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.record import Fields, Item, Record
from raycluster_sdk.model.secrets import HIDDEN
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.snapshot import Snapshot

# Stopping is not among these, so that anyone can take a cluster down.
_NEED_VARIABLES = frozenset(
    {Step.INITIALIZE, Step.BUILD, Step.SETUP, Step.START, Step.POST_START, Step.ON_READY}
)


def as_recorded(fields: Fields, names: Collection[str], record: Record | None) -> Fields:
    """`fields`, with these variables at the values that the node has."""
    recorded = record.fields if record else {}
    theirs = {_name(item): item for item in recorded.get("env", ())}
    items = [theirs.get(name) or Item(f"{name}={HIDDEN}", "") for name in names]
    filled = {**fields, "env": tuple(sorted((*fields.get("env", ()), *items), key=_name))}
    for name, field in (("RAY_AUTH_TOKEN", "auth_token"), ("RAY_AUTH_MODE", "auth_mode")):
        if name in names and field in recorded:
            filled[field] = recorded[field]
    return filled


def require_variables(snapshot: Snapshot, actions: Iterable[Action]) -> None:
    """Raise `ConfigError` if one of the actions would run without a variable."""
    # A supervisor saves the start commands, with their variables.
    saving = {Step.SERVICES} if snapshot.layout.config.supervise.restart else set()
    needy = (each.node for each in actions if (_NEED_VARIABLES | saving).intersection(each.steps))
    groups = dict.fromkeys(snapshot.specs[name].settings.group for name in needy)
    found = (x for group in groups for x in lacking(snapshot.layout.config, group).values())
    if problems := dict.fromkeys(each.problem() for each in found):
        raise ConfigError(list(problems))


def _name(item: Item) -> str:
    return item.shown.partition("=")[0]
