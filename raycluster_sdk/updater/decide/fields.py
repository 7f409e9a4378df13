"""The one table from a node's settings to the action that a change of each needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import attrs

from raycluster_sdk.config.run_options.translation import describe_run_options
from raycluster_sdk.config.showing import exports_hidden
from raycluster_sdk.model.names import compact_json, digest
from raycluster_sdk.model.plan import ActionKind, Change
from raycluster_sdk.model.python_env import Environment
from raycluster_sdk.model.record import PUBLIC_FIELDS, Fields, Item, Record
from raycluster_sdk.model.secrets import HIDDEN, Redactor, is_secret
from raycluster_sdk.model.service import Service
from raycluster_sdk.model.spec import NodeSpec, Settings
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.python_env import environment_items, package_changes


class Rule(NamedTuple):
    kind: ActionKind
    # The first step to redo; None if the new value only needs recording.
    step: Step | None
    # On the head, Ray's stored state is of no use after this change.
    loses_state: bool = False


REPLACE = Rule(ActionKind.REPLACE, Step.CONTAINER)
_REPLACE_LOSING_STATE = Rule(ActionKind.REPLACE, Step.CONTAINER, loses_state=True)
REINIT = Rule(ActionKind.REINIT, Step.SETUP)
RESTART = Rule(ActionKind.RESTART, Step.START)
_RESTART_LOSING_STATE = Rule(ActionKind.RESTART, Step.START, loses_state=True)
SERVICE = Rule(ActionKind.SERVICE, Step.SERVICES)
DEPLOY = Rule(ActionKind.DEPLOY, Step.SERVE)
NEW_MACHINE = Rule(ActionKind.REPLACE, Step.RELEASE, loses_state=True)

RULES: Mapping[str, Rule] = {
    "sbatch": NEW_MACHINE,
    "machine": NEW_MACHINE,
    "image": REPLACE,
    "container_name": REPLACE,
    "run_options": REPLACE,
    "engine_options": REPLACE,
    "use_podman": _REPLACE_LOSING_STATE,
    "internal_network": _REPLACE_LOSING_STATE,
    "disable_shm_size_detection": REPLACE,
    "disable_automatic_runtime_detection": REPLACE,
    "file_mounts": REINIT,
    "initialization_commands": Rule(ActionKind.REINIT, Step.INITIALIZE),
    "setup_commands": REINIT,
    "role": _RESTART_LOSING_STATE,
    "group": RESTART,
    "cluster_synced_files": RESTART,
    "activate": RESTART,
    "python_env": RESTART,
    "env": RESTART,
    "shared_storage": RESTART,
    "start_commands": RESTART,
    "start_params": RESTART,
    "resources": RESTART,
    "labels": RESTART,
    "ray_ip": _RESTART_LOSING_STATE,
    "interface": _RESTART_LOSING_STATE,
    "port": _RESTART_LOSING_STATE,
    "port_range": RESTART,
    "dashboard_port": RESTART,
    "dashboard_host": RESTART,
    "persist_head": _RESTART_LOSING_STATE,
    "usage_stats": RESTART,
    "auth_mode": _RESTART_LOSING_STATE,
    "auth_token": _RESTART_LOSING_STATE,
    "supervise": SERVICE,
    "front_door": DEPLOY,
    "applications": DEPLOY,
    "serve_options": DEPLOY,
    "serve_proxy": DEPLOY,
    "post_start": Rule(ActionKind.HOOK, Step.POST_START),
    "on_ready": Rule(ActionKind.HOOK, Step.ON_READY),
    "pre_stop": Rule(ActionKind.HOOK, None),
}
# A container's mounts are fixed when it is made.
CONTAINER_RULES: Mapping[str, Rule] = {**RULES, "file_mounts": REPLACE, "shared_storage": REPLACE}
CONTENT_RULES: Mapping[str, Rule] = {
    "sync": Rule(ActionKind.SYNC, Step.FILES),
    "restart": RESTART,
    "reinit": REINIT,
}

_DEFAULTS = Settings(role="worker")
_SECRET = ("applications", "serve_options", "serve_proxy", "auth_token", "engine_options", "env")


def fields_of(settings: Settings, cluster: str, redact: Redactor) -> Fields:
    """The form in which settings are recorded and compared."""
    fields = {}
    for name in attrs.fields_dict(Settings):
        value = getattr(settings, name)
        if name == "role" or value != getattr(_DEFAULTS, name):
            is_safe = name == "env" or name in PUBLIC_FIELDS
            fields[name] = tuple(
                Item(shown if is_safe else redact(shown), digest([cluster, name, part]))
                for shown, part in _parts(name, value)
            )
    return fields


def _parts(name: str, value: object) -> list[tuple[str, object]]:
    """The items of a value: what to show of each, and what to take its digest of."""
    if isinstance(value, Environment):
        return [(each, each) for each in environment_items(value)]
    if isinstance(value, Service):
        value = value.recorded()
    if isinstance(value, tuple):
        if name == "run_options":
            # Options mean the same however they are spread over the list's items.
            return [(describe_run_options(value), " ".join(value))]
        return [(each, each) for each in value]
    if not isinstance(value, Mapping):
        return [(HIDDEN if name in _SECRET else _text(value), value)]
    pairs = sorted(value.items())
    if name == "file_mounts":
        # A file that goes into a folder keeps its name there.
        return [
            (target, [target, None if mount.tree.is_dir else mount.tree.source.name])
            for target, mount in pairs
        ]
    return [(f"{key}={_entry(name, key, each)}", [key, each]) for key, each in pairs]


def _entry(name: str, key: str, value: object) -> str:
    if (name, key) == ("sbatch", "export"):
        return exports_hidden(value)
    hidden = name in _SECRET or (name == "machine" and is_secret(key, str(value)))
    return HIDDEN if hidden else _text(value)


def is_recorded(record: Record, cluster: str, name: str, part: object) -> bool:
    """Whether a record's setting has this value, this item, or this `[key, value]` entry."""
    wanted = digest([cluster, name, part])
    return any(item.digest == wanted for item in record.fields.get(name, ()))


def recorded_image(spec: NodeSpec, state: NodeState) -> str | None:
    """The name of the image that a node was set up with, if it can be told.

    Release 0.1 hid parts of it in the record, so each candidate is checked by its digest.
    """
    record = state.record
    if record is None:
        return None
    names = (record.shown("image"), state.container and state.container.image, spec.settings.image)
    return next((x for x in names if x and is_recorded(record, spec.cluster, "image", x)), None)


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else compact_json(value)


def changes(before: Fields, after: Fields) -> list[Change]:
    """A change for each field that differs, showing only the items that do."""
    found = []
    for name in RULES:
        old, new = before.get(name, ()), after.get(name, ())
        old_digests, new_digests = [item.digest for item in old], [item.digest for item in new]
        if old_digests == new_digests:
            continue
        if name == "python_env":
            found += package_changes([item.shown for item in old], [item.shown for item in new])
            continue
        if name == "applications":
            found += _application_changes(old, new)
            continue
        kept = set(old_digests) & set(new_digests)
        gone = [item.shown for item in old if item.digest not in kept]
        come = [item.shown for item in new if item.digest not in kept]
        if not gone and not come:
            gone, come = [item.shown for item in old], [item.shown for item in new]
        alike = set(gone) & set(come)
        come = [text.replace(HIDDEN, "<changed>") if text in alike else text for text in come]
        default = getattr(_DEFAULTS, name)
        absent = _text(default) if isinstance(default, str | int) else None
        found.append(Change(name, "; ".join(gone) or absent, "; ".join(come) or absent))
    return found


def _application_changes(old: Iterable[Item], new: Iterable[Item]) -> Iterator[Change]:
    """By name alone, since their configs may hold secrets."""
    had, wanted = ({x.shown.rpartition("=")[0]: x.digest for x in items} for items in (old, new))
    for name in sorted(had.keys() | wanted.keys()):
        field = f"applications[{name}]"
        if name not in had or name not in wanted:
            yield Change(field, *("deployed" if name in each else None for each in (had, wanted)))
        elif had[name] != wanted[name]:
            yield Change(field, "as it was deployed", "as in the config")
