"""From `provider.type` to a provider."""

from __future__ import annotations

from collections.abc import Callable

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.rules import ENTRY_POINTS
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.providers.docker import DockerProvider
from raycluster_sdk.providers.fake import FakeProvider
from raycluster_sdk.providers.local import LocalProvider
from raycluster_sdk.providers.protocol import Provider

_Factory = Callable[[], Provider]
_BUILT_IN: dict[str, _Factory] = {
    "local": LocalProvider,
    "docker": DockerProvider,
    "fake": FakeProvider,
}


def provider_for(config: ClusterConfig) -> Provider:
    kind = config.provider.type
    return (_BUILT_IN.get(kind) or _third_party(kind))()


def _third_party(kind: str) -> _Factory:
    """An entry point names a class or a function that takes no arguments."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS, name=kind):
        try:
            factory: _Factory = entry.load()
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"provider.type: cannot load {entry.value}: {error}") from error
        return factory
    raise ConfigError(f"provider.type: no installed package offers {kind!r} in {ENTRY_POINTS}")
