"""Running services on a real node: on its host or, where it has none, in its container.

Each has a folder, `services/NAME` in the node's, and is known by a marker in its environment. So it
outlives a stop of Ray and, on a host, the node's container.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.model.names import digest
from raycluster_sdk.model.service import Launcher, ServiceState
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.processes import FUNCTIONS as PROCESS_FUNCTIONS

if TYPE_CHECKING:
    from raycluster_sdk.node.container import NodeContainer

FUNCTIONS = PROCESS_FUNCTIONS + node_script("linger") + node_script("services")
REMOVE_ALL = f"""{FUNCTIONS}
for each in "$state"/services/*; do remove_service "$each" || exit; done
_rc_unlinger
"""


@attrs.frozen(kw_only=True)
class Program:
    """A service as a node runs it. The commands are bash, and run in the service's folder.

    Attributes:
        run: Becomes the service, with `exec`. It is run again whenever it ends.
        files: Texts by relative path, which only the user can read. The service's own files stay.
        verify: Tries the new files, in a folder of their own. If it fails, nothing has changed.
        reload: Has the process `$pid` take up new files. Without it, or with another `run`, the
            service is started anew.
        check: Succeeds once the service works, and else prints why it does not.
        patience_s: How long that may take.
    """

    run: str
    files: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    verify: str = ""
    reload: str = ""
    check: str = ""
    patience_s: int = 30


async def install(shell: NodeShell, name: str, program: Program, launcher: Launcher) -> None:
    """Leave a service that runs with the very same program alone."""
    files = {**program.files, "keep": node_script("service_keep")}
    files |= {each: getattr(program, each) for each in ("run", "verify", "reload", "check")}
    puts = " &&\n".join(f"put {shlex.join(pair)}" for pair in files.items())
    script = node_script(
        "service_install",
        name=name,
        digest=digest(files),
        wanted=launcher,
        patience=program.patience_s,
    )
    if launcher is not Launcher.SYSTEMD and not shell.in_container:
        script = node_script("outlive_login") + script
    script = f"{FUNCTIONS}write_files() {{\n{puts}\n}}\nSECONDS=0\n{script}"
    await shell.script(f"starting the {name}", script)


async def remove(shell: NodeShell, name: str) -> None:
    script = f'{FUNCTIONS}remove_service "$state"/services/{shlex.quote(name)}'
    await shell.script(f"removing the {name}", script)


async def start_with_container(box: NodeContainer, state: NodeState, wanted: bool) -> None:
    """Have the engine bring the container back with its services, or no longer."""
    assert state.container is not None
    policy = (await box.options()).get("HostConfig", {}).get("RestartPolicy") or {"Name": "no"}
    if wanted:
        user = (state.owner or "0").partition(":")[0]
        script = node_script("service_boot", user=user, home=state.home)
        await box.shell(state.container.id).script("preparing for a reboot", script, root=True)
        policy = policy if policy["Name"] == "always" else {"Name": "unless-stopped"}
    # aiodocker has no call for this.
    path = f"containers/{state.container.id}/update"
    await box.engine.request("POST", path, body={"RestartPolicy": policy})


def facts_script(*, ask_launcher: bool) -> str:
    linger = node_script("linger") if ask_launcher else ""
    return linger + node_script("service_facts", ask="1" if ask_launcher else "")


def parse_services(sections: Iterable[str]) -> dict[str, ServiceState]:
    found = {}
    for section in sections:
        line, _, report = section.partition("\n")
        name, launcher, pid, seen = line.rsplit(" ", 3)
        known = Launcher(launcher) if launcher in list(Launcher) else Launcher.PROCESS
        found[name] = ServiceState(running=bool(pid), launcher=known, report=report, seen=int(seen))
    return found
