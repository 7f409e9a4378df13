"""The environment of a locked project: what `uv sync --frozen` installs on each kind of node."""

from __future__ import annotations

import asyncio
import itertools
import os
import platform
import posixpath
from collections.abc import Sequence
from pathlib import Path

import attrs
from packaging.specifiers import SpecifierSet

from raycluster_sdk.config.hosts import local_path
from raycluster_sdk.config.python_env import logins_in
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.python_env import (
    Environment,
    Pins,
    Sources,
)
from raycluster_sdk.node import uv
from raycluster_sdk.updater.observe.project import Locked, Workspace, outermost
from raycluster_sdk.updater.observe.python_section import USUAL_ARCHITECTURES, Resolver, allows
from raycluster_sdk.updater.observe.source_code import scan_source

# Only the config chooses what a project installs, and neither the caller's shell nor a node's.
_NO_CHOICE = {
    "UV_NO_GROUP": "",
    **dict.fromkeys(("UV_NO_DEV", "UV_NO_DEFAULT_GROUPS", "UV_NO_EDITABLE", "UV_LOCKED"), "0"),
}
_IMPLIED = ("--frozen", "--locked", "--inexact")


class ProjectResolver(Resolver):
    async def variants(self) -> dict[str, Environment]:
        """Each node runs `uv sync --frozen`. The pins only say what that will install."""
        workspace = await Workspace.find(local_path(self._config, self._section.project or ""))
        self.redact = self.redact.plus(*logins_in(workspace.texts.values()))
        sources, choices = self._sources([])
        unchosen = {name: text for name, text in _NO_CHOICE.items() if name not in self._env}
        args = tuple(each for each in sources.args if each not in _IMPLIED)
        sources = attrs.evolve(sources, args=args, variables={**unchosen, **sources.variables})
        allowed = SpecifierSet(workspace.lock.get("requires-python", ""))
        python = self._required_python() or workspace.python or self._usual_python(allowed)
        if not allows(allowed, python):
            raise ConfigError(f"the project needs Python {allowed}, which rules out {python}")
        ours = allowed.contains(platform.python_version(), prereleases=True)
        await workspace.check_lock(self._for_the_caller(sources), our_python=ours)
        if not self._section.editable:
            choices = _with(choices, "--no-install-workspace")
        found = await self._install(workspace, python, sources, choices)
        if earlier := await self._as_before_groups(workspace, found, sources, choices):
            return earlier
        await uv.check_sync_flags(sources.args)
        for pins in (found[name].pins for name in self._architectures or list(found)[:1]):
            self._check_ray(pins, workspace.folder)
        return found

    async def _install(
        self, workspace: Workspace, python: str, sources: Sources, choices: Sequence[str]
    ) -> dict[str, Environment]:
        """What `uv sync` comes to with these flags."""
        editable = self._section.editable
        locked = await workspace.export(choices, self._for_the_caller(sources))
        forced = dict(itertools.pairwise(sources.args)).get("--python-platform", "")
        chosen = {
            name: [x for x in locked if x.applies(python, forced.partition("-")[0] or name)]
            for name in (*self._architectures, *USUAL_ARCHITECTURES)
        }
        local = list({x.folder: x for each in chosen.values() for x in each if x.folder}.values())
        linked = [each for each in local if editable and each.editable]
        if editable and not linked:
            raise ConfigError(
                f"editable is set, but uv installs none of the code in {workspace.folder}. Give"
                " its pyproject.toml a [build-system]"
            )
        targets = {folder: self._target(name) for folder, name in outermost(linked).items()}
        trees = {
            folder: await scan_source(
                Path(os.path.normpath(workspace.root / folder)),
                self._config,
                self._scanner,
            )
            for folder in (*targets, *(x.folder for x in local if x not in linked and x.folder))
        }

        def origin(package: Locked) -> object:
            if package.folder is None:
                return package.origin
            if package in linked:
                return [workspace.packaging(package.folder), targets]
            return trees[package.folder].digest

        workspace = await workspace.with_versions(x.folder for x in local if x.folder)
        building = workspace.building(sources.args)
        files = {
            name: digest([building, [[each.pin, origin(each)] for each in packages]], 12)
            for name, packages in chosen.items()
        }
        args = (
            choices if editable or "--no-editable" in sources.args else [*choices, "--no-editable"]
        )
        return {
            name: Environment(
                pins=Pins(
                    group=self._group,
                    request=digest([python, [files[each] for each in USUAL_ARCHITECTURES]]),
                    python=python,
                    packages=tuple(each.pin for each in packages),
                    architecture=name,
                    files=files[name],
                ),
                sources=sources,
                project=await asyncio.to_thread(
                    workspace.for_nodes, packages, args, trees, targets
                ),
            )
            for name, packages in chosen.items()
        }

    async def _as_before_groups(
        self,
        workspace: Workspace,
        wanted: dict[str, Environment],
        sources: Sources,
        choices: Sequence[str],
    ) -> dict[str, Environment] | None:
        """A cluster from before 0.2.0 keeps its pins until the project changes."""
        now, kept = next(iter(wanted.values())).pins, next(iter(self._former), None)
        if kept is None or kept.files or kept.request not in ("", now.request):
            return None
        without = _with(choices, "--no-default-groups")
        then = await self._install(workspace, now.python, sources, without)
        if (kept.python, kept.packages) not in [
            (now.python, x.pins.packages) for x in then.values()
        ]:
            return None
        pins = attrs.evolve(kept, request=now.request)
        return {name: attrs.evolve(each, pins=pins) for name, each in then.items()}

    def _check_ray(self, pins: Pins, folder: Path) -> None:
        if "ray" not in pins.by_name:
            raise ConfigError(f"the project lacks Ray; run `uv add 'ray[default]'` in {folder}")
        if (ray := self._required_ray()) not in (None, pins.ray):
            raise ConfigError(
                f"the project locks {pins.by_name['ray']}, but {self._model} has Ray {ray}. Run"
                f" `uv add 'ray[default]=={ray}'` in {folder}"
            )

    def _target(self, package: str) -> str:
        """Where nodes have an editable package's code."""
        data = self._env.get("XDG_DATA_HOME", "")
        data = data if data.startswith("/") else "~/.local/share"
        return posixpath.join(
            data, "raycluster_sdk/projects", slug(self._config.cluster_name), package
        )


def _with(flags: Sequence[str], flag: str) -> list[str]:
    """uv refuses a flag that is given twice."""
    return [*flags] if flag in flags else [*flags, flag]
