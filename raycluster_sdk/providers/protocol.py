"""The Provider protocol."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from raycluster_sdk.config.model import ProviderConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.providers.source import HostSource

if TYPE_CHECKING:
    from raycluster_sdk.model.state import Node
    from raycluster_sdk.node.driver import NodeDriver

_MEMBERS = ("machines", "acquire", "release", "hold", "forecast", "open", "close", "driver")


@runtime_checkable
class Provider(HostSource, Protocol):
    """Says which machines a cluster has, keeps its lock, and gives a driver for each node.

    It is a `HostSource` with three more methods. Listed hosts are not among its `machines`.
    """

    async def open(self) -> None:
        """Get ready for use. Each user of the provider calls this once, and later `close`."""

    async def close(self) -> None:
        """Disconnect when the last user leaves. Nodes keep running; `open` may follow."""

    def driver(self, node: Node) -> NodeDriver:
        """Give the driver for a node. This is called often, and must be quick.

        Args:
            node: The node as it was last observed, or with an empty state for the first look. If
                it obtains its machine, that is its state's `lease`.

        Returns:
            What answers questions about that node, and acts on it.
        """


def check_provider(provider: object) -> None:
    """Refuse what is no provider. None stands for the config's own."""
    kind = type(provider).__name__
    if isinstance(provider, str | Mapping | ProviderConfig | type):
        given = "a class" if isinstance(provider, type) else f"a {kind}"
        raise ConfigError(
            f"provider takes a Provider object, such as FakeProvider(), not {given}; a provider's"
            " type or section goes in the config, or to kuberay.load or load_job"
        )
    if provider is None:
        return
    offered = {name for name in (*_MEMBERS, "perform") if callable(getattr(provider, name, None))}
    if "perform" in offered:
        raise ConfigError(
            f"{kind} has `perform`, so it was written for the Provider of raycluster_sdk 0.1. Turn"
            " it into a HostSource, a CommandRunner or a wrapped NodeDriver, as the changelog of"
            " 0.2.0 shows"
        )
    if lacking := [name for name in _MEMBERS if name not in offered]:
        hint = "; give a HostSource as SourceProvider(source)" * ("machines" in offered)
        raise ConfigError(f"{kind} is no Provider, as it lacks {', '.join(lacking)}{hint}")
