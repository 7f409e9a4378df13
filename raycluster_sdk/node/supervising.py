"""The supervisor as a service: its program, and the orders and scripts that an apply leaves for it.

The scripts are those of the steps, so that it starts and stops Ray just as a caller does.
"""

from __future__ import annotations

import functools
import json
import secrets
import shlex
from collections.abc import Mapping, Sequence
from importlib import resources

import attrs

from raycluster_sdk.files.inline import secret_sums
from raycluster_sdk.files.ledger import accept_script, delete_secrets_script
from raycluster_sdk.model.door import door_spec
from raycluster_sdk.model.requests import discard
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.node import job_files, processes, services
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.invocation import Invocation, script_of
from raycluster_sdk.node.lock import lock_key, lock_script
from raycluster_sdk.node.node_shell import NodeShell, node_script, with_lifeline
from raycluster_sdk.node.place import Place
from raycluster_sdk.node.ray_start import HOOK_MODULE, start_invocation
from raycluster_sdk.node.starting import SLOW_DASHBOARD, stock_script
from raycluster_sdk.node.supervisor_orders import (
    after_start,
    orders_for,
    supervisor_key,
    supervisor_ports,
)
from raycluster_sdk.ray_http.work import HELPER_NAMESPACES
from raycluster_sdk.runners.script import stream_script
from raycluster_sdk.supervisor import stored

_MODULES = ("__init__", "stored", "rules", "head", "worker", "work", "wire", "scripts", "host")
_IMPORT = "import sys; sys.path.insert(0, '.'); from raycluster_sdk.supervisor.host import main"
_FOLDER = f'"$state"/services/{Supervisor.name}'


@attrs.frozen(kw_only=True)
class _Script:
    """As `supervisor/host.py` reads it."""

    purpose: str
    text: str
    enter: Sequence[str] = ()
    framed: bool = True
    seconds: float = 120
    may_fail: bool = False
    # If it fails and its output has one of these texts, what to run in its place.
    instead: Mapping[str, Sequence[_Script]] = attrs.field(factory=dict)


Procedures = dict[str, list[_Script]]


async def supervisor_program(service: Supervisor, node: Node, place: Place) -> services.Program:
    """`node` has the settings that Ray starts with, and the head as it runs."""
    state, record = node.state, node.state.record
    assert record is not None
    orders = orders_for(service, node, secrets.token_hex(8))
    in_container = orders.has_started and state.container is not None
    inside = await place.shell(state, "auto" if in_container else "host")
    cli: Sequence[str] = ()
    if in_container and state.container and place.host:
        cli = (await place.container_on(state.container.engine)).engine.cli
    writer = _Writer(node, place.host or inside, inside, cli)
    ports = supervisor_ports(node)
    given = stored.dumps(
        orders,
        address=state.address,
        head=node.head.ip if orders.has_started else "",
        ports=ports,
        key=supervisor_key(node),
        dashboard=node.head.dashboard or ("127.0.0.1", 0),
        token=node.head.token,
        helper_namespaces=sorted(HELPER_NAMESPACES),
        lock=lock_key(node.spec),
        procedures=_plain(writer.own(service)),
    )
    commands = writer.users(service) if orders.has_started else {}
    python = node_script("supervisor_python", rays=state.raylet.python if state.raylet else "")
    at = f"{node.head.ip or state.address}, on any port from {min(ports)} to {max(ports)}"
    unlinked = f"it cannot listen at {at}" if orders.is_head else f"no supervisor answers at {at}"
    linked = f"[[ $(<linked) == {orders.stamp} ]] 2>/dev/null || ! echo {shlex.quote(unlinked)}"
    must_link = orders.is_head or service.awaits_head
    return services.Program(
        run=f'{python}exec "$@" "{_IMPORT}; main()"',
        verify=f'{python}"$@" "{_IMPORT}"',
        check=linked if must_link else f"grep -qs {orders.stamp} report",
        files={
            **_sources(),
            "orders.json": given,
            "commands.json": json.dumps(_plain(commands)),
            "meant_to_run": "",
        },
    )


async def show_use(shell: NodeShell) -> None:
    """Look like a command to the node's supervisor, until this is cancelled."""
    script = f'{shell.preamble}{processes.NOTE_USE}\n{processes.RUN_MARKER}="$state" cat >/dev/null'
    run = functools.partial(stream_script, shell.runner, shell.spec.name, script, discard, discard)
    await with_lifeline(run, has_begun=lambda: True)


@attrs.frozen
class _Writer:
    """`cli` is the engine's command, if Ray runs in a container on a host."""

    node: Node
    outside: NodeShell
    inside: NodeShell
    cli: Sequence[str]

    def own(self, service: Supervisor) -> Procedures:
        """What holds no secret of the user's."""
        lease, outside = self.node.state.lease, self.outside
        look = processes.FUNCTIONS + node_script("find_logs") + node_script("supervisor_look")
        look += node_script("signs_of_use")
        stop = processes.end_script(processes.RAY_MARKER, graceful=False)
        end = processes.end_script(processes.NODE_MARKER, graceful=True)
        others = f'for each in "$state"/services/*; do [[ $each == {_FOLDER} ]] ||'
        others += f' remove_service "$each"; done; rm -f {_FOLDER}/{{commands.json,output}}'
        retire = f"rm -f {_FOLDER}/run && unlaunch_service {_FOLDER} && _rc_unlinger || exit\n"
        if not (self.node.has_host or service.restart):
            # The container's main process. With `restart`, the engine would only start it again.
            retire += "kill -HUP 1"
        holder = "the cluster's supervisor, which is starting or ending it"
        found = {
            "lock": [_Script(purpose="taking the lock", text=lock_script(outside.spec, holder))],
            "look": [self._inside("looking at Ray", look)],
            "stop": [
                self._inside("stopping Ray", stop),
                self._as_root("keeping what jobs wrote", job_files.script(self.inside)),
            ],
            "finish": [
                self._inside("stopping Ray", end, may_fail=bool(self.cli)),
                self._outside("removing services", services.FUNCTIONS + others),
            ],
            "retire": [self._outside("removing the supervisor", services.FUNCTIONS + retire)],
        }
        if self.node.has_host and self.node.spec.settings.front_door:
            door = attrs.evolve(outside, spec=door_spec(outside.spec))
            text = door.preamble + services.FUNCTIONS + node_script("door_remove")
            found["finish"].append(_Script(purpose="removing the door", text=text, may_fail=True))
        if lease and lease.release_command:
            # Whoever has the machine next must not find them. `up` sends them again.
            forget = delete_secrets_script(secret_sums(outside.spec.config))
            found["finish"].insert(1, self._as_root("deleting secret files", forget))
            found["release"] = [self._outside("giving the machine back", lease.release_command)]
        if lease and lease.hold_test:
            found["wake"] = [self._outside("the test that it holds its machine", lease.hold_test)]
        if self.cli and (container := self.node.state.container):
            cli, name = shlex.join(self.cli), container.id
            runs = f"running=$({cli} ps -q --no-trunc) && [[ $running != *{name}* ]]"
            wake = self._outside("starting the container", f"{cli} start {name}")
            found["wake"] = [*found.get("wake", ()), wake]
            found["look outside"] = [self._outside("looking", node_script("signs_of_use"))]
            found["inspect"] = [self._outside("asking the engine", f"{runs} && echo stopped")]
            halt = f"{cli} kill {name} || {{ {runs}; }}"
            found["finish"].append(self._outside("stopping the container", halt))
        return found

    def users(self, service: Supervisor) -> Procedures:
        node, limits = self.node, self.node.spec.config.update
        settings, seconds = node.spec.settings, limits.command_timeout_s
        found: Procedures = {
            "pre_stop": [
                self._command("pre_stop", invocation(node, each), limits.pre_stop_timeout_s)
                for each in settings.pre_stop
            ]
        }
        if not service.restart:
            return found
        node = _at_own_address(node)
        found["start"] = [x for each in settings.start_commands or ("",) for x in self._start(each)]
        for name, command in after_start(node).items():
            call = attrs.evolve(invocation(node, command), exclusive=True, with_ray=True)
            found[name] = [self._command("it", call, seconds), *self._noting()]
        return found

    def _start(self, command: str) -> list[_Script]:
        """As `start_ray`, which has the reasons for the second tries."""
        node, record = _at_own_address(self.node), self.node.state.record
        assert record is not None
        if command and node.spec.is_head:
            # The user's own command has never been told where the head will listen.
            node = attrs.evolve(node, head=Head(ip=node.head.ip, token=node.head.token))

        def start(*, hook: bool = True, late_dashboard: bool = False) -> _Script:
            epoch, limits = record.gcs_epoch or "", node.spec.config.update
            call = start_invocation(
                self.inside, node, command, epoch, hook=hook, late_dashboard=late_dashboard
            )
            seconds = min(limits.ready_timeout_s, limits.command_timeout_s)
            return self._command("its start command", call, seconds)

        instead = {}
        if node.spec.is_head:
            autoscaler = self._inside("stopping Ray's autoscaler", node_script("end_autoscaler"))
            instead[f"No module named '{HOOK_MODULE}'"] = [start(hook=False), autoscaler]
        if node.spec.is_head and not command:
            stop = processes.end_script(processes.RAY_MARKER, graceful=False)
            instead[SLOW_DASHBOARD] = [
                self._inside("stopping Ray", stop),
                start(late_dashboard=True),
            ]
        stock = self._inside("noting what was started", stock_script(self.inside), may_fail=True)
        return [attrs.evolve(start(), instead=instead), stock, *(self._noting() if command else ())]

    def _noting(self) -> list[_Script]:
        """What the user's commands do to mounted files is no drift."""
        if not self.node.spec.settings.file_mounts:
            return []
        return [self._as_root("noting the files", accept_script(as_ours=False))]

    def _as_root(self, purpose: str, text: str) -> _Script:
        """That is, in a container. It may fail."""
        script = self._inside(purpose, text, may_fail=True)
        return attrs.evolve(script, enter=self._enter("--user=0:0"))

    def _command(self, purpose: str, call: Invocation, seconds: float) -> _Script:
        text, enter = script_of(self.inside, call), self._enter()
        return _Script(purpose=purpose, text=text, enter=enter, framed=False, seconds=seconds)

    def _inside(self, purpose: str, text: str, *, may_fail: bool = False) -> _Script:
        text = self.inside.preamble + text
        return _Script(purpose=purpose, text=text, enter=self._enter(), may_fail=may_fail)

    def _outside(self, purpose: str, text: str) -> _Script:
        return _Script(purpose=purpose, text=self.outside.preamble + text)

    def _enter(self, *flags: str) -> Sequence[str]:
        container = self.node.state.container
        return (*self.cli, "exec", "-i", *flags, container.id) if self.cli and container else ()


def _at_own_address(node: Node) -> Node:
    if node.has_host or node.spec.is_head:
        return node
    return attrs.evolve(node, state=attrs.evolve(node.state, address=stored.OWN_ADDRESS))


def _plain(procedures: Procedures) -> dict[str, object]:
    return {name: list(map(attrs.asdict, scripts)) for name, scripts in procedures.items()}


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files("raycluster_sdk.supervisor")
    texts = {name: (folder / f"{name}.py").read_text() for name in _MODULES}
    return {f"raycluster_sdk/supervisor/{name}.py": text for name, text in texts.items()}
