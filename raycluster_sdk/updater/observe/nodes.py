"""Finding a node's machine, and taking one look at the node there."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.concurrency import answering
from raycluster_sdk.config.hosts import Login, login_to
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    CommandError,
    ConfigError,
    EngineError,
    ProviderError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.protocol import Provider

_NO_HEAD = Head()


async def list_machines(provider: Provider, config: ClusterConfig) -> Mapping[str, Machine]:
    async with answering(HEAD, "listing the cluster's machines"):
        return await provider.machines(config)


def lease_of(spec: NodeSpec, machines: Mapping[str, Machine]) -> Machine | None:
    """None for a node that obtains no machine: a listed host, or a container on an engine."""
    machine = machines.get(spec.name)
    if spec.login is not None or (machine or machines.get(HEAD, Machine())).is_engine:
        return None
    if machine is None or not machine.usable or machine.silent:
        return machine or Machine()
    if machine.host is None:
        raise ConfigError(f"the source lists {machine.id} for {spec.name}, but gives no host")
    login = machine.host if isinstance(machine.host, Login) else login_to(spec.config, machine.host)
    if machine.connect or machine.connect_via:
        login = attrs.evolve(login, direct=False)
    return attrs.evolve(machine, host=login)


async def find(provider: Provider, spec: NodeSpec) -> NodeState:
    """Look at a node on whichever machine it has now."""
    return await observe(provider, spec, lease_of(spec, await list_machines(provider, spec.config)))


async def observe(
    provider: Provider, spec: NodeSpec, lease: Lease | None, *, with_files: bool = False
) -> NodeState:
    """Look at a node on the machine that it is known to have. If that is silent, ask the source."""
    unseen = NodeState(lease=lease)
    if unseen.lacks_machine:
        return unseen
    if lease and lease.silent:
        raise UnreachableError(spec.name, lease.silent)
    try:
        async with answering(spec.name, "looking at it"):
            driver = provider.driver(Node(spec, unseen, _NO_HEAD))
            state = await driver.observe(with_files=with_files)
    except (UnreachableError, CommandError):
        now = lease and lease_of(spec, await list_machines(provider, spec.config))
        if lease is None or now is None or (now.usable and now.id == lease.id and not now.silent):
            raise
        return await observe(provider, spec, now, with_files=with_files)
    # A source may well put several nodes on one machine.
    return attrs.evolve(state, lease=lease, identity="") if lease else state


async def try_observe(
    provider: Provider, spec: NodeSpec, lease: Lease | None, *, with_files: bool = False
) -> NodeState | RayClusterError:
    """The node's state, or why it counts as unreachable."""
    try:
        return await observe(provider, spec, lease, with_files=with_files)
    except (UnreachableError, EngineError) as error:
        return error
    except CommandError as error:
        return UnreachableError(spec.name, Redactor.of(spec.config)(str(error)))
    except RayClusterError:
        raise
    except Exception as error:
        return as_node_error(spec.name, error, Redactor.of(spec.config))


def as_node_error(node: str, error: Exception, redact: Redactor) -> RayClusterError:
    """Whatever a provider raises about one node is that node's failure, and no other's."""
    if isinstance(error, RayClusterError):
        return error
    wrapped = ProviderError(node, redact(f"{type(error).__name__}: {error}"))
    wrapped.__cause__ = error
    return wrapped
