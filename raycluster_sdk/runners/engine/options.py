"""Run options as they come out on one host."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from raycluster_sdk.config.run_options.translation import (
    describe_run_options,
    files_read,
    reads_host,
    translate,
)
from raycluster_sdk.config.run_options.words import split_words
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.runners.engine.login_shell import ask_login_shell
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script

_REPORT = r"""
printf '%s\0' "$PWD" "$#" "$@"
for _rc_name in $(compgen -e); do printf '%s=%s\0' "$_rc_name" "${!_rc_name}"; done
"""
_READ = r"""
cd
for path; do
    if [ -f "$path" ] && [ -r "$path" ]; then printf +; tr -d '\000' <"$path"; fi
    printf '\0'
done
"""


async def expand_run_options(
    runner: CommandRunner, node: str, items: Iterable[str]
) -> dict[str, Any]:
    """The create body that `docker run` would make of `items` in the host's login shell."""
    words = split_words(items)
    # In threads, because a range of published ports can come to thousands of entries.
    if not await asyncio.to_thread(reads_host, words):
        texts = [word.text for word in words]
        return await asyncio.to_thread(translate, texts, files={}, environ={}, cwd="/")
    sources = [word.source for word in words]
    # A bad substitution ends the script before it has printed anything.
    script = f"eval {shlex.quote('set -- ' + ' '.join(sources))} || exit\n{_REPORT}"
    answer = await ask_login_shell(runner, node, "expanding the run options", script)
    try:
        if not answer:
            raise ConfigError(
                "bash cannot expand them; check the syntax and the variables of: "
                + describe_run_options(sources)
            )
        cwd, count, *rest = answer
        expanded, variables = rest[: int(count)], rest[int(count) :]
        environ = dict(variable.split("=", 1) for variable in variables)
        files = await _read_files(runner, node, files_read(expanded))
        return await asyncio.to_thread(translate, expanded, files=files, environ=environ, cwd=cwd)
    except ConfigError as error:
        raise ConfigError(
            Problem(f"on {node}: {problem.message}", "docker.run_options")
            for problem in error.problems
        ) from None


async def _read_files(runner: CommandRunner, node: str, paths: Sequence[str]) -> dict[str, str]:
    if not paths:
        return {}
    script = f"set -- {shlex.join(paths)}\n{_READ}"
    output = await run_script(runner, node, "reading the files of the run options", script)
    texts = output.decode(errors="replace").split("\0")
    return {path: text[1:] for path, text in zip(paths, texts, strict=False) if text}
