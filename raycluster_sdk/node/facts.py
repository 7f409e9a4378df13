"""All that is observed of a host or a container, in one round trip."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping

import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files.mounts import CHECK_SCRIPT, parse_check
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.names import slug, split_address
from raycluster_sdk.model.record import Record, decode
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.state import ForeignRaylet, Head, NodeState, Raylet
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.death import describe_death
from raycluster_sdk.node.network import (
    host_fingerprint,
    interface_of,
    listening_ports,
    network_script,
    own_addresses,
    ray_address,
)
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.processes import FUNCTIONS, RAY_MARKER
from raycluster_sdk.node.ray_start import CLUSTER_LABEL, NAME_VARIABLE, is_default_temp, temp_dir
from raycluster_sdk.node.services import facts_script, parse_services

_SEPARATOR = b"\x1e\x1f"
# Ray puts the machine's outward address in the place of these.
_REPLACED_BY_RAY = ("127.0.0.1", "::1", "localhost")


@attrs.frozen
class _Process:
    pid: int
    env: dict[str, str]
    argv: list[str]

    def is_a(self, program: str) -> bool:
        return any(word.endswith(program) for word in self.argv[:4])

    def flag(self, name: str) -> str:
        """Ray spells flags with dashes in one program and underscores in the next."""
        for word in self.argv:
            flag, _, value = word.partition("=")
            if flag.replace("_", "-") == f"--{name}":
                return value
        return ""


async def read_facts(
    shell: NodeShell, *, with_files: bool, record: Record | None = None, address: str = ""
) -> NodeState:
    """For a container on a host, `record` and `address` are the host's."""
    spec = shell.spec
    login = None if shell.in_container else spec.login
    script = node_script("env_whole") + node_script("facts")
    script += network_script(spec, login) + _death_script(spec.is_head)
    script += facts_script(ask_launcher=bool(login and spec.settings.services))
    files = f"say files; (state=$node_folder\n{CHECK_SCRIPT}\n)\n" if with_files else ""
    output = await shell.script("looking at the node", f"{script}{files}exit 0")
    output, _, checked = output.partition(_SEPARATOR + b"files\n")
    parts = [part.partition(b"\n") for part in output.split(_SEPARATOR)[1:]]
    sections = [(key, text.decode(errors="surrogateescape")) for key, _, text in parts]
    facts = {key.decode(errors="replace"): text for key, text in sections}
    _require_linux(spec.name, facts["system"])
    if "record" in facts:
        record = decode(facts["record"].encode(errors="surrogateescape"), spec.name)
    folder = shell.folder(facts["spare_home"] or facts["home"])
    processes = [_process(text) for key, text in sections if key == b"process"]
    ours = [each for each in processes if each.env.get(RAY_MARKER) == folder]
    raylets = [each for each in processes if each.is_a("raylet/raylet")]
    raylet = next((each for each in raylets if each in ours), None)
    ports = frozenset(int(port, 16) for port in re.findall(r":(\w{4}) \w+:0000 0A", facts["ports"]))
    address = ray_address(spec, login, facts) if login else address
    head = _head(ours, raylet, facts, ports, (record and record.address) or address)
    logs = facts.get("logs") or default_logs(record, folder)
    # An earlier release, which names no users, leaves the environment as it finds it.
    passed = (x.partition("=")[::2] for x in facts.get("passed", "").split("\0") if x)
    return NodeState(
        record=record,
        has_other_side="other_side" in facts,
        damaged=record is None and ("folder" in facts or "starting" in facts),
        machine=facts["machine"],
        identity=host_fingerprint(login, facts) if login else "",
        address=address,
        interface=interface_of(address, facts),
        addresses=own_addresses(facts),
        home=facts["home"],
        spare_home=facts["spare_home"],
        owner=facts["owner"],
        architecture=facts["architecture"],
        glibc=int(glibc[1]) if (glibc := re.search(r" 2\.(\d+)", facts["glibc"])) else 0,
        has_python_env="python_env" in facts,
        python_envs=facts.get("python_envs", ""),
        raylet=_raylet(raylet, listening_ports(facts, "raylet_sockets")) if raylet else None,
        head=head,
        logs=f"{raylet.flag('session-dir')}/logs" if raylet else logs,
        death=_death(shell, record, facts, ours),
        session_lost="session_lost" in facts,
        booted=int(facts["booted"]),
        starting="starting" in facts,
        token=facts.get("token"),
        stores=tuple(text for key, text in sections if key == b"store"),
        mounts=parse_check(checked) if with_files else None,
        applied=facts.get("applied", ""),
        environment=NodeEnvironment.decode(facts["environment"], dict(passed))
        if "environment" in facts and record and record.roster.users
        else None,
        busy_ports=ports,
        services=parse_services(text for key, text in sections if key == b"service"),
        launcher=Launcher(facts["launcher"]) if "launcher" in facts else None,
        strangers=tuple(
            stranger
            for each in raylets
            if each not in ours
            and (stranger := _foreign_raylet(each)).cluster != slug(spec.cluster)
        ),
        siblings=tuple(
            each.env[NAME_VARIABLE]
            for each in raylets
            if each not in ours and each.env.get(NAME_VARIABLE, spec.name) != spec.name
            if posixpath.dirname(each.env.get(RAY_MARKER, "")) == posixpath.dirname(folder)
        ),
    )


def _death_script(is_head: bool) -> str:
    """A healthy node runs none of it."""
    parts = (FUNCTIONS, *map(node_script, ("find_logs", "oom_kills", "death")))
    ended = "(! $raylet || ! $gcs)" if is_head else "! $raylet"
    return f"if [[ -e $state/temp && {ended} ]]; then\n{''.join(parts)}fi\n"


def _death(
    shell: NodeShell, record: Record | None, facts: Mapping[str, str], ours: list[_Process]
) -> str:
    if record is None or not record.fields or "started_at" not in facts:
        return ""
    # A start that is under way, or that left nothing to go by, is no death.
    unfinished = Step.START in record.pending
    if unfinished and ("starting" in facts or "logs" not in facts):
        return ""
    raylet_dead = not any(each.is_a("raylet/raylet") for each in ours)
    was_head = shell.spec.is_head and (record.gcs_port is not None or "gcs_server.times" in facts)
    gcs_dead = was_head and not any(each.is_a("gcs/gcs_server") for each in ours)
    if not (raylet_dead or gcs_dead):
        return ""
    return describe_death(
        facts,
        raylet_dead=raylet_dead,
        gcs_dead=gcs_dead,
        in_container=shell.in_container,
        unfinished=unfinished,
    )


def _require_linux(node: str, system: str) -> None:
    if not system.startswith("linux"):
        raise ConfigError(f"{node} runs {system}, and nodes must run Linux")


def _process(text: str) -> _Process:
    head, _, command = text.partition("\0\0")
    pid, *variables = head.split("\0")
    env = {name: value for name, _, value in (each.partition("=") for each in variables)}
    return _Process(int(pid), env, command.split("\0"))


def _raylet(process: _Process, ports: tuple[int, ...]) -> Raylet:
    worker_command = process.flag("python-worker-command")
    python = re.match(r'"([^"]+)"|\S+', worker_command)
    return Raylet(
        node_id=process.flag("node-id"),
        ip=process.flag("node-ip-address"),
        gcs_address=process.flag("gcs-address"),
        python=(python[1] or python[0]) if python else "python3",
        ports=ports,
        first_worker_port=int(process.flag("min-worker-port") or 0),
    )


def default_logs(record: Record | None, folder: str) -> str:
    """Where the logs of the latest start are, unless a setting has moved Ray's temp folder."""
    if record is None:
        return ""
    temp = "/tmp/ray" if "start_commands" in record.fields else temp_dir(folder)
    return f"{temp}/session_latest/logs"


def _head(
    ours: list[_Process],
    raylet: _Process | None,
    facts: Mapping[str, str],
    ports: frozenset[int],
    address: str,
) -> Head | None:
    gcs = next((each for each in ours if each.is_a("gcs/gcs_server")), None)
    if gcs is None:
        return None
    joined = raylet and split_address(raylet.flag("gcs-address"))
    port = joined[1] if joined else int(gcs.flag("gcs-server-port") or 0)
    port = port or min(listening_ports(facts, f"sockets {gcs.pid}"), default=0)
    if port not in ports:
        return None
    announced = gcs.flag("node-ip-address") or (raylet.flag("node-ip-address") if raylet else "")
    server = next((each for each in ours if each.is_a("dashboard/dashboard.py")), None)
    reduced = bool(server and ("--minimal" in server.argv or server.flag("modules-to-load")))
    dashboard = _dashboard(server, raylet, announced, facts) if server and not reduced else None
    # The proxy starts the same program for each of its clients, on a port of the head's loopback.
    servers = (each for each in ours if each.is_a("client.server"))
    client = next((x.flag("port") for x in servers if x.flag("mode") != "specific-server"), "")
    dashboard = dashboard if dashboard and dashboard[1] in ports else None
    temp = posixpath.normpath(f"{gcs.flag('log-dir')}/../..")
    return Head(
        temp_dir="" if is_default_temp(temp) else temp,
        ip=announced if address in _REPLACED_BY_RAY or not address else address,
        gcs_port=port,
        dashboard=dashboard,
        dashboard_starting=bool(server and not reduced and dashboard is None),
        without_dashboard=reduced,
        client_port=int(client) if client.isdecimal() else None,
        token=gcs.env.get("token", "").strip() or None,
    )


def _dashboard(
    server: _Process, raylet: _Process | None, node_ip: str, facts: Mapping[str, str]
) -> tuple[str, int] | None:
    """The raylet is told the address too, but after a kept state, that of the last dashboard."""
    host, port = server.flag("host"), int(server.flag("port") or 0)
    retries = int(server.flag("port-retries") or 0)
    if not port or retries:
        # Ray chooses the port itself.
        if raylet is None:
            held = listening_ports(facts, f"sockets {server.pid}")
            found = [each for each in held if not port or port <= each <= port + retries]
        else:
            url = re.search(r"--webui=(\S+)", raylet.flag("python-worker-command"))
            told = split_address(url[1]) if url else None
            found = [told[1]] if told else []
        if not found:
            return None
        port = min(found)
    if host in ("", "0.0.0.0", "::"):
        host = raylet.flag("node-ip-address") if raylet else node_ip
    return host, port


def _foreign_raylet(raylet: _Process) -> ForeignRaylet:
    gcs = split_address(raylet.flag("gcs-address"))
    cluster = re.search(rf"{CLUSTER_LABEL}\W+([\w.-]+)", raylet.flag("labels"))
    launchers = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    return ForeignRaylet(
        pid=raylet.pid,
        gcs_port=gcs[1] if gcs else None,
        cluster=cluster[1] if cluster else None,
        from_launcher=launchers.items() <= raylet.env.items(),
    )
