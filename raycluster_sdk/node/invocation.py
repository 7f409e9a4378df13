"""Running a user's command as Ray's launcher does: in an interactive login bash, in a subshell."""

from __future__ import annotations

import re
import secrets
import shlex
from collections.abc import AsyncIterable, Mapping

import attrs

from raycluster_sdk.errors import CommandError, ConfigError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.node.node_shell import NodeShell, with_lifeline
from raycluster_sdk.node.processes import FUNCTIONS, NODE_MARKER, RAY_MARKER
from raycluster_sdk.runners.script import stream_script

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SHELL_NOISE = re.compile(r"bash: (cannot set terminal process group|no job control).*\n")

# The inner shell's status when it has reported the command's.
_REPORTED = 199

# Output goes through relays that outlive the connection, or a background process would die at its
# next print. The watchdog ends the command when our side of its input closes. It first opens
# descriptor 40, so that the inner shell, which outlives TERM, does not call it off halfway.
_OUTER = r"""
exec 6<&0 </dev/null
exec 2> >(cat >&2; exec cat >/dev/null) > >(cat; exec cat >/dev/null)
if [[ $watched ]]; then
    { read -r -u 6 _; exec 40</dev/null; _rc_end "RAYCLUSTER_COMMAND=$id" 10; } >/dev/null 2>&1 &
    disown
fi
inner="$(declare -f _rc_open _rc_close; declare -p state); _rc_watchdog=${watched:+$!}
$inner"
{
    (export RAYCLUSTER_COMMAND=$id; exec bash --noprofile --norc -i +m -c \
        'IFS= read -r -d "" -u 9 _rc_inner; exec 9<&-; eval "$_rc_inner"') \
        6<&- 9< <(printf %s "$inner") 2>&5 5>&-
    status=$?
} 5>&2 2>/dev/null
if ((status == reported)); then
    read -r -u 6 _
elif [[ $watched ]] && read -r -t 0 -u 6; then
    while kill -0 $! 2>/dev/null; do sleep 0.02; done
else
    [[ $watched ]] && kill -KILL $! 2>/dev/null
    _rc_close "$status"
    exit "$status"
fi
"""

# In braces, so that it is parsed before the user's aliases exist. Debian's /etc/profile resets
# PATH, which would hide what an image or sshd has put there.
_INNER = r"""{{
unset HISTFILE; set +H
_rc_path=$PATH _rc_state=$state _rc_lost=; unset state
[ -r /etc/profile ] && . /etc/profile
while [[ $_rc_path ]]; do
    [[ :$PATH: == *:"${{_rc_path%%:*}}":* ]] || _rc_lost+=${{_rc_path%%:*}}:
    [[ $_rc_path == *:* ]] && _rc_path=${{_rc_path#*:}} || _rc_path=
done
export PATH=$_rc_lost$PATH
for _rc_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    [ -r "$_rc_file" ] && {{ . "$_rc_file"; break; }}
done
[ -r ~/.bashrc ] && . ~/.bashrc
unset HISTFILE; set +euxv
{variables}
_rc_activate={activate} _rc_command={command}
eval "$_rc_activate" || {{ _rc_status=$?; echo 'activate failed' >&2; exit $_rc_status; }}
{finishing_touch}
_rc_open
{{ (eval "$_rc_command") 2>&5 5>&- && _rc_status=0 || _rc_status=$?; }} 5>&2 2>/dev/null
set +euxv
[[ $_rc_watchdog && -L /proc/$_rc_watchdog/fd/40 ]] && exit 143
[[ $_rc_watchdog ]] && kill -KILL $_rc_watchdog 2>/dev/null
{epilogue}
_rc_close $_rc_status
exit {reported}
}}"""

# Only a step may replace a token: any other caller's idea of it may be out of date.
_WRITE_TOKEN = r"""
kept=; { read -r kept <"$state/token"; } 2>/dev/null
if [[ -d $state && $kept != "$token" && ($exclusive || ! $kept) ]]; then
    (umask 077; echo "$token" >"$state/token.$id" && mv -f "$state/token.$id" "$state/token") ||
        exit
fi
"""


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
    finishing_touch: str = ""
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
    inner = _INNER.format(
        variables="\n".join(variables),
        activate=shlex.quote(call.activate or ""),
        command=shlex.quote(call.command),
        finishing_touch=call.finishing_touch,
        epilogue=': >|"$_rc_state/running"' if call.exclusive else "",
        reported=_REPORTED,
    )
    return "\n".join(
        (
            shell.preamble,
            FUNCTIONS,
            f"id={command_id} watched={'' if call.detach else 1} reported={_REPORTED}",
            '_rc_end_orphan && echo "$id" >"$state/running" || exit' if call.exclusive else "",
            f"exclusive={1 if call.exclusive else ''}",
            f"token={shlex.quote(call.token)}{_WRITE_TOKEN}" if call.token else "",
            call.prelude,
            f"inner={shlex.quote(inner)}",
            _OUTER,
        )
    )
