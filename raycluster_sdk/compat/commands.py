"""Running a command on the head."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from raycluster_sdk.blocking import Cluster
from raycluster_sdk.cluster.commands import Stream
from raycluster_sdk.compat.addresses import find_node
from raycluster_sdk.compat.configs import ConfigSource, load
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.requests import Where

_Forward = tuple[int, int]


def run_on_cluster(
    cluster_config: ConfigSource,
    *,
    cmd: str | None = None,
    run_env: str = "auto",
    tmux: bool = False,
    stop: bool = False,
    no_config_cache: bool = False,
    port_forward: _Forward | Sequence[_Forward] | None = None,
    with_output: bool = False,
) -> Any:
    """Run a command on the head.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.
        cmd: Shell text.
        run_env: `auto` and `docker` run it where Ray runs, and `host` outside Ray's container.
        tmux: Runs it in a detached tmux session.
        stop: Must be false, since machines are never powered off.
        no_config_cache: Has no effect, since nothing is cached.
        port_forward: A pair of a local port and a port of the head, or a list of those. They last
            as long as the command or, without one, until an interrupt.
        with_output: Returns the standard output instead of showing it.

    Returns:
        The standard output as bytes if `with_output` is set, and otherwise 0, as in Ray.

    Raises:
        CommandError: The command failed.
        ConfigError: The config or an argument is invalid.
        NotRunningError: There is no cluster. This one is also a `RuntimeError`, as in Ray.
        UnreachableError: The head cannot be reached.
    """
    if stop:
        raise ConfigError(
            "stop=True is not supported, since this library never powers a machine off; call"
            " teardown_cluster after the command"
        )
    if run_env not in ("auto", "host", "docker", "podman"):
        raise ConfigError(f"run_env must be auto, host or docker, not {run_env!r}")
    forwards = _forwards(port_forward)
    # Ray ignores "docker" on a cluster without containers, so it means the same as "auto".
    where: Where = "host" if run_env == "host" else "auto"
    with Cluster(load(cluster_config)) as cluster:
        find_node(cluster)
        for local, remote in forwards:
            cluster.forward(remote, local_port=local)
        if not cmd:
            while forwards:
                time.sleep(1)
            return b"" if with_output else 0
        command = ["tmux", "new", "-d", "bash", "-c", f"{cmd}\nexec bash"] if tmux else cmd
        if with_output:
            return cluster.run(command, where=where, max_output=sys.maxsize).stdout_bytes
        return cluster.run(command, where=where, on_output=_show).exit_code


def _forwards(given: Any) -> list[_Forward]:
    def is_pair(value: object) -> bool:
        if not isinstance(value, tuple | list) or len(value) != 2:
            return False
        return all(str(port).isdecimal() and 0 < int(port) < 65536 for port in value)

    pairs = [given] if is_pair(given) else given or []
    if not isinstance(pairs, tuple | list) or not all(map(is_pair, pairs)):
        raise ConfigError(
            f"port_forward must be (local port, remote port) or a list of those, not {given!r}"
        )
    return [(int(local), int(remote)) for local, remote in pairs]


def _show(node: str, stream: Stream, text: str) -> None:
    file = sys.stdout if stream == "stdout" else sys.stderr
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "replace").decode(encoding))
    file.flush()
