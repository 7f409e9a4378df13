"""Expanding run options with the variables and files of a host, or of the caller."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from raycluster_sdk.config.run_options.translation import (
    describe_run_options,
    files_read,
    reads_host,
    translate,
)
from raycluster_sdk.config.run_options.words import Word, split_words
from raycluster_sdk.config.textfile import decode
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.runners.engine.login_shell import ask_login_shell
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import load_script, run_script


async def expand_run_options(
    runner: CommandRunner | None, node: str, items: Iterable[str]
) -> dict[str, Any]:
    """The create body that `docker run` would make of `items` in the host's login shell.

    Without a runner, the variables and files are the caller's.
    """
    words = split_words(items)
    # In threads, because a range of published ports can come to thousands of entries.
    if not await asyncio.to_thread(reads_host, words):
        texts = [word.text for word in words]
        return await asyncio.to_thread(translate, texts, files={}, environ={}, cwd="/")
    try:
        expanded, environ, cwd = await _expand(runner, node, words)
        files = await _read_files(runner, node, files_read(expanded))
        return await asyncio.to_thread(translate, expanded, files=files, environ=environ, cwd=cwd)
    except ConfigError as error:
        raise ConfigError(
            Problem(f"on {node}: {problem.message}", "docker.run_options")
            for problem in error.problems
        ) from None


async def _expand(
    runner: CommandRunner | None, node: str, words: Sequence[Word]
) -> tuple[list[str], dict[str, str], str]:
    """The expanded words, the environment and the working directory."""
    sources = [word.source for word in words]
    # On Windows, `bash` would be that of WSL, which is another machine.
    if runner is None and (sys.platform == "win32" or not shutil.which("bash")):
        if any(word.expands for word in words):
            raise ConfigError(
                "the calling machine has no bash to expand them; write the values out, or install "
                f"bash (on Windows, run your program in WSL): {describe_run_options(sources)}"
            )
        return [word.text for word in words], dict(os.environ), Path.home().as_posix()
    # A bad substitution ends the script before it has printed anything.
    script = f"eval {shlex.quote('set -- ' + ' '.join(sources))} || exit\n"
    script += load_script("runners", "report_words")
    answer = await ask_login_shell(runner, node, "expanding the run options", script)
    if not answer:
        raise ConfigError(
            "bash cannot expand them; check the syntax and the variables of: "
            + describe_run_options(sources)
        )
    cwd, count, *rest = answer
    expanded, variables = rest[: int(count)], rest[int(count) :]
    return expanded, dict(variable.split("=", 1) for variable in variables), cwd


async def _read_files(
    runner: CommandRunner | None, node: str, paths: Sequence[str]
) -> dict[str, str]:
    """The text of those files that can be read. Relative paths start at the home directory."""
    if not paths:
        return {}
    if runner is None:
        return await asyncio.to_thread(_read_on_caller, paths)
    script = f"set -- {shlex.join(paths)}\n{load_script('runners', 'read_files')}"
    output = await run_script(runner, node, "reading the files of the run options", script)
    found = zip(paths, output.split(b"\0"), strict=False)
    return {path: decode(base64.b64decode(data[1:])) for path, data in found if data}


def _read_on_caller(paths: Sequence[str]) -> dict[str, str]:
    texts = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if (file := Path.home() / path).is_file():
                texts[path] = decode(file.read_bytes())
    return texts
