"""From `provider.type` to a provider."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.providers.protocol import Provider, check_provider

_Factory = Callable[[], Provider]
# The module and the class, by `provider.type`.
BUILT_IN = {
    "local": ("providers.local", "LocalProvider"),
    "docker": ("providers.docker", "DockerProvider"),
    "fake": ("fake.provider", "FakeProvider"),
    "pool": ("providers.pool.provider", "PoolProvider"),
    "slurm": ("providers.slurm.provider", "SlurmProvider"),
}


def provider_for(config: ClusterConfig) -> Provider:
    from raycluster_sdk.config.rules import is_built_in

    kind = config.provider.type
    if not is_built_in(kind):
        provider = _third_party(kind)()
        check_provider(provider)
        return provider
    if kind not in BUILT_IN:
        raise ConfigError(f"provider.type: {kind} needs an instance, as Cluster(provider=...)")
    return built_in(kind)()


def built_in(kind: str) -> _Factory:
    """Each is loaded on use, to keep the library's import quick."""
    module, name = BUILT_IN[kind]
    factory: _Factory = getattr(importlib.import_module(f"raycluster_sdk.{module}"), name)
    return factory


def _third_party(kind: str) -> _Factory:
    """An entry point names a class or a function that takes no arguments."""
    from importlib.metadata import entry_points

    from raycluster_sdk.config.rules import ENTRY_POINTS

    for entry in entry_points(group=ENTRY_POINTS, name=kind):
        try:
            factory: _Factory = entry.load()
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"provider.type: cannot load {entry.value}: {error}") from error
        return factory
    raise ConfigError(f"provider.type: no installed package offers {kind!r} in {ENTRY_POINTS}")
