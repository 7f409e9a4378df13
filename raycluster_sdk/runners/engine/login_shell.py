"""Asking a host's login shell, which is where people export DOCKER_HOST and their tokens."""

from __future__ import annotations

import shlex

from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script

_END = "end of the answer"
# Interactive, because most ~/.bashrc files return at once otherwise. What they print is dropped.
_LOGIN = """\
bash -l -i -c '. ~/.bashrc; unset HISTFILE; set +euC; unalias -a; (eval "$_rc_ask") >&19' \
    19>&1 >/dev/null 2>&1 </dev/null || :
"""


async def ask_login_shell(runner: CommandRunner, node: str, purpose: str, script: str) -> list[str]:
    """Run `script`, and return the NUL-terminated fields that it prints, even if it fails."""
    asked = f"unset _rc_ask; cd; (eval {shlex.quote(script)}); printf '{_END}'"
    # The environment, unlike a command line, is hidden from other users.
    login = f"export _rc_ask={shlex.quote(asked)}\n{_LOGIN}"
    output = await run_script(runner, node, purpose, login)
    if not output.endswith(_END.encode()):
        # A start-up file replaced or ended the shell.
        output = await run_script(runner, node, purpose, f"exec 2>/dev/null </dev/null\n{asked}")
    return output.decode(errors="replace").split("\0")[:-1]
