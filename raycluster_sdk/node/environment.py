"""The variables that every command on a node gets."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.config.hosts import is_loopback
from raycluster_sdk.config.storage import STORAGE_VARIABLE
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.names import join_address
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.invocation import Invocation
from raycluster_sdk.runners.script import load_script

# A head posts one report even with statistics off, so it is sent to a closed local port.
_NO_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
_WRAP_SERVE = load_script("node", "wrap_serve")
_ENTER_PYTHON_ENV = load_script("node", "env_activate")


def invocation(
    node: Node,
    command: str,
    *,
    activate: bool = True,
    ours: Mapping[str, str] | None = None,
    theirs: Mapping[str, str] | None = None,
    as_it_runs: bool = False,
) -> Invocation:
    """The config's `env` wins over `ours`, and `theirs` over that.

    `as_it_runs` takes the node's own environment for the config's, if it has noted one.
    """
    token, wanted = node.head.token, NodeEnvironment.of(node.spec)
    own = (node.state.environment if as_it_runs else None) or wanted
    # Only while Ray runs does a node have these.
    passed = {name: text for name, text in wanted.values.items() if name in own.passed}
    env = {**_cluster_variables(node, own), **(ours or {}), **own.variables}
    env |= {**passed, **own.values, **(theirs or {})}
    has_token = token is not None and node.state.present
    enter = _ENTER_PYTHON_ENV if own.python_env else ""
    return Invocation(
        command=command,
        env=env,
        paths={"RAY_AUTH_TOKEN_PATH": "token"} if has_token else {},
        # A start-up file's token would hide the cluster's.
        unset=("RAY_AUTH_TOKEN",) if has_token else (),
        activate=own.activate if activate else None,
        after_activate=enter + _WRAP_SERVE if activate else "",
        token=token,
    )


def _cluster_variables(node: Node, environment: NodeEnvironment) -> dict[str, str]:
    spec, head = node.spec, node.head
    env = {"RAY_CLUSTER_NAME": spec.cluster}
    own = {
        "RAY_NODE_IP": node.state.address,
        "RAY_NODE_INTERFACE": node.state.interface,
        STORAGE_VARIABLE: environment.shared_storage,
    }
    env |= {name: value for name, value in own.items() if value}
    env |= {"RAY_USAGE_STATS_ENABLED": "1"} if spec.config.ray.usage_stats else _NO_STATS
    if head.token or head.gcs_port or spec.settings.auth_mode == "disabled":
        env["RAY_AUTH_MODE"] = "token" if head.token else "disabled"
    if not head.ip:
        return env
    env["RAY_HEAD_IP"] = head.ip
    if head.gcs_port:
        env["RAY_ADDRESS"] = join_address(head.ip, head.gcs_port)
    if head.dashboard:
        host, port = head.dashboard
        within_reach = spec.is_head or not is_loopback(host) or is_loopback(head.ip)
        env["RAY_DASHBOARD_ADDRESS"] = join_address(host if within_reach else head.ip, port)
        if within_reach:
            # Ray's jobs client prefers RAY_ADDRESS to its --address, and this to both.
            env["RAY_API_SERVER_ADDRESS"] = f"http://{join_address(host, port)}"
    return env
