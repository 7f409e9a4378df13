"""Finding the container engine of a host, and saying why it does not answer."""

from __future__ import annotations

import shlex

import attrs

from raycluster_sdk.errors import EngineError
from raycluster_sdk.runners.engine.address import (
    no_engine,
    no_permission,
    start_remedy,
    tcp_address,
    without_login,
)
from raycluster_sdk.runners.engine.login_shell import ask_login_shell
from raycluster_sdk.runners.engine.registry import HostLogins
from raycluster_sdk.runners.engine.sudo import SudoCarrier
from raycluster_sdk.runners.platform import require_posix
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.script import load_script, run_script


@attrs.frozen
class HostEngine:
    """The way to a host's engine: `address`, through `sudo` or else through `runner`."""

    name: str
    runner: CommandRunner
    address: Address
    logins: HostLogins
    podman: bool
    sudo: SudoCarrier | None = None

    @property
    def cli(self) -> tuple[str, ...]:
        """The start of a command on the host that talks to this very engine."""
        program, flag = ("podman", "--url") if self.podman else ("docker", "--host")
        address = self.address
        url = (
            f"unix://{address}" if isinstance(address, str) else f"tcp://{address[0]}:{address[1]}"
        )
        words = (program, f"{flag}={url}") if address else (program,)
        return ("sudo", "-n", *words) if self.sudo else words

    async def explain_silence(self) -> EngineError:
        """Why the engine does not answer. sshd gives the same reply for every cause."""
        if self.sudo is not None:
            cause = self.sudo.problem or f"the link was cut; {start_remedy(self.podman)}"
            return EngineError(f"cannot use the container engine on {self.name}: {cause}")
        if isinstance(self.address, str):
            place = self.address
            script = f"set -- {shlex.quote(place)}\n{load_script('runners', 'is_listening')}"
        else:
            place, script = f"{self.address[0]}:{self.address[1]}", ":"
        listening = await run_script(self.runner, self.name, "checking the engine's socket", script)
        stopped = f"nothing listens on {place}; {start_remedy(self.podman)}"
        forbidden = (
            f"sshd does not forward connections to {place}; set `AllowStreamLocalForwarding yes`, "
            "`AllowTcpForwarding yes` and `DisableForwarding no` in sshd_config, and let the key "
            "in authorized_keys forward ports"
        )
        causes = {b"yes": forbidden, b"no": stopped}
        cause = causes.get(listening, f"either {stopped}. Or {forbidden}")
        return EngineError(f"the container engine on {self.name} does not answer: {cause}")


async def reach_on_host(
    runner: CommandRunner, name: str, podman: bool, socket: str | None = None, sudo: bool = False
) -> HostEngine:
    """The engine that `docker`, or `sudo docker`, would use on the host; or the one at `socket`."""
    # The tunnel's near end is a Unix socket: a TCP port would give every local user the engine.
    require_posix("Using a container engine over SSH")
    script = f"set -- {'podman' if podman else 'docker'}\n"
    if socket:
        script += f"{'CONTAINER' if podman else 'DOCKER'}_HOST=unix://{shlex.quote(socket)}\n"
    script += load_script("runners", "find_engine")
    answer = await ask_login_shell(runner, name, "looking for a container engine", script)
    url, tls, state, path, looked_at, folder, user = answer
    logins = HostLogins(runner, name, folder, podman, sudo)
    if sudo:
        as_root = SudoCarrier(runner, name, podman)
        return HostEngine(name, runner, socket or "", logins, podman, as_root)
    if url.startswith("tcp://") and not tls:
        return HostEngine(name, runner, tcp_address(url, tls=False), logins, podman)
    if url and not url.startswith("unix://"):
        raise EngineError(
            f"the login on {name} selects the engine at {without_login(url)}, which cannot be "
            "reached through that host; set DOCKER_HOST there to the host's own unix:// socket"
        )
    if state == "missing":
        raise no_engine(name, looked_at, podman)
    if state == "closed":
        raise no_permission(name, path, user)
    return HostEngine(name, runner, path, logins, podman)
