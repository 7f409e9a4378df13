"""What a `python_env` section means for a cluster, whatever it installs."""

from __future__ import annotations

import abc
import platform
import re
from importlib import metadata
from pathlib import Path

import attrs
from packaging.specifiers import SpecifierSet

from raycluster_sdk.config.model import PythonEnv
from raycluster_sdk.config.python_env import logins_in, python_envs
from raycluster_sdk.config.variables import env_of, values_of
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.python_env import (
    Environment,
    Pins,
    Sources,
    is_within,
)
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.requirements import split_flags

# Variables of uv that describe a node's disk or its Python, and so mean nothing on this machine.
_OF_THE_NODE = re.compile(r"UV_(PYTHON.*|.*_DIR|.*_FILE|.*MANAGED_PYTHON)")
# What a machine that has yet to come may have.
USUAL_ARCHITECTURES = ("x86_64", "aarch64")


class Resolver(abc.ABC):
    """Works out one `python_env` section. `top` are the top-level pins, which a group follows."""

    def __init__(
        self,
        provider: Provider,
        snapshot: Snapshot,
        scanner: Scanner,
        group: str | None,
        section: PythonEnv,
        top: Pins | None,
    ) -> None:
        self._provider, self._snapshot, self._scanner = provider, snapshot, scanner
        self._group, self._top = group, top
        config = self._config = snapshot.layout.config
        self._section = section
        self._env = values_of(env_of(config, group))
        kept = snapshot.roster.pins if snapshot.roster else ()
        self._former = [pins for pins in kept if pins.group == group]
        self._states = self._own_states()
        known = (state.architecture for state in self._states.values())
        self._architectures = list(dict.fromkeys(filter(None, known)))
        self.redact = Redactor.of(config)

    @abc.abstractmethod
    async def variants(self) -> dict[str, Environment]:
        """By architecture. The first stands for a node whose own is not known."""

    def _sources(self, of_files: list[str]) -> tuple[Sources, list[str]]:
        links = filter(None, self._env.get("UV_FIND_LINKS", "").split(","))
        flags = [*(f"--find-links={each}" for each in links), *of_files, *self._section.uv_args]
        self.redact = self.redact.plus(*logins_in(flags))
        sources, choices = split_flags(
            flags, [Path(), *map(Path, filter(None, [self._config.base_dir]))]
        )
        self.redact = self.redact.plus(*logins_in(sources.files.values()))
        return sources, choices

    def _for_the_caller(self, sources: Sources) -> Sources:
        """With the variables of uv that nodes get from the config."""
        variables = {
            name: value
            for name, value in self._env.items()
            if name.startswith("UV_") and not _OF_THE_NODE.fullmatch(name)
        }
        return attrs.evolve(sources, variables={**variables, **sources.variables})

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

    def _usual_python(self, allowed: SpecifierSet) -> str:
        """The cluster's own comes first, so that a client with another Python changes nothing."""
        callers = ".".join(platform.python_version_tuple()[:2])
        others = (f"3.{minor}" for minor in range(9, 30))
        choices = (*(pins.python for pins in self._former[:1]), callers, *others)
        return next((each for each in choices if allows(allowed, each)), callers)

    def _own_states(self) -> dict[str, NodeState]:
        """Those of the nodes that are to have this environment, the head first."""
        layout, states = self._snapshot.layout, self._snapshot.states
        sections = python_envs(self._config)
        return {
            name: states[name]
            for name in (layout.head, *states)
            if name in states and layout.allows(name)
            if (group if (group := layout.group_of(name)) in sections else None) == self._group
        }


def allows(allowed: SpecifierSet, python: str) -> bool:
    """A version without its patch level will do if some patch level does."""
    patches = [python] if python.count(".") == 2 else [f"{python}.{n}" for n in range(40)]
    return any(map(allowed.contains, patches))
