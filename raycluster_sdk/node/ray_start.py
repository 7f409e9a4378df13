"""How Ray is started: the generated command, and what surrounds it or the user's own."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from importlib.resources import files

import attrs

from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.names import compact_json, digest, slug
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.invocation import Invocation
from raycluster_sdk.node.memory import environment_script
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.start_flags import as_flags, port_variables, start_parameters

CLUSTER_LABEL = "raycluster/cluster"
NODE_LABEL = "raycluster/node"
NAME_VARIABLE = "RAYCLUSTER_NAME"
HOOK_MODULE = "_raycluster_start_hook"
# How long workers wait for a head that keeps its state.
_RECONNECT_S = 24 * 3600
# Ray gives up on a slow dashboard after 30 or 60 s. `ready_timeout_s` is to decide that instead.
_DASHBOARD_PATIENCE = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "86400",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "86400",
}
_HOOK = (files("raycluster_sdk.node") / "scripts/start_hook.py").read_text()


def temp_dir(folder: str) -> str:
    """Ray's folder for a node, unless a setting moves it. Its sockets leave room for 36 bytes."""
    cluster, _, node = folder.rpartition("/")
    return f"/tmp/ray-{digest(cluster, 10)}/{digest(node, 8)}"


def is_default_temp(path: str) -> bool:
    """Whether a temp folder is Ray's default or one of ours, rather than the user's choice."""
    return bool(re.fullmatch(r"/tmp/ray|.*/ray-[0-9a-f]{10}(/[0-9a-f]{8}(1/ray)?)?", path))


def start_invocation(
    shell: NodeShell, node: Node, command: str, gcs_epoch: str, *, hook: bool, late_dashboard: bool
) -> Invocation:
    """For one of the user's start commands or, given none, for the generated one."""
    spec, settings = node.spec, node.spec.settings
    folder = shell.folder(node.state.own_home)
    # As under Ray, a worker follows the temp folder that the user chose for the head.
    heads = "" if spec.is_head else spec.config.ray.head_start_params.get("temp-dir")
    chosen = str(settings.start_params.get("temp-dir") or heads or "")
    if chosen and spec.side == "b":
        chosen = posixpath.join(chosen, "b")
    chosen = chosen or ("" if spec.is_head else node.head.temp_dir)
    temp = chosen or temp_dir(folder)
    flags = as_flags(start_parameters(node, temp, late_dashboard=late_dashboard))
    generated = shlex.join(["ray", "start", *flags])
    ours = {"RAY_START_COMMAND": generated, NAME_VARIABLE: spec.name}
    paths = {}
    prelude = node_script("prepare_start", gcs_epoch=gcs_epoch)
    prelude += environment_script(NodeEnvironment.of(spec))
    # Ray then writes down how each job ends, which outlasts a crash of the head.
    ours["RAY_enable_export_api_write_config"] = "EXPORT_SUBMISSION_JOB"
    after_activate = _use_temp(folder, temp, chosen, generated=not command)
    if spec.is_head:
        ours |= _DASHBOARD_PATIENCE
    if settings.group:
        ours["RAY_NODE_TYPE_NAME"] = settings.group
    if settings.keeps_gcs_state or node.spec.config.head.env.get("RAY_REDIS_ADDRESS"):
        ours["RAY_gcs_rpc_server_reconnect_timeout_s"] = str(_RECONNECT_S)
    if settings.persist_head and spec.is_head:
        ours["RAY_gcs_storage"] = "rocksdb"
        paths["RAY_gcs_storage_path"] = f"gcs/{gcs_epoch}"
        prelude += 'mkdir -p "$state/gcs/$gcs_epoch" || exit\n'
    if spec.is_head and hook:
        module = f'"$state"/hook/{HOOK_MODULE}.py'
        prelude += f'mkdir -p "$state/hook" && printf %s {shlex.quote(_HOOK)} >{module} || exit\n'
        after_activate += node_script("use_start_hook")
    labels = {**settings.labels, CLUSTER_LABEL: slug(spec.cluster), NODE_LABEL: slug(spec.name)}
    resources = {
        name: int(amount) if amount.is_integer() else amount
        for name, amount in settings.resources.items()
    }
    overrides = {
        name: _merged(settings.env.get(name), values)
        for name, values in (("RAY_OVERRIDE_LABELS", labels), ("RAY_OVERRIDE_RESOURCES", resources))
        if values
    }
    call = invocation(
        node, command or generated, ours=ours, theirs=overrides | port_variables(node)
    )
    return attrs.evolve(
        call,
        paths={**call.paths, **paths},
        prelude=prelude,
        after_activate=f"{call.after_activate}\n{after_activate}",
        may_block=bool(command),
        exclusive=True,
        with_ray=True,
    )


def _use_temp(folder: str, temp: str, chosen: str, *, generated: bool) -> str:
    """Bash that makes the temp folder, and puts it in the generated command in place of `temp`."""
    choose = node_script(
        "choose_temp",
        usual=temp_dir(folder),
        name=f"ray-{digest(folder, 10)}",
        chosen=chosen,
        generated="1" if generated else "",
    )
    script = f"_rc_choose_temp() (\n{choose})\n_rc_temp=$(_rc_choose_temp) || exit\n"
    script += 'eval "${_rc_temp%%;;*}"; _rc_temp=${_rc_temp#*;;}\n'
    if not chosen:
        script += f"_rc_usual={temp}\n"
        for name in ("RAY_START_COMMAND", "_rc_command") if generated else ("RAY_START_COMMAND",):
            script += f'{name}=${{{name}/"$_rc_usual"/$_rc_temp}}\n'
    return script


def _merged(users: str | None, ours: Mapping[str, object]) -> str:
    if users is None:
        return compact_json(ours)
    with contextlib.suppress(ValueError, TypeError):
        return compact_json({**ours, **json.loads(users)})
    return users
