"""Asking a machine's login shell, which is where people export DOCKER_HOST and their tokens."""

from __future__ import annotations

import shlex

from raycluster_sdk.runners.process import capture
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import load_script, run_script

_END = "end of the answer"


async def ask_login_shell(
    runner: CommandRunner | None, node: str, purpose: str, script: str
) -> list[str]:
    """Run `script`, and return the NUL-terminated fields that it prints, even if it fails.

    Without a runner it runs on the caller, in a way that bash 3.2 supports.
    """

    async def run(text: str) -> bytes:
        if runner is not None:
            return await run_script(runner, node, purpose, text)
        # In braces, bash has read all of the script before any of it runs.
        return (await capture(["bash", "--norc"], f"{{ {text}\n}}".encode())).stdout

    asked = f"unset _rc_ask; cd; (eval {shlex.quote(script)}); printf '{_END}'"
    # The environment, unlike a command line, is hidden from other users.
    login = load_script("runners", "login_shell")
    output = await run(f"export _rc_ask={shlex.quote(asked)}\n{login}")
    if not output.endswith(_END.encode()):
        # A start-up file replaced or ended the shell.
        output = await run(f"exec 2>/dev/null </dev/null\n{asked}")
    return output.decode(errors="replace").split("\0")[:-1]
