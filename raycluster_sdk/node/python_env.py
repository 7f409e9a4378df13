"""Building a Python environment on a node, beside the one in use, and switching to it.

Environments lie in one folder for the cluster, which hosts may have in common. In the node's own
folder, `python_env` links to the one in use, `python_env.next` to the last built, and
`python_env.started` to that of Ray's latest start.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import shlex
from collections.abc import AsyncGenerator, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

import attrs

from raycluster_sdk.config.model import InlineFile
from raycluster_sdk.config.python_env import python_envs
from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.inline import inline_tree
from raycluster_sdk.files.transfer import upload
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.python_env import RESOLVING_FILE_FLAGS, Environment, Project, package_name
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node import uv
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.steps import Reporter
from raycluster_sdk.runners.helper.runner import for_bulk
from raycluster_sdk.runners.script import run_script
from raycluster_sdk.runners.streams import CHUNK, Buffer

_DISTRIBUTION = re.compile(r"(?P<name>.+?)-(?P<version>\d[^-]*)(-.+\.whl|\.tar\.gz|\.zip)")
_NO_ROOM = re.compile("No space left|quota exceeded|Read-only file system")
_MAKE_ROOM = (
    "XDG_DATA_HOME and XDG_CACHE_HOME, in `env` or the login shell, move environments and uv's"
    " cache to a folder with room.\n"
)


async def build(
    shell: NodeShell, node: Node, pythons: tuple[str, ...], reporter: Reporter, image_id: str = ""
) -> str:
    """Return its Python's version.

    In a container, `image_id` is its image, outside of which the environment may not run.
    """
    assert node.spec.settings.python_env is not None
    if shell.in_container:
        script = node_script("env_own_folder", owner=await shell.owner())
        await shell.script("preparing the volume", script, root=True)
    # The plan may have been made before the node had a machine.
    architecture = (await shell.script("asking for the processors", 'echo "$HOSTTYPE"')).decode()
    architecture = architecture.strip()
    environment = node.spec.settings.python_env.on(architecture)
    if environment.pins.architecture not in ("", architecture) and not environment.project:
        said = f"The packages could not be resolved for {architecture}, which this node has."
        raise CommandError(node.name, Step.BUILD, "uv pip compile", 1, said)
    job = _Build(shell, node, reporter, environment, architecture)
    found = await job.find_python(pythons, image_id)
    incoming = f"{found['root']}/incoming/{slug(node.name)}"
    links = [] if "ready" in found else await job.send_sources(incoming, found["env"])
    await job.install(found, incoming, links)
    return found["version"]


async def switch(shell: NodeShell) -> None:
    await shell.script("switching to the Python environment", node_script("env_switch"))


@attrs.frozen
class _Build:
    shell: NodeShell
    node: Node
    reporter: Reporter
    environment: Environment
    architecture: str

    async def find_python(self, pythons: tuple[str, ...], image_id: str) -> dict[str, str]:
        """Its `version` and `python` path, the folders `root` and `env`, and if that is `ready`."""
        pins = self.environment.pins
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
            sources, project = self.environment.sources, self.environment.project
            folder = project.source if project else None
            async with uv.program_for(self.architecture, sources, folder) as program:
                await self._send(program, f"{found['root']}/{self._own_uv}")
            found = await self._run(command, script)
        if "no_uv" in found:
            said = f"The uv that was copied to {found['root']} does not run. Put one on the PATH."
            raise CommandError(self.node.name, Step.BUILD, "uv --version", 126, said)
        return found

    async def send_sources(self, incoming: str, env: str) -> list[str]:
        """Copy what the build reads of the caller's files. Return the folders to find wheels in."""
        sources, project = self.environment.sources, self.environment.project
        texts = {f"flags/{n}/{Path(x).name}": sources.files[x] for n, x in enumerate(sources.files)}
        wheels = await asyncio.to_thread(_distributions, self.environment)
        files = {f"wheels/{file.name}": file for file in wheels}
        own = {f"project/{place}": file for place, file in project.files.items()} if project else {}
        paths = [*sources.folders, *map(str, wheels), *map(str, own.values())]
        script = f"set -- {shlex.join(paths)}\n" + node_script("env_lacks", incoming=incoming)
        said = await self.shell.script("looking for the caller's wheels", script)
        lacking = set(said.decode(errors="surrogateescape").split("\0"))
        there = RemoteFilesystem(self.shell.runner, self.node.name, incoming)
        if project:
            texts |= _settings(project, f"{env}/project")
            for place, tree in project.trees.items():
                await upload(there, tree, f"project/{place}")
            shared = {place: file for place, file in own.items() if str(file) not in lacking}
            await self._lay_out(incoming, project, shared)
        if texts:
            # An address in them may hold a login.
            private = {place: InlineFile(text, mode="600") for place, text in texts.items()}
            await upload(there, inline_tree(incoming, private), incoming)
        needed = {place: file for place, file in (files | own).items() if str(file) in lacking}
        for place, file in needed.items():
            await self._send(file, f"{incoming}/{place}")
        folders = [folder for folder in sources.folders if folder not in lacking]
        return [*folders, *([f"{incoming}/wheels"] if needed.keys() & files.keys() else [])]

    async def install(self, found: Mapping[str, str], incoming: str, folders: list[str]) -> None:
        settings, sources = self.node.spec.settings, self.environment.sources
        links = [f"file://{quote(folder)}" for folder in folders]
        links += filter(None, [sources.variables.get("UV_FIND_LINKS")])
        args, editables = list(self._args(incoming)), []
        if project := self.environment.project:
            command = "uv sync"
            how = node_script("env_sync", folder=project.folder)
            args += project.args
            editables = [word for each in project.editables for word in (each.place, each.target)]
        else:
            command = "uv pip install"
            how = node_script("env_install", requirements=self.environment.requirements)
        own_choice = settings.start_commands or "include-dashboard" in settings.start_params
        script = (
            f"flags=({shlex.join(args)}) editables=({shlex.join(editables)})\n",
            f"export UV_FIND_LINKS={shlex.quote(','.join(links))}\n",
            "" if links else "unset UV_FIND_LINKS\n",
            f"env={shlex.quote(found['env'])}\n",
            how,
            node_script("env_tools"),
            node_script(
                "env_build",
                python=found["python"],
                incoming=incoming,
                needs_dashboard=_flag(self.node.spec.is_head and not own_choice),
            ),
        )
        await self._run(command, "".join(script))

    def _args(self, incoming: str) -> Iterator[str]:
        """The flags, with the node's copies of the files that they name."""
        sources = self.environment.sources
        copies = {x: f"{incoming}/flags/{n}/{Path(x).name}" for n, x in enumerate(sources.files)}
        words = iter(sources.args)
        for word in words:
            if RESOLVING_FILE_FLAGS.fullmatch(word):
                next(words)
            else:
                yield copies.get(word, word)

    async def _lay_out(self, incoming: str, project: Project, shared: Mapping[str, Path]) -> None:
        """Make the project's local indexes, and link to the wheels that the node has already."""
        folders = {f"project/{place}" for place in project.indexes}
        folders |= {place.rpartition("/")[0] for place in shared}
        lines = [
            ["cd", incoming],
            *(["mkdir", "-p", folder] for folder in folders),
            *(["ln", "-sf", str(file), place] for place, file in shared.items()),
        ]
        script = "".join(f"{shlex.join(words)} || exit\n" for words in lines)
        await self.shell.script("laying out the project", script)

    async def _send(self, file: Path, target: str) -> None:
        """Copy a file to the node, all at once."""
        try:
            size = file.stat().st_size
        except OSError as error:
            said = f"The calling machine cannot read {file}: {error.strerror}"
            raise CommandError(
                self.node.name, Step.BUILD, f"copying {file.name}", 1, said
            ) from None

        async def content() -> AsyncGenerator[bytes]:
            with file.open("rb") as source:
                while block := await asyncio.to_thread(source.read, CHUNK):
                    yield block
                    self.reporter.progress(source.tell(), size)

        script = node_script("env_receive", target=target, size=size)
        try:
            async with contextlib.aclosing(content()) as blocks:
                runner = self.shell.runner
                await run_script(
                    for_bulk(runner), self.node.name, f"copying {file.name}", script, blocks
                )
        except CommandError as error:
            advice = f"\n{_MAKE_ROOM}" if _NO_ROOM.search(error.output) else ""
            said = error.output + advice
            raise CommandError(
                error.node, Step.BUILD, error.command, error.exit_code, said
            ) from None

    @property
    def _own_uv(self) -> str:
        return f"uv-{self.architecture}-{uv.version()}"

    async def _run(self, command: str, script: str) -> dict[str, str]:
        """Run one of the build's scripts in a login shell, and return its `found` lines."""
        node, said, errors = attrs.evolve(self.node, head=Head()), Buffer(65536), Buffer(8192)

        async def output(chunk: bytes) -> None:
            await errors(chunk)
            await self.reporter.output(chunk)

        # What `activate` needs may only come with the mounts, so its failure ends nothing yet.
        activate = f"eval {shlex.quote(node.spec.settings.activate or '')}\n"
        prelude = node_script(
            "env_uv",
            own_uv=self._own_uv,
            in_container=self.shell.shared.folder("") if self.shell.in_container else "",
            # These pass over settings of a project that they do not know.
            too_old=r"^uv 0\.[0-8]\." if self.environment.project else "^$",
        )
        variables = self.environment.sources.variables
        text = activate + prelude + node_script("env_whole") + script
        call = invocation(node, text, activate=False, theirs=variables)
        if status := await invoke(self.shell, call, said, output):
            if _NO_ROOM.search(errors.text()) and not self.shell.in_container:
                await self.reporter.output(_MAKE_ROOM.encode())
            raise CommandError(node.name, Step.BUILD, command, status, "")
        return dict(re.findall(r"(?m)^found (\w+) ?(.*)$", said.text()))


def _settings(project: Project, top: str) -> dict[str, str]:
    """The project's own files, with its absolute paths leading into the copy at `top`."""
    moved: dict[str, str] = {}
    for path in project.absolute:
        copy = f"{top}/{Project.ABSOLUTE}/{path.lstrip('/')}"
        moved |= {path: copy, Path(path).as_uri(): f"file://{quote(copy)}"}
    written = "|".join(map(re.escape, sorted(moved, key=len, reverse=True))) or "(?!)"
    return {
        f"project/{place}": re.sub(rf"(?<=[\"'])({written})(?=[\"'/])", lambda x: moved[x[0]], text)
        for place, text in project.texts.items()
    }


def _distributions(environment: Environment) -> list[Path]:
    """The files in the caller's `--find-links` folders that the build may need."""
    folders = filter(Path.is_dir, map(Path, environment.sources.folders))
    found = {
        file: f"{package_name(match['name'])}=={match['version']}"
        for folder in folders
        for file in sorted(folder.iterdir())
        if (match := _DISTRIBUTION.fullmatch(file.name))
    }
    # Building from source takes packages that no pin names.
    if project := environment.project:
        return list(found) if project.builds else []
    pinned = [file for file, pin in found.items() if pin in environment.pins.packages]
    return pinned if all(file.suffix == ".whl" for file in pinned) else list(found)


def _flag(value: object) -> str:
    return "1" if value else ""
