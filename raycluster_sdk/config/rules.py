"""The rules that one section must keep by itself: ranges, and the forms of names.

They also run on a section that could be read only in part, where an entry may be None.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raycluster_sdk.config import model
from raycluster_sdk.config.findings import Finding, closest
from raycluster_sdk.config.hosts import split_target
from raycluster_sdk.config.limits import MAX_DRAIN_S, MAX_PATH
from raycluster_sdk.config.network import parse_port_range, parse_subnet
from raycluster_sdk.config.python_env import check_python_env, check_requirement
from raycluster_sdk.config.scalars import UNFILLED, from_base64, is_placeholder
from raycluster_sdk.config.serve import check_document
from raycluster_sdk.config.sizes import long_as_json, long_variables, long_word
from raycluster_sdk.config.storage import check_storage
from raycluster_sdk.config.variables import slips

# An installed entry point of one of these names comes first, since it may be older than ours.
MACHINE_PROVIDERS = ("pool", "slurm", "custom")
BUILT_IN_PROVIDERS = ("local", "docker", "fake", *MACHINE_PROVIDERS)
ENTRY_POINTS = "raycluster_sdk.providers"
_CLOUDS = ("aws", "gcp", "azure", "aliyun", "vsphere", "kubernetes", "kuberay", "spark")
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_FORM = "at most 63 letters, digits and -_. with a letter or digit at both ends"
_CONTROL = "\x00-\x1f\x7f-\x9f\u2028\u2029"
_MOST_OF_A_RESOURCE = 100e12
_OUR_SBATCH_OPTIONS = (
    *("array", "help", "job-name", "nodes", "parsable", "quiet", "requeue", "signal"),
    *("test-only", "usage", "version", "wait", "wrap"),
)

# A rule yields what is wrong with a value, as a message or as a finding about a part of it.
Rule = Callable[[Any], Iterator[str | Finding]]


def check_section(section: object) -> Iterator[Finding]:
    rules = next(rules for kind, rules in _RULES.items() if isinstance(section, kind))
    for name, rule in rules.items():
        yield from _apply(rule, getattr(section, name), name)
    if isinstance(section, model.Host):
        yield from _said_twice(section)
    elif isinstance(section, model.FileMount):
        yield from _one_source(section)
    elif isinstance(section, model.InlineFile) and section.base64 and section.text:
        yield from _apply(_base64, section.text, "text")
    elif isinstance(section, model.PythonEnv):
        yield from check_python_env(section)


def check_variables(env: Mapping[str, model.EnvValue]) -> Iterator[Finding]:
    for name in env:
        yield from _apply(_variable_name, name, name)
    yield from long_variables(env)


def flag_name(written: str) -> str:
    return written.lstrip("-").replace("_", "-")


def third_party_providers() -> list[str]:
    from importlib import metadata

    return sorted(metadata.entry_points(group=ENTRY_POINTS).names)


def is_built_in(kind: object) -> bool:
    if kind in MACHINE_PROVIDERS:
        return kind not in third_party_providers()
    return kind in BUILT_IN_PROVIDERS


def _apply(rule: Rule, value: object, key: str | int) -> Iterator[Finding]:
    for found in () if value is None else rule(value):
        yield Finding((key,), found) if isinstance(found, str) else found.under(key)


def _each(rule: Rule) -> Rule:
    def check(items: tuple[Any, ...]) -> Iterator[Finding]:
        for index, item in enumerate(items):
            yield from _apply(rule, item, index)

    return check


def _entries(key_rule: Rule, value_rule: Rule | None = None) -> Rule:
    def check(entries: Mapping[str, Any]) -> Iterator[Finding]:
        for key, value in entries.items():
            yield from _apply(key_rule, key, key)
            if value_rule:
                yield from _apply(value_rule, value, key)

    return check


def _all(*rules: Rule) -> Rule:
    def check(value: object) -> Iterator[str | Finding]:
        for rule in rules:
            yield from rule(value)

    return check


def _must(holds: Callable[[Any], object], message: str) -> Rule:
    def check(value: object) -> Iterator[str]:
        if not holds(value):
            yield message

    return check


def _form(pattern: str, message: str) -> Rule:
    def check(text: str) -> Iterator[str]:
        if not re.fullmatch(pattern, text):
            yield UNFILLED if is_placeholder(text) else message

    return check


def _parses(parse: Callable[[str], object]) -> Rule:
    def check(text: str) -> Iterator[str]:
        try:
            parse(text)
        except ValueError as error:
            yield UNFILLED if is_placeholder(text) else str(error)

    return check


def _target(host: str | model.Host) -> Iterator[str | Finding]:
    if isinstance(host, str):
        yield from _parses(split_target)(host)


def _jumps(hops: str) -> Iterator[str | Finding]:
    for hop in hops.split(","):
        yield from _target(hop.strip())


def _address(text: str) -> Iterator[str]:
    try:
        bare = split_target(text)[1] == text
    except ValueError:
        bare = False
    if not bare:
        yield UNFILLED if is_placeholder(text) else "must be an address or a name, with no port"


def _said_twice(host: model.Host) -> Iterator[Finding]:
    try:
        user, _, port = split_target(host.host or "")
    except ValueError:
        return
    for key, inline in (("ssh_user", user), ("ssh_port", port)):
        if inline is not None and getattr(host, key) not in (None, inline):
            yield Finding((key,), "differs from what `host` says; keep one of them")


def _one_source(mount: model.FileMount) -> Iterator[Finding]:
    if mount.files is None and not mount.source:
        yield Finding(("source",), "this key is required, and a path cannot be empty")
    elif mount.files is None:
        yield from _apply(_path, mount.source, "source")
    elif mount.source:
        yield Finding(("files",), "takes the place of source; keep one")


def _file_names(files: Mapping[str, object]) -> Iterator[Finding]:
    for name in () if list(files) == ["."] else files:
        parts = name.split("/")
        if len(name) > MAX_PATH or not all(
            part not in ("", ".", "..") and len(part.encode()) < 256 for part in parts
        ):
            yield Finding((name,), "must be a path inside the folder, such as conf/app.toml")
        elif any("/".join(parts[:end]) in files for end in range(1, len(parts))):
            yield Finding((name,), "lies inside another of the files")


def _base64(text: str) -> Iterator[str]:
    try:
        from_base64(text)
    except ValueError:
        yield "is not Base64"


def _hooks_of_nodes(hooks: model.Hooks) -> Iterator[Finding]:
    for key in ("on_ready", "health_check"):
        if getattr(hooks, key):
            yield Finding((key,), "is for the whole cluster; move it to the top-level hooks")


def _provider_type(name: str) -> Iterator[str]:
    if name in BUILT_IN_PROVIDERS or name in (installed := third_party_providers()):
        return
    known = [*BUILT_IN_PROVIDERS, *installed]
    if name in _CLOUDS:
        yield (
            f"cloud providers such as {name!r} are not supported; start the machines yourself "
            "and list them under type: local, or use `ray up` for this file"
        )
    elif is_placeholder(name):
        yield UNFILLED
    elif meant := closest(name, known):
        yield f"unknown provider {name[:80]!r}; did you mean {meant!r}?"
    else:
        yield (
            f"unknown provider {name[:80]!r}; use one of {', '.join(known)}, or install a "
            f"package that has this entry point in the group {ENTRY_POINTS}"
        )


def _flag(name: str) -> Iterator[str]:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*", name):
        yield "is not the name of a `ray start` flag; write it as in {num-cpus: 4}"
    elif name in ("head", "address", "block"):
        yield "is decided by the library; remove it, or write your own *_start_ray_commands"


def _sbatch(options: Mapping[str, Any]) -> Iterator[Finding]:
    for name, value in options.items():
        # sbatch takes abbreviations.
        ours = next((full for full in _OUR_SBATCH_OPTIONS if full.startswith(name)), None)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield Finding((name,), "is not the long name of an option, such as cpus-per-task")
        elif name.startswith("conta"):
            yield Finding((name,), "containers are not supported on Slurm; use python_env")
        elif ours and (name, str(value)) != ("nodes", "1"):
            what = "is" if name == ours else f"is short for {ours}, which is"
            yield Finding((name,), f"{what} decided by the library: it runs one job for each node")
        elif isinstance(value, Mapping):
            yield Finding((name,), "must be text, a number, or true for a bare flag")


def _label_key(key: str) -> Iterator[str]:
    prefix, slash, name = key.rpartition("/")
    parts = [*prefix.split("."), name] if slash else [name]
    if len(prefix) > 253 or not all(re.fullmatch(_LABEL, part) for part in parts):
        yield f"a label's name must be {_LABEL_FORM}, after an optional prefix such as example.com/"


def _group_name(name: str) -> Iterator[str]:
    if name == "head":
        yield "'head' names the head node; give the group another name"
    elif not re.fullmatch(_LABEL, name):
        yield f"a group's name must be {_LABEL_FORM}"


_count = _must(lambda value: value >= 0, "must be 0 or more")
_positive = _must(lambda value: value > 0, "must be more than 0")
_time_limit = _must(
    lambda value: 0 < value < 1e9,
    "must be more than 0 and less than 1e9; leave it out for no limit",
)


def _door_host(text: str) -> Iterator[str]:
    try:
        ipaddress.ip_address(text.replace("%", " "))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", text):
            yield "must be an address or a name of the head's host, such as 0.0.0.0, with no port"


_port = _must(lambda value: value == "auto" or 0 < value < 65536, "must be from 1 to 65535")
_short_path = _must(
    lambda path: len(path.encode()) <= MAX_PATH, f"a path has at most {MAX_PATH:,} bytes"
)
_path = _all(_must(bool, "a path cannot be empty"), _short_path)
_run_options = _each(long_word)
_user = _form(rf"(?!-)[^{_CONTROL}:<>{{}}$]+\$?", "is not a user name; give the login name alone")
_image = _form(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", "is not an image name such as rayproject/ray:2.61.0")
_params = _entries(_flag)
_variable_name = _form(
    r"[A-Za-z_][A-Za-z0-9_]*",
    "a variable's name must be letters, digits and _, with no digit first; write NAME: value",
)
_env = _all(check_variables, slips)
_resources = _entries(
    _form(rf"[^{_CONTROL}]+", "a resource's name cannot be empty or span lines"),
    _must(
        lambda amount: 0 <= amount <= _MOST_OF_A_RESOURCE and amount == int(amount),
        "Ray takes only whole amounts from 0 to 1e14",
    ),
)
_labels = _entries(_label_key, _form(f"(?:{_LABEL})?", f"a label's value must be {_LABEL_FORM}"))

_RULES: Mapping[type, Mapping[str, Rule]] = {
    model.Host: {"host": _target, "ssh_user": _user, "ssh_port": _port, "ray_ip": _address},
    model.FromEnv: {
        "from_env": _must(
            re.compile(r"[\w.()-]+").fullmatch, "must be a variable's name, with no $"
        )
    },
    model.ProviderConfig: {
        "type": _provider_type,
        "head_ip": _target,
        "worker_ips": _each(_target),
        "external_head_ip": _target,
        "hosts": _each(_target),
        "login": _target,
        "sbatch": _sbatch,
    },
    model.AuthConfig: {
        "ssh_user": _user,
        "ssh_port": _port,
        "jump_host": _jumps,
        "connect_timeout_s": _positive,
    },
    model.DockerConfig: {
        "image": _image,
        "head_image": _image,
        "worker_image": _image,
        "run_options": _run_options,
        "head_run_options": _run_options,
        "worker_run_options": _run_options,
        "container_name": _form(
            r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}",
            "must be at most 128 letters, digits and -_. with a letter or digit first",
        ),
    },
    model.InlineFile: {"mode": _form("0?[0-7]{3}", "must be three octal digits, such as 644")},
    model.FileMount: {"files": _file_names},
    model.PythonEnv: {
        "python": _form(r"3\.[0-9]+(\.[0-9]+)?", 'must be a version such as "3.12" or "3.12.4"'),
        "packages": _each(check_requirement),
    },
    model.ServeConfig: {"config": check_document, "host": _door_host, "port": _port},
    model.RayConfig: {
        "port": _port,
        "dashboard_port": _port,
        "dashboard_host": _address,
        "head_start_params": _params,
        "worker_start_params": _params,
        "port_range": _parses(parse_port_range),
        "interface": _parses(parse_subnet),
    },
    model.WorkerGroup: {
        "image": _image,
        "run_options": _run_options,
        "resources": _all(_resources, long_as_json),
        "labels": _all(_labels, long_as_json),
        "env": _env,
        "start_params": _params,
        "min_workers": _count,
        "max_workers": _count,
        "file_mounts": _entries(_path),
        "initial_count": _count,
        "hooks": _hooks_of_nodes,
        "sbatch": _sbatch,
    },
    model.HeadConfig: {
        "hooks": _hooks_of_nodes,
        "sbatch": _sbatch,
        "env": _env,
        "resources": _all(_resources, long_as_json),
        "labels": _all(_labels, long_as_json),
        "file_mounts": _entries(_path),
    },
    model.Hooks: {},
    model.SuperviseConfig: {"idle_minutes": _time_limit, "max_hours": _time_limit},
    model.UpdateConfig: {
        "batch_size": _positive,
        "drain_timeout_s": _all(
            _count,
            _must(lambda seconds: seconds <= MAX_DRAIN_S, "Ray takes at most 9e15 seconds"),
        ),
        "ready_timeout_s": _positive,
        "command_timeout_s": _positive,
        "pre_stop_timeout_s": _positive,
        "lock_timeout_s": _count,
        "min_ready": _count,
        "health_timeout_s": _positive,
        "acquire_timeout_s": _count,
    },
    model.ClusterConfig: {
        "cluster_name": _form(
            rf"(?!\s*\Z)[^{_CONTROL}]{{1,255}}",
            "must be 1 to 255 characters, not all blank, with no control characters",
        ),
        "min_workers": _count,
        "max_workers": _count,
        "initial_count": _count,
        "upscaling_speed": _count,
        "idle_timeout_minutes": _count,
        "env": _env,
        "file_mounts": _entries(_path),
        "secret_env": _each(_form("[^=]+", "list the variables' names, without their values")),
        "cluster_synced_files": _each(_path),
        "shared_storage": _all(check_storage, _short_path),
        "worker_groups": _entries(_group_name),
    },
}
