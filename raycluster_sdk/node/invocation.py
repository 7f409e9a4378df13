"""Running a user's command as Ray's launcher does: in an interactive login bash, in a subshell."""

from __future__ import annotations

import asyncio
import re
import secrets
import shlex
from collections.abc import AsyncIterable, Mapping

import attrs

from raycluster_sdk.concurrency import alongside
from raycluster_sdk.errors import CommandError, CommandTimeoutError, ConfigError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.node.node_shell import NodeShell, node_script, with_lifeline
from raycluster_sdk.node.processes import (
    FUNCTIONS,
    NODE_MARKER,
    NOTE_USE,
    OUTLIVE_LOGIN,
    RAY_MARKER,
    RUN_MARKER,
)
from raycluster_sdk.runners.script import ERROR_TAIL, stream_script
from raycluster_sdk.runners.streams import Buffer

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SHELL_NOISE = re.compile(
    r"bash: (cannot set terminal process group|no job control).*\n|\x1e\w{16}>\d*"
)
_STAGE = re.compile("\x1e@(.*)\n")
_STARTUP_FILES_S = 60.0
_TAKE_TURN = '_rc_end_orphan && echo "$id" >"$state/running" && _rc_note_session || exit'

# The inner shell's status when it has reported the command's.
_REPORTED = 199


@attrs.frozen(kw_only=True)
class Invocation:
    """A user's command, and what is set up around it."""

    command: str = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    # Variables to set to a path below the node's folder.
    paths: Mapping[str, str] = attrs.field(factory=dict)
    unset: tuple[str, ...] = ()
    activate: str | None = attrs.field(default=None, repr=False)
    token: str | None = attrs.field(default=None, repr=False)
    # Our own shell code: before the login, with `$state`; after `activate`, with `$_rc_state`.
    prelude: str = ""
    after_activate: str = ""
    # First end the previous exclusive command, if it is still running.
    exclusive: bool = False
    # What it leaves running ends when Ray stops.
    with_ray: bool = False
    # It goes on when the call is cancelled.
    detach: bool = False
    # It counts as done, and goes on, once it only waits in `ray start --block`.
    may_block: bool = False
    # The cluster is not idle while it runs, or anything that it has left running.
    is_use: bool = False


class _Startup:
    """A sink for what the login shell prints before the command, which tells how far it got."""

    def __init__(self) -> None:
        self.stage = ""
        self._said = Buffer(ERROR_TAIL)

    async def __call__(self, chunk: bytes) -> None:
        recent = self._said.data[-40:] + chunk
        for stage in _STAGE.findall(recent.decode(errors="replace")):
            self.stage = stage
        await self._said(chunk)

    @property
    def file(self) -> str:
        """The start-up file that is being read, if one is."""
        if self.stage in ("", "activate", "ready"):
            return ""
        reads_others = self.stage not in ("~/.bashrc", "/etc/profile")
        return self.stage + " (or a file that it reads, such as ~/.bashrc)" * reads_others

    @property
    def said(self) -> str:
        return _SHELL_NOISE.sub("", _STAGE.sub("", self._said.text())).removesuffix("exit\n")

    def explain(self, error: CommandError, call: Invocation) -> CommandError:
        """Name what ended the shell before it reached the command."""
        step, command, said = error.step, error.command, self.said
        if self.stage == "activate":
            step, command = "activate", call.activate or ""
        elif self.file:
            command = self.file
            said += (
                "\nThis start-up file ended bash before the command could run. It must not `exit`"
                " or `exec` another shell without a terminal; put `[ -t 0 ] &&` before that line."
            )
        elif not self.stage:
            said = error.output
        return CommandError(error.node, step, command, error.exit_code, said.lstrip("\n"))


async def invoke(shell: NodeShell, call: Invocation, stdout: Sink, stderr: Sink) -> int:
    """Run the command and return its exit status.

    Raises:
        CommandError: A start-up file or `activate` failed, or a start-up file hung.
    """
    script, node, startup = script_of(shell, call), shell.spec.name, _Startup()

    async def run(lifeline: AsyncIterable[bytes] | None = None) -> int:
        return await stream_script(
            shell.runner, node, script, stdout, stderr, lifeline, framed=False, before=startup
        )

    async def limit_startup() -> None:
        await asyncio.sleep(_STARTUP_FILES_S)
        if startup.file:
            said = f"{startup.said}\nThis start-up file did not finish in {_STARTUP_FILES_S:g} s."
            raise CommandTimeoutError(node, "starting a shell", startup.file, None, said.lstrip())

    work = run() if call.detach else with_lifeline(run, has_begun=lambda: bool(startup.stage))
    try:
        return await alongside(work, limit_startup())
    except CommandTimeoutError:
        raise
    except CommandError as error:
        failure = startup.explain(error, call)
    except asyncio.CancelledError:
        # A time-out's error shows this output.
        if startup.file:
            await stderr(f"The command never began: bash was still in {startup.file}\n".encode())
        elif startup.stage == "activate":
            await stderr(b"The command never began: `activate` was still running\n")
        elif not startup.stage:
            await stderr(b"The command never began: no shell answered. Does ~/.bashrc hang?\n")
        raise
    raise failure


def script_of(shell: NodeShell, call: Invocation) -> str:
    if bad := [name for name in call.env if not _NAME.fullmatch(name)]:
        raise ConfigError(f"{bad[0]!r} cannot be the name of an environment variable")
    command_id = secrets.token_hex(8)
    # These come after the start-up files, whose daemons are not ours to stop.
    markers = (NODE_MARKER, RAY_MARKER) if call.with_ray else (NODE_MARKER,)
    variables = [f'export {name}="$_rc_state"' for name in markers + (RUN_MARKER,) * call.is_use]
    variables += [f"unset {name}" for name in call.unset]
    variables += [f'export {name}="$_rc_state"/{path}' for name, path in call.paths.items()]
    variables += [f"export {name}={shlex.quote(value)}" for name, value in call.env.items()]
    variables += [f"_rc_activate={shlex.quote(call.activate or '')}"]
    variables += [f"_rc_command={shlex.quote(call.command)}"]
    # As functions, these are parsed before the user's aliases exist.
    functions = {
        "_rc_set_variables": "\n".join(variables),
        "_rc_after_activate": call.after_activate,
    }
    inner = "".join(f"{name}() {{ :\n{body}\n}}\n" for name, body in functions.items())
    return "\n".join(
        (
            shell.preamble,
            FUNCTIONS,
            f"id={command_id} exclusive={1 if call.exclusive else ''}",
            OUTLIVE_LOGIN if (call.with_ray or call.detach) and not shell.in_container else "",
            _TAKE_TURN if call.exclusive else "",
            node_script("write_token", token=call.token) if call.token else "",
            NOTE_USE if call.is_use else "",
            call.prelude,
            node_script("blocking") if call.may_block else "",
            node_script(
                "run_command",
                inner=inner + node_script("login_shell"),
                watched="" if call.detach else 1,
                may_block=1 if call.may_block else "",
                reported=_REPORTED,
            ),
        )
    )
