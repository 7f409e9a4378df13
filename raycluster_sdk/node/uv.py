"""uv on the calling machine: it pins packages, reads lock files, and is copied to nodes."""

from __future__ import annotations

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

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.python_env import Sources, Unresolved
from raycluster_sdk.runners.process import capture

_PLAIN = ("--no-header", "--no-annotate")
_ERROR_TAIL = 3000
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
    args += ["--quiet", "--python-version", wanted.python, *sources.args]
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


async def export(project: Path, choices: Sequence[str]) -> str:
    """A project's locked dependencies as a requirements file, without its own packages."""
    args = ["export", "--frozen", "--no-default-groups", "--no-emit-workspace", *_PLAIN, *choices]
    return await _run(f"read the lock file in {project}", args, project, {})


def version() -> str:
    return metadata.version("uv")


@contextlib.asynccontextmanager
async def program_for(architecture: str, sources: Sources) -> AsyncIterator[Path]:
    """A uv that runs on a Linux node: our own, or else that of a wheel from the index."""
    if (sys.platform, platform.machine()) == ("linux", architecture):
        yield Path(_program())
        return
    with tempfile.TemporaryDirectory() as name:
        args = ["pip", "install", "uv", "--target", ".", "--only-binary", "uv", *sources.args]
        if "--python-platform" not in sources.args:
            args += ["--python-platform", f"{architecture}-unknown-linux-gnu"]
        purpose = f"get a uv for a node that has none ({architecture}); install it there"
        await _run(purpose, args, Path(name), _variables(sources))
        yield Path(name, "bin", "uv")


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
    # Without the Python, uv would download the nodes' version just to look at it.
    argv = [_program(), *args, "--python", sys.executable, "--no-python-downloads"]
    variables = {**variables, "NO_COLOR": "1"}
    done = await capture(argv, cwd=folder, variables=variables, stderr=subprocess.PIPE)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-_ERROR_TAIL:]
        raise ConfigError(f"uv could not {purpose}:\n{said}")
    return done.stdout.decode(errors="replace")
