"""Pinning the config's Python environments, or finding the pins that the cluster has for them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import attrs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from raycluster_sdk.concurrency import compute, deadline
from raycluster_sdk.config.hosts import local_path
from raycluster_sdk.config.model import PythonEnv
from raycluster_sdk.config.python_env import SOURCES, logins_in, python_envs, without_logins
from raycluster_sdk.config.writing import plain
from raycluster_sdk.errors import ConfigError, DeadlineError, Problem
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.applied import Source
from raycluster_sdk.model.applied import Sources as AppliedSources
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.python_env import (
    Environment,
    Pins,
    Sources,
    Unresolved,
    package_name,
)
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.project_env import ProjectResolver
from raycluster_sdk.updater.observe.python_section import USUAL_ARCHITECTURES, Resolver
from raycluster_sdk.updater.observe.requirements import Wanted, with_logins


async def with_python_envs(provider: Provider, snapshot: Snapshot, scanner: Scanner) -> Snapshot:
    """The snapshot with an environment in each spec that is to have one."""
    layout = snapshot.layout
    if layout.head in snapshot.unreachable:
        return snapshot  # No plan is made, and the cluster's pins may be out of reach.
    found: dict[str | None, Environment] = {}
    applied, sources = AppliedSources.of(layout.config), dict(layout.files.sources)
    for group, section in python_envs(layout.config).items():
        top = found[None].pins if None in found else None
        whole = _inheriting(section, layout.config.python_env)
        kind = ProjectResolver if whole.project else _ListResolver
        resolver = kind(provider, snapshot, scanner, group, whole, top)
        key = f"worker_groups.{group}.python_env" if group else "python_env"
        written, named = [plain(whole), top and top.request], whole.project or whole.requirements
        path = str(local_path(layout.config, named)) if named else ""
        here = Source(written=digest(written), machine=socket.gethostname(), path=path)
        known = applied.unchanged(key, written)
        if known and (variants := await _as_applied(resolver, snapshot, group, key, known, here)):
            found[group] = attrs.evolve(next(iter(variants.values())), variants=variants)
            sources[key] = known
            continue
        try:
            variants = await resolver.variants()
            found[group] = attrs.evolve(next(iter(variants.values())), variants=variants)
            sources[key] = attrs.evolve(here, is_dir=True, mounts=tuple(found[group].mounts))
        except ConfigError as error:
            problems = [Problem(resolver.redact(each.message), key) for each in error.problems]
        else:
            continue
        # Raised out here, so that the original with its secrets is not attached.
        raise ConfigError(problems)
    architectures = {name: state.architecture for name, state in snapshot.states.items()}
    files = attrs.evolve(
        layout.files, python_envs=found, architectures=architectures, sources=sources
    )
    return await compute(len(snapshot.specs), snapshot.with_files, files)


async def _as_applied(
    resolver: Resolver, snapshot: Snapshot, group: str | None, key: str, known: Source, here: Source
) -> dict[str, Environment]:
    """For an attached caller, the cluster's own pins. Nothing if the files here are the source."""
    kept = [x for x in (snapshot.roster.pins if snapshot.roster else ()) if x.group == group]
    exists = await asyncio.to_thread(os.path.exists, here.path)
    if not kept or (exists and (here.machine, here.path) == (known.machine, known.path)):
        return {}
    if not here.path or (exists and Path(here.path).name == Path(known.path).name):
        with contextlib.suppress(ConfigError):
            variants = await resolver.variants()
            first = next(iter(variants.values()))
            code = (snapshot.has_mounted(x, tree.digest) for x, tree in first.mounts.items())
            if first.pins.request == kept[0].request and all(code):
                return variants
    editable = {x: snapshot.stand_in(x, known, key) for x in known.mounts}
    return {
        pins.architecture: Environment(pins=pins, sources=Sources(), lacking=key, editable=editable)
        for pins in kept
        if pins.request == kept[0].request
    }


class _ListResolver(Resolver):
    """Pins a list of packages, or a requirements file."""

    async def variants(self) -> dict[str, Environment]:
        section = self._section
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
        package = "ray[default,serve]" if self._config.serve else "ray[default]"
        wanted.requirements.append(f"{package}=={ray}" if ray else package)
        self.redact = self.redact.plus(*logins_in(wanted.requirements))
        python = self._required_python()
        asked = [wanted.requirements, wanted.constraints, wanted.flags, list(section.uv_args)]
        asked += [text.splitlines() for text in sources.files.values()]
        request = digest([python, *(list(map(without_logins, texts)) for texts in asked)])
        found = await self._pins(request, python, wanted, sources)
        return {name: _environment(pins, wanted, sources) for name, pins in found.items()}

    async def _pins(
        self, request: str, python: str | None, wanted: Wanted, sources: Sources
    ) -> dict[str, Pins]:
        """Those that the cluster has for this request, and new ones for any other processors."""
        found = {x.architecture: x for x in reversed(self._former) if x.request == request}
        if "" in found:
            # Pins from before 0.2.0 stay with every kind of node that has them.
            users = (
                x for x in self._states.values() if x.record and "python_env" in x.record.fields
            )
            found = dict.fromkeys((each.architecture for each in users), found[""]) | found
        guesses: Sequence[str] = ()
        if not found and self._snapshot.layout.counted:
            guesses = USUAL_ARCHITECTURES
        elif not (found or self._architectures):
            guesses = [self._state_of_head.architecture or USUAL_ARCHITECTURES[0]]
        failures = []
        for architecture in dict.fromkeys((*self._architectures, *guesses)):
            if architecture in found:
                continue
            model = next(iter(found.values()), None)
            python = model.python if model else python or self._usual_python(SpecifierSet())
            try:
                packages = await self._resolve(wanted, python, sources, architecture, model)
            except ConfigError as error:
                if architecture in self._architectures:
                    raise
                failures.append(error)
                continue
            found[architecture] = Pins(
                group=self._group,
                request=request,
                python=python,
                packages=packages,
                architecture=architecture,
            )
        if not found:
            raise failures[0]
        order = (*self._architectures, "", *USUAL_ARCHITECTURES, *found)
        return {name: found[name] for name in order if name in found}

    async def _resolve(
        self, wanted: Wanted, python: str, sources: Sources, architecture: str, model: Pins | None
    ) -> tuple[str, ...]:
        """Packages stay at the versions that the cluster has, as far as they can.

        `model` are the pins for other processors, whose Ray these must have too.
        """
        own = [each for each in self._former if each.architecture in (architecture, "")]
        preferred: dict[str, str] = {}
        for pins in filter(None, (self._top, *self._former[:1], model, *own[:1])):
            preferred |= pins.by_name
        same_ray = [f"ray=={model.ray}"] if model and model.ray else []
        unresolved = Unresolved(
            requirements=tuple(wanted.requirements),
            constraints=(*wanted.constraints, *same_ray),
            preferred=tuple(with_logins(pin, wanted.requirements) for pin in preferred.values()),
            python=python,
            architecture=architecture,
            glibc=self._glibc(architecture),
            sources=self._for_the_caller(sources),
        )
        snapshot = self._snapshot
        node = Node(snapshot.specs[snapshot.layout.head], self._state_of_head, Head())
        seconds = self._config.update.command_timeout_s
        too_slow = f"resolving the packages outlasted update.command_timeout_s ({seconds:g} s)"
        async with deadline(seconds, lambda: DeadlineError(too_slow)):
            found = await self._provider.driver(node).resolve(unresolved)
        return tuple(map(without_logins, found))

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

    @property
    def _state_of_head(self) -> NodeState:
        return self._snapshot.states.get(self._snapshot.layout.head, NodeState())

    def _glibc(self, architecture: str) -> int:
        """A host's says nothing about an image, and a container's nothing about the next one."""
        specs = self._snapshot.specs
        bare = (state for name, state in self._states.items() if not specs[name].settings.image)
        return min((x.glibc for x in bare if x.glibc and x.architecture == architecture), default=0)


def _inheriting(section: PythonEnv, top: PythonEnv | None) -> PythonEnv:
    """A group's section, with the top-level flags and packages if it has none of its own."""
    if top is None:
        return section
    if not any(getattr(section, key) for key in SOURCES):
        section = attrs.evolve(
            section, **{key: getattr(top, key) for key in (*SOURCES, "editable")}
        )
    return attrs.evolve(section, uv_args=section.uv_args or top.uv_args)


def _environment(pins: Pins, wanted: Wanted, sources: Sources) -> Environment:
    lines = (
        with_logins(pin, wanted.requirements)
        + "".join(f" --hash={each}" for each in wanted.hashes.get(package_name(pin), ()))
        for pin in pins.packages
    )
    return Environment(pins=pins, requirements="\n".join(lines), sources=sources)
