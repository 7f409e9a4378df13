"""Asking a machine's login shell, which is where people export DOCKER_HOST and their tokens."""

from __future__ import annotations

import asyncio
import contextlib
import shlex

from raycluster_sdk.errors import CommandTimeoutError
from raycluster_sdk.model.requests import discard
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script, script_with
from raycluster_sdk.runners.streams import Buffer, chunks

_TIMEOUT_S = 60.0
_END = "end of the answer"
_DONE = "end of the script"


class _Done(Exception):
    """Stops reading: a daemon that a start-up file began may hold the output open for ever."""


async def ask_login_shell(
    runner: CommandRunner | None, node: str, purpose: str, script: str
) -> list[str]:
    """Run `script`, and return the NUL-terminated fields that it prints, even if it fails.

    Without a runner it runs on the caller, in a way that bash 3.2 supports.
    """

    async def run(text: str) -> bytes:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if runner is None:
                    return await _run_on_caller(text)
                return await run_script(runner, node, purpose, text)
        except TimeoutError:
            said = (
                f"The login shell gave no answer in {_TIMEOUT_S:g} s. A start-up file, such as"
                " ~/.bashrc, must not wait for anything without a terminal (`[ -t 0 ]`)."
            )
            raise CommandTimeoutError(node, purpose, "bash", None, said) from None

    asked = f"unset _rc_ask; cd; (eval {shlex.quote(script)}); printf '{_END}'"
    # Later than our own deadline, since a killed shell reads like one that a start-up file ended.
    login = script_with("runners", "login_shell", limit=_TIMEOUT_S + 1)
    # The environment, unlike a command line, is hidden from other users.
    output = await run(f"export _rc_ask={shlex.quote(asked)}\n{login}")
    if not output.endswith(_END.encode()):
        # A start-up file replaced or ended the shell.
        output = await run(f"exec 2>/dev/null </dev/null\n{asked}")
    return output.decode(errors="replace").split("\0")[:-1]


async def _run_on_caller(script: str) -> bytes:
    output = Buffer()

    async def take(chunk: bytes) -> None:
        await output(chunk)
        if output.data.endswith(_DONE.encode()):
            raise _Done

    # In parentheses, bash has read all of the script before any of it runs.
    source = chunks(f"({script}\n); printf '{_DONE}'".encode())
    with contextlib.suppress(_Done):
        await ProcessRunner().execute(["bash", "--norc"], source, take, discard)
    return bytes(output.data).removesuffix(_DONE.encode())
