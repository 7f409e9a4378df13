"""Building a Python environment on a node, beside the one in use, and switching to it.

Environments lie in one folder for the cluster, which hosts with a shared home have in common. In
the node's own folder, `python_env` links to the one in use, `python_env.next` to the last built,
and `python_env.started` to that of Ray's latest start.
"""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
import re
import shlex
from collections.abc import AsyncGenerator
from pathlib import Path
from urllib.parse import quote

import attrs

from raycluster_sdk.config.python_env import python_envs
from raycluster_sdk.errors import CommandError
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.python_env import Environment, package_name
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node import uv
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.steps import Reporter
from raycluster_sdk.runners.script import run_script
from raycluster_sdk.runners.streams import CHUNK, Buffer

_DISTRIBUTION = re.compile(r"(?P<name>.+?)-(?P<version>\d[^-]*)(-.+\.whl|\.tar\.gz|\.zip)")


async def build(
    shell: NodeShell, node: Node, pythons: tuple[str, ...], reporter: Reporter, image_id: str = ""
) -> str:
    """Return its Python's version.

    In a container, `image_id` is its image, outside of which the environment may not run.
    """
    environment = node.spec.settings.python_env
    assert environment is not None
    if shell.in_container:
        script = node_script("env_own_folder", owner=await shell.owner())
        await shell.script("preparing the volume", script, root=True)
    files = await asyncio.to_thread(_distributions, environment)
    paths = shlex.join([*environment.sources.folders, *map(str, files)])
    script = f"set -- {paths}\n" + node_script("env_folder", in_container=_flag(shell.in_container))
    said = await shell.script("making the folder for Python environments", script)
    root, architecture, *lacking = said.decode(errors="surrogateescape").split("\0")[:-1]
    job = _Build(shell, node, pythons, reporter, environment, root, architecture)
    found = await job.find_python(image_id)
    needed = [] if "ready" in found else [file for file in files if str(file) in lacking]
    for file in needed:
        await job.send(file, f"{job.wheels}/{file.name}")
    folders = [folder for folder in environment.sources.folders if folder not in lacking]
    await job.install(found, [*folders, *([f"{root}/{job.wheels}"] if needed else [])])
    return found["version"]


async def switch(shell: NodeShell) -> None:
    script = 'built=$(readlink -v "$state/python_env.next") && ln -sfn "$built" "$state/python_env"'
    await shell.script("switching to the Python environment", script)


@attrs.frozen
class _Build:
    shell: NodeShell
    node: Node
    pythons: tuple[str, ...]
    reporter: Reporter
    environment: Environment
    root: str
    architecture: str

    @property
    def wheels(self) -> str:
        """Where the caller's wheels lie below the root, until they are installed."""
        return f"wheels/{slug(self.node.name)}"

    async def find_python(self, image_id: str) -> dict[str, str]:
        """Its `version` and `python` path, the environment's `name`, and whether it is `ready`."""
        pythons, pins = self.pythons, self.environment.pins
        sections = python_envs(self.node.spec.config)
        deciding = sections.get(None) or sections.get(pins.group)
        remedy = "Set python_env.python to a version that all nodes have."
        if deciding and deciding.match_caller:
            remedy = (
                "Remove match_caller, set python_env.python to a version that all nodes have, and"
                " pin the caller's Ray. Ray Client needs only the caller's minor version of Python."
            )
        script = node_script(
            "env_python",
            remedy=remedy,
            versions=" ".join(pythons),
            content=pins.name,
            image=image_id,
            why="" if pythons[-1] == pins.python else ", which the head runs",
        )
        command = f"uv python install {pythons[-1]}"
        found = await self._run(command, script)
        if "no_uv" in found:
            async with uv.program_for(self.architecture, self.environment.sources) as program:
                await self.send(program, self._own_uv)
            found = await self._run(command, script)
        if "no_uv" in found:
            said = (
                f"The uv that was copied to {self.root} does not run. Put one on the node's PATH."
            )
            raise CommandError(self.node.name, Step.BUILD, "uv --version", 126, said)
        return found

    async def install(self, found: dict[str, str], folders: list[str]) -> None:
        settings, sources = self.node.spec.settings, self.environment.sources
        links = [f"file://{quote(folder)}" for folder in folders]
        links += filter(None, [sources.variables.get("UV_FIND_LINKS")])
        own_choice = settings.start_commands or "include-dashboard" in settings.start_params
        script = f"set -- {shlex.join(sources.args)}\n" + node_script(
            "env_build",
            name=found["name"],
            python=found["python"],
            requirements=self.environment.requirements,
            links=",".join(links),
            wheels=self.wheels,
            needs_dashboard=_flag(self.node.spec.is_head and not own_choice),
        )
        await self._run("uv pip install", script)

    async def send(self, file: Path, target: str) -> None:
        """Copy a file to a path below the root, all at once."""
        size = file.stat().st_size

        async def content() -> AsyncGenerator[bytes]:
            with file.open("rb") as source:
                while block := await asyncio.to_thread(source.read, CHUNK):
                    yield block
                    self.reporter.progress(source.tell(), size)

        script = node_script("env_receive", target=posixpath.join(self.root, target), size=size)
        async with contextlib.aclosing(content()) as blocks:
            await run_script(
                self.shell.runner, self.node.name, f"copying {file.name}", script, blocks
            )

    @property
    def _own_uv(self) -> str:
        return f"uv-{self.architecture}-{uv.version()}"

    async def _run(self, command: str, script: str) -> dict[str, str]:
        """Run one of the build's scripts in a login shell, and return its `found` lines."""
        node, said = attrs.evolve(self.node, head=Head()), Buffer(65536)
        # What `activate` needs may only come with the mounts, so its failure ends nothing yet.
        activate = f"eval {shlex.quote(node.spec.settings.activate or '')}\n"
        prelude = node_script(
            "env_uv",
            root=self.root,
            own_uv=self._own_uv,
            in_container=_flag(self.shell.in_container),
        )
        variables = self.environment.sources.variables
        call = invocation(node, activate + prelude + script, activate=False, theirs=variables)
        if status := await invoke(self.shell, call, said, self.reporter.output):
            raise CommandError(node.name, Step.BUILD, command, status, "")
        return dict(re.findall(r"(?m)^found (\w+) ?(.*)$", said.text()))


def _distributions(environment: Environment) -> list[Path]:
    """The files in the caller's `--find-links` folders that the build may need."""
    folders = filter(Path.is_dir, map(Path, environment.sources.folders))
    found = {
        file: f"{package_name(match['name'])}=={match['version']}"
        for folder in folders
        for file in sorted(folder.iterdir())
        if (match := _DISTRIBUTION.fullmatch(file.name))
    }
    pinned = [file for file, pin in found.items() if pin in environment.pins.packages]
    # Building from source takes packages that no pin names.
    return pinned if all(file.suffix == ".whl" for file in pinned) else list(found)


def _flag(value: object) -> str:
    return "1" if value else ""
