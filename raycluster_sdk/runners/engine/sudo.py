"""Reaching a host's engine through `sudo -n`, for a user whom its socket refuses."""

from __future__ import annotations

import re
import secrets
from collections.abc import AsyncIterable

from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.engine.address import start_remedy
from raycluster_sdk.runners.helper.runner import for_bulk
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.script import ERROR_TAIL
from raycluster_sdk.runners.streams import Buffer

# The mark cuts off a login banner. LC_ALL keeps sudo's messages in the words that we look for.
_MARK_AND_RUN = 'printf %s "$0"; LC_ALL=C exec sudo -n "$@"'


class SudoCarrier:
    """Carries a tunnel's connections to the engine's API, as root.

    Each connection is one `docker system dial-stdio`, so sudoers need only allow `docker`. The
    address is the path of the engine's socket, or "" for the one that root's `docker` uses.
    """

    def __init__(self, runner: CommandRunner, name: str, podman: bool) -> None:
        self._runner, self._name, self._podman = for_bulk(runner), name, podman
        self._program = "podman" if podman else "docker"
        # Why the last connection could not be made, with the remedy.
        self.problem: str | None = None

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        socket = [f"--{'url' if self._podman else 'host'}=unix://{address}"] if address else []
        mark, errors = secrets.token_hex(8), Buffer(ERROR_TAIL)
        output = _AfterMark(mark.encode(), outgoing)
        argv = ["sh", "-c", _MARK_AND_RUN, mark, self._program, *socket, "system", "dial-stdio"]
        status = await self._runner.execute(argv, incoming, output, errors)
        if status and not output.passed_any:
            self.problem = self._explain(" ".join(errors.text().split()) or f"exit status {status}")
            raise UnreachableError(self._name, self.problem)

    def _explain(self, said: str) -> str:
        program = self._program
        rule = f"`USER ALL=(root) NOPASSWD: /usr/bin/{program}`"
        remedies = {
            "password is required|authentication is required": (
                f"sudo wants a password, which docker.sudo never gives; add a line like {rule} "
                "to sudoers"
            ),
            "must have a tty": "sudo wants a terminal; add `Defaults:USER !requiretty` to sudoers",
            "not allowed to|sudoers file|may not run": f"add a line like {rule} to sudoers",
            f"{program}'?: command not found": f"install `{program}` on sudo's secure_path",
            "sudo: not found": "install sudo, or remove docker.sudo",
        }
        found = (remedy for words, remedy in remedies.items() if re.search(words, said))
        return f"`sudo -n {program}` failed ({said}); {next(found, start_remedy(self._podman))}"


class _AfterMark:
    """A sink that passes on what follows `mark`. Unlike a script's frame it holds nothing back."""

    def __init__(self, mark: bytes, sink: Sink) -> None:
        self._mark, self._sink = mark, sink
        self._banner: bytes | None = b""
        self.passed_any = False

    async def __call__(self, chunk: bytes) -> None:
        if self._banner is not None:
            before, found, chunk = (self._banner + chunk).partition(self._mark)
            self._banner = None if found else before[-len(self._mark) :]
        if chunk:
            self.passed_any = True
            await self._sink(chunk)
