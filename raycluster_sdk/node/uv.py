"""uv on the calling machine: it pins packages, reads lock files, and is copied to nodes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import attrs

from raycluster_sdk.config.python_env import without_logins
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.python_env import Sources, Unresolved
from raycluster_sdk.runners.process import capture

_PLAIN = ("--no-header", "--no-annotate")
# Without a Python, uv would look for the nodes' version just to look at it.
_OUR_PYTHON = ("--python", sys.executable)
_ERROR_TAIL = 3000
_RESOLVED_ANEW = re.compile("needs to be updated|No solution found when resolving dependencies")
# Such as an `--exclude-newer` that was given to `uv lock` alone.
_OTHER_OPTIONS = re.compile("(Ignoring|Resolving despite) existing lockfile")
_EXPLAINING_S = 10
# The versions of glibc that uv can resolve for.
_MANYLINUX = (17, 28, *range(31, 41))


async def resolve(wanted: Unresolved) -> list[str]:
    """Pin the requirements and all that they need, for Linux nodes."""
    sources = wanted.sources
    if missing := [folder for folder in sources.folders if not os.path.exists(folder)]:
        raise ConfigError(
            f"packages are resolved on the calling machine, which lacks {missing[0]}. Put the"
            " wheels there; nodes that lack them get a copy"
        )
    files = {"wanted": wanted.requirements, "bounds": wanted.constraints, "pins": wanted.preferred}
    args = ["pip", "compile", "wanted.txt", "-c", "bounds.txt", "-o", "pins.txt", *_PLAIN]
    args += ["--quiet", "--python-version", wanted.python, *_OUR_PYTHON, *sources.args]
    if "--python-platform" not in sources.args:
        args += ["--python-platform", f"{wanted.architecture}-manylinux_2_{_level(wanted.glibc)}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for key, lines in files.items():
            (folder / f"{key}.txt").write_text("\n".join(lines), encoding="utf-8")
        purpose = f"resolve the packages for Python {wanted.python} on {wanted.architecture}"
        await _run(purpose, args, folder, _variables(sources))
        return re.findall(
            r"(?m)^\w.*?(?= *\\?$)", (folder / "pins.txt").read_text(encoding="utf-8")
        )


async def workspace_root(project: Path) -> Path:
    args = ["workspace", "dir", "--project", str(project)]
    return Path((await _run(f"read the project in {project}", args, project, {})).rstrip("\r\n"))


async def export(project: Path, choices: Sequence[str], sources: Sources) -> str:
    """What `uv sync` installs with these flags, as a requirements file."""
    flags = [each.replace("--no-install-", "--no-emit-") for each in choices]
    args = ["export", "--frozen", "--format", "requirements.txt", "--project", str(project)]
    args += [*_PLAIN, *flags, *_OUR_PYTHON]
    return await _run(f"read the lock file of {project}", args, project, sources.variables)


async def check_sync_flags(flags: Sequence[str]) -> None:
    await _run("take uv_args for a project", ["sync", *flags, "--help"], Path(), {})


async def check_lock(project: Path, sources: Sources, *, our_python: bool) -> None:
    """Raise if the project has changed since it was locked. If it has not, no index is asked.

    Where uv cannot tell, as for metadata that it would have to build, the lock is taken as it is.
    """
    args = ["lock", "--check", "--project", str(project), *(_OUR_PYTHON if our_python else ())]
    args += [each for each in sources.args if each == "--no-index"]
    variables = {**_variables(sources), "UV_FROZEN": "0"}
    purpose = f"use uv.lock, which is out of date; run `uv lock` in {project}"
    try:
        await _run(purpose, [*args, "--offline"], project, variables)
    except ConfigError as error:
        if not _RESOLVED_ANEW.search(str(error)) or _OTHER_OPTIONS.search(str(error)):
            return
        # With the indexes, uv says what has changed, rather than what its cache lacks.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXPLAINING_S):
                await _run(purpose, args, project, variables)
                return
        raise


def version() -> str:
    return metadata.version("uv")


@contextlib.asynccontextmanager
async def program_for(
    architecture: str, sources: Sources, project: Path | None = None
) -> AsyncIterator[Path]:
    """A uv that runs on a Linux node: our own, or else that of a wheel from the index."""
    if (sys.platform, platform.machine()) == ("linux", architecture):
        yield Path(_program())
        return
    with tempfile.TemporaryDirectory() as name:
        if project:
            # Its settings name the indexes, and its other flags are those of `uv sync`.
            kept = {"--no-index"}.intersection(sources.args)
            sources = attrs.evolve(sources, args=(*kept, "--project", str(project)))
        purpose = f"get a uv for a node that has none ({architecture}); install it there"
        await unpack("uv", architecture, sources, Path(name), purpose)
        yield Path(name, "bin", "uv")


async def unpack(
    requirement: str, architecture: str, sources: Sources, folder: Path, purpose: str
) -> None:
    """Put the content of a wheel for a Linux node in a folder."""
    args = ["pip", "install", requirement, "--target", ".", "--only-binary", ":all:", *_OUR_PYTHON]
    if "--python-platform" not in sources.args:
        args += ["--python-platform", f"{architecture}-unknown-linux-gnu"]
    await _run(purpose, [*args, *sources.args], folder, _variables(sources))


def _level(glibc: int) -> int:
    """An unknown system counts as new: a wheel too new for it then fails the build, harmlessly."""
    fitting = [level for level in _MANYLINUX if not glibc or level <= glibc]
    return max(fitting, default=_MANYLINUX[0])


def _variables(sources: Sources) -> dict[str, str]:
    links = [Path(folder).as_uri() for folder in sources.folders]
    links += filter(lambda url: "://" in url, sources.variables.get("UV_FIND_LINKS", "").split(","))
    return {**sources.variables, **({"UV_FIND_LINKS": ",".join(links)} if links else {})}


def _program() -> str:
    from uv import find_uv_bin

    return find_uv_bin()


async def _run(
    purpose: str, args: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> str:
    argv = [_program(), *args]
    variables = {**variables, "NO_COLOR": "1", "UV_PYTHON_DOWNLOADS": "never"}
    done = await capture(argv, cwd=folder, variables=variables, stderr=subprocess.PIPE)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-_ERROR_TAIL:]
        raise ConfigError(f"uv could not {purpose}:\n{without_logins(said)}")
    return done.stdout.decode(errors="replace")
