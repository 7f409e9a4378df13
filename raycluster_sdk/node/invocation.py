"""Running a user's command as Ray's launcher does: in an interactive login bash, in a subshell."""

from __future__ import annotations

import re
import secrets
import shlex
from collections.abc import AsyncIterable, Mapping

import attrs

from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.node.node_shell import NodeShell, node_script, with_lifeline
from raycluster_sdk.node.processes import FUNCTIONS, NODE_MARKER, RAY_MARKER
from raycluster_sdk.runners.script import stream_script

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SHELL_NOISE = re.compile(r"bash: (cannot set terminal process group|no job control).*\n")

# The inner shell's status when it has reported the command's.
_REPORTED = 199


@attrs.frozen(kw_only=True)
class Invocation:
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
    detach: bool = False


async def invoke(shell: NodeShell, call: Invocation, stdout: Sink, stderr: Sink) -> int:
    script = _script(shell, call)

    async def run(lifeline: AsyncIterable[bytes] | None = None) -> int:
        node = shell.spec.name
        return await stream_script(
            shell.runner, node, script, stdout, stderr, lifeline, framed=False
        )

    try:
        return await (run() if call.detach else with_lifeline(run))
    except CommandError as error:
        said = _SHELL_NOISE.sub("", error.output).removesuffix("exit\n")
        if said.endswith("activate failed\n"):
            step, command = "activate", call.activate or ""
            said = said.removesuffix("activate failed\n")
        else:
            step, command = error.step, error.command
        failure = CommandError(error.node, step, command, error.exit_code, said)
    raise failure


def _script(shell: NodeShell, call: Invocation) -> str:
    if bad := [name for name in call.env if not _NAME.fullmatch(name)]:
        raise ConfigError(f"{bad[0]!r} cannot be the name of an environment variable")
    command_id = secrets.token_hex(8)
    # These come after the start-up files, whose daemons are not ours to stop.
    markers = (NODE_MARKER, RAY_MARKER) if call.with_ray else (NODE_MARKER,)
    variables = [f'export {name}="$_rc_state"' for name in markers]
    variables += [f"unset {name}" for name in call.unset]
    variables += [f'export {name}="$_rc_state"/{path}' for name, path in call.paths.items()]
    variables += [f"export {name}={shlex.quote(value)}" for name, value in call.env.items()]
    variables += [f"_rc_activate={shlex.quote(call.activate or '')}"]
    variables += [f"_rc_command={shlex.quote(call.command)}"]
    # As functions, these are parsed before the user's aliases exist.
    functions = {
        "_rc_set_variables": "\n".join(variables),
        "_rc_after_activate": call.after_activate,
        "_rc_after_command": ': >|"$_rc_state/running"' if call.exclusive else "",
    }
    inner = "".join(f"{name}() {{ :\n{body}\n}}\n" for name, body in functions.items())
    return "\n".join(
        (
            shell.preamble,
            FUNCTIONS,
            f"id={command_id} exclusive={1 if call.exclusive else ''}",
            '_rc_end_orphan && echo "$id" >"$state/running" || exit' if call.exclusive else "",
            node_script("write_token", token=call.token) if call.token else "",
            call.prelude,
            node_script(
                "run_command",
                inner=inner + node_script("login_shell"),
                watched="" if call.detach else 1,
                reported=_REPORTED,
            ),
        )
    )
