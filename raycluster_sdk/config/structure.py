"""Strict cattrs hooks from plain values to the config classes.

Loading and the constructors both come through here, so they cannot disagree. A hook that fails
raises `Invalid` with all it found and all it could read; None stands for an unreadable entry.
"""

from __future__ import annotations

import functools
import operator
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import attrs
import cattrs

from raycluster_sdk.config import model, scalars
from raycluster_sdk.config.checks import check_cluster
from raycluster_sdk.config.findings import Finding, Invalid, closest, warn
from raycluster_sdk.config.frozen import FrozenMap
from raycluster_sdk.config.limits import check_size
from raycluster_sdk.config.rules import check_section, flag_name
from raycluster_sdk.config.variables import Verbatim, verbatim
from raycluster_sdk.errors import ConfigError, some

Hook = Callable[[Any], Any]
_NO_KEYS = ("base_dir", "applied_sources")


def validate_and_freeze(section: Any) -> None:
    """Check and normalise, in place, a section that its constructor has just filled."""
    kind: type = type(section)
    given = {name: getattr(section, name) for name in _hooks(kind)}
    faults = _fill(section, given)
    notices = check_cluster(section, faults) if isinstance(section, model.ClusterConfig) else []
    if faults:
        raise ConfigError(fault.problem() for fault in faults)
    warn(notice.problem() for notice in notices)


def restore(section: Any, state: Mapping[str, Any]) -> None:
    """Fill an unpickled section. Keys that are newer than the pickle get their defaults.

    Nothing is checked again, so that a config which was valid when it was stored still opens.
    """
    kind: type = type(section)
    for field in attrs.fields(kind):
        value = state[field.name] if field.name in state else _frozen_default(kind, field.name)
        if field.name == "env":
            value = FrozenMap(verbatim(value))
        object.__setattr__(section, field.name, value)


def structure(data: Mapping[Any, Any]) -> tuple[model.ClusterConfig, list[Finding]]:
    """Read as much of a config as can be read. It is whole only if there are no faults."""
    try:
        return _section(data, model.ClusterConfig), []
    except Invalid as invalid:
        return invalid.partial, invalid.findings


@functools.cache
def keys_of(kind: type) -> tuple[str, ...]:
    return tuple(name for name in attrs.fields_dict(kind) if name not in _NO_KEYS)


def default_of(field: attrs.Attribute[Any]) -> Any:
    default: Any = field.default
    return default.factory() if isinstance(default, attrs.Factory) else default  # type: ignore[arg-type]


def unknown_key(key: object, kind: type) -> Finding:
    if not isinstance(key, str):
        return Finding((), f"keys must be text, got {scalars.describe(key)}")
    # Under provider, `head` is far more often short for `head_ip`.
    if (kind, key) != (model.ProviderConfig, "head") and key in homes():
        places = (f"under {home}" if home else "at the top level" for home in homes()[key])
        return Finding((key,), f"unknown key here; it belongs {' or '.join(places)}")
    if meant := closest(key, keys_of(kind)):
        return Finding((key,), f"unknown key; did you mean {meant!r}?", meant)
    return Finding((key,), f"unknown key; the keys here are {', '.join(keys_of(kind))}")


@functools.cache
def homes() -> Mapping[str, list[str]]:
    """The sections that have each key, for one that was indented wrongly. "" is the top level."""
    found = {key: [""] for key in keys_of(model.ClusterConfig)}
    for name, hint in typing.get_type_hints(model.ClusterConfig).items():
        for kind in (hint, *typing.get_args(hint)[:1]):
            for key in keys_of(kind) if attrs.has(kind) else ():
                found.setdefault(key, []).append(name)
    return found


def _section(value: object, kind: type) -> Any:
    if isinstance(value, kind):
        return value
    if kind is model.FileMount and isinstance(value, str | os.PathLike):
        value = {"source": value}
    if kind is model.InlineFile and isinstance(value, str):
        value = {"text": value}
    if value is None and kind is model.WorkerGroup:
        value = {}
    if not isinstance(value, Mapping):
        wanted = "a path or a mapping" if kind is model.FileMount else "a mapping"
        raise scalars.mismatch(wanted, value, f"its keys are {some(list(keys_of(kind)), 8)}")
    known = keys_of(kind)
    faults = [unknown_key(key, kind) for key in value if key not in known]
    # The constructor would stop at this section's faults, and hide those between sections.
    section: Any = object.__new__(kind)
    misspelt = {fault.meant for fault in faults}
    found = _fill(section, {key: item for key, item in value.items() if key in known})
    faults += [fault for fault in found if fault.path[0] in value or fault.path[0] not in misspelt]
    if faults:
        raise Invalid(faults, section)
    return section


def _fill(section: Any, given: Mapping[str, Any]) -> list[Finding]:
    kind: type = type(section)
    faults: list[Finding] = []
    for name, (field, hook) in _hooks(kind).items():
        value = given.get(name)
        if value is not None:
            value = _attempt(hook, value, name, faults)
        elif field.default is attrs.NOTHING:
            faults.append(Finding((name,), "this key is required"))
        if value is None and field.default is not attrs.NOTHING:
            value = _frozen_default(kind, name)
        object.__setattr__(section, name, value)
    if isinstance(section, model.RayConfig):
        _move_dashboard_into_range(section, given.get("dashboard_port"))
    return faults + list(check_section(section))


def _move_dashboard_into_range(ray: model.RayConfig, written: object) -> None:
    left_out = written is None or written is model.USUAL_DASHBOARD_PORT
    if ray.port_range and left_out and "dashboard-port" not in ray.head_start_params:
        object.__setattr__(ray, "dashboard_port", "auto")


def _frozen_default(kind: type, name: str) -> Any:
    field, hook = _hooks(kind)[name]
    return None if field.default is None else hook(default_of(field))


@functools.cache
def _hooks(kind: type) -> Mapping[str, tuple[attrs.Attribute[Any], Hook]]:
    hints = typing.get_type_hints(kind)
    return {field.name: (field, _hook(hints[field.name])) for field in attrs.fields(kind)}


def _hook(hint: Any) -> Hook:
    hook = _converter().get_structure_hook(hint)
    return lambda value: hook(value, hint)


def _attempt(hook: Hook, value: object, key: str | int, faults: list[Finding]) -> Any:
    try:
        return hook(value)
    except Invalid as invalid:
        faults += [finding.under(key) for finding in invalid.findings]
        return invalid.partial


def _items(value: object, hook: Hook) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        remedy = "write one item as [item]" if isinstance(value, str) else ""
        raise scalars.mismatch("a list", value, remedy)
    faults: list[Finding] = []
    items = tuple(_attempt(hook, item, index, faults) for index, item in enumerate(value))
    if faults:
        raise Invalid(faults, items)
    return items


def _entries(value: object, hook: Hook, rename: Callable[[str], str] = str) -> FrozenMap[Any]:
    if not isinstance(value, Mapping):
        raise scalars.mismatch("a mapping of names to values", value)
    faults: list[Finding] = []
    entries: dict[str, Any] = {}
    for written, item in _named(value, faults):
        if (key := rename(written)) in entries:
            faults.append(Finding((written,), "is given twice, in two spellings; keep one"))
        entries[key] = _attempt(hook, item, written, faults)
    if faults:
        raise Invalid(faults, FrozenMap(entries))
    return FrozenMap(entries)


def _named(value: Mapping[Any, Any], faults: list[Finding]) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        try:
            yield scalars.text(key), item
        except Invalid as invalid:
            faults.append(Finding((), f"one of the keys: {invalid.findings[0].message}"))


def free_form(value: object) -> Any:
    """Freeze JSON-like data that is passed on to someone else."""

    def freeze(item: object) -> Any:
        if isinstance(item, Mapping):
            return _entries(item, freeze)
        if isinstance(item, list | tuple):
            return _items(item, freeze)
        return None if item is None else scalars.untyped(item)

    check_size(value)
    return freeze(value)


def _param(value: object) -> Any:
    if value is None or isinstance(value, list | tuple):
        wanted = "text, a number, a mapping, or true for a bare flag"
        raise scalars.mismatch(wanted, value)
    return free_form(value)


def _document(value: object) -> Any:
    if isinstance(value, Mapping):
        return free_form(value)
    if not (isinstance(value, str | os.PathLike) and value):
        raise scalars.mismatch("the path of Serve's config file, or a mapping", value)
    return scalars.text(value)


def _host(value: object) -> Any:
    if isinstance(value, Mapping | model.Host):
        return _section(value, model.Host)
    return scalars.text(value)


def _variable(value: object) -> Any:
    if isinstance(value, Verbatim | model.FromEnv):
        return value
    if not isinstance(value, Mapping):
        return scalars.text(value)
    if list(value) == ["text"]:
        return Verbatim(scalars.text(value["text"]))
    if list(value) == ["from_env"]:
        return _section(value, model.FromEnv)
    remedy = "write {from_env: NAME}, or quote text that holds ': ' or starts with '{'"
    raise scalars.mismatch("text", value, remedy)


def _secret(value: object) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise Invalid(f"expected text or a callback, got {scalars.describe(value)}")
    return scalars.text(value)


def _union(hint: Any) -> Hook:
    """A null key never reaches its hook, so only the other members matter."""
    members = [member for member in typing.get_args(hint) if member is not types.NoneType]
    if members == [str]:
        # Launcher files switch an optional key off with an empty string.
        return lambda value: scalars.text(value) or None
    if len(members) == 1:
        return _hook(members[0])
    hooks: dict[Any, Hook] = {
        model.Port: scalars.port,
        model.Secret: _secret,
        model.Password: _secret,
        model.EnvValue: _variable,
        model.ParamValue: _param,
        model.ServeDocument: _document,
        str | model.Host: _host,
    }
    return hooks[functools.reduce(operator.or_, members)]


def _mapping(hint: Any) -> Hook:
    values = typing.get_args(hint)[1]
    rename = flag_name if values == model.ParamValue else str
    return functools.partial(_entries, hook=_hook(values), rename=rename)


@functools.cache
def _converter() -> cattrs.BaseConverter:
    converter = cattrs.BaseConverter()

    def register(applies: Callable[[Any], bool], make: Callable[[Any], Hook]) -> None:
        def factory(hint: Any) -> Callable[[Any, Any], Any]:
            hook = make(hint)
            return lambda value, _: hook(value)

        converter.register_structure_hook_factory(applies, factory)

    def generic(*origins: object) -> Callable[[Any], bool]:
        return lambda hint: typing.get_origin(hint) in origins

    converter.register_structure_hook(str, lambda value, _: scalars.text(value))
    converter.register_structure_hook(int, lambda value, _: scalars.integer(value))
    converter.register_structure_hook(bool, lambda value, _: scalars.boolean(value))
    converter.register_structure_hook(float, lambda value, _: scalars.number(value))
    converter.register_structure_hook_func(attrs.has, _section)
    register(lambda hint: hint is Any, lambda _: free_form)
    register(generic(typing.Union, types.UnionType), _union)
    register(generic(Mapping), _mapping)
    register(generic(tuple), lambda hint: functools.partial(_items, hook=_hook(hint.__args__[0])))
    register(generic(Literal), lambda hint: lambda value: scalars.choice(value, hint.__args__))
    return converter
