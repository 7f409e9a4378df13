"""Pinning the config's Python environments, or finding the pins that the cluster has for them."""

from __future__ import annotations

import asyncio
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import attrs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from raycluster_sdk.concurrency import compute, deadline
from raycluster_sdk.config.hosts import local_path
from raycluster_sdk.config.model import PythonEnv
from raycluster_sdk.config.python_env import SOURCES, logins_in, python_envs
from raycluster_sdk.errors import ConfigError, DeadlineError, Problem
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.python_env import (
    Environment,
    Pins,
    Sources,
    Unresolved,
    is_within,
    package_name,
)
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node import uv
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.requirements import (
    Project,
    Wanted,
    read_export,
    split_flags,
    with_logins,
    without_logins,
)

# Variables of uv that describe a node's disk or its Python, and so mean nothing on this machine.
_OF_THE_NODE = re.compile(r"UV_(PYTHON.*|.*_DIR|.*_FILE|.*MANAGED_PYTHON)")
_AS_LINUX_SAYS = {"amd64": "x86_64", "arm64": "aarch64"}


async def with_python_envs(provider: Provider, snapshot: Snapshot) -> Snapshot:
    """The snapshot with an environment in each spec that is to have one."""
    layout = snapshot.layout
    if layout.head in snapshot.unreachable:
        return snapshot  # No plan is made, and the cluster's pins may be out of reach.
    found: dict[str | None, Environment] = {}
    for group, section in python_envs(layout.config).items():
        top = found[None].pins if None in found else None
        resolver = _Resolver(provider, snapshot, group, section, top)
        try:
            found[group] = await resolver.environment()
        except ConfigError as error:
            key = f"worker_groups.{group}.python_env" if group else "python_env"
            problems = [Problem(resolver.redact(each.message), key) for each in error.problems]
        else:
            continue
        # Raised out here, so that the original with its secrets is not attached.
        raise ConfigError(problems)
    files = attrs.evolve(layout.files, python_envs=found)
    return await compute(len(snapshot.specs), snapshot.with_files, files)


class _Resolver:
    """Works out one `python_env` section. `top` are the top-level pins, which a group follows."""

    def __init__(
        self,
        provider: Provider,
        snapshot: Snapshot,
        group: str | None,
        section: PythonEnv,
        top: Pins | None,
    ) -> None:
        self._provider, self._snapshot, self._group, self._top = provider, snapshot, group, top
        config = self._config = snapshot.layout.config
        self._section = _inheriting(section, config.python_env)
        self._env = {**config.env, **(config.worker_groups[group] if group else config.head).env}
        kept = snapshot.roster.pins if snapshot.roster else ()
        self._former = [pins for pins in kept if pins.group == group]
        self.redact = Redactor.of(config)

    async def environment(self) -> Environment:
        section = self._section
        if section.project:
            return await self._of_project(local_path(self._config, section.project))
        wanted = Wanted(requirements=list(section.packages))
        if section.requirements:
            path = local_path(self._config, section.requirements)
            await asyncio.to_thread(wanted.read, path, {**os.environ, **self._env})
        sources, choices = self._sources(wanted.flags)
        if choices and not (self._config.python_env and self._config.python_env.project):
            raise ConfigError(f"uv_args has {choices[0]}, which only applies to a project")
        if ray := self._required_ray():
            for line in wanted.requirements:
                self._check_allows_ray(line, ray)
        wanted.requirements.append(f"ray[default]=={ray}" if ray else "ray[default]")
        self.redact = self.redact.plus(*logins_in(wanted.requirements))
        python = self._required_python()
        asked = (wanted.requirements, wanted.constraints, wanted.flags, section.uv_args)
        request = digest([python, *(list(map(without_logins, texts)) for texts in asked)])
        pins = next((each for each in self._former if each.request == request), None)
        if pins is None:
            python = python or self._usual_python(SpecifierSet())
            packages = await self._resolve(wanted, python, sources)
            pins = Pins(group=self._group, request=request, python=python, packages=packages)
        return _environment(pins, wanted, sources)

    async def _of_project(self, folder: Path) -> Environment:
        """The lock file has the pins, so no index is asked."""
        project = await asyncio.to_thread(Project.read, folder)
        sources, choices = self._sources(project.flags)
        if "UV_INDEX" in sources.variables and "UV_INDEX_STRATEGY" not in self._env:
            # The lock ties each package to one index. Here, its hashes see to that.
            variables = {**sources.variables, "UV_INDEX_STRATEGY": "unsafe-first-match"}
            sources = attrs.evolve(sources, variables=variables)
        exported = await uv.export(project.folder, choices)
        allowed = SpecifierSet(project.lock.get("requires-python", ""))
        python = self._required_python() or project.python or self._usual_python(allowed)
        if not _allows(allowed, python):
            raise ConfigError(f"the project needs Python {allowed}, which rules out {python}")
        wanted = read_export(exported, python, self._architecture())
        packages = tuple(map(without_logins, wanted.requirements))
        pins = Pins(group=self._group, request="", python=python, packages=packages)
        if "ray" not in pins.by_name:
            raise ConfigError(f"the project lacks Ray; run `uv add 'ray[default]'` in {folder}")
        if (ray := self._required_ray()) not in (None, pins.ray):
            raise ConfigError(
                f"the project locks {pins.by_name['ray']}, but {self._model} has Ray {ray}. Run"
                f" `uv add 'ray[default]=={ray}'` in {folder}"
            )
        return _environment(pins, wanted, sources)

    async def _resolve(self, wanted: Wanted, python: str, sources: Sources) -> tuple[str, ...]:
        """Packages stay at the versions that the cluster has, as far as they can."""
        preferred: dict[str, str] = {}
        for pins in filter(None, (self._top, *self._former[:1])):
            preferred |= pins.by_name
        variables = {
            name: value
            for name, value in self._env.items()
            if name.startswith("UV_") and not _OF_THE_NODE.fullmatch(name)
        }
        unresolved = Unresolved(
            requirements=tuple(wanted.requirements),
            constraints=tuple(wanted.constraints),
            preferred=tuple(with_logins(pin, wanted.requirements) for pin in preferred.values()),
            python=python,
            architecture=self._architecture(),
            glibc=self._glibc(),
            sources=attrs.evolve(sources, variables={**variables, **sources.variables}),
        )
        snapshot, head = self._snapshot, self._snapshot.layout.head
        node = Node(snapshot.specs[head], snapshot.states.get(head, NodeState()), Head())
        seconds = self._config.update.command_timeout_s
        too_slow = f"resolving the packages outlasted update.command_timeout_s ({seconds:g} s)"
        async with deadline(seconds, lambda: DeadlineError(too_slow)):
            found = await self._provider.driver(node).resolve(unresolved)
        return tuple(map(without_logins, found))

    def _sources(self, of_files: list[str]) -> tuple[Sources, list[str]]:
        links = filter(None, self._env.get("UV_FIND_LINKS", "").split(","))
        flags = [*(f"--find-links={each}" for each in links), *of_files, *self._section.uv_args]
        self.redact = self.redact.plus(*logins_in(flags))
        sources, choices = split_flags(flags, Path())
        if self._config.base_dir and not all(map(os.path.exists, sources.folders)):
            return split_flags(flags, Path(self._config.base_dir))
        return sources, choices

    @property
    def _model(self) -> str:
        return "the top-level python_env" if self._top else "the calling process"

    def _required_python(self) -> str | None:
        section, required = self._section, self._top.python if self._top else None
        if section.match_caller and not self._top:
            required = ".".join(re.findall(r"\d+", platform.python_version())[:3])
        if required and section.python and not is_within(required, section.python):
            raise ConfigError(
                f"python is {section.python}, but {self._model} has {required}; leave it out"
            )
        return required or section.python

    def _required_ray(self) -> str | None:
        if self._top:
            return self._top.ray
        try:
            return metadata.version("ray") if self._section.match_caller else None
        except metadata.PackageNotFoundError:
            raise ConfigError(
                "match_caller needs Ray in the calling process; run `pip install 'ray[default]'`"
            ) from None

    def _check_allows_ray(self, line: str, ray: str) -> None:
        """uv would show two pins in conflict, without saying where ours comes from."""
        try:
            asked = Requirement(line)
        except InvalidRequirement:
            return  # uv accepts more forms, and explains the others.
        allowed = asked.marker or asked.specifier.contains(ray, prereleases=True)
        if asked.name.lower() == "ray" and not allowed:
            raise ConfigError(
                f"the packages have {line}, but {self._model} has Ray {ray}; leave the version out"
            )

    def _usual_python(self, allowed: SpecifierSet) -> str:
        """The cluster's own comes first, so that a client with another Python changes nothing."""
        callers = ".".join(platform.python_version_tuple()[:2])
        others = (f"3.{minor}" for minor in range(9, 30))
        choices = (*(pins.python for pins in self._former[:1]), callers, *others)
        return next((each for each in choices if _allows(allowed, each)), callers)

    def _architecture(self) -> str:
        """Containers of the docker provider that do not exist yet are like the caller."""
        head = self._snapshot.states.get(self._snapshot.layout.head, NodeState())
        known = (state.architecture for state in (*self._states().values(), head))
        callers = platform.machine().lower()
        return next(filter(None, known), _AS_LINUX_SAYS.get(callers, callers))

    def _glibc(self) -> int:
        """A host's says nothing about an image, and a container's nothing about the next one."""
        specs, states = self._snapshot.specs, self._states()
        bare = (state for name, state in states.items() if not specs[name].settings.image)
        return min((state.glibc for state in bare if state.glibc), default=0)

    def _states(self) -> dict[str, NodeState]:
        """Those of the nodes that are to have this environment, the head first."""
        layout, states = self._snapshot.layout, self._snapshot.states
        sections = python_envs(self._config)
        return {
            name: states[name]
            for name in (layout.head, *states)
            if name in states and layout.allows(name)
            if (group if (group := layout.group_of(name)) in sections else None) == self._group
        }


def _inheriting(section: PythonEnv, top: PythonEnv | None) -> PythonEnv:
    """A group's section, with the top-level flags and packages if it has none of its own."""
    if top is None:
        return section
    if not any(getattr(section, key) for key in SOURCES):
        section = attrs.evolve(section, **{key: getattr(top, key) for key in SOURCES})
    return attrs.evolve(section, uv_args=section.uv_args or top.uv_args)


def _allows(allowed: SpecifierSet, python: str) -> bool:
    """A version without its patch level will do if some patch level does."""
    patches = [python] if python.count(".") == 2 else [f"{python}.{n}" for n in range(40)]
    return any(map(allowed.contains, patches))


def _environment(pins: Pins, wanted: Wanted, sources: Sources) -> Environment:
    lines = (
        with_logins(pin, wanted.requirements)
        + "".join(f" --hash={each}" for each in wanted.hashes.get(package_name(pin), ()))
        for pin in pins.packages
    )
    return Environment(pins=pins, requirements="\n".join(lines), sources=sources)
